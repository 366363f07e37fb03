//! Finds a tree's processes in `/proc`, and signals them without ever reaching a stranger.
//!
//! A process is held by a descriptor for its directory. Its id can be reused; that cannot.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{CWD, Dir, Mode, OFlags, openat, readlinkat};
use rustix::process::{Signal, getpid, pidfd_send_signal};

/// How many of the newest process ids to try against a loop that respawns.
const NEWEST: i32 = 24;

/// Tells a process from a later one with the same id.
pub(crate) type Identity = (i32, u64);

#[derive(Clone)]
pub(crate) struct Stat {
    pub name: String,
    pub state: u8,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    threads: u32,
    started: u64,
}

impl Stat {
    fn read(folder: impl AsFd, path: &str) -> Option<Self> {
        let mut bytes = [0; 1024];
        let length = File::from(open(folder, path).ok()?).read(&mut bytes).ok()?;
        let text = String::from_utf8_lossy(&bytes[..length]);
        // The name is the process's own choice, and may hold spaces and brackets.
        let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
        let mut fields = rest.split(' ');
        Some(Self {
            name: name.into(),
            state: *fields.next()?.as_bytes().first()?,
            parent: fields.next()?.parse().ok()?,
            group: fields.next()?.parse().ok()?,
            session: fields.next()?.parse().ok()?,
            threads: fields.nth(13)?.parse().ok()?,
            started: fields.nth(1)?.parse().ok()?,
        })
    }
}

