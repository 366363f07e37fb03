//! Takes a call to its server, and keeps its action running for as long as the call may be.
//!
//! Both are tasks of their own, because the call goes on when its caller has left or been refused.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use killcord::Action;
use killcord_guard::roles::Relabel;
use killcord_guard::roles::{self, Doubt};
use serde_json::value::RawValue;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::call::{Call, Line};
use super::cancel::Canceller;
use super::message;
use super::session::Session;
use super::tap::Tap;
use crate::memory::Charge;
use crate::refusals::Denial;
use crate::reply::{Reply, Streaming};
use crate::upstream::{Exchange, Failure, Upload, Upstream};
use crate::valve::Permit;
use crate::{bodies, headers};

const MOST_CALLS: usize = 100_000;
static CALLS: Semaphore = Semaphore::const_new(MOST_CALLS);
/// How long a call in a session is remembered while nothing listens for its response.
const SESSION_MEMORY: Duration = Duration::from_secs(3600);
/// How long a caller has to resume a denied call, and learn why it ended.
const DENIAL_MEMORY: Duration = Duration::from_secs(60);

pub(crate) fn open_calls() -> usize {
    MOST_CALLS - CALLS.available_permits()
}

type Counted = (SemaphorePermit<'static>, Option<Doubt>);
type ToCaller = oneshot::Sender<Result<Response<Reply>, Denial>>;

#[derive(Clone)]
pub(crate) struct Carrier {
    pub upstream: Arc<Upstream>,
    pub agent: Arc<str>,
    pub session: Option<Arc<Session>>,
    pub is_tool: bool,
}

impl Carrier {
    /// `head` is as it is to be sent upstream.
    pub async fn carry(
        self,
        id: Box<RawValue>,
        (head, body): (Parts, Bytes),
        action: Arc<Action>,
        place: Charge,
    ) -> Result<Response<Reply>, Denial> {
        let counted = CALLS.try_acquire().map_err(|_| {
            Denial::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "killcord_upstream",
                "too many MCP calls are open, or waiting to be cancelled",
            )
        })?;
        // The call would outlive this process, so no neighbour may say goodbye for it meanwhile.
        let counted = (counted, roles::notes().map(|notes| notes.doubt()));
        let call = Arc::new(Call::new(id));
        if let Some(session) = &self.session {
            session.add(&call)?;
        }
        let outbox = self.session.as_ref().and_then(|session| session.outbox().cloned());
        let is_told_on_stream = outbox.is_some();
        if let Some(outbox) = outbox {
            call.attach(outbox);
        }
        let canceller = Canceller::new(self.clone(), &head);
        let permit = Permit {
            action: Some(action.clone()),
            cut_when_held: self.upstream.route.cut_when_held,
            call_bytes: Some(body.len()),
            place: None,
        };
        let request = Request::from_parts(head, Either::Right(Full::new(body)));
        let (caller, reply) = oneshot::channel();
        let line = tokio::spawn(self.clone().converse(call.clone(), request, permit, caller));
        tokio::spawn(self.keep(call.clone(), (action, counted), canceller, line, place));
        tokio::select! {
            biased;
            reply = reply => if let Ok(reply) = reply {
                return reply;
            },
            () = call.until(|state| state.denial.is_some()) => {}
        }
        if is_told_on_stream {
            return Ok(Reply::accepted());
        }
        let withdrawn = || Failure::Broken("the call was cancelled".into()).into();
        Err(call.state().denial.clone().unwrap_or_else(withdrawn))
    }

    /// Holds the action until the call is over.
    async fn keep(
        self,
        call: Arc<Call>,
        (action, counted): (Arc<Action>, Counted),
        canceller: Canceller,
        line: JoinHandle<()>,
        _place: Charge,
    ) {
        let route = &self.upstream.route;
        let denying = async {
            let refusal = if route.cut_when_held {
                action.interrupted().await
            } else {
                action.cancelled().await
            };
            call.deny(Denial::from(refusal).showing_reason(route.show_reason));
            pending().await
        };
        let cancelling = async {
            call.until(|state| state.denial.is_some() || state.is_withdrawn).await;
            Box::pin(canceller.cancel(&call, &action)).await;
        };
        let is_answered = tokio::select! {
            biased;
            () = denying => false,
            () = call.until(|state| state.is_over) => true,
            () = cancelling => false,
            () = self.until_forgotten(&call, &action) => false,
        };
        let is_denied = call.state().denial.is_some();
        // What follows a response is an ordinary stream, which its valve answers for.
        if is_denied || !is_answered {
            line.abort();
            _ = line.await;
        }
        call.end();
        drop((action, counted));
        if let Some(session) = &self.session {
            if is_denied && call.state().is_resumable() {
                sleep(DENIAL_MEMORY).await;
            }
            session.remove(&call);
        }
    }

    /// Tells the operator why a verdict is waiting.
    pub(super) fn explain(&self, action: &Action, why: &str) {
        let (agent, server) = (&self.agent, self.upstream.route.origin());
        action.relabel(&format!("an MCP call by {agent} that {server} {why}"));
    }

    /// A response that nobody listens for is never seen. Forgetting its call spares later stops,
    /// and raises no verdict.
    async fn until_forgotten(&self, call: &Call, action: &Action) {
        call.until(|state| !state.is_connected()).await;
        if call.state().denial.is_none() {
            self.explain(action, "has yet to answer");
        }
        let route = &self.upstream.route;
        let memory = match self.session {
            Some(_) => route.timeout.max(SESSION_MEMORY),
            None => route.timeout,
        };
        loop {
            let since = Instant::now();
            sleep(memory.max(Duration::from_millis(100))).await;
            let is_awaited =
                self.session.as_ref().is_some_and(|session| session.had_listener_since(since));
            if !is_awaited && action.check().is_ok() {
                tracing::warn!(agent = &*self.agent, upstream = %route.origin(), "forgot an MCP call that was never answered");
                return;
            }
        }
    }

    /// Sends the request, and reads its reply whether or not the caller does.
    async fn converse(
        self,
        call: Arc<Call>,
        request: Request<Upload>,
        permit: Permit,
        mut caller: ToCaller,
    ) {
        let can_resume = !message::is_stateless_revision(request.headers());
        let too_slow = || call.deny(Failure::Slow.into());
        let mut sending = Box::pin(self.upstream.send(request, permit, too_slow));
        let sent = tokio::select! {
            sent = &mut sending => sent,
            () = caller.closed() => {
                self.note_callers_absence(&call);
                sending.await
            }
        };
        let read = match sent {
            Ok((response, exchange)) => {
                let (mut head, body) = response.into_parts();
                headers::prepare_response(&mut head, &self.upstream.route, false);
                if headers::is_event_stream(&head.headers) {
                    let response = Response::from_parts(head, body);
                    return self.relay(&call, response, exchange, can_resume, caller).await;
                }
                let body = bodies::read_response(body, exchange, &self.agent).await;
                body.map(|body| Response::from_parts(head, Reply::whole(body)))
            }
            Err(failure) => Err(failure),
        };
        let line = match &read {
            Ok(response) => line_after(response),
            Err(Failure::Lost(_)) => Some(Line::Closed),
            Err(_) => None,
        };
        if call.state().denial.is_none() {
            _ = caller.send(read.map_err(Into::into));
        }
        self.leave(&call, line);
    }

    async fn relay(
        &self,
        call: &Arc<Call>,
        response: Response<Incoming>,
        exchange: Exchange,
        can_resume: bool,
        caller: ToCaller,
    ) {
        let (mut head, body) = response.into_parts();
        let tap = Tap::own(call.clone(), can_resume);
        let streaming = Streaming::new(&mut head, body, exchange, self.agent.clone(), Some(tap));
        let mut stream = Reply::streaming(streaming);
        let (events, relayed) = mpsc::channel(1);
        if call.state().denial.is_none() {
            _ = caller.send(Ok(Response::from_parts(head, Reply::relayed(relayed, call.clone()))));
        }
        call.set_line(Line::Streaming);
        let passing = async {
            while let Ok(room) = events.reserve().await {
                let Some(Ok(frame)) = stream.frame().await else { return true };
                room.send(frame);
            }
            false
        };
        let has_ended = tokio::select! {
            biased;
            () = call.until(|state| state.denial.is_some()) => false,
            () = events.closed() => false,
            has_ended = passing => has_ended,
        };
        drop(events);
        if !has_ended {
            self.note_callers_absence(call);
            // A server sends a stream's events to one connection, so this one must make way.
            let will_resume = {
                let state = call.state();
                self.session.is_some() && state.is_resumable() && state.denial.is_none()
            };
            while !will_resume && !call.state().is_over && stream.frame().await.is_some() {}
        }
        drop(stream);
        let outlives_stream = self.session.is_some() || call.state().is_resumable();
        self.leave(call, outlives_stream.then_some(Line::Closed));
    }

    /// Without a session, to leave is how a caller cancels.
    fn note_callers_absence(&self, call: &Call) {
        if self.session.is_none() {
            call.withdraw();
        }
    }

    /// The call's own request has ended. `line` is `None` if the call has too.
    fn leave(&self, call: &Call, line: Option<Line>) {
        match line {
            // Nothing could ever end such a call, and only a tool's has effects worth waiting for.
            Some(Line::Closed) if self.session.is_none() && !self.is_tool => call.end(),
            Some(line) => call.set_line(line),
            None => call.end(),
        }
    }
}

/// What a whole reply leaves of its call.
fn line_after(response: &Response<Reply>) -> Option<Line> {
    match response.status().as_u16() {
        202 => Some(Line::Accepted),
        // A proxy that has given up does not speak for the server behind it.
        502 | 504.. => Some(Line::Closed),
        // Its events were compressed, and so were not read.
        _ if headers::media_type_is(response.headers(), "text/event-stream") => Some(Line::Closed),
        _ => None,
    }
}
