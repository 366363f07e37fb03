//! Keeps an action counted until its processes have ended, and kills them at a stop.
//!
//! It has a thread of its own, so it works while `execSync` or a busy loop blocks JavaScript.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use killcord::Action;
use killcord_guard::roles::{self, HostedGuard, Identity, Relabel};
use killcord_proto::base::{limits, text};
use parking_lot::Mutex;
use tokio::task::AbortHandle;

use crate::processes::{self, Table};

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const MOST_NAMED: usize = 5;

static FAMILIES: Mutex<Vec<Arc<Family>>> = Mutex::new(Vec::new());
static WATCHER: Mutex<Option<Thread>> = Mutex::new(None);

/// The processes that one action has started.
pub struct Family {
    pub mark: String,
    guard: HostedGuard,
    action: Arc<Action>,
    label: String,
    known: Mutex<BTreeSet<Identity>>,
    /// The action's own code has ended, and so will start no more.
    is_released: AtomicBool,
    alarm: AbortHandle,
}

fn wake() {
    WATCHER.lock().iter().for_each(Thread::unpark);
}

impl Family {
    pub fn start(guard: HostedGuard, action: Arc<Action>, label: String) -> io::Result<Arc<Self>> {
        static STARTED: AtomicU64 = AtomicU64::new(0);
        if let unstarted @ None = &mut *WATCHER.lock() {
            let watcher = thread::Builder::new().name("killcord-watch".into()).spawn(watch)?;
            *unstarted = Some(watcher.thread().clone());
        }
        let number = STARTED.fetch_add(1, Ordering::Relaxed);
        let (mark, watched) =
            (format!("{}{number}", guard.expect_action_children()), action.clone());
        let alarm =
            roles::spawn(async move { (watched.cancelled().await, wake()) })?.abort_handle();
        let (known, is_released) = Default::default();
        let family = Arc::new(Self { mark, guard, action, label, known, is_released, alarm });
        FAMILIES.lock().push(family.clone());
        Ok(family)
    }

    pub fn add(&self, pid: i32) {
        roles::notes().iter().for_each(|notes| notes.add_child(pid));
        let mut known = self.known.lock();
        if known.len().is_power_of_two() {
            known.retain(|process| !process.has_ended());
        }
        known.extend(Identity::of(pid));
    }

    pub fn release(&self) {
        self.is_released.store(true, Ordering::SeqCst);
        wake();
    }

    fn is_stopped(&self) -> bool {
        self.action.check().is_err_and(|refusal| !refusal.is_held())
    }

    fn has_known_survivor(&self) -> bool {
        self.known.lock().iter().any(|process| !process.has_ended())
    }

    fn search(&self, table: &Table) -> BTreeSet<Identity> {
        let mut known = self.known.lock();
        *known = table.family(&self.mark, &known);
        if !known.is_empty() && self.is_released.load(Ordering::SeqCst) {
            let pids = Vec::from_iter(known.iter().take(MOST_NAMED).map(|it| it.pid().to_string()));
            let label = format!("{}, which waits for process {}", self.label, pids.join(", "));
            self.action.relabel(text::cut(&label, limits::NOTE_BYTES));
        }
        known.clone()
    }
}

fn watch() {
    let mut pause = SHORTEST_PAUSE;
    loop {
        let is_waiting = look();
        let began = Instant::now();
        if is_waiting {
            thread::park_timeout(pause)
        } else {
            thread::park()
        }
        let was_woken = !is_waiting || began.elapsed() < pause;
        pause = if was_woken { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
    }
}

/// Kills what is stopped, and lets go of what has ended. Returns whether to look again soon.
fn look() -> bool {
    static LOOKING: Mutex<()> = Mutex::new(());
    let _alone = LOOKING.lock();
    let (all, is_released) =
        (FAMILIES.lock().clone(), |it: &&Arc<Family>| it.is_released.load(Ordering::SeqCst));
    let stopped = Vec::from_iter(all.iter().filter(|it| it.is_stopped()));
    if !stopped.is_empty() {
        let search = |table: Table| stopped.iter().flat_map(|it| it.search(&table)).collect();
        processes::kill(|| Table::read().map(search).unwrap_or_default());
    }
    let mut over =
        Vec::from_iter(all.iter().filter(is_released).filter(|it| !it.has_known_survivor()));
    // One search can miss a child whose parent went while it looked. Two cannot.
    for _ in 0..2 {
        let table = if over.is_empty() { None } else { Table::read() };
        over.retain(|it| table.as_ref().is_some_and(|table| it.search(table).is_empty()));
    }
    over.iter().for_each(|family| family.alarm.abort());
    let mut families = FAMILIES.lock();
    families.retain(|family| !over.iter().any(|it| Arc::ptr_eq(it, family)));
    families.iter().any(|family| is_released(&family) || family.is_stopped())
}

pub fn any_of(guard: &HostedGuard) -> bool {
    FAMILIES.lock().iter().any(|family| family.guard.is(guard))
}

/// For a process whose JavaScript has ended. Gives those that were killed a moment to die.
pub fn settle(limit: Duration) {
    FAMILIES.lock().iter().for_each(|family| family.is_released.store(true, Ordering::SeqCst));
    let began = Instant::now();
    while look() && FAMILIES.lock().iter().any(|it| it.is_stopped()) && began.elapsed() < limit {
        thread::sleep(SHORTEST_PAUSE);
    }
}
