//! Speaks OpenID Connect to the sign-on provider, as a public client.
//!
//! It is asked only while somebody signs in. Nothing is kept from one step to the next, so any
//! controller can finish what another began, and the provider's keys are never out of date.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use hyper::{Method, header};
use killcord_net::{random, trust};
use killcord_proto::api::{SignOnFinish, SignOnStarted};
use killcord_proto::base::ids::Digest;
use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::base::time::format_duration;
use killcord_proto::base::{limits, text};
use killcord_proto::store::issuers::Issuer;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::outbound::Url;
use crate::signed;

const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
const REPLY_BYTES: usize = 256 * 1024;
/// Anybody can begin to sign in, so this bounds what strangers can have a controller do.
const MOST_AT_ONCE: usize = 32;

static PLACES: Semaphore = Semaphore::const_new(MOST_AT_ONCE);
static SYSTEM_TRUST: OnceCell<TlsConnector> = OnceCell::const_new();

#[derive(Deserialize)]
struct Discovered {
    issuer: String,
    authorization_endpoint: String,
    device_authorization_endpoint: Option<String>,
    token_endpoint: String,
    jwks_uri: String,
    #[serde(default)]
    scopes_supported: Vec<String>,
}

#[derive(Deserialize)]
struct DeviceCode {
    device_code: String,
    user_code: String,
    verification_uri: String,
    verification_uri_complete: Option<String>,
    interval: Option<u32>,
}

pub(crate) enum Answer {
    /// Those of a verified ID token.
    Claims(Value),
    NotYet {
        slow_down: bool,
    },
}

pub(crate) struct Provider {
    issuer: Issuer,
    discovered: Discovered,
    _place: SemaphorePermit<'static>,
}

/// A code or a token must not cross a network in the clear.
pub(crate) fn checked_url(url: &str) -> Result<Url, String> {
    Url::parse(url)
        .filter(|it| it.address.secure || it.address.local_port().is_some())
        .ok_or_else(|| format!("{:?} must be an https:// URL", text::cut(url, limits::CLAIM_BYTES)))
}

fn failed(why: impl ToString) -> Problem {
    let why = why.to_string();
    Code::Unavailable.because(format!(
        "the sign-on provider cannot be used ({}). Tokens still work",
        text::cut(&why, limits::REASON_BYTES)
    ))
}

fn encoded(fields: &[(&str, &str)]) -> String {
    serde_urlencoded::to_string(fields).expect("they are plain text")
}

/// Posts `form` if there is one. OAuth's refusals come as JSON too, so any status will do.
async fn ask(url: &str, form: Option<String>) -> Result<Value, Problem> {
    let target = checked_url(url).map_err(failed)?;
    let tls = match target.address.secure {
        true => Some(SYSTEM_TRUST.get_or_try_init(async || trust::connector(None)).await),
        false => None,
    };
    let request = target
        .request(if form.is_some() { Method::POST } else { Method::GET })
        .header(header::ACCEPT, "application/json")
        .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
        .body(form.unwrap_or_default().into())
        .map_err(failed)?;
    let sent = target.send(tls.transpose().map_err(failed)?, request, Some(REPLY_BYTES));
    let (status, body) = timeout(REPLY_TIMEOUT, sent)
        .await
        .map_err(|_| failed(format!("{url} was silent for {}", format_duration(REPLY_TIMEOUT))))?
        .map_err(|why| {
            why.to_string().replace("KILLCORD_CA_FILE", "the controller's SSL_CERT_FILE")
        })
        .map_err(|why| failed(format!("{url}: {why}")))?;
    let reply = serde_json::from_slice(&body).ok().filter(|_| !status.is_server_error());
    reply.ok_or_else(|| failed(format!("{url} replied {status}, with nothing usable")))
}

fn read<T: DeserializeOwned>(reply: Value) -> Result<T, Problem> {
    if let Some(error) = reply["error"].as_str() {
        let why = format!("{error}: {}", reply["error_description"].as_str().unwrap_or("no more"));
        let why = text::cut(&why, limits::REASON_BYTES);
        return Err(Code::Forbidden.because(format!("the sign-on provider refused ({why})")));
    }
    serde_json::from_value(reply).map_err(failed)
}

/// It ties the ID token to the one who holds the verifier.
fn nonce(verifier: &str) -> String {
    Digest::of(format!("nonce {verifier}")).to_string()
}

