//! Calls to an etcd cluster, on whichever member answers.

use std::error::Error;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, FuturesUnordered};
use prost::Message;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep_until};
use tonic::client::Grpc;
use tonic::codegen::http::uri::PathAndQuery;
use tonic::metadata::{AsciiMetadataValue, MetadataValue};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::messages::{
    Authenticate, AuthenticateResponse, Range, Txn, TxnResponse, WatchRequest, WatchResponse,
};
use super::space::SpaceWatch;
use crate::store::StoreError;

/// A call that a paused leader has swallowed hangs for seconds, while a later one gets through.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(300);
const AFTER_AN_ERROR: Duration = Duration::from_millis(50);
/// Longer than an election nearly ever takes.
const TIMEOUT: Duration = Duration::from_millis(3200);
const KEEPALIVE: Duration = Duration::from_secs(10);
const REPLY_BYTES: usize = 256 << 20;

/// How to reach etcd. Certificates and keys are PEM.
#[derive(Clone, Default)]
pub struct Options {
    pub urls: Vec<String>,
    pub prefix: String,
    pub ca: Option<Vec<u8>>,
    pub certificate_and_key: Option<(Vec<u8>, Vec<u8>)>,
    pub user_and_password: Option<(String, String)>,
}

/// There is none before `auth enable`.
type Token = Option<AsciiMetadataValue>;

pub(super) struct Cluster {
    pub space: SpaceWatch,
    members: Vec<(String, Channel)>,
    /// The member that answered last.
    preferred: watch::Sender<usize>,
    login: Option<Authenticate>,
    /// The outcome of the last login, until a member turns it down.
    token: parking_lot::Mutex<Option<Token>>,
    /// One for each member, so that a silent one holds up no login at another.
    logging_in: Vec<Mutex<()>>,
}

impl Cluster {
    pub fn new(options: &Options) -> Result<Self, StoreError> {
        let member = |typed: &String| {
            let url =
                endpoint_url(typed, options.ca.is_some() || options.certificate_and_key.is_some())?;
            let channel = channel(&url, options).map_err(|error| {
                format!("cannot use the etcd member {url}: {}", causes(&*error))
            })?;
            Ok((url, channel))
        };
        let members = options
            .urls
            .iter()
            .filter(|url| !url.trim().is_empty())
            .map(member)
            .collect::<Result<Vec<_>, String>>()
            .map_err(StoreError::Options)?;
        if members.is_empty() {
            return Err(StoreError::Options("--etcd names no member; is a variable unset?".into()));
        }
        Ok(Self {
            space: SpaceWatch::new(members.iter().map(|(url, _)| url.as_str()), options),
            logging_in: members.iter().map(|_| Mutex::new(())).collect(),
            members,
            preferred: watch::Sender::new(0),
            login: options
                .user_and_password
                .clone()
                .map(|(name, password)| Authenticate { name, password }),
            token: parking_lot::Mutex::new(None),
        })
    }

    /// The transaction may be applied more than once, and after an error, so it must be harmless
    /// to repeat.
    pub async fn txn(&self, txn: Txn) -> Result<TxnResponse, StoreError> {
        let (first, give_up_at) = (*self.preferred.borrow(), Instant::now() + TIMEOUT);
        let (mut attempts, mut next_at) = (FuturesUnordered::new(), Instant::now());
        let (mut begun, mut cause, mut refusal) = (0, None, None);
        loop {
            if Instant::now() >= next_at {
                let (member, txn) = ((first + begun) % self.members.len(), txn.clone());
                attempts.push(async move { (member, self.txn_at(member, txn).await) });
                (begun, next_at) = (begun + 1, Instant::now() + ASK_AGAIN_AFTER);
            }
            tokio::select! {
                Some((member, outcome)) = attempts.next() => match outcome {
                    Ok(response) => {
                        self.preferred.send_if_modified(|preferred| std::mem::replace(preferred, member) != member);
                        return Ok(response);
                    }
                    Err(status) => {
                        let said = format!("etcd at {}: {}", self.members[member].0, describe(&status));
                        // Whatever else one member says, such as "too many requests", another may serve.
                        if status.message().contains("database space exceeded") {
                            return Err(StoreError::Unavailable(said));
                        }
                        if matches!(status.code(), Code::ResourceExhausted | Code::PermissionDenied | Code::InvalidArgument | Code::OutOfRange) {
                            refusal = Some(said.clone());
                        }
                        // A member's own word says more than a refused connection to another.
                        cause = if status.source().is_none() { Some(said) } else { cause.or(Some(said)) };
                        next_at = next_at.min(Instant::now() + AFTER_AN_ERROR);
                    }
                },
                () = sleep_until(next_at) => {}
                () = sleep_until(give_up_at) => {
                    let cause = cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
                    let silence = || format!("no quorum of etcd answered{cause}");
                    return Err(StoreError::Unavailable(refusal.unwrap_or_else(silence)));
                }
            }
        }
    }

