//! `killcord resume`.

use std::time::Duration;

use killcord::{Epoch, Scope};
use killcord_client::{Client, ClientError};
use killcord_proto::api::{ResumeRequest, Resumed, Status, StatusQuery, Verdict};
use killcord_proto::base::limits;
use killcord_proto::base::problem::Code;
use killcord_proto::base::scope::distance;
use killcord_proto::base::text::some_of;
use killcord_proto::store::verdict::VerdictKind;
use serde_json::json;

use crate::args::{self, Resume};
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};
use crate::verdict;

pub async fn resume(client: &Client, args: Resume, out: Output) -> Outcome {
    let (scope, lifting) = match args.epoch {
        Some(epoch) => {
            let named = client.verdict(Epoch(epoch), Duration::ZERO).await?;
            anyhow::ensure!(
                matches!(named.kind, VerdictKind::Stop | VerdictKind::Pause),
                "{} holds no work, so there is nothing to lift",
                verdict::title(&named)
            );
            (named.scope.clone(), Vec::from_iter((!named.lifted).then_some(named)))
        }
        None => {
            let scope = args
                .scope
                .clone()
                .or(args.worker.as_deref().map(Scope::of_worker))
                .unwrap_or_else(Scope::root);
            let on =
                in_force(client, StatusQuery { on: Some(scope.to_string()), ..Default::default() })
                    .await?;
            (scope, on)
        }
    };
    if !lifting.is_empty() {
        output::progress("This will lift:");
        for restriction in &lifting {
            output::progress(format_args!(
                "  {}, placed {} {}",
                verdict::title(restriction),
                restriction.at,
                restriction.author
            ));
            output::progress(format_args!("    {}", verdict::summary(restriction)));
            verdict::lifting(restriction).for_each(|line| output::progress(format!("    {line}")));
        }
        output::confirm(
            "Paused work will go on, and new work may start. Resume?",
            args.consent.yes,
        )?;
    }

    // It names the epochs that were shown, so a stop placed since then stays in force.
    let (mut resumed, mut locked) = (Resumed::default(), Vec::new());
    let reason = args::reason(args.consent.reason.as_ref());
    for batch in lifting.chunks(limits::LIFTS_PER_RESUME) {
        let request = ResumeRequest {
            epochs: batch.iter().map(|restriction| restriction.epoch).collect(),
            reason: reason.clone(),
            overrides: args.overrides,
        };
        let Resumed { epoch, lifted, warnings } = match client.resume(&request).await {
            Err(ClientError::Api(problem))
                if matches!(problem.code, Code::Locked | Code::Waiting) =>
            {
                locked.push(problem.message);
                continue;
            }
            other => other?,
        };
        resumed.warnings.extend(warnings);
        resumed.epoch = epoch.or(resumed.epoch);
        resumed.lifted.extend(lifted);
    }
    if !locked.is_empty() {
        if !resumed.lifted.is_empty() {
            output::warning(format_args!("lifted only {}", some_of(resumed.lifted.iter())));
        }
        return Err(Exit::Locked.because(locked.join("; ")));
    }

    let covering =
        in_force(client, StatusQuery { covering: Some(scope.to_string()), ..Default::default() })
            .await?;
    out.result(
        &json!({"epoch": resumed.epoch, "lifted": resumed.lifted, "still_covering": covering, "warnings": resumed.warnings}),
        || {
            match (resumed.epoch, args.epoch) {
                (Some(epoch), _) => output::line(format_args!(
                    "lifted {} at epoch {epoch}",
                    some_of(resumed.lifted.iter())
                )),
                (None, Some(named)) => {
                    output::line(format_args!("nothing to lift: {named} was lifted before"))
                }
                (None, None) if scope.is_root() => {
                    output::line("nothing to lift: nothing placed with --all is in force")
                }
                (None, None) => output::line(format_args!(
                    "nothing to lift: nothing is in force on exactly {scope}"
                )),
            };
        },
    );
    resumed.warnings.iter().for_each(output::warning);
    for restriction in &covering {
        output::warning(format_args!(
            "{scope} is still covered by {}, {}",
            verdict::title(restriction),
            restriction.author
        ));
        output::hint(format_args!("`killcord resume --epoch {}` lifts that", restriction.epoch));
    }
    if let Some(name) = args.worker.as_deref().filter(|_| covering.is_empty())
        && is_held_by_scope(client, name).await
    {
        output::warning("a stop or pause on its scope still covers that worker");
        output::hint(format_args!("`killcord status {}` shows it", output::quoted(name)));
        return Ok(Exit::StillCovered);
    }
    if covering.is_empty() && lifting.is_empty() && args.epoch.is_none() {
        show_nearest(client, &scope).await;
    } else if covering.is_empty() {
        mention_narrower(client, &scope).await;
    }
    Ok(if covering.is_empty() || args.epoch.is_some() { Exit::Done } else { Exit::StillCovered })
}

async fn in_force(client: &Client, mut query: StatusQuery) -> anyhow::Result<Vec<Verdict>> {
    let mut stops = Vec::new();
    query.limit = Some(limits::PAGE);
    loop {
        let page: Status = client.status(&query).await?;
        if let Some(trouble) = page.trouble {
            return Err(trouble.into());
        }
        stops.extend(page.stops);
        query.stops_cursor = page.stops_cursor;
        if query.stops_cursor.is_none() {
            return Ok(stops);
        }
    }
}

async fn is_held_by_scope(client: &Client, name: &str) -> bool {
    let (find, limit) = (Some(name.into()), Some(limits::PAGE));
    let status = client.status(&StatusQuery { find, limit, ..Default::default() }).await;
    let workers = status.map(|it| it.workers).unwrap_or_default();
    workers.iter().any(|it| it.name.eq_ignore_ascii_case(name) && it.held_by.is_some())
}

async fn mention_narrower(client: &Client, scope: &Scope) {
    let query = StatusQuery {
        about: (!scope.is_root()).then(|| scope.to_string()),
        limit: Some(1),
        ..Default::default()
    };
    if let Ok(Status { stops, stops_total, .. }) = client.status(&query).await
        && let Some(newest) = stops.first()
    {
        let newest = verdict::title(newest);
        output::hint(format_args!(
            "still in force on narrower scopes: {stops_total}, the newest being {newest}"
        ));
    }
}

/// For a resume that found nothing, most likely by a slip of the hand.
async fn show_nearest(client: &Client, typed: &Scope) {
    const SHOWN: usize = 5;
    let query = StatusQuery { limit: Some(limits::PAGE), ..Default::default() };
    let Ok(Status { mut stops, stops_total, .. }) = client.status(&query).await else { return };
    if stops.is_empty() {
        return;
    }
    stops.sort_by_key(|stop| {
        let is_meant = typed.covers(&stop.scope) || typed.as_str() == stop.epoch.to_string();
        (!is_meant, distance(typed.as_str(), stop.scope.as_str()))
    });
    output::warning(format_args!(
        "nothing was lifted. Of the {stops_total} still in force, the nearest are:"
    ));
    for stop in stops.iter().take(SHOWN) {
        let (title, epoch) = (verdict::title(stop), stop.epoch);
        output::progress(format_args!("  {title}; `killcord resume --epoch {epoch}` lifts it"));
    }
}
