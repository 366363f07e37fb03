//! What a worker's mode changes: for how long work may start, and whether the worker may answer.

use super::Worker;
use crate::base::mode::Mode;
use crate::base::refusal::Refusal;
use crate::base::scope::Scope;
use crate::base::spec::Spec;
use crate::base::time::BootTime;

impl Worker {
    /// Until when work may start, unless a record refuses it.
    pub fn permitted_until(&self) -> Option<BootTime> {
        if self.ignores_lapses() { Some(BootTime::NEVER) } else { self.lease.end() }
    }

    pub(super) fn check_time(&self, now: BootTime) -> Result<BootTime, Refusal> {
        if self.ignores_lapses() { Ok(BootTime::NEVER) } else { self.lease.check(now) }
    }

    fn ignores_lapses(&self) -> bool {
        match self.spec.mode {
            Mode::Enforce => false,
            // Rule 5: a controller that takes it to be enforcing counts on its lease's end.
            Mode::FailOpen => self.is_mode_confirmed && self.lease.end().is_some(),
            Mode::Observe | Mode::Off => !self.is_leaving(),
        }
    }

    /// Whether work goes on although there is no lease.
    pub fn is_failing_open(&self, now: BootTime) -> bool {
        self.ignores_lapses() && !self.has_lease(now)
    }

    /// Rule 5: a controller that takes an observer to be enforcing would count its answer as proof.
    /// A pod calls no check, so its worker's knowing of a stop proves nothing.
    pub(super) fn may_answer(&self) -> bool {
        (self.spec.mode.obeys() || self.is_mode_confirmed)
            && self.obeyed.is_none_or(|generation| generation == self.generation())
    }

    /// Whether the last lease came from a controller that knows this worker's mode.
    pub fn is_mode_confirmed(&self) -> bool {
        self.is_mode_confirmed
    }

    /// For an observer that had to start before it could ask what its token allows. Once a
    /// controller has taken its join, there is no need.
    pub fn narrow_watch(&mut self, watch: Vec<Scope>) {
        if self.ledger.view().is_none() {
            self.spec = Spec { watch, ..(*self.spec).clone() }.into();
            self.link.ask_now();
        }
    }
}
