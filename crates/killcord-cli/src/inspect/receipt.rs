//! `killcord receipt` and `killcord verify`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use killcord::Epoch;
use killcord_client::Client;
use killcord_proto::api::Seal;
use killcord_proto::api::attest::{self, Receipt, Verified};
use killcord_proto::base::ids::Digest;
use killcord_proto::base::text::Plain;
use serde::Deserialize;
use serde_json::json;

use crate::exit::{Exit, Outcome};
use crate::output::{self, Output, count};
use crate::verdict;

const FILE_BYTES: u64 = 256 << 20;

pub async fn receipt(client: &Client, epoch: u64, out: Output) -> Outcome {
    let signed = client.signed_receipt(Epoch(epoch)).await?;
    let receipt = Receipt::deserialize(&signed)?;
    out.result(&signed, || {
        print(&receipt);
        output::hint("`killcord verify` checks the form that --json gives");
    });
    Ok(Exit::Done)
}

fn print(Receipt { account, key, .. }: &Receipt) {
    let verdict = &account.verdict;
    let after = |ms: Option<f64>| {
        ms.map_or("not reached".into(), |ms| format!("after {}", verdict::span(ms)))
    };
    let unconfirmed = verdict.unconfirmed.iter().map(|worker| {
        (
            "unconfirmed",
            format!("{} (#{}, {}, mode {})", worker.name, worker.serial, worker.state, worker.mode),
        )
    });
    let person = verdict
        .author
        .person
        .iter()
        .map(|it| ("person", format!("{} at {}", it.subject, it.issuer)));
    let forgotten = verdict.forgotten.iter().map(|name| ("forgotten", name.clone()));
    let activity = account
        .activity
        .map(|it| ("actions", format!("at least {} cut and {} refused since", it.cut, it.refused)));
    let stop = [
        ("placed", format!("{} {}", verdict.at, verdict.author)),
        ("id", verdict.id.to_string()),
        ("verdict", verdict::summary(verdict)),
        ("fenced", after(verdict.fenced_ms)),
        ("stopped", after(verdict.stopped_ms)),
    ];
    let proof = [
        ("ledger", format!("{}, epoch {}", verdict.ledger, verdict.epoch)),
        ("record", account.hash.to_string()),
        ("previous", account.previous.to_string()),
        ("issued", account.issued_at.to_string()),
        ("signer", key.fingerprint().to_string()),
    ];
    output::line(format_args!("Killcord receipt for {}", verdict::title(verdict)));
    output::table(
        stop.into_iter()
            .chain(person)
            .chain(verdict.lifted_by.iter().map(|resume| ("lifted", resume.clone())))
            .chain(activity)
            .chain(unconfirmed)
            .chain(forgotten)
            .chain(proof)
            .map(|(name, value)| [name.into(), value]),
    );
}

pub fn verify(file: &Path, required: Option<Digest>, out: Output) -> Outcome {
    let (name, path) =
        (file.display(), if file == Path::new("-") { Path::new("/dev/stdin") } else { file });
    let text = File::open(path)
        .and_then(|file| io::read_to_string(file.take(FILE_BYTES + 1)))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(text.len() as u64 <= FILE_BYTES, "{name} is over the limit of {FILE_BYTES} bytes");
    let verified = attest::verify(&text).map_err(|why| anyhow!("{name} does not verify: {why}"))?;
    let (key, signer) = (verified.key(), verified.key().fingerprint());
    ensure!(
        required.is_none_or(|required| required == signer || required.0 == key.0),
        "{name} was signed by {signer}, which is not the key required"
    );

    let (kind, what) = match &verified {
        Verified::Receipt(receipt) => {
            let verdict = &receipt.account.verdict;
            (
                "receipt",
                format!("a receipt for {}: {}", verdict::title(verdict), verdict::summary(verdict)),
            )
        }
        Verified::Log(seals) => ("log", extent(seals)),
    };
    out.result(&json!({"kind": kind, "holds": what, "signer": signer, "key": key}), || {
        _ = output::line(format_args!("verified {}\nsigner {signer}", Plain(&what)))
    });
    if required.is_none() {
        output::hint(
            "anybody can sign a file; --key requires the signer that `killcord status` shows",
        );
    }
    Ok(Exit::Done)
}

/// Says what a log leaves out, since each page is true by itself.
fn extent(seals: &[Seal]) -> String {
    let (first, last) = (&seals[0], &seals[seals.len() - 1]);
    let bounds = [
        first.asked.scope.as_ref().map(|scope| format!(", on {scope}")),
        (!first.token_scopes.is_empty()).then(|| {
            format!(
                ", as seen by a token limited to {}",
                killcord_proto::base::scope::list(&first.token_scopes)
            )
        }),
        first.asked.find.as_ref().map(|text| format!(", that mention {text:?}")),
        first.asked.drills.then(|| ", that are drills".into()),
        first.asked.since.as_ref().map(|since| format!(", from the last {since}")),
        first.asked.cursor.map(|before| format!(", before epoch {before}")),
        first.asked.after.map(|after| format!(", after epoch {after}")),
        last.cursor.map(|end| format!(", only as far as epoch {end}")),
    ];
    let records = count(seals.iter().map(|seal| seal.count).sum(), "record");
    format!(
        "{records} of ledger {}, as of {}{}",
        last.ledger,
        first.issued_at,
        bounds.into_iter().flatten().collect::<String>()
    )
}
