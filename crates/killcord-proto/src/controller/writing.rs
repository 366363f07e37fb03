//! A write's path: drafting it, hearing how it ended, and applying it once it is committed.

use std::sync::Arc;

use super::barriers::Waiter;
use super::commands::{self, Command, Decision, Outcome, Request};
use super::contributors::{Commit, Contributor};
use super::draft::Draft;
use super::roster_requests::RosterRequest;
use super::shares::Budget;
use super::writer::{Origin, Queued, Writer};
use super::{Controller, Output, RequestId};

use crate::base::problem::{Code, Problem};

use crate::base::time::{BootTime, Now, millis};
use crate::store::damage::Damage;

use crate::store::rows::{Change, Row, Write, Written};

/// What has become of the commands that were taken for a draft.
#[derive(Default)]
struct Decided {
    drafted: Vec<(Queued, Outcome)>,
    /// They need no write.
    answered: Vec<(Queued, Result<Outcome, Problem>)>,
}

impl Controller {
    /// Where a stop, and every other command, comes in.
    pub fn on_command(&mut self, id: RequestId, request: Request, now: BootTime) {
        if let Some(problem) = self.damaged() {
            return self.respond(Origin::Request(id), Err(problem));
        }
        // Those who may not stop must not be able to fill the queue of those who may.
        if let (Command::Restrict { target, .. }, Ok(caller)) =
            (&request.command, self.state.caller(request.credential))
            && let Err(forbidden) = target
                .resolve(caller)
                .and_then(|_| self.state.require_format(request.command.format()))
        {
            return self.respond(Origin::Request(id), Err(forbidden));
        }
        if let Err(full) =
            self.writer.push(Queued::new(id, request, &self.state, &self.config, now))
        {
            self.respond(Origin::Request(id), Err(full));
        }
    }

    pub(super) fn write_at(&self) -> BootTime {
        if self.damage.is_some() {
            return BootTime::NEVER;
        }
        let is_urgent = self.unsaved_halt.is_some()
            || self.state.counters.max_lease_ms < millis(self.config.max_lease);
        let due = if is_urgent { BootTime::AT_ONCE } else { self.contributors.due_at() };
        due.min(self.writer.commands_at()).max(self.writer.free_at(self.state.revision))
    }

    pub(super) fn begin_write(&mut self, now: Now) {
        let clock = self.contributors.deadlines.clock(now.boot);
        let mut draft = Draft::new(&self.state, &self.config, now, clock);
        draft.may_seal = !self.writer.was_sealed || now.boot < self.contributors.due_at();
        // A halt goes alone: nothing more may be decided from a state that has lost history.
        if let Some(head) = self.unsaved_halt {
            draft.change(Change::Put(Row::Halt(head.into())));
            draft.sealed = true;
        }
        // Commands come before changes to the roster, so that a stop waits for the roster as stored.
        let Decided { drafted, answered } = decide_commands(&mut self.writer, &mut draft);
        if !draft.sealed {
            // Stored from the start, so that every backup says how long a lease may have been.
            draft.counters.max_lease_ms =
                draft.counters.max_lease_ms.max(millis(self.config.max_lease));
            self.contributors.contribute(&mut draft);
        }
        self.writer.was_sealed = draft.sealed;
        draft.settle_departures();
        // These two look at the verdicts as everything above has left them.
        self.contributors.judge.stamp(&mut draft);
        draft.end_settled_drills();
        let changes = draft.finish();

        for (queued, answer) in answered {
            self.answer_without_write(queued, answer, now.boot);
        }
        if changes.is_empty() {
            self.contributors.judge.on_draft_ended(true);
            self.serve_statements(now);
            return self.serve_roster_requests(now.boot);
        }
        let write = Arc::new(Write { revision: self.state.revision.next(), changes });
        self.writer.begin(write.clone(), drafted, now.boot);
        self.outputs.push_back(Output::Write(write));
    }

    /// A write proves that its state was current. An answer without one needs a barrier.
    fn answer_without_write(
        &mut self,
        queued: Queued,
        answer: Result<Outcome, Problem>,
        now: BootTime,
    ) {
        if queued.origin != Origin::Unsaved && !queued.is_fresh && !queued.has_expired(now) {
            return self.barriers.wait(Waiter::Command(queued.into()));
        }
        self.writer.finish(&queued);
        self.respond(queued.origin, answer);
    }

