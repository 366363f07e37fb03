//! The keeper: the tree's parent, and the only process that freezes, thaws or kills it.
//!
//! It has one thread, no token, a process group of its own, and every signal blocked.

pub(crate) mod fuse;
mod setup;

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use killcord_net::linux::boot_time;
use killcord_proto::base::time::BootTime;
use killcord_proto::tree::switch::{Goal, Order, Switch};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use self::fuse::{Fuse, Label};
use self::setup::Prepared;
use crate::brake::Lever;
use crate::channel::{self, Plan, Report, ToKeeper};
use crate::sys;
use crate::tree::{Freezing, Tree};

/// Has no `killcord` in it, so that `pkill killcord` leaves the keeper to end the tree.
pub(crate) const NAME: &str = "kc-keeper";
/// How soon a process is stopped again if something else continues it.
const RECHECK_SIGNALLED: Duration = Duration::from_millis(500);
const NAME_STUCK_AFTER: Duration = Duration::from_secs(1);

/// Call this first in `main`. It returns unless a supervisor started this process as its keeper.
pub fn become_keeper_if_asked() {
    let mut arguments = std::env::args_os();
    if arguments.next().is_none_or(|name| name != NAME) {
        return;
    }
    let inherited =
        arguments.map(|fd| sys::inherit(fd.to_str().and_then(|fd| fd.parse().ok()).unwrap_or(-1)));
    // Those that it does not take are only held, so that their other ends see when it has gone.
    let kept = inherited.collect::<io::Result<Vec<_>>>().and_then(|fds| keep(&mut fds.into_iter()));
    std::process::exit(i32::from(kept.is_err()))
}

fn keep(inherited: &mut impl Iterator<Item = OwnedFd>) -> io::Result<()> {
    let mut next = || inherited.next().ok_or(io::ErrorKind::NotFound);
    let (socket, label) = (UnixStream::from(next()?), Label(next()?.into()));
    SigSet::all().thread_set_mask()?;
    nix::sys::prctl::set_name(c"kc-keeper")?;
    let mut supervisor = BufReader::new(socket);
    let mut line = String::new();
    supervisor.read_line(&mut line)?;
    let plan: Plan = channel::decode(&line)?;
    let brake = match plan.quota {
        Some(_) => Some(Lever::new([next()?, next()?])),
        None => None,
    };

    let children = SignalFd::with_flags(
        &Signal::SIGCHLD.into(),
        SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
    )?;
    let prepared = Fuse::new(label)
        .map_err(|error| Report::Failed(format!("cannot set the dead man's switch: {error}")))
        .and_then(|fuse| Ok((fuse, setup::prepare(&plan)?)));
    let (fuse, Prepared { tree, child, gate, ready }) = match prepared {
        Ok(prepared) => prepared,
        Err(report) => return supervisor.get_ref().write_all(&channel::encode(&report)),
    };
    crate::launch::release_standard_streams();
    supervisor.get_ref().set_nonblocking(true)?;
    let mut keeper = Keeper {
        supervisor: Some(supervisor),
        partial_line: String::new(),
        children,
        fuse,
        brake,
        switch: Switch::new(plan.lease, plan.grace).sharing(plan.quota),
        order: 0,
        tree,
        child,
        status: None,
        gate: Some(gate),
        pursuing: Goal::Frozen,
        pursuing_since: boot_time(),
        frozen: true,
        owes_continue: false,
        reported_frozen: None,
        reported_stuck: String::new(),
    };
    keeper.report(&ready);
    let status = keeper.run();
    let Keeper { tree, supervisor, .. } = keeper;
    drop(tree);
    if let Some(doubt) = &plan.doubt {
        _ = std::fs::remove_file(doubt);
    }

    supervisor.map_or(Ok(()), |supervisor| {
        supervisor.get_ref().write_all(&channel::encode(&Report::Ended(status)))
    })
}

