//! The check, the work that it lets begin, and the answer that this work allows.

use std::borrow::Cow;

use super::Worker;
use super::actions::{ActionId, ActionKind};
use super::budgets::{Call, Reservation};
use crate::base::grant::Grant;
use crate::base::ids::Epoch;
use crate::base::refusal::Refusal;
use crate::base::time::BootTime;
use crate::base::{limits, text};
use crate::view::View;
use crate::wire::{Answer, Frozen};

const LABELS_PER_NOTE: usize = 10;

impl Worker {
    pub(crate) fn view(&self) -> Result<&View, Refusal> {
        if self.is_leaving() {
            return Err(Refusal::Closed);
        }
        self.ledger.view().ok_or_else(Refusal::unconfirmed)
    }

    /// The check, which is rules 1 and 2. Returns until when the grant passes, short of news.
    pub fn check(&self, grant: &Grant, now: BootTime) -> Result<BootTime, Refusal> {
        self.check_view(grant)?;
        self.check_time(now)
    }

    /// All of the check but the lease. Its result changes only when `generation` does.
    pub fn check_view(&self, grant: &Grant) -> Result<(), Refusal> {
        if !self.spec.mode.obeys() && !self.is_leaving() {
            return Ok(());
        }
        self.view()?.check(grant)
    }

    /// Checks and counts in one step, so that no stop is applied between the two.
    ///
    /// `passed_at` is the generation at which the grant last passed, or zero. While that lasts, the
    /// view need not be looked at again.
    pub fn begin(
        &mut self,
        grant: &Grant,
        passed_at: u64,
        label: Cow<'static, str>,
        now: BootTime,
    ) -> Result<ActionId, Refusal> {
        self.begin_call(grant, passed_at, label, Call::default(), now).map(|(action, _)| action)
    }

    /// [`Worker::begin`], for an action of which budgets need to know more.
    #[inline]
    pub fn begin_call(
        &mut self,
        grant: &Grant,
        passed_at: u64,
        label: Cow<'static, str>,
        call: Call,
        now: BootTime,
    ) -> Result<(ActionId, Reservation), Refusal> {
        if passed_at != self.generation()
            && let Err(refusal) = self.check_view(grant)
        {
            self.count_refusal(&Vec::from_iter(grant.scopes()), &refusal, now);
            return Err(refusal);
        }
        self.check_time(now)?;
        let (credit, reservation) =
            if self.has_budgets() { self.spend(grant, call, now)? } else { Default::default() };
        self.observe_action(grant, now);
        self.activity.begun(grant, &self.spec, now);
        Ok((self.actions.begin(grant.clone(), label, credit), reservation))
    }

    pub fn end(&mut self, action: ActionId) {
        self.answer_due |= self.actions.end(action);
        self.activity.has_news = true;
        self.say_goodbye_if_idle();
    }

    /// Changes what the verdict says of an action that is still running.
    pub fn relabel(&mut self, action: ActionId, label: String) {
        self.actions.set_label(action, label.into());
        self.answer_due |= self.actions.is_covered(action);
    }

    pub(crate) fn grant_of(&self, action: ActionId) -> &Grant {
        self.actions.grant(action)
    }

    pub(crate) fn set_action_kind(&mut self, action: ActionId, kind: ActionKind) {
        self.actions.set_kind(action, kind);
        self.answer_due |= kind == ActionKind::Frozen && self.actions.is_covered(action);
    }

    /// The work may be handed over once [`Worker::may_hand_over`] says so of the number returned.
    pub fn begin_external_work(&mut self) -> u64 {
        if !self.external_work.is_declared() {
            self.link.ask_now();
        }
        self.external_work.begin(self.lease.last_asked() + 1)
    }

    /// A worker that fails open waits too, or its death could be taken for the end of that work.
    pub fn may_hand_over(&self, renewal: u64) -> bool {
        self.has_been_served(renewal) || !self.spec.mode.obeys()
    }

    /// The work is done or cancelled. The next renewal says so.
    pub fn end_external_work(&mut self) {
        self.external_work.end();
        if !self.external_work.is_declared() {
            self.link.ask_now();
        }
        self.say_goodbye_if_idle();
    }

    /// Rule 5, at the worker: it claims only what its view and its running actions prove.
    pub fn answer(&self) -> Option<Answer> {
        let tip = self.ledger.head().filter(|_| self.may_answer())?.tip();
        let outstanding = self.actions.outstanding();
        // An answer may always claim less. It must, for a tree that has yet to obey, and for
        // draining epochs that do not fit.
        let unlisted = outstanding.draining.iter().nth(limits::EPOCHS_PER_ANSWER).copied();
        let applied = match outstanding.unobeyed.into_iter().chain(unlisted).min() {
            Some(first_unproved) => first_unproved.previous(),
            None => self.ledger.epoch(),
        };
        let labels: Vec<_> = outstanding.labels.into_iter().take(LABELS_PER_NOTE).collect();
        let note = labels.join("; ");
        let guards = self.nested.running();
        let pauses: Vec<Epoch> =
            outstanding.frozen_by.into_iter().take(limits::EPOCHS_PER_ANSWER).collect();
        let speaks_for_guards = !pauses.is_empty() && !guards.is_empty();
        Some(Answer {
            tip,
            applied,
            draining: outstanding.draining.range(..=applied).copied().collect(),
            matched: self.used_scopes.matched(),
            near: self.used_scopes.near(),
            note: (!note.is_empty()).then(|| text::cut(&note, limits::NOTE_BYTES).to_owned()),
            frozen: speaks_for_guards
                .then(|| Frozen { pauses, guards: guards.iter().copied().collect() }),
        })
    }
}
