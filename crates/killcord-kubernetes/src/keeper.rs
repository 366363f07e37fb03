//! The dead man's switch: a process outside the agent's pod, which freezes each pod by its lease's end
//! if the agent has not. It never thaws one.
//!
//! Each restarts the other. The agent starts a new keeper when this one ends or falls silent, and the
//! keeper kills an agent that is late, which the kubelet then starts again.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::Context;
use killcord_net::linux::boot_time;
use killcord_proto::base::time::BootTime;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use crate::{cgroup, table};

/// Less than the time between any pod's last thaw and its being overdue.
const LOOK_EVERY: Duration = Duration::from_millis(100);
const SILENT_AT_MOST: Timespec = Timespec { tv_sec: 2, tv_nsec: 0 };

/// Beside the pods, since the kubelet removes what it does not know from among them.
fn home(pods_root: &Path) -> PathBuf {
    pods_root.with_file_name("killcord-keeper")
}

/// The keeper's own life, which ends when the table is removed.
pub fn keep() -> anyhow::Result<()> {
    let home = home(&cgroup::pods_root()?);
    fs::create_dir_all(&home)?;
    fs::write(home.join("cgroup.procs"), "0").context("cannot leave the agent's pod")?;
    rustix::process::setsid()?;
    rustix::io::ioctl_fionbio(io::stdout(), true)?;
    let (mut agent, mut frozen) = (Agent::default(), BTreeSet::new());
    while table::exists() {
        // Nobody reads it once the agent has gone.
        _ = rustix::io::write(io::stdout(), b".");
        let Ok(header) = table::header() else {
            std::thread::sleep(LOOK_EVERY);
            continue;
        };
        agent.follow(header.agent);
        let next = if boot_time() < header.due_at {
            frozen.clear();
            header.due_at
        } else {
            // First, or it might wake and thaw a pod by a lease that has ended.
            agent.kill();
            freeze_the_overdue(&mut frozen)
        };
        std::thread::sleep(next.since(boot_time()).min(LOOK_EVERY));
    }
    Ok(())
}

/// The process that the table names.
#[derive(Default)]
struct Agent {
    pid: u32,
    /// Opened while it was alive, since its id may pass to another process.
    handle: Option<OwnedFd>,
}

impl Agent {
    fn follow(&mut self, pid: u32) {
        if pid != self.pid {
            let open = |pid| pidfd_open(pid, PidfdFlags::empty()).ok();
            let handle = Pid::from_raw(pid.cast_signed()).and_then(open);
            *self = Self { pid, handle: handle.filter(|_| table::is_locked()) };
        }
    }

    fn kill(&mut self) {
        if let Some(handle) = self.handle.take() {
            _ = pidfd_send_signal(&handle, Signal::KILL);
            // A system call that it is in may yet finish.
            let patience = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
            _ = poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&patience));
        }
    }
}

/// Each keeps its own lease, so an agent that comes back in time holds nobody. Returns the next due.
fn freeze_the_overdue(frozen: &mut BTreeSet<cgroup::Cgroup>) -> BootTime {
    let mut next = BootTime::NEVER;
    for row in table::load().unwrap_or_default().pods {
        let due_at = row.standing.overdue_at(row.spec.lease());
        if boot_time() < due_at {
            next = next.min(due_at);
        } else if !frozen.contains(&*row.cgroup) && row.cgroup.set_frozen(true).is_ok() {
            frozen.insert(row.cgroup.into_owned());
        }
    }
    next
}

/// The agent's side of a keeper.
pub(crate) struct Keeper {
    process: Child,
    home: PathBuf,
}

impl Keeper {
    /// Returns when it is watching, and has replaced any other. The table must have been saved.
    pub fn start(pods_root: &Path) -> anyhow::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        std::os::unix::process::CommandExt::arg0(&mut command, "killcord");
        // It outlives the container, so it must not hold the container's log open.
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let process =
            command.args(["cluster", "keep"]).spawn().context("cannot start the keeper")?;
        let mut keeper = Self { process, home: home(pods_root) };
        if !keeper.gives_a_sign() {
            _ = keeper.process.kill();
            let said = keeper.process.wait_with_output()?.stderr;
            anyhow::bail!("the keeper did not start: {}", String::from_utf8_lossy(&said).trim());
        }
        let own = Pid::from_child(&keeper.process);
        for other in cgroup::processes(&keeper.home).into_iter().filter(|pid| *pid != own) {
            _ = kill_process(other, Signal::KILL);
        }
        Ok(keeper)
    }

    fn gives_a_sign(&mut self) -> bool {
        let signs = self.process.stdout.as_mut().expect("it is piped");
        let is_ready =
            poll(&mut [PollFd::new(signs, PollFlags::IN)], Some(&SILENT_AT_MOST)) == Ok(1);
        is_ready && signs.read(&mut [0; 512]).is_ok_and(|count| count > 0)
    }

    /// Returns once the table has been removed, and no keeper is left.
    pub fn mind(mut self, pods_root: &Path) {
        while table::exists() {
            if self.gives_a_sign() || !table::exists() {
                continue;
            }
            tracing::warn!("the keeper has ended or hangs, so another is started");
            match Self::start(pods_root) {
                Ok(next) => std::mem::replace(&mut self, next).end(),
                Err(error) => {
                    tracing::error!("{error:#}");
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
        }
        self.end();
        _ = fs::remove_dir(&self.home);
    }

    fn end(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