struct Keeper {
    /// Gone once the supervisor is.
    supervisor: Option<BufReader<UnixStream>>,
    partial_line: String,
    children: SignalFd,
    fuse: Fuse,
    brake: Option<Lever>,
    switch: Switch,
    order: u64,
    tree: Tree,
    child: Pid,
    status: Option<i32>,
    gate: Option<UnixStream>,
    pursuing: Goal,
    pursuing_since: BootTime,
    frozen: bool,
    owes_continue: bool,
    reported_frozen: Option<u64>,
    reported_stuck: String,
}

impl Keeper {
    /// Returns the child's wait status, once the tree is empty.
    fn run(&mut self) -> i32 {
        loop {
            self.take_orders();
            if self.reap() {
                return self.status.unwrap_or(Signal::SIGKILL as i32);
            }
            self.rehearse_if_due();
            self.switch.tick(boot_time());
            let began = boot_time();
            let look_again = self.pursue();
            self.sleep(look_again, boot_time().since(began));
        }
    }

    fn rehearse_if_due(&mut self) {
        let began = boot_time();
        if began >= self.switch.rehearse_at() {
            self.tree.rehearse_freeze(self.switch.give_up_rehearsal_at(began));
            self.switch.rehearsed(began, boot_time());
        }
    }

    /// A supervisor that does not read must not hold the keeper up, so this never blocks.
    fn report(&mut self, report: &Report) {
        if let Some(supervisor) = &self.supervisor {
            _ = supervisor.get_ref().write_all(&channel::encode(report));
        }
    }

