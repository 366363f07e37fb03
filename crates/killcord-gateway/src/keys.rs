//! Where each vendor's client puts its key, and how the real key takes the place of the agent's.

use std::borrow::Cow;

use http::Uri;
use http::header::{AUTHORIZATION, HeaderName, HeaderValue, SEC_WEBSOCKET_PROTOCOL};
use http::request::Parts;
use percent_encoding::percent_decode_str;

use crate::Route;

const ANTHROPIC: HeaderName = HeaderName::from_static("x-api-key");
const AZURE: HeaderName = HeaderName::from_static("api-key");
const GEMINI: HeaderName = HeaderName::from_static("x-goog-api-key");
/// A browser's WebSocket can set no header, so OpenAI's realtime client offers this subprotocol.
const REALTIME: &str = "openai-insecure-api-key.";

/// A key in a query goes upstream in its vendor's header, since servers log their URLs.
fn in_parameter(pair: &str) -> Option<(HeaderName, Cow<'_, str>)> {
    let (place, key) = match pair.split_once('=')? {
        ("key", key) => (GEMINI, key),
        ("api-key", key) => (AZURE, key),
        _ => return None,
    };
    Some((place, percent_decode_str(key).decode_utf8_lossy()))
}

fn parameters(uri: &Uri) -> impl Iterator<Item = &str> {
    uri.query().into_iter().flat_map(|query| query.split('&'))
}

fn subprotocols(head: &Parts) -> impl Iterator<Item = &str> {
    let lists = head.headers.get_all(SEC_WEBSOCKET_PROTOCOL).into_iter();
    lists.filter_map(|list| list.to_str().ok()).flat_map(|list| list.split(',')).map(str::trim)
}

/// The keys that a caller presents, untrimmed, each with the header in which a real one would go.
pub(crate) fn presented(head: &Parts) -> impl Iterator<Item = (HeaderName, Cow<'_, str>)> {
    let text = |name: &HeaderName| Some(head.headers.get(name)?.to_str().ok()?.trim());
    let bearer = text(&AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        .map(|(_, key)| (AUTHORIZATION, key));
    let plain =
        [ANTHROPIC, AZURE, GEMINI].into_iter().filter_map(move |it| Some((it.clone(), text(&it)?)));
    let offered = subprotocols(head)
        .filter_map(|name| Some((SEC_WEBSOCKET_PROTOCOL, name.strip_prefix(REALTIME)?)));
    let in_headers = bearer.into_iter().chain(plain).chain(offered);
    let in_query = parameters(&head.uri).filter_map(in_parameter);
    in_headers.map(|(place, key)| (place, key.into())).chain(in_query)
}

pub(crate) fn is_quoted(key: &str) -> bool {
    key.trim().starts_with(['"', '\''])
}

/// What to tell a caller whose request cannot hold an agent's token.
pub(crate) fn advice(head: &Parts) -> Option<&'static str> {
    if presented(head).any(|(_, key)| !is_quoted(&key)) {
        None
    } else if presented(head).next().is_some() {
        Some("the agent token has quotes around it; remove them")
    } else if head.headers.get(AUTHORIZATION).is_some_and(|it| it.as_bytes().starts_with(b"AWS4-"))
    {
        Some(
            "a request signed with SigV4 is not carried; put an agent token in AWS_BEARER_TOKEN_BEDROCK",
        )
    } else {
        Some("send an agent token, in `Authorization: Bearer` or wherever the API takes its key")
    }
}

pub(crate) fn is_for_gemini(head: &Parts) -> bool {
    head.headers.contains_key("x-goog-api-client")
        || presented(head).any(|(place, _)| place == GEMINI)
}

/// Takes the token out of the query and the subprotocols. Returns the places where it was presented.
pub(crate) fn take_token(head: &mut Parts, token: &str) -> Vec<HeaderName> {
    let is_token = |(_, key): &(HeaderName, Cow<str>)| key.trim() == token;
    let places = Vec::from_iter(presented(head).filter(is_token).map(|(place, _)| place));
    let has_token = |pair: &&str| in_parameter(pair).as_ref().is_some_and(is_token);
    if parameters(&head.uri).any(|pair| has_token(&pair)) {
        let others = Vec::from_iter(parameters(&head.uri).filter(|pair| !has_token(pair)));
        let mark = if others.is_empty() { "" } else { "?" };
        let rest = format!("{}{mark}{}", head.uri.path(), others.join("&"));
        head.uri = rest.parse().unwrap_or(head.uri.clone());
    }
    if places.contains(&SEC_WEBSOCKET_PROTOCOL) {
        let others = Vec::from_iter(subprotocols(head).filter(|it| !it.starts_with(REALTIME)));
        match others.join(", ").parse() {
            Ok(list) if !others.is_empty() => _ = head.headers.insert(SEC_WEBSOCKET_PROTOCOL, list),
            _ => _ = head.headers.remove(SEC_WEBSOCKET_PROTOCOL),
        }
    }
    places
}

/// Puts the route's key in its `key_header`, or else in these places.
pub(crate) fn put_real(headers: &mut http::HeaderMap, route: &Route, places: &[HeaderName]) {
    let Some(key) = route.key.as_ref().map(|key| key.newest()) else { return };
    for place in route.key_header.as_ref().map_or(places, std::slice::from_ref) {
        let text = match *place {
            AUTHORIZATION => format!("Bearer {}", key.expose()),
            SEC_WEBSOCKET_PROTOCOL => {
                let others = headers.get(place).and_then(|list| list.to_str().ok());
                let others = others.map(|list| format!("{list}, ")).unwrap_or_default();
                format!("{others}{REALTIME}{}", key.expose())
            }
            _ => key.expose().into(),
        };
        let mut value = HeaderValue::try_from(text).expect("a secret is plain ASCII");
        value.set_sensitive(true);
        headers.insert(place, value);
    }
}
