//! What a worker does with each message from a controller.

use super::Worker;
use super::lease::Asked;
use super::membership::Phase;
use crate::base::head::Lineage;
use crate::base::mode::Mode;
use crate::base::problem::{Code, Problem};
use crate::base::time::BootTime;
use crate::wire::{Notice, ToWorker, Update};

impl Worker {
    pub fn on_message(&mut self, message: ToWorker, now: BootTime) {
        let own = self.entry();
        self.activity.keep_time(&self.spec, now);
        match message {
            ToWorker::Lease { entry, number, update, lineage, mode } if entry == own => {
                if let Some(asked) = self.take_reply(number) {
                    self.on_lease(asked, &update, lineage.as_deref(), mode, now);
                }
            }
            ToWorker::Push { entry, update } if entry == own => self.on_push(&update, now),
            ToWorker::Allowances { entry, number, given } if entry == own => {
                self.budgets.on_reply(number, &given, self.spec.lease(), now);
            }
            ToWorker::Recall { entry, account } if entry == own => self.budgets.on_recall(&account),
            ToWorker::Refused { entry, number, error, lineage } if entry == own => {
                if let Some(asked) = self.take_reply(number) {
                    self.on_refusal(asked, error, lineage.as_deref(), now);
                }
            }
            ToWorker::Farewell { entry } if entry == own && self.is_done() => {
                self.membership.advance_to(Phase::Left);
            }
            ToWorker::Farewell { entry } if self.nested.take_farewell(entry) => {
                self.send_goodbyes();
            }
            ToWorker::Error { error } => self.unavailable_reason = Some(error),
            _ => {}
        }
    }

    fn take_reply(&mut self, number: u64) -> Option<Asked> {
        let asked = self.lease.take_reply(number)?;
        if self.link.carried(number) && !self.is_done() {
            self.link.replied(self.lease.next_unanswered(number));
        }
        Some(asked)
    }

    fn on_lease(
        &mut self,
        asked: Asked,
        update: &Update,
        lineage: Option<&Lineage>,
        mode: Mode,
        now: BootTime,
    ) {
        if let Some(lineage) = lineage {
            self.start_on(lineage);
        }
        let same_ledger =
            self.ledger.view().is_some_and(|view| view.ledger() == update.head.ledger);
        if !same_ledger || update.head.epoch < asked.seen {
            let why = "the controller offered a lease from another ledger or an earlier epoch";
            return self.on_refusal(asked, Code::OtherLedger.because(why), None, now);
        }
        self.membership.confirm_join();
        if self.link.carried(asked.number) {
            self.is_mode_confirmed = mode == self.spec.mode;
        }

        let is_complete = self.apply(update, now);
        if !is_complete {
            let (have, all) = (self.ledger.epoch(), update.head.epoch);
            self.unavailable_reason = Some(Code::Unavailable.because(format!(
                "the controller is still sending the stops that concern this worker (epoch {have} of {all})"
            )));
            // Only the newest renewal asks for the next frame, or the requests would multiply.
            if asked.number == self.lease.last_asked() {
                self.link.ask_now();
            }
            return;
        }
        self.unavailable_reason = None;
        self.link.succeeded();
        self.lease.note_served(asked.number);
        if !self.is_leaving() {
            self.lease.extend(asked, now);
        }
    }

    /// A push never extends a lease. One that leaves a gap, or stops short, is made good by renewing.
    fn on_push(&mut self, update: &Update, now: BootTime) {
        if self.ledger.view().is_none() {
            return;
        }
        let is_complete = self.apply(update, now);
        // A long view comes in many pushes, and one renewal is enough to wait for their end.
        let is_streaming = update.after <= self.ledger.epoch() && self.lease.awaits_last_reply();
        if !is_complete && !is_streaming {
            self.link.ask_now();
        }
    }

    fn on_refusal(
        &mut self,
        asked: Asked,
        problem: Problem,
        lineage: Option<&Lineage>,
        now: BootTime,
    ) {
        if self.is_done() {
            return;
        }
        let has_successor = match lineage {
            Some(lineage) if self.ledger.view().is_some() => self.start_on(lineage),
            _ => false,
        };
        if has_successor || problem.code == Code::UnknownEntry {
            return self.rejoin(now);
        }
        if asked.number < self.lease.last_served() {
            return;
        }
        // This is no outage: a controller is there, and the token is no longer good for failing open.
        if self.spec.mode == Mode::FailOpen
            && matches!(problem.code, Code::Unauthorized | Code::Forbidden)
        {
            self.is_mode_confirmed = false;
        }
        // Otherwise the connection stays up: stops are still pushed on it, and answered.
        if problem.code.another_controller_may_serve() && self.link.carried(asked.number) {
            self.hang_up(now);
        }
        self.unavailable_reason = Some(problem);
    }

    /// The roster no longer has this worker, so no stop would wait for its lease.
    fn rejoin(&mut self, now: BootTime) {
        self.budgets.on_new_entry(now);
        self.is_mode_confirmed = false;
        self.lease.give_up();
        self.lease.forget_renewals();
        self.membership.start_new_entry();
        self.link.ask_now();
    }

    /// Returns whether the worker has moved to that ledger. Epochs of the old one then mean nothing.
    fn start_on(&mut self, lineage: &Lineage) -> bool {
        let has_moved = self.ledger.start_on(lineage);
        if has_moved {
            self.lease.give_up();
            self.used_scopes.forget_matches();
            self.budgets.on_new_ledger();
            self.actions.uncover(|_, _| true);
        }
        has_moved
    }

    /// Returns whether the view is now complete through the update's head.
    fn apply(&mut self, update: &Update, now: BootTime) -> bool {
        let (mut restrictions, mut lifted) = (Vec::new(), Vec::new());
        let is_complete = self.ledger.apply(update, |notice, view| match notice {
            Notice::Restriction(restriction) => {
                restrictions.push(restriction.clone());
                self.used_scopes.note_match(restriction);
                self.answer_due = true;
            }
            Notice::Resume { lifts, .. } => lifted.extend(lifts),
            Notice::Drill { .. } => self.answer_due = true,
            Notice::Budget { name, counting, .. } => {
                // A tree is one action, however much it does.
                if self.spec.tree_secret_hash.is_none() {
                    self.budgets.on_notice(name, counting.as_ref(), now);
                }
                self.answer_due = true;
            }
            Notice::Agent(_) => {
                self.actions.cover_revoked(view);
                self.answer_due = true;
            }
        });
        if let Some(last) = restrictions.last() {
            self.used_scopes.note_if_missed(last);
        }
        self.actions.cover(&restrictions, update.head.ledger, |grant, stop| {
            if self.spec.mode.obeys() {
                self.activity.cut(grant, stop, &self.spec);
            }
        });
        self.observe_covered(&restrictions);
        if !lifted.is_empty() {
            self.answer_due |= self.actions.lift(&lifted);
        }
        is_complete
    }
}
