//! When to store what has been heard. Nothing here bears on what a verdict says.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::ids::{Epoch, Serial};
use crate::base::set::Serials;
use crate::base::time::BootTime;
use crate::controller::shares::Pace;
use crate::store::proof::Proof;
use crate::store::verdict::{StoredVerdict, WorkerState};
use crate::store::verdicts::Verdicts;

/// Answers that do not yet change what is proved share one write, once none has come for this long.
/// A write in mid-flood would only slow the rest.
const LULL: Duration = Duration::from_millis(50);
const LONGEST_GATHER: Duration = Duration::from_millis(100);
/// What each verdict in a write puts off the next by, once the burst is used up.
const PER_VERDICT: Duration = Duration::from_micros(500);
/// An answer is held against this many of the newest verdicts. Older ones wait for the gathering.
const VERDICTS_PER_ANSWER: usize = 16;

/// The workers that were connected here when a verdict began. Where several controllers share the
/// fleet, none hears enough to prove more on its own, so each writes once its own have answered.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Expected {
    unanswered: Serials,
    unstopped: Serials,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Schedule {
    expected: BTreeMap<Epoch, Expected>,
    write_by: BootTime,
    /// Moves on with each answer.
    lull_at: BootTime,
    pace: Pace<100>,
}

impl Schedule {
    pub fn new() -> Self {
        let (expected, pace) = Default::default();
        Self { expected, write_by: BootTime::NEVER, lull_at: BootTime::NEVER, pace }
    }

    /// `wanted_at` is when the judge has something else to write.
    pub fn due_at(&self, wanted_at: BootTime) -> BootTime {
        self.write_by.min(self.lull_at).min(wanted_at).max(self.pace.free_at())
    }

    pub fn at_once(&mut self) {
        self.write_by = BootTime::AT_ONCE;
    }

    pub fn on_all_drafted(&mut self, verdicts: usize, now: BootTime) {
        (self.write_by, self.lull_at) = (BootTime::NEVER, BootTime::NEVER);
        self.pace.spend((PER_VERDICT * verdicts as u32).min(LONGEST_GATHER), now);
    }

    pub fn expect(&mut self, verdict: &StoredVerdict, connected: &Serials) {
        let here = &verdict.waiting & connected;
        self.expected.insert(verdict.epoch, Expected { unanswered: here.clone(), unstopped: here });
    }

    /// Returns whether the last of those expected here has gone, as by a goodbye.
    pub fn on_stored(&mut self, verdict: &StoredVerdict) -> bool {
        let Some(expected) = self.expected.get_mut(&verdict.epoch) else { return false };
        let keep = |set: &mut Serials, listed: &Serials| {
            let had_some = !set.is_empty();
            *set = &*set & listed;
            had_some && set.is_empty()
        };
        let all_answered = keep(&mut expected.unanswered, &verdict.waiting);
        keep(&mut expected.unstopped, &(&verdict.waiting | &verdict.draining)) || all_answered
    }

    pub fn forget(&mut self, epoch: Epoch) {
        self.expected.remove(&epoch);
    }

    /// An operator is waiting for the moment when more is proved, so that is written at once.
    pub fn on_answer(&mut self, serial: Serial, proof: &Proof, rows: &Verdicts, now: BootTime) {
        self.write_by = self.write_by.min(now + LONGEST_GATHER);
        self.lull_at = now + LULL;
        let answered = self.expected.range_mut(..=proof.applied).rev().take(VERDICTS_PER_ANSWER);
        for (&epoch, Expected { unanswered, unstopped }) in answered {
            let from = rows.row(epoch).map_or(WorkerState::Stopped, |row| row.state_of(serial));
            let to = proof.state_in(epoch);
            if from >= to {
                continue;
            }
            let was_last = unanswered.remove(serial) && unanswered.is_empty();
            if to == WorkerState::Stopped {
                unstopped.remove(serial);
            }
            if was_last || unstopped.is_empty() {
                self.write_by = BootTime::AT_ONCE;
            }
        }
    }
}
