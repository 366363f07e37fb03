//! A worker's place on the roster: its entry's id, and how far it is from join to farewell.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::base::ids::{Digest, WorkerId};
use crate::base::spec::Spec;
use crate::wire::Join;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Phase {
    Working,
    /// Has given up its lease for good, and is waiting for its actions to end.
    Leaving,
    SayingGoodbye,
    Left,
}

/// What another process needs to go on with the same entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub entry: WorkerId,
    replaces: Option<WorkerId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Membership {
    /// Each id is made from it, so the machine needs no random source.
    seed: Digest,
    entry: WorkerId,
    /// The id under which the roster last had this worker.
    replaces: Option<WorkerId>,
    /// Whether a controller has confirmed that `entry` exists.
    joined: bool,
    phase: Phase,
}

impl Membership {
    pub fn new(seed: [u8; 32]) -> Self {
        let mut seed = Digest(seed);
        let entry = next_id(&mut seed);
        Self { seed, entry, replaces: None, joined: false, phase: Phase::Working }
    }

    pub fn entry(&self) -> WorkerId {
        self.entry
    }

    pub fn place(&self) -> Place {
        Place { entry: self.entry, replaces: self.replaces }
    }

    pub fn take_over(&mut self, place: Place) {
        (self.entry, self.replaces) = (place.entry, place.replaces);
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// A phase is never left for an earlier one.
    pub fn advance_to(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
    }

    /// What a renewal must carry until the entry is known to exist.
    pub fn join(&self, spec: &Arc<Spec>, has_external_work: bool) -> Option<Join> {
        if self.joined {
            return None;
        }
        Some(Join { spec: spec.clone(), has_external_work, replaces: self.replaces })
    }

    pub fn confirm_join(&mut self) {
        self.joined = true;
    }

    pub fn start_new_entry(&mut self) {
        if self.joined || self.replaces.is_none() {
            self.replaces = Some(self.entry);
        }
        self.entry = next_id(&mut self.seed);
        self.joined = false;
    }
}

fn next_id(seed: &mut Digest) -> WorkerId {
    *seed = Digest::of(seed.0);
    WorkerId(*seed.0.first_chunk().expect("a digest is longer than an id"))
}
