//! MCP's bodies, which are read whole.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::time::timeout;

use crate::headers;
use crate::memory::{Buffer, NoRoom};
use crate::refusals::Denial;
use crate::upstream::{Exchange, Failure};
use crate::valve::Waiter;

const INSPECTED_BYTES: usize = 128 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(120);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

enum Unread {
    NoRoom(NoRoom),
    Broken(hyper::Error),
}

async fn read(body: &mut Incoming, agent: &Arc<str>) -> Result<Bytes, Unread> {
    let mut whole = Buffer::new(agent, INSPECTED_BYTES);
    let declared = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
    whole.reserve(declared).map_err(Unread::NoRoom)?;
    while let Some(frame) = body.frame().await {
        if let Some(data) = frame.map_err(Unread::Broken)?.data_ref() {
            whole.push(data).map_err(Unread::NoRoom)?;
        }
    }
    Ok(whole.take())
}

pub(crate) async fn read_request(body: &mut Incoming, agent: &Arc<str>) -> Result<Bytes, Denial> {
    match timeout(BODY_TIMEOUT, read(body, agent)).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(Unread::NoRoom(why @ NoRoom::TooLarge(_)))) => Err(Denial::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "killcord_invalid",
            format!("the body {why}"),
        )),
        Ok(Err(Unread::NoRoom(why))) => Err(why.into()),
        _ => Err(Denial::invalid("the body did not arrive whole and in time")),
    }
}

/// Lets a caller finish sending what has been refused. Most clients read no reply until they have,
/// and a closed connection would take down an MCP client's whole session.
pub(crate) fn discard(mut body: Incoming) {
    tokio::spawn(timeout(
        DISCARD_TIMEOUT,
        async move { while let Some(Ok(_)) = body.frame().await {} },
    ));
}

/// A JSON body cut short would take down an MCP client, so it is sent whole or not at all.
pub(crate) async fn read_response(
    mut body: Incoming,
    exchange: Exchange,
    agent: &Arc<str>,
) -> Result<Bytes, Failure> {
    let read = read(&mut body, agent).await;
    std::future::poll_fn(|cx| exchange.valve.poll_open(Waiter::Caller, cx))
        .await
        .map_err(Failure::Cut)?;
    let body = match read {
        Ok(body) => headers::hide_key(&exchange.upstream.route, body, agent),
        Err(Unread::NoRoom(why)) => Err(why),
        Err(Unread::Broken(error)) => return Err(Failure::Lost(error.into())),
    };
    let body = body.map_err(|why| Failure::NoRoom("the reply", why))?;
    exchange.finished();
    Ok(body)
}
