//! Meets the guards in a supervisor's tree or a parent's forks, and says goodbye for each whose
//! process ends.

use std::io::{self, Read};
use std::time::Duration;

use killcord_net::linux::abstract_socket;
use killcord_net::random;
use killcord_proto::base::ids::WorkerId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{JoinSet, spawn_blocking};

use super::HAS_CHILDREN;
use crate::witness::notes::Note;
use crate::{Guard, linux};

pub struct NestedGuardListener {
    pub name: String,
    listener: std::os::unix::net::UnixListener,
}

impl NestedGuardListener {
    pub fn open() -> io::Result<Self> {
        let name = format!("killcord-{}", WorkerId(random()));
        let listener = std::os::unix::net::UnixListener::bind_addr(&abstract_socket(&name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { name, listener })
    }

    /// Runs until it is dropped. Anybody on the host can connect, so `admits` judges their process id.
    pub async fn serve(self, guard: Guard, admits: impl Fn(i32) -> bool + Clone + Send + 'static) {
        let Ok(listener) = UnixListener::from_std(self.listener) else { return };
        let mut following = JoinSet::new();
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            while following.try_join_next().is_some() {}
            if following.len() < killcord_proto::base::limits::GUARDS_PER_TREE {
                following.spawn(follow_guard(socket, admits.clone(), guard.clone()));
            }
        }
    }
}

async fn follow_guard(
    mut socket: UnixStream,
    admits: impl Fn(i32) -> bool,
    guard: Guard,
) -> Option<()> {
    let pid = socket.peer_cred().ok()?.pid()?;
    let process = linux::ProcessWatch::new(pid).ok().filter(|_| admits(pid))?;
    let identity = linux::Identity::of(pid)?;

    let mut line = [0; 33];
    socket.read_exact(&mut line).await.ok()?;
    let entry: WorkerId = str::from_utf8(&line).ok()?.trim_end().parse().ok()?;
    guard.shared().with(|worker| worker.add_nested_guard(entry)).ok().filter(|room| *room)?;
    // It dies with a supervisor's tree, and can leave no note of its own from in there.
    let notes = guard.shared().background.notes.clone();
    let tree = guard
        .shared()
        .with(|worker| worker.spec().tree_secret_hash.and(worker.ledger_id()))
        .ok()?;
    let note = notes.as_ref().zip(tree).map(|(notes, ledger)| notes.add_entry(entry, Some(ledger)));
    let remove_note = || note.iter().for_each(Note::remove);
    _ = socket.write_u8(b'\n').await;
    // A closed socket is not a goodbye: only the guard's word or its process's end is.
    let mut has_children = false;
    loop {
        tokio::select! {
            biased;
            Ok(byte) = socket.read_u8() => match byte {
                HAS_CHILDREN => has_children = true,
                _ => {
                    remove_note();
                    return guard.shared().with(|worker| worker.remove_nested_guard(entry)).ok();
                }
            },
            Ok(()) = process.ended() => break,
            else => return None,
        }
    }
    // The runtime may have heard of the end before the last byte.
    has_children |= socket.into_std().ok()?.read(&mut [0]).is_ok_and(|length| length > 0);
    // What its actions started is its work too, and has not died with it.
    loop {
        let notes = notes.clone();
        let goes_on = move || {
            notes.is_some_and(|notes| notes.show_work_of(identity))
                || (has_children
                    && linux::all_marks()
                        .is_none_or(|marks| marks.contains(&identity.generation())))
        };
        if !spawn_blocking(goes_on).await.ok()? {
            break;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    remove_note();
    guard.shared().with(|worker| worker.on_nested_guard_exited(entry)).ok()
}
