//! Rule 5: raises verdicts, from workers' answers and from the ends of their leases. The only other
//! way in which one rises is [`super::departures`], for a goodbye or an operator's word.
//!
//! Nothing here is reported. What the judge has heard goes into the next write, and operators see
//! only what is stored.

mod clocks;
mod heard;
mod schedule;

use std::time::Duration;

pub(super) use self::clocks::Clocks;
use self::heard::Heard;
use self::schedule::Schedule;
use super::contributors::{Commit, Contributor};
use super::draft::Draft;
use super::shares::Budget;
use super::timers::Timers;
use crate::base::format::{Format, Understands};
use crate::base::ids::{Epoch, Serial};
use crate::base::restriction::RestrictionKind;
use crate::base::set::Serials;
use crate::base::time::{BootTime, Now};
use crate::store::proof::Proof;
use crate::store::roster::Entry;
use crate::store::rows::{Change, Key, Row};
use crate::store::state::State;
use crate::store::verdict::{StoredVerdict, WorkerState};
use crate::store::verdicts::Sought;
use crate::wire::{Answer, Frozen};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Judge {
    pub clocks: Clocks,
    /// When the next of each verdict's waiting workers will have been waited out.
    lapses: Timers<Epoch>,
    /// When those who fail open will have been silent for as long. It proves nothing, but their
    /// entries must be closed, or a dead one could never be forgotten.
    silences: Timers<Epoch>,
    /// A lost entry holds no lease, whatever this controller's own clock has waited out.
    waits_for_lost: bool,
    heard: Heard,
    schedule: Schedule,
}

impl Judge {
    pub fn new(state: &State, now: Now) -> Self {
        let (clocks, lapses, silences, heard) = Default::default();
        let (waits_for_lost, schedule) = (waits_for_lost(state), Schedule::new());
        let mut judge = Self { clocks, lapses, silences, waits_for_lost, heard, schedule };
        for verdict in state.verdicts.open_rows() {
            let record = state.ledger.get(verdict.epoch).expect("a verdict has a record");
            judge.on_stored(
                state,
                verdict,
                &Serials::default(),
                now.wall.since(record.at),
                now.boot,
            );
        }
        judge
    }

    fn on_stored(
        &mut self,
        state: &State,
        verdict: &StoredVerdict,
        connected: &Serials,
        age: Duration,
        now: BootTime,
    ) {
        let epoch = verdict.epoch;
        if !verdict.is_open() {
            return self.forget(epoch);
        }
        if self.clocks.start(epoch, age, now) {
            self.schedule.expect(verdict, connected);
            if let Some((last, _)) =
                self.clocks.leases_end(epoch, &verdict.failing_open, &state.roster).next_back()
            {
                self.silences.set(epoch, last);
            }
        } else if self.schedule.on_stored(verdict) && !self.heard.is_empty() {
            self.schedule.at_once();
        }
        match self.clocks.leases_end(epoch, &verdict.waiting_on_leases(), &state.roster).next() {
            Some((first, _)) => self.lapses.set(epoch, first),
            None => self.lapses.remove(epoch),
        }
    }

    fn forget(&mut self, epoch: Epoch) {
        self.clocks.remove(epoch);
        self.lapses.remove(epoch);
        self.silences.remove(epoch);
        self.schedule.forget(epoch);
    }

    pub fn on_answer(
        &mut self,
        state: &State,
        entry: &Entry,
        answer: &Answer,
        understands: Understands,
        now: BootTime,
    ) {
        // Epochs from a history that this state lacks may name other records altogether.
        if answer.applied > answer.tip.epoch || !state.ledger.contains(answer.tip) {
            return;
        }
        if let Some(frozen) = &answer.frozen {
            self.on_tree_frozen(state, entry, frozen);
        }
        let (serial, rows) = (entry.serial, &state.verdicts);
        if !rows.may_await(serial) {
            return;
        }
        let is_unmatched = |epoch: &&Epoch| {
            rows.row(**epoch)
                .is_some_and(|row| !row.matched && row.state_of(serial) != WorkerState::Stopped)
        };
        answer.matched.iter().filter(is_unmatched).for_each(|&epoch| self.heard.add_match(epoch));
        if let Some(near) = answer.near.as_ref().filter(|near| is_unmatched(&&near.epoch))
            && state.identity.format >= Format::MODES
            && let Some((row, record)) = rows.row(near.epoch).zip(state.ledger.get(near.epoch))
            && let Some((_, restriction)) = record.restriction()
        {
            self.heard.add_near(row, &restriction.scope, &near.scopes);
        }
        let applied = answer.applied.min(last_understood(state, serial, understands));
        let mut draining: Vec<_> =
            answer.draining.iter().copied().filter(|it| *it <= applied).collect();
        draining.sort_unstable();
        draining.dedup();
        let proof = Proof { applied, draining, note: answer.note.clone() };
        self.heard.add(serial, &proof, now);
        self.schedule.on_answer(serial, &proof, rows, now);
    }

    fn on_tree_frozen(&mut self, state: &State, supervisor: &Entry, frozen: &Frozen) {
        let Some(tree) = supervisor.spec.tree_secret_hash else { return };
        let guards = frozen.guards.iter().filter_map(|&id| state.roster.with_id(id));
        // Freezing a guard does not freeze the work that it handed elsewhere.
        let guards = guards.filter(|guard| guard.inside == Some(tree) && !guard.has_external_work);
        let guards: Serials = guards.map(|guard| guard.serial).collect();
        for row in frozen.pauses.iter().filter_map(|&epoch| state.verdicts.row(epoch)) {
            if !row.ended && row.unconfirmed_workers().overlaps(&guards) {
                self.heard.add_frozen(row.epoch, &guards);
                self.schedule.at_once();
            }
        }
    }

