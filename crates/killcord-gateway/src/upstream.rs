//! Connections to one upstream. Each carries one request at a time, so a cut can simply close it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use killcord::Refusal;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::memory::NoRoom;
use crate::valve::{Permit, Valve, Valves};
use crate::{BoxError, Route, egress};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For each direction of a connection, and so also the limit on a response's headers.
const BUFFER_BYTES: usize = 128 << 10;
const MOST_IDLE: usize = 1024;

pub(crate) type Upload = Either<Incoming, Full<Bytes>>;

pub(crate) enum Failure {
    Cut(Refusal),
    Slow,
    Broken(BoxError),
    /// The connection broke under an MCP call that the server may have begun.
    Lost(BoxError),
    NoRoom(&'static str, NoRoom),
}

/// One thread's connections for one route.
pub(crate) struct Upstream {
    pub route: Arc<Route>,
    valves: Arc<Valves>,
    idle: Mutex<Vec<(Valve, http1::SendRequest<Upload>)>>,
}

/// A connection in use. Dropping it closes the connection, and then ends the action.
pub(crate) struct Exchange {
    pub valve: Valve,
    sender: Option<http1::SendRequest<Upload>>,
    reusable: bool,
    pub upstream: Arc<Upstream>,
}

impl Exchange {
    /// The whole response has been read.
    pub fn finished(mut self) {
        self.valve.answered();
        self.reusable = true;
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let mut idle = self.upstream.idle.lock();
        match self
            .sender
            .take()
            .filter(|sender| self.reusable && idle.len() < MOST_IDLE && sender.is_ready())
        {
            Some(sender) if self.valve.release().is_some() => {
                idle.push((self.valve.clone(), sender))
            }
            _ => self.valve.close(),
        }
    }
}

impl Upstream {
    pub fn new(route: Arc<Route>, valves: Arc<Valves>) -> Arc<Self> {
        Arc::new(Self { route, valves, idle: Mutex::default() })
    }

    fn checkout(self: &Arc<Self>, mut permit: Permit) -> Exchange {
        let exchange =
            |valve, sender| Exchange { valve, sender, reusable: false, upstream: self.clone() };
        loop {
            let Some((valve, sender)) = self.idle.lock().pop() else {
                return exchange(self.valves.add(permit), None);
            };
            if !sender.is_ready() {
                continue;
            }
            match valve.open(permit) {
                Ok(()) => return exchange(valve, Some(sender)),
                Err(unused) => permit = unused,
            }
        }
    }

    /// Returns once the response's head has arrived. An MCP call that has been sent is waited for
    /// without end, and `call_is_slow` is told when its time is up.
    pub async fn send(
        self: &Arc<Self>,
        mut request: Request<Upload>,
        mut permit: Permit,
        call_is_slow: impl Fn(),
    ) -> Result<(Response<Incoming>, Exchange), Failure> {
        loop {
            let mut exchange = self.checkout(permit);
            let (valve, reused) = (exchange.valve.clone(), exchange.sender.is_some());
            let sent = {
                let mut sending = std::pin::pin!(self.send_on(&mut exchange, request));
                let mut time_limit = self.route.timeout;
                loop {
                    tokio::select! {
                        biased;
                        refusal = valve.until_cut() => return Err(Failure::Cut(refusal)),
                        sent = timeout(time_limit, &mut sending) => match sent {
                            Ok(sent) => break sent,
                            // A hold is not the upstream's slowness.
                            Err(_) if valve.was_held() => {}
                            Err(_) if valve.has_sent_call() => {
                                call_is_slow();
                                time_limit = Duration::MAX;
                            }
                            Err(_) => return Err(Failure::Slow),
                        },
                    }
                }
            };
            match sent {
                Ok(response) => return Ok((response, exchange)),
                // The idle connection closed before any of the request was written.
                Err((_, Some(unsent))) if reused && let Some(kept) = valve.release() => {
                    (request, permit) = (*unsent, kept)
                }
                Err((error, _)) if valve.has_sent_call() => return Err(Failure::Lost(error)),
                Err((error, _)) => {
                    return Err(valve.refusal().map_or(Failure::Broken(error), Failure::Cut));
                }
            }
        }
    }

    async fn send_on(
        &self,
        exchange: &mut Exchange,
        request: Request<Upload>,
    ) -> Result<Response<Incoming>, (BoxError, Option<Box<Request<Upload>>>)> {
        if exchange.sender.is_none() {
            // Boxed, so that requests on an open connection do not carry a handshake's state.
            match Box::pin(self.connect(&exchange.valve)).await.map_err(|error| (error, None))? {
                Either::Left(sender) => exchange.sender = Some(sender),
                Either::Right(mut sender) => {
                    return Box::pin(sender.send_request(request))
                        .await
                        .map_err(|error| (error.into(), None));
                }
            }
        }
        let sent =
            exchange.sender.as_mut().expect("it is connected").try_send_request(request).await;
        sent.map_err(|mut error| {
            let unsent = error.take_message().map(Box::new);
            (error.into_error().into(), unsent)
        })
    }

    async fn connect(
        &self,
        valve: &Valve,
    ) -> Result<Either<http1::SendRequest<Upload>, http2::SendRequest<Upload>>, BoxError> {
        let Route { upstream, tls, http2, proxy, .. } = &*self.route;
        let host = upstream.host().unwrap_or_default().trim_matches(['[', ']']);
        let port = upstream.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
        let socket = match proxy {
            Some(proxy) => timeout(CONNECT_TIMEOUT, egress::through(proxy, upstream)).await??,
            None => timeout(CONNECT_TIMEOUT, TcpStream::connect((host, port))).await??,
        };
        socket.set_nodelay(true)?;
        valve.connected(socket);
        let transport: Box<dyn Transport> = match tls {
            Some(tls) => Box::new(tls.connect(host.to_owned().try_into()?, valve.clone()).await?),
            None => Box::new(valve.clone()),
        };
        valve.count_writes();
        if *http2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(transport)).await?;
            tokio::spawn(connection);
            return Ok(Either::Right(sender));
        }
        let (sender, connection) = http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            .handshake(TokioIo::new(transport))
            .await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Either::Left(sender))
    }
}

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}
