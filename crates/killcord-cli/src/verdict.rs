//! Verdicts in words. `committed`, `fenced` and `stopped` each promise something different, and
//! nothing here blurs them.

use std::time::Duration;

use killcord::{Mode, Scope};
use killcord_proto::api::{Counts, Verdict};
use killcord_proto::base::text::{Plain, some_of};
use killcord_proto::base::time::format_duration;
use killcord_proto::store::recovery::LOST_ROSTER;
use killcord_proto::store::roster::Presence;
use killcord_proto::store::verdict::{VerdictKind, VerdictState, WorkerState};

use crate::exit::Exit;
use crate::output::{self, count};

const NAMES_AFTER_A_STOP: usize = 20;

/// Such as `stop 12 on prod/billing`.
pub fn title(verdict: &Verdict) -> String {
    match verdict.kind {
        VerdictKind::Token => {
            format!("change {} to the token {}", verdict.epoch, Plain(&verdict.id))
        }
        VerdictKind::Budget => format!("budget {} at epoch {}", Plain(&verdict.id), verdict.epoch),
        kind if let Some(name) = &verdict.worker => {
            format!("{kind} {} on the worker {}", verdict.epoch, Plain(name))
        }
        kind => format!("{kind} {} on {}", verdict.epoch, scope(&verdict.scope)),
    }
}

/// The root and a scope that is named after it must never read alike.
pub fn scope(scope: &Scope) -> &str {
    match scope.as_str() {
        _ if scope.is_root() => "everything (all scopes)",
        "everything" => "the one scope named \"everything\"",
        name => name,
    }
}

pub fn span(ms: f64) -> String {
    format_duration(Duration::try_from_secs_f64(ms / 1e3).unwrap_or_default())
}

pub fn counts(verdict: &Verdict) -> String {
    let Verdict { counts, observers, .. } = *verdict;
    let others = unconfirmed(&Counts { waiting: counts.waiting - observers, ..counts });
    match observers {
        0 => format!("{} of {} confirmed{others}", counts.stopped, count(counts.total(), "worker")),
        _ => format!(
            "{} of {} stopped{others}; {}",
            counts.stopped,
            counts.total() - observers,
            going_on(observers)
        ),
    }
}

pub fn going_on(observers: usize) -> String {
    format!("{} {} on", count(observers, "observer"), if observers == 1 { "goes" } else { "go" })
}

fn unconfirmed(counts: &Counts) -> String {
    let others =
        [(counts.draining, "draining"), (counts.lapsed, "lapsed"), (counts.waiting, "waiting")];
    let others = others.into_iter().filter(|(number, _)| *number > 0);
    others.map(|(number, state)| format!(", {number} {state}")).collect()
}

/// The roster's states, in the words of a verdict.
pub fn presence(presence: Presence) -> &'static str {
    match presence {
        Presence::Open => "open",
        Presence::Closed => "lapsing",
        Presence::Lost => "lapsed",
    }
}

/// Takes workers' names, each with how long it can be held.
pub fn warn_of_hold_limits<'a>(workers: impl Iterator<Item = (&'a String, Option<u64>)>) {
    let limited: Vec<_> = workers.filter_map(|(name, limit)| Some((name, limit?))).collect();
    if let Some(shortest) = limited.iter().map(|(_, limit)| *limit).min() {
        output::line(format_args!(
            "WARNING: a pause or an outage of {} may kill {} with a liveness probe: {}",
            span(shortest as f64),
            count(limited.len(), "pod"),
            Plain(&some_of(limited.iter().map(|(name, _)| name)))
        ));
    }
}

/// Such as `fenced after 6.3s; 49 of 50 workers confirmed, 1 lapsed`.
pub fn summary(verdict: &Verdict) -> String {
    if verdict.kind == VerdictKind::Drill {
        // Nothing was stopped, so it takes none of those three words.
        let (answered, total) = (verdict.counts.stopped, verdict.counts.total());
        let last = verdict
            .last_answer_ms
            .map(|ms| format!(", the last after {}", span(ms)))
            .unwrap_or_default();
        let trouble = if verdict.troubles.is_empty() { "" } else { "; some report trouble" };
        let others = unconfirmed(&verdict.counts) + trouble;
        return format!("{answered} of {} answered{last}{others}", count(total, "worker"));
    }
    if verdict.kind == VerdictKind::Budget {
        let proved =
            if verdict.state == VerdictState::Committed { "committed" } else { "in force" };
        return format!("{proved}; {}", counts(verdict));
    }
    let after = verdict
        .stopped_ms
        .or(verdict.fenced_ms)
        .map(|ms| format!(" after {}", span(ms)))
        .unwrap_or_default();
    let forgotten = match verdict.forgotten.len() {
        0 => String::new(),
        number => format!(" ({number} only by being forgotten)"),
    };
    let lifted = if verdict.lifted { "; since lifted" } else { "" };
    let proved = match verdict.state {
        // It is true of no work at all, and would be read as true of the work that was meant.
        VerdictState::Stopped if verdict.matched_nothing() => "warning: matched nothing".into(),
        state if verdict.matched_nothing() => format!("warning: matched nothing; {state}{after}"),
        state => format!("{state}{after}"),
    };
    let since = match verdict.observers_since {
        0 => String::new(),
        number => format!("; of those that joined since, {}", going_on(number)),
    };
    format!("{proved}; {}{forgotten}{since}{lifted}", counts(verdict))
}

