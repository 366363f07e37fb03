//! Text frames on an open WebSocket, for both ends of the stream.
//!
//! Sending never waits, and any task may do it, so that a push need not wake a task for each worker.

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use killcord_proto::api::ErrorBody;
use killcord_proto::base::limits;
use killcord_proto::wire::STREAM_PATH;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
pub use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::protocol::{WebSocketConfig, WebSocketContext};
use tokio_tungstenite::tungstenite::{Error, Message, Utf8Bytes};

use super::address::Address;
use super::address::Transport;
use super::settings::Settings;

/// Holds a renewal or a push whole. A controller has one for each worker.
const READ_BUFFER_BYTES: usize = 768;
/// What one system call may read. Whatever does not fit that buffer is kept only until it does.
const READ_AT_ONCE: usize = 32 * 1024;
/// Gathered frames are sent once they fill this, since the buffer never shrinks.
const GATHERED_BYTES: usize = 12 * 1024;

pub struct Socket {
    stream: Stream,
    protocol: WebSocketContext,
    unflushed: bool,
}

struct Stream {
    transport: Transport,
    read_ahead: Bytes,
}

pub enum Ended {
    Closed,
    Broken(String),
}

impl From<Error> for Ended {
    fn from(error: Error) -> Self {
        Self::Broken(error.to_string())
    }
}

impl Socket {
    pub fn config(role: Role) -> WebSocketConfig {
        let largest = match role {
            Role::Server => limits::WORKER_FRAME_BYTES,
            Role::Client => limits::CONTROLLER_FRAME_BYTES,
        };
        WebSocketConfig::default()
            .read_buffer_size(READ_BUFFER_BYTES)
            .write_buffer_size(GATHERED_BYTES)
            .max_message_size(Some(largest))
            .max_frame_size(Some(largest))
            .max_write_buffer_size(limits::CONTROLLER_FRAME_BYTES)
    }

    /// `read` is what has been taken from the transport since the handshake.
    pub fn new(transport: Transport, read: Vec<u8>, role: Role) -> Self {
        let protocol = WebSocketContext::from_partially_read(read, role, Some(Self::config(role)));
        Self { stream: Stream { transport, read_ahead: Bytes::new() }, protocol, unflushed: false }
    }

    /// Opens the workers' stream at a controller.
    pub async fn dial(settings: &Settings, address: &Address) -> Result<Self, String> {
        let url = format!("ws://{}{}", address.authority(), address.path(STREAM_PATH));
        let mut request = url.into_client_request().map_err(|error| error.to_string())?;
        let transport =
            address.connect(settings.tls.as_ref()).await.map_err(|error| error.to_string())?;
        let secret = settings.credential.secret(address).map_err(|error| error.to_string())?;
        request.headers_mut().insert(http::header::AUTHORIZATION, secret.header());
        let config = Some(Self::config(Role::Client));
        let opened = tokio_tungstenite::client_async_with_config(request, transport, config).await;
        let (opened, _) = opened.map_err(why_not_opened)?;
        // A controller never speaks first, so nothing has been read past the handshake.
        Ok(Self::new(opened.into_inner(), Vec::new(), Role::Client))
    }

    pub async fn send_whole(&mut self, frame: String) -> Result<(), Ended> {
        let mut frame = Some(frame);
        poll_fn(|cx| match frame.take() {
            Some(frame) => self.send(cx, frame),
            None => self.poll_flush(cx),
        })
        .await
    }

    pub async fn receive(&mut self) -> Result<Utf8Bytes, Ended> {
        poll_fn(|cx| self.poll_receive(cx)).await
    }

    /// Takes the frame whatever it returns. If that is `Pending`, [`Socket::poll_flush`] sends the rest.
    pub fn send(&mut self, cx: &mut Context, frame: String) -> Poll<Result<(), Ended>> {
        ready!(self.gather(cx, frame))?;
        self.poll_flush(cx)
    }

