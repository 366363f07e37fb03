//! The routes of an incident: stop, pause, resume, and looking at the result.

use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use killcord_proto::api::{
    Checked, Code, GrantRequest, HoldRequest, Log, LogQuery, Problem, ResumeRequest, Resumed,
    Status, StatusQuery, Ticket, Verdict, VerdictQuery, Wait,
};
use killcord_proto::controller::{Command, Outcome};
use killcord_proto::ids::Epoch;
use killcord_proto::ledger::HoldKind;
use killcord_proto::scope::Scope;
use killcord_proto::tally::Proof;
use killcord_proto::time::parse_duration;
use killcord_proto::{limits, text};
use tokio::time::timeout;

use super::extract::{Body, Failure, Known, Params, invalid};

/// A longer wait is shortened to this; the caller can ask again.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

type Reply<T> = Result<Json<T>, Failure>;

fn wait(asked: Option<Wait>) -> Result<Duration, Failure> {
    let wait = match asked {
        None => Duration::ZERO,
        Some(Wait::Seconds(seconds)) => Duration::try_from_secs_f64(seconds).map_err(invalid)?,
        Some(Wait::Text(text)) => parse_duration(&text).map_err(invalid)?,
    };
    Ok(wait.min(LONGEST_WAIT))
}

pub(super) async fn stop(
    caller: Known,
    Body(request): Body<HoldRequest>,
) -> Result<(StatusCode, Json<Verdict>), Failure> {
    hold(caller, HoldKind::Stop, request).await
}

pub(super) async fn pause(
    caller: Known,
    Body(request): Body<HoldRequest>,
) -> Result<(StatusCode, Json<Verdict>), Failure> {
    if request.now {
        return Err(invalid("`now` is for stops: a pause has no grace to override"));
    }
    hold(caller, HoldKind::Pause, request).await
}

async fn hold(
    caller: Known,
    kind: HoldKind,
    request: HoldRequest,
) -> Result<(StatusCode, Json<Verdict>), Failure> {
    let scope = match (request.scope, request.all) {
        (Some(typed), false) => Scope::parse(&typed).map_err(invalid)?,
        (None, true) => Scope::root(),
        _ => return Err(invalid("give either `scope`, or `\"all\": true`")),
    };
    let id = match request.id {
        Some(id) => text::name("id", &id).map_err(invalid)?,
        None => super::admin::random_hex::<8>(),
    };
    let wait = wait(request.wait)?;
    let reason_was_cut =
        request.reason.as_ref().is_some_and(|reason| reason.trim().len() > limits::REASON_BYTES);
    let command = Command::Hold { kind, scope, id: id.as_str().into(), now: request.now };
    let epoch =
        caller.record(command, request.reason).await.map_err(|problem| match problem.code {
            Code::Unavailable => Code::Unavailable.because(format!(
                "the {kind} with id `{id}` is not known to be committed: {}",
                problem.message
            )),
            _ => problem,
        })?;
    _ = timeout(wait, caller.engine.settled(epoch)).await;
    let mut verdict = current(&caller, epoch)?;
    verdict.warnings.extend(reason_was_cut.then(text::reason_was_cut));
    if request.now && !verdict.now {
        verdict.warnings.push(format!(
            "`{id}` names an earlier stop that allows grace; to kill at once, use another id"
        ));
    }
    let status =
        if verdict.state == Proof::Stopped { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok((status, Json(verdict)))
}

fn current(caller: &Known, epoch: Epoch) -> Result<Verdict, Problem> {
    caller.engine.peek(|controller, now| controller.verdict(caller.credential, epoch, now.boot))
}

pub(super) async fn verdict(
    caller: Known,
    epoch: Result<Path<Epoch>, PathRejection>,
    Params(query): Params<VerdictQuery>,
) -> Reply<Verdict> {
    let Path(epoch) = epoch.map_err(|_| invalid("the epoch must be a whole number"))?;
    let wait = wait(query.wait.map(Wait::Text))?;
    // A controller that is behind would report less than another already has.
    caller.engine.refresh().await?;
    let read = || {
        caller.engine.read(|controller, now| controller.verdict(caller.credential, epoch, now.boot))
    };
    let verdict = read().await?;
    if wait.is_zero() || verdict.is_settled() {
        return Ok(Json(verdict));
    }
    _ = timeout(wait, caller.engine.settled(epoch)).await;
    Ok(Json(current(&caller, epoch)?))
}

pub(super) async fn resume(caller: Known, Body(request): Body<ResumeRequest>) -> Reply<Resumed> {
    match caller.command(Command::Resume { epochs: request.epochs }, request.reason).await? {
        Outcome::Resumed(resumed) => Ok(Json(resumed)),
        other => unreachable!("{other:?} is not a resume"),
    }
}

/// Answers even without its store, since this is where an operator learns what is wrong.
pub(super) async fn status(caller: Known, Params(query): Params<StatusQuery>) -> Reply<Status> {
    let stale = caller.engine.refresh().await.err();
    let status = caller
        .engine
        .read(|controller, now| controller.status(caller.credential, &query, now.boot))
        .await?;
    let halted = status.trouble.clone().filter(|trouble| trouble.code == Code::Halted);
    Ok(Json(Status { trouble: halted.or(stale).or(status.trouble), ..status }))
}

pub(super) async fn log(caller: Known, Params(query): Params<LogQuery>) -> Reply<Log> {
    let wait = wait(query.wait.clone().map(Wait::Text))?;
    caller.engine.refresh().await?;
    let read =
        || caller.engine.read(|controller, now| controller.log(caller.credential, &query, now));
    let log = read().await?;
    match query.after {
        Some(after) if after >= log.epoch && !wait.is_zero() => {
            _ = timeout(wait, caller.engine.appended_after(after)).await;
            Ok(Json(read().await?))
        }
        _ => Ok(Json(log)),
    }
}

pub(super) async fn ticket(caller: Known, Body(request): Body<GrantRequest>) -> Reply<Ticket> {
    caller.engine.refresh().await?;
    Ok(Json(caller.engine.peek(|controller, _| controller.ticket(caller.credential, &request))?))
}

pub(super) async fn check(caller: Known, Body(request): Body<GrantRequest>) -> Reply<Checked> {
    let stale = caller.engine.refresh().await.err();
    Ok(Json(
        caller.engine.peek(|controller, _| controller.check(caller.credential, &request, stale))?,
    ))
}
