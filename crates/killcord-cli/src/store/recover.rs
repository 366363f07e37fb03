//! `killcord restore` and `killcord recover`, which each start a new ledger.

use anyhow::{Context, anyhow, bail};
use killcord::Epoch;
use killcord_client::Client;
use killcord_controller::backup;
use killcord_net::{linux, random};
use killcord_proto::api::{Recorded, RecoverRequest, Status, StatusQuery};
use killcord_proto::base::ids::LedgerId;
use killcord_proto::base::problem::Code;
use killcord_proto::base::text::some_of;
use killcord_proto::store::record::Author;
use killcord_proto::store::recovery::{self, FailOpen, LOST_ROSTER, Succession};
use serde_json::json;
use std::time::Duration;

use crate::args::{self, Recover, Restore};
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};
use crate::store::storage::Storage;

pub async fn restore(args: Restore, out: Output) -> Outcome {
    let bytes = std::fs::read(&args.file)
        .with_context(|| format!("cannot read {}", args.file.display()))?;
    let state = backup::decode(&bytes)
        .map_err(|why| anyhow!("cannot restore {}: {why}", args.file.display()))?;
    let storage = Storage::named(&args.store)?;
    let present = storage.read().await?;
    let last = state.ledger.get(state.ledger.tip().epoch).expect("a ledger has a record");
    output::progress(format_args!(
        "The backup holds ledger {} through epoch {}, of {}.",
        state.ledger_id(),
        last.epoch,
        last.at
    ));

    if let Some(present) = &present {
        let (ledger, epoch) = (present.ledger_id(), present.ledger.tip().epoch);
        output::progress(format_args!(
            "The store holds ledger {ledger} through epoch {epoch}, which will be replaced."
        ));
        let (from, to) = (present.identity.format, state.identity.format);
        if from != to && !present.roster.entries().any(|it| it.fails_open()) {
            output::progress(format_args!(
                "Its format will change from {from} to the backup's, {to}."
            ));
        }
        let revived = recovery::revived_tokens(&state, present);
        if !revived.is_empty() {
            output::progress(format_args!(
                "These revoked tokens will be valid again: {}.",
                some_of(revived.iter())
            ));
        }
    }
    ask_to_start_anew(args.consent.yes)?;

    let reason = args::reason(args.consent.reason.as_ref())
        .unwrap_or_else(|| "restored from a backup".into());
    let succession = Succession {
        ledger: LedgerId(random()),
        also_known: Vec::new(),
        max_lease: args.max_lease.max_lease,
        fail_open: FailOpen::given(args.word.never_fail_open),
        author: Author {
            person: None,
            by: "(restore)".into(),
            from: linux::user_and_host().into(),
            reason: reason.into(),
        },
        at: linux::now().wall,
    };
    let (state, stop) = recovery::restore(state, present.as_ref(), succession);
    match storage {
        Storage::Folder(folder) => {
            if let Some(kept) = folder.install(&state)? {
                output::progress(format_args!("the old file is kept as {}", kept.display()));
            }
        }
        Storage::Etcd(etcd) => etcd.replace(&state).await?,
    }
    out.result(&json!({"ledger": state.ledger_id(), "epoch": stop}), || {
        output::line(format_args!(
            "restored as ledger {}, with stop {stop} on everything",
            state.ledger_id()
        ));
    });
    output::hint("start `killcord serve` on that store");
    advise_after_starting_anew(
        stop,
        state.verdict(stop).is_some_and(|it| !it.failing_open.is_empty()),
    );
    Ok(Exit::Done)
}

pub async fn recover(client: &Client, args: Recover, out: Output) -> Outcome {
    let status: Status = client.status(&StatusQuery::default()).await?;
    match status.trouble.filter(|trouble| trouble.code == Code::Halted) {
        Some(halted) => output::progress(format_args!("{halted}.")),
        None if args.force => {}
        None => bail!(
            "no lost history has been noticed. If you know that the store was rolled back, add --force"
        ),
    }
    ask_to_start_anew(args.consent.yes)?;
    let reason = args::reason(args.consent.reason.as_ref())
        .or_else(|| Some("recovered from lost history".into()));
    let request = RecoverRequest {
        ledger: status.ledger,
        force: args.force,
        never_fail_open: args.word.never_fail_open,
        reason,
    };
    let stop: Recorded = client.recover(&request).await?;
    out.result(&stop, || {
        _ = output::line(format_args!(
            "started a new ledger, with stop {} on everything",
            stop.epoch
        ))
    });
    let verdict = client.verdict(stop.epoch, Duration::ZERO).await;
    advise_after_starting_anew(stop.epoch, verdict.map_or(true, |it| it.failing_open > 0));
    Ok(Exit::Done)
}

fn ask_to_start_anew(yes: bool) -> anyhow::Result<()> {
    output::progress(
        "This starts a new ledger with a stop on everything. It ends all running work, and voids every grant and ticket.",
    );
    output::progress(
        "Stops placed in the lost records are gone, and tokens revoked in them will be valid again.",
    );
    output::confirm("Go ahead?", yes)
}

fn advise_after_starting_anew(stop: Epoch, may_fail_open: bool) {
    output::hint("place again the stops, and revoke again the tokens, that the lost records held");
    if may_fail_open {
        output::hint(format_args!(
            "stop {stop} stays `committed`, since an old worker may be failing open; `killcord status` shows {LOST_ROSTER} as lapsed once the longest lease is over"
        ));
    } else {
        output::hint(format_args!(
            "`killcord status --epoch {stop}` shows `fenced` once the longest lease has been waited out, provided that no worker fails open"
        ));
    }
    output::hint(format_args!(
        "when you know that the old work has ended, `killcord forget {LOST_ROSTER}` makes it `stopped`"
    ));
    output::hint(format_args!("then `killcord resume --epoch {stop}` lets new work start"));
}
