//! One request, from the caller to its upstream and back.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, Version, header};
use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use killcord::Guard;
use killcord::internal::with_worker;

use crate::admission::{self, Caller};
use crate::refusals::Denial;
use crate::reply::{Reply, Streaming};
use crate::upstream::{Exchange, Failure, Upstream};
use crate::valve::Permit;
use crate::{headers, mcp, route};

const INSPECTED_BYTES: usize = 128 << 20;
const BODY_PATIENCE: Duration = Duration::from_secs(120);

/// One thread's way to the upstreams.
pub(crate) struct Proxy {
    pub guard: Guard,
    /// The longest prefix comes first.
    pub upstreams: Vec<Arc<Upstream>>,
}

/// What has been learned of a request, for the reply and the log if it is refused.
#[derive(Default)]
struct Learned {
    caller: Option<Caller>,
    call: mcp::Call,
}

impl Proxy {
    pub async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Reply> {
        let path = request.uri().path();
        if let Some(response) = self.health(path) {
            return response;
        }
        let Some(upstream) =
            self.upstreams.iter().find(|upstream| upstream.route.rest(path).is_some())
        else {
            return Denial::new(
                StatusCode::NOT_FOUND,
                "killcord_invalid",
                "no route has this path",
            )
            .response(None);
        };
        let mut learned = Learned::default();
        self.forward(upstream, request, &mut learned).await.unwrap_or_else(|denial| {
            let agent = learned.caller.as_ref().map(|caller| &*caller.name);
            tracing::info!(agent, upstream = %upstream.route.upstream, status = denial.status.as_u16(), code = denial.code, "refused");
            denial.showing_reason(upstream.route.show_reason).response(learned.call.id.as_deref())
        })
    }

    fn health(&self, path: &str) -> Option<Response<Reply>> {
        let is_leased = || {
            with_worker(&self.guard, |worker| {
                worker.lease_end() > Some(killcord::internal::linux::boot_time())
            }) == Ok(true)
        };
        match path {
            "/healthz" => Some(Response::new(Reply::whole("ok\n"))),
            "/readyz" if is_leased() => Some(Response::new(Reply::whole("ready\n"))),
            "/readyz" => Some(Denial::from(killcord::Refusal::unconfirmed()).response(None)),
            _ => None,
        }
    }

    async fn forward(
        &self,
        upstream: &Arc<Upstream>,
        request: Request<Incoming>,
        learned: &mut Learned,
    ) -> Result<Response<Reply>, Denial> {
        let (route, (mut head, body)) = (&*upstream.route, request.into_parts());
        let caller =
            learned.caller.insert(admission::identify(&self.guard, route, &head.headers).await?);
        // TRACE would send the real key back.
        if matches!(head.method, Method::CONNECT | Method::TRACE) {
            return Err(Denial::invalid(format!("{} is not carried", head.method)));
        }
        let asked = head.uri.path_and_query().map_or("", |asked| asked.as_str());
        if route::climbs(head.uri.path())
            || (asked.len() > caller.key.len() && asked.contains(&caller.key))
        {
            return Err(Denial::invalid("the URL holds `..`, or the agent's token"));
        }
        let (is_mcp, is_cleanup) =
            (mcp::applies(route, &head), route.is_cleanup(&head.method, &head.uri));
        let upgrading = headers::asks_for_websocket(&head.headers);
        if upgrading && (is_mcp || is_cleanup || route.http2) {
            return Err(Denial::invalid("a WebSocket is not carried here"));
        }
        let body = if is_mcp {
            let body = Box::pin(read_request(body)).await?;
            mcp::inspect(&mut head, &body, &mut learned.call).map_err(Denial::invalid)?;
            Either::Right(Full::new(body))
        } else {
            Either::Left(body)
        };
        let action = match is_cleanup && learned.call.tool.is_none() {
            true => None,
            false => Some(
                admission::begin(
                    &self.guard,
                    route,
                    caller,
                    &head.headers,
                    learned.call.tool.take(),
                )
                .await?,
            ),
        };

        head.uri =
            route.target(&head.uri).ok_or_else(|| Denial::invalid("the URL cannot be used"))?;
        head.version = if route.http2 { Version::HTTP_2 } else { Version::HTTP_11 };
        headers::prepare_request(&mut head.headers, route, &caller.key, upgrading);
        let callers_end = head.extensions.remove::<OnUpgrade>().filter(|_| upgrading);
        let cancel = learned
            .call
            .id
            .as_ref()
            .map_or(Ok(None), |id| mcp::cancellation(&head, id, upstream))?;
        let permit = Permit { action, cut_when_held: route.cut_when_held, cancel };
        let (response, exchange) = upstream.send(Request::from_parts(head, body), permit).await?;

        let (mut head, body) = response.into_parts();
        let switched = head.status == StatusCode::SWITCHING_PROTOCOLS;
        head.version = Version::HTTP_11;
        headers::prepare_response(&mut head.headers, route, switched);
        if switched {
            let ends = callers_end
                .zip(head.extensions.remove())
                .ok_or_else(|| Failure::Broken("it switched protocols unasked".into()))?;
            tokio::spawn(tunnel(ends, exchange));
            return Ok(Response::from_parts(head, Reply::whole("")));
        }
        let is_events = headers::media_type_is(&head.headers, "text/event-stream")
            && head.headers.get(header::CONTENT_ENCODING).is_none_or(|coding| coding == "identity");
        if is_events {
            head.headers.remove(header::CONTENT_LENGTH);
        } else if is_mcp {
            return Ok(Response::from_parts(
                head,
                Reply::whole(Box::pin(read_response(body, exchange)).await?),
            ));
        }
        let (events, rpc) =
            (is_events.then(Default::default), is_mcp.then(|| learned.call.id.take()));
        let hides_key = head.status.as_u16() >= 300;
        Ok(Response::from_parts(
            head,
            Reply::streaming(Streaming { body, exchange, events, rpc, hides_key }),
        ))
    }
}

async fn read_request(body: Incoming) -> Result<Bytes, Denial> {
    let too_large = || {
        Denial::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "killcord_invalid",
            format!("the body is over the limit of {INSPECTED_BYTES} bytes"),
        )
    };
    if body.size_hint().lower() > INSPECTED_BYTES as u64 {
        return Err(too_large());
    }
    match tokio::time::timeout(BODY_PATIENCE, Limited::new(body, INSPECTED_BYTES).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        _ => Err(Denial::invalid("the body did not arrive whole and in time")),
    }
}

/// A JSON body cut short would take down an MCP client, so it is sent whole or not at all.
async fn read_response(body: Incoming, exchange: Exchange) -> Result<Bytes, Failure> {
    let read = Limited::new(body, INSPECTED_BYTES).collect().await;
    std::future::poll_fn(|cx| exchange.valve.poll_open(crate::valve::Waiter::Caller, cx))
        .await
        .map_err(Failure::Cut)?;
    let body =
        headers::hide_key(&exchange.upstream.route, read.map_err(Failure::Broken)?.to_bytes());
    exchange.finished();
    Ok(body)
}

/// A cut drops both ends with no closing frame, which a WebSocket client raises.
async fn tunnel((caller, upstream): (OnUpgrade, OnUpgrade), exchange: Exchange) {
    let carrying = async {
        let (caller, upstream) = tokio::try_join!(caller, upstream).ok()?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(upstream))
            .await
            .ok()
    };
    tokio::select! {
        _ = carrying => {}
        _ = exchange.valve.until_cut() => {}
    }
}
