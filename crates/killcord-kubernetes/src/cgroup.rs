//! The cgroups that the kubelet makes for pods, under either of its drivers.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

/// Where the chart mounts the node's `/sys/fs/cgroup`.
const MOUNT: &str = "/host/cgroup";

/// The cgroup that holds all pods, this process's own among them.
pub fn pods_root() -> anyhow::Result<PathBuf> {
    ensure!(
        Path::new(MOUNT).join("cgroup.controllers").exists(),
        "{MOUNT} is not the node's cgroup v2 tree. The agent runs in its chart's DaemonSet, and cannot use cgroup v1"
    );
    let listed = fs::read_to_string("/proc/self/cgroup")?;
    let own = Path::new(listed.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
    let is_of_pods = |path: &&Path| path.to_string_lossy().contains("kubepods");
    let root = own.ancestors().filter(is_of_pods).last();
    let root = Path::new(MOUNT)
        .join(root.context("this pod cannot see its own cgroup; is it privileged?")?);
    ensure!(
        root.join("cgroup.kill").exists(),
        "this kernel has no cgroup.kill, which came in Linux 5.14"
    );
    Ok(root)
}

/// From `podUID`, or from systemd's `kubepods-burstable-podUID.slice`.
fn uid_in(name: &str) -> Option<String> {
    let uid = name.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
    (uid.len() >= 32 && uid.chars().all(|c| c == '-' || c.is_ascii_hexdigit())).then_some(uid)
}

/// One cgroup, told by its inode from a later one at the same path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cgroup {
    inode: u64,
    pub path: PathBuf,
}

pub struct Events {
    pub is_frozen: bool,
    pub is_empty: bool,
}

pub fn children(path: &Path) -> impl Iterator<Item = Cgroup> + use<> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|entry| Cgroup { inode: entry.ino(), path: entry.path() })
}

/// Those in that very cgroup, and not in those beneath it.
pub fn processes(path: &Path) -> Vec<Pid> {
    let listed = fs::read_to_string(path.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect()
}

/// The kernel removes a cgroup only when it is empty.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NODEV))
}

/// With its UID, each pod directly beneath the root or beneath a class of service.
pub fn pods(root: &Path) -> impl Iterator<Item = (String, Cgroup)> {
    let in_classes = classes(root).flat_map(|class| children(&class.path));
    children(root).chain(in_classes).filter_map(|cgroup| Some((cgroup.uid()?, cgroup)))
}

pub fn classes(root: &Path) -> impl Iterator<Item = Cgroup> {
    children(root).filter(|cgroup| cgroup.uid().is_none())
}

impl Cgroup {
    fn uid(&self) -> Option<String> {
        uid_in(self.path.file_name()?.to_str()?)
    }

    fn open(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let folder = File::open(&self.path)?;
        if folder.metadata()?.ino() != self.inode {
            return Err(Errno::NOENT.into());
        }
        Ok(openat(folder, name, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub fn set_frozen(&self, is_frozen: bool) -> io::Result<()> {
        self.open("cgroup.freeze", OFlags::WRONLY)?.write_all(if is_frozen { b"1" } else { b"0" })
    }

    pub fn kill(&self) -> io::Result<()> {
        self.open("cgroup.kill", OFlags::WRONLY)?.write_all(b"1")
    }

    pub fn events(&self) -> io::Result<Events> {
        let text = io::read_to_string(self.open("cgroup.events", OFlags::RDONLY)?)?;
        let shows = |event| text.lines().any(|line| line == event);
        Ok(Events { is_frozen: shows("frozen 1"), is_empty: shows("populated 0") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_drivers_names_give_the_uid() {
        let uid = "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0";
        let slice = format!("kubelet-kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for name in [format!("pod{uid}"), slice] {
            assert_eq!(uid_in(&name).as_deref(), Some(uid));
        }
        for name in ["besteffort", "kubepods-besteffort.slice", "pod"] {
            assert_eq!(uid_in(name), None);
        }
    }
}
