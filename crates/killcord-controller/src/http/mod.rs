//! The one port: its routes, and what keeps strangers from using it up.

mod admin;
mod extract;
mod listener;
mod operate;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use killcord_proto::api::{Code, ErrorBody};
use killcord_proto::limits;
use killcord_proto::wire::STREAM_PATH;

use self::extract::Failure;
pub(crate) use self::listener::accept;
pub use self::listener::listen;
use crate::engine::Engine;

fn router(engine: Arc<Engine>) -> Router {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route(STREAM_PATH, get(stream::upgrade))
        .route("/v1/stops", post(operate::stop))
        .route("/v1/pauses", post(operate::pause))
        .route("/v1/stops/{epoch}", get(operate::verdict))
        .route("/v1/resumes", post(operate::resume))
        .route("/v1/status", get(operate::status))
        .route("/v1/log", get(operate::log))
        .route("/v1/tickets", post(operate::ticket))
        .route("/v1/checks", post(operate::check))
        .route("/v1/tokens", get(admin::tokens).post(admin::create_token))
        .route("/v1/tokens/{name}", delete(admin::revoke_token))
        .route("/v1/tokens/{name}/rotate", post(admin::rotate_token))
        .route("/v1/whoami", get(admin::whoami))
        .route("/v1/forget", post(admin::forget))
        .route("/v1/recover", post(admin::recover))
        .route("/v1/backup", get(admin::backup))
        .fallback(async || {
            Failure(Code::NotFound.because("there is no such route; the API is under /v1"))
        })
        .method_not_allowed_fallback(async || {
            let error = Code::Invalid.because("this route does not take that method");
            (StatusCode::METHOD_NOT_ALLOWED, Json(ErrorBody { error }))
        })
        .layer(DefaultBodyLimit::max(limits::BODY_BYTES))
        .with_state(engine)
}

/// Needs no token, so it leaves the details to `status`.
async fn ready(State(engine): State<Arc<Engine>>) -> (StatusCode, &'static str) {
    // A probe would rather hear "not ready" than wait out an election.
    let refreshed = tokio::time::timeout(Duration::from_secs(2), engine.refresh()).await;
    let stale = refreshed.unwrap_or_else(|elapsed| Err(Code::Unavailable.because(elapsed))).err();
    match engine.peek(|controller, _| controller.trouble()).or(stale) {
        None => (StatusCode::OK, "ready\n"),
        Some(_) => {
            (StatusCode::SERVICE_UNAVAILABLE, "giving no leases; `killcord status` says why\n")
        }
    }
}
