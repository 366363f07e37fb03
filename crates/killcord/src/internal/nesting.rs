//! How a guard inside a supervised tree makes itself known, so that the supervisor can answer for
//! it while it is frozen and say goodbye for it when it dies.
//!
//! The guard connects and sends its entry's id as one line. The supervisor replies with one byte.
//! The guard sends one more byte once it has said its own goodbye.

use std::io;
use std::time::Duration;

use killcord_proto::ids::WorkerId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::linux;

pub(crate) struct Introduction {
    supervisor: Option<String>,
    entry: Option<WorkerId>,
    socket: Option<UnixStream>,
}

impl Introduction {
    pub fn new(supervisor: Option<String>) -> Self {
        Self { supervisor, entry: None, socket: None }
    }

    /// A failure only means that nobody will speak for this guard, so it goes on regardless.
    pub async fn introduce(&mut self, entry: WorkerId) {
        let Some(name) = self.supervisor.as_ref().filter(|_| self.entry != Some(entry)) else {
            return;
        };
        let introduced = async {
            let mut socket =
                UnixStream::connect_addr(&linux::abstract_socket(name)?.into()).await?;
            socket.write_all(format!("{entry}\n").as_bytes()).await?;
            socket.read_u8().await?;
            io::Result::Ok(socket)
        };
        self.socket = tokio::time::timeout(Duration::from_secs(1), introduced)
            .await
            .ok()
            .and_then(Result::ok);
        self.entry = Some(entry);
    }

    pub async fn withdraw(&mut self) {
        if let Some(mut socket) = self.socket.take() {
            _ = socket.write_u8(b'\n').await;
        }
    }
}