    /// The same, but the frame may wait for a [`Socket::poll_flush`], and share its system call.
    pub fn gather(&mut self, cx: &mut Context, frame: String) -> Poll<Result<(), Ended>> {
        self.unflushed = true;
        let mut stream = Polled(&mut self.stream, cx);
        unless_blocked(self.protocol.write(&mut stream, Message::text(frame))).map_err(Ended::from)
    }

    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<Result<(), Ended>> {
        if self.unflushed {
            ready!(unless_blocked(self.protocol.flush(&mut Polled(&mut self.stream, cx))))?;
            self.unflushed = false;
        }
        Poll::Ready(Ok(()))
    }

    pub fn poll_receive(&mut self, cx: &mut Context) -> Poll<Result<Utf8Bytes, Ended>> {
        loop {
            let mut stream = Polled(&mut self.stream, cx);
            return Poll::Ready(match ready!(unless_blocked(self.protocol.read(&mut stream)))? {
                Message::Text(frame) => Ok(frame),
                Message::Close(_) => Err(Ended::Closed),
                Message::Binary(_) => Err(Ended::Broken("frames are text".into())),
                Message::Ping(_) => {
                    // Or a peer that never reads could pile up its pongs here.
                    self.unflushed = true;
                    ready!(self.poll_flush(cx))?;
                    continue;
                }
                Message::Pong(_) | Message::Frame(_) => continue,
            });
        }
    }
}

pub const PROXY_ADVICE: &str = "any proxy on the way must pass WebSockets";

fn why_not_opened(error: Error) -> String {
    if let Error::Http(reply) = &error
        && let Ok(ErrorBody { error }) =
            serde_json::from_slice(reply.body().as_deref().unwrap_or_default())
        && reply.status() != http::StatusCode::BAD_REQUEST
    {
        return error.message;
    }
    format!("it opened no WebSocket ({error}); {PROXY_ADVICE}")
}

fn unless_blocked<T>(outcome: Result<T, Error>) -> Poll<Result<T, Error>> {
    match outcome {
        Err(Error::Io(error)) if error.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
        outcome => Poll::Ready(outcome),
    }
}

/// The transport as the non-blocking stream that tungstenite takes.
struct Polled<'a, 'b>(&'a mut Stream, &'a mut Context<'b>);

fn or_would_block<T>(polled: Poll<io::Result<T>>) -> io::Result<T> {
    match polled {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
    }
}

impl Read for Polled<'_, '_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let Stream { transport, read_ahead } = self.0;
        if read_ahead.is_empty() {
            let mut space = [MaybeUninit::uninit(); READ_AT_ONCE];
            let mut buffer = ReadBuf::uninit(&mut space);
            or_would_block(Pin::new(transport).poll_read(self.1, &mut buffer))?;
            let mut read = buffer.filled();
            let taken = read.read(bytes);
            *read_ahead = Bytes::copy_from_slice(read);
            return taken;
        }
        // As a read of the socket would, so that a busy stream lets the others have their turn.
        or_would_block(coop::poll_proceed(self.1).map(Ok))?.made_progress();
        let taken = read_ahead.reader().read(bytes);
        if read_ahead.is_empty() {
            *read_ahead = Bytes::new();
        }
        taken
    }
}

impl Write for Polled<'_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        or_would_block(Pin::new(&mut self.0.transport).poll_write(self.1, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        or_would_block(Pin::new(&mut self.0.transport).poll_flush(self.1))
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpStream};

    use super::*;

    #[tokio::test]
    async fn a_flood_arrives_whole_and_lets_other_tasks_have_their_turn() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let near = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (far, _) = listener.accept().await.unwrap();
        let mut worker = Socket::new(Box::new(near), Vec::new(), Role::Client);
        let mut controller = Socket::new(Box::new(far), Vec::new(), Role::Server);
        let frame = |number: usize| number.to_string().repeat(number);
        tokio::spawn(tokio::task::unconstrained(async move {
            for number in 0..1500 {
                assert!(worker.send_whole(frame(number)).await.is_ok());
            }
        }));
        let mut bytes_this_turn = 0;
        for number in 0..1500 {
            let received = poll_fn(|cx| {
                let polled = controller.poll_receive(cx);
                if polled.is_pending() {
                    bytes_this_turn = 0;
                }
                polled
            });
            assert_eq!(received.await.ok().unwrap(), frame(number));
            bytes_this_turn += frame(number).len();
            assert!(bytes_this_turn < 200 * READ_BUFFER_BYTES);
        }
    }
}
