//! The next write, while it is being put together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::Config;
use super::departures::{self, Departure};
use crate::base::head::Tip;
use crate::base::ids::{Epoch, Serial, TokenId, WorkerId};
use crate::base::limits;
use crate::base::scope::Scope;
use crate::base::set::Serials;
use crate::base::time::{BootTime, Now, millis};
use crate::store::deadlines::{Deadline, Expiry};
use crate::store::proof::{LateProof, Proof, ProvedBy};
use crate::store::record::{Author, Event, Record};
use crate::store::roster::Entry;
use crate::store::rows::{Change, Counters, Key, Row};
use crate::store::state::State;
use crate::store::verdict::{StoredVerdict, WorkerState};

/// Everything in a draft is decided from `state`, and the write succeeds only if the store is still
/// there. Two decisions about one thing do not share a draft: the second waits for the next write.
pub(super) struct Draft<'a> {
    pub state: &'a State,
    pub config: &'a Config,
    pub now: Now,
    /// The reading of the ledger's clock.
    pub clock: BootTime,
    stores_clock: bool,
    pub counters: Counters,
    pub verdicts: BTreeMap<Epoch, StoredVerdict>,
    pub restriction_ids: BTreeSet<Arc<str>>,
    /// The stops and pauses that it lifts, or asks to have lifted.
    pub claimed: BTreeSet<Epoch>,
    /// What the last command costs, beyond what was known when it arrived.
    pub further_cost: Duration,
    pub joins_per_token: BTreeMap<TokenId, usize>,
    /// Set by a command that nothing else may share a write with.
    pub sealed: bool,
    /// False when it is the turn of the work that such a command kept out of the last write.
    pub may_seal: bool,
    /// Those whom some verdict has newly found silent for their whole lease.
    pub lapsed: Serials,
    departing: BTreeMap<Serial, Departure<'a>>,
    late_proofs: BTreeMap<Serial, LateProof>,
    tip: Tip,
    changes: Vec<Change>,
    touched_ids: BTreeSet<WorkerId>,
    touched_serials: BTreeSet<Serial>,
}

