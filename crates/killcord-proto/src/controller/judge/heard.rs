//! The answers that are not yet stored, and what they make of the verdicts.
//!
//! Each worker has one proof here, whatever the number of stops. A verdict is raised by whole sets of
//! workers at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::clocks::Clocks;
use crate::base::ids::{Epoch, Serial};
use crate::base::limits;
use crate::base::scope::{self, Scope};
use crate::base::set::Serials;
use crate::base::time::{BootTime, micros};
use crate::controller::draft::Draft;
use crate::controller::shares::Budget;
use crate::store::proof::{Proof, ProvedBy};
use crate::store::verdict::{StoredVerdict, WorkerState};

const MOST_HINTS_PER_WRITE: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Answered {
    proof: Proof,
    /// When it last proved more.
    at: BootTime,
    /// The write in flight holds all of it.
    is_drafted: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Heard {
    answers: BTreeMap<Serial, Answered>,
    /// The stops that some worker's grant has matched.
    matched: BTreeSet<Epoch>,
    /// What the stops that have matched nothing may have meant.
    near: BTreeMap<Epoch, Vec<Scope>>,
    /// For each pause, the guards that their supervisors have seen frozen.
    frozen: BTreeMap<Epoch, Serials>,
}

impl Heard {
    pub fn is_empty(&self) -> bool {
        self.answers.is_empty() && self.matched.is_empty() && self.frozen.is_empty()
    }

    pub fn add(&mut self, serial: Serial, proof: &Proof, now: BootTime) {
        let known = self.answers.get(&serial);
        let proof = known.map_or_else(|| proof.clone(), |known| known.proof.with(proof));
        if known.is_none_or(|known| known.proof != proof) {
            self.answers.insert(serial, Answered { proof, at: now, is_drafted: false });
        }
    }

    pub fn add_match(&mut self, epoch: Epoch) {
        self.matched.insert(epoch);
    }

    /// It is only a hint, so it is kept no longer than the answers that brought it.
    pub fn add_near(&mut self, row: &StoredVerdict, typed: &Scope, scopes: &[Scope]) {
        let best = self.near.entry(row.epoch).or_insert_with(|| row.near.clone());
        *best = scope::nearest(typed, best.iter().chain(scopes));
    }

    pub fn add_frozen(&mut self, pause: Epoch, guards: &Serials) {
        *self.frozen.entry(pause).or_default() |= guards;
    }

    /// The last draft is now stored, or else it never will be.
    pub fn on_draft_ended(&mut self, is_stored: bool) {
        self.answers.retain(|_, it| !(std::mem::take(&mut it.is_drafted) && is_stored));
        if self.answers.is_empty() {
            self.near.clear();
        }
    }

    /// Returns whether all that has been heard found room in the draft.
    pub fn draft(&mut self, draft: &mut Draft, clocks: &Clocks, budget: &mut Budget) -> bool {
        // Matches come first, or a stop could be seen to end as one that matched nothing.
        let is_whole = self.draft_matches(draft, budget)
            && self.draft_frozen(draft, clocks, budget)
            && self.draft_rows(draft, clocks, budget)
            && self.draft_late_proofs(draft);
        for answered in self.answers.values_mut() {
            answered.is_drafted = is_whole;
        }
        is_whole
    }

    fn draft_matches(&mut self, draft: &mut Draft, budget: &mut Budget) -> bool {
        let rows = &draft.state.verdicts;
        self.matched.retain(|&epoch| rows.row(epoch).is_some_and(|it| !it.matched && !it.ended));
        for &epoch in &self.matched {
            if budget.is_spent() {
                return false;
            }
            let verdict = draft.verdict(epoch);
            verdict.matched |= !verdict.ended;
            verdict.near.clear();
            budget.spend(verdict);
        }
        self.near.retain(|&epoch, near| {
            rows.row(epoch).is_some_and(|it| it.is_open() && !it.matched && it.near != *near)
        });
        for (&epoch, near) in self.near.iter().rev().take(MOST_HINTS_PER_WRITE) {
            let verdict = draft.verdict(epoch);
            if !verdict.matched && !verdict.ended {
                verdict.near.clone_from(near);
            }
        }

        true
    }

    fn draft_frozen(&mut self, draft: &mut Draft, clocks: &Clocks, budget: &mut Budget) -> bool {
        let (rows, now) = (&draft.state.verdicts, draft.now.boot);
        self.frozen.retain(|&epoch, guards| {
            rows.row(epoch).is_some_and(|it| !it.ended && it.unconfirmed_workers().overlaps(guards))
        });
        for (&epoch, guards) in &self.frozen {
            if budget.is_spent() {
                return false;
            }
            let verdict = draft.verdict(epoch);
            if !verdict.raise(guards, WorkerState::Stopped).is_empty() {
                verdict.answered_us = verdict.answered_us.max(clocks.age(epoch, now).map(micros));
            }
            budget.spend(verdict);
        }
        true
    }

    fn draft_rows(&self, draft: &mut Draft, clocks: &Clocks, budget: &mut Budget) -> bool {
        let (state, mut sorted) = (draft.state, Sorted::of(&self.answers));
        let sought = state.sought_in_rows(&sorted.applied);
        for row in state.verdicts.listing(sought, sorted.last_of_use()) {
            if budget.is_spent() {
                return false;
            }
            let verdict = draft.verdict(row.epoch);
            // Late proofs may have raised those further than these answers would.
            let passed_over =
                if state.is_compact() { verdict.lapsed.clone() } else { Serials::default() };
            sorted.raise(verdict, &passed_over, clocks);
            if verdict == &**row {
                draft.verdicts.remove(&row.epoch);
            } else {
                budget.spend(verdict);
            }
        }
        true
    }

    fn draft_late_proofs(&self, draft: &mut Draft) -> bool {
        let state = draft.state;
        let mut late = self.answers.iter().filter(|(serial, answered)| {
            state.is_compact() && state.verdicts.has_use_for(**serial, &answered.proof)
        });
        for (&serial, answered) in late.by_ref().take(2 * draft.config.slice) {
            draft.prove_late(serial, &answered.proof, ProvedBy::Answer);
        }
        late.next().is_none()
    }
}

/// The answers, arranged for one pass over the verdicts from the oldest up.
struct Sorted<'a> {
    answers: &'a BTreeMap<Serial, Answered>,
    /// Those who have applied the record that the pass has reached.
    applied: Serials,
    /// The same workers, the highest mark first.
    marks: Vec<(Epoch, Serial)>,
    draining: BTreeMap<Epoch, Serials>,
    with_notes: Serials,
    latest_first: Vec<(BootTime, Serial)>,
}

