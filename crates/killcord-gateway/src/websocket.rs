//! A WebSocket, carried frame by frame. A hold keeps its messages back, and answers each end's
//! pings, without which most ends hang up within a minute.

use std::io::{self, Cursor};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use killcord_proto::base::text;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};
use tokio_tungstenite::tungstenite::protocol::CloseFrame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::frame::{Frame, FrameHeader};

use crate::events::EVENT_BYTES;
use crate::memory::{self, Buffer};
use crate::refusals::Denial;
use crate::upstream::Exchange;
use crate::valve::{Valve, Waiter};

/// How much may wait for each end, ordinarily and in a hold. Past that, the other end is not read.
const QUEUED_BYTES: usize = 64 << 10;
const HELD_BYTES: usize = 32 << 20;
/// What a frame costs in a queue, beside its bytes.
const FRAME_COST: usize = 256;
const CONTROL_PAYLOAD_BYTES: usize = 125;
const MOST_PONGS: usize = 16;
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);

/// As it arrived, so that masks and compression need no thought.
struct RawFrame {
    header: FrameHeader,
    bytes: Bytes,
    payload_at: usize,
}

/// Gives `None` if the stream ends between frames.
async fn read_frame(
    from: &mut BufReader<impl AsyncRead + Unpin>,
    agent: &Arc<str>,
) -> io::Result<Option<RawFrame>> {
    if from.fill_buf().await?.is_empty() {
        return Ok(None);
    }
    let mut start = Vec::new();
    let (header, length) = loop {
        start.push(from.read_u8().await?);
        match FrameHeader::parse(&mut Cursor::new(&start)).map_err(io::Error::other)? {
            Some(parsed) => break parsed,
            None => continue,
        }
    };
    let no_room = |why: memory::NoRoom| {
        tracing::warn!(agent = &**agent, "a WebSocket was dropped, since a frame {why}");
        io::Error::from(io::ErrorKind::OutOfMemory)
    };
    let (mut frame, mut payload) = (Buffer::new(agent, EVENT_BYTES), from.take(length));
    frame.push(&start).map_err(no_room)?;
    while payload.limit() > 0 {
        let piece = payload.fill_buf().await?;
        let count = Some(piece.len()).filter(|it| *it > 0).ok_or(io::ErrorKind::UnexpectedEof)?;
        frame.push(piece).map_err(no_room)?;
        payload.consume(count);
    }
    let bytes = memory::charged(agent, frame.take(), FRAME_COST).map_err(no_room)?;
    Ok(Some(RawFrame { header, bytes, payload_at: start.len() }))
}

fn encode(frame: Frame) -> Bytes {
    let mut bytes = Vec::new();
    frame.format(&mut bytes).expect("a vector takes every byte");
    bytes.into()
}

/// A client masks its frames and a server does not, so a pong is masked if its ping was not.
fn pong(ping: &RawFrame) -> Bytes {
    let mask = ping.header.mask.unwrap_or_default().into_iter().cycle();
    let payload = ping.bytes[ping.payload_at..].iter().zip(mask).map(|(byte, mask)| byte ^ mask);
    let mut pong = Frame::pong(Vec::from_iter(payload.take(CONTROL_PAYLOAD_BYTES)));
    pong.header_mut().mask = ping.header.mask.is_none().then(killcord_net::random);
    encode(pong)
}

/// What waits to be written to one end.
struct Outbox {
    pongs: mpsc::Sender<Bytes>,
    queued_bytes: watch::Sender<usize>,
}

struct Tunnel<'a> {
    valve: &'a Valve,
    agent: &'a Arc<str>,
}

