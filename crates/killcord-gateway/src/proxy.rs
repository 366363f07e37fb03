//! One request, from the caller to its upstream and back.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header};
use http_body_util::{Either, Full};
use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;
use killcord_guard::roles::{GatewayGuard, Stream};
use serde_json::value::RawValue;
use tokio::time::timeout;

use crate::access::{Access, Audience};
use crate::admission::{self, Caller};
use crate::mcp::{self, Carrier, Session, Tap};
use crate::memory::Charge;
use crate::refusals::Denial;
use crate::reply::{Reply, Streaming};
use crate::spending::{self, Meter, Prices};
use crate::upstream::{Failure, Upstream};
use crate::valve::Permit;
use crate::{Route, bodies, headers, keys, route, websocket};

/// An MCP body this short and this prompt is read even from a stopped agent. It has the id that the
/// refusal must answer, and it may be a cancellation.
const SHORT_BODY: u64 = 64 << 10;
const SHORT_BODY_TIMEOUT: Duration = Duration::from_secs(1);

/// One thread's way to the upstreams.
pub(crate) struct Proxy {
    pub guard: GatewayGuard,
    /// The longest prefix comes first.
    pub upstreams: Vec<Arc<Upstream>>,
    pub audience: Option<Arc<Audience>>,
    pub prices: Arc<Prices>,
}

/// What has been learned of a request, for the reply and the log if it is refused.
#[derive(Default)]
struct Learned {
    caller: Option<Caller>,
    message: mcp::Message,
    session: Option<Arc<Session>>,
    /// An MCP request was refused before its id was known.
    is_unread: bool,
    is_for_gemini: bool,
    access: Option<Box<Access>>,
}

impl Learned {
    fn refuse(&self, denial: &Denial) -> Response<Reply> {
        let id = self.message.id.as_deref();
        if let (Some(session), Some(caller), Some(_)) = (&self.session, &self.caller, id)
            && session.deliver(denial.event(id), &caller.name)
        {
            return Reply::accepted();
        }
        denial.response(id.or(self.is_unread.then_some(RawValue::NULL)))
    }
}

impl Proxy {
    pub async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Reply> {
        let path = request.uri().path();
        if let Some(response) = self.health(path) {
            return response;
        }
        let Some(upstream) =
            self.upstreams.iter().find(|upstream| upstream.route.rest(path).is_some())
        else {
            return Denial::new(
                StatusCode::NOT_FOUND,
                "killcord_invalid",
                "no route has this path",
            )
            .response(None);
        };
        let begin =
            |audience| Access::begin(audience, upstream.route.clone(), request.method().clone());
        let mut learned =
            Learned { access: self.audience.clone().map(begin), ..Learned::default() };
        let mut response = self.forward(upstream, request, &mut learned).await.unwrap_or_else(|denial| {
            learned.access.iter_mut().for_each(|access| access.deny(&denial));
            let agent = learned.caller.as_ref().map(|caller| &*caller.name);
            tracing::info!(agent, upstream = %upstream.route.origin(), status = denial.status.as_u16(), code = denial.code, "refused");
            learned.refuse(&denial.showing_reason(upstream.route.show_reason).for_gemini(learned.is_for_gemini))
        });
        learned.access.iter_mut().for_each(|access| access.status = Some(response.status()));
        response.body_mut().access = learned.access;
        response
    }

    fn health(&self, path: &str) -> Option<Response<Reply>> {
        match path {
            "/healthz" => Some(Response::new(Reply::whole("ok\n"))),
            "/readyz" if self.guard.is_ready() => Some(Response::new(Reply::whole("ready\n"))),
            "/readyz" => Some(Denial::from(killcord::Refusal::unconfirmed()).response(None)),
            _ => None,
        }
    }

