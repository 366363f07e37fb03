//! One worker's machine, shared between its host's threads and the background task.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use std::time::Duration;

use killcord_net::linux::boot_time;
use killcord_net::settings::Settings;
use killcord_proto::base::mode::Mode;
use killcord_proto::base::refusal::Refusal;
use killcord_proto::base::time::BootTime;
use killcord_proto::worker::Worker;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::blanks::Blanks;
use crate::linux;
use crate::nested::OuterSocket;
use crate::published::Published;
use crate::runtime::{self, Background};
use crate::signal::Signal;

/// How long dropping the last handle waits for the goodbye, in case the process is about to exit.
pub(crate) const GOODBYE_ON_DROP: Duration = Duration::from_millis(500);

pub(crate) struct Shared {
    published: Published,
    pub mode: Mode,
    /// Spares a host the work of describing a call, while no budget could count it.
    pub has_budgets: AtomicBool,
    /// None for a guard that is off.
    pub settings: Option<Arc<Settings>>,
    worker: Mutex<Worker>,
    /// Locked only under `worker`.
    pub blanks: Mutex<Blanks>,
    /// Why the last connection to each address failed.
    pub link_failures: Mutex<BTreeMap<usize, String>>,
    pub outer_socket: Arc<Mutex<OuterSocket>>,
    /// Fires when a record has been applied or the guard closes.
    pub view_changed: Signal,
    /// Fires after those, and after every reply.
    pub progressed: Signal,
    pub driver_has_work: Notify,
    pub background: Background,
}

impl Shared {
    pub fn new(worker: Worker, settings: Option<Arc<Settings>>, background: Background) -> Self {
        let published = Published::new(worker.generation(), linux::forks());
        published.publish(worker.generation(), worker.permitted_until().map_or(0, BootTime::nanos));
        Self {
            published,
            mode: worker.spec().mode,
            has_budgets: false.into(),
            settings,
            blanks: Mutex::default(),
            worker: Mutex::new(worker),
            link_failures: Mutex::default(),
            outer_socket: Arc::default(),
            view_changed: Signal::default(),
            progressed: Signal::default(),
            driver_has_work: Notify::new(),
            background,
        }
    }

    /// Whether the lease is live and no record has been applied since `generation`.
    #[inline]
    pub fn is_unchanged_since(&self, generation: u64) -> bool {
        self.published.lease_end_at(generation).is_some_and(|lease_end| {
            self.published.forks == linux::forks() && boot_time().nanos() < lease_end
        })
    }

    /// For the host's threads. A forked child is refused before the lock, which the fork may have
    /// caught in another thread's hands.
    pub fn with<T>(&self, act: impl FnOnce(&mut Worker) -> T) -> Result<T, Refusal> {
        if self.published.forks != linux::forks() {
            return Err(Refusal::Closed);
        }
        let (result, has_news) = self.drive(|worker| (act(worker), worker.has_news()));
        if has_news {
            self.driver_has_work.notify_one();
        }
        Ok(result)
    }

    /// Every change is published before the lock is released, and so before any answer is sent.
    pub fn drive<T>(&self, act: impl FnOnce(&mut Worker) -> T) -> T {
        let mut worker = self.worker.lock();
        let (before, had_view) =
            ((worker.generation(), worker.permitted_until()), worker.has_view());
        let result = act(&mut worker);
        if !had_view && worker.has_view() {
            self.blanks.lock().fill_in(&worker);
        }
        let (generation, lease_end) = (worker.generation(), worker.permitted_until());
        if (generation, lease_end) != before {
            self.published.publish(generation, lease_end.map_or(0, BootTime::nanos));
            self.has_budgets.store(worker.has_budgets(), Ordering::Relaxed);
            drop(worker);
            if generation != before.0 {
                self.view_changed.fire();
            }
            self.progressed.fire();
        }
        result
    }

    /// Asks `ready` now, and again each time that `signal` fires, until it gives something.
    pub async fn until<T>(
        &self,
        signal: &Signal,
        mut ready: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Result<T, Refusal> {
        // The first look comes before listening, which takes a lock that a fork may have caught.
        let mut listener = None;
        loop {
            if let Some(value) = self.with(&mut ready)? {
                return Ok(value);
            }
            match listener.take() {
                Some(listener) => listener.await,
                None => listener = Some(signal.listen()),
            }
        }
    }

    /// How each address has failed, if any has.
    pub fn link_failure(&self) -> Option<String> {
        let failures = Vec::from_iter(self.link_failures.lock().values().cloned());
        (!failures.is_empty()).then(|| failures.join("; "))
    }

    /// Returns whether a controller has stored the goodbye.
    pub async fn farewell(&self, limit: Duration) -> bool {
        let left = self.until(&self.progressed, |worker| worker.has_left().then_some(()));
        matches!(self.background.within(Some(limit), left).await, Some(Ok(())))
    }
}

/// Keeps a worker on the roster. The guard, its grants and their actions each hold it.
pub(crate) struct KeepOpen(pub Arc<Shared>);

impl Drop for KeepOpen {
    fn drop(&mut self) {
        let worth_waiting = self.0.with(|worker| {
            let working = !worker.is_leaving() && worker.lease_end().is_some();
            worker.leave();
            working && worker.is_connected()
        });
        if worth_waiting == Ok(true) {
            runtime::block_on(self.0.farewell(GOODBYE_ON_DROP));
        }
    }
}