impl Provider {
    pub async fn discover(issuer: Issuer) -> Result<Self, Problem> {
        let _place = PLACES.try_acquire().map_err(|_| {
            Code::Limit.because(format!("{MOST_AT_ONCE} people are signing in; try again"))
        })?;
        let url = format!("{}/.well-known/openid-configuration", issuer.url.trim_end_matches('/'));
        let discovered: Discovered = serde_json::from_value(ask(&url, None).await?)
            .map_err(|why| failed(format!("{url} does not describe a provider: {why}")))?;
        if discovered.issuer.trim_end_matches('/') != issuer.url.trim_end_matches('/') {
            return Err(failed(format!("its URL is {}, not {}", discovered.issuer, issuer.url)));
        }
        Ok(Self { issuer, discovered, _place })
    }

    /// Some providers refuse a scope that they do not list.
    fn scope(&self) -> String {
        let listed = &self.discovered.scopes_supported;
        let wanted = ["email", "profile", "groups"].into_iter();
        let scopes = wanted.filter(|it| listed.iter().any(|listed| listed == it));
        Vec::from_iter(["openid"].into_iter().chain(scopes)).join(" ")
    }

    async fn post(&self, url: &str, fields: &[(&str, &str)]) -> Result<Value, Problem> {
        ask(url, Some(encoded(&[fields, &[("client_id", &self.issuer.audience)]].concat()))).await
    }

    pub fn start_in_browser(&self, redirect_uri: &str) -> Result<SignOnStarted, Problem> {
        let endpoint = &self.discovered.authorization_endpoint;
        checked_url(endpoint).map_err(failed)?;
        let [verifier, state] = [(); 2].map(|()| Digest(random()).to_string());
        let query = encoded(&[
            ("response_type", "code"),
            ("client_id", &self.issuer.audience),
            ("redirect_uri", redirect_uri),
            ("scope", &self.scope()),
            ("state", &state),
            ("nonce", &nonce(&verifier)),
            ("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(Digest::of(&verifier).0)),
            ("code_challenge_method", "S256"),
        ]);
        let url = format!("{endpoint}{}{query}", if endpoint.contains('?') { '&' } else { '?' });
        Ok(SignOnStarted { url, secret: verifier, check: state, interval_ms: 0 })
    }

    pub async fn start_on_device(&self) -> Result<SignOnStarted, Problem> {
        let endpoint = self.discovered.device_authorization_endpoint.as_deref();
        let endpoint = endpoint.ok_or_else(|| failed("it does not offer the device flow"))?;
        let code: DeviceCode = read(self.post(endpoint, &[("scope", &self.scope())]).await?)?;
        Ok(SignOnStarted {
            url: code.verification_uri_complete.unwrap_or(code.verification_uri),
            secret: code.device_code,
            check: code.user_code,
            // The default is the standard's.
            interval_ms: u64::from(code.interval.unwrap_or(5).max(1)) * 1000,
        })
    }

    pub async fn finish(&self, request: &SignOnFinish) -> Result<Answer, Problem> {
        #[derive(Deserialize)]
        struct Tokens {
            id_token: String,
        }
        let fields: &[_] = match &request.code {
            Some(code) => &[
                ("grant_type", "authorization_code"),
                ("code", code),
                ("code_verifier", &request.secret),
                ("redirect_uri", request.redirect_uri.as_deref().unwrap_or_default()),
            ],
            None => &[
                ("grant_type", "urn:ietf:params:oauth:grant-type:device_code"),
                ("device_code", &request.secret),
            ],
        };
        let reply = self.post(&self.discovered.token_endpoint, fields).await?;
        if let Some(wait @ ("authorization_pending" | "slow_down")) = reply["error"].as_str() {
            return Ok(Answer::NotYet { slow_down: wait == "slow_down" });
        }
        let Tokens { id_token } = read(reply)?;
        let keys = ask(&self.discovered.jwks_uri, None).await?;
        let issuer = Issuer {
            url: self.discovered.issuer.clone(),
            keys: signed::public_keys(keys).map_err(failed)?,
            ..self.issuer.clone()
        };
        let refused = |why| Code::Forbidden.because(format!("the ID token is refused: {why}"));
        let claims = signed::verify_id_token(&issuer, &id_token).map_err(refused)?;
        if request.code.is_some() && claims["nonce"] != nonce(&request.secret) {
            return Err(refused("it was made for another sign-in".into()));
        }
        Ok(Answer::Claims(claims))
    }
}
