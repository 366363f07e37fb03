//! Sends one request to whichever controller answers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{Method, Request, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use killcord_net::address::Address;
use killcord_net::linux;
use killcord_net::settings::{SettingError, Settings};
use killcord_proto::api::{Checked, ErrorBody, FROM_HEADER, Passage, Status};
use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::base::text::Plain;
use killcord_proto::base::time::format_duration;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

/// How long a controller has to answer, beyond any wait that was asked of it.
const TIMEOUT: Duration = Duration::from_secs(6);
/// How long one controller has before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(400);
/// How long the rest have to do better, once one controller has replied that it cannot serve.
const SECOND_OPINION: Duration = Duration::from_secs(2);
/// Sized for a backup, which is by far the largest reply.
const REPLY_BYTES: usize = 4 << 30;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ClientError {
    /// The request may or may not have arrived.
    #[error("no controller answered ({}). {advice}", Plain(.how))]
    Unreachable { how: String, advice: &'static str },
    #[error(transparent)]
    Api(Problem),
    #[error(transparent)]
    Settings(#[from] SettingError),
}

/// The three kinds of error that a binding tells apart.
#[derive(Debug)]
pub enum Blame {
    Invalid,
    Denied,
    Unreachable,
}

impl ClientError {
    pub fn blame(&self) -> Blame {
        match self {
            Self::Settings(_) => Blame::Invalid,
            Self::Api(problem) => match problem.code {
                Code::Invalid | Code::NotFound | Code::Conflict | Code::TooLarge => Blame::Invalid,
                Code::Unauthorized | Code::Forbidden | Code::Locked | Code::Waiting => {
                    Blame::Denied
                }
                _ => Blame::Unreachable,
            },
            Self::Unreachable { .. } => Blame::Unreachable,
        }
    }

    /// Whether this is about one controller, so that another might do better.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable { .. } => true,
            Self::Api(problem) => problem.code == Code::Unavailable,
            Self::Settings(_) => false,
        }
    }
}

/// One request.
pub struct Call {
    method: Method,
    route: String,
    body: Bytes,
    wait: Duration,
    repeatable: bool,
    shows_token: bool,
}

impl Call {
    pub fn get(route: &str, query: &impl Serialize) -> Self {
        let query = serde_urlencoded::to_string(query).expect("a query is plain data");
        let route = if query.is_empty() { route.into() } else { format!("{route}?{query}") };
        Self {
            method: Method::GET,
            route,
            body: Bytes::new(),
            wait: Duration::ZERO,
            repeatable: true,
            shows_token: true,
        }
    }

    pub fn post(route: &str, body: &impl Serialize) -> Self {
        let body = serde_json::to_vec(body).expect("a request is plain data").into();
        Self { method: Method::POST, body, ..Self::get(route, &()) }
    }

    pub(crate) fn delete(route: &str, query: &impl Serialize) -> Self {
        Self { method: Method::DELETE, ..Self::get(route, query) }.once()
    }

    pub(crate) fn without_token(self) -> Self {
        Self { shows_token: false, ..self }
    }

    /// The controller has been asked to hold its reply for up to this long.
    pub fn waiting(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// For a request whose repeat would be refused: it goes to one controller at a time.
    pub(crate) fn once(self) -> Self {
        Self { repeatable: false, ..self }
    }

    /// A controller that cannot use its store still answers these two routes, from what it last knew.
    fn another_may_know_better(&self, reply: &[u8]) -> bool {
        if self.route.starts_with("/v1/status") {
            let trouble = serde_json::from_slice(reply).ok().and_then(|it: Status| it.trouble);
            return trouble.is_some_and(|trouble| trouble.code == Code::Unavailable);
        }
        self.route == "/v1/checks"
            && serde_json::from_slice(reply).is_ok_and(|it: Checked| it.state == Passage::Held)
    }
}

pub struct Client {
    settings: Settings,
    /// The controller that answered last, which is asked first.
    preferred: AtomicUsize,
}

impl Client {
    pub fn new(settings: Settings) -> Self {
        let [any] = killcord_net::random();
        Self { preferred: AtomicUsize::new(usize::from(any) % settings.addresses.len()), settings }
    }

