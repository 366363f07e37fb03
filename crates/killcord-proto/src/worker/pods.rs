//! What a pod's worker needs beyond any other: its work outlives the process that holds its entry.

use serde::{Deserialize, Serialize};

use super::{Place, Worker};
use crate::base::grant::Grant;
use crate::base::ids::{Epoch, LedgerId};
use crate::base::refusal::Refusal;
use crate::base::time::BootTime;
use crate::wire::ToController;

/// A grant for all of a worker's own scopes, in a form that can be saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Since {
    pub ledger: LedgerId,
    pub epoch: Epoch,
}

impl Worker {
    pub fn place(&self) -> Place {
        self.membership.place()
    }

    /// Goes on with the entry of a process on this host that has ended. Call it before any poll.
    pub fn take_over(&mut self, place: Place, now: BootTime) {
        self.membership.take_over(place);
        // Nobody renews once a microsecond, so this is above every number that has been used.
        self.lease.skip_to(now.nanos() / 1000);
    }

    pub(crate) fn present(&self) -> Option<Since> {
        Some(Since { ledger: self.ledger_id()?, epoch: self.ledger.epoch() })
    }

    /// All of the check but the lease.
    pub(crate) fn check_since(&self, Since { ledger, epoch }: Since) -> Result<(), Refusal> {
        let scopes = self.spec.scopes.iter().map(|scope| (scope.clone(), epoch));
        let grant = Grant::new(ledger, scopes).map_err(|_| Refusal::unconfirmed())?;
        self.view()?.check(&grant.taken_by(epoch))
    }

    /// Once this has been called, the worker answers only for a view that it was called with `true` for.
    pub(crate) fn set_obeying(&mut self, is_obeying: bool) {
        let obeyed = Some(if is_obeying { self.generation() } else { 0 });
        self.answer_due |= is_obeying && self.obeyed != obeyed;
        self.obeyed = obeyed;
    }

    pub(crate) fn ask_for_release(&mut self) {
        if self.link.is_up() {
            self.send(ToController::Release { entry: self.entry() });
        }
    }
}