    /// Counts as lapsed those who hold no lease that lacks the record.
    fn draft_lapses(&self, draft: &mut Draft, budget: &mut Budget) {
        let (state, now) = (draft.state, draft.now.boot);
        let lost = Sought { waiting: state.roster.held_by_time(), ..Sought::default() };
        let with_lost = state.verdicts.listing(lost, Epoch(u64::MAX)).map(|row| row.epoch);
        let mut room = Budget::new(draft.config);
        for epoch in self.lapses.due(now).chain(with_lost) {
            if room.is_spent() {
                break;
            }
            let verdict = draft.verdict(epoch);
            let mut overdue = state.roster.lost().clone();
            let leases = self.clocks.leases_end(epoch, &verdict.waiting, &state.roster);
            leases.take_while(|(end, _)| *end <= now).for_each(|(_, group)| overdue |= &group);
            overdue -= &verdict.failing_open;
            let lapsed = verdict.raise(&overdue, WorkerState::Lapsed);
            room.spend(verdict);
            budget.spend(verdict);
            draft.lapsed |= &lapsed;
        }
    }

    fn note_silences(&mut self, draft: &mut Draft) {
        let due: Vec<_> = self.silences.due(draft.now.boot).take(draft.config.slice).collect();
        for epoch in due {
            self.silences.remove(epoch);
            let stored = draft.state.verdicts.row(epoch).map(|row| &**row);
            if let Some(verdict) = draft.verdicts.get(&epoch).or(stored) {
                draft.lapsed |= &verdict.failing_open;
            }
        }
    }

    /// Puts the times on whatever the draft newly proves.
    pub fn stamp(&self, draft: &mut Draft) {
        let (state, rows) = (draft.state, &draft.state.verdicts);
        for (&epoch, verdict) in &mut draft.verdicts {
            // Otherwise it would show the time of its last late proof as that of being stopped.
            let is_only_lapsed = verdict.is_open() && verdict.is_settled();
            if is_only_lapsed && rows.have_all_stopped(&verdict.lapsed, epoch) {
                let made_at = state.ledger.get(epoch).map_or(draft.now.wall, |record| record.at);
                let whole = rows.with_late_proofs(verdict, made_at);
                *verdict =
                    StoredVerdict { fenced_us: verdict.fenced_us, stopped_us: None, ..whole };
            }
            verdict.stamp(self.clocks.age(epoch, draft.now.boot).unwrap_or_default());
        }
    }

    /// The last draft has been stored or has turned out empty; or else it may never be stored.
    pub fn on_draft_ended(&mut self, is_stored: bool) {
        self.heard.on_draft_ended(is_stored);
        if !is_stored && !self.heard.is_empty() {
            self.schedule.at_once();
        }
    }
}

impl Contributor for Judge {
    fn on_committed(&mut self, commit: &Commit) {
        let (state, now) = (commit.state, commit.now.boot);
        let age = commit.began_here.map_or(Duration::ZERO, |began| now.since(began));
        for change in commit.changes {
            match change {
                Change::Put(Row::Verdict(verdict)) => {
                    self.on_stored(state, verdict, commit.sessions.subscribed(), age, now);
                }
                Change::Delete(Key::Verdict(epoch)) => self.forget(*epoch),
                _ => {}
            }
        }
        self.waits_for_lost = waits_for_lost(state);
    }

    fn due_at(&self) -> BootTime {
        let lapse_at = if self.waits_for_lost { BootTime::AT_ONCE } else { self.lapses.next_at() };
        self.schedule.due_at(lapse_at.min(self.silences.next_at()))
    }

    fn contribute(&mut self, draft: &mut Draft) {
        if draft.now.boot < self.due_at() {
            return;
        }
        // Lapses wait for the answers, so that nobody who has answered is called silent.
        let mut budget = Budget::new(draft.config);
        if self.heard.draft(draft, &self.clocks, &mut budget) {
            self.draft_lapses(draft, &mut budget);
            self.note_silences(draft);
            self.schedule.on_all_drafted(budget.spent(), draft.now.boot);
        }
    }
}

fn waits_for_lost(state: &State) -> bool {
    state.verdicts.listed().waiting.overlaps(&state.roster.held_by_time())
}

/// A guard's word counts only up to the first restriction that it owes an answer and could not obey.
fn last_understood(state: &State, serial: Serial, understands: Understands) -> Epoch {
    let all = Epoch(u64::MAX);
    if understands.every_restriction() {
        return all;
    }
    // The only archived verdicts that can still rise are those of stops.
    if !understands.includes(RestrictionKind::Stop) && state.verdicts.is_lapsed_somewhere(serial) {
        return Epoch(0);
    }
    let only = || Serials::from_iter([serial]);
    let sought = Sought { waiting: only(), lapsed: only(), draining: only() };
    let is_beyond_it =
        |epoch: &Epoch| state.ledger.kind(*epoch).is_some_and(|kind| !understands.includes(kind));
    let first = state.verdicts.listing(sought, all).map(|row| row.epoch).find(is_beyond_it);
    first.map_or(all, Epoch::previous)
}