/// The verdict in one line, then who is unconfirmed.
pub fn print(verdict: &Verdict, all_names: bool) {
    output::line(format_args!("{}: {}", title(verdict), summary(verdict)));
    let shown = if all_names {
        verdict.unconfirmed.len()
    } else {
        verdict.unconfirmed.len().min(NAMES_AFTER_A_STOP)
    };
    output::table(verdict.unconfirmed[..shown].iter().map(|worker| {
        let meaning = match worker.state {
            _ if verdict.kind == VerdictKind::Drill => "no answer",
            WorkerState::Lapsed if verdict.kind == VerdictKind::Budget => {
                "no answer; it can start nothing until it has heard"
            }
            _ if worker.mode == Mode::Observe => "it only observes, and goes on",
            WorkerState::Waiting if worker.name == LOST_ROSTER => {
                "no answer; workers that only the lost records knew may still start work"
            }
            WorkerState::Waiting if worker.mode == Mode::FailOpen => {
                "no answer; it fails open, so it may still start work"
            }
            WorkerState::Waiting if worker.grace_ms > 0 && worker.note.is_some() => {
                "it has a grace, and may still work"
            }
            WorkerState::Waiting => "no answer yet, and may still start work",
            WorkerState::Lapsed => "no answer; it can start nothing, but may be in mid-action",
            WorkerState::Draining | WorkerState::Stopped => {
                "it can start nothing, but has work running"
            }
        };
        let note = worker.note.as_ref().map(|note| format!(": {note}")).unwrap_or_default();
        [
            worker.state.to_string(),
            worker.name.clone(),
            format!("#{}", worker.serial),
            format!("{meaning}{note}"),
        ]
    }));
    let unnamed = verdict.counts.total() - verdict.counts.stopped - shown;
    if unnamed > 0 {
        output::line(format_args!("  and {unnamed} more"));
    }
    for line in lifting(verdict) {
        output::line(format_args!("  {line}"));
    }
    for trouble in &verdict.troubles {
        output::line(format_args!("  trouble  {}", Plain(trouble)));
    }
    if !verdict.forgotten.is_empty() {
        output::line(format_args!("  forgotten: {}", Plain(&some_of(verdict.forgotten.iter()))));
    }
}

/// How it was lifted, or how it will be unless that is by any one operator.
pub fn lifting(verdict: &Verdict) -> impl Iterator<Item = String> {
    let locked = verdict.locked.then(|| "locked: it takes two people to lift it".into());
    let timed = verdict.lifts_at.map(|at| format!("it lifts itself at about {at}"));
    let asked = verdict.asked.iter().map(|author| format!("its resume is asked for {author}"));
    let lifted = verdict.lifted_by.iter().map(|resume| format!("lifted at {}", Plain(resume)));
    locked.into_iter().chain(timed).chain(asked).chain(lifted)
}

pub fn exit(verdict: &Verdict, allow_unmatched: bool) -> Exit {
    match verdict.state {
        VerdictState::Stopped if verdict.matched || allow_unmatched => Exit::Done,
        VerdictState::Stopped => Exit::Unmatched,
        VerdictState::Fenced => Exit::Fenced,
        VerdictState::Committed => Exit::Committed,
    }
}

/// What to do about the unconfirmed.
pub fn advise(verdict: &Verdict) {
    let (Counts { waiting, lapsed, draining, .. }, epoch) = (verdict.counts, verdict.epoch);
    if verdict.observers > 0 {
        output::warning(format_args!(
            "{} does not bind observers; to stop their work, end them, or restart them in the mode enforce",
            title(verdict)
        ));
    }
    if verdict.is_final() {
        return;
    }
    let waiting = waiting - verdict.observers;
    if waiting > 0 {
        output::warning(format_args!(
            "{} is committed, but {} may still start work",
            title(verdict),
            count(waiting, "worker")
        ));
    }
    if waiting > verdict.failing_open {
        let left = format_duration(Duration::from_millis(verdict.leases_end_ms));
        output::hint(format_args!(
            "their leases end within {left}, if a controller is up to see it"
        ));
    }
    if verdict.failing_open > 0 {
        output::hint(
            "time does not stop a worker that fails open. Reach it or end it; once you know that it is dead, `killcord forget NAME` counts it as stopped",
        );
    }
    if draining > 0 && verdict.kind == VerdictKind::Pause {
        output::hint(
            "a pause cancels nothing, so a draining worker is finishing its work, or waiting for a stream that a gateway holds until the resume. A stop would cancel that work",
        );
    } else if draining > 0 {
        output::hint("a draining worker confirms when the work named has ended");
    }
    if lapsed > 0 {
        output::hint(format_args!(
            "a lapsed worker confirms if it reconnects. Once you know that it is dead, \
             `killcord forget NAME --epoch {epoch}` counts it as stopped"
        ));
    }
    output::hint(format_args!("`killcord status --epoch {epoch}` shows the verdict as it rises"));
}
