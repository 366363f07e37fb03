//! The stored part of a verdict. Every operation on it only raises it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{Epoch, Serial};
use crate::base::scope::Scope;
use crate::base::set::Serials;
use crate::base::time::micros;
use crate::base::{is_default, limits};

/// The records that have a verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Kind")]
pub enum VerdictKind {
    Stop,
    Pause,
    Drill,
    /// A change to an agent's token, whose name is the verdict's `id`.
    Token,
    /// The setting of a budget, whose name is the verdict's `id`.
    Budget,
    /// A kind from a newer controller.
    #[serde(other)]
    Record,
}

impl fmt::Display for VerdictKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["stop", "pause", "drill", "token change", "budget", "record"][*self as usize])
    }
}

/// What is proved of one worker, weakest first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Standing")]
pub enum WorkerState {
    /// It has not answered, and may still hold a lease.
    Waiting,
    /// It has not answered, and holds no lease that lacks the stop.
    Lapsed,
    /// It can start nothing, but covered actions are still running.
    Draining,
    /// No covered action is running or can start.
    Stopped,
}

/// What is proved of a stop, weakest first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Proof")]
pub enum VerdictState {
    /// It is durable, which promises nothing yet.
    Committed,
    /// No covered action can start, anywhere.
    Fenced,
    /// And none is still running.
    Stopped,
}

impl fmt::Display for WorkerState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["waiting", "lapsed", "draining", "stopped"][*self as usize])
    }
}

impl fmt::Display for VerdictState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["committed", "fenced", "stopped"][*self as usize])
    }
}

/// A worker that a stop concerns and that is in none of the sets has stopped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoredVerdict {
    pub epoch: Epoch,
    pub concerned: usize,
    pub matched: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub waiting: Serials,
    #[serde(skip_serializing_if = "is_default")]
    pub lapsed: Serials,
    #[serde(skip_serializing_if = "is_default")]
    pub draining: Serials,
    /// Those among the waiting of whom time proves nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub failing_open: Serials,
    /// They go on whatever they answer, so they are in none of the sets above, and this never changes.
    #[serde(skip_serializing_if = "is_default")]
    pub observers: Serials,
    #[serde(skip_serializing_if = "is_default")]
    pub fenced_us: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub stopped_us: Option<u64>,
    /// When the latest answer that raised a worker was heard.
    #[serde(skip_serializing_if = "is_default")]
    pub answered_us: Option<u64>,
    /// What unconfirmed workers say that they are still doing.
    #[serde(with = "pairs", skip_serializing_if = "is_default")]
    pub notes: BTreeMap<Serial, String>,
    /// Workers counted as stopped on somebody's word.
    #[serde(skip_serializing_if = "is_default")]
    pub forgotten: Vec<String>,
    /// While it has matched nothing: the scopes most like its own that workers have lately used.
    #[serde(skip_serializing_if = "is_default")]
    pub near: Vec<Scope>,
    /// For a drill: the first workers that had reported trouble, each with what it said.
    #[serde(skip_serializing_if = "is_default")]
    pub troubles: Vec<String>,
    /// A pause's verdict ends at its resume.
    #[serde(skip_serializing_if = "is_default")]
    pub ended: bool,
    /// The names of those unconfirmed when it ended, whose entries may since have gone.
    #[serde(with = "pairs", skip_serializing_if = "is_default")]
    pub last_names: BTreeMap<Serial, String>,
}

impl StoredVerdict {
    /// Rule 5: nothing is proved of a stop that an observer was there to ignore.
    pub fn reported_state(&self) -> VerdictState {
        if !self.observers.is_empty() {
            return VerdictState::Committed;
        }
        // A drill that found trouble fails, as one does that found a worker silent.
        if self.troubles.is_empty() { self.state() } else { self.state().min(VerdictState::Fenced) }
    }

    /// Whether it holds something that came with [`crate::base::format::Format::MODES`].
    pub(super) fn needs_modes(&self) -> bool {
        !(self.failing_open.is_empty()
            && self.observers.is_empty()
            && self.near.is_empty()
            && self.troubles.is_empty())
    }