impl<'a> Sorted<'a> {
    fn of(answers: &'a BTreeMap<Serial, Answered>) -> Self {
        let mut marks: Vec<_> = answers.iter().map(|(who, it)| (it.proof.applied, *who)).collect();
        marks.sort_unstable_by_key(|mark| Reverse(*mark));
        let mut latest_first: Vec<_> = answers.iter().map(|(who, it)| (it.at, *who)).collect();
        latest_first.sort_unstable_by_key(|answer| Reverse(*answer));
        let (mut draining, mut with_notes) = (BTreeMap::<_, Serials>::new(), Serials::default());
        for (&serial, Answered { proof, .. }) in answers {
            for &epoch in &proof.draining {
                draining.entry(epoch).or_default().insert(serial);
            }
            if proof.note.is_some() {
                with_notes.insert(serial);
            }
        }
        let applied = answers.keys().copied().collect();
        Self { answers, applied, marks, draining, with_notes, latest_first }
    }

    /// A note also explains the verdicts that its worker has yet to answer.
    fn last_of_use(&self) -> Epoch {
        let highest = self.marks.first().map_or(Epoch(0), |(mark, _)| *mark);
        if self.with_notes.is_empty() { highest } else { Epoch(u64::MAX) }
    }

    fn raise(&mut self, verdict: &mut StoredVerdict, passed_over: &Serials, clocks: &Clocks) {
        let epoch = verdict.epoch;
        while let Some((_, serial)) = self.marks.pop_if(|(mark, _)| *mark < epoch) {
            self.applied.remove(serial);
        }
        let draining = self.draining.remove(&epoch).unwrap_or_default();
        verdict.raise(&(&draining - passed_over), WorkerState::Draining);
        let stopped = verdict.raise(&(&self.applied - &draining), WorkerState::Stopped);
        let answered = self.latest_among(&stopped).and_then(|at| clocks.age(epoch, at));
        verdict.answered_us = verdict.answered_us.max(answered.map(micros));
        if verdict.ended || self.with_notes.is_empty() {
            return;
        }
        let unconfirmed = &verdict.unconfirmed_workers() & &self.with_notes;
        let first = unconfirmed.iter().take(limits::NAMES_PER_LISTED_VERDICT);
        for serial in first.chain(verdict.notes.keys().copied()).collect::<Vec<_>>() {
            let note = self.answers.get(&serial).and_then(|it| it.proof.note.as_deref());
            verdict.take_note(serial, note);
        }
    }

    /// A few workers are looked up. Of many, one is soon met among the latest answers.
    fn latest_among(&self, workers: &Serials) -> Option<BootTime> {
        if workers.len() * workers.len() <= self.answers.len() {
            return workers.iter().map(|serial| self.answers[&serial].at).max();
        }
        self.latest_first.iter().find(|(_, serial)| workers.contains(*serial)).map(|(at, _)| *at)
    }
}
