//! The body that a caller is sent, and how it ends when it is cut.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::StatusCode;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use serde_json::value::RawValue;

use crate::events::{EVENT_BYTES, Events};
use crate::refusals::Denial;
use crate::upstream::{Exchange, Failure};
use crate::valve::Waiter;
use crate::{BoxError, headers, mcp};

pub(crate) struct Streaming {
    pub body: Incoming,
    pub exchange: Exchange,
    pub events: Option<Events>,
    /// Set for MCP: the id of the request, until it has been answered.
    pub rpc: Option<Option<Box<RawValue>>>,
    /// Error pages sometimes quote the key.
    pub hides_key: bool,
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
    last: Bytes,
    ending: Ending,
}

impl Reply {
    pub fn whole(bytes: impl Into<Bytes>) -> Self {
        Self { streaming: None, last: bytes.into(), ending: Ending::Clean }
    }

    pub fn streaming(streaming: Streaming) -> Self {
        if streaming.body.is_end_stream() {
            streaming.exchange.finished();
            return Self::whole("");
        }
        Self { streaming: Some(streaming), ..Self::whole("") }
    }

    fn fail(&mut self, denial: Denial) {
        let Streaming { exchange, events, rpc, .. } =
            self.streaming.take().expect("it was streaming");
        let denial = denial.showing_reason(exchange.upstream.route.show_reason);
        (self.last, self.ending) = match (events, rpc) {
            // A broken body would take down an MCP client's whole session.
            (Some(_), Some(id)) => {
                (id.map(|id| denial.event(Some(&id))).unwrap_or_default(), Ending::Clean)
            }
            (Some(_), None) => (denial.event(None), Ending::Abort { flushed: false }),
            (None, _) => (Bytes::new(), Ending::Abort { flushed: false }),
        };
    }

    fn finish(&mut self) {
        let Streaming { exchange, events, .. } = self.streaming.take().expect("it was streaming");
        self.last = events.map(|mut events| events.rest()).unwrap_or_default();
        exchange.finished();
    }
}

impl Streaming {
    fn poll_frame(&mut self, cx: &mut Context) -> Poll<Result<Option<Frame<Bytes>>, Denial>> {
        let (valve, route) = (&self.exchange.valve, &self.exchange.upstream.route);
        ready!(valve.poll_open(Waiter::Caller, cx))?;
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose();
        let frame = frame
            .map_err(|error| valve.refusal().map_or(Failure::Broken(error.into()), Failure::Cut))?;
        let mut data = match frame.map(Frame::into_data) {
            Some(Ok(data)) => data,
            Some(Err(trailers)) => return Poll::Ready(Ok(Some(trailers))),
            None => return Poll::Ready(Ok(None)),
        };
        if let Some(events) = &mut self.events {
            let too_large = || {
                Denial::new(
                    StatusCode::BAD_GATEWAY,
                    "killcord_upstream",
                    format!("an event is over the limit of {EVENT_BYTES} bytes"),
                )
            };
            data = events.push(data).ok_or_else(too_large)?;
            if let Some(id) = &mut self.rpc
                && id.take_if(|_| mcp::holds_a_response(&data)).is_some()
            {
                valve.answered();
            }
        }
        Poll::Ready(Ok(Some(Frame::data(if self.hides_key {
            headers::hide_key(route, data)
        } else {
            data
        }))))
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        while let Some(streaming) = &mut self.streaming {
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
                Err(denial) => self.fail(denial),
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
        self.streaming.is_none() && self.last.is_empty() && matches!(self.ending, Ending::Clean)
    }

    fn size_hint(&self) -> SizeHint {
        match (&self.streaming, &self.ending) {
            (Some(Streaming { body, events: None, .. }), _) => body.size_hint(),
            (None, Ending::Clean) => SizeHint::with_exact(self.last.len() as u64),
            _ => SizeHint::default(),
        }
    }
}
