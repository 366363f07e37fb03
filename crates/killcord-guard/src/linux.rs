//! What the guard needs from Linux to follow processes and forks.

#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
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

/// Empty for a process that has gone, or is somebody else's. Any other failure, such as a lack of
/// descriptors, must not pass for that.
fn read_of(pid: impl fmt::Display, file: &str) -> io::Result<Vec<u8>> {
    fs::read(format!("/proc/{pid}/{file}")).or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => Ok(Vec::new()),
        _ => Err(error),
    })
}

fn stat(pid: impl fmt::Display) -> Option<Stat> {
    parse_stat(&read_of(pid, "stat").ok()?)
}

fn parse_stat(stat: &[u8]) -> Option<Stat> {
    let stat = String::from_utf8_lossy(stat);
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
    pub fn with_parent(pid: i32) -> io::Result<Option<(Self, i32)>> {
        let living = parse_stat(&read_of(pid, "stat")?).filter(|it| !it.has_ended);
        Ok(living.map(|Stat { started, parent, .. }| (Self { started, pid }, parent)))
    }

    /// The ids of all that there are.
    pub fn all_pids() -> io::Result<Vec<i32>> {
        let entries = fs::read_dir("/proc")?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries.iter().filter_map(|it| it.file_name().to_str()?.parse().ok()).collect())
    }

    pub fn pid(self) -> i32 {
        self.pid
    }

    pub fn could_descend_from(self, other: Self) -> bool {
        self != other && self.started >= other.started
    }

    /// Its `KILLCORD_ACTIONS`.
    pub fn marks(self) -> io::Result<String> {
        marks_of(self.pid)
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
    Identity::all_pids().ok()?.into_iter().map(|pid| marks_of(pid).ok()).collect()
}

fn marks_of(pid: i32) -> io::Result<String> {
    let environment = read_of(pid, "environ")?;
    let variables = environment.split(|&byte| byte == 0);
    let marks = variables.filter_map(|it| it.strip_prefix(b"KILLCORD_ACTIONS="));
    Ok(marks.map(String::from_utf8_lossy).collect())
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
