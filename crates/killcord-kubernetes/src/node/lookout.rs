//! Looks into every pod's cgroup: for new pods, for gates to open, and for containers that end.
//!
//! It has a thread of its own, since reading about another process can block.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use killcord_proto::base::ids::WorkerId;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, WatchFlags};
use rustix::process::Pid;
use tokio::sync::{mpsc, watch};

use super::changes;
use super::witness::Witness;
use crate::cgroup::{self, Cgroup};
use crate::gate;

/// For this long after a pod has changed, it is looked at on every round.
const STARTING_TAKES: Duration = Duration::from_secs(3);
const ROUND_WHILE_STARTING: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
const ROUND_AT_REST: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const LOOK_AT_ALL_EVERY: Duration = Duration::from_secs(10);
/// A container's first process is listed first, unless the runtime's helpers are still there.
const PROCESSES_PER_CGROUP: usize = 4;
const ENDED_CONTAINERS_QUEUED: usize = 1000;

#[derive(Clone, PartialEq, Eq)]
pub struct Sight {
    pub uid: String,
    pub is_at_gate: bool,
}

pub type Sights = BTreeMap<Cgroup, Sight>;

/// The pods that need not wait at a gate: from now on their cgroups hold them, or nothing does.
#[derive(Default)]
pub struct Gates {
    open: Mutex<BTreeSet<Cgroup>>,
    are_all_open: AtomicBool,
}

impl Gates {
    pub fn open(&self, cgroup: &Cgroup) {
        if !self.is_open(cgroup) {
            self.open.lock().insert(cgroup.clone());
        }
    }

    pub fn open_all(&self) {
        self.are_all_open.store(true, Ordering::Relaxed);
    }

    pub fn is_open(&self, cgroup: &Cgroup) -> bool {
        self.are_all_open.load(Ordering::Relaxed) || self.open.lock().contains(cgroup)
    }
}

/// The agent's side of the lookout.
pub struct Lookout {
    pub gates: Arc<Gates>,
    pub sights: watch::Receiver<Sights>,
    pub dead_guards: mpsc::Receiver<Vec<WorkerId>>,
}

struct Watched {
    sight: Sight,
    watch: Option<i32>,
    starting_until: Instant,
}

struct Rounds {
    root: PathBuf,
    news: OwnedFd,
    pods: BTreeMap<Cgroup, Watched>,
    gates: Arc<Gates>,
    witness: Witness,
    look_at_all_at: Instant,
}

impl Lookout {
    pub fn start(root: &Path) -> std::io::Result<Self> {
        let gates = Arc::<Gates>::default();
        let mut rounds = Rounds {
            root: root.into(),
            news: changes::open()?,
            pods: BTreeMap::new(),
            gates: gates.clone(),
            witness: Witness::default(),
            look_at_all_at: Instant::now(),
        };
        let (show, sights) = watch::channel(Sights::new());
        let (report, dead_guards) = mpsc::channel(ENDED_CONTAINERS_QUEUED);
        std::thread::Builder::new().name("lookout".into()).spawn(move || {
            loop {
                let dead = rounds.witness.take_the_dead();
                if !dead.is_empty() {
                    _ = report.blocking_send(dead);
                }
                if rounds.look() {
                    let seen = rounds.pods.iter().map(|(it, pod)| (it.clone(), pod.sight.clone()));
                    show.send_replace(seen.collect());
                }
                rounds.rest();
            }
        })?;
        Ok(Self { gates, sights, dead_guards })
    }
}

impl Rounds {
    /// Returns whether the sights have changed.
    fn look(&mut self) -> bool {
        let (news, now) = (changes::take(&self.news), Instant::now());
        let looks_at_all = now >= self.look_at_all_at;
        if looks_at_all {
            self.look_at_all_at = now + LOOK_AT_ALL_EVERY;
        }
        let mut has_changed = (looks_at_all || !news.is_empty()) && self.list_pods(now);
        for (cgroup, pod) in &mut self.pods {
            if pod.watch.is_some_and(|watch| news.contains(&watch)) {
                pod.starting_until = now + STARTING_TAKES;
            }
            let is_starting = now < pod.starting_until;
            if !(looks_at_all
                || is_starting
                || (pod.sight.is_at_gate && self.gates.is_open(cgroup)))
            {
                continue;
            }
            let processes = first_processes(cgroup);
            processes.iter().for_each(|pid| self.witness.see(*pid, is_starting));
            let waiting = processes.into_iter().find(|pid| gate::is_gate(*pid));
            if let Some(pid) = waiting.filter(|_| self.gates.is_open(cgroup)) {
                gate::open(pid);
            }
            has_changed |= std::mem::replace(&mut pod.sight.is_at_gate, waiting.is_some())
                != waiting.is_some();
        }
        has_changed
    }

    fn list_pods(&mut self, now: Instant) -> bool {
        let watch = |path: &Path| {
            inotify::add_watch(&self.news, path, WatchFlags::CREATE | WatchFlags::DELETE).ok()
        };
        watch(&self.root);
        cgroup::classes(&self.root).for_each(|class| _ = watch(&class.path));
        let mut former = std::mem::take(&mut self.pods);
        let mut has_new = false;
        for (uid, cgroup) in cgroup::pods(&self.root) {
            let pod = former.remove(&cgroup).unwrap_or_else(|| {
                has_new = true;
                let sight = Sight { uid, is_at_gate: false };
                Watched { sight, watch: watch(&cgroup.path), starting_until: now + STARTING_TAKES }
            });
            self.pods.insert(cgroup, pod);
        }
        for (cgroup, pod) in &former {
            self.gates.open.lock().remove(cgroup);
            pod.watch.inspect(|watch| _ = inotify::remove_watch(&self.news, *watch));
        }
        has_new || !former.is_empty()
    }

    fn rest(&self) {
        let now = Instant::now();
        let is_starting = self.pods.values().any(|pod| now < pod.starting_until);
        let round = if is_starting { ROUND_WHILE_STARTING } else { ROUND_AT_REST };
        _ = poll(&mut [PollFd::new(&self.news, PollFlags::IN)], Some(&round));
    }
}

/// Of each container. Some runtimes put them one cgroup further down.
fn first_processes(pod: &Cgroup) -> Vec<Pid> {
    let mut found = Vec::new();
    for container in cgroup::children(&pod.path) {
        let mut own = cgroup::processes(&container.path);
        if own.is_empty() {
            own.extend(
                cgroup::children(&container.path).flat_map(|it| cgroup::processes(&it.path)),
            );
        }
        found.extend(own.into_iter().take(PROCESSES_PER_CGROUP));
    }
    found
}
