//! The routes that only look: the tree of scopes, who is busy, a dry run, a receipt, and metrics.

use std::time::Duration;

use axum::Json;
use axum::http::header;
use axum::response::IntoResponse;
use killcord_proto::api::attest::Receipt;
use killcord_proto::api::{Fleet, FleetQuery, Preview, PreviewQuery, Top, TopQuery};
use killcord_proto::store::verdict::VerdictKind;

use killcord_proto::base::role::Permission;
use killcord_proto::base::scope::Scope;

use super::extract::{Authenticated, Failure, Params};
use super::operate::{self, EpochInPath, Reply};
use crate::activity;

pub(super) async fn fleet(
    caller: Authenticated,
    Params(query): Params<FleetQuery>,
) -> Reply<Fleet> {
    caller.engine.refresh().await?;
    let branches = caller.read(move |reader| reader.branches(&query)).await?;
    Ok(Json(Fleet { branches }))
}

pub(super) async fn preview(
    caller: Authenticated,
    Params(query): Params<PreviewQuery>,
) -> Reply<Preview> {
    let target = operate::target(query.scope, query.all, query.worker)?;
    caller.engine.refresh().await?;
    Ok(Json(caller.read(move |reader| reader.preview(&target)).await?))
}

pub(super) async fn top(caller: Authenticated, Params(query): Params<TopQuery>) -> Reply<Top> {
    // Whoever will be refused must not make the controllers write to each other.
    caller.peek(|reader| reader.caller().require(Permission::View))?;
    caller.engine.refresh().await?;
    let summaries = activity::gather(&caller.engine).await?;
    Ok(Json(caller.read(move |reader| reader.top(&query, &summaries)).await?))
}

pub(super) async fn receipt(caller: Authenticated, path: EpochInPath) -> Reply<Receipt> {
    let epoch = operate::epoch(path)?;
    caller.engine.refresh().await?;
    let mut account = caller.read(move |reader| reader.receipt(epoch)).await?;
    if account.verdict.kind == VerdictKind::Stop {
        let summaries = activity::gather(&caller.engine).await?;
        account.activity =
            caller.read(move |reader| Ok(reader.effect_of(epoch, &summaries))).await?;
    }
    let identity = caller.engine.peek(|controller, _| controller.state().identity.clone());
    Ok(Json(account.sign(&identity.secret_key)))
}

pub(super) async fn metrics(caller: Authenticated) -> Result<impl IntoResponse, Failure> {
    caller.peek(|reader| reader.caller().require_on(Permission::View, [&Scope::root()]))?;
    let engine = &caller.engine;
    let ready = is_ready(engine).await;
    let own = engine.clone();
    let take_stock = move || {
        own.metrics.take_stock(&own.moment(), ready, own.store.space());
        Ok(())
    };
    engine.reads.run(take_stock).await?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], engine.metrics.text()))
}

pub(super) async fn is_ready(engine: &std::sync::Arc<crate::engine::Engine>) -> bool {
    // A probe would rather hear "not ready" than wait out an election.
    let refreshed = tokio::time::timeout(Duration::from_secs(2), engine.refresh()).await;
    refreshed == Ok(Ok(()))
        && engine.peek(|controller, _| controller.unavailable_reason().is_none())
}
