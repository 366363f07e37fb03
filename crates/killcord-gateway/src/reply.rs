//! The body that a caller is sent, and how it ends when it is cut.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Response, StatusCode, header, response};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::mpsc;

use crate::access::Access;
use crate::aws_events::{self, Messages};
use crate::events::Events;
use crate::mcp::{Call, Tap};
use crate::refusals::Denial;
use crate::spending::Meter;
use crate::upstream::{Exchange, Failure};
use crate::valve::Waiter;
use crate::{BoxError, headers, memory};

/// A reply this short fits in the socket's buffer, so none of it waits here for a slow caller.
const SHORT_REPLY: usize = 64 << 10;
/// A piece keeps alive the whole buffer that it was read into.
const LEAST_PIECE_COST: usize = 16 << 10;

/// A body that is passed on in whole pieces, so that an error can follow the last.
enum Framing {
    Events(Events),
    Aws(Messages),
}

pub(crate) struct Streaming {
    /// Dropped first, so that a call is settled by the time that its action ends.
    pub meter: Option<Box<Meter>>,
    body: Incoming,
    exchange: Exchange,
    agent: Arc<str>,
    framing: Option<Framing>,
    pub for_gemini: bool,
    /// Set for events that are, or may be, MCP's.
    tap: Option<Tap>,
    /// Error pages sometimes quote the key.
    hides_key: bool,
    passed: usize,
}

enum Ending {
    Clean,
    /// Without the final chunk, which is what makes a client raise. What came before is flushed first.
    Abort {
        flushed: bool,
    },
}

pub(crate) struct Reply {
    streaming: Option<Streaming>,
    /// A call's events, which its own task reads.
    relayed: Option<(mpsc::Receiver<Frame<Bytes>>, Arc<Call>)>,
    last: Bytes,
    ending: Ending,
    pub access: Option<Box<Access>>,
}

impl Reply {
    pub fn whole(bytes: impl Into<Bytes>) -> Self {
        Self {
            streaming: None,
            relayed: None,
            last: bytes.into(),
            ending: Ending::Clean,
            access: None,
        }
    }

    /// The answer to a message of MCP's older transport, whose error has gone to its stream.
    pub fn accepted() -> Response<Self> {
        let mut accepted = Response::new(Self::whole(""));
        *accepted.status_mut() = StatusCode::ACCEPTED;
        accepted
    }

    pub fn streaming(streaming: Streaming) -> Self {
        if streaming.body.is_end_stream() {
            streaming.exchange.finished();
            return Self::whole("");
        }
        Self { streaming: Some(streaming), ..Self::whole("") }
    }

    pub fn relayed(events: mpsc::Receiver<Frame<Bytes>>, call: Arc<Call>) -> Self {
        Self { relayed: Some((events, call)), ..Self::whole("") }
    }

    fn fail(&mut self, failure: Failure) {
        let Streaming { exchange, framing, for_gemini, tap, .. } =
            self.streaming.take().expect("it was streaming");
        let is_broken = matches!(failure, Failure::Broken(_));
        let denial = Denial::from(failure).showing_reason(exchange.upstream.route.show_reason);
        self.access.iter_mut().for_each(|access| access.deny(&denial));
        let for_mcp = tap.and_then(|mut tap| tap.last_events(&denial, is_broken));
        (self.last, self.ending) = match (framing, for_mcp) {
            (Some(Framing::Aws(_)), _) => (denial.aws_event(), Ending::Abort { flushed: false }),
            // A broken body would take down an MCP client's whole session.
            (Some(_), Some(last)) => (last, Ending::Clean),
            (Some(_), None) => {
                (denial.for_gemini(for_gemini).event(None), Ending::Abort { flushed: false })
            }
            (None, _) => (Bytes::new(), Ending::Abort { flushed: false }),
        };
    }

    fn finish(&mut self) {
        let Streaming { exchange, framing, meter, .. } =
            self.streaming.take().expect("it was streaming");
        self.last = match framing {
            Some(Framing::Events(mut events)) => events.partial.take(),
            Some(Framing::Aws(mut messages)) => messages.partial.take(),
            None => Bytes::new(),
        };
        meter.into_iter().for_each(|meter| meter.finish());
        exchange.finished();
    }
}

