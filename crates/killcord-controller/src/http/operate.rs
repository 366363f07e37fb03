//! The routes of an incident: stop, pause, resume, and looking at the result.

use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use killcord_proto::api::{
    Checked, DrillRequest, GrantRequest, Log, LogQuery, RestrictionRequest, ResumeRequest, Resumed,
    Status, StatusQuery, Ticket, Verdict, VerdictQuery, Wait,
};
use killcord_proto::base::ids::Epoch;
use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::scope::Scope;

use killcord_proto::base::{limits, named, text, time};
use killcord_proto::controller::{Command, Outcome, Target, Terms};
use killcord_proto::store::verdict::VerdictState;
use tokio::time::timeout;

use super::extract::{Authenticated, Body, Failure, Params, invalid, unexpected};

/// A longer wait is shortened to this; the caller can ask again.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub(super) type Reply<T> = Result<Json<T>, Failure>;

pub(super) fn wait(asked: Option<Wait>) -> Result<Duration, Failure> {
    let Some(asked) = asked else { return Ok(Duration::ZERO) };
    Ok(asked.duration().map_err(invalid)?.min(LONGEST_WAIT))
}

pub(super) async fn stop(
    caller: Authenticated,
    Body(request): Body<RestrictionRequest>,
) -> Result<(StatusCode, Json<Verdict>), Failure> {
    if request.lasts.is_some() {
        return Err(invalid("`for` is for pauses: a stop ends work for good"));
    }
    restrict(caller, RestrictionKind::Stop, request).await
}

pub(super) async fn pause(
    caller: Authenticated,
    Body(request): Body<RestrictionRequest>,
) -> Result<(StatusCode, Json<Verdict>), Failure> {
    if request.now {
        return Err(invalid("`now` is for stops: a pause has no grace to override"));
    }
    if request.lock && request.lasts.is_some() {
        return Err(invalid("`for` goes without `lock`, which leaves the lifting to two people"));
    }
    restrict(caller, RestrictionKind::Pause, request).await
}

async fn restrict(
    caller: Authenticated,
    kind: RestrictionKind,
    request: RestrictionRequest,
) -> Result<(StatusCode, Json<Verdict>), Failure> {
    let target = target(request.scope, request.all, request.worker)?;
    let id = match request.id {
        Some(id) => text::name("id", &id).map_err(invalid)?,
        None => super::admin::random_hex::<8>(),
    };
    let wait = wait(request.wait)?;
    let reason_was_cut =
        request.reason.as_ref().is_some_and(|reason| reason.trim().len() > limits::REASON_BYTES);
    let lasts = request.lasts.map(|asked| asked.duration().and_then(time::lifetime));
    let lasts = lasts.transpose().map_err(invalid)?;
    let terms = Terms { skip_grace: request.now, lock: request.lock, lasts };
    let epoch = commit(&caller, kind, target, &id, terms, request.reason).await?;
    _ = timeout(wait, caller.engine.settled(epoch)).await;
    let mut verdict = current(&caller, epoch)?;
    // Those about the request come first, where released programs look for them.
    let about_the_verdict = std::mem::take(&mut verdict.warnings);
    if reason_was_cut {
        verdict.warnings.push(text::reason_was_cut());
    }
    verdict.warnings.extend(terms_not_met(terms, &verdict));
    verdict.warnings.extend(about_the_verdict);
    Ok(with_status(verdict))
}

/// A stop is never refused for these, since it is needed all the same.
fn terms_not_met(asked: Terms, verdict: &Verdict) -> Option<String> {
    let earlier = |what: &str| {
        format!("`{}` names an earlier {} that {what}, use another id", verdict.id, verdict.kind)
    };
    if asked.skip_grace && !verdict.now {
        Some(earlier("allows grace; to kill at once"))
    } else if verdict.lifted {
        None
    } else if asked.lock && !verdict.locked {
        Some(earlier("is not locked; to place one that is"))
    } else if asked.lasts.is_some() && verdict.locked {
        Some("it will not lift itself, since it takes two people to lift it".into())
    } else if asked.lasts.is_some() != verdict.lifts_at.is_some() {
        Some(earlier("has another end; to place a new one"))
    } else {
        None
    }
}

fn with_status(verdict: Verdict) -> (StatusCode, Json<Verdict>) {
    (
        if verdict.state == VerdictState::Stopped { StatusCode::OK } else { StatusCode::ACCEPTED },
        Json(verdict),
    )
}

pub(super) fn target(
    typed: Option<String>,
    all: bool,
    worker: Option<String>,
) -> Result<Target, Failure> {
    match worker {
        None => scope(typed, all).map(Target::Scope),
        Some(_) if typed.is_some() || all => {
            Err(invalid("`worker` goes without `scope` and `all`"))
        }
        Some(name) => Ok(Target::Worker(named::parse(&name).map_err(invalid)?.into())),
    }
}

pub(super) fn scope(scope: Option<String>, all: bool) -> Result<Scope, Failure> {
    match (scope, all) {
        (Some(typed), false) => Scope::parse(&typed).map_err(invalid),
        (None, true) => Ok(Scope::root()),
        _ => Err(invalid("give either `scope`, or `\"all\": true`")),
    }
}

