//! What a seed has reached. A batch that never reaches something has not tested it.

use killcord_proto::store::budgets::Warning;
use killcord_proto::store::proof::ProvedBy;
use killcord_proto::store::record::Event as Recorded;
use killcord_proto::store::roster::{Entry, Presence};
use killcord_proto::store::rows::Row;
use killcord_proto::store::verdict::VerdictState;
use killcord_proto::wire::ToController;
use killcord_sim::event::Event;

use super::Storm;

#[cfg(test)]
pub const MUST_REACH: &[&str] = &[
    "fault: message lost",
    "fault: message doubled",
    "fault: message delayed and reordered",
    "fault: one-way partition",
    "fault: a keeper's pipe read late",
    "fault: worker crashed",
    "fault: worker paused",
    "fault: worker replaced while still running",
    "fault: controller crashed",
    "fault: controller paused",
    "fault: controller cut off from the store",
    "fault: replica stuck on old data",
    "fault: barrier failed",
    "fault: write of unknown outcome, lost",
    "fault: write of unknown outcome, saved",
    "fault: boot clock 10% fast or slow",
    "fault: wall clock 10 s out",
    "fault: store rolled back",
    "fault: backup restored",
    "message: a view of several frames",
    "message: a goodbye said for another",
    "message: a supervisor answers for its frozen guards",
    "operator: an alert fires",
    "operator: forgets a worker that is alive",
    "record: budget set",
    "record: budget reset",
    "record: budget removed",
    "record: budget nearly spent",
    "record: budget spent",
    "record: budget tied up",
    "record: trip",
    "row: allowance asked back",
    "row: allowance lost",
    "row: budget held",
    "row: a window that a wrong clock opened is timed",
    "record: drill",
    "record: forget, by time",
    "record: forget, on an operator's word",
    "record: halt",
    "record: old secret ended",
    "record: pause",
    "record: recover",
    "record: resume",
    "record: stop",
    "record: stop, by name",
    "record: pause, by name",
    "record: token created",
    "record: token revoked",
    "record: token rotated",
    "record: upgrade",
    "role: a gateway acts for an agent",
    "role: a guard inside a tree",
    "message: a bundle for several pods",
    "fault: a node's agent restarted",
    "work: pod ends",
    "work: pod asks to be released",
    "work: pod lives again",
    "record: issuer set",
    "record: issuer removed",
    "record: resume, by two people",
    "record: resume, by an admin's override",
    "record: resume asked for",
    "record: rule set",
    "record: rule removed",
    "record: signed in",
    "record: token expiring",
    "record: token expired",
    "record: timed pause ended",
    "role: a guard that does not understand pauses",
    "row: a forget that takes several writes",
    "row: archive",
    "row: archive, with a worker lapsed",
    "row: late answer",
    "row: late answer, still draining",
    "row: late goodbye",
    "row: late word of an operator",
    "verdict: committed",
    "verdict: fenced, with a worker lapsed",
    "verdict: committed, with an observer",
    "verdict: committed, with a lost worker that fails open",
    "work: goes on without a lease",
    "verdict: fenced, with a worker draining",
    "verdict: stopped",
    "verdict: stopped, with a worker forgotten",
    "work: goodbye",
    "work: handed elsewhere",
    "work: stream held by a gateway",
    "work: ticket redeemed after a minute",
    "work: tree given a grace",
    "work: tree suspended",
    "work: worker lapsed",
];

/// No catch-all, so that a new kind of record has to be named here, and so reached.
fn name(event: &Recorded) -> &'static str {
    match event {
        Recorded::Stop { worker: Some(_), .. } => "record: stop, by name",
        Recorded::Pause { worker: Some(_), .. } => "record: pause, by name",
        Recorded::Stop { .. } => "record: stop",
        Recorded::Pause { .. } => "record: pause",
        Recorded::Resume { overridden: true, .. } => "record: resume, by an admin's override",
        Recorded::Resume { asked_by, .. } if !asked_by.is_empty() => {
            "record: resume, by two people"
        }
        Recorded::Resume { .. } => "record: resume",
        Recorded::ResumeAsked { .. } => "record: resume asked for",
        Recorded::RuleSet { .. } => "record: rule set",
        Recorded::RuleRemoved { .. } => "record: rule removed",
        Recorded::SignedIn { .. } => "record: signed in",
        Recorded::TokenExpiring { .. } => "record: token expiring",
        Recorded::Drill { .. } => "record: drill",
        Recorded::TokenCreated { .. } => "record: token created",
        Recorded::TokenRotated { .. } => "record: token rotated",
        Recorded::OldSecretEnded { .. } => "record: old secret ended",
        Recorded::TokenRevoked { .. } => "record: token revoked",
        Recorded::Forget { automatic: true, .. } => "record: forget, by time",
        Recorded::Forget { automatic: false, .. } => "record: forget, on an operator's word",
        Recorded::Recover { .. } => "record: recover",
        Recorded::IssuerSet { .. } => "record: issuer set",
        Recorded::IssuerRemoved { .. } => "record: issuer removed",
        Recorded::Upgrade { .. } => "record: upgrade",
        Recorded::BudgetSet { .. } => "record: budget set",
        Recorded::BudgetReset { .. } => "record: budget reset",
        Recorded::BudgetRemoved { .. } => "record: budget removed",
        Recorded::BudgetWarning { warning, .. } => match warning {
            Warning::NearlySpent => "record: budget nearly spent",
            Warning::Spent => "record: budget spent",
            Warning::TiedUp => "record: budget tied up",
            Warning::LostHistory => "row: budget held",
        },
    }
}