    pub fn address(&self) -> &Address {
        &self.settings.addresses[self.preferred.load(Ordering::Relaxed)]
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    fn unreachable(&self, how: String) -> ClientError {
        ClientError::Unreachable { how, advice: self.settings.advice_without_a_controller() }
    }

    pub(crate) async fn call<T: DeserializeOwned>(&self, call: &Call) -> Result<T, ClientError> {
        let body = self.call_raw(call).await?;
        serde_json::from_slice(&body).map_err(|error| {
            self.unreachable(format!("{}: not Killcord's reply: {error}", self.address()))
        })
    }

    /// For a binding, which reads the JSON in its own language.
    pub async fn call_raw(&self, call: &Call) -> Result<Bytes, ClientError> {
        let (count, first) =
            (self.settings.addresses.len(), self.preferred.load(Ordering::Relaxed));
        let mut untried = (0..count).map(|offset| (first + offset) % count);
        let mut attempts = FuturesUnordered::new();
        let (mut silent, mut refusal, mut doubtful) = (Vec::new(), None, None);
        let (index, result) = loop {
            let attempt = |index: usize| async move {
                (index, self.attempt(&self.settings.addresses[index], call).await)
            };
            attempts.extend(untried.next().map(attempt));
            let overlaps = call.repeatable && untried.len() > 0;
            let ended = tokio::select! {
                ended = attempts.next() => ended,
                () = sleep(HEAD_START + call.wait), if overlaps => continue,
                () = sleep(SECOND_OPINION), if doubtful.is_some() => None,
            };
            match ended {
                Some((_, Err(ClientError::Unreachable { how, .. }))) => silent.push(how),
                Some((_, Err(error))) if error.is_transient() => refusal = Some(error),
                Some((index, Ok(reply))) if call.another_may_know_better(&reply) => {
                    doubtful = Some((index, Ok(reply)));
                }
                Some(answered) => break answered,
                None if let Some(answered) = doubtful => break answered,
                None => {
                    return Err(refusal.unwrap_or_else(|| self.unreachable(silent.join("; "))));
                }
            }
        };
        self.preferred.store(index, Ordering::Relaxed);
        result
    }

    async fn attempt(&self, address: &Address, call: &Call) -> Result<Bytes, ClientError> {
        let unreachable =
            |cause: &dyn std::fmt::Display| self.unreachable(format!("{address}: {cause}"));
        let exchange = async {
            // Connecting comes first: with no controller there is no saved token either, and the
            // missing controller is the thing to report.
            let transport = address
                .connect(self.settings.tls.as_ref())
                .await
                .map_err(|error| unreachable(&error))?;
            let mut request = Request::builder()
                .method(&call.method)
                .uri(address.path(&call.route))
                .header(header::HOST, address.authority())
                .header(header::CONTENT_TYPE, "application/json")
                .header(FROM_HEADER, linux::user_and_host().escape_default().to_string())
                .body(Full::new(call.body.clone()))
                .map_err(|error| unreachable(&error))?;
            if call.shows_token {
                let token = self.settings.credential.secret(address)?.header();
                request.headers_mut().insert(header::AUTHORIZATION, token);
            }
            let handshake = hyper::client::conn::http1::handshake(TokioIo::new(transport)).await;
            let (mut sender, connection) = handshake.map_err(|error| unreachable(&error))?;
            let reply = async move {
                let (head, body) = sender
                    .send_request(request)
                    .await
                    .map_err(|error| {
                        if error.is_parse() && !address.secure {
                            unreachable(&"its reply is not HTTP; if it serves TLS, write https://")
                        } else {
                            unreachable(&error)
                        }
                    })?
                    .into_parts();
                let body = Limited::new(body, REPLY_BYTES)
                    .collect()
                    .await
                    .map_err(|error| unreachable(&error))?;
                Ok::<_, ClientError>((head.status, body.to_bytes()))
            };
            tokio::join!(reply, connection).0
        };
        let limit = TIMEOUT + call.wait;
        let (status, body) = timeout(limit, exchange)
            .await
            .map_err(|_| unreachable(&format!("silent for {}", format_duration(limit))))??;
        if status.is_success() {
            return Ok(body);
        }
        let ErrorBody { error } = serde_json::from_slice(&body)
            .map_err(|_| unreachable(&format!("not Killcord's reply: {status}")))?;
        Err(ClientError::Api(error.code.because(self.settings.explain(&error))))
    }
}
