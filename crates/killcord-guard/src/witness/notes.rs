//! The notes that a process leaves on tmpfs, and what they prove once it has died.
//!
//! Each is an empty file in `/dev/shm/killcord-UID/BOOT-PIDNS-TIMENS/PID-START`:
//!
//! | name | meaning |
//! | --- | --- |
//! | `entry-ID-LEDGER` | The process speaks for this entry. `LEDGER` is `any` until it is known. |
//! | `child-PID-START` | That process may be doing its work. |
//! | `doubt` | It may have work that no other note shows. |

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use killcord_net::settings;
use killcord_proto::base::ids::{LedgerId, WorkerId};
use parking_lot::Mutex;

use crate::linux::{self, Identity};

const DOUBT: &str = "doubt";
/// Past this many dead processes that nobody has spoken for, the oldest are dropped.
const MOST_DEAD: usize = 1000;
/// Time for a child that was just being started to show its marks.
const BETWEEN_SEARCHES: Duration = Duration::from_millis(10);

/// One process's notes.
#[derive(Clone)]
pub(crate) struct Folder {
    path: PathBuf,
    pub owner: Identity,
}

#[derive(Clone)]
pub(crate) struct Note {
    path: PathBuf,
    pub entry: WorkerId,
    pub ledger: Option<LedgerId>,
}

impl Note {
    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    pub fn remove(&self) {
        _ = fs::remove_file(&self.path);
    }
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|file| Ok(file?.file_name().to_string_lossy().into_owned())).collect()
}

impl Folder {
    pub fn entries(&self) -> Vec<Note> {
        let read = |name: String| {
            let (entry, ledger) = name.strip_prefix("entry-")?.split_once('-')?;
            let (entry, ledger) = (entry.parse().ok()?, ledger.parse().ok());
            Some(Note { path: self.path.join(&name), entry, ledger })
        };
        names_in(&self.path).unwrap_or_default().into_iter().filter_map(read).collect()
    }

    /// A note from a newer Killcord counts as doubt.
    pub fn shows_no_work(&self) -> bool {
        let is_over = |name: &String| {
            name.starts_with("entry-") || child_in(name).is_some_and(Identity::has_ended)
        };
        names_in(&self.path).is_ok_and(|names| names.iter().all(is_over))
    }

    /// The entries go first, so that nobody finds one without the notes that speak against it.
    pub fn remove(&self) {
        self.entries().iter().for_each(Note::remove);
        _ = fs::remove_dir_all(&self.path);
    }
}

fn child_in(name: &str) -> Option<Identity> {
    Identity::parse(name.strip_prefix("child-")?)
}

/// Of these entries of ended processes, those whose work has ended too. It can block.
pub(super) fn with_nothing_left(mut ended: Vec<(Folder, Vec<Note>)>) -> Vec<Note> {
    ended.retain(|(folder, _)| folder.shows_no_work());
    for pause in [Duration::ZERO, BETWEEN_SEARCHES] {
        if !ended.is_empty() {
            std::thread::sleep(pause);
            let marks = linux::all_marks();
            ended.retain(|(folder, _)| {
                marks.as_ref().is_some_and(|it| !it.contains(&folder.owner.family()))
            });
        }
    }
    ended.into_iter().flat_map(|(_, notes)| notes).filter(Note::exists).collect()
}

/// This process's notes, and the way to its neighbours'.
pub struct Notes {
    host: PathBuf,
    pub(crate) own: Folder,
    /// Set once a note could not be left. The others would then mislead.
    has_given_up: AtomicBool,
    has_children: AtomicBool,
    doubts: Mutex<usize>,
}

impl Notes {
    /// Under a supervisor there are none, since that one sees the process end.
    pub(crate) fn open() -> Option<Self> {
        if std::env::var_os(settings::SUPERVISOR).is_some() || !settings::allows_witnesses().ok()? {
            return None;
        }
        let user = rustix::process::geteuid().as_raw();
        let top = PathBuf::from(format!("/dev/shm/killcord-{user}"));
        _ = DirBuilder::new().mode(0o700).create(&top);
        // Anybody could have made it first.
        let found = fs::symlink_metadata(&top).ok()?;
        if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
            return None;
        }
        let (host, owner) = (top.join(linux::boot_and_namespaces()?), Identity::own()?);
        _ = fs::create_dir(&host);
        let own = Folder { path: host.join(owner.to_string()), owner };
        let (has_given_up, has_children, doubts) = Default::default();
        Some(Self { host, own, has_given_up, has_children, doubts })
    }

    fn leave(&self, name: &str) -> PathBuf {
        let path = self.own.path.join(name);
        _ = fs::create_dir(&self.own.path);
        if File::create(&path).is_err() {
            self.has_given_up.store(true, Ordering::SeqCst);
        }
        if self.has_given_up.load(Ordering::SeqCst) {
            self.own.remove();
        }
        path
    }

    pub(crate) fn add_entry(&self, entry: WorkerId, ledger: Option<LedgerId>) -> Note {
        let of = ledger.map_or("any".into(), |ledger| ledger.to_string());
        Note { path: self.leave(&format!("entry-{entry}-{of}")), entry, ledger }
    }

    /// Nobody will speak for this process while that one lives.
    pub fn add_child(&self, pid: i32) {
        if let Some(child) = Identity::of(pid) {
            self.leave(&format!("child-{child}"));
            self.has_children.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn drop_ended_children(&self) {
        if self.has_children.load(Ordering::Relaxed) {
            for name in names_in(&self.own.path).unwrap_or_default() {
                if child_in(&name).is_some_and(Identity::has_ended) {
                    _ = fs::remove_file(self.own.path.join(name));
                }
            }
        }
    }

    /// Nobody will speak for this process if it dies while the value lives.
    pub fn doubt(self: &Arc<Self>) -> Doubt {
        let mut doubts = self.doubts.lock();
        if *doubts == 0 {
            self.leave(DOUBT);
        }
        *doubts += 1;
        Doubt { notes: self.clone(), forks: linux::forks() }
    }

    /// Whether a neighbour's own notes show work that has outlived it.
    pub(crate) fn show_work_of(&self, owner: Identity) -> bool {
        let folder = Folder { path: self.host.join(owner.to_string()), owner };
        folder.path.exists() && !folder.shows_no_work()
    }

    /// How many processes with notes are alive, and the folders of those that have ended.
    pub(super) fn survey(&self) -> (u32, Vec<Folder>) {
        let folder = |name: String| {
            Some(Folder { owner: Identity::parse(&name)?, path: self.host.join(name) })
        };
        let all = names_in(&self.host).unwrap_or_default().into_iter().filter_map(folder);
        let (mut dead, living): (Vec<_>, Vec<_>) = all.partition(|it| it.owner.has_ended());
        dead.sort_by_key(|folder| std::cmp::Reverse(folder.owner));
        dead.drain(dead.len().min(MOST_DEAD)..).for_each(|folder| folder.remove());
        (living.len() as u32, dead)
    }
}

pub struct Doubt {
    notes: Arc<Notes>,
    forks: u64,
}

impl Doubt {
    /// Leaves it to another process to settle, by removing this file.
    pub fn hand_over(self) -> PathBuf {
        let path = self.notes.own.path.join(DOUBT);
        std::mem::forget(self);
        path
    }
}

impl Drop for Doubt {
    fn drop(&mut self) {
        // A forked child has only a copy.
        if self.forks == linux::forks() {
            let mut doubts = self.notes.doubts.lock();
            *doubts -= 1;
            if *doubts == 0 {
                _ = fs::remove_file(self.notes.own.path.join(DOUBT));
            }
        }
    }
}
