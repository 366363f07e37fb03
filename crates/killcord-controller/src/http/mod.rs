//! The one port and its routes.

mod admin;
mod alerts;
mod budgets;
mod console;
mod extract;
mod handshakes;
mod issuers;
mod listener;
mod observe;
mod openapi;
mod operate;
mod people;
mod stream;

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use killcord_proto::api::attest::Receipt;
use killcord_proto::api::*;
use killcord_proto::api::{
    BudgetList, BudgetQuery, BudgetRequest, BudgetSet, ResetRequest, Tested,
};

use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::wire::STREAM_PATH;

use self::extract::Failure;
pub(crate) use self::listener::accept;
pub use self::listener::listen;
use self::openapi::{Api, Operation};
use crate::engine::Engine;

fn json_api() -> Router<Arc<Engine>> {
    let verdict = |operation: Operation| {
        _ = operation
            .gives::<Verdict>(200, "The verdict is `stopped`")
            .gives::<Verdict>(202, "It is committed, and not yet `stopped`")
    };
    let mut api = Api::new();
    verdict(
        api.route("POST /v1/stops", operate::stop, "End the work in a scope")
            .takes::<RestrictionRequest>(),
    );
    verdict(
        api.route("POST /v1/pauses", operate::pause, "Freeze the work in a scope")
            .takes::<RestrictionRequest>(),
    );
    verdict(
        api.route("POST /v1/drills", operate::drill, "Rehearse a stop, holding no work")
            .takes::<DrillRequest>(),
    );
    api.route("POST /v1/resumes", operate::resume, "Lift stops and pauses")
        .takes::<ResumeRequest>()
        .gives::<Resumed>(200, "What was lifted");
    api.route("POST /v1/alerts", alerts::receive, "Alertmanager's webhook")
        .takes::<alerts::Notification>()
        .gives::<alerts::Taken>(200, "All were taken");
    api.route("GET /v1/stops/{epoch}", operate::verdict, "A verdict as it stands")
        .query::<VerdictQuery>()
        .gives::<Verdict>(200, "The verdict");
    api.route("GET /v1/stops/{epoch}/receipt", observe::receipt, "A signed account of a stop")
        .gives::<Receipt>(200, "The receipt");
    api.route("GET /v1/preview", observe::preview, "What a stop would hit")
        .query::<PreviewQuery>()
        .gives::<Preview>(200, "Nothing was written");
    api.route("GET /v1/status", operate::status, "What is in force, and the workers")
        .query::<StatusQuery>()
        .gives::<Status>(200, "A page of each");
    api.route("GET /v1/fleet", observe::fleet, "The tree of scopes")
        .query::<FleetQuery>()
        .gives::<Fleet>(200, "The open branches");
    api.route("GET /v1/top", observe::top, "The busiest scopes and workers of the last minute")
        .query::<TopQuery>()
        .gives::<Top>(200, "The busiest first");
    api.route("GET /v1/budgets", budgets::list, "The budgets, and what is spent")
        .query::<BudgetQuery>()
        .gives::<BudgetList>(200, "The fullest counts first");
    api.route("POST /v1/budgets", budgets::set, "Set a budget")
        .takes::<BudgetRequest>()
        .gives::<BudgetSet>(200, "It is committed, with this verdict");
    api.route("POST /v1/budgets/{name}/reset", budgets::reset, "Start counting afresh")
        .takes::<ResetRequest>()
        .gives::<Recorded>(200, "The record");
    api.route("DELETE /v1/budgets/{name}", budgets::remove, "Remove a budget")
        .gives::<Recorded>(200, "The record");
    api.route(
        "POST /v1/notifications/test",
        admin::test_notifications,
        "Send a test to each recipient",
    )
    .gives::<Tested>(200, "How each took it");
    api.route("GET /v1/log", operate::log, "Records, with their verdicts")
        .query::<LogQuery>()
        .gives::<Log>(200, "A signed page");
    api.route("POST /v1/tickets", operate::ticket, "Take a ticket")
        .takes::<GrantRequest>()
        .gives::<Ticket>(200, "The ticket");
    api.route("POST /v1/checks", operate::check, "Whether work may start")
        .takes::<GrantRequest>()
        .gives::<Checked>(200, "The answer");
    api.route("GET /v1/whoami", admin::whoami, "The caller's token")
        .gives::<WhoAmI>(200, "Without its secret");
    api.route("GET /v1/tokens", admin::tokens, "The valid tokens")
        .gives::<TokenList>(200, "Without their secrets");
    api.route("POST /v1/tokens", admin::create_token, "Create a token")
        .takes::<TokenRequest>()
        .gives::<TokenInfo>(201, "With its secret");
    api.route("POST /v1/tokens/{name}/rotate", admin::rotate_token, "Give a token a new secret")
        .takes::<RotateRequest>()
        .gives::<TokenInfo>(200, "With that secret");
    api.route("DELETE /v1/tokens/{name}", admin::revoke_token, "Revoke a token")
        .gives::<Recorded>(200, "The record");
    api.route("GET /v1/issuers", issuers::list, "Those whose signed tokens are trusted")
        .gives::<IssuerList>(200, "With their public keys");
    api.route("POST /v1/issuers", issuers::set, "Trust an issuer, or replace its keys")
        .takes::<IssuerRequest>()
        .gives::<Changed>(200, "It is stored");
    api.route("DELETE /v1/issuers/{name}", issuers::remove, "Remove an issuer")
        .gives::<Recorded>(200, "The record");
    api.route("GET /v1/sign-on", people::sign_on, "Whether people can sign in")
        .open_to_all()
        .gives::<SignOn>(200, "The provider");
    api.route("POST /v1/sign-on/start", people::start, "Begin to sign in")
        .open_to_all()
        .takes::<SignOnStart>()
        .gives::<SignOnStarted>(200, "Where to go");
    api.route("POST /v1/sign-on/finish", people::finish, "Finish signing in")
        .open_to_all()
        .takes::<SignOnFinish>()
        .gives::<SignOnFinished>(200, "A token, once the provider agrees");
    api.route("GET /v1/rules", people::rules, "Where it takes two people to resume")
        .gives::<RuleList>(200, "The scopes");
    api.route("POST /v1/rules", people::set_rule, "Make it take two people to resume a scope")
        .takes::<RuleRequest>()
        .gives::<Changed>(200, "It is stored");
    api.route("DELETE /v1/rules", people::remove_rule, "Remove a rule")
        .query::<RuleRequest>()
        .gives::<Recorded>(200, "The record");
    api.route("POST /v1/forget", admin::forget, "Count lost workers as dead")
        .takes::<ForgetRequest>()
        .gives::<Recorded>(200, "The record");
    api.route("POST /v1/recover", admin::recover, "Start a new ledger")
        .takes::<RecoverRequest>()
        .gives::<Recorded>(200, "The stop on everything");
    api.route("POST /v1/upgrade", admin::upgrade, "Move the ledger to a newer format")
        .takes::<UpgradeRequest>()
        .gives::<Upgraded>(200, "The ledger has that format");
    api.route("GET /v1/backup", admin::backup, "A copy of the store")
        .gives::<serde_json::Value>(200, "A backup file");
    api.finish()
}

