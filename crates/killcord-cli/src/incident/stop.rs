//! `killcord stop` and `killcord pause`.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::bail;
use killcord::Scope;
use killcord_client::{Client, ClientError};
use killcord_net::random;
use killcord_proto::api::{Near, RestrictionRequest, Verdict, Wait};
use killcord_proto::base::problem::Code;
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::scope;
use killcord_proto::base::time::millis;

use tokio::time::{sleep, timeout};

use crate::args::{self, Restrict};
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output, quoted};
use crate::verdict;

/// A healthy fleet has answered by then, so the first reply is usually the last.
const FIRST_WAIT: Duration = Duration::from_millis(100);
/// Covers a controller that is restarting.
const RETRY_FOR: Duration = Duration::from_secs(2);
/// Covers a flood of like stops, which a controller takes only as fast as the fleet can hear of them.
const RETRY_WHILE_BUSY: Duration = Duration::from_secs(30);
/// Time, after the last lease ends, for the verdict to be stored and fetched.
const SLACK: Duration = Duration::from_secs(2);

pub async fn restrict(
    client: &Client,
    kind: RestrictionKind,
    args: Restrict,
    now: bool,
    lasts: Option<Duration>,
    out: Output,
) -> Outcome {
    let started = Instant::now();
    let request = RestrictionRequest {
        scope: args.scope.as_ref().map(ToString::to_string),
        all: args.all,
        worker: args.worker.clone(),
        reason: args::reason(args.reason.as_ref()),
        id: Some(
            args.id.clone().unwrap_or_else(|| format!("{:016x}", u64::from_ne_bytes(random()))),
        ),
        now,
        lock: args.lock,
        lasts: lasts.map(|span| Wait::Text(format!("{}ms", millis(span)))),
        wait: Some(Wait::Seconds(FIRST_WAIT.min(args.timeout.unwrap_or(FIRST_WAIT)).as_secs_f64())),
    };
    let committed = match commit(client, kind, &request, args.keep_trying).await {
        Ok(committed) => committed,
        Err(error) if error.is_transient() => {
            output::progress(format_args!(
                "error: the {kind} is not known to be committed: {error}"
            ));
            output::warning(format_args!(
                "workers that reach no controller are only held, and may go on when one returns, unless the {kind} is committed"
            ));
            let again = command_line(kind, &request);
            output::hint(format_args!("it is safe to repeat: {again}"));
            output::hint("add --keep-trying to go on until it is committed");
            return Ok(Exit::Failed);
        }
        Err(error) => bail!("the {kind} was refused: {error}"),
    };
    for warning in committed.warnings.iter().filter(|said| *said != Verdict::MATCHED_NOTHING) {
        output::warning(warning);
    }
    let verdict =
        await_verdict(client, committed, args.timeout.map(|timeout| started + timeout)).await;
    if verdict.matched_nothing() && !verdict.lifted {
        warn_unmatched(client, &verdict);
    }
    out.result(&verdict, || verdict::print(&verdict, false));
    if verdict.lifted {
        output::warning(format_args!(
            "{} has been lifted, so nothing is in force from it",
            verdict::title(&verdict)
        ));
        output::hint(format_args!("to {kind} again, use another --id"));
        return Ok(Exit::Lifted);
    }
    verdict::advise(&verdict);
    Ok(verdict::exit(&verdict, args.allow_unmatched))
}

async fn commit(
    client: &Client,
    kind: RestrictionKind,
    request: &RestrictionRequest,
    keep_trying: bool,
) -> Result<Verdict, ClientError> {
    let (started, mut warned) = (Instant::now(), false);
    loop {
        let error = match client.restrict(kind, request).await {
            Ok(verdict) => return Ok(verdict),
            Err(error) => error,
        };
        let (pause, patience) = match &error {
            ClientError::Api(busy) if busy.code == Code::Limit => {
                (FIRST_WAIT * 5, RETRY_WHILE_BUSY)
            }
            _ if error.is_transient() => (FIRST_WAIT, RETRY_FOR),
            _ => return Err(error),
        };
        if started.elapsed() >= patience {
            if !keep_trying {
                return Err(error);
            }
            if !std::mem::replace(&mut warned, true) {
                output::warning(format_args!(
                    "the {kind} is not committed yet; still trying: {error}"
                ));
                let again = command_line(kind, request);
                output::hint(format_args!("if you interrupt it, it is safe to repeat: {again}"));
            }
        }
        sleep(pause).await;
    }
}

