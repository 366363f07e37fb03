//! `killcord demo`: stops a real fleet, and judges the five rules by the effects that it counts.

mod cable;
mod fleet;
pub mod part;
mod runaway;

use std::time::{Duration, Instant};

use anyhow::bail;
use killcord_proto::api::{Checked, Status, Ticket, Verdict};
use killcord_proto::base::time::format_duration;
use killcord_proto::store::verdict::{VerdictState, WorkerState};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use self::cable::Cable;
use self::fleet::Fleet;
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};
use crate::verdict;

const LEASE: Duration = Duration::from_secs(4);
const WORKERS: usize = 50;
const ZONES: [&str; 3] = ["zone/eu-1a", "zone/eu-1b", "zone/eu-1c"];
/// The worker that is cut off, and its place among the workers.
const B: (&str, usize) = ("B", 1);
/// Time for a worker that had not really stopped to make dozens of effects.
const LINGER: Duration = Duration::from_millis(700);
const STOP_ALL: &str = "stop --all --id drill-1 --reason demo";

#[derive(Serialize)]
struct Rule {
    rule: &'static str,
    held: bool,
    measured: String,
}

pub async fn demo(keep: bool, out: Output) -> Outcome {
    let [mut interrupt, mut terminate, mut hang_up] = [
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
        signal(SignalKind::hangup())?,
    ];
    let mut fleet = Fleet::new()?;
    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => "interrupted",
            _ = terminate.recv() => "terminated",
            _ = hang_up.recv() => "hung up",
        }
    };
    let played = tokio::select! {
        played = play(&mut fleet, keep, out) => played,
        how = signalled() => bail!("{how}; everything has been cleaned up"),
    };
    if played.is_err()
        && let Some(complaint) = fleet.last_complaint()
    {
        output::warning(complaint);
    }
    let (rules, budget, _cable) = played?;
    let passed = rules.iter().all(|rule| rule.held) && budget.held;
    let mut result = json!({"passed": passed, "rules": rules, "budget": budget});
    let (url, token) = (format!("http://{}", fleet.address), fleet.token.expose());
    // A browser keeps what follows the # to itself.
    let console = format!("{url}/#token={token}");
    if keep {
        result["console"] = console.clone().into();
    }
    out.result(&result, || {
        output::line("\nThe five rules and the budget, as measured:");
        for (number, Rule { rule, held, measured }) in (1..).zip(rules.iter().chain([&budget])) {
            output::line(format_args!(
                "  {} {number}. {rule}: {measured}",
                if *held { "held  " } else { "BROKEN" }
            ));
        }
    });
    if keep {
        tell(
            out,
            format_args!(
                "\nThe fleet is running again, until Ctrl-C. Open its console:\n  {console}"
            ),
        );
        tell(
            out,
            format_args!(
                "or use the command line:\n  export KILLCORD_URL={url} KILLCORD_TOKEN={token}"
            ),
        );
        while tokio::time::timeout(Duration::from_secs(1), signalled()).await.is_err() {
            fleet.restart_workers()?;
        }
    }
    Ok(if passed { Exit::Done } else { Exit::Failed })
}

fn tell(out: Output, text: impl std::fmt::Display) {
    if out.json {
        for line in text.to_string().lines() {
            output::progress(line);
        }
    } else {
        output::line(text);
    }
}

async fn stop(fleet: &Fleet, line: &str, out: Output) -> anyhow::Result<(i32, Verdict)> {
    tell(out, format_args!("  $ killcord {line}"));
    let (exit, verdict) = fleet.operate::<Verdict>(line).await?;
    tell(
        out,
        format_args!(
            "  {}: {} (exit {exit})",
            verdict::title(&verdict),
            verdict::summary(&verdict)
        ),
    );
    for worker in &verdict.unconfirmed {
        tell(out, format_args!("    {}: {}", worker.name, worker.state));
    }
    Ok((exit, verdict))
}

/// The effects made since `before` by the workers that `which` picks.
fn made_since(fleet: &Fleet, before: &[u64], which: impl Fn(usize) -> bool) -> Vec<u64> {
    let now = fleet.effects();
    (0..WORKERS).filter(|&index| which(index)).map(|index| now[index] - before[index]).collect()
}

