//! The keeper: the tree's parent, and the only process that freezes, thaws or kills it.
//!
//! It has one thread, no token, a process group of its own, and every signal blocked.

mod setup;

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use killcord::internal::linux::boot_time;
use killcord_proto::switch::{Goal, Order, Switch};
use killcord_proto::time::BootTime;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigEvent, SigSet, SigevNotify, Signal, kill, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::Pid;

use self::setup::Prepared;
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
    // Those after the first are only held, so that their other ends see when the keeper has gone.
    let kept = inherited.collect::<io::Result<Vec<_>>>().and_then(|mut fds| {
        fds.reverse();
        let supervisor = fds.pop().ok_or(io::ErrorKind::NotFound)?;
        keep(supervisor.into())
    });
    std::process::exit(i32::from(kept.is_err()))
}

fn keep(socket: UnixStream) -> io::Result<()> {
    SigSet::all().thread_set_mask()?;
    nix::sys::prctl::set_name(c"kc-keeper")?;
    let mut supervisor = BufReader::new(socket);
    let mut line = String::new();
    supervisor.read_line(&mut line)?;
    let plan: Plan = channel::decode(&line)?;

    let children = SignalFd::with_flags(
        &Signal::SIGCHLD.into(),
        SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK,
    )?;
    // SIGKILL works even on a stopped process, and this clock counts through a suspend.
    let kill_self =
        SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGKILL, si_value: 0 });
    let timer = Timer::new(ClockId::CLOCK_BOOTTIME, kill_self)?;
    let Prepared { tree, child, gate, ready } = match setup::prepare(&plan) {
        Ok(prepared) => prepared,
        Err(report) => return supervisor.get_ref().write_all(&channel::encode(&report)),
    };
    crate::launch::release_standard_streams();
    supervisor.get_ref().set_nonblocking(true)?;
    let mut keeper = Keeper {
        supervisor: Some(supervisor),
        partial_line: String::new(),
        children,
        timer,
        switch: Switch::new(plan.lease, plan.grace),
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
    supervisor.map_or(Ok(()), |supervisor| {
        supervisor.get_ref().write_all(&channel::encode(&Report::Ended(status)))
    })
}

struct Keeper {
    /// Gone once the supervisor is.
    supervisor: Option<BufReader<UnixStream>>,
    partial_line: String,
    children: SignalFd,
    timer: Timer,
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
            self.switch.tick(boot_time());
            let look_again = self.pursue();
            self.sleep(look_again);
        }
    }

    /// A supervisor that does not read must not hold the keeper up, so this never blocks.
    fn report(&mut self, report: &Report) {
        self.supervisor
            .as_ref()
            .inspect(|supervisor| _ = supervisor.get_ref().write_all(&channel::encode(report)));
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
                Ok(ToKeeper::Signal { signal, whole_group }) if self.status.is_none() => {
                    let send = if whole_group { killpg::<Signal> } else { kill::<Signal> };
                    _ = Signal::try_from(signal).and_then(|signal| send(self.child, signal));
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
        if let Some(signal) = stopped_by.filter(|_| self.pursuing == Goal::Running) {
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
            Goal::Running | Goal::Terminating if self.set_timer().is_err() => {
                self.switch.order(Order::Kill, boot_time());
                true
            }
            Goal::Running => {
                if is_new {
                    self.frozen = false;
                    self.tree.thaw();
                    self.gate.take().map(|gate| gate.shutdown(Shutdown::Write));
                }
                if std::mem::take(&mut self.owes_continue) && self.status.is_none() {
                    _ = killpg(self.child, Signal::SIGCONT);
                }
                false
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
                self.status.is_some()
            }
            Goal::Frozen => {
                let hurry = boot_time().since(self.pursuing_since) > self.switch.margin() / 4;
                let stays_frozen = self.frozen && !self.tree.is_held_by_signals();
                let freezing = if stays_frozen { Freezing::Seen } else { self.tree.freeze(hurry) };
                self.frozen = freezing == Freezing::Seen;
                if freezing >= Freezing::Assured {
                    self.disarm();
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
        _ = self.set_timer();
    }

    fn set_timer(&mut self) -> nix::Result<()> {
        // Zero disarms it.
        let at = Duration::from_nanos(self.switch.kill_at().map_or(0, BootTime::nanos));
        self.timer.set(Expiration::OneShot(at.into()), TimerSetTimeFlags::TFD_TIMER_ABSTIME)
    }

    fn sleep(&self, look_again: bool) {
        let now = boot_time();
        let soon = (now.since(self.pursuing_since) / 8)
            .clamp(Duration::from_micros(200), Duration::from_millis(100));
        let recheck = self.tree.is_held_by_signals().then_some(RECHECK_SIGNALLED);
        let wake_at =
            look_again.then_some(soon).or(recheck).map_or(BootTime::NEVER, |pause| now + pause);
        let wake_at = wake_at.min(self.switch.wake_at());
        let supervisor = self.supervisor.as_ref().map(|supervisor| supervisor.get_ref().as_fd());
        let watched = supervisor.into_iter().chain([self.children.as_fd()]);
        let mut watched: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        _ = ppoll(
            &mut watched,
            (wake_at != BootTime::NEVER).then(|| wake_at.since(now).into()),
            None,
        );
    }
}
