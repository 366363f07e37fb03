//! The routes for signing in, which take no token, and for the rules that ask for two people.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use killcord_proto::api::{
    Changed, Recorded, RuleList, RuleRequest, SignOn, SignOnFinish, SignOnFinished, SignOnStart,
    SignOnStarted,
};
use killcord_proto::base::ids::Digest;
use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::base::{limits, text};
use killcord_proto::controller::Command;
use killcord_proto::store::issuers::Issuer;
use serde_json::Value;

use super::admin;
use super::extract::{Authenticated, Body, Params};
use super::operate::{self, Reply};
use crate::engine::Engine;
use crate::provider::{Answer, Provider};

fn issuer(engine: &Engine) -> Option<Issuer> {
    engine.peek(|controller, _| controller.state().sign_on().cloned())
}

async fn current_issuer(engine: &Arc<Engine>) -> Result<Issuer, Problem> {
    engine.refresh().await?;
    issuer(engine).ok_or_else(|| {
        Code::NotFound.because(
            "sign-on is not set up; an admin can run `killcord issuer set NAME --url URL --client-id ID`",
        )
    })
}

pub(super) async fn sign_on(State(engine): State<Arc<Engine>>) -> Json<SignOn> {
    Json(SignOn { provider: issuer(&engine).map(|it| it.url) })
}

pub(super) async fn start(
    State(engine): State<Arc<Engine>>,
    Body(request): Body<SignOnStart>,
) -> Reply<SignOnStarted> {
    let provider = Provider::discover(current_issuer(&engine).await?).await?;
    Ok(Json(match request.redirect_uri {
        Some(back) => provider.start_in_browser(&back)?,
        None => provider.start_on_device().await?,
    }))
}

pub(super) async fn finish(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    Body(request): Body<SignOnFinish>,
) -> Reply<SignOnFinished> {
    let issuer = current_issuer(&engine).await?;
    let claims = match Provider::discover(issuer.clone()).await?.finish(&request).await? {
        Answer::Claims(claims) => claims,
        Answer::NotYet { slow_down } => return Ok(Json(SignOnFinished { token: None, slow_down })),
    };
    let tokens = engine.moment().state.tokens;
    let credential = tokens.for_person(&issuer.name, &claims).next().map(|it| it.secret_hash);
    let credential = credential.ok_or_else(|| has_no_role(&issuer, &claims))?;
    let secret = admin::new_secret();
    let command = Command::SignIn { claims, secret_hash: Digest::of(&secret) };
    let caller = Authenticated::new(engine, credential, &headers);
    let Json(token) = admin::reveal(&caller, command, secret).await?;
    Ok(Json(SignOnFinished { token: Some(token), slow_down: false }))
}

/// The usual cause is a provider that leaves the groups out of its ID tokens.
fn has_no_role(issuer: &Issuer, claims: &Value) -> Problem {
    let shown = |claim: &str| text::cut(&claims[claim].to_string(), limits::CLAIM_BYTES).to_owned();
    Code::Forbidden.because(format!(
        "the provider knows you as {}, with the groups {}, and that gives no role here. An admin can \
         run `killcord token create NAME --role ROLE --issuer {} --claim groups=GROUP`",
        shown("sub"),
        shown("groups"),
        issuer.name
    ))
}

pub(super) async fn rules(caller: Authenticated) -> Reply<RuleList> {
    caller.engine.refresh().await?;
    Ok(Json(RuleList { scopes: caller.read(|reader| reader.rules()).await? }))
}

pub(super) async fn set_rule(
    caller: Authenticated,
    Body(request): Body<RuleRequest>,
) -> Reply<Changed> {
    let scope = operate::scope(request.scope, request.all)?;
    Ok(Json(caller.change(Command::SetRule { scope }, request.reason).await?))
}

pub(super) async fn remove_rule(
    caller: Authenticated,
    Params(request): Params<RuleRequest>,
) -> Reply<Recorded> {
    let scope = operate::scope(request.scope, request.all)?;
    Ok(Json(caller.record(Command::RemoveRule { scope }, request.reason).await?.into()))
}