fn open(folder: impl AsFd, path: &str) -> io::Result<OwnedFd> {
    Ok(openat(folder, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)
}

fn numbered_entries(folder: impl AsFd) -> io::Result<Vec<i32>> {
    let entries = Dir::read_from(folder)?.collect::<Result<Vec<_>, _>>()?;
    Ok(entries.iter().filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect())
}

pub(crate) struct Process {
    pub pid: i32,
    pub stat: Stat,
    folder: OwnedFd,
}

impl Process {
    pub fn identity(&self) -> Identity {
        (self.pid, self.stat.started)
    }

    pub fn cgroups(&self) -> Option<String> {
        io::read_to_string(File::from(open(&self.folder, "cgroup").ok()?)).ok()
    }

    /// Returns false only if the process is there and could not be signalled.
    pub fn signal(&self, signal: Signal) -> bool {
        matches!(pidfd_send_signal(&self.folder, signal), Ok(()) | Err(rustix::io::Errno::SRCH))
    }

    /// Whether none of its threads can run its code. `signalled` is whether SIGSTOP was sent to it
    /// before this look.
    pub fn is_still(&self, signalled: bool) -> bool {
        let states = match self.stat.threads {
            ..=1 => vec![self.stat.state],
            _ => {
                let Ok(threads) = open(&self.folder, "task").and_then(numbered_entries) else {
                    return false;
                };
                let state = |thread| {
                    Stat::read(&self.folder, &format!("task/{thread}/stat"))
                        .map_or(b'R', |s| s.state)
                };
                threads.into_iter().map(state).collect()
            }
        };
        // A thread in an uninterruptible wait, such as a vfork's parent, stops on its way out. That
        // is certain only if the signal cannot be sitting with another thread.
        let will_stop = signalled && (states.len() == 1 || states.contains(&b'T'));
        states.iter().all(|state| b"TtZX".contains(state) || (will_stop && *state == b'D'))
    }
}

pub(crate) struct Processes {
    proc: OwnedFd,
    /// Whose descendants these are. Without one, all of a PID namespace but its init.
    ancestor: Option<i32>,
}

/// Some of a tree's processes may have been missed.
pub(crate) struct Unsettled;

impl Processes {
    pub fn descendants_of_this_process() -> io::Result<Self> {
        let (proc, own) = (open(CWD, "/proc")?, getpid().as_raw_pid());
        if readlinkat(&proc, "self", [])?.to_str() != Ok(&own.to_string()) {
            return Err(io::Error::other(
                "/proc belongs to another PID namespace; mount a new one",
            ));
        }
        Ok(Self { proc, ancestor: Some(own) })
    }

    /// Call it once the tree's own `/proc` is mounted.
    pub fn of_mounted_namespace() -> io::Result<Self> {
        Ok(Self { proc: open(CWD, "/proc")?, ancestor: None })
    }

    fn hold(&self, pid: i32) -> Option<Process> {
        let folder = open(&self.proc, &pid.to_string()).ok()?;
        Some(Process { pid, stat: Stat::read(&folder, "stat")?, folder })
    }

    /// The process with this id, if it is in the tree.
    pub fn member(&self, pid: i32) -> Option<Process> {
        let process = self.hold(pid)?;
        let Some(ancestor) = self.ancestor else { return (pid != 1).then_some(process) };
        let (mut parent_id, mut elder) = (process.stat.parent, None);
        while parent_id != ancestor {
            if parent_id <= 1 {
                return None;
            }
            let parent = self.hold(parent_id);
            // Still its child afterwards, so the id had not passed to a stranger when it was opened.
            let now = Stat::read(&elder.as_ref().unwrap_or(&process).folder, "stat")?.parent;
            if now == parent_id {
                parent_id = elder.insert(parent?).stat.parent;
            } else {
                parent_id = now;
            }
        }
        Some(process)
    }

    /// Whether its parent is the keeper or the namespace's init, and so no shell.
    pub fn is_orphan(&self, process: &Process) -> bool {
        self.ancestor.map_or(process.stat.parent <= 1, |ancestor| process.stat.parent == ancestor)
    }

    /// Whether a process with this id exists, outside the tree.
    pub fn is_stranger(&self, pid: i32) -> bool {
        self.hold(pid).is_some() && self.member(pid).is_none()
    }

    /// The ids that seem to be in the tree, parents first. Only `member` is sure.
    pub fn list(&self) -> (Vec<i32>, Option<Unsettled>) {
        let Ok(all) = numbered_entries(&self.proc) else { return (Vec::new(), Some(Unsettled)) };
        let mut children = BTreeMap::<i32, Vec<i32>>::new();
        for &pid in &all {
            if let Some(stat) = Stat::read(&self.proc, &format!("{pid}/stat")) {
                children.entry(stat.parent).or_default().push(pid);
            }
        }
        let mut tree = children.remove(&self.ancestor.unwrap_or(0)).unwrap_or_default();
        let mut next = 0;
        while let Some(pid) = tree.get(next) {
            tree.extend(children.remove(pid).unwrap_or_default());
            next += 1;
        }
        // Among descendants, a process that has gone leaves a zombie to be seen. In a namespace,
        // init reaps it, and its going is the only sign that it may have left a child.
        let unsettled = (self.ancestor.is_none() && tree.len() != all.len()).then_some(Unsettled);
        tree.retain(|&pid| self.ancestor.is_some() || pid != 1);
        (tree, unsettled)
    }

    /// A loop that forks and exits outruns a full listing, but not a look at the newest ids.
    pub fn newest(&self) -> Vec<i32> {
        let last = || {
            let load = io::read_to_string(File::from(open(&self.proc, "loadavg").ok()?)).ok()?;
            load.split_whitespace().last()?.parse::<i32>().ok()
        };
        match self.ancestor {
            Some(_) => {
                last().map(|last| (last - NEWEST..=last).rev().collect()).unwrap_or_default()
            }
            None => numbered_entries(&self.proc)
                .unwrap_or_default()
                .into_iter()
                .rev()
                .take(NEWEST as usize)
                .collect(),
        }
    }

    pub fn members(&self, pids: impl IntoIterator<Item = i32>) -> impl Iterator<Item = Process> {
        pids.into_iter().filter_map(|pid| self.member(pid))
    }
}