    async fn forward(
        &self,
        upstream: &Arc<Upstream>,
        request: Request<Incoming>,
        learned: &mut Learned,
    ) -> Result<Response<Reply>, Denial> {
        let (route, (mut head, mut body)) = (&*upstream.route, request.into_parts());
        learned.is_for_gemini = keys::is_for_gemini(&head);
        let caller = learned.caller.insert(admission::identify(&self.guard, route, &head).await?);
        let key_places = keys::take_token(&mut head, &caller.key);
        if let Some(access) = &mut learned.access {
            (access.agent, access.asked) = (Some(caller.name.clone()), caller.scopes());
        }
        // TRACE would send the real key back.
        if matches!(head.method, Method::CONNECT | Method::TRACE) {
            return Err(Denial::invalid(format!("{} is not carried", head.method)));
        }
        let asked = head.uri.path_and_query().map_or("", |asked| asked.as_str());
        if route::climbs(head.uri.path())
            || (asked.len() > caller.key.len() && asked.contains(&caller.key))
        {
            return Err(Denial::invalid("the URL holds `..`, or the agent's token"));
        }
        learned.session = Session::announced(route, &head.method, &head.uri);
        let is_mcp = learned.session.is_some() || mcp::applies(route, &head);
        let is_cleanup = route.is_cleanup(&head.method, &head.uri);
        let upgrading = headers::asks_for_websocket(&head.headers);
        if upgrading && (is_mcp || is_cleanup || route.http2) {
            return Err(Denial::invalid("a WebSocket is not carried here"));
        }
        let place = Charge::request(&caller.name, &head)?;
        let (message, mut resumed) = (&mut learned.message, None);
        let mut body = if is_mcp {
            let whole = match Box::pin(self.read_mcp(route, caller, &head, &mut body)).await {
                Ok(whole) => whole,
                Err(denial) => {
                    learned.is_unread = !denial.is_invalid() && head.method == Method::POST;
                    // Such a caller sends nothing until the body is asked for.
                    if !head.headers.contains_key(header::EXPECT) {
                        bodies::discard(body);
                    }
                    return Err(denial);
                }
            };
            mcp::inspect(&mut head, &whole, message).map_err(Denial::invalid)?;
            learned.session = learned.session.take().or_else(|| Session::named(route, &head));
            if let Some(session) = &learned.session {
                if let Some(id) = &message.id {
                    session.check_unused(id)?;
                }
                resumed = session.resumed_call(&head);
            }
            if let Some(event) = resumed.as_ref().and_then(|call| call.denial_event()) {
                return Ok(stream_of(event));
            }
            Either::Right(whole)
        } else {
            Either::Left(body)
        };
        let (mut action, mut meter) = (None, None);
        if !is_cleanup || message.does_work {
            let tool = message.tool.clone();
            // An answer to the server's question, or a notification, has no caller to be told of a
            // refusal, and is never sent again. A running call may be waiting for it.
            let is_unanswerable = message.does_work && message.id.is_none();
            let wait = if is_unanswerable { route.wait.max(route.timeout) } else { route.wait };
            let access = learned.access.as_deref_mut();
            let grant =
                admission::grant(&self.guard, route, caller, &head.headers, tool, wait, access)
                    .await?;
            let mut asked = None;
            if let Either::Left(unread) = &mut body
                && spending::applies(&grant, &head)
            {
                let whole = tokio::select! {
                whole = Box::pin(bodies::read_request(unread, &caller.name)) => whole?,
                refusal = self.guard.until_ended(&grant) => return Err(refusal.into()), };
                let (call, whole) =
                    spending::ModelCall::read(&mut head, whole, route, &self.prices);
                (asked, body) = (call, Either::Right(whole));
            }
            let estimates = asked.as_ref().map(spending::ModelCall::estimates);
            let spend = estimates.as_ref().map_or(&[][..], |it| it);
            // Of MCP's messages, only those that call a tool are counted.
            let is_counted = !is_mcp || message.tool.is_some();
            let (begun, reserved) =
                admission::begin(&self.guard, &grant, caller, is_counted.then_some(spend), wait)
                    .await?;
            meter = asked.map(|call| Box::new(Meter::new(call, reserved, &caller.name)));
            action = Some(Arc::new(begun));
        }

        head.uri =
            route.target(&head.uri).ok_or_else(|| Denial::invalid("the URL cannot be used"))?;
        head.version = if route.http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        headers::prepare_request(&mut head.headers, route, &caller.key, upgrading);
        keys::put_real(&mut head.headers, route, &key_places);
        let is_realtime = head.uri.path().ends_with("/realtime");
        let callers_end = head.extensions.remove::<OnUpgrade>().filter(|_| upgrading);
        let (agent, session) = (caller.name.clone(), learned.session.clone());
        let body = match (body, &message.id, &action) {
            (Either::Right(whole), Some(id), Some(action)) => {
                let is_tool = message.tool.is_some();
                let carrier = Carrier { upstream: upstream.clone(), agent, session, is_tool };
                let carrying = carrier.carry(id.clone(), (head, whole), action.clone(), place);
                return Box::pin(carrying).await;
            }
            (Either::Right(whole), ..) => Either::Right(Full::new(whole)),
            (Either::Left(body), ..) => Either::Left(body),
        };
        let method = head.method.clone();
        let resumes = session.is_some() && head.headers.contains_key("last-event-id");
        let cut_when_held = route.cut_when_held;
        let permit = Permit { action, cut_when_held, call_bytes: None, place: Some(place) };
        let request = Request::from_parts(head, body);
        let sent = upstream.send(request, permit, || {}).await;
        meter
            .iter_mut()
            .for_each(|meter| meter.on_sent(sent.as_ref().map(|(response, _)| response)));
        let (response, exchange) = sent?;
        if let Some(session) = &session
            && response.status().is_success()
        {
            session.note_taken(&method, message);
        }

        let (mut head, body) = response.into_parts();
        let switched = head.status == StatusCode::SWITCHING_PROTOCOLS;
        headers::prepare_response(&mut head, route, switched);
        if switched {
            let ends = callers_end
                .zip(head.extensions.remove())
                .ok_or_else(|| Failure::Broken("it switched protocols unasked".into()))?;
            let mut access = learned.access.take();
            access.iter_mut().for_each(|access| access.status = Some(head.status));
            let carrying = websocket::carry(ends, exchange, agent, is_realtime);
            tokio::spawn(async move { (carrying.await, drop(access)) });
            return Ok(Response::from_parts(head, Reply::whole("")));
        }
        let mut tap = None;
        if headers::is_event_stream(&head.headers) {
            let is_get = method == Method::GET;
            tap = Some(match session {
                Some(session) if is_get => Tap::session(session, resumes, resumed),
                None if is_get && route.mcp != Some(false) => Tap::unknown(is_mcp),
                _ => Tap::other(is_mcp, message.id.take()),
            });
        } else if is_mcp {
            let whole = Box::pin(bodies::read_response(body, exchange, &agent)).await?;
            return Ok(Response::from_parts(head, Reply::whole(whole)));
        }
        let mut streaming = Streaming::new(&mut head, body, exchange, agent, tap);
        (streaming.meter, streaming.for_gemini) = (meter, learned.is_for_gemini);
        Ok(Response::from_parts(head, Reply::streaming(streaming)))
    }

    /// Reads an MCP request's body, unless the request would be refused whatever that says.
    async fn read_mcp(
        &self,
        route: &Route,
        caller: &Caller,
        head: &Parts,
        body: &mut Incoming,
    ) -> Result<Bytes, Denial> {
        let is_short = body.size_hint().exact().is_some_and(|length| length <= SHORT_BODY);
        let mut reading = std::pin::pin!(bodies::read_request(body, &caller.name));
        if is_short && let Ok(read) = timeout(SHORT_BODY_TIMEOUT, &mut reading).await {
            return read;
        }
        let grant =
            admission::grant(&self.guard, route, caller, &head.headers, None, route.wait, None)
                .await?;
        let (action, _) = admission::begin(&self.guard, &grant, caller, None, route.wait).await?;
        // None of it goes upstream until it has been checked again, so a pause need not wait.
        action.freeze();
        tokio::select! {
            read = reading => read,
            refusal = action.cancelled() => Err(refusal.into()),
        }
    }
}

fn stream_of(event: Bytes) -> Response<Reply> {
    let mut response = Response::new(Reply::whole(event));
    let events = HeaderValue::from_static("text/event-stream");
    response.headers_mut().insert(header::CONTENT_TYPE, events);
    response
}