    /// Those whose lease's end would prove something.
    pub(crate) fn waiting_on_leases(&self) -> Serials {
        &self.waiting - &self.failing_open
    }

    /// What is proved of the workers that obey.
    pub fn state(&self) -> VerdictState {
        if !self.waiting.is_empty() {
            VerdictState::Committed
        } else if self.lapsed.is_empty() && self.draining.is_empty() {
            VerdictState::Stopped
        } else {
            VerdictState::Fenced
        }
    }

    /// Whether nobody is left but the lapsed, so that waiting longer is no use.
    pub fn is_settled(&self) -> bool {
        self.ended || (self.waiting.is_empty() && self.draining.is_empty())
    }

    /// Whether it can still rise.
    pub fn is_open(&self) -> bool {
        !self.ended && self.state() != VerdictState::Stopped
    }

    pub fn state_of(&self, serial: Serial) -> WorkerState {
        self.sets().find(|(set, _)| set.contains(serial)).map_or(WorkerState::Stopped, |(_, s)| s)
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = (Serial, WorkerState)> {
        self.sets()
            .flat_map(|(set, worker_state)| set.iter().map(move |serial| (serial, worker_state)))
    }

    fn sets(&self) -> impl Iterator<Item = (&Serials, WorkerState)> {
        use WorkerState::{Draining, Lapsed, Waiting};
        [(&self.waiting, Waiting), (&self.lapsed, Lapsed), (&self.draining, Draining)].into_iter()
    }

    pub(crate) fn unconfirmed_workers(&self) -> Serials {
        &(&self.waiting | &self.lapsed) | &self.draining
    }

    pub(crate) fn unconfirmed_count(&self) -> usize {
        self.sets().map(|(set, _)| set.len()).sum()
    }

    /// Returns those of them who were lower.
    pub(crate) fn raise(&mut self, workers: &Serials, to: WorkerState) -> Serials {
        let mut raised = Serials::default();
        for (set, _) in self.sets().filter(|(_, state)| *state < to) {
            raised |= &(set & workers);
        }
        if self.ended || raised.is_empty() {
            return Serials::default();
        }
        for set in [&mut self.waiting, &mut self.failing_open, &mut self.lapsed, &mut self.draining]
        {
            *set -= &raised;
        }
        match to {
            WorkerState::Waiting => unreachable!("nothing is below waiting"),
            WorkerState::Lapsed => self.lapsed |= &raised,
            WorkerState::Draining => self.draining |= &raised,
            WorkerState::Stopped => self.notes.retain(|serial, _| !raised.contains(*serial)),
        }
        raised
    }

    pub(crate) fn take_note(&mut self, serial: Serial, note: Option<&str>) {
        let has_room =
            self.notes.contains_key(&serial) || self.notes.len() < limits::NAMES_PER_LISTED_VERDICT;
        if let Some(note) = note
            && has_room
            && self.state_of(serial) != WorkerState::Stopped
        {
            self.notes.insert(serial, note.into());
        }
    }

    pub(crate) fn name_forgotten<'a>(&mut self, names: impl Iterator<Item = &'a String>) {
        let room = limits::NAMES_PER_VERDICT.saturating_sub(self.forgotten.len());
        self.forgotten.extend(names.take(room).cloned());
    }

    /// Notes how long each proof took, the first time that it holds.
    pub(crate) fn stamp(&mut self, since_commit: Duration) {
        let elapsed = micros(since_commit);
        if self.state() >= VerdictState::Fenced {
            let fenced = *self.fenced_us.get_or_insert(elapsed);
            if self.state() == VerdictState::Stopped {
                self.stopped_us.get_or_insert(elapsed.max(fenced));
            }
        }
    }
}

/// Stores a map as `[key, value]` pairs, since JSON has no numeric keys.
mod pairs {
    use std::collections::BTreeMap;

    use serde::{Deserialize, Deserializer, Serializer};

    use crate::base::ids::Serial;

    type Map = BTreeMap<Serial, String>;

    pub fn serialize<S: Serializer>(map: &Map, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(map)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Map, D::Error> {
        Ok(Vec::<(Serial, String)>::deserialize(from)?.into_iter().collect())
    }
}
