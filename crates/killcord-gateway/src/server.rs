//! The gateway's port and threads, and how it leaves.

use std::cmp::Reverse;
use std::convert::Infallible;
use std::io;
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use killcord_guard::roles::GatewayGuard;
use killcord_net::address::Stream;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

use crate::access::Audience;
use crate::metrics::Metrics;
use crate::proxy::Proxy;
use crate::spending::Prices;
use crate::upstream::Upstream;
use crate::valve::Valves;
use crate::{Route, mcp};

const HEADER_BYTES: usize = 128 * 1024;
/// Also how long a connection may sit idle between requests.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(10);
const STREAMS_PER_CONNECTION: u32 = 256;
static CONNECTIONS: Semaphore = Semaphore::const_new(50_000);

pub struct Gateway {
    pub guard: GatewayGuard,
    pub routes: Vec<Route>,
    pub tls: Option<ServerConfig>,
    pub threads: NonZero<usize>,
    pub access_log: bool,
    /// Where it serves its metrics.
    pub metrics_port: Option<TcpListener>,
    pub prices: Prices,
}

impl Gateway {
    /// Serves until `leave` completes, lets requests finish until `hurry` does, and says goodbye.
    /// Returns whether a controller stored that.
    pub async fn serve(
        self,
        listener: TcpListener,
        leave: impl Future,
        hurry: impl Future,
    ) -> io::Result<bool> {
        let Self { guard, mut routes, tls, threads, access_log, metrics_port, prices } = self;
        let prices = Arc::new(prices);
        let metrics = metrics_port.map(|port| {
            let metrics = Arc::new(Metrics::new().expect("the names are valid and distinct"));
            tokio::spawn(metrics.clone().serve(port, guard.clone()));
            metrics
        });
        let audience = (access_log || metrics.is_some())
            .then(|| Arc::new(Audience { log: access_log, metrics }));
        for route in &routes {
            _ = route.key.clone().map(|key| tokio::spawn(key.keep_fresh(route.origin())));
        }
        routes.sort_by_key(|route| Reverse(route.prefix.len()));
        let (routes, valves): (Vec<_>, Arc<Valves>) =
            (routes.into_iter().map(Arc::new).collect(), Arc::default());
        let tls = tls.map(|mut config| {
            config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];
            TlsAcceptor::from(Arc::new(config))
        });
        // A request never leaves its thread, and neither do its upstream connections.
        let lane = |_| {
            let upstreams =
                routes.iter().map(|route| Upstream::new(route.clone(), valves.clone())).collect();
            Ok((
                start_thread()?,
                Arc::new(Proxy {
                    guard: guard.clone(),
                    upstreams,
                    audience: audience.clone(),
                    prices: prices.clone(),
                }),
            ))
        };
        let lanes = (0..threads.get()).map(lane).collect::<io::Result<Vec<_>>>()?;
        tokio::spawn(keep_sweeping(guard.clone(), valves.clone()));

        let connections = GracefulShutdown::new();
        tokio::select! {
            () = accept(listener, &lanes, tls, &connections) => {}
            _ = leave => {}
        }
        let drained = async {
            connections.shutdown().await;
            // WebSockets and MCP calls have left their connections behind.
            while valves.sweep() + mcp::open_calls() > 0 {
                sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            () = drained => {}
            _ = hurry => {}
        }
        // A call that its server will not cancel must not be counted as ended by a goodbye.
        Ok(timeout(GOODBYE_TIMEOUT, guard.close()).await.unwrap_or(false))
    }
}

fn start_thread() -> io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("gateway".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

/// On a thread that carries no traffic, so that no amount of it delays a cut.
async fn keep_sweeping(guard: GatewayGuard, valves: Arc<Valves>) {
    loop {
        let news = guard.progress();
        valves.sweep();
        news.await;
    }
}

async fn accept(
    listener: TcpListener,
    lanes: &[(Handle, Arc<Proxy>)],
    tls: Option<TlsAcceptor>,
    connections: &GracefulShutdown,
) {
    for (thread, proxy) in lanes.iter().cycle() {
        let stream = match listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
            Ok(stream) => stream,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection; if files have run out, raise `ulimit -n`");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let Ok(place) = CONNECTIONS.try_acquire() else { continue };
        let (proxy, tls, watcher) = (proxy.clone(), tls.clone(), connections.watcher());
        thread.spawn(async move {
            let (_place, stream) = (place, TcpStream::from_std(stream).ok()?);
            stream.set_nodelay(true).ok()?;
            timeout(HEADER_TIMEOUT, stream.readable()).await.ok()?.ok()?;
            match tls {
                None => converse(stream, proxy, watcher).await,
                Some(tls) => {
                    Box::pin(async {
                        converse(
                            timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await.ok()?.ok()?,
                            proxy,
                            watcher,
                        )
                        .await
                    })
                    .await
                }
            }
        });
    }
}

async fn converse(
    stream: impl Stream + 'static,
    proxy: Arc<Proxy>,
    watcher: Watcher,
) -> Option<()> {
    let service = service_fn(move |request| {
        let proxy = proxy.clone();
        async { Ok::<_, Infallible>(proxy.handle(request).await) }
    });
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(HEADER_BYTES);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(HEADER_TIMEOUT)
        .max_header_list_size(HEADER_BYTES as u32)
        .max_concurrent_streams(STREAMS_PER_CONNECTION);
    watcher.watch(http.serve_connection_with_upgrades(TokioIo::new(stream), service)).await.ok()
}
