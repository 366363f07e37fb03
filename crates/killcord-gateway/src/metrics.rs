//! What the gateway measures, on a port of its own. No label names an agent or a tenant.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use killcord_guard::roles::GatewayGuard;
use prometheus::{
    HistogramOpts, HistogramVec, IntCounterVec, IntGauge, Opts, Registry, TextEncoder,
};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

const SECONDS: &[f64] = &[0.01, 0.05, 0.25, 1.0, 5.0, 25.0, 100.0, 600.0];
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

static SCRAPES: Semaphore = Semaphore::const_new(64);

pub(crate) struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    seconds: HistogramVec,
    pub open: IntGauge,
    ready: IntGauge,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let requests = Opts::new("requests_total", "Requests that have ended.");
        let seconds = HistogramOpts::new("request_seconds", "From a request's head to its end.");
        let metrics = Self {
            registry: Registry::new_custom(Some("killcord_gateway".into()), None)?,
            requests: IntCounterVec::new(requests, &["route", "outcome"])?,
            seconds: HistogramVec::new(seconds.buckets(SECONDS.into()), &["route"])?,
            open: IntGauge::new("open_requests", "Requests that have yet to end.")?,
            ready: IntGauge::new("ready", "1 unless it is held for want of a lease.")?,
        };
        metrics.registry.register(Box::new(metrics.requests.clone()))?;
        metrics.registry.register(Box::new(metrics.seconds.clone()))?;
        metrics.registry.register(Box::new(metrics.open.clone()))?;
        metrics.registry.register(Box::new(metrics.ready.clone()))?;
        Ok(metrics)
    }

    pub fn ended(&self, route: &str, outcome: &str, took: Duration) {
        self.open.dec();
        self.requests.with_label_values(&[route, outcome]).inc();
        self.seconds.with_label_values(&[route]).observe(took.as_secs_f64());
    }

    /// Never completes.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, guard: GatewayGuard) {
        loop {
            let (Ok((stream, _)), Ok(place)) = (listener.accept().await, SCRAPES.try_acquire())
            else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (metrics, guard) = (self.clone(), guard.clone());
            let service = service_fn(move |request| {
                metrics.ready.set(guard.is_ready().into());
                std::future::ready(Ok::<_, Infallible>(metrics.reply(&request)))
            });
            tokio::spawn(async move {
                let (_place, mut http) = (place, http1::Builder::new());
                let scrape = http.keep_alive(false).serve_connection(TokioIo::new(stream), service);
                _ = timeout(SCRAPE_TIMEOUT, scrape).await;
            });
        }
    }

    fn reply<B>(&self, request: &Request<B>) -> Response<Full<Bytes>> {
        let (status, text) = match request.uri().path() {
            "/metrics" => {
                (StatusCode::OK, TextEncoder::new().encode_to_string(&self.registry.gather()))
            }
            _ => (StatusCode::NOT_FOUND, Ok("this port has only /metrics\n".into())),
        };
        let head = Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, prometheus::TEXT_FORMAT);
        head.body(text.expect("a String takes any write").into()).expect("the head is valid")
    }
}
