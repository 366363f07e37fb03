//! Saying no, in the shapes that make real clients raise and not retry.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use killcord::{Epoch, Error, Refusal};
use killcord_proto::base::budget::Shortage;
use serde_json::json;
use serde_json::value::RawValue;

use crate::aws_events;
use crate::memory::NoRoom;
use crate::reply::Reply;
use crate::upstream::Failure;

#[derive(Clone)]
pub(crate) struct Denial {
    pub status: StatusCode,
    pub code: &'static str,
    message: String,
    pub epoch: Option<Epoch>,
    /// The operator's, which an agent sees only if its route says so.
    reason: Option<String>,
    for_gemini: bool,
}

impl Denial {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self {
            status,
            code,
            message: message.to_string(),
            epoch: None,
            reason: None,
            for_gemini: false,
        }
    }

    pub fn invalid(why: impl ToString) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            "killcord_invalid",
            killcord_proto::base::text::cut(&why.to_string(), 1024),
        )
    }

    pub fn is_invalid(&self) -> bool {
        self.code == "killcord_invalid"
    }

    pub fn showing_reason(mut self, shown: bool) -> Self {
        if let Some(reason) = self.reason.take().filter(|reason| shown && !reason.is_empty()) {
            self.message = format!("{}: {reason}", self.message);
        }
        self
    }

    pub fn for_gemini(self, for_gemini: bool) -> Self {
        Self { for_gemini, ..self }
    }

    pub fn text(&self) -> String {
        format!("killcord: {}", self.message)
    }

    /// A JSON-RPC error if there is an id to answer. Google's clients need `error` alone, with a
    /// number for its code. One shape serves the others, of which AWS's read the outer `message`.
    pub fn json(&self, rpc_id: Option<&RawValue>) -> String {
        let Self { status, code, epoch, .. } = self;
        let message = self.text();
        match rpc_id {
            Some(id) => json!({"jsonrpc": "2.0", "id": id, "error": {"code": status.as_u16() * 10, "message": message, "data": {"type": code, "epoch": epoch}}}),
            None if self.for_gemini => json!({"error": {"type": code, "code": status.as_u16(), "status": code, "message": message, "epoch": epoch}}),
            None => json!({"type": "error", "message": message, "error": {"type": code, "code": code, "message": message, "epoch": epoch}}),
        }
        .to_string()
    }

    pub fn event(&self, rpc_id: Option<&RawValue>) -> Bytes {
        let kind = match rpc_id {
            Some(_) => "event: message\n",
            // Google's Python client would read that line as JSON.
            None if self.for_gemini => "",
            None => "event: error\n",
        };
        format!("{kind}data: {}\n\n", self.json(rpc_id)).into()
    }

    pub fn aws_event(&self) -> Bytes {
        aws_events::error(self.code, &self.text())
    }

    pub fn response(&self, rpc_id: Option<&RawValue>) -> Response<Reply> {
        let mut response = Response::new(Reply::whole(self.json(rpc_id)));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("x-amzn-errortype", HeaderValue::from_static(self.code));
        if self.status == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static(r#"Bearer realm="killcord""#);
            headers.insert(header::WWW_AUTHENTICATE, challenge);
        }
        if self.status == StatusCode::SERVICE_UNAVAILABLE {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("2"));
        } else if self.status.is_client_error() {
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        response
    }
}

impl From<Refusal> for Denial {
    fn from(refusal: Refusal) -> Self {
        let (status, code) = match refusal {
            Refusal::UnknownAgent => (StatusCode::UNAUTHORIZED, "killcord_unauthorized"),
            Refusal::Closed => {
                return Self::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "killcord_held",
                    "the gateway is shutting down",
                );
            }
            // A client that tried again would only be refused again.
            Refusal::Budget { shortage: Some(Shortage::Spent | Shortage::LostHistory), .. } => {
                (StatusCode::TOO_MANY_REQUESTS, "killcord_budget")
            }
            _ if refusal.is_held() => (StatusCode::SERVICE_UNAVAILABLE, "killcord_held"),
            _ => (StatusCode::FORBIDDEN, "killcord_stopped"),
        };
        match &refusal {
            Refusal::Stopped { epoch, scope, reason, .. }
            | Refusal::Paused { epoch, scope, reason, .. } => {
                let message = format!(
                    "{} at epoch {epoch}, on {scope}",
                    if refusal.is_held() { "paused" } else { "stopped" }
                );
                let (epoch, reason) = (Some(*epoch), Some(reason.to_string()));
                Self { epoch, reason, ..Self::new(status, code, message) }
            }
            _ => Self::new(status, code, refusal),
        }
    }
}

impl From<Error> for Denial {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(refusal) => refusal.into(),
            Error::Unwatched(scope) => Self::new(
                StatusCode::FORBIDDEN,
                "killcord_forbidden",
                format!(
                    "the gateway's token does not allow {scope}, so it would not hear of a stop there"
                ),
            ),
            other => Self::invalid(other),
        }
    }
}

impl From<NoRoom> for Denial {
    fn from(why: NoRoom) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "killcord_busy", format!("the request {why}"))
    }
}

impl From<Failure> for Denial {
    fn from(failure: Failure) -> Self {
        let slow = || {
            Self::new(
                StatusCode::GATEWAY_TIMEOUT,
                "killcord_upstream",
                "the upstream did not answer in time",
            )
        };
        match failure {
            Failure::Cut(refusal) => refusal.into(),
            Failure::Slow => slow(),
            Failure::Broken(error) if error.is::<tokio::time::error::Elapsed>() => slow(),
            // Not a 503, which would say that the upstream has done nothing.
            Failure::NoRoom(what, why) => {
                Self::new(StatusCode::BAD_GATEWAY, "killcord_upstream", format!("{what} {why}"))
            }
            Failure::Broken(error) | Failure::Lost(error) => Self::new(
                StatusCode::BAD_GATEWAY,
                "killcord_upstream",
                format!("the upstream failed: {error}"),
            ),
        }
    }
}
