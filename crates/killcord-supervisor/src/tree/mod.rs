//! Freezing, thawing and killing a tree. Each step returns at once and is repeated until it is seen
//! to have worked, so the caller can watch its deadline in between.

pub(crate) mod cgroup;
pub(crate) mod processes;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use killcord_proto::text::some_of;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use rustix::io::Errno;
use rustix::process::{Signal, WaitOptions, wait};

use self::cgroup::Cgroup;
use self::processes::{Identity, Process, Processes, Stat};

/// Rounds of killing that are left to the cgroup, before `/proc` is searched for what is outside it.
const CGROUP_ROUNDS: u32 = 3;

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

    /// Until it is in a `hurry`, it stops no process before that one's parent has stopped: a shell
    /// that saw its job stop would drop the job.
    pub fn freeze(&mut self, hurry: bool) -> Freezing {
        let in_cgroup = match &self.cgroup {
            Some(cgroup) if cgroup.set_frozen(true).is_err() => return Freezing::Underway,
            Some(cgroup) if !cgroup.is_frozen() => Freezing::Assured,
            _ => Freezing::Seen,
        };
        // Signals hold whatever is not in a cgroup, which includes a process that has moved out.
        let newest = self.processes().members(self.processes().newest());
        let caught = newest.filter(|process| {
            (hurry || self.processes().is_orphan(process)) && !self.is_in_cgroup(process)
        });
        let caught: Vec<_> = caught
            .filter(|process| !process.is_still(false) && process.signal(Signal::STOP))
            .map(|p| p.identity())
            .collect();
        self.signalled.extend(caught);
        // One pass can miss a child whose parent went while it looked. Two alike cannot.
        let mut pass = || self.stop_each(hurry);
        if pass().is_some_and(|first| pass() == Some(first)) {
            in_cgroup
        } else {
            Freezing::Underway
        }
    }

    fn is_in_cgroup(&self, process: &Process) -> bool {
        self.cgroup
            .as_ref()
            .is_some_and(|cgroup| process.cgroups().is_some_and(|listed| cgroup.is_among(&listed)))
    }

    /// Stops those that can run, parents first. If none could, returns who they were.
    fn stop_each(&mut self, hurry: bool) -> Option<Vec<Identity>> {
        let (pids, unsettled) = self.processes().list();
        let (mut seen, mut moving) = (Vec::new(), BTreeSet::new());
        for pid in pids {
            let Some(process) = self.processes().member(pid) else {
                moving.insert(pid);
                continue;
            };
            seen.push(process.identity());
            if !self.is_in_cgroup(&process)
                && !process.is_still(self.signalled.contains(&process.identity()))
            {
                if (hurry || !moving.contains(&process.stat.parent)) && process.signal(Signal::STOP)
                {
                    self.signalled.insert(process.identity());
                }
                moving.insert(pid);
            }
        }
        (moving.is_empty() && unsettled.is_none()).then_some(seen)
    }

    /// Whether a stray SIGCONT could undo part of the freeze.
    pub fn is_held_by_signals(&self) -> bool {
        !self.signalled.is_empty()
    }

    /// Children go first, for the shell's sake again. What was stopped before the freeze stays so.
    pub fn thaw(&mut self) {
        let signalled = std::mem::take(&mut self.signalled);
        if !signalled.is_empty() {
            let ours =
                self.children_first().filter(|process| signalled.contains(&process.identity()));
            ours.for_each(|process| _ = process.signal(Signal::CONT));
        }
        self.cgroup.as_ref().map(|cgroup| cgroup.set_frozen(false));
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
        if by_cgroup && self.rounds <= CGROUP_ROUNDS {
            return false;
        }
        // All are stopped before any dies, or a script would see its command end and start the next.
        self.descendants
            .members(self.descendants.newest())
            .for_each(|process| _ = process.signal(Signal::STOP));
        let stop = |process: Process| {
            process.signal(Signal::STOP);
            (process.pid, process.stat)
        };
        let stopped: Vec<_> =
            self.descendants.members(self.descendants.list().0).map(stop).collect();
        let doomed = self.descendants.members(order_of_death(&stopped));
        let outcomes: Vec<_> =
            doomed.map(|process| (process.identity(), process.signal(Signal::KILL))).collect();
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

/// The kernel continues a stopped process group once it loses its last *anchor*: a member whose
/// parent is in another group of the same session. So a group's anchors die after the rest of it,
/// and the group before the anchors' parents. `tree` lists parents first.
fn order_of_death(tree: &[(i32, Stat)]) -> Vec<i32> {
    let by_pid: BTreeMap<_, _> = tree.iter().map(|(pid, stat)| (*pid, stat)).collect();
    let is_anchor = |stat: &Stat| {
        by_pid
            .get(&stat.parent)
            .is_some_and(|parent| parent.session == stat.session && parent.group != stat.group)
    };
    let anchors = tree.iter().enumerate().filter(|(_, (_, stat))| is_anchor(stat));
    let deepest_anchor: BTreeMap<_, _> =
        anchors.map(|(depth, (_, stat))| (stat.group, depth)).collect();
    // The keeper, which is not in the tree, may be the anchor of its own children's groups.
    let holds_group = |stat: &Stat| {
        is_anchor(stat)
            || !by_pid.contains_key(&stat.parent) && !deepest_anchor.contains_key(&stat.group)
    };
    let mut order: Vec<_> = tree.iter().rev().collect();
    order.sort_by_key(|(_, stat)| (Reverse(deepest_anchor.get(&stat.group)), holds_group(stat)));
    order.into_iter().map(|(pid, _)| *pid).collect()
}