fn row_name(row: &Row) -> Option<&'static str> {
    Some(match row {
        Row::Halt(_) => "record: halt",
        Row::Record(record)
            if record.restriction().is_some() && record.author.budgets_name().is_some() =>
        {
            "record: trip"
        }
        Row::Record(record) if *record.author.by == *"(controller)" => match record.event {
            Recorded::Resume { .. } => "record: timed pause ended",
            Recorded::TokenRevoked { .. } => "record: token expired",
            _ => return None,
        },
        Row::Allowance(it) if it.lost => "row: allowance lost",
        Row::Allowance(it) if it.asked_back => "row: allowance asked back",
        Row::Budget(it) if it.held => "row: budget held",
        Row::Budget(it) if it.eighths > 0 => "row: a window that a wrong clock opened is timed",
        Row::Archive(archive) if archive.lapsed.is_empty() => "row: archive",
        Row::Archive(_) => "row: archive, with a worker lapsed",
        Row::LateProof(late) => match late.by {
            ProvedBy::Answer if late.proof.draining.is_empty() => "row: late answer",
            ProvedBy::Answer => "row: late answer, still draining",
            ProvedBy::Goodbye => "row: late goodbye",
            ProvedBy::Forgetting(_) => "row: late word of an operator",
        },
        _ => return None,
    })
}

impl Storm<'_> {
    pub(super) fn reach(&mut self, what: &'static str) {
        self.reached.insert(what);
    }

    pub(super) fn reach_if(&mut self, reached: bool, what: &'static str) {
        if reached {
            self.reach(what);
        }
    }

    pub(super) fn note_delivery(&mut self, event: &Event) {
        self.note(|| event.to_string());
        match event {
            Event::Write(_, previous, write) if *previous == self.world.store.head => {
                self.reached.extend(write.records().map(|record| name(&record.event)));
                self.reached.extend(write.rows().filter_map(row_name));
                let forgets = write
                    .records()
                    .any(|it| matches!(it.event, Recorded::Forget { automatic: false, .. }));
                let keeps = write.rows().any(|row| matches!(row, Row::Entry(_)));
                self.reach_if(forgets && keeps, "row: a forget that takes several writes");
            }
            Event::Bundle(_, messages) => {
                self.reach_if(messages.len() > 1, "message: a bundle for several pods");
                let is_release = |it: &ToController| matches!(it, ToController::Release { .. });
                self.reach_if(messages.iter().any(is_release), "work: pod asks to be released");
            }
            Event::CaughtUp(..) => self.reach("message: a view of several frames"),
            Event::ToController(_, ToController::Goodbye { witnessed: true, .. }) => {
                self.reach("message: a goodbye said for another");
            }
            Event::ToController(_, ToController::Answer { answer, .. })
                if answer.frozen.is_some() =>
            {
                self.reach("message: a supervisor answers for its frozen guards");
            }
            _ => {}
        }
    }

    pub(super) fn note_verdicts(&mut self) {
        let mut seen = Vec::new();
        for verdict in self.world.store.verdicts() {
            let is_lost = |it: &Entry| {
                it.presence == Presence::Lost && verdict.failing_open.contains(it.serial)
            };
            if self.world.store.entries().any(is_lost) {
                seen.push("verdict: committed, with a lost worker that fails open");
            }
            if !verdict.observers.is_empty() {
                seen.push("verdict: committed, with an observer");
            }

            seen.push(match verdict.state() {
                VerdictState::Committed => "verdict: committed",
                VerdictState::Fenced if verdict.draining.is_empty() => {
                    "verdict: fenced, with a worker lapsed"
                }
                VerdictState::Fenced => "verdict: fenced, with a worker draining",
                VerdictState::Stopped if verdict.forgotten.is_empty() => "verdict: stopped",
                VerdictState::Stopped => "verdict: stopped, with a worker forgotten",
            });
        }
        self.reached.extend(seen);
    }
}
