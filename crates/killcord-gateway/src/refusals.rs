//! Saying no, in the shapes that make real clients raise and not retry.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use killcord::{Epoch, Error, Refusal};
use killcord_proto::base::budget::Shortage;
use serde_json::json;
use serde_json::value::RawValue;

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
}

impl Denial {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string(), epoch: None, reason: None }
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

    /// A JSON-RPC error if there is an id to answer. Otherwise the one nesting that both model
    /// clients read, in a reply and in a stream.
    fn json(&self, rpc_id: Option<&RawValue>) -> String {
        let Self { status, code, epoch, .. } = self;
        let message = format!("killcord: {}", self.message);
        match rpc_id {
            Some(id) => json!({"jsonrpc": "2.0", "id": id, "error": {"code": status.as_u16() * 10, "message": message, "data": {"type": code, "epoch": epoch}}}),
            None => json!({"type": "error", "error": {"type": code, "code": code, "message": message, "epoch": epoch}}),
        }
        .to_string()
    }

    pub fn event(&self, rpc_id: Option<&RawValue>) -> Bytes {
        format!("event: {}\ndata: {}\n\n", rpc_id.map_or("error", |_| "message"), self.json(rpc_id))
            .into()
    }

    pub fn response(&self, rpc_id: Option<&RawValue>) -> Response<Reply> {
        let mut response = Response::new(Reply::whole(self.json(rpc_id)));
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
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
                Self {
                    status,
                    code,
                    message,
                    epoch: Some(*epoch),
                    reason: Some(reason.to_string()),
                }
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