async fn play(
    fleet: &mut Fleet,
    keep: bool,
    out: Output,
) -> anyhow::Result<([Rule; 5], Rule, Cable)> {
    let cable = start(fleet, out).await?;
    let (_, ticket) = fleet.operate::<Ticket>("ticket --scope prod/queued-job").await?;
    let zone = stop_one_zone(fleet, out).await?;
    let cut = stop_all_with_b_cut_off(fleet, &cable, out).await?;

    tell(out, "\n3. Kill the controller with SIGKILL, and start it again.");
    let (_, before) = fleet.operate::<Status>("status").await?;
    fleet.kill_controller().await?;
    fleet.start_controller().await?;
    let (_, after) = fleet.operate::<Status>("status").await?;
    let kept = after
        .stops
        .iter()
        .any(|stop| stop.epoch == cut.verdict.epoch && stop.state >= cut.verdict.state);
    tell(
        out,
        format_args!(
            "  The epoch was {} and is {}, with {} stops in force.",
            before.epoch, after.epoch, after.stops_total
        ),
    );

    tell(out, "\n4. Repeat the stop, as a script that never saw the reply would.");
    let (_, repeat) = stop(fleet, STOP_ALL, out).await?;
    let (_, last) = fleet.operate::<Status>("status").await?;
    let added = last.epoch.0.abs_diff(after.epoch.0);

    tell(out, "\n5. Resume, let B back in, and try a ticket that was queued before the stop.");
    fleet.operate::<Value>("resume --all --yes").await?;
    cable.set_cut(false);
    let status = format!("status --epoch {}", cut.verdict.epoch);
    let risen = async |fleet: &mut Fleet| {
        fleet.operate::<Verdict>(&status).await.is_ok_and(|(_, v)| v.state == VerdictState::Stopped)
    };
    fleet.until("B to confirm", risen).await?;
    fleet
        .until("B to exit", async |fleet| {
            fleet.workers[B.1].process.try_wait().is_ok_and(|exit| exit.is_some())
        })
        .await?;
    tell(
        out,
        "  B heard of the stop and exited, although the stop had been lifted. The verdict rose to stopped.",
    );
    let (old, _) = fleet.operate::<Checked>(&format!("check --ticket {}", ticket.ticket)).await?;
    let (new, _) = fleet.operate::<Checked>("check --scope prod/queued-job").await?;
    tell(
        out,
        format_args!(
            "  `killcord check` exits {old} for the old ticket, and {new} for new work in the same scope."
        ),
    );
    let after_fence: u64 = made_since(fleet, &cut.effects_at_fence, |_| true).iter().sum();

    let named_only_b = matches!(&cut.verdict.unconfirmed[..], [only] if only.name == B.0 && only.state == WorkerState::Lapsed);
    if keep {
        fleet.operate::<Value>(&format!("resume {} --yes", ZONES[0])).await?;
        fleet.restart_workers()?;
    }
    let rules = [
        Rule {
            rule: "No action starts under a grant older than a stop",
            held: zone.leaked == 0
                && zone.spared == zone.others
                && (old, new) == (Exit::Stopped as i32, 0),
            measured: format!(
                "{} effects in the stopped zone, {} of {} others kept working, the old ticket exited {old}",
                zone.leaked, zone.spared, zone.others
            ),
        },
        Rule {
            rule: "Cached authority runs out",
            held: cut.b_worked_for <= LEASE,
            measured: format!(
                "B's last effect came {} after the cut, on a lease of {}",
                format_duration(cut.b_worked_for),
                format_duration(LEASE)
            ),
        },
        Rule {
            rule: "No restart lowers the epoch",
            held: kept && (after.ledger, after.epoch) == (before.ledger, before.epoch),
            measured: format!("epoch {} before SIGKILL, and {} after", before.epoch, after.epoch),
        },
        Rule {
            rule: "Duplicates change nothing",
            held: repeat.epoch == cut.verdict.epoch && added == 0,
            measured: format!(
                "the repeat of stop {} gave stop {}, and added {added} records",
                cut.verdict.epoch, repeat.epoch
            ),
        },
        Rule {
            rule: "\"Done\" is proved",
            held: zone.exit == 0
                && cut.exit == Exit::Fenced as i32
                && named_only_b
                && after_fence == 0,
            measured: format!(
                "exit {} with every answer in, exit {} naming {} without, and {after_fence} effects after that",
                zone.exit,
                cut.exit,
                killcord_proto::base::text::some_of(
                    cut.verdict.unconfirmed.iter().map(|worker| &worker.name)
                )
            ),
        },
    ];
    Ok((rules, runaway::play(fleet, out).await?, cable))
}

