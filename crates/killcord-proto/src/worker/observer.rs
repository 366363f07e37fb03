//! What a worker would have done, had it been enforcing.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Output, Worker};
use crate::base::grant::Grant;
use crate::base::ids::Epoch;
use crate::base::mode::Mode;
use crate::base::refusal::{GrantError, Refusal};
use crate::base::restriction::{Restriction, RestrictionKind};
use crate::base::time::BootTime;

/// Each cause is logged once, for as long as it is among this many of the latest.
const REMEMBERED_CAUSES: usize = 64;

/// What an observer would have done to actions, since it connected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Observed {
    /// Began although a stop covered them.
    pub refused: u64,
    /// Began during a pause or a lapse.
    pub held: u64,
    /// Were running when a stop came.
    pub cancelled: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Cause {
    Refused(Epoch),
    Interrupted(Epoch),
    OtherLedger,
    Unwatched,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Observer {
    counts: Observed,
    logged: VecDeque<Cause>,
}

impl Worker {
    pub fn observed(&self) -> Observed {
        self.observer.counts
    }

    /// What would refuse a new grant's work now, if this worker were enforcing.
    pub fn own_refusal(&self, now: BootTime) -> Option<Refusal> {
        let grant = self
            .view()
            .map_err(GrantError::from)
            .and_then(|view| view.grant(None, &self.spec.scopes));
        match grant {
            Ok(grant) => self.refusal_if_enforcing(&grant, now),
            Err(GrantError::Refused(refusal)) => Some(refusal),
            Err(_) => None,
        }
    }

    fn refusal_if_enforcing(&self, grant: &Grant, now: BootTime) -> Option<Refusal> {
        self.view().and_then(|view| view.check(grant)).and_then(|()| self.lease.check(now)).err()
    }

    /// Logs what would have refused the grant, and returns it.
    pub fn observe_check(&mut self, grant: &Grant, now: BootTime) -> Option<Refusal> {
        if self.spec.mode != Mode::Observe {
            return None;
        }
        let refusal = self.refusal_if_enforcing(grant, now)?;
        let cause = match refusal {
            Refusal::Stopped { epoch, .. } | Refusal::Paused { epoch, .. } => Cause::Refused(epoch),
            Refusal::OtherLedger => Cause::OtherLedger,
            // One renewal would have caught up with it.
            Refusal::Ahead { .. } => return None,
            // A lapse is logged when it begins.
            _ => return Some(refusal),
        };
        let done = if refusal.is_held() { "held" } else { "refused" };
        self.log_once(cause, || format!("would have {done} work: {refusal}"));
        Some(refusal)
    }

    pub(super) fn observe_action(&mut self, grant: &Grant, now: BootTime) {
        match self.observe_check(grant, now) {
            Some(refusal) if refusal.is_held() => self.observer.counts.held += 1,
            Some(_) => self.observer.counts.refused += 1,
            None => {}
        }
    }

    pub(super) fn observe_unheard(&mut self, grant: &Grant) {
        if self.spec.mode == Mode::Observe
            && let Some(scope) = self.unheard_scope(grant)
        {
            let error = GrantError::Unwatched(scope.clone());
            self.log_once(Cause::Unwatched, || format!("would have refused work: {error}"));
        }
    }

    /// An observer's actions hold up no answer, so it only counts those that these have covered.
    pub(super) fn observe_covered(&mut self, restrictions: &[Arc<Restriction>]) {
        if self.spec.mode.obeys() {
            return;
        }
        // A first view brings the whole history, which came before any action.
        for restriction in if self.has_view() { restrictions } else { &[] } {
            let count = self.actions.count_covered_by(restriction.epoch);
            if count == 0 {
                continue;
            }
            let done = match restriction.kind {
                RestrictionKind::Stop => {
                    self.observer.counts.cancelled += count as u64;
                    "cancelled"
                }
                RestrictionKind::Pause => "paused",
            };
            let line = || format!("would have {done} running work: {}", restriction.refusal());
            self.log_once(Cause::Interrupted(restriction.epoch), line);
        }
        self.actions.uncover(|_, _| true);
    }

    fn log_once(&mut self, cause: Cause, line: impl FnOnce() -> String) {
        if !self.observer.logged.contains(&cause) && self.outputs.len() < REMEMBERED_CAUSES {
            self.observer.logged.push_front(cause);
            self.observer.logged.truncate(REMEMBERED_CAUSES);
            self.outputs.push_back(Output::Log(line()));
        }
    }
}
