//! What must be true of each message.

use std::collections::BTreeSet;
use std::sync::Arc;

use killcord_proto::base::ids::Epoch;
use killcord_proto::base::mode::Mode;
use killcord_proto::base::time::BootTime;
use killcord_proto::wire::{Notice, Renewal, ToController, ToWorker, Update};

use super::{Asked, History, Judged, Oracle};
use crate::process::Process;
use crate::require;
use crate::store::Store;

impl Oracle {
    pub fn worker_sent(
        &mut self,
        index: usize,
        process: &Process,
        message: &ToController,
        store: &Store,
        at: BootTime,
    ) {
        let (tip, knows) = match message {
            ToController::Renew(renewal) => {
                self.owners.insert(renewal.entry, index);
                let ledger = store.identity().lineage.ledger;
                let barred = self.why_barred(process, renewal, store).map(|why| (ledger, why));
                let asked =
                    Asked { at, last_epoch: self.last_epoch(), history: self.history, barred };
                self.conduct[index].asked.insert(renewal.number, asked);
                (renewal.head.map(|head| head.tip()), renewal.have)
            }
            ToController::Answer { answer, .. } => (Some(answer.tip), answer.applied),
            ToController::Statement { .. } => return,
            ToController::Release { .. } => return self.conduct[index].asked_for_release = true,
            ToController::Goodbye { witnessed, .. } => {
                return self.conduct[index].said_goodbye |= !witnessed;
            }
        };
        if tip.is_some_and(|tip| self.is_stored(tip)) {
            self.conduct[index].knows = self.conduct[index].knows.max(knows);
        }
    }

    fn why_barred(
        &self,
        process: &Process,
        renewal: &Renewal,
        store: &Store,
    ) -> Option<&'static str> {
        if store.is_halted() {
            Some("the store had halted")
        } else if self.ended_secrets.contains(&process.secret) {
            Some("its secret had ended")
        } else if renewal.head.is_some_and(|head| !self.is_stored(head.tip())) {
            Some("it had seen records that the store lacks")
        } else {
            None
        }
    }

    /// `saw_lost_writes` is whether that controller had been given writes that the store has lost.
    pub fn controller_sent(
        &self,
        index: usize,
        process: &Process,
        message: &ToWorker,
        saw_lost_writes: bool,
    ) -> Judged {
        let Some(update @ Update { head, .. }) = message.update() else { return Ok(()) };
        let was_durable = self.is_stored(head.tip()) || self.lost.contains(&head.hash);
        require!(was_durable, "rule 3: epoch {} was told before it was durable", head.epoch);
        for notice in &update.records {
            let is_understood = !matches!(notice, Notice::Restriction(it) if !process.understands.includes(it.kind));
            require!(is_understood, "worker {index} was sent a record that it does not understand");
        }
        let ToWorker::Lease { entry, number, .. } = message else { return Ok(()) };
        require!(
            self.ever_stored.contains(entry),
            "worker {index} was given a lease before it was on the roster"
        );
        let Asked { last_epoch, history, barred, .. } = self.conduct[index].asked[number];
        // The store may have gone back since it asked.
        if history == History::Whole && self.history != History::Whole {
            return Ok(());
        }
        require!(
            self.is_stored(head.tip()) && head.epoch >= last_epoch,
            "worker {index} was given a lease that lacks epoch {last_epoch}, committed before it asked"
        );
        if let Some((_, why)) = barred.filter(|(ledger, _)| *ledger == head.ledger) {
            return Err(format!("worker {index} was given a lease although {why}"));
        }
        require!(
            !(saw_lost_writes && self.history == History::Lost),
            "rule 3: a controller that saw the lost writes gave worker {index} a lease"
        );
        Ok(())
    }

    /// A controller gives no lease until the stops and pauses that it failed to write are committed.
    pub fn require_saved(&self, unsaved: &BTreeSet<Arc<str>>, message: &ToWorker) -> Judged {
        if matches!(message, ToWorker::Lease { .. }) && self.history == History::Whole {
            for id in unsaved {
                let is_saved = self.placed.values().any(|placed| placed.answers_to(id));
                require!(is_saved, "a lease was given while {id} was unsaved");
            }
        }
        Ok(())
    }

    pub fn worker_received(&mut self, index: usize, message: &ToWorker) {
        if let ToWorker::Lease { number, mode, .. } = message {
            let conduct = &mut self.conduct[index];
            conduct.was_told_its_mode |= *mode != Mode::Enforce;
            conduct.heard_for = conduct.heard_for.max(Some(conduct.asked[number].at));
        }
    }

    pub fn acknowledged(&self, id: &str, epoch: Epoch) -> Judged {
        let is_true = self.placed.get(&epoch).is_some_and(|placed| placed.answers_to(id));
        require!(
            is_true || self.history != History::Whole,
            "rule 3: {id} was acknowledged as {epoch}, which it is not"
        );
        Ok(())
    }
}
