//! What one worker has proved: a high-water mark, and the few epochs beneath it that still drain.

use serde::{Deserialize, Serialize};

use crate::base::ids::{Epoch, Serial};
use crate::base::is_default;
use crate::base::time::WallTime;
use crate::store::verdict::WorkerState;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proof {
    pub applied: Epoch,
    /// In rising order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub draining: Vec<Epoch>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub note: Option<String>,
}

impl Proof {
    /// It is `Waiting` where this proves nothing.
    pub fn state_in(&self, epoch: Epoch) -> WorkerState {
        if epoch > self.applied {
            WorkerState::Waiting
        } else if self.draining.binary_search(&epoch).is_ok() {
            WorkerState::Draining
        } else {
            WorkerState::Stopped
        }
    }

    /// Rule 4: all that either proves, whichever came first.
    pub fn with(&self, newer: &Self) -> Self {
        let mut draining: Vec<_> = self.draining.iter().chain(&newer.draining).copied().collect();
        draining.retain(|&it| self.state_in(it).max(newer.state_in(it)) == WorkerState::Draining);
        draining.sort_unstable();
        draining.dedup();
        let note =
            newer.note.clone().or_else(|| self.note.clone().filter(|_| !draining.is_empty()));
        Self { applied: self.applied.max(newer.applied), draining, note }
    }
}

/// A stored proof, from a worker that verdicts list as lapsed. It raises that worker in all of them,
/// however many there are, and none of them is written again.
///
/// Each of a worker's late proofs holds all that the one before it proved. The earlier ones stay, to
/// say when and how each verdict rose.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LateProof {
    pub serial: Serial,
    /// How many that worker had before.
    pub number: usize,
    pub at: WallTime,
    pub by: ProvedBy,
    pub proof: Proof,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProvedBy {
    Answer,
    Goodbye,
    /// An admin's word, with the worker's name.
    Forgetting(String),
}
