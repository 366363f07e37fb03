//! What is taken out of a message on its way through, and what is put in.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use memchr::memmem;

use crate::Route;
use crate::memory::{Buffer, NoRoom};

pub(crate) const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// A shorter key is a placeholder, and would match ordinary text.
const SHORTEST_REAL_KEY: usize = 8;

/// The keys that a caller presents, each with the header that it came in.
pub(crate) fn keys(headers: &HeaderMap) -> impl Iterator<Item = (HeaderName, &str)> {
    let text = |name: &HeaderName| Some(headers.get(name)?.to_str().ok()?.trim());
    let bearer = text(&header::AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    [
        bearer.map(|(_, key)| (header::AUTHORIZATION, key.trim())),
        text(&API_KEY).map(|key| (API_KEY, key)),
    ]
    .into_iter()
    .flatten()
}

pub(crate) fn media_type_is(headers: &HeaderMap, wanted: &str) -> bool {
    let value = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    value
        .and_then(|value| value.split(';').next())
        .is_some_and(|kind| kind.trim().eq_ignore_ascii_case(wanted))
}

/// Whether the body is events whose ends can be found.
pub(crate) fn is_event_stream(headers: &HeaderMap) -> bool {
    media_type_is(headers, "text/event-stream")
        && headers.get(header::CONTENT_ENCODING).is_none_or(|coding| coding == "identity")
}

pub(crate) fn asks_for_websocket(headers: &HeaderMap) -> bool {
    headers
        .get(header::UPGRADE)
        .is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Removes what concerns only one connection, and whatever `unwanted` picks.
fn strip(headers: &mut HeaderMap, upgrading: bool, unwanted: impl Fn(&str, &[u8]) -> bool) {
    let listed = || {
        headers
            .get_all(header::CONNECTION)
            .into_iter()
            .filter_map(|value| value.to_str().ok())
            .flat_map(|value| value.split(','))
    };
    let lists_any = listed().any(|name| !name.eq_ignore_ascii_case("keep-alive"));
    let doomed = headers.iter().filter(|(name, value)| match name.as_str() {
        "connection"
        | "keep-alive"
        | "transfer-encoding"
        | "upgrade"
        | "proxy-connection"
        | "proxy-authorization"
        | "alt-svc" => true,
        "te" => *value != "trailers",
        name => {
            unwanted(name, value.as_bytes())
                || (lists_any && listed().any(|listed| listed.trim().eq_ignore_ascii_case(name)))
        }
    });
    for name in doomed.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
        headers.remove(name);
    }
    if upgrading {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }
}

fn holds(value: &[u8], key: &str) -> bool {
    value.len() >= key.len() && memmem::find(value, key.as_bytes()).is_some()
}

pub(crate) fn prepare_request(
    headers: &mut HeaderMap,
    route: &Route,
    agents_key: &str,
    upgrading: bool,
) {
    let places = match &route.key_header {
        Some(fixed) => [Some(fixed.clone()), None],
        None => {
            let mut own = keys(headers).filter(|(_, key)| *key == agents_key).map(|(name, _)| name);
            [own.next(), own.next()]
        }
    };
    strip(headers, upgrading, |name, value| {
        // An overridden method or path would turn a clean-up call into any other.
        let overrides = matches!(
            name,
            "x-http-method-override"
                | "x-http-method"
                | "x-method-override"
                | "x-original-url"
                | "x-rewrite-url"
                | "x-forwarded-host"
        );
        overrides
            || matches!(name, "authorization" | "x-api-key" | "expect")
            || name.starts_with("killcord-")
            || holds(value, agents_key)
    });
    if route.http2 {
        headers.remove(header::HOST);
    } else {
        headers.insert(header::HOST, route.host.clone());
    }
    // The ends of events cannot be found in a compressed stream.
    if let Some(encodings) = headers.get_mut(header::ACCEPT_ENCODING) {
        *encodings = HeaderValue::from_static("identity");
    }
    for (place, key) in places.into_iter().filter_map(|place| place.zip(route.key.as_ref())) {
        let mut value = if place == header::AUTHORIZATION {
            key.header()
        } else {
            key.expose().parse().expect("a secret is plain ASCII")
        };
        value.set_sensitive(true);
        headers.insert(place, value);
    }
}

fn real_key(route: &Route) -> Option<&str> {
    route.key.as_ref().map(|key| key.expose()).filter(|key| key.len() >= SHORTEST_REAL_KEY)
}

pub(crate) fn prepare_response(headers: &mut HeaderMap, route: &Route, upgrading: bool) {
    strip(headers, upgrading, |_, value| real_key(route).is_some_and(|key| holds(value, key)));
}

/// Keeps the length.
pub(crate) fn hide_key(route: &Route, data: Bytes, agent: &Arc<str>) -> Result<Bytes, NoRoom> {
    let Some(key) = real_key(route).filter(|key| holds(&data, key)) else { return Ok(data) };
    let mut hidden = Buffer::new(agent, data.len());
    hidden.push(&data)?;
    for at in memmem::find_iter(&data, key) {
        hidden.as_mut_slice()[at..at + key.len()].fill(b'*');
    }
    Ok(hidden.take())
}
