//! `killcord status`.

use std::time::Duration;

use killcord::Epoch;
use killcord_client::{Client, ClientError};
use killcord_proto::api::{Status, StatusQuery, WorkerStatus};
use killcord_proto::base::ids::Serial;
use killcord_proto::base::problem::Code;
use killcord_proto::base::scope;
use killcord_proto::base::text::Plain;
use killcord_proto::base::time::format_duration;

use crate::exit::{Exit, Outcome};
use crate::output::{self, Output, count};
use crate::{args, verdict};

pub async fn status(client: &Client, args: args::Status, out: Output) -> Outcome {
    if let Some(epoch) = args.epoch {
        let verdict = client.verdict(Epoch(epoch), Duration::ZERO).await?;
        out.result(&verdict, || {
            verdict::print(&verdict, true);
            output::line(format_args!("placed {} {}", verdict.at, verdict.author));
        });
        return Ok(Exit::Done);
    }
    let query = StatusQuery {
        about: args.about,
        limit: Some(args.limit),
        stops_cursor: args.stops_cursor.map(Epoch),
        workers_cursor: args.workers_cursor.map(Serial),
        ..Default::default()
    };
    let status: Status = client.status(&query).await.map_err(|error| match error {
        ClientError::Api(problem) if problem.code == Code::Invalid => Exit::Usage.because(problem),
        other => other.into(),
    })?;
    out.result(&status, || print(client, &status));
    Ok(Exit::Done)
}

fn print(client: &Client, status: &Status) {
    output::line(format_args!(
        "{}: ledger {}, epoch {}",
        client.address(),
        status.ledger,
        status.epoch
    ));
    if let Some(trouble) = &status.trouble {
        output::line(format_args!("GIVING NO LEASES: {trouble}"));
        output::line("what follows is what this controller last knew, and may be out of date");
    }
    for warning in &status.warnings {
        output::line(format_args!("WARNING: {}", Plain(warning)));
    }
    output::line(format_args!("signer {}", status.signer));
    output::line(format_args!("\nstops and pauses in force: {}", status.stops_total));
    for stop in &status.stops {
        verdict::print(stop, false);
        output::line(format_args!("  placed {} {}", stop.at, stop.author));
    }
    output::line(format_args!("\n{}", count(status.workers_total, "worker")));
    let header = ["#", "NAME", "STATE", "MODE", "LEASE", "CONTAINMENT", "SCOPES"].map(String::from);
    output::table(
        (!status.workers.is_empty())
            .then_some(header)
            .into_iter()
            .chain(status.workers.iter().map(row)),
    );
    for worker in &status.workers {
        if let Some(trouble) = &worker.trouble {
            output::line(format_args!("TROUBLE at {}: {}", Plain(&worker.name), Plain(trouble)));
        }
    }
    verdict::warn_of_hold_limits(status.workers.iter().map(|it| (&it.name, it.hold_limit_ms)));
    if let Some(cursor) = status.stops_cursor {
        output::hint(format_args!("for more stops, add --stops-cursor {cursor}"));
    }
    if let Some(cursor) = status.workers_cursor {
        output::hint(format_args!("for more workers, add --workers-cursor {cursor}"));
    }
    if status.format < status.newest_format && status.trouble.is_none() {
        output::hint(format_args!(
            "the ledger has format {}; once every controller is upgraded, `killcord upgrade` moves it to {}",
            status.format, status.newest_format
        ));
    }
}

fn row(worker: &WorkerStatus) -> [String; 7] {
    let state = verdict::presence(worker.presence);
    let span = |ms| format_duration(Duration::from_millis(ms));
    let grace = if worker.grace_ms > 0 {
        format!(" + {} grace", span(worker.grace_ms))
    } else {
        String::new()
    };
    let watch = if worker.watch.is_empty() {
        String::new()
    } else {
        format!(" (watches {})", scope::list(&worker.watch))
    };
    [
        worker.serial.to_string(),
        worker.name.clone(),
        format!("{state}{}", if worker.marked { ", marked" } else { "" }),
        worker.mode.to_string(),
        format!("{}{grace}", span(worker.lease_ms)),
        worker.containment.clone().unwrap_or_else(|| "-".into()),
        format!("{}{watch}", scope::list(&worker.scopes)).trim_start().into(),
    ]
}
