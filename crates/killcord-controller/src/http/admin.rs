//! The admin's routes: tokens, forgetting workers, backup, recovery, and a test notification.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use killcord_net::random;
use killcord_proto::api::{
    ForgetRequest, Recorded, RecoverRequest, RotateRequest, Tested, TestedRecipient, TokenInfo,
    TokenList, TokenRequest, UpgradeRequest, Upgraded, WhoAmI,
};
use killcord_proto::base::ids::{Digest, LedgerId, TokenId};
use killcord_proto::base::problem::Code;
use killcord_proto::base::role::Permission;
use killcord_proto::base::scope;
use killcord_proto::base::scope::Scope;
use killcord_proto::base::time::{self, parse_duration};
use killcord_proto::controller::notifications::Notification;
use killcord_proto::controller::{Command, NewToken};
use killcord_proto::store::issuers::{self, Rule};
use killcord_proto::store::tokens::token_name;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};

use super::extract::{Authenticated, Body, Failure, invalid};

const GATEWAY_TIMEOUT: Duration = Duration::from_secs(1);
const MOST_BACKUPS: usize = 4;
/// How long the reader of a backup may take over one chunk.
const BACKUP_STALL: Duration = Duration::from_secs(30);

static BACKUPS: Semaphore = Semaphore::const_new(MOST_BACKUPS);

pub(super) fn random_hex<const N: usize>() -> String {
    hex::encode(random::<N>())
}

pub(super) async fn whoami(caller: Authenticated) -> Result<Json<WhoAmI>, Failure> {
    let stale = caller.engine.refresh().await.err();
    let whoami = caller.peek(|reader| reader.whoami(stale))?;
    let warnings = [caller.engine.warnings(), whoami.warnings].concat();
    Ok(Json(WhoAmI { warnings, ..whoami }))
}

pub(super) async fn tokens(caller: Authenticated) -> Result<Json<TokenList>, Failure> {
    caller.engine.refresh().await?;
    let tokens = caller.read(|reader| reader.tokens()).await?;
    Ok(Json(TokenList { tokens }))
}

pub(super) async fn create_token(
    caller: Authenticated,
    Body(request): Body<TokenRequest>,
) -> Result<(StatusCode, Json<TokenInfo>), Failure> {
    let secret = new_secret();
    let allow: Result<BTreeSet<_>, _> = request.allow.iter().map(|typed| typed.parse()).collect();
    let rule = match &request.issuer {
        Some(issuer) => {
            issuers::name(issuer).and_then(|it| Rule::new(&it, &request.claims)).map(Some)
        }
        None if request.claims.is_empty() => Ok(None),
        None => Err("claims need an issuer".into()),
    };
    let lifetime = request.expires.map(|typed| parse_duration(&typed).and_then(time::lifetime));
    let token = NewToken {
        name: token_name(&request.name).map_err(invalid)?,
        role: request.role.parse().map_err(invalid)?,
        scopes: scope::parse_list(&request.scopes).map_err(invalid)?,
        allow: allow.map_err(invalid)?.into_iter().collect(),
        rule: rule.map_err(invalid)?,
        lifetime: lifetime.transpose().map_err(invalid)?,
    };
    let command = Command::CreateToken { token, secret_hash: Digest::of(&secret) };
    Ok((StatusCode::CREATED, reveal(&caller, command, secret).await?))
}

pub(super) async fn rotate_token(
    caller: Authenticated,
    name: Result<Path<String>, PathRejection>,
    Body(request): Body<RotateRequest>,
) -> Result<Json<TokenInfo>, Failure> {
    let (name, secret) = (token_name(&name.map_err(invalid)?).map_err(invalid)?, new_secret());
    let overlap = parse_duration(&request.overlap).map_err(invalid)?;
    reveal(
        &caller,
        Command::RotateToken { name, secret_hash: Digest::of(&secret), overlap },
        secret,
    )
    .await
}

pub(super) fn new_secret() -> String {
    format!("kc_{}", random_hex::<32>())
}