    /// Rule 3: only from here does anybody hear of what the write holds.
    pub fn on_write_ended(&mut self, mut outcome: Written, now: Now) {
        let in_flight = self.writer.take_in_flight();
        if in_flight.is_outdated {
            outcome = Written::Unknown("the controller reloaded its state meanwhile".into());
        }
        self.contributors.judge.on_draft_ended(outcome == Written::Committed);
        match outcome {
            Written::Committed => {
                for (queued, _) in &in_flight.commands {
                    self.writer.finish(queued);
                }
                self.on_committed(&in_flight.write, now);
                for (queued, outcome) in in_flight.commands {
                    self.respond(queued.origin, Ok(outcome));
                }
            }
            Written::Conflict => {
                self.writer.on_conflict(in_flight);
            }
            Written::Unknown(cause) => {
                let problem = Code::Unavailable.because(format!(
                    "the write was not confirmed, and may yet take effect: {cause}"
                ));
                for sender in self.writer.on_unknown_outcome(in_flight, now.boot) {
                    self.respond(sender, Err(problem.clone()));
                }
                self.refuse_roster_requests(&problem);
            }
        }
    }

    fn on_damage(&mut self, damage: Damage) {
        self.damage = Some(damage.clone());
        self.outputs.push_back(Output::Damaged(damage));
        let problem = self.damaged().expect("it has just been set");
        for waiter in self.barriers.abandon() {
            self.refuse_waiter(waiter, &problem);
        }
        self.refuse_roster_requests(&problem);
    }

    fn refuse_roster_requests(&mut self, problem: &Problem) {
        for request in self.contributors.roster_requests.take_all() {
            match request {
                RosterRequest::Renewal(pending) => self.refuse_renewal(&pending, problem.clone()),
                RosterRequest::Goodbye(goodbye) => self.drop_goodbye(goodbye),
            }
        }
    }

    /// Applies a committed write, whoever made it. They must come in order; a repeat is ignored.
    pub fn on_committed(&mut self, write: &Write, now: Now) {
        if write.revision <= self.state.revision || self.damage.is_some() {
            return;
        }
        let (ledger_before, tip_before) = (self.state.ledger_id(), self.state.ledger.tip().epoch);
        if let Err(damage) = self.state.apply(write) {
            return self.on_damage(damage);
        }
        if self.state.ledger_id() != ledger_before {
            self.sessions.unsubscribe_all();
        }
        if self.unsaved_halt.is_some_and(|head| self.state.accounts_for_loss_of(&head)) {
            self.unsaved_halt = None;
        }
        self.contributors.on_committed(&Commit {
            changes: &write.changes,
            state: &self.state,
            config: &self.config,
            sessions: &self.sessions,
            began_here: self.writer.began(write),
            now,
        });

        self.queue_pushes(tip_before);
        self.serve_budgets(write, now);
        self.outputs.extend(write.records().cloned().map(Output::Appended));
        self.outputs.extend(write.verdicts().map(|verdict| Output::VerdictChanged(verdict.epoch)));

        if write.rows().any(|row| matches!(row, Row::LateProof(_))) {
            self.outputs.push_back(Output::AnyVerdictChanged);
        }
        self.serve_roster_requests(now.boot);
        self.serve_released(now.boot);
    }

    fn serve_roster_requests(&mut self, now: BootTime) {
        let first = self.contributors.roster_requests.take_first();
        let rest = self.contributors.roster_requests.len();
        for request in first {
            match request {
                RosterRequest::Renewal(pending) => self.serve_renewal(pending, None, now),
                RosterRequest::Goodbye(goodbye) => self.serve_goodbye(goodbye),
            }
        }
        let requests = &mut self.contributors.roster_requests;
        requests.move_to_front(requests.len() - rest);
    }
}

fn decide_commands(writer: &mut Writer, draft: &mut Draft) -> Decided {
    let (mut decided, mut deferred) = (Decided::default(), Vec::new());
    let (mut budget, now) = (Budget::new(draft.config), draft.now.boot);
    for taken in 0..draft.config.slice {
        if budget.is_spent() || draft.sealed {
            break;
        }
        let Some(queued) = writer.pop(taken == 0, now) else { break };
        let decision = if queued.has_expired(now) {
            Err(Code::Unavailable.because("the store was too slow; nothing was written"))
        } else {
            commands::decide(draft, &queued.request)
        };
        match decision {
            Ok(Decision::Drafted(outcome)) => {
                writer.charge(&queued, std::mem::take(&mut draft.further_cost), now);
                for verdict in outcome.epochs().iter().filter_map(|epoch| draft.verdicts.get(epoch))
                {
                    budget.spend(verdict);
                }
                decided.drafted.push((queued, outcome));
            }
            Ok(Decision::NextWrite) => deferred.push(queued),
            Ok(Decision::AlreadySo(outcome)) => decided.answered.push((queued, Ok(outcome))),
            Err(problem) => decided.answered.push((queued, Err(problem))),
        }
    }
    writer.put_back(deferred);
    decided
}
