//! Finds the entries of guards whose containers have ended.
//!
//! A guard leaves notes in its `/dev/shm`, filed under its PID namespace. When the first process of a
//! namespace has ended, so has every other, so each entry noted under it is proved dead.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use killcord_proto::base::ids::WorkerId;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Dir, Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// The pod writes these folders, so each count has a limit.
const ENTRIES_PER_CONTAINER: usize = 1000;
const NAMES_PER_FOLDER: usize = 2000;
const FOLDER: OFlags =
    OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

struct Container {
    first_process: OwnedFd,
    /// While it is open, no other namespace gets its number.
    namespace: File,
    /// While it is open, the notes outlast the pod.
    shared_memory: Option<OwnedFd>,
}

#[derive(Default)]
pub struct Witness {
    containers: HashMap<Pid, Container>,
}

impl Witness {
    /// A container that is `starting` may not have its own root yet, so it is looked at again.
    pub fn see(&mut self, pid: Pid, is_starting: bool) {
        let known = self.containers.get(&pid);
        if known.is_none_or(|known| is_starting && !has_ended(&known.first_process))
            && let Some(container) = Container::begun_by(pid)
        {
            self.containers.insert(pid, container);
        }
    }

    pub fn take_the_dead(&mut self) -> Vec<WorkerId> {
        let each = self.containers.values().map(|it| PollFd::new(&it.first_process, PollFlags::IN));
        if poll(&mut each.collect::<Vec<_>>(), Some(&Timespec::default())) == Ok(0) {
            return Vec::new();
        }
        let ended = self.containers.extract_if(|_, it| has_ended(&it.first_process));
        ended.flat_map(|(_, container)| container.entries()).flatten().collect()
    }
}

fn has_ended(process: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

impl Container {
    fn begun_by(pid: Pid) -> Option<Self> {
        let first_process = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))?;
        let namespace = File::open(format!("/proc/{pid}/ns/pid")).ok()?;
        let root = File::open(format!("/proc/{pid}/root")).ok()?;
        let shared_memory =
            openat2(root, "dev/shm", FOLDER, Mode::empty(), ResolveFlags::IN_ROOT).ok();
        // Otherwise the id may have passed to another process meanwhile.
        (!has_ended(&first_process)).then_some(Self { first_process, namespace, shared_memory })
    }

    /// From the files `killcord-UID/BOOT-PIDNS-TIMENS/PID-START/entry-ID-LEDGER`.
    fn entries(self) -> Option<Vec<WorkerId>> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let own = format!("{}-{}-", boot.trim(), self.namespace.metadata().ok()?.ino());
        let users = folders(self.shared_memory?, "killcord-");
        let processes =
            users.flat_map(|user| folders(user, &own)).flat_map(|host| folders(host, ""));
        let entry = |note: String| note.strip_prefix("entry-")?.split_once('-')?.0.parse().ok();
        Some(processes.flat_map(names).filter_map(entry).take(ENTRIES_PER_CONTAINER).collect())
    }
}

fn names(folder: impl AsFd) -> Vec<String> {
    let files = Dir::read_from(folder).into_iter().flatten().flatten().take(NAMES_PER_FOLDER);
    let names = files.map(|file| file.file_name().to_string_lossy().into_owned());
    names.filter(|name| !name.starts_with('.')).collect()
}

/// It follows no link, since one could lead to the notes of a living process.
fn folders(parent: OwnedFd, prefix: &str) -> impl Iterator<Item = OwnedFd> {
    let wanted = names(&parent).into_iter().filter(move |name| name.starts_with(prefix));
    wanted.filter_map(move |name| openat(&parent, name, FOLDER, Mode::empty()).ok())
}
