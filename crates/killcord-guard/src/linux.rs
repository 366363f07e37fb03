//! What the guard needs from Linux to follow processes and forks.

#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fmt, fs, io};

use killcord_net::linux::readable;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, test_kill_process};
use tokio::io::unix::AsyncFd;

/// A way to learn that a process has ended.
pub(crate) enum ProcessWatch {
    Pidfd(AsyncFd<OwnedFd>),
    /// For gVisor and seccomp filters that lack pidfds. A reused id only delays the news.
    Polling(Pid),
}

impl ProcessWatch {
    pub fn new(pid: i32) -> io::Result<Self> {
        let pid = Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?;
        match pidfd_open(pid, PidfdFlags::empty()) {
            Err(Errno::NOSYS | Errno::PERM) => Ok(Self::Polling(pid)),
            opened => Ok(Self::Pidfd(readable(opened?)?)),
        }
    }

    pub async fn ended(&self) -> io::Result<()> {
        match self {
            Self::Pidfd(fd) => fd.readable().await.map(drop),
            Self::Polling(pid) => {
                while test_kill_process(*pid) != Err(Errno::SRCH) {
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
                Ok(())
            }
        }
    }
}

/// A process, told by its start time from a later one with the same id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity {
    started: u64,
    pid: i32,
}

struct Stat {
    started: u64,
    parent: i32,
    /// Whether all its threads have.
    has_ended: bool,
}

fn stat(pid: impl fmt::Display) -> Option<Stat> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
    // A process whose first thread has ended looks like a zombie too.
    let has_ended = ["Z", "X"].contains(&fields[0]) && fields.get(17)?.parse::<u32>().ok()? <= 1;
    Some(Stat {
        started: fields.get(19)?.parse().ok()?,
        parent: fields[1].parse().ok()?,
        has_ended,
    })
}

impl Identity {
    pub fn of(pid: i32) -> Option<Self> {
        Some(Self { started: stat(pid)?.started, pid })
    }

    /// Gives `None` for one that has ended.
    pub fn with_parent(pid: i32) -> Option<(Self, i32)> {
        let Stat { started, parent, .. } = stat(pid).filter(|it| !it.has_ended)?;
        Some((Self { started, pid }, parent))
    }

    pub fn pid(self) -> i32 {
        self.pid
    }

    pub fn could_descend_from(self, other: Self) -> bool {
        self != other && self.started >= other.started
    }

    /// Its `KILLCORD_ACTIONS`.
    pub fn marks(self) -> String {
        marks_in(Path::new(&format!("/proc/{}", self.pid)))
    }

    /// Unless another process now has its id.
    pub fn signal(self, signal: Signal) {
        if let Some(pid) = Pid::from_raw(self.pid).filter(|_| Self::of(self.pid) == Some(self)) {
            _ = kill_process(pid, signal);
        }
    }

    pub fn own() -> Option<Self> {
        Some(Self { started: stat("self")?.started, pid: std::process::id().cast_signed() })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (pid, started) = text.split_once('-')?;
        Some(Self { started: started.parse().ok()?, pid: pid.parse().ok()? })
    }

    /// One that is missing from `/proc` may only be hidden, so that proves nothing.
    pub fn has_ended(self) -> bool {
        Pid::from_raw(self.pid).is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
            || stat(self.pid).is_some_and(|now| now.has_ended || now.started != self.started)
    }

    /// How the marks begin that its actions put in their children's `KILLCORD_ACTIONS`.
    pub fn family(self) -> String {
        format!("{}{}-", self.generation(), self.pid)
    }

    /// The part of that which is the same in every PID namespace. All that began in one tick share it.
    pub fn generation(self) -> String {
        format!("kc{}-", self.started)
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.pid, self.started)
    }
}

/// Names all within which an [`Identity`] means the same process. A time namespace shifts start times.
pub(crate) fn boot_and_namespaces() -> Option<String> {
    let is_own_proc = fs::read_link("/proc/self").ok()?.to_str()? == std::process::id().to_string();
    let boot =
        fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().filter(|_| is_own_proc)?;
    let namespace = |kind| fs::metadata(format!("/proc/self/ns/{kind}")).ok().map(|it| it.ino());
    Some(format!("{}-{}-{}", boot.trim(), namespace("pid")?, namespace("time").unwrap_or(0)))
}

/// The marks of every process. It can block on a process that is stuck.
pub(crate) fn all_marks() -> Option<String> {
    Some(fs::read_dir("/proc").ok()?.flatten().map(|entry| marks_in(&entry.path())).collect())
}

fn marks_in(process: &Path) -> String {
    let environment = fs::read(process.join("environ")).unwrap_or_default();
    let variables = environment.split(|&byte| byte == 0);
    variables
        .filter_map(|it| it.strip_prefix(b"KILLCORD_ACTIONS="))
        .map(String::from_utf8_lossy)
        .collect()
}

static FORKS: AtomicU64 = AtomicU64::new(0);

/// Differs between a process and a child forked from it after [`count_forks`].
#[inline]
pub fn forks() -> u64 {
    FORKS.load(Ordering::Relaxed)
}

pub(crate) fn count_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handler only adds to an atomic, which is allowed just after a fork.
        let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        assert_eq!(status, 0, "without a fork handler, a child would use its parent's lease");
    });
}
