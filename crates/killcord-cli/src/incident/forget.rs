//! `killcord forget`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::bail;
use killcord::{Epoch, Mode, Scope};
use killcord_client::{Client, ClientError};
use killcord_proto::api::{ForgetRequest, Status, StatusQuery};
use killcord_proto::base::ids::Serial;
use killcord_proto::base::limits;
use killcord_proto::base::problem::Code;
use killcord_proto::base::text::some_of;
use killcord_proto::store::roster::Presence;
use serde_json::json;

use crate::args::{self, Forget};
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};

pub async fn forget(client: &Client, args: Forget, out: Output) -> Outcome {
    let mut workers = match &args.lost {
        Some(within) => lost_workers(client, within.as_ref()).await?,
        None => BTreeMap::new(),
    };
    for typed in args.workers.iter().map(|typed| typed.trim()) {
        workers.extend([match typed.strip_prefix('#').and_then(|number| number.parse().ok()) {
            Some(serial) => (Serial(serial), "the worker".into()),
            None => find_worker(client, typed, args.epoch).await?,
        }]);
    }
    let serials: Vec<_> = workers.keys().copied().collect();
    if serials.is_empty() {
        out.result(&json!({"epoch": null, "serials": []}), || _ = output::line("nobody to forget"));
        return Ok(Exit::Done);
    }
    output::progress("Every verdict that waits for these will count them as stopped:");
    for (serial, name) in &workers {
        output::progress(format_args!("  {name} (#{serial})"));
    }
    output::confirm(
        "Do you know that each is dead, with any work that it handed elsewhere?",
        args.consent.yes,
    )?;
    let (reason, mut epoch) = (args::reason(args.consent.reason.as_ref()), Epoch(0));
    for batch in serials.chunks(limits::ROSTER_CHANGES_PER_WRITE) {
        epoch = client
            .forget(&ForgetRequest { serials: batch.into(), reason: reason.clone() })
            .await?
            .epoch;
    }
    out.result(&json!({"epoch": epoch, "serials": serials}), || {
        let forgotten = some_of(serials.iter().map(|serial| format!("#{serial}")));
        let noun = if serials.len() == 1 { "worker" } else { "workers" };
        output::line(format_args!("forgot {noun} {forgotten} at epoch {epoch}"));
    });
    Ok(Exit::Done)
}

/// Says which it leaves out. Those are silent as a matter of course, or have work that outlives them.
async fn lost_workers(
    client: &Client,
    within: Option<&Scope>,
) -> anyhow::Result<BTreeMap<Serial, String>> {
    let mut query = StatusQuery { limit: Some(limits::PAGE), ..Default::default() };
    let mut lost = Vec::new();
    loop {
        let page = client.status(&query).await?;
        lost.extend(page.workers.into_iter().filter(|worker| worker.presence == Presence::Lost));
        query.workers_cursor = page.workers_cursor;
        if query.workers_cursor.is_none() {
            break;
        }
    }
    lost.retain(|worker| {
        within.is_none_or(|scope| worker.scopes.iter().any(|own| scope.covers(own)))
    });
    let mut chosen = BTreeMap::new();
    // Oldest first, so that a supervisor comes before the guards in its tree.
    for worker in lost.into_iter().rev() {
        let why_not = match worker.supervisor {
            _ if worker.marked => "it may have work elsewhere",
            _ if worker.mode == Mode::FailOpen => "it may be failing open, and working still",
            Some(run) if !chosen.contains_key(&run) => "its `killcord run` still answers for it",
            _ => {
                chosen.insert(worker.serial, worker.name);
                continue;
            }
        };
        let (name, serial) = (worker.name, worker.serial);
        output::warning(format_args!(
            "{name} (#{serial}) is skipped, and can be forgotten by name: {why_not}"
        ));
    }
    Ok(chosen)
}

async fn find_worker(
    client: &Client,
    name: &str,
    epoch: Option<u64>,
) -> anyhow::Result<(Serial, String)> {
    let query =
        StatusQuery { about: Some(name.into()), limit: Some(limits::PAGE), ..Default::default() };
    let Status { mut workers, mut stops, .. } = match client.status(&query).await {
        // What names no worker is taken for a scope.
        Err(ClientError::Api(problem)) if problem.code == Code::Invalid => {
            bail!("no worker is named {name}; to forget several, put spaces between their names")
        }
        status => status?,
    };
    workers.retain(|worker| worker.name.eq_ignore_ascii_case(name));
    // A restarted worker often has its predecessor's name, and it is the predecessor that is meant.
    let (live, silent): (Vec<_>, Vec<_>) =
        workers.into_iter().partition(|worker| worker.presence == Presence::Open);
    let mut found: BTreeMap<_, _> =
        silent.into_iter().map(|worker| (worker.serial, worker.name)).collect();
    if let Some(epoch) = epoch {
        stops = vec![client.verdict(Epoch(epoch), Duration::ZERO).await?];
    }
    let named = stops
        .into_iter()
        .flat_map(|stop| stop.unconfirmed)
        .filter(|worker| worker.name.eq_ignore_ascii_case(name));
    found.extend(
        named
            .filter(|worker| live.iter().all(|live| live.serial != worker.serial))
            .map(|w| (w.serial, w.name)),
    );
    match found.len() {
        0 if !live.is_empty() => bail!(
            "{name} may still hold a lease; it can be forgotten once `killcord status` shows it lapsed"
        ),
        0 => {
            bail!("no worker is named {name}; if an old verdict names it, add that stop's --epoch")
        }
        1 => Ok(found.pop_first().expect("there is one")),
        _ => bail!(
            "several workers are named {name}; choose one of {}",
            some_of(found.keys().map(|serial| format!("'#{serial}'")))
        ),
    }
}