impl Tunnel<'_> {
    async fn read(
        &self,
        from: impl AsyncRead + Unpin,
        frames: mpsc::UnboundedSender<RawFrame>,
        (back, onward): (&Outbox, &Outbox),
    ) -> io::Result<()> {
        let mut from = BufReader::new(from);
        let below = async |limit: usize| {
            _ = onward.queued_bytes.subscribe().wait_for(|bytes| *bytes < limit).await;
        };
        while let Some(frame) = read_frame(&mut from, self.agent).await? {
            match frame.header.opcode {
                OpCode::Control(Control::Ping) if self.valve.is_held() => {
                    _ = back.pongs.try_send(pong(&frame));
                }
                // It answers a ping from just before the hold.
                OpCode::Control(Control::Pong)
                    if self.valve.is_held()
                        && frame.bytes.len() - frame.payload_at <= CONTROL_PAYLOAD_BYTES =>
                {
                    _ = onward.pongs.try_send(frame.bytes);
                }
                _ => {
                    onward.queued_bytes.send_modify(|it| *it += FRAME_COST + frame.bytes.len());
                    _ = frames.send(frame);
                }
            }
            tokio::select! {
                biased;
                () = below(QUEUED_BYTES) => {}
                () = async { self.valve.until_held(true).await; below(HELD_BYTES).await } => {}
            }
        }
        Ok(())
    }

    /// `on_pong` is told while nothing but a pong is being written, and `between_messages` is kept true.
    async fn write(
        &self,
        to: &mut (impl AsyncWrite + Unpin),
        (mut frames, mut pongs): (mpsc::UnboundedReceiver<RawFrame>, mpsc::Receiver<Bytes>),
        outbox: &Outbox,
        on_pong: impl Fn(bool),
        between_messages: &mut bool,
    ) -> io::Result<()> {
        let mut next: Option<RawFrame> = None;
        loop {
            let (bytes, header) = tokio::select! {
                biased;
                Some(pong) = pongs.recv() => (pong, None),
                frame = frames.recv(), if next.is_none() => {
                    let Some(frame) = frame else { return to.shutdown().await };
                    next = Some(frame);
                    continue;
                }
                () = self.valve.until_held(false), if next.is_some() => {
                    let frame = next.take().expect("it was there");
                    outbox.queued_bytes.send_modify(|it| *it -= FRAME_COST + frame.bytes.len());
                    (frame.bytes, Some(frame.header))
                }
            };
            let was_between = std::mem::take(between_messages);
            on_pong(header.is_none());
            to.write_all(&bytes).await?;
            to.flush().await?;
            on_pong(false);
            let data = header.filter(|it| matches!(it.opcode, OpCode::Data(_)));
            *between_messages = data.map_or(was_between, |it| it.is_final);
        }
    }
}

/// OpenAI's realtime client for Node reports an `error` event, and no closing frame.
pub(crate) async fn carry(
    (caller, upstream): (OnUpgrade, OnUpgrade),
    exchange: Exchange,
    agent: Arc<str>,
    is_realtime: bool,
) -> Option<()> {
    let (caller, upstream) = tokio::try_join!(caller, upstream).ok()?;
    let (mut from_caller, mut to_caller) = tokio::io::split(TokioIo::new(caller));
    let (from_upstream, mut to_upstream) = tokio::io::split(TokioIo::new(upstream));
    let [(callers, for_caller, callers_inbox), (upstreams, for_upstream, upstreams_inbox)] =
        [(); 2].map(|()| {
            let (frames, pongs) = (mpsc::unbounded_channel(), mpsc::channel(MOST_PONGS));
            let outbox = Outbox { pongs: pongs.0, queued_bytes: watch::Sender::new(0) };
            (outbox, frames.0, (frames.1, pongs.1))
        });
    let (valve, mut may_explain) = (&exchange.valve, true);
    let tunnel = Tunnel { valve, agent: &agent };
    valve.pass_when_held(Waiter::Reader, true);
    let let_pass = |is_pong| valve.pass_when_held(Waiter::Writer, is_pong);
    let carrying = async {
        let mut unused = true;
        tokio::try_join!(
            tunnel.read(&mut from_caller, for_upstream, (&callers, &upstreams)),
            tunnel.read(from_upstream, for_caller, (&upstreams, &callers)),
            tunnel.write(&mut to_upstream, upstreams_inbox, &upstreams, let_pass, &mut unused),
            tunnel.write(&mut to_caller, callers_inbox, &callers, drop, &mut may_explain),
        )
    };
    tokio::select! {
        biased;
        _ = valve.until_cut() => {}
        _ = carrying => {}
    }
    let refusal = valve.refusal().filter(|_| may_explain)?;
    let code = if refusal.is_held() { CloseCode::Again } else { CloseCode::Policy };
    let denial = Denial::from(refusal).showing_reason(exchange.upstream.route.show_reason);
    drop(exchange);
    let reason = text::cut(&denial.text(), CONTROL_PAYLOAD_BYTES - 2).into();
    let event = Frame::message(denial.json(None), OpCode::Data(Data::Text), true);
    let last =
        [is_realtime.then_some(event), Some(Frame::close(Some(CloseFrame { code, reason })))];
    let farewell = async {
        to_caller.write_all(&Vec::from_iter(last.into_iter().flatten().flat_map(encode))).await?;
        to_caller.shutdown().await?;
        // Closing with bytes unread would reset the connection, and lose those frames.
        tokio::io::copy(&mut from_caller, &mut tokio::io::sink()).await
    };
    tokio::time::timeout(FAREWELL_TIMEOUT, farewell).await.ok()?.ok().map(drop)
}
