//! The grants that were taken before the first view, and wait for their epochs.

use std::sync::{Arc, OnceLock, Weak};

use killcord_proto::base::grant::Grant;
use killcord_proto::worker::Worker;

/// Where one grant's finished form goes.
pub(crate) type Slot = Arc<OnceLock<Grant>>;

#[derive(Default)]
pub(crate) struct Blanks(Vec<(Grant, Weak<OnceLock<Grant>>)>);

impl Blanks {
    pub fn add(&mut self, blank: Grant) -> Slot {
        // An observer may take a grant for each request, for days, with no controller.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, slot)| slot.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        let slot = Slot::default();
        self.0.push((blank, Arc::downgrade(&slot)));
        slot
    }

    /// The caller holds the machine's lock, so no later record has been applied.
    pub fn fill_in(&mut self, worker: &Worker) {
        for (blank, slot) in std::mem::take(&mut self.0) {
            if let Some((slot, grant)) = slot.upgrade().zip(worker.fill_in(&blank)) {
                _ = slot.set(grant);
            }
        }
    }
}
