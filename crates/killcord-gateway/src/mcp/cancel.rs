//! Cancels a call upstream, and decides when that is conclusive.
//!
//! In a session, a notification cancels and a closed connection does not. Without one, closing an
//! event stream cancels, and nothing cancels a call that will be answered in plain JSON.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use killcord::Action;
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::call::{Call, Line};
use super::carry::Carrier;
use super::message;
use super::tap::Tap;
use crate::reply::{Reply, Streaming};
use crate::upstream::Exchange;
use crate::valve::Permit;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// Some servers answer a cancelled call once its tool has really ended, and the others never do.
const LAST_WORD: Duration = Duration::from_secs(30);

/// A way to the server that has the call.
pub(super) struct Canceller {
    carrier: Carrier,
    uri: Uri,
    version: Version,
    headers: HeaderMap,
}

/// Spaces the attempts, and tries again at once if the call's own request has moved on.
struct Retries(Duration);

impl Retries {
    async fn wait(&mut self, call: &Call, line: Line) {
        _ = timeout(self.0, call.until(|state| state.line != line)).await;
        self.0 = LONGEST_RETRY.min(2 * self.0);
    }
}

impl Canceller {
    /// `request` is the call's own, as it is sent upstream.
    pub fn new(carrier: Carrier, request: &Parts) -> Self {
        let mut headers = request.headers.clone();
        for name in ["content-length", "mcp-method", "mcp-name"] {
            headers.remove(name);
        }
        Self { carrier, uri: request.uri.clone(), version: request.version, headers }
    }

    /// Returns once closing the call's connection, if it has one, leaves nothing running.
    pub async fn cancel(&self, call: &Arc<Call>, action: &Action) {
        if self.carrier.session.is_some() {
            self.cancel_by_notification(call, action).await;
        } else {
            self.cancel_by_closing(call, action).await;
        }
    }

    async fn cancel_by_notification(&self, call: &Arc<Call>, action: &Action) {
        let last_word = LAST_WORD.min(self.carrier.upstream.route.timeout);
        let (mut retries, mut taken_at) = (Retries(FIRST_RETRY), None);
        loop {
            // Read first, because a notification that overtakes its call is taken and ignored.
            let (line, is_connected, resume_at) = {
                let state = call.state();
                // A caller that has not been denied may resume the stream itself.
                let resume_at = state.last_event_id.clone().filter(|_| state.denial.is_some());
                (state.line, state.is_connected(), resume_at)
            };
            match self.notify(call).await.map(|status| status.as_u16()) {
                // A session that is gone has taken its calls with it. Many servers say so with a 400.
                // While the call's connection is open, it is some other server that has answered.
                Some(400 | 404 | 410) if !is_connected => return,
                Some(200..300) if !is_connected && resume_at.is_none() => return,
                Some(200..300) => {
                    let is_due = taken_at.get_or_insert_with(Instant::now).elapsed() >= last_word;
                    if is_due && (line != Line::Waiting || self.has_sessions().await) {
                        return;
                    }
                    self.carrier.explain(action, "was told to cancel, and has yet to end");
                    if !is_connected && let Some(event_id) = resume_at {
                        _ = timeout(ATTEMPT_TIMEOUT, self.resume(call, event_id)).await;
                    }
                }
                _ => self.carrier.explain(action, "has yet to cancel"),
            }
            retries.wait(call, line).await;
        }
    }

    async fn cancel_by_closing(&self, call: &Arc<Call>, action: &Action) {
        let is_stateless_revision = message::is_stateless_revision(&self.headers);
        // Its revision asks for this, though without a session the answer proves nothing.
        if !is_stateless_revision && call.state().denial.is_some() {
            self.notify(call).await;
        }
        let (mut retries, mut only_streams) = (Retries(FIRST_RETRY), None);
        loop {
            let line = call.state().line;
            // The older transport, whose stream has gone through some other gateway.
            if line == Line::Accepted && !is_stateless_revision {
                return self.cancel_by_notification(call, action).await;
            }
            if line == Line::Streaming && !call.state().is_resumable() {
                return;
            }
            if is_stateless_revision && only_streams.is_none() {
                only_streams = self.only_streams().await;
            }
            if only_streams == Some(true) {
                return;
            }
            let why = if call.state().is_connected() {
                "cannot cancel, and has yet to answer"
            } else {
                "may still be running, and can neither cancel nor answer"
            };
            self.carrier.explain(action, why);
            retries.wait(call, line).await;
        }
    }

    async fn notify(&self, call: &Call) -> Option<StatusCode> {
        let params = json!({"requestId": call.id, "reason": "killcord"});
        let body = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params});
        let (response, _) = self.send(Method::POST, self.headers.clone(), body.to_string()).await?;
        Some(response.status())
    }

    /// Reads the rest of the call's stream, where its response would end it.
    async fn resume(&self, call: &Arc<Call>, event_id: HeaderValue) {
        let mut headers = self.headers.clone();
        headers.insert("last-event-id", event_id);
        let Some((response, exchange)) = self.send(Method::GET, headers, String::new()).await
        else {
            return;
        };
        if crate::headers::is_event_stream(response.headers()) {
            let (mut head, body) = response.into_parts();
            let (agent, tap) = (self.carrier.agent.clone(), Tap::own(call.clone(), false));
            let streaming = Streaming::new(&mut head, body, exchange, agent, Some(tap));
            let mut stream = Reply::streaming(streaming);
            while stream.frame().await.is_some() {}
        }
    }

    /// Until its reply begins, a server that will stream looks like one that will not. Only the
    /// first kind refuses a client that cannot read a stream.
    async fn only_streams(&self) -> Option<bool> {
        let mut headers = self.headers.clone();
        headers.insert(header::ACCEPT, HeaderValue::from_static("application/json"));
        headers.insert("mcp-method", HeaderValue::from_static("ping"));
        Some(self.ping(headers).await? == StatusCode::NOT_ACCEPTABLE)
    }

    /// A caller can name a session to a server that has none, and which takes any notification.
    async fn has_sessions(&self) -> bool {
        let mut headers = self.headers.clone();
        headers.remove("mcp-session-id").is_none()
            || self.ping(headers).await.is_some_and(|status| status != StatusCode::OK)
    }

    async fn ping(&self, headers: HeaderMap) -> Option<StatusCode> {
        let body = json!({"jsonrpc": "2.0", "id": "killcord", "method": "ping"});
        let (response, _) = self.send(Method::POST, headers, body.to_string()).await?;
        Some(response.status()).filter(|status| !status.is_server_error())
    }

    async fn send(
        &self,
        method: Method,
        headers: HeaderMap,
        body: String,
    ) -> Option<(Response<Incoming>, Exchange)> {
        let mut request = Request::new(Either::Right(Full::from(body)));
        *request.method_mut() = method;
        *request.uri_mut() = self.uri.clone();
        *request.version_mut() = self.version;
        *request.headers_mut() = headers;
        self.carrier.upstream.route.key.iter().for_each(|key| key.renew(request.headers_mut()));
        let sending = self.carrier.upstream.send(request, Permit::default(), || {});
        timeout(ATTEMPT_TIMEOUT, Box::pin(sending)).await.ok()?.ok()
    }
}
