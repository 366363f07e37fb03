//! Real guards, with a connection each and the default lease.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use killcord::Builder;
use killcord_guard::roles::HostedGuard;
use killcord_net::linux::boot_time;

use crate::serve::Serve;

/// The default.
pub const LEASE: Duration = Duration::from_secs(5);
const JOINING_AT_ONCE: usize = 100;
/// The time between renewals. Joins are spread over it, so that renewals are too.
const RENEWAL_PERIOD: Duration = Duration::from_secs(1);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

/// Worker `n` has the scope `fleet/zone-Z/n`, where Z is `n % 3`.
pub struct Fleet(pub Vec<HostedGuard>);

pub fn scope(worker: usize) -> String {
    format!("fleet/zone-{}/{worker}", worker % 3)
}

impl Fleet {
    pub async fn join(serve: &Serve, workers: usize) -> anyhow::Result<Self> {
        Self::join_with(workers, |scope| serve.guard(scope)).await
    }

    pub async fn join_with(
        workers: usize,
        guard: impl Fn(&str) -> Builder,
    ) -> anyhow::Result<Self> {
        let at_once = (workers / 100).clamp(1, JOINING_AT_ONCE);
        let mut pace =
            tokio::time::interval(RENEWAL_PERIOD.mul_f64(at_once as f64 / workers as f64));
        let mut batches = Vec::new();
        for first in (0..workers).step_by(at_once) {
            pace.tick().await;
            let joining = (first..workers.min(first + at_once))
                .map(|n| HostedGuard::connect(guard(&scope(n)), None));
            batches.push(tokio::spawn(try_join_all(joining)));
        }
        let mut guards = Vec::new();
        for batch in batches {
            guards.extend(batch.await??);
        }
        Ok(Self(guards))
    }

    pub async fn leave(self) {
        for batch in self.0.chunks(1000) {
            join_all(batch.iter().map(|guard| guard.close())).await;
        }
    }

    pub fn watch_leases(&self) -> LeaseWatch {
        let (guards, done) = (self.0.clone(), Arc::new(AtomicBool::new(false)));
        let ended = done.clone();
        let looking = std::thread::spawn(move || {
            let mut ends = vec![None; guards.len()];
            let mut margins = vec![Duration::MAX; guards.len()];
            while !ended.load(Ordering::Relaxed) {
                for ((guard, end), margin) in guards.iter().zip(&mut ends).zip(&mut margins) {
                    let newest = guard.observe(|worker| worker.lease_end()).ok().flatten();
                    // The lease seen at the last look must reach to this one, so no gap is missed.
                    let before = std::mem::replace(end, newest).or(newest);
                    *margin =
                        before.map_or(Duration::ZERO, |end| end.since(boot_time())).min(*margin);
                }
                std::thread::sleep(BETWEEN_LOOKS);
            }
            Leases {
                lapsed: margins.iter().filter(|margin| margin.is_zero()).count(),
                least_margin: margins.into_iter().min().unwrap_or_default(),
            }
        });
        LeaseWatch { done, looking }
    }
}

pub struct LeaseWatch {
    done: Arc<AtomicBool>,
    looking: JoinHandle<Leases>,
}

pub struct Leases {
    /// Workers that may have been without a lease at some moment.
    pub lapsed: usize,
    pub least_margin: Duration,
}

impl LeaseWatch {
    pub fn end(self) -> Leases {
        self.done.store(true, Ordering::Relaxed);
        self.looking.join().expect("looking does not panic")
    }
}
