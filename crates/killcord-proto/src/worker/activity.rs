//! What a worker has begun, refused and had cut. No decision depends on it.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use super::Worker;
use crate::base::grant::Grant;
use crate::base::ids::Epoch;
use crate::base::limits;
use crate::base::refusal::Refusal;
use crate::base::scope::Scope;
use crate::base::spec::Spec;
use crate::base::tally::{self, Effect, Effects, Figures, Key, SLOT, Series, Table};
use crate::base::time::{BootTime, millis};
use crate::wire::{EncodedReport, Report, ToController};

const ROWS: usize = 500;
const RECENT_GRANTS: usize = 1024;

#[derive(Clone, Debug)]
pub(super) struct Activity {
    table: Table,
    /// Actions that are not in the table yet. A grant that is used again costs one addition.
    recent: Vec<(Grant, u64)>,
    /// Where each is in that list, by the address of its scopes.
    places: BTreeMap<usize, usize>,
    slot_end: BootTime,
    stops: Effects,
    /// Whether the controller at the other end lacks something.
    pub has_news: bool,
    has_counted: bool,
}

fn key<'a>(scopes: impl Iterator<Item = &'a Scope>, spec: &Spec) -> Key {
    Key::of(scopes.filter(|scope| !spec.scopes.contains(scope)).cloned())
}

impl Activity {
    pub fn new() -> Self {
        let (recent, places, slot_end, stops, has_news, has_counted) = Default::default();
        Self { table: Table::new(ROWS), recent, places, slot_end, stops, has_news, has_counted }
    }

    #[inline]
    pub fn begun(&mut self, grant: &Grant, spec: &Spec, now: BootTime) {
        self.keep_time(spec, now);
        self.has_news = true;
        match self.places.get(&grant.address()) {
            Some(&place) => self.recent[place].1 += 1,
            None => self.first_begun(grant, spec),
        }
    }

    #[cold]
    fn first_begun(&mut self, grant: &Grant, spec: &Spec) {
        if self.recent.len() == RECENT_GRANTS {
            self.flush(spec);
        }
        self.has_counted = true;
        self.places.insert(grant.address(), self.recent.len());
        self.recent.push((grant.clone(), 1));
    }

    fn flush(&mut self, spec: &Spec) {
        self.places.clear();
        for (grant, count) in self.recent.drain(..) {
            let figures = Figures { actions: Series::now(count), ..Figures::default() };
            self.table.add(key(grant.scopes(), spec), figures);
        }
    }

    #[inline]
    pub fn keep_time(&mut self, spec: &Spec, now: BootTime) {
        if now >= self.slot_end {
            self.turn(spec, now);
        }
    }

    #[cold]
    fn turn(&mut self, spec: &Spec, now: BootTime) {
        self.flush(spec);
        let late = now.since(self.slot_end);
        self.table.age(tally::slots_in(late + SLOT));
        let into_slot = Duration::from_nanos((late.as_nanos() % SLOT.as_nanos()) as u64);
        self.slot_end = now + (SLOT - into_slot);
    }

    pub fn cut(&mut self, grant: &Grant, stop: Epoch, spec: &Spec) {
        let figures = Figures { cut: Series::now(1), ..Figures::default() };
        self.table.add(key(grant.scopes(), spec), figures);
        self.stops.add(stop, Effect { cut: 1, refused: 0 });
        self.has_news = true;
    }

    /// Whatever was sent before may not have arrived.
    pub fn start_over(&mut self) {
        self.has_news = self.has_counted;
    }
}

impl Worker {
    /// Counts work that was turned away for good. What is only held may yet begin.
    pub fn count_refusal(&mut self, asked: &[&Scope], refusal: &Refusal, now: BootTime) {
        let Refusal::Stopped { epoch, scope, .. } = refusal else { return };
        let (activity, spec) = (&mut self.activity, &self.spec);
        activity.keep_time(spec, now);
        let is_known = asked.iter().copied().chain(&spec.scopes).any(|it| scope.covers(it));
        let scopes = asked.iter().copied().chain((!is_known).then_some(scope));
        let figures = Figures { refused: Series::now(1), ..Figures::default() };
        activity.table.add(key(scopes, spec), figures);
        activity.stops.add(*epoch, Effect { cut: 0, refused: 1 });
        (activity.has_news, activity.has_counted) = (true, true);
    }

    /// For a process that is about to end with no goodbye. It gives back its allowances, and asks for a
    /// renewal if one would carry a report. Returns a number for [`Worker::has_been_served`].
    pub fn report_now(&mut self, now: BootTime) -> Option<u64> {
        self.budgets.give_back(now);
        let has_news = self.activity.has_news || !self.budgets.is_quiet();
        (has_news && self.is_connected() && self.has_lease(now)).then(|| self.renew_now())
    }

    /// What is to ride on a message that this worker is about to send.
    pub fn report_for(&mut self, message: &ToController, now: BootTime) -> Option<EncodedReport> {
        let (activity, spec) = (&mut self.activity, &self.spec);
        let is_due = match message {
            // No controller keeps the report of an entry that it does not have yet.
            ToController::Renew(renewal) => renewal.join.is_none() && activity.has_news,
            ToController::Goodbye { witnessed, .. } => !witnessed && activity.has_counted,
            ToController::Answer { .. }
            | ToController::Statement { .. }
            | ToController::Release { .. } => false,
        };
        if !is_due {
            return None;
        }
        activity.has_news = false;
        activity.keep_time(spec, now);
        activity.flush(spec);
        let mut table = activity.table.clone();
        for grant in self.actions.grants() {
            table.add(key(grant.scopes(), spec), Figures { running: 1, ..Figures::default() });
        }
        let slot_ms = millis(SLOT - activity.slot_end.since(now).min(SLOT));
        let json = table.encode_within(limits::ACTIVITY_BYTES, |rows| {
            let report = Report { slot_ms, rows, stops: activity.stops.clone() };
            serde_json::to_string(&report).expect("a report is plain data")
        });
        EncodedReport::within_limit(&json?)
    }
}

// For the model check: two workers that differ only here behave alike.
impl PartialEq for Activity {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Activity {}

impl Hash for Activity {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
