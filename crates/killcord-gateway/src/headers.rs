//! What is taken out of a message on its way through, and what is put in.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{StatusCode, Version, response};
use memchr::memmem;

use crate::Route;
use crate::memory::{Buffer, NoRoom};

pub(crate) fn media_type_is(headers: &HeaderMap, wanted: &str) -> bool {
    let value = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    value
        .and_then(|value| value.split(';').next())
        .is_some_and(|kind| kind.trim().eq_ignore_ascii_case(wanted))
}

/// Whether the body is events whose ends can be found.
pub(crate) fn is_event_stream(headers: &HeaderMap) -> bool {
    is_uncompressed(headers, "text/event-stream")
}

pub(crate) fn is_uncompressed(headers: &HeaderMap, media_type: &str) -> bool {
    media_type_is(headers, media_type)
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
        join_cookies(headers);
    }
    // The ends of events cannot be found in a compressed stream.
    if let Some(encodings) = headers.get_mut(header::ACCEPT_ENCODING) {
        *encodings = HeaderValue::from_static("identity");
    }
}

/// HTTP/2 may send each cookie in a header of its own, where HTTP/1.1 allows only one.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = Vec::from_iter(headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes));
    if cookies.len() > 1
        && let Ok(joined) = cookies.join(&b"; "[..]).try_into()
    {
        headers.insert(header::COOKIE, joined);
    }
}

pub(crate) fn prepare_response(head: &mut response::Parts, route: &Route, upgrading: bool) {
    head.version = Version::HTTP_11;
    strip(&mut head.headers, upgrading, |_, value| {
        route.key.as_ref().is_some_and(|key| !key.found_in(value).is_empty())
    });
    if head.status.is_redirection() {
        keep_behind_the_gateway(head, route);
    }
}

/// A caller that followed the redirect as it is would give the upstream its token, and go unguarded.
fn keep_behind_the_gateway(head: &mut response::Parts, route: &Route) {
    let Some(own) = head.headers.get(header::LOCATION).and_then(|to| route.own_location(to)) else {
        return;
    };
    if let Some(way) = route.way_to(&own).and_then(|way| way.try_into().ok()) {
        head.headers.insert(header::LOCATION, way);
    } else if own.path().trim_end_matches('/') == route.upstream.path().trim_end_matches('/') {
        tracing::warn!(
            upstream = route.origin(),
            "it redirects from its own URL; add or remove the slash at the end of `upstream`"
        );
        head.headers.remove(header::LOCATION);
        head.status = StatusCode::BAD_GATEWAY;
    }
}

/// Keeps the length.
pub(crate) fn hide_key(route: &Route, data: Bytes, agent: &Arc<str>) -> Result<Bytes, NoRoom> {
    let found = route.key.as_ref().map(|key| key.found_in(&data)).unwrap_or_default();
    if found.is_empty() {
        return Ok(data);
    }
    let mut hidden = Buffer::new(agent, data.len());
    hidden.push(&data)?;
    for (length, at) in found {
        hidden.as_mut_slice()[at..at + length].fill(b'*');
    }
    Ok(hidden.take())
}