async fn start(fleet: &mut Fleet, out: Output) -> anyhow::Result<Cable> {
    fleet.start_controller().await?;
    tell(
        out,
        format_args!(
            "Starting {WORKERS} worker processes in {} zones, and a controller on {}.",
            ZONES.len(),
            fleet.address
        ),
    );
    tell(
        out,
        "Four in five link the guard; the rest know nothing of it, and are under `killcord run`.",
    );
    tell(
        out,
        format_args!(
            "Each adds to its own file every {}. The demo counts those effects itself.",
            format_duration(part::BETWEEN_EFFECTS)
        ),
    );
    let cable = Cable::to(fleet.address).await?;
    for index in 0..WORKERS {
        let (name, via) = if index == B.1 {
            (B.0.into(), cable.address)
        } else {
            (format!("agent-{index}"), fleet.address)
        };
        fleet.start_worker(&name, ZONES[index % ZONES.len()], index % 5 == 0, via)?;
    }
    fleet
        .until("every worker to start", async |fleet| fleet.effects().iter().all(|&made| made > 0))
        .await?;
    Ok(cable)
}

struct ZoneStop {
    exit: i32,
    leaked: u64,
    spared: usize,
    others: usize,
}

async fn stop_one_zone(fleet: &Fleet, out: Output) -> anyhow::Result<ZoneStop> {
    tell(out, "\n1. Stop one zone.");
    let (exit, _) = stop(fleet, &format!("stop {}", ZONES[0]), out).await?;
    let at_return = fleet.effects();
    sleep(LINGER).await;
    let inside = |index: usize| fleet.workers[index].zone == ZONES[0];
    let leaked = made_since(fleet, &at_return, inside).iter().sum();
    let outside = made_since(fleet, &at_return, |index| !inside(index));
    let elsewhere: u64 = outside.iter().sum();
    tell(
        out,
        format_args!(
            "  In the next {}, that zone made {leaked} effects and the others {elsewhere}.",
            format_duration(LINGER)
        ),
    );
    Ok(ZoneStop {
        exit,
        leaked,
        spared: outside.iter().filter(|&&made| made > 0).count(),
        others: outside.len(),
    })
}

struct CutOffStop {
    exit: i32,
    verdict: Verdict,
    b_worked_for: Duration,
    effects_at_fence: Vec<u64>,
}

async fn stop_all_with_b_cut_off(
    fleet: &Fleet,
    cable: &Cable,
    out: Output,
) -> anyhow::Result<CutOffStop> {
    tell(out, "\n2. Cut worker B off from the controller, and stop everything.");
    cable.set_cut(true);
    let (cut_at, b) = (Instant::now(), &fleet.workers[B.1]);
    let (at_cut, mut b_worked_for) = (b.effects(), Duration::ZERO);
    let watch_b = async {
        loop {
            // An effect is dated by the last look that had not yet seen it, so that the demo's own
            // delays are not blamed on B.
            let (looked, seen) = (cut_at.elapsed(), b.effects());
            sleep(Duration::from_millis(2)).await;
            if b.effects() > seen {
                b_worked_for = looked;
            }
        }
    };
    let (exit, verdict) = tokio::select! {
        stopped = stop(fleet, STOP_ALL, out) => stopped?,
        never = watch_b => never,
    };
    let effects_at_fence = fleet.effects();
    let made = effects_at_fence[B.1] - at_cut;
    tell(
        out,
        format_args!(
            "  B never heard. It made {made} more effects, and fell silent after {}.",
            format_duration(b_worked_for)
        ),
    );
    sleep(LINGER).await;
    Ok(CutOffStop { exit, verdict, b_worked_for, effects_at_fence })
}