impl<'a> Draft<'a> {
    pub fn new(state: &'a State, config: &'a Config, now: Now, clock: BootTime) -> Self {
        Self {
            state,
            config,
            now,
            clock,
            stores_clock: false,
            counters: state.counters,
            verdicts: BTreeMap::new(),
            restriction_ids: BTreeSet::new(),
            claimed: BTreeSet::new(),
            further_cost: Duration::ZERO,
            joins_per_token: BTreeMap::new(),
            sealed: false,
            may_seal: true,
            lapsed: Serials::default(),
            departing: BTreeMap::new(),
            late_proofs: BTreeMap::new(),
            tip: state.ledger.tip(),
            changes: Vec::new(),
            touched_ids: BTreeSet::new(),
            touched_serials: BTreeSet::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.verdicts.is_empty() && self.departing.is_empty()
    }

    pub fn change(&mut self, change: Change) {
        self.changes.push(change);
    }

    pub fn record(&mut self, event: Event, author: Author) -> Epoch {
        let record =
            Record::new(self.tip.epoch.next(), self.tip.hash, self.now.wall, event, author);
        self.tip = record.tip();
        self.change(Change::Put(Row::Record(record.into())));
        self.tip.epoch
    }

    pub fn store_clock(&mut self) {
        if !std::mem::replace(&mut self.stores_clock, true) {
            self.change(Change::Put(Row::Clock(self.clock)));
        }
    }

    /// The clock is stored with it, or a controller that had counted further would end it early.
    pub fn deadline(&mut self, span: Duration) -> Deadline {
        self.store_clock();
        Deadline::after(span, self.clock, self.now.wall)
    }

    pub fn expiry(&mut self, lifetime: Duration) -> Expiry {
        Expiry { lifetime_ms: millis(lifetime), deadline: self.deadline(lifetime), warned: false }
    }

    pub fn changes_a_token(&self) -> bool {
        self.changes.iter().any(|change| matches!(change, Change::Put(Row::Token(_))))
    }

    /// A drill promises nothing of work, so it asks the same of every mode.
    pub fn await_drill(&mut self, epoch: Epoch, scope: &Scope) {
        let roster = &self.state.roster;
        let concerned = roster.concerned_by(scope);
        let lapsed = &concerned & roster.lost();
        let waiting = &concerned - &lapsed;
        let described = |serial| {
            let entry = roster.get(serial)?;
            Some(format!("{}: {}", entry.spec.name, entry.trouble.as_ref()?))
        };
        let troubled = &waiting & roster.troubled();
        let troubles =
            troubled.iter().filter_map(described).take(limits::NAMES_PER_LISTED_VERDICT).collect();
        let (concerned, matched) = (concerned.len(), self.state.matches(scope));
        let verdict = StoredVerdict {
            epoch,
            concerned,
            matched,
            waiting,
            lapsed,
            troubles,
            ..StoredVerdict::default()
        };
        self.verdicts.insert(epoch, verdict);
    }

    /// Starts the verdict of a record in this draft. A worker that joins in this write or later is not
    /// among the `concerned`: its first view holds the record.
    pub fn await_answers(&mut self, epoch: Epoch, concerned: Serials, matched: bool) {
        let roster = &self.state.roster;
        let observers = &concerned & roster.observers();
        let obeying = &concerned - &observers;
        let lapsed = &obeying & &roster.held_by_time();
        let verdict = StoredVerdict {
            epoch,
            concerned: concerned.len(),
            matched,
            waiting: &obeying - &lapsed,
            failing_open: &obeying & roster.failing_open(),
            lapsed,
            observers,
            ..StoredVerdict::default()
        };
        self.verdicts.insert(epoch, verdict);
    }

    /// It never changes again, and keeps the names of those whose entries may go.
    pub fn end_verdict(&mut self, epoch: Epoch) {
        let (state, drafted) = (self.state, self.verdicts.get(&epoch));
        let stored = state.verdicts.row(epoch).map(Arc::as_ref);
        let Some(open) = drafted.or(stored).filter(|verdict| verdict.is_open()) else { return };
        let made_at = state.ledger.get(epoch).map_or(self.now.wall, |record| record.at);
        let mut verdict = state.verdicts.with_late_proofs(open, made_at);
        let named = |(serial, _)| Some((serial, state.roster.get(serial)?.spec.name.clone()));
        verdict.last_names =
            verdict.unconfirmed().filter_map(named).take(limits::NAMES_PER_VERDICT).collect();
        verdict.ended = true;
        self.verdicts.insert(epoch, verdict);
    }

    /// A drill from cron must not keep a dead worker's entry for ever, and neither must a budget.
    pub fn end_settled_drills(&mut self) {
        let is_drill = |epoch: Epoch| {
            let new = self.changes.iter().find_map(|change| match change {
                Change::Put(Row::Record(record)) if record.epoch == epoch => Some(record.clone()),
                _ => None,
            });
            let record = new.or_else(|| self.state.ledger.get(epoch));
            record.is_some_and(|record| {
                matches!(record.event, Event::Drill { .. } | Event::BudgetSet { .. })
            })
        };
        let settled = self.verdicts.values().filter(|it| it.is_open() && it.is_settled());
        let epochs = settled.map(|it| it.epoch).filter(|it| self.state.ledger.kind(*it).is_none());
        for epoch in epochs.filter(|epoch| is_drill(*epoch)).collect::<Vec<_>>() {
            self.end_verdict(epoch);
        }
    }

    /// The verdict must be new in this draft, or have a row.
    pub fn verdict(&mut self, epoch: Epoch) -> &mut StoredVerdict {
        let stored = || (**self.state.verdicts.row(epoch).expect("it has a row")).clone();
        self.verdicts.entry(epoch).or_insert_with(stored)
    }

    /// Raises a worker in every verdict that lists it as lapsed.
    pub fn prove_late(&mut self, serial: Serial, proof: &Proof, by: ProvedBy) {
        let last = self.state.verdicts.last_proof(serial);
        let number = last.map_or(0, |last| last.number + 1);
        let proof = last.map_or_else(|| proof.clone(), |last| last.proof.with(proof));
        self.late_proofs.insert(serial, LateProof { serial, number, at: self.now.wall, by, proof });
    }

    pub fn has_touched(&self, id: WorkerId) -> bool {
        let entry = self.state.roster.with_id(id);
        self.touched_ids.contains(&id)
            || entry.is_some_and(|e| self.touched_serials.contains(&e.serial))
    }

    pub fn put_entry(&mut self, entry: Entry) {
        self.touched_ids.insert(entry.id);
        self.touched_serials.insert(entry.serial);
        self.change(Change::Put(Row::Entry(entry)));
    }

    pub fn remember_goodbye(&mut self, id: WorkerId) {
        self.touched_ids.insert(id);
        self.change(Change::Put(Row::Goodbye(id)));
    }

    /// Whether a verdict waits for this worker, be it one that is begun in this very write.
    pub fn awaits(&self, serial: Serial) -> bool {
        let mut new = self.verdicts.range(self.state.ledger.tip().epoch.next()..);
        self.state.verdicts.awaits(serial)
            || new.any(|(_, verdict)| verdict.state_of(serial) != WorkerState::Stopped)
    }

    /// For a worker that is known to have ended. See [`departures`].
    pub fn depart(&mut self, departure: Departure<'a>) {
        self.touched_serials.insert(departure.entry.serial);
        self.departing.insert(departure.entry.serial, departure);
    }

    /// Comes after everything else that raises a verdict.
    pub fn settle_departures(&mut self) {
        let departing = std::mem::take(&mut self.departing);
        departures::settle(self, &departing);
    }

    /// No verdict may be left waiting for it.
    pub fn remove_entry(&mut self, serial: Serial) {
        self.touched_serials.insert(serial);
        self.change(Change::Delete(Key::Entry(serial)));
    }

    pub fn finish(self) -> Vec<Change> {
        let Self { state, counters, verdicts, late_proofs, mut changes, .. } = self;
        let is_news =
            |new: &StoredVerdict| state.verdicts.row(new.epoch).is_none_or(|old| **old != *new);
        let raised = verdicts.into_values().filter(is_news).map(|it| Row::Verdict(it.into()));
        let late = late_proofs.into_values().map(|it| Row::LateProof(it.into()));
        changes.extend(raised.chain(late).map(Change::Put));
        if counters != state.counters {
            changes.push(Change::Put(Row::Counters(counters)));
        }
        changes
    }
}