/// Runs the command that stores the secret's hash, and shows the secret this once.
pub(super) async fn reveal(
    caller: &Authenticated,
    command: Command,
    secret: String,
) -> Result<Json<TokenInfo>, Failure> {
    let epoch = caller.record(command, None).await?;
    // An agent's key should work at the gateways by the time that anybody has it.
    _ = tokio::time::timeout(GATEWAY_TIMEOUT, caller.engine.settled(epoch)).await;
    let info = caller.engine.peek(|controller, _| {
        // A repeat of one that goes by claims has stored no secret, and names the first.
        let tokens = &controller.state().tokens;
        let token = tokens.with_hash(Digest::of(&secret)).or_else(|| tokens.get(TokenId(epoch)));
        token.map(TokenInfo::from).ok_or(Code::Conflict.because("it has since been rotated again"))
    })?;
    Ok(Json(TokenInfo { token: info.rule.is_none().then_some(secret), ..info }))
}

pub(super) async fn revoke_token(
    caller: Authenticated,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Recorded>, Failure> {
    let name = token_name(&name.map_err(invalid)?).map_err(invalid)?;
    let epoch = caller.record(Command::RevokeToken { name }, None).await?;
    _ = tokio::time::timeout(GATEWAY_TIMEOUT, caller.engine.settled(epoch)).await;
    let verdict = caller.peek(|reader| reader.verdict(epoch)).ok();
    Ok(Json(Recorded { epoch, verdict }))
}

pub(super) async fn forget(
    caller: Authenticated,
    Body(request): Body<ForgetRequest>,
) -> Result<Json<Recorded>, Failure> {
    Ok(Json(
        caller.record(Command::Forget { serials: request.serials }, request.reason).await?.into(),
    ))
}

pub(super) async fn recover(
    caller: Authenticated,
    Body(request): Body<RecoverRequest>,
) -> Result<Json<Recorded>, Failure> {
    let command = Command::Recover {
        retire: request.ledger,
        successor: LedgerId(random()),
        force: request.force,
        never_fail_open: request.never_fail_open,
    };
    Ok(Json(caller.record(command, request.reason).await?.into()))
}

pub(super) async fn upgrade(
    caller: Authenticated,
    Body(request): Body<UpgradeRequest>,
) -> Result<Json<Upgraded>, Failure> {
    let changed = caller.change(Command::Upgrade { to: request.format }, request.reason).await?;
    Ok(Json(Upgraded { format: request.format, epoch: changed.epoch }))
}

pub(super) async fn test_notifications(caller: Authenticated) -> Result<Json<Tested>, Failure> {
    caller.engine.refresh().await?;
    let by = caller.peek(|reader| {
        reader.caller().require_on(Permission::Drill, [&Scope::root()])?;
        Ok(reader.caller().name().clone())
    })?;
    let test = &Notification::test(by, Digest(random()), killcord_net::linux::now().wall);
    let sending = caller.engine.recipients.all.iter().map(|recipient| async move {
        TestedRecipient { name: recipient.name.clone(), error: recipient.tell(test).await.err() }
    });
    Ok(Json(Tested { recipients: join_all(sending).await }))
}

/// A backup is written as it is sent, so it takes no more memory than a few of its chunks.
pub(super) async fn backup(caller: Authenticated) -> Result<impl IntoResponse, Failure> {
    caller.engine.refresh().await?;
    let state = caller.peek(|reader| reader.backup())?;
    let place = BACKUPS.try_acquire().map_err(|_| {
        Code::Limit.because(format!("{MOST_BACKUPS} backups are being sent already; ask again"))
    })?;
    let (sender, mut chunks) = mpsc::channel(2);
    let runtime = Handle::current();
    tokio::task::spawn_blocking(move || {
        for chunk in crate::backup::encode(&state) {
            if runtime.block_on(sender.send_timeout(chunk, BACKUP_STALL)).is_err() {
                break;
            }
        }
        drop(place);
    });
    let chunks = stream::poll_fn(move |cx| chunks.poll_recv(cx)).map(Ok::<_, Infallible>);
    Ok(([(header::CONTENT_TYPE, "application/json")], axum::body::Body::from_stream(chunks)))
}
