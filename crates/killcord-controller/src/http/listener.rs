//! Accepts connections, and drops the oldest of those that have shown no token.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use killcord_net::address::Transport;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::handshakes::Handshakes;
use crate::engine::Engine;
use crate::{Tls, linux};

const MOST_UNAUTHENTICATED: u64 = 4096;
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const HEADER_BYTES: usize = 32 * 1024;

/// A whole fleet redials at once after a restart, so the backlog is as long as the kernel allows.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(65_535)
}

/// A connection's place among those that have shown no valid token.
#[derive(Clone)]
pub(super) struct Unauthenticated {
    number: u64,
    all: Arc<Mutex<BTreeMap<u64, oneshot::Sender<()>>>>,
}

impl Unauthenticated {
    pub fn leave(&self) {
        self.all.lock().remove(&self.number);
    }
}

pub(crate) async fn accept(listener: TcpListener, tls: Option<Tls>, engine: Arc<Engine>) {
    // Strangers get at most a quarter of the files, so that workers and stops always have some.
    let most_unauthenticated = MOST_UNAUTHENTICATED.min(linux::raise_file_limit() / 4) as usize;
    let routes = TowerToHyperService::new(super::router(engine));
    let tls = tls.map(|tls| Handshakes::new(&tls, most_unauthenticated));
    let all = Arc::new(Mutex::new(BTreeMap::new()));
    for number in 0.. {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection; if files have run out, raise `ulimit -n`");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        _ = stream.set_nodelay(true);
        // Refusing the newcomer instead would let idle connections lock a stop out.
        let (evict, evicted) = oneshot::channel();
        let mut waiting = all.lock();
        waiting.insert(number, evict);
        if waiting.len() > most_unauthenticated
            && let Some((_, oldest)) = waiting.pop_first()
        {
            _ = oldest.send(());
        }
        drop(waiting);

        let (unauthenticated, routes, tls) =
            (Unauthenticated { number, all: all.clone() }, routes.clone(), tls.clone());
        tokio::spawn(async move {
            let serving = async {
                // After a restart thousands arrive at once, and need no buffers until they speak.
                timeout(HEADER_TIMEOUT, stream.readable()).await.ok()?.ok()?;
                let transport: Transport = match tls {
                    None => Box::new(stream),
                    Some(handshakes) => {
                        let secured = Box::pin(timeout(HEADER_TIMEOUT, handshakes.accept(stream)));
                        Box::new(secured.await.ok()??)
                    }
                };
                Box::pin(converse(transport, &routes, &unauthenticated)).await.ok()
            };
            tokio::select! {
                _ = serving => {}
                Ok(()) = evicted => {}
            }
            unauthenticated.leave();
        });
    }
}

async fn converse(
    transport: Transport,
    routes: &TowerToHyperService<axum::Router>,
    unauthenticated: &Unauthenticated,
) -> hyper::Result<()> {
    let service = service_fn(|mut request: hyper::Request<_>| {
        request.extensions_mut().insert(unauthenticated.clone());
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(HEADER_BYTES);
    http.serve_connection(TokioIo::new(transport), service).with_upgrades().await
}