pub(super) async fn commit(
    caller: &Authenticated,
    kind: RestrictionKind,
    target: Target,
    id: &str,
    terms: Terms,
    reason: Option<String>,
) -> Result<Epoch, Problem> {
    let arrived = Instant::now();
    let command = Command::Restrict { kind, target, id: id.into(), terms };
    match caller.command(command, reason).await {
        Ok(Outcome::Recorded(epoch)) => {
            caller.engine.metrics.commit.observe(arrived.elapsed().as_secs_f64());
            Ok(epoch)
        }
        Ok(Outcome::Repeated(epoch)) => {
            caller.log_repeat(format_args!("`{id}` repeats {kind} {epoch}"));
            Ok(epoch)
        }
        Ok(other) => Err(unexpected(&other)),
        Err(Problem { code: Code::Unavailable, message }) => {
            Err(Code::Unavailable
                .because(format!("the {kind} with id `{id}` is in doubt: {message}")))
        }
        Err(problem) => Err(problem),
    }
}

pub(super) async fn drill(
    caller: Authenticated,
    Body(request): Body<DrillRequest>,
) -> Result<(StatusCode, Json<Verdict>), Failure> {
    let (scope, wait, arrived) =
        (scope(request.scope, request.all)?, wait(request.wait)?, Instant::now());
    let epoch = caller.record(Command::Drill { scope }, request.reason).await?;
    caller.engine.metrics.commit.observe(arrived.elapsed().as_secs_f64());
    _ = timeout(wait, caller.engine.settled(epoch)).await;
    Ok(with_status(current(&caller, epoch)?))
}

pub(super) type EpochInPath = Result<Path<Epoch>, PathRejection>;

pub(super) fn epoch(path: EpochInPath) -> Result<Epoch, Failure> {
    path.map(|Path(epoch)| epoch).map_err(|_| invalid("the epoch must be a whole number"))
}

fn current(caller: &Authenticated, epoch: Epoch) -> Result<Verdict, Problem> {
    caller.peek(|reader| reader.verdict(epoch))
}

pub(super) async fn verdict(
    caller: Authenticated,
    path: EpochInPath,
    Params(query): Params<VerdictQuery>,
) -> Reply<Verdict> {
    let epoch = epoch(path)?;
    let wait = wait(query.wait.map(Wait::Text))?;
    // A controller that is behind would report less than another already has.
    caller.engine.refresh().await?;
    let verdict = current(&caller, epoch)?;
    if wait.is_zero() || verdict.is_settled() {
        return Ok(Json(verdict));
    }
    _ = timeout(wait, caller.engine.settled(epoch)).await;
    Ok(Json(current(&caller, epoch)?))
}

pub(super) async fn resume(
    caller: Authenticated,
    Body(request): Body<ResumeRequest>,
) -> Reply<Resumed> {
    let ResumeRequest { epochs, reason, overrides } = request;
    let command = if overrides { Command::Override { epochs } } else { Command::Resume { epochs } };
    match caller.command(command, reason).await? {
        // It is an error, so that no program takes it for done.
        Outcome::Waiting(why) => Err(Code::Waiting.because(why).into()),
        Outcome::Resumed(resumed) => {
            if resumed.epoch.is_none() {
                caller.log_repeat(format_args!("a resume had nothing left to lift"));
            }
            Ok(Json(resumed))
        }
        other => Err(unexpected(&other).into()),
    }
}

/// Answers even without its store, since this is where an operator learns what is wrong.
pub(super) async fn status(
    caller: Authenticated,
    Params(query): Params<StatusQuery>,
) -> Reply<Status> {
    let stale = caller.engine.refresh().await.err();
    let status = caller.read(move |reader| reader.status(&query)).await?;
    let halted = status.trouble.clone().filter(|trouble| trouble.code == Code::Halted);
    let trouble = halted.or(stale).or(status.trouble);
    let warnings = [caller.engine.warnings(), status.warnings].concat();
    Ok(Json(Status { trouble, warnings, ..status }))
}

pub(super) async fn log(caller: Authenticated, Params(query): Params<LogQuery>) -> Reply<Log> {
    let wait = wait(query.wait.clone().map(Wait::Text))?;
    caller.engine.refresh().await?;
    let read = || {
        let query = query.clone();
        caller.read(move |reader| reader.log(&query))
    };
    let mut log = read().await?;
    if let Some(after) = query.after.filter(|after| *after >= log.epoch && !wait.is_zero()) {
        _ = timeout(wait, caller.engine.appended_after(after)).await;
        log = read().await?;
    }
    let (identity, scopes, now) = caller.engine.peek(|controller, now| {
        let state = controller.state();
        let scopes = state.caller(caller.credential)?.token.scopes.to_vec();
        Ok::<_, Problem>((state.identity.clone(), scopes, now.wall))
    })?;
    log.seal(query, scopes, now, &identity.secret_key);
    Ok(Json(log))
}

pub(super) async fn ticket(
    caller: Authenticated,
    Body(request): Body<GrantRequest>,
) -> Reply<Ticket> {
    caller.engine.refresh().await?;
    Ok(Json(caller.peek(|reader| reader.ticket(&request))?))
}

pub(super) async fn check(
    caller: Authenticated,
    Body(request): Body<GrantRequest>,
) -> Reply<Checked> {
    let stale = caller.engine.refresh().await.err();
    Ok(Json(caller.peek(|reader| reader.check(&request, stale))?))
}