impl Streaming {
    pub fn new(
        head: &mut response::Parts,
        body: Incoming,
        exchange: Exchange,
        agent: Arc<str>,
        tap: Option<Tap>,
    ) -> Self {
        let framing = if headers::is_event_stream(&head.headers) {
            Some(Framing::Events(Events::new(&agent)))
        } else {
            headers::is_uncompressed(&head.headers, aws_events::MEDIA_TYPE)
                .then(|| Framing::Aws(Messages::new(&agent)))
        };
        if framing.is_some() {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        let hides_key = head.status.as_u16() >= 300;
        let (meter, for_gemini, passed) = Default::default();
        Self { meter, body, exchange, agent, framing, for_gemini, tap, hides_key, passed }
    }

    fn poll_frame(&mut self, cx: &mut Context) -> Poll<Result<Option<Frame<Bytes>>, Failure>> {
        let (valve, route) = (&self.exchange.valve, &self.exchange.upstream.route);
        ready!(valve.poll_open(Waiter::Caller, cx)).map_err(Failure::Cut)?;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose();
        let frame = frame
            .map_err(|error| valve.refusal().map_or(Failure::Broken(error.into()), Failure::Cut))?;
        let mut data = match frame.map(Frame::into_data) {
            Some(Ok(data)) => data,
            Some(Err(trailers)) => return Poll::Ready(Ok(Some(trailers))),
            None => return Poll::Ready(Ok(None)),
        };
        let no_room = |why| Failure::NoRoom("the reply", why);
        self.passed = self.passed.saturating_add(data.len());
        if self.passed > SHORT_REPLY {
            // As much again has been read ahead, and waits behind it.
            let cost = LEAST_PIECE_COST + 2 * data.len();
            data = memory::charged(&self.agent, data, cost).map_err(no_room)?;
        }
        let whole = match &mut self.framing {
            Some(Framing::Events(events)) => events.push(data),
            Some(Framing::Aws(messages)) => messages.push(&data),
            None => Ok(data),
        };
        data = whole.map_err(|why| Failure::NoRoom("an event", why))?;
        if let Some(meter) = &mut self.meter {
            data = meter.read(data);
        }
        if self.hides_key {
            data = headers::hide_key(route, data, &self.agent).map_err(no_room)?;
        }
        if let Some(tap) = &mut self.tap
            && tap.read(route, &data)
        {
            valve.answered();
        }
        Poll::Ready(Ok(Some(Frame::data(data))))
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some((events, call)) = &mut self.relayed {
            if let Some(frame) = ready!(events.poll_recv(cx)) {
                return Poll::Ready(Some(Ok(frame)));
            }
            self.last = call.denial_event().unwrap_or_default();
            self.relayed = None;
        }
        while let Some(streaming) = &mut self.streaming {
            if let Some(tap) = &mut streaming.tap
                && let Some((event, is_last)) = tap.poll_own_event(cx)
            {
                if is_last {
                    self.streaming = None;
                }
                return Poll::Ready(Some(Ok(Frame::data(event))));
            }
            match ready!(streaming.poll_frame(cx)) {
                Ok(Some(frame)) => {
                    // With a known length, nobody asks again after the last byte.
                    if streaming.body.is_end_stream() {
                        self.finish();
                    }
                    if frame.data_ref().is_none_or(|data| !data.is_empty()) {
                        return Poll::Ready(Some(Ok(frame)));
                    }
                }
                Ok(None) => self.finish(),
                Err(failure) => self.fail(failure),
            }
        }
        if !self.last.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.last)))));
        }
        match &mut self.ending {
            Ending::Clean => Poll::Ready(None),
            Ending::Abort { flushed: true } => Poll::Ready(Some(Err("the stream was cut".into()))),
            Ending::Abort { flushed } => {
                *flushed = true;
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.streaming.is_none()
            && self.relayed.is_none()
            && self.last.is_empty()
            && matches!(self.ending, Ending::Clean)
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.streaming, &self.ending) {
            (Some(Streaming { body, framing: None, .. }), _) => body.size_hint(),
            (None, Ending::Clean) if self.relayed.is_none() => {
                SizeHint::with_exact(self.last.len() as u64)
            }
            _ => SizeHint::default(),
        }
    }
}