    fn take_orders(&mut self) {
        while let Some(supervisor) = &mut self.supervisor {
            let message = match supervisor.read_line(&mut self.partial_line) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                read => read.and_then(|_| channel::decode(&std::mem::take(&mut self.partial_line))),
            };
            match message {
                Ok(ToKeeper::Ticket(ticket)) => {
                    _ = self.gate.as_ref().map(|mut gate| writeln!(gate, "{ticket}"))
                }
                Ok(ToKeeper::Order { number, order }) => {
                    self.order = number;
                    self.switch.order(order, boot_time());
                }
                // Until the child is reaped, its id and its group's cannot be reused.
                Ok(ToKeeper::Signal { signal, whole_group, value }) if self.status.is_none() => {
                    let child = self.child.as_raw();
                    sys::send_signal(if whole_group { -child } else { child }, signal, value);
                }
                Ok(ToKeeper::Signal { .. }) => {}
                Ok(ToKeeper::Continue) => self.owes_continue = true,
                // Nobody is left to renew the lease, or to end the tree later.
                Err(_) => {
                    self.supervisor = None;
                    self.switch.order(Order::Kill, boot_time());
                }
            }
        }
    }

    /// Returns whether the tree is empty.
    fn reap(&mut self) -> bool {
        while let Ok(Some(_)) = self.children.read_signal() {}
        let mut stopped_by = None;
        let empty =
            self.tree.reap(|pid, status| match ExitStatus::from_raw(status).stopped_signal() {
                _ if pid != self.child || self.status.is_some() => {}
                None => self.status = Some(status),
                signal => stopped_by = signal,
            });
        self.owes_continue |= self.brake.as_mut().is_some_and(Lever::hear_news);
        let braked =
            self.brake.as_ref().is_some_and(|brake| brake.is_applied() || self.owes_continue);
        if let Some(signal) = stopped_by.filter(|_| self.pursuing == Goal::Running && !braked) {
            self.report(&Report::Suspended { signal });
        }
        // In a grace period, a shell that exits at once must not cost its children their checkpoint.
        if self.status.is_some()
            && (self.switch.goal() != Goal::Terminating || self.tree.looks_deserted())
        {
            self.switch.order(Order::Kill, boot_time());
        }
        empty
    }

    /// Takes one step toward the switch's goal. Returns whether another will be needed soon.
    fn pursue(&mut self) -> bool {
        let goal = self.switch.goal();
        let before = std::mem::replace(&mut self.pursuing, goal);
        let is_new = before != goal;
        if is_new {
            self.pursuing_since = boot_time();
        }
        let unfinished = match goal {
            Goal::Running | Goal::Terminating if let Err(error) = self.set_fuse() => {
                self.report(&Report::Killing(format!("cannot set the dead man's switch: {error}")));
                self.switch.order(Order::Kill, boot_time());
                true
            }
            Goal::Running => {
                self.frozen = false;
                let thawed = self.tree.thaw();
                if let Some(gate) = self.gate.take() {
                    _ = gate.shutdown(Shutdown::Write);
                }
                self.continue_if_owed();
                !thawed
            }
            // An order to run and then to end can arrive together, while the tree is still frozen.
            Goal::Terminating if before == Goal::Frozen => {
                self.switch.order(Order::Kill, boot_time());
                true
            }
            Goal::Terminating => {
                if is_new {
                    self.tree.ask_to_exit();
                }
                self.continue_if_owed();
                self.status.is_some()
            }
            Goal::Frozen => {
                if !self.frozen || self.tree.is_held_by_signals() {
                    self.freeze();
                }
                !self.frozen
            }
            Goal::Dead => {
                if self.tree.kill() {
                    self.disarm();
                    self.name_the_stuck();
                }
                true
            }
        };
        if self.frozen && self.reported_frozen.replace(self.order) != Some(self.order) {
            self.report(&Report::Frozen { order: self.order });
        } else if !self.frozen {
            self.reported_frozen = None;
        }
        unfinished
    }

    fn continue_if_owed(&mut self) {
        if std::mem::take(&mut self.owes_continue) && self.status.is_none() {
            _ = killpg(self.child, Signal::SIGCONT);
        }
    }

    fn freeze(&mut self) {
        // The search of `/proc` can outlast a lease, and must not cost a frozen tree its life.
        if self.tree.freeze_cgroup() {
            self.disarm();
        }
        let hurry = self.switch.must_hurry(self.pursuing_since, boot_time());
        let freezing = self.tree.freeze_the_rest(hurry);
        self.frozen = freezing == Freezing::Seen;
        // A fork that is under way can still bear a child, so the fuse waits for it while it can.
        if self.frozen || hurry && freezing == Freezing::Assured {
            self.disarm();
        }
    }

    fn name_the_stuck(&mut self) {
        if boot_time().since(self.pursuing_since) >= NAME_STUCK_AFTER {
            self.frozen = true;
            let survivors = self.tree.survivors();
            if survivors != self.reported_stuck {
                self.report(&Report::Stuck(survivors.clone()));
                self.reported_stuck = survivors;
            }
        }
    }

    fn disarm(&mut self) {
        self.switch.seen_unable_to_run();
        _ = self.set_fuse();
    }

    fn set_fuse(&mut self) -> io::Result<()> {
        if let Some(brake) = &self.brake {
            brake.set(self.switch.brake_at());
        }
        self.fuse.set(self.switch.kill_at())
    }

    fn sleep(&self, look_again: bool, worked: Duration) {
        let now = boot_time();
        let mut soon = (now.since(self.pursuing_since) / 8)
            .clamp(Duration::from_micros(200), Duration::from_millis(100));
        // A tree that cannot run may be long in settling, and must not cost a core meanwhile.
        if self.switch.kill_at().is_none() && self.switch.must_hurry(self.pursuing_since, now) {
            soon = soon.max(worked * 4).min(RECHECK_SIGNALLED);
        }
        let recheck = self.tree.is_held_by_signals().then_some(RECHECK_SIGNALLED);
        let wake_at =
            look_again.then_some(soon).or(recheck).map_or(BootTime::NEVER, |pause| now + pause);
        let wake_at = wake_at.min(self.switch.wake_at()).min(self.switch.rehearse_at());
        let supervisor = self.supervisor.as_ref().map(|supervisor| supervisor.get_ref().as_fd());
        let brake = self.brake.as_ref().and_then(Lever::news);
        let watched = supervisor.into_iter().chain(brake).chain([self.children.as_fd()]);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        _ = ppoll(
            &mut watched,
            (wake_at != BootTime::NEVER).then(|| wake_at.since(now).into()),
            None,
        );
    }
}