fn command_line(kind: RestrictionKind, request: &RestrictionRequest) -> String {
    let option = |name: &str, value: &str| {
        if value.starts_with('-') {
            format!(" --{name}={}", quoted(value))
        } else {
            format!(" --{name} {}", quoted(value))
        }
    };
    let target = match &request.worker {
        Some(name) => option("worker", name).trim_start().into(),
        None => request.scope.as_deref().map_or("--all".into(), quoted),
    };
    let lasts = request.lasts.as_ref().and_then(|asked| asked.duration().ok());
    let lasts = lasts.map(|span| format!("{}ms", millis(span)));
    let options = [("id", &request.id), ("reason", &request.reason), ("for", &lasts)];
    let options: String =
        options.iter().filter_map(|(name, value)| Some(option(name, value.as_deref()?))).collect();
    let flag = |name, is_set| if is_set { name } else { "" };
    let (now, lock) = (flag(" --now", request.now), flag(" --lock", request.lock));
    format!("killcord {kind} {target}{options}{now}{lock}")
}

/// Returns the last verdict that a controller gave, which is true even if it has since risen.
pub async fn await_verdict(
    client: &Client,
    mut verdict: Verdict,
    deadline: Option<Instant>,
) -> Verdict {
    let leases_end =
        |verdict: &Verdict| Instant::now() + Duration::from_millis(verdict.leases_end_ms) + SLACK;
    let mut until = deadline.unwrap_or_else(|| leases_end(&verdict));
    let live = io::stderr().is_terminal();
    let (mut announced, mut warned) = (false, false);
    while !verdict.is_settled() && !verdict.lifted && Instant::now() < until {
        if !std::mem::replace(&mut announced, true) {
            output::progress(format_args!(
                "{} is committed; waiting for the workers",
                verdict::title(&verdict)
            ));
        }
        if live {
            let left = verdict.leases_end_ms.div_ceil(1000);
            _ = write!(
                io::stderr(),
                "\r\x1b[K  {}; leases end within {left}s",
                verdict::counts(&verdict)
            );
        }
        let left = until.saturating_duration_since(Instant::now());
        let wait = left.min(if live { FIRST_WAIT } else { Duration::from_secs(1) });
        match timeout(left + FIRST_WAIT, client.verdict(verdict.epoch, wait)).await {
            // After a recovery the same epoch could name another record.
            Ok(Ok(newer)) if newer.id == verdict.id => {
                // A controller that restarts waits the leases out afresh.
                if deadline.is_none() && newer.leases_end_ms > 0 {
                    until = until.max(leases_end(&newer));
                }
                verdict = newer;
            }
            Ok(Err(error)) if !std::mem::replace(&mut warned, true) => {
                clear_line(live);
                output::warning(format_args!("cannot follow the verdict: {error}"));
            }
            _ => sleep(FIRST_WAIT).await,
        }
    }
    clear_line(live && announced);
    verdict
}

fn clear_line(live: bool) {
    if live {
        _ = write!(io::stderr(), "\r\x1b[K");
    }
}

fn warn_unmatched(client: &Client, verdict: &Verdict) {
    let (title, address) = (verdict::title(verdict), client.address());
    output::warning(format_args!(
        "{title} is in force at {address}, but matched no worker, grant or agent"
    ));
    if let Some(near) = &verdict.near {
        suggest(near, &verdict.scope);
    }
    if verdict.worker.is_some() {
        output::hint("`killcord status` shows the workers' names");
    }
    let later = if verdict.worker.is_some() {
        "workers that join under that name"
    } else {
        "queued tickets and new workers"
    };
    output::hint(format_args!(
        "it still covers {later}; `killcord resume --epoch {}` lifts it",
        verdict.epoch
    ));
}

pub fn suggest(near: &Near, typed: &Scope) {
    if !near.scopes.is_empty() {
        output::hint(format_args!("the nearest known scopes are {}", scope::list(&near.scopes)));
    }
    if !near.scopes_of_named_workers.is_empty() {
        let scopes = scope::list(&near.scopes_of_named_workers);
        output::hint(format_args!(
            "a worker is named {typed}, and it has {scopes}; to stop only that worker, use --worker"
        ));
    }
}
