use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Open,
    /// Connections stay up, and nothing passes.
    Hang,
    /// Connections are closed, and new ones too.
    Close,
    /// What the controller sends is kept back.
    HoldReplies,
    /// What the controller has sent arrives, and it is told nothing more.
    HoldRequests,
}

/// Stands between a worker and its controller.
pub struct Proxy {
    pub url: String,
    mode: watch::Sender<Mode>,
    held_replies: watch::Receiver<usize>,
    _runtime: Runtime,
}

impl Proxy {
    pub fn to(controller: SocketAddr) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let ((mode, modes), (held, held_replies)) = (watch::channel(Mode::Open), watch::channel(0));
        runtime.spawn(async move {
            while let Ok((worker, _)) = listener.accept().await {
                let (mut modes, held) = (modes.clone(), held.clone());
                tokio::spawn(async move {
                    let Ok(controller) = TcpStream::connect(controller).await else { return };
                    let ((from_worker, to_worker), (from_controller, to_controller)) =
                        (worker.into_split(), controller.into_split());
                    let requests =
                        pump(from_worker, to_controller, modes.clone(), Mode::HoldRequests, None);
                    let replies = pump(
                        from_controller,
                        to_worker,
                        modes.clone(),
                        Mode::HoldReplies,
                        Some(held),
                    );
                    tokio::select! {
                        biased;
                        _ = modes.wait_for(|mode| *mode == Mode::Close) => {}
                        () = requests => {}
                        () = replies => {}
                    }
                });
            }
        });
        Self { url, mode, held_replies, _runtime: runtime }
    }

    /// Returns once nothing more can pass under the old mode.
    pub fn set(&self, mode: Mode) {
        self.mode.send_replace(mode);
        std::thread::sleep(Duration::from_millis(10));
    }

    pub fn held_replies(&self) -> usize {
        *self.held_replies.borrow()
    }
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut modes: watch::Receiver<Mode>,
    held_by: Mode,
    held: Option<watch::Sender<usize>>,
) {
    let mut bytes = vec![0; 64 * 1024];
    loop {
        let length = from.read(&mut bytes).await.unwrap_or(0);
        if *modes.borrow() == held_by {
            held.as_ref().inspect(|held| held.send_modify(|count| *count += 1));
        }
        _ = modes.wait_for(|mode| ![Mode::Hang, held_by].contains(mode)).await;
        if length == 0 || to.write_all(&bytes[..length]).await.is_err() {
            return;
        }
    }
}
