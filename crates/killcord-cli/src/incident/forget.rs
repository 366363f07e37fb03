//! `killcord forget`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::bail;
use killcord::Epoch;
use killcord_client::Client;
use killcord_proto::api::{ForgetRequest, Recorded, Status, StatusQuery};
use killcord_proto::base::ids::Serial;
use killcord_proto::base::limits;
use killcord_proto::base::text::some_of;
use killcord_proto::store::roster::Presence;

use crate::args::{self, Forget};
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};

pub async fn forget(client: &Client, args: Forget, out: Output) -> Outcome {
    let typed = args.worker.trim();
    let (serial, name) = match typed.strip_prefix('#').and_then(|number| number.parse().ok()) {
        Some(serial) => (Serial(serial), "the worker".into()),
        None => find_worker(client, typed, args.epoch).await?,
    };
    output::progress(format_args!(
        "Every verdict that waits for {name} (#{serial}) will count it as stopped."
    ));
    output::confirm(
        "Do you know that it is dead, with any work that it handed elsewhere?",
        args.consent.yes,
    )?;
    let request =
        ForgetRequest { serials: vec![serial], reason: args::reason(args.consent.reason.as_ref()) };
    let recorded: Recorded = client.forget(&request).await?;
    out.result(&recorded, || {
        _ = output::line(format_args!("forgot worker #{serial} at epoch {}", recorded.epoch))
    });
    Ok(Exit::Done)
}

async fn find_worker(
    client: &Client,
    name: &str,
    epoch: Option<u64>,
) -> anyhow::Result<(Serial, String)> {
    let query =
        StatusQuery { about: Some(name.into()), limit: Some(limits::PAGE), ..Default::default() };
    let Status { mut workers, mut stops, .. } = client.status(&query).await?;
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
