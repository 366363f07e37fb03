//! Reads what the gateway must know out of MCP's messages.
//!
//! Servers' JSON parsers differ, so a body that two of them could read differently is refused.

use std::fmt;

use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, header};
use killcord::Scope;
use serde::de::{Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::Route;

/// For an id, a method and any name. These are copied, and the rest of a message is not.
const WORD_BYTES: usize = 1024;
const FIRST_STATELESS: &[u8] = b"2026-07-28";

/// A caller's message.
#[derive(Default)]
pub(crate) struct Message {
    /// Only a request has one.
    pub id: Option<Box<RawValue>>,
    pub tool: Option<Scope>,
    /// The id of the call that it cancels.
    pub cancels: Option<Box<RawValue>>,
    /// Whether it is JSON-RPC that does anything but cancel. One path takes every method, so a
    /// `cleanup` line alone cannot tell.
    pub does_work: bool,
}

/// Such a revision has no sessions, and no stream of it can be resumed.
pub(super) fn is_stateless_revision(headers: &HeaderMap) -> bool {
    headers.get("mcp-protocol-version").is_some_and(|version| version.as_bytes() >= FIRST_STATELESS)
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
        f.write_str("one JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = [None; N];
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            if key.get().len() > WORD_BYTES {
                return Err(Error::custom(format!(
                    "a name is over the limit of {WORD_BYTES} bytes"
                )));
            }
            let key: String = serde_json::from_str(key.get()).map_err(Error::custom)?;
            // Some parsers ignore case, dashes and underscores, and some end a key at a NUL.
            let letters = key
                .chars()
                .take_while(|&c| c != '\0')
                .flat_map(char::to_uppercase)
                .filter(char::is_ascii_alphanumeric);
            let folded: String = letters.collect();
            if let Some(place) = self.0.iter().position(|name| name.eq_ignore_ascii_case(&folded))
                && (key != self.0[place] || found[place].replace(value).is_some())
            {
                return Err(Error::custom(format!(
                    "`{}` is repeated or oddly spelt",
                    self.0[place]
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
    // The parser's own complaint would copy a string of any length.
    if !json.trim_ascii_start().starts_with(b"{") {
        return Err(
            "the body and its `params` must be JSON objects (batches are not carried)".into()
        );
    }
    let mut parser = serde_json::Deserializer::from_slice(json);
    let found =
        parser.deserialize_map(Members(names)).and_then(|found| parser.end().map(|()| found));
    found.map_err(|error| format!("the body is not one plain JSON-RPC message: {error}"))
}

/// Servers may trim or normalise anything else into the name of a stopped tool.
fn words(what: &str, json: Option<&RawValue>) -> Result<String, String> {
    if json.is_some_and(|json| json.get().len() > WORD_BYTES) {
        return Err(format!("{what} is over the limit of {WORD_BYTES} bytes"));
    }
    let text = json.and_then(|json| serde_json::from_str::<String>(json.get()).ok());
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_graphic());
    text.filter(|text| text.split(' ').all(is_word)).ok_or_else(|| {
        format!("{what} must be a string of ASCII words, with one space between each")
    })
}

/// Fills in `message` as far as it gets, so that even an error can be given the request's id. Headers
/// that repeat the body are made to agree with it.
pub(crate) fn inspect(
    request: &mut Parts,
    body: &[u8],
    message: &mut Message,
) -> Result<(), String> {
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
        // A response lets a tool that asked a question go on.
        message.does_work = id.is_some();
        headers.remove("mcp-method");
        return Ok(());
    }
    if id.is_some_and(|id| id.get().len() > WORD_BYTES) {
        return Err(format!("the request's id is over the limit of {WORD_BYTES} bytes"));
    }
    message.id = id.map(ToOwned::to_owned);
    let mut agree = |name: &'static str, value: &str| {
        if headers.contains_key(name) {
            headers.insert(name, value.parse().expect("it is plain ASCII"));
        }
    };
    let method = words("the method", method)?;
    if method.contains(' ') {
        return Err("the method must have no spaces".into());
    }
    agree("mcp-method", &method);
    message.does_work = !matches!(&*method, "tasks/cancel" | "notifications/cancelled");
    let params = params.map_or("{}", RawValue::get).as_bytes();
    if method == "notifications/cancelled" {
        message.cancels = cancelled_id(params);
    } else if method.eq_ignore_ascii_case("tools/call") {
        let [name] = members(params, ["name"])?;
        let name = words("the tool's name", name)?;
        agree("mcp-name", &name);
        message.tool = Some(
            Scope::parse(&format!("tools/{}", Scope::encode_segment(&name)))
                .map_err(|error| error.to_string())?,
        );
    }
    Ok(())
}

fn cancelled_id(params: &[u8]) -> Option<Box<RawValue>> {
    let [id] = members(params, ["requestId"]).ok()?;
    id.filter(|id| id.get().len() <= WORD_BYTES).map(ToOwned::to_owned)
}

/// The id in a server's message, if that is a response. An error's may be null.
pub(super) fn response_id(json: &[u8]) -> Option<&RawValue> {
    #[derive(Deserialize)]
    struct Response<'a> {
        #[serde(borrow)]
        id: &'a RawValue,
        method: Option<IgnoredAny>,
    }
    let response: Response = serde_json::from_slice(json).ok()?;
    response.method.is_none().then_some(response.id)
}

/// One spelling for the ids that a server may take for the same, such as `7`, `7.0` and `"7"`.
pub(super) fn plain_id(id: &RawValue) -> String {
    if let Ok(text) = serde_json::from_str::<String>(id.get()) {
        return text.trim().parse::<i128>().map_or(text, |number| number.to_string());
    }
    match (id.get().parse::<i128>(), id.get().parse::<f64>()) {
        (Err(_), Ok(number)) => number.to_string(),
        _ => id.get().into(),
    }
}
