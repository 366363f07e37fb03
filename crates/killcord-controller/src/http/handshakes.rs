//! Lets a reconnecting fleet through the costly step of TLS by turns.
//!
//! The newest caller goes first. Under a crowd, the oldest is about to give up and dial again, and
//! serving callers in order would spend every handshake on one of those.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::server::Acceptor;
use tokio_rustls::server::TlsStream;

use crate::Tls;

pub(super) struct Handshakes {
    config: Arc<ServerConfig>,
    most_waiting: usize,
    line: Mutex<Line>,
}

struct Line {
    free_turns: usize,
    waiting: VecDeque<oneshot::Sender<Turn>>,
}

/// Passes on to the next caller when it is dropped.
struct Turn(Option<Arc<Handshakes>>);

impl Drop for Turn {
    fn drop(&mut self) {
        let Some(handshakes) = self.0.take() else { return };
        let mut line = handshakes.line.lock();
        while let Some(next) = line.waiting.pop_back() {
            match next.send(Turn(Some(handshakes.clone()))) {
                Ok(()) => return,
                Err(mut unwanted) => unwanted.0 = None,
            }
        }
        line.free_turns += 1;
    }
}

impl Handshakes {
    /// Half of the threads may sign at once. The rest serve those who have been let in.
    pub fn new(tls: &Tls, most_waiting: usize) -> Arc<Self> {
        let mut config = tls.config();
        // A worker dials again because its controller has gone, and the tickets with it.
        config.send_tls13_tickets = 0;
        config.ignore_client_order = true;
        let free_turns = Handle::current().metrics().num_workers().div_ceil(2);
        let line = Line { free_turns, waiting: VecDeque::new() }.into();
        Arc::new(Self { config: config.into(), most_waiting, line })
    }

    pub async fn accept(self: Arc<Self>, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        // The turn begins only once the caller's hello is here, so a slow caller holds up nobody.
        let hello = LazyConfigAcceptor::new(Acceptor::default(), stream).await.ok()?;
        let turn = self.turn().await?;
        if has_hung_up(&hello.io) {
            return None;
        }
        let signed = hello.into_stream(self.config.clone());
        drop(turn);
        signed.await.ok()
    }

    async fn turn(self: &Arc<Self>) -> Option<Turn> {
        let (sender, given) = oneshot::channel();
        let free = {
            let mut line = self.line.lock();
            if line.waiting.len() == self.most_waiting {
                line.waiting.pop_front();
            }
            line.waiting.push_back(sender);
            let is_free = line.free_turns > 0;
            line.free_turns -= usize::from(is_free);
            is_free.then(|| Turn(Some(self.clone())))
        };
        drop(free);
        let turn = given.await.ok()?;
        // All else that is ready goes first, so handshakes end as fast as they begin.
        tokio::task::yield_now().await;
        Some(turn)
    }
}

fn has_hung_up(stream: &TcpStream) -> bool {
    let peeked = recv(stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
    !matches!(peeked, Ok((1, _)) | Err(Errno::WOULDBLOCK | Errno::INTR))
}
