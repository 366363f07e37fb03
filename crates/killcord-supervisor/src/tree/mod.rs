//! Freezing, thawing and killing a tree. Each step returns at once and is repeated until it is seen
//! to have worked, so the caller can watch its deadline in between.

pub(crate) mod cgroup;
pub(crate) mod processes;

use std::collections::BTreeSet;

use killcord_proto::text::some_of;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions, wait};

use self::cgroup::Cgroup;
use self::processes::{Identity, Process, Processes};

/// Rounds in which parents go first, before order is given up for catching what respawns.
const ORDERLY_ROUNDS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Freezing {
    Underway,
    /// The kernel will let nothing run again, though some process is still in a system call.
    Assured,
    Seen,
}

pub(crate) struct Namespace {
    pub init: Pid,
    pub processes: Processes,
}

/// This process's descendants. It is their subreaper, so it has no child left only when all are gone.
pub(crate) struct Tree {
    descendants: Processes,
    cgroup: Option<Cgroup>,
    /// Until its init has been reaped.
    namespace: Option<Namespace>,
    /// Stopped by us, and so to be continued by us.
    signalled: BTreeSet<Identity>,
    last_killed: Vec<Identity>,
    rounds: u32,
}

impl Tree {
    pub fn new(
        descendants: Processes,
        cgroup: Option<Cgroup>,
        namespace: Option<Namespace>,
    ) -> Self {
        Self {
            descendants,
            cgroup,
            namespace,
            signalled: BTreeSet::new(),
            last_killed: Vec::new(),
            rounds: 0,
        }
    }

    fn processes(&self) -> &Processes {
        self.namespace.as_ref().map_or(&self.descendants, |namespace| &namespace.processes)
    }

    pub fn freeze(&mut self) -> Freezing {
        if let Some(cgroup) = &self.cgroup {
            return match cgroup.set_frozen(true) {
                Ok(()) if cgroup.is_frozen() => Freezing::Seen,
                Ok(()) => Freezing::Assured,
                Err(_) => Freezing::Underway,
            };
        }
        self.rounds += 1;
        if self.rounds > ORDERLY_ROUNDS {
            let newest = self.processes().newest();
            self.stop_each(newest);
        }
        // One pass can miss a child whose parent went while it looked. Two alike cannot.
        let mut pass = || {
            let (pids, unsettled) = self.processes().list();
            self.stop_each(pids).filter(|_| unsettled.is_none())
        };
        if pass().is_some_and(|first| pass() == Some(first)) {
            Freezing::Seen
        } else {
            Freezing::Underway
        }
    }

    /// Stops those that can run. If none could, returns who they were.
    fn stop_each(&mut self, pids: Vec<i32>) -> Option<Vec<Identity>> {
        let (mut seen, mut all_still) = (Vec::new(), true);
        for pid in pids {
            let Some(process) = self.processes().member(pid) else {
                all_still = false;
                continue;
            };
            seen.push(process.identity());
            if !process.is_still(self.signalled.contains(&process.identity())) {
                all_still = false;
                if process.signal(Signal::STOP) {
                    self.signalled.insert(process.identity());
                }
            }
        }
        all_still.then_some(seen)
    }

    /// Children go first, or a shell would see its job stopped and drop it. What was stopped
    /// before the freeze stays stopped.
    pub fn thaw(&mut self) {
        self.rounds = 0;
        if let Some(cgroup) = &self.cgroup {
            _ = cgroup.set_frozen(false);
        } else if !self.signalled.is_empty() {
            let signalled = std::mem::take(&mut self.signalled);
            let ours =
                self.children_first().filter(|process| signalled.contains(&process.identity()));
            ours.for_each(|process| _ = process.signal(Signal::CONT));
        }
    }

    fn children_first(&self) -> impl Iterator<Item = Process> {
        self.processes().members(self.processes().list().0.into_iter().rev())
    }

    pub fn ask_to_exit(&self) {
        self.processes()
            .members(self.processes().list().0)
            .for_each(|process| _ = process.signal(Signal::TERM));
    }

    /// Whether only the namespace's init is left, which never ends by itself.
    pub fn looks_deserted(&self) -> bool {
        self.namespace.as_ref().is_some_and(
            |namespace| matches!(namespace.processes.list(), (pids, None) if pids.is_empty()),
        )
    }

    /// Returns whether every process has SIGKILL pending, and so can run no more of its code.
    pub fn kill(&mut self) -> bool {
        self.rounds += 1;
        let by_cgroup = self.cgroup.as_ref().is_some_and(|cgroup| cgroup.kill().is_ok());
        if let Some(namespace) = &self.namespace {
            // It is our child and has not been reaped, so the id is still its own.
            return kill(namespace.init, nix::sys::signal::SIGKILL).is_ok();
        }
        // The cgroup is nearly always enough, but a process with the rights can move out of it.
        if by_cgroup && self.rounds <= ORDERLY_ROUNDS {
            return false;
        }
        // Children go first: a stopped group that loses its parent is continued by the kernel.
        let newest = if self.signalled.is_empty() { self.descendants.newest() } else { Vec::new() };
        self.descendants.members(newest).for_each(|process| _ = process.signal(Signal::KILL));
        let outcomes: Vec<_> =
            self.children_first().map(|p| (p.identity(), p.signal(Signal::KILL))).collect();
        self.signalled.clear();
        let killed: Vec<_> = outcomes.iter().map(|(identity, _)| *identity).collect();
        let none_new = std::mem::replace(&mut self.last_killed, killed) == self.last_killed;
        none_new && outcomes.iter().all(|(_, sent)| *sent)
    }

    /// Reaps what has ended, passing on each wait status. Returns whether the tree is empty.
    pub fn reap(&mut self, mut status_of: impl FnMut(Pid, i32)) -> bool {
        // Bounded, since a loop that respawns could keep this going past the deadline.
        for _ in 0..1000 {
            match wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                Ok(Some((pid, status))) => {
                    let pid = Pid::from_raw(pid.as_raw_pid());
                    self.namespace.take_if(|namespace| namespace.init == pid && !status.stopped());
                    status_of(pid, status.as_raw());
                }
                Err(Errno::CHILD) => return self.cgroup.as_ref().is_none_or(Cgroup::is_empty),
                Ok(None) | Err(_) => break,
            }
        }
        false
    }

    /// Who is left, by the ids that they have outside the tree.
    pub fn survivors(&self) -> String {
        let init = self.namespace.as_ref().map(|namespace| namespace.init.as_raw());
        let left = self
            .descendants
            .members(self.descendants.list().0)
            .filter(|process| Some(process.pid) != init);
        let named = left.map(|Process { pid, stat, .. }| {
            format!("{pid} ({}, state {})", stat.name, stat.state as char)
        });
        some_of(named.collect::<Vec<_>>().into_iter())
    }
}
