//! Reads the tool's name out of an MCP request, and cancels a call upstream.
//!
//! Servers' JSON parsers differ, so a body that two of them could read differently is refused.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Method, Request, StatusCode, header};
use http_body_util::{Either, Full};
use killcord::Scope;
use killcord::internal::hosting;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::Route;
use crate::refusals::Denial;
use crate::upstream::Upstream;
use crate::valve::{Cancel, Permit};

const CANCEL_PATIENCE: Duration = Duration::from_secs(2);
const BETWEEN_CANCELLATIONS: Duration = Duration::from_secs(1);
/// Calls that are running, or that their server has yet to agree to cancel.
static CALLS: Semaphore = Semaphore::const_new(100_000);
const ID_BYTES: usize = 1024;
const VERSION: &str = "mcp-protocol-version";
const SESSION: &str = "mcp-session-id";
/// From this revision on, closing the stream is the cancellation.
const FIRST_STATELESS: &[u8] = b"2026-07-28";

#[derive(Default)]
pub(crate) struct Call {
    /// Only a request has one.
    pub id: Option<Box<RawValue>>,
    pub tool: Option<Scope>,
}

pub(crate) fn applies(route: &Route, request: &Parts) -> bool {
    route.mcp.unwrap_or_else(|| {
        let named = |path: &str| path.trim_end_matches('/').ends_with("/mcp");
        named(request.uri.path())
            || named(route.upstream.path())
            || request.headers.keys().any(|name| name.as_str().starts_with("mcp-"))
    })
}

/// Picks these members out of an object.
struct Members<const N: usize>([&'static str; N]);

impl<'de, const N: usize> Visitor<'de> for Members<N> {
    type Value = [Option<&'de RawValue>; N];

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("one JSON object (batches are not carried)")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = [None; N];
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            // Some parsers ignore case, dashes and underscores, and some end a key at a NUL.
            let letters = key
                .chars()
                .take_while(|&c| c != '\0')
                .flat_map(char::to_uppercase)
                .filter(char::is_ascii_alphanumeric);
            let folded = letters.collect::<String>().to_ascii_lowercase();
            if let Some(place) = self.0.iter().position(|name| *name == folded)
                && (key != folded || found[place].replace(value).is_some())
            {
                return Err(serde::de::Error::custom(format!(
                    "`{folded}` is repeated or oddly spelt"
                )));
            }
        }
        Ok(found)
    }
}

fn members<'a, const N: usize>(
    json: &'a [u8],
    names: [&'static str; N],
) -> Result<[Option<&'a RawValue>; N], String> {
    let mut parser = serde_json::Deserializer::from_slice(json);
    let found =
        parser.deserialize_map(Members(names)).and_then(|found| parser.end().map(|()| found));
    found.map_err(|error| format!("the body is not one plain JSON-RPC message: {error}"))
}

/// Servers may trim or normalise anything else into the name of a stopped tool.
fn word(what: &str, json: Option<&RawValue>) -> Result<String, String> {
    let text = json.and_then(|json| serde_json::from_str::<String>(json.get()).ok());
    text.filter(|text| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()))
        .ok_or_else(|| format!("{what} must be a string of ASCII characters without spaces"))
}

/// Fills in `call` as far as it gets, so that even an error can be given the request's id. Headers
/// that repeat the body are made to agree with it.
pub(crate) fn inspect(request: &mut Parts, body: &[u8], call: &mut Call) -> Result<(), String> {
    let headers = &mut request.headers;
    if body.is_empty() && request.method != Method::POST {
        headers.remove("mcp-method");
        return Ok(());
    }
    let plain = |value: &HeaderValue| {
        matches!(
            value.to_str().unwrap_or("?").to_ascii_lowercase().replace([' ', '"'], "").as_str(),
            "application/json" | "application/json;charset=utf-8"
        )
    };
    if headers.contains_key(header::CONTENT_ENCODING)
        || !headers.get_all(header::CONTENT_TYPE).iter().all(plain)
    {
        return Err("an MCP body must be application/json, in UTF-8, and not compressed".into());
    }
    let [id, method, params] = members(body, ["id", "method", "params"])?;
    if method.is_none() {
        headers.remove("mcp-method");
        return Ok(());
    }
    if id.is_some_and(|id| id.get().len() > ID_BYTES) {
        return Err(format!("the request's id is over the limit of {ID_BYTES} bytes"));
    }
    call.id = id.map(ToOwned::to_owned);
    let mut agree = |name: &'static str, value: &str| {
        if headers.contains_key(name) {
            headers.insert(name, value.parse().expect("it is plain ASCII"));
        }
    };
    let method = word("the method", method)?;
    agree("mcp-method", &method);
    if method.eq_ignore_ascii_case("tools/call") {
        let [name] = members(params.map_or("{}", RawValue::get).as_bytes(), ["name"])?;
        let name = word("the tool's name", name)?;
        agree("mcp-name", &name);
        call.tool = Some(
            Scope::parse(&format!("tools/{}", Scope::encode_segment(&name)))
                .map_err(|error| error.to_string())?,
        );
    }
    Ok(())
}

/// Whether these whole events hold the server's response, and not only its notifications.
pub(crate) fn holds_a_response(events: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Message {
        id: Option<IgnoredAny>,
        method: Option<IgnoredAny>,
    }
    let data =
        events.split(|byte| b"\r\n".contains(byte)).filter_map(|line| line.strip_prefix(b"data:"));
    data.filter_map(|json| serde_json::from_slice::<Message>(json).ok())
        .any(|message| message.id.is_some() && message.method.is_none())
}

/// A server of 2025 ignores a closed stream. `request` is as it is sent upstream.
pub(crate) fn cancellation(
    request: &Parts,
    id: &RawValue,
    upstream: &Arc<Upstream>,
) -> Result<Option<Cancel>, Denial> {
    let headers = &request.headers;
    if !headers.contains_key(SESSION)
        && headers.get(VERSION).is_some_and(|version| version.as_bytes() >= FIRST_STATELESS)
    {
        return Ok(None);
    }
    let place = CALLS.try_acquire().map_err(|_| {
        Denial::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "killcord_upstream",
            "too many MCP calls are open, or waiting to be cancelled",
        )
    })?;
    let body = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id, "reason": "killcord"}});
    let mut notification = Request::new(Full::from(body.to_string()));
    (*notification.method_mut(), *notification.uri_mut()) = (Method::POST, request.uri.clone());
    *notification.headers_mut() = headers.clone();
    for name in ["content-length", "mcp-method", "mcp-name"] {
        notification.headers_mut().remove(name);
    }
    let (upstream, runtime) = (upstream.clone(), tokio::runtime::Handle::current());
    Ok(Some(Box::new(move |action| {
        runtime.spawn(async move {
            // The tool may be running still, so the action lasts until the server has been told.
            while !is_taken(&upstream, notification.clone()).await {
                let server = &upstream.route.upstream;
                hosting::relabel(&action, &format!("an MCP call that {server} has yet to cancel"));
                sleep(BETWEEN_CANCELLATIONS).await;
            }
            drop((action, place));
        });
    })))
}

/// Any other refusal means that the server has no such session, or would not have taken the call either.
async fn is_taken(upstream: &Arc<Upstream>, notification: Request<Full<Bytes>>) -> bool {
    let permit = Permit { action: None, cut_when_held: false, cancel: None };
    let sent = timeout(CANCEL_PATIENCE, upstream.send(notification.map(Either::Right), permit));
    let Ok(Ok((response, _))) = sent.await else { return false };
    match response.status() {
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => false,
        status => !status.is_server_error(),
    }
}
