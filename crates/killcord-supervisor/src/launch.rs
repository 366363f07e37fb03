//! The supervisor's end of the keeper: starting it, talking to it, and taking over if it dies.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use killcord_guard::roles;
use killcord_proto::tree::switch::Order;
use nix::unistd::Pid;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

use crate::brake::Brake;
use crate::channel::{self, Plan, Report, ToKeeper};
use crate::children::Child;
use crate::containment::{Containment, Mechanism};
use crate::keeper::fuse::Label;
use crate::tree::Tree;
use crate::tree::cgroup::Cgroup;
use crate::tree::processes::Processes;
use crate::{keeper, sys};

pub(crate) struct Keeper {
    process: Child,
    lines: Lines<BufReader<UnixStream>>,
    pub fuse: Label,
    pub child: Pid,
    pub containment: Containment,
    cgroup: Option<PathBuf>,
}

impl Keeper {
    /// Leaves out what the host refuses, unless it is `required`. `prepare` gives the keeper the
    /// environment that the child will have, and may add a descriptor for the keeper to hold.
    pub async fn launch(
        mut plan: Plan,
        required: &[Mechanism],
        prepare: impl Fn(&mut Command) -> io::Result<Option<OwnedFd>>,
    ) -> Result<Self, String> {
        loop {
            let brake = plan.quota.map(|_| Brake::new()).transpose();
            let brake = brake.map_err(|error| format!("cannot prepare the keeper: {error}"))?;
            let started = Self::start(&plan, brake.as_ref(), &prepare).await;
            let (keeper, report) =
                started.map_err(|error| format!("cannot start the keeper: {error}"))?;
            if let Some(Report::Ready { child, init, cgroup }) = report {
                // Then the kernel proves the tree gone, even if the keeper is killed too.
                if let (Some(init), Some(doubt), Some(notes)) = (init, &plan.doubt, roles::notes())
                {
                    notes.add_child(init);
                    _ = std::fs::remove_file(doubt);
                }

                let child = Pid::from_raw(child);
                if let Some(brake) = brake {
                    brake.fit_to(child);
                }
                return Ok(Self { child, cgroup, ..keeper });
            }
            _ = keeper.process.wait();
            let (missing, why) = match report {
                Some(Report::NoCgroup(why)) => (Mechanism::Cgroup, why),
                Some(Report::NoPidNamespace(why)) => (Mechanism::PidNamespace, why),
                Some(Report::Failed(why)) => return Err(why),
                _ => return Err("the keeper ended before it was ready".into()),
            };
            if required.contains(&missing) {
                return Err(format!("this host allows no {missing} containment: {why}"));
            }
            plan.containment.cgroup &= missing != Mechanism::Cgroup;
            plan.containment.pid_namespace &= missing != Mechanism::PidNamespace;
        }
    }

    async fn start(
        plan: &Plan,
        brake: Option<&Brake>,
        prepare: impl Fn(&mut Command) -> io::Result<Option<OwnedFd>>,
    ) -> io::Result<(Self, Option<Report>)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        let fuse = Label::new()?;
        let mut passed = vec![OwnedFd::from(theirs), fuse.0.try_clone()?.into()];
        if let Some(brake) = brake {
            passed.extend(brake.for_the_keeper()?);
        }
        passed.extend(prepare(&mut command)?);
        for fd in passed {
            let number = sys::pass_on(&mut command, fd);
            command.arg(number.to_string());
        }
        let process = Child::spawn(command.arg0(keeper::NAME).process_group(0))?;
        drop(command);
        ours.set_nonblocking(true)?;
        let mut socket = UnixStream::from_std(ours)?;
        socket.write_all(&channel::encode(plan)).await?;
        let (lines, containment) = (BufReader::new(socket).lines(), plan.containment);
        let mut keeper =
            Self { process, lines, fuse, child: Pid::from_raw(0), containment, cgroup: None };
        let report = keeper.report().await;
        Ok((keeper, report))
    }

    /// A failure shows as the end of the reports.
    pub async fn tell(&mut self, message: ToKeeper) {
        _ = self.lines.get_mut().get_mut().write_all(&channel::encode(&message)).await;
    }

    pub async fn order(&mut self, number: u64, order: Order) {
        self.tell(ToKeeper::Order { number, order }).await;
    }

    /// `None` once the keeper is gone. Loses nothing if it is cancelled.
    pub async fn report(&mut self) -> Option<Report> {
        channel::decode(&self.lines.next_line().await.ok()??).ok()
    }

    /// Ends the tree if it is still there, and waits for the keeper.
    pub fn dismiss(self) {
        let Self { process, lines, .. } = self;
        drop(lines);
        _ = process.wait();
    }

    pub fn kill(&self) {
        self.process.kill();
    }

    /// After the keeper's death. Its orphans have come to this process, which must have no other
    /// children. Returns when the tree has been seen empty.
    pub async fn end_orphans(&mut self) -> io::Result<()> {
        self.process.wait()?;
        let mut tree =
            Tree::new(Processes::descendants_of_this_process()?, self.abandoned_cgroup(), None);
        tokio::task::spawn_blocking(move || purge(&mut tree)).await.map_err(io::Error::other)
    }

    pub fn abandoned_cgroup(&self) -> Option<Cgroup> {
        Cgroup::adopt(self.cgroup.clone()?).ok()
    }
}

pub(crate) fn purge(tree: &mut Tree) {
    let mut pause = Duration::from_micros(100);
    while !tree.reap(|_, _| {}) {
        tree.kill();
        std::thread::sleep(pause);
        pause = (pause + pause / 8).min(Duration::from_millis(100));
    }
}

/// Makes this process the subreaper of a dead keeper's orphans. One that came with children, from a
/// shell's `exec`, declines: it could not tell their orphans from the tree's.
pub(crate) fn become_subreaper() -> bool {
    let any_child =
        waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT);
    any_child.is_err() && nix::sys::prctl::set_child_subreaper(true).is_ok()
}

/// Lets the other end of a pipe see when the command closes its input or output.
pub(crate) fn release_standard_streams() {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        _ = nix::unistd::dup2_stdin(&null).and(nix::unistd::dup2_stdout(&null));
    }
}
