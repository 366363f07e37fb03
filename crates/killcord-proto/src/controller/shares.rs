//! The two ways in which work is held to its share: of one write, and of the controller's time.

use std::time::Duration;

use super::Config;
use crate::base::time::BootTime;
use crate::store::verdict::StoredVerdict;

/// How many verdicts one kind of work may still put into a write.
pub(super) struct Budget {
    spent: usize,
    most: usize,
}

impl Budget {
    /// It is several slices, so that answers catch up with commands, which get one slice a write.
    pub fn new(config: &Config) -> Self {
        Self { spent: 0, most: 4 * config.slice }
    }

    /// A verdict that names many workers counts as several.
    pub fn spend(&mut self, verdict: &StoredVerdict) {
        let names = verdict.forgotten.len() + verdict.last_names.len();
        self.spent += 1 + (verdict.unconfirmed_count() + names) / 100;
    }

    pub fn spent(&self) -> usize {
        self.spent
    }

    pub fn is_spent(&self) -> bool {
        self.spent >= self.most
    }
}

/// Spaces work out by what it costs. After a quiet spell, `BURST_MS` of it may go at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Pace<const BURST_MS: u64> {
    paid_off_at: BootTime,
}

impl<const BURST_MS: u64> Pace<BURST_MS> {
    pub fn spend(&mut self, cost: Duration, now: BootTime) {
        self.paid_off_at = self.paid_off_at.max(now) + cost;
    }

    pub fn free_at(&self) -> BootTime {
        self.paid_off_at.before(Duration::from_millis(BURST_MS))
    }
}
