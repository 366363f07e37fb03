//! Meets the guards inside the tree, and says goodbye for each whose process ends.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use killcord::Guard;
use killcord::internal::{linux, random, with_worker};
use killcord_proto::ids::WorkerId;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

use crate::sys;
use crate::tree::processes::Processes;

pub(crate) struct Reception {
    pub name: String,
    listener: UnixListener,
    tree: Arc<Processes>,
}

impl Reception {
    pub fn open() -> io::Result<Self> {
        let name = format!("killcord-{}", WorkerId(random()));
        let listener = UnixListener::bind_addr(&linux::abstract_socket(&name)?.into())?;
        Ok(Self { name, listener, tree: Arc::new(Processes::descendants_of_this_process()?) })
    }

    /// Runs until it is dropped.
    pub async fn serve(self, guard: Guard) {
        let mut attending = JoinSet::new();
        loop {
            let Ok((socket, _)) = self.listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            while attending.try_join_next().is_some() {}
            if attending.len() < killcord_proto::limits::GUARDS_PER_TREE {
                attending.spawn(attend(socket, self.tree.clone(), guard.clone()));
            }
        }
    }
}

async fn attend(mut socket: UnixStream, tree: Arc<Processes>, guard: Guard) -> Option<()> {
    // Anybody on the host can connect, and only what is in the tree freezes and dies with it.
    let pid = socket.peer_cred().ok()?.pid()?;
    let process = sys::readable(pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?).ok()?;
    tree.member(pid)?;

    let mut line = [0; 33];
    socket.read_exact(&mut line).await.ok()?;
    let entry: WorkerId = str::from_utf8(&line).ok()?.trim_end().parse().ok()?;
    with_worker(&guard, |worker| worker.enclose(entry)).ok().filter(|room| *room)?;
    _ = socket.write_u8(b'\n').await;
    // A closed socket is not a goodbye: only the guard's word or its process's end is.
    tokio::select! {
        biased;
        Ok(_) = socket.read_u8() => with_worker(&guard, |worker| worker.unenclose(entry)).ok(),
        Ok(_) = process.readable() => with_worker(&guard, |worker| worker.witness_end(entry)).ok(),
        else => None,
    }
}