fn router(engine: Arc<Engine>) -> Router {
    json_api()
        .merge(console::routes())
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(observe::metrics))
        .route(STREAM_PATH, get(stream::upgrade))
        .fallback(async || {
            Failure(Code::NotFound.because("there is no such route; the API is under /v1"))
        })
        .method_not_allowed_fallback(async || {
            let error = Code::Invalid.because("this route does not take that method");
            (StatusCode::METHOD_NOT_ALLOWED, Json(ErrorBody { error }))
        })
        .layer(from_fn_with_state(engine.clone(), log_refusals))
        .with_state(engine)
}

/// The route is logged and not the path, which is the caller's text.
async fn log_refusals(State(engine): State<Arc<Engine>>, request: Request, next: Next) -> Response {
    let (method, route) =
        (request.method().clone(), request.extensions().get::<MatchedPath>().cloned());
    let authorization = request.headers().get(header::AUTHORIZATION).cloned();
    let mut response = next.run(request).await;
    if let Some((problem, route)) = response.extensions().get::<Problem>().zip(route) {
        let headers = authorization.map(|it| (header::AUTHORIZATION, it)).into_iter().collect();
        let login = extract::login(&engine, &headers).ok();
        let by = login.and_then(|login| extract::token_name(&engine, login.credential));
        tracing::warn!(event = "refused", %method, route = route.as_str(), status = response.status().as_u16(), by = by.as_deref(), "{problem}");
        engine.metrics.refused.inc();
    }
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
        .headers_mut()
        .insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// Needs no token, so it leaves the details to `status`.
async fn ready(State(engine): State<Arc<Engine>>) -> (StatusCode, &'static str) {
    if observe::is_ready(&engine).await {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "giving no leases; `killcord status` says why\n")
    }
}