    async fn txn_at(&self, member: usize, txn: Txn) -> Result<TxnResponse, Status> {
        let token = self.token(member).await?;
        let outcome = self.call(member, "/etcdserverpb.KV/Txn", txn, token.clone()).await;
        outcome.inspect_err(|status| {
            // Tokens expire when idle, and when any user or role is changed. Without one, a call is
            // refused from `auth enable` on, or is taken for that of the certificate's name.
            let is_stale = status.code() == Code::Unauthenticated
                || status.message().contains("revision of auth store is old")
                || (token.is_none()
                    && matches!(status.code(), Code::InvalidArgument | Code::PermissionDenied));
            self.token.lock().take_if(|current| is_stale && *current == token);
        })
    }

    async fn token(&self, member: usize) -> Result<Token, Status> {
        let Some(login) = &self.login else { return Ok(None) };
        let known = || self.token.lock().clone();
        if let Some(token) = known() {
            return Ok(token);
        }
        let _turn = self.logging_in[member].lock().await;
        if let Some(token) = known() {
            return Ok(token);
        }
        let token =
            match self.call(member, "/etcdserverpb.Auth/Authenticate", login.clone(), None).await {
                Ok(AuthenticateResponse { token }) => {
                    let mut token = AsciiMetadataValue::try_from(token)
                        .map_err(|_| Status::internal("its token is not text"))?;
                    token.set_sensitive(true);
                    Some(token)
                }
                Err(status) if status.message().contains("authentication is not enabled") => None,
                Err(status) => return Err(status),
            };
        Ok(self.token.lock().insert(token).clone())
    }

    async fn ready(&self, member: usize) -> Result<Grpc<Channel>, Status> {
        let mut grpc =
            Grpc::new(self.members[member].1.clone()).max_decoding_message_size(REPLY_BYTES);
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        Ok(grpc)
    }

    async fn call<Q: Message + 'static, R: Message + Default + 'static>(
        &self,
        member: usize,
        path: &'static str,
        message: Q,
        token: Token,
    ) -> Result<R, Status> {
        let (mut grpc, path) = (self.ready(member).await?, PathAndQuery::from_static(path));
        Ok(grpc.unary(request(message, token), path, ProstCodec::default()).await?.into_inner())
    }

    /// Says which member answers best, and changes when another does.
    pub fn preferred(&self) -> watch::Receiver<usize> {
        self.preferred.subscribe()
    }

    /// Reports changes to the range from now on.
    pub async fn watch(
        &self,
        member: usize,
        range: Range,
    ) -> Result<Streaming<WatchResponse>, Status> {
        let requests =
            stream::iter([WatchRequest { create: Some(range) }]).chain(stream::pending());
        let (request, path) = (
            request(requests, self.token(member).await?),
            PathAndQuery::from_static("/etcdserverpb.Watch/Watch"),
        );
        Ok(self
            .ready(member)
            .await?
            .streaming(request, path, ProstCodec::default())
            .await?
            .into_inner())
    }
}

fn request<T>(message: T, token: Token) -> Request<T> {
    let mut request = Request::new(message);
    // A member that is cut off then says so, rather than leaving the call to hang.
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    if let Some(token) = token {
        request.metadata_mut().insert("token", token);
    }
    request
}

fn endpoint_url(typed: &str, has_tls_options: bool) -> Result<String, String> {
    let typed = typed.trim().trim_end_matches('/').to_ascii_lowercase();
    match typed.split_once("://") {
        _ if typed.contains('@') => {
            Err("an etcd URL takes no user or password; use --etcd-user".into())
        }
        None => Ok(format!("http{}://{typed}", if has_tls_options { "s" } else { "" })),
        Some(("http", _)) if has_tls_options => {
            Err(format!("{typed} would not use the certificates given; write https://"))
        }
        Some(("http" | "https", _)) => Ok(typed),
        Some(_) => Err(format!("{typed:?} is not a URL such as https://etcd-1:2379")),
    }
}

fn channel(url: &str, options: &Options) -> Result<Channel, Box<dyn Error>> {
    let mut endpoint = Endpoint::from_shared(url.to_owned())?
        .connect_timeout(Duration::from_secs(1))
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(TIMEOUT);
    if url.starts_with("https:") {
        let tls = ClientTlsConfig::new().timeout(TIMEOUT);
        let tls = match &options.ca {
            Some(ca) => tls.ca_certificate(Certificate::from_pem(ca)),
            None => tls.with_native_roots(),
        };
        let identities = options
            .certificate_and_key
            .iter()
            .map(|(certificate, key)| Identity::from_pem(certificate, key));
        endpoint = endpoint.tls_config(identities.fold(tls, ClientTlsConfig::identity))?;
    }
    Ok(endpoint.connect_lazy())
}

fn describe(status: &Status) -> String {
    status.source().map_or_else(|| status.message().into(), causes)
}

/// The innermost cause is the one that names what to mend.
fn causes(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), causes)
}
