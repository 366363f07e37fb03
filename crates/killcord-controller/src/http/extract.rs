//! Reads callers, bodies and queries, and turns every failure into the API's one error shape.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use killcord_proto::api::{Changed, ErrorBody, FROM_HEADER};
use killcord_proto::base::ids::{Digest, Epoch};
use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::base::{limits, text};
use killcord_proto::controller::{self, Command, Outcome, Reader};
use serde::de::DeserializeOwned;

use super::listener::Unauthenticated;
use crate::engine::Engine;
use crate::signed::{self, Verified};

const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Failure(pub Problem);

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            Code::Unauthorized => StatusCode::UNAUTHORIZED,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Conflict | Code::Stopped | Code::Locked | Code::Waiting => StatusCode::CONFLICT,
            Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Code::Limit => StatusCode::TOO_MANY_REQUESTS,
            Code::Unavailable | Code::Halted => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        let mut response =
            (status, Extension(self.0.clone()), Json(ErrorBody { error: self.0 })).into_response();
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

/// A parser's message may quote its input, which can be as long as the body.
pub(super) fn invalid(why: impl ToString) -> Failure {
    Failure(Code::Invalid.because(text::cut(&why.to_string(), 2 * limits::REASON_BYTES)))
}

/// Each command has its own kinds of outcome, so this would be a fault of the controller's.
pub(super) fn unexpected(outcome: &Outcome) -> Problem {
    Code::Unavailable.because(format!("the command ended unexpectedly, as {outcome:?}"))
}

/// Who is calling. The secret itself goes no further than this.
pub(super) struct Login {
    pub credential: Digest,
    /// For a signed token: what it proves, or else why `credential` is nobody's.
    pub signed: Option<Result<Verified, Problem>>,
}

pub(super) fn login(engine: &Engine, headers: &HeaderMap) -> Result<Login, Failure> {
    let secret = bearer(headers)?;
    let mut login = Login { credential: Digest::of(secret), signed: None };
    if secret.contains('.') {
        let state = engine.peek(|controller, _| controller.state().clone());
        let verified =
            state.caller(login.credential).err().and_then(|_| signed::verify(&state, secret));
        login.signed = verified.map(|verified| {
            let verified = verified?;
            login.credential = verified.credential(&state)?;
            Ok(verified)
        });
    }
    Ok(login)
}

fn bearer(headers: &HeaderMap) -> Result<&str, Failure> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.trim().split_once(' ')) {
        Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => Ok(secret.trim()),
        _ => {
            Err(Code::Unauthorized.because("send a token, as `Authorization: Bearer TOKEN`").into())
        }
    }
}

pub(super) fn token_name(engine: &Engine, credential: Digest) -> Option<Arc<str>> {
    engine.peek(|controller, _| Some(controller.state().caller(credential).ok()?.name().clone()))
}

/// A caller whose token is known and not revoked. The machine decides what it may do.
#[derive(Clone)]
pub(super) struct Authenticated {
    pub engine: Arc<Engine>,
    pub credential: Digest,
    from: String,
}

impl FromRequestParts<Arc<Engine>> for Authenticated {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, engine: &Arc<Engine>) -> Result<Self, Failure> {
        let valid = |Login { credential, signed }| {
            let signed = signed.transpose()?;
            engine.peek(|controller, now| {
                if signed.is_some_and(|token| token.valid_until(now) <= now.boot) {
                    return Err(
                        Code::Unauthorized.because("the token has expired, or is not yet valid")
                    );
                }
                controller.state().caller(credential)?.require_valid().map(|()| credential)
            })
        };
        let credential = match valid(login(engine, &parts.headers)?) {
            Ok(credential) => credential,
            Err(_) => {
                // It may have been made a moment ago, through another controller.
                engine.refresh().await?;
                valid(login(engine, &parts.headers)?)?
            }
        };
        if let Some(unauthenticated) = parts.extensions.get::<Unauthenticated>() {
            unauthenticated.leave();
        }
        Ok(Self::new(engine.clone(), credential, &parts.headers))
    }
}

impl Authenticated {
    pub fn new(engine: Arc<Engine>, credential: Digest, headers: &HeaderMap) -> Self {
        let from = headers.get(FROM_HEADER).and_then(|from| from.to_str().ok());
        Self { engine, credential, from: from.unwrap_or_default().into() }
    }

    /// For a query that answers a command or a worker, and so must not queue behind long ones.
    pub fn peek<T>(&self, query: impl FnOnce(Reader) -> Result<T, Problem>) -> Result<T, Problem> {
        query(self.engine.moment().reader(self.credential)?)
    }

    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(Reader) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let (engine, credential) = (self.engine.clone(), self.credential);
        self.engine.reads.run(move || query(engine.moment().reader(credential)?)).await
    }

    pub async fn command(
        &self,
        command: Command,
        reason: Option<String>,
    ) -> Result<Outcome, Problem> {
        let reason =
            text::cut(reason.as_deref().unwrap_or_default().trim(), limits::REASON_BYTES).into();
        self.engine
            .command(controller::Request {
                credential: self.credential,
                from: self.from.clone(),
                reason,
                command,
            })
            .await
    }

    pub fn log_repeat(&self, what: std::fmt::Arguments) {
        let by = token_name(&self.engine, self.credential);
        tracing::info!(
            event = "repeated",
            by = by.as_deref(),
            "{}",
            text::Plain(&what.to_string())
        );
    }

    /// For the commands that always name a record.
    pub async fn record(&self, command: Command, reason: Option<String>) -> Result<Epoch, Problem> {
        match self.command(command, reason).await? {
            Outcome::Recorded(epoch) | Outcome::Repeated(epoch) => Ok(epoch),
            other => Err(unexpected(&other)),
        }
    }

    /// For the commands that make no record when they are repeated.
    pub async fn change(
        &self,
        command: Command,
        reason: Option<String>,
    ) -> Result<Changed, Problem> {
        let outcome = self.command(command, reason).await?;
        Ok(Changed {
            epoch: if let Outcome::Recorded(epoch) = outcome { Some(epoch) } else { None },
        })
    }
}

/// A JSON body, whatever its `Content-Type`: `curl -d` sends the wrong one.
pub(super) struct Body<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        parse(&read_body(request, limits::BODY_BYTES).await?).map(Self)
    }
}

pub(super) async fn read_body(request: Request, most: usize) -> Result<Bytes, Failure> {
    let reading = Limited::new(request.into_body(), most).collect();
    match tokio::time::timeout(BODY_TIMEOUT, reading).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(Code::TooLarge
            .because(format!("the body is over the limit of {most} bytes"))
            .into()),
        Ok(Err(error)) => Err(invalid(error)),
        Err(_) => Err(invalid("the body did not arrive in time")),
    }
}

pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    // Serde would also fill a struct from an array, by position.
    if !body.trim_ascii_start().starts_with(b"{") {
        return Err(invalid("the body is not the JSON expected: it must be an object"));
    }
    serde_json::from_slice(body)
        .map_err(|error| invalid(format!("the body is not the JSON expected: {error}")))
}

pub(super) struct Params<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequestParts<S> for Params<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(query)| Self(query))
            .map_err(|error| invalid(error.body_text()))
    }
}
