//! The append-only, hash-chained list of records, and its indexes.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use imbl::OrdMap;

use crate::base::head::Tip;
use crate::base::ids::{Digest, Epoch, LedgerId};
use crate::base::named::{self, Named};
use crate::base::problem::{Code, Problem};
use crate::base::restriction::{Restriction, RestrictionKind};
use crate::base::scope::Scope;
use crate::base::set::Epochs;
use crate::base::spec::Spec;
use crate::store::archive::{self, Archive};
use crate::store::damage::Damage;
use crate::store::firing::Firing;
use crate::store::postings::Postings;
use crate::store::record::{Event, Record};

/// A record, with what it takes to tell workers of it without reading any other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Filed {
    pub record: Arc<Record>,
    pub restriction: Option<Arc<Restriction>>,
    /// For a resume: the scope of each epoch that it lifts.
    pub lifted: Vec<Scope>,
}

impl Filed {
    fn new(record: Arc<Record>, lifted: Vec<Scope>) -> Self {
        let restriction = record.restriction().map(|(_, restriction)| restriction.into());
        Self { record, restriction, lifted }
    }

    /// Where the workers are that must hear of it.
    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        scopes_of(&self.record, &self.lifted)
    }
}

fn scopes_of<'a>(record: &'a Record, lifted: &'a [Scope]) -> impl Iterator<Item = &'a Scope> {
    let drilled = if let Event::Drill { scope } = &record.event { Some(scope) } else { None };
    let agents = record.agent_token().into_iter().flat_map(|(_, scopes)| scopes);
    let budgets = record.changed_budget().into_iter().flat_map(|(_, scopes)| scopes);
    record.restricted_scope().into_iter().chain(lifted).chain(drilled).chain(agents).chain(budgets)
}

/// A recovery leaves a gap in the epochs, where records were lost.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ledger {
    /// By first epoch. They hold all the records before the `recent`.
    archives: OrdMap<Epoch, Arc<Archive>>,
    recent: OrdMap<Epoch, Arc<Filed>>,
    tip: Tip,
    by_id: Postings,
    on_scope: Postings,
    beneath_scope: Postings,
    stops: Epochs,
    pauses: Epochs,
    in_force: Epochs,
    /// The stops and pauses that go by a worker's name.
    by_name: Epochs,
    /// By the epoch of the recovery.
    retired: OrdMap<Epoch, LedgerId>,
}

impl Ledger {
    pub(super) fn new() -> Self {
        let (archives, recent, by_id, on_scope, beneath_scope) = Default::default();
        let (stops, pauses, in_force, by_name, retired) = Default::default();
        let tip = Tip { epoch: Epoch(0), hash: Digest::ZERO };
        Self {
            archives,
            recent,
            tip,
            by_id,
            on_scope,
            beneath_scope,
            stops,
            pauses,
            in_force,
            by_name,
            retired,
        }
    }

    pub(super) fn append(&mut self, record: Arc<Record>) {
        let lifts: &[Epoch] =
            if let Event::Resume { lifts, .. } = &record.event { lifts } else { &[] };
        let mut cursor = self.cursor();
        let mut scope_at = |epoch| cursor.get(epoch)?.record.restricted_scope().cloned();
        // No controller lifts what is not a restriction. If one had, everybody would be told.
        let lifted = lifts.iter().map(|&epoch| scope_at(epoch).unwrap_or_else(Scope::root));
        let lifted: Vec<_> = lifted.collect();
        self.index(&record, &lifted);
        self.recent.insert(record.epoch, Filed::new(record, lifted).into());
    }

    /// For a ledger that is being loaded.
    pub(super) fn append_archive(&mut self, archive: Arc<Archive>) -> Result<(), Damage> {
        if archive.previous != self.tip.hash || archive.first <= self.tip.epoch {
            return Err(Damage::BrokenChain(archive.first));
        }
        let records = archive.open_records()?;
        for epoch in archive.epochs() {
            let (record, lifted) = records.get(epoch)?;
            self.index(&record, &lifted);
        }
        self.archives.insert(archive.first, archive);
        Ok(())
    }

    /// The archive holds the oldest of the recent records.
    pub(super) fn move_to_archive(&mut self, archive: Arc<Archive>) {
        for epoch in archive.epochs() {
            self.recent.remove(&epoch);
        }
        self.archives.insert(archive.first, archive);
    }

    fn index(&mut self, record: &Record, lifted: &[Scope]) {
        let epoch = record.epoch;
        match &record.event {
            Event::Stop { id, .. } | Event::Pause { id, .. } => {
                let is_stop = matches!(record.event, Event::Stop { .. });
                if is_stop { &mut self.stops } else { &mut self.pauses }.insert(epoch);
                self.in_force.insert(epoch);
                if record.named().is_some() {
                    self.by_name.insert(epoch);
                }
                self.by_id.insert(id, epoch);
                if let Some(firing) = Firing::from_id(id) {
                    self.by_id.insert(&firing.alert, epoch);
                }
            }
            Event::Resume { lifts, .. } => {
                lifts.iter().for_each(|it| _ = self.in_force.remove(*it))
            }
            Event::Recover { retired, .. } => _ = self.retired.insert(epoch, *retired),
            _ => {}
        }
        for scope in scopes_of(record, lifted) {
            self.on_scope.insert(scope.as_str(), epoch);
            for above in scope.covering().filter(|above| *above != scope.as_str()) {
                self.beneath_scope.insert(above, epoch);
            }
        }
        self.tip = record.tip();
    }

    pub fn tip(&self) -> Tip {
        self.tip
    }

    /// Rule 3: an archived record counts as much as a recent one.
    pub fn contains(&self, tip: Tip) -> bool {
        let recent = || self.recent.get(&tip.epoch).map(|filed| filed.record.tip());
        tip == self.tip
            || recent().or_else(|| self.archive_of(tip.epoch)?.tip_at(tip.epoch)) == Some(tip)
    }

    pub fn get(&self, epoch: Epoch) -> Option<Arc<Record>> {
        Some(self.cursor().get(epoch)?.record.clone())
    }

    /// For reading many records, in order.
    pub fn cursor(&self) -> Cursor<'_> {
        Cursor { ledger: self, open: None, archives_opened: 0 }
    }

    /// Those of all the records strictly between the two.
    pub fn epochs(&self, after: Epoch, before: Epoch) -> impl DoubleEndedIterator<Item = Epoch> {
        let start = self.archive_of(after).map_or(after, |archive| archive.first);
        let before = before.max(after);
        let archived = self.archives.range(start..before).flat_map(|(_, it)| it.epochs());
        let recent = self.recent.range(after..before).map(|(epoch, _)| *epoch);
        archived.chain(recent).filter(move |epoch| after < *epoch && *epoch < before)
    }

    pub fn archives(&self) -> impl DoubleEndedIterator<Item = &Arc<Archive>> {
        self.archives.values()
    }

    pub(crate) fn archive_of(&self, epoch: Epoch) -> Option<&Archive> {
        let (_, archive) = self.archives.get_prev(&epoch)?;
        archive.span().contains(&epoch).then_some(archive)
    }

    /// The records that are in no archive, oldest first.
    pub fn recent(&self) -> impl ExactSizeIterator<Item = &Arc<Filed>> {
        self.recent.values()
    }

    pub(crate) fn recent_after(&self, epoch: Epoch) -> impl Iterator<Item = &Arc<Filed>> {
        self.recent.range(epoch.next()..).map(|(_, filed)| filed)
    }

    pub(crate) fn kind(&self, epoch: Epoch) -> Option<RestrictionKind> {
        let stop = self.stops.contains(epoch).then_some(RestrictionKind::Stop);
        stop.or(self.pauses.contains(epoch).then_some(RestrictionKind::Pause))
    }

    /// The ledger that this record was made in, if a recovery has since retired it.
    pub(crate) fn id_at(&self, epoch: Epoch) -> Option<LedgerId> {
        self.retired.get_next(&epoch.next()).map(|(_, retired)| *retired)
    }

    pub fn restriction_with_id(&self, id: &str) -> Option<Restriction> {
        self.by_id.get(id, Epoch(0)).find_map(|epoch| {
            let record = self.get(epoch)?;
            record.restriction().filter(|(own, _)| ***own == *id).map(|(_, found)| found)
        })
    }

    /// The restriction that a command with this id would repeat.
    pub(crate) fn repeated_by(&self, id: &str) -> Option<Restriction> {
        self.restriction_with_id(id).or_else(|| {
            let firing = Firing::from_id(id)?;
            let record = self.get(self.by_id.get(&firing.alert, Epoch(0)).next_back()?)?;
            let (last_id, last) = record.restriction()?;
            firing.repeats(&Firing::from_id(last_id)?, record.at).then_some(last)
        })
    }

    pub fn in_force(&self) -> &Epochs {
        &self.in_force
    }

    pub(crate) fn stops_in_force(&self) -> Epochs {
        &self.in_force & &self.stops
    }

    /// The records on exactly this scope, oldest first.
    pub(crate) fn on<'a>(
        &'a self,
        scope: &str,
    ) -> impl DoubleEndedIterator<Item = Epoch> + use<'a> {
        self.on_scope.get(scope, Epoch(0))
    }

    /// The records on or above `scope`, in no order.
    pub(crate) fn covering(&self, scope: &Scope) -> impl Iterator<Item = Epoch> {
        scope.covering().flat_map(|above| self.on(above))
    }

    /// The records after `after` that are on, above or beneath any of these scopes, oldest first.
    pub(crate) fn overlapping<'a>(
        &self,
        scopes: impl Iterator<Item = &'a Scope>,
        after: Epoch,
    ) -> impl Iterator<Item = Epoch> {
        self.merged_from(scopes, &[], after)
    }

    /// The records after `after` that may concern this worker, oldest first.
    pub(crate) fn concerning(&self, spec: &Spec, after: Epoch) -> impl Iterator<Item = Epoch> {
        // Most pushes are of the last record alone, which is quicker to look at than the indexes.
        let is_alone = after.next() == self.tip.epoch && !self.recent.is_empty();
        let indexed = (!is_alone && after < self.tip.epoch)
            .then(|| self.merged_from(spec.interests(), &self.name_scopes(spec), after));
        is_alone.then_some(self.tip.epoch).into_iter().chain(indexed.into_iter().flatten())
    }

    /// Those among them that go by its name.
    pub(crate) fn naming(&self, spec: &Spec, after: Epoch) -> impl Iterator<Item = Epoch> {
        self.merged_from(std::iter::empty(), &self.name_scopes(spec), after)
    }

    fn name_scopes(&self, spec: &Spec) -> Vec<Scope> {
        if self.by_name.is_empty() {
            return Vec::new();
        }
        named::names_of(&spec.name).map(Scope::of_worker).collect()
    }

    fn merged_from<'a, 's, I: Iterator<Item = &'s Scope>>(
        &'a self,
        scopes: I,
        exactly: &[Scope],
        after: Epoch,
    ) -> impl Iterator<Item = Epoch> + use<'a, 's, I> {
        let mut lists =
            Vec::from_iter(exactly.iter().map(|it| self.on_scope.get(it.as_str(), after)));
        for scope in scopes.filter(|_| after < self.tip.epoch) {
            lists.extend(scope.covering().map(|above| self.on_scope.get(above, after)));
            lists.push(self.beneath_scope.get(scope.as_str(), after));
        }
        merged(lists)
    }

    pub(crate) fn by_name(&self) -> &Epochs {
        &self.by_name
    }

    /// The scopes that decide who may see and lift the record at `epoch`, which is on `scope`.
    pub(crate) fn audience(&self, epoch: Epoch, scope: &Scope) -> Vec<Scope> {
        let record = self.by_name.contains(epoch).then(|| self.get(epoch)).flatten();
        record.and_then(|it| it.named().map(Named::audience)).unwrap_or_else(|| vec![scope.clone()])
    }
}

/// Joins rising lists into one, without repeats.
fn merged(mut lists: Vec<impl Iterator<Item = Epoch>>) -> impl Iterator<Item = Epoch> {
    let firsts = lists.iter_mut().enumerate();
    let mut next: BinaryHeap<_> =
        firsts.filter_map(|(number, list)| Some(Reverse((list.next()?, number)))).collect();
    let mut last = None;
    let with_repeats = std::iter::from_fn(move || {
        let Reverse((epoch, number)) = next.pop()?;
        next.extend(lists[number].next().map(|later| Reverse((later, number))));
        Some(epoch)
    });
    with_repeats.filter(move |epoch| last.replace(*epoch) != Some(*epoch))
}

/// Reads records, and keeps the last archive that it needed open.
pub struct Cursor<'a> {
    ledger: &'a Ledger,
    open: Option<archive::Records<'a>>,
    pub archives_opened: usize,
}

impl Cursor<'_> {
    pub fn get(&mut self, epoch: Epoch) -> Option<Arc<Filed>> {
        const READ_BEFORE: &str = "an archive is read whole before it is taken";
        if let Some(recent) = self.ledger.recent.get(&epoch) {
            return Some(recent.clone());
        }
        if !self.open.as_ref().is_some_and(|open| open.holds(epoch)) {
            self.open = Some(self.ledger.archive_of(epoch)?.open_records().expect(READ_BEFORE));
            self.archives_opened += 1;
        }
        let (record, lifted) = self.open.as_ref()?.get(epoch).expect(READ_BEFORE);
        Some(Filed::new(record.into(), lifted).into())
    }

    pub fn restriction(&mut self, epoch: Epoch) -> Option<Arc<Restriction>> {
        self.get(epoch)?.restriction.clone()
    }
}

pub(crate) fn no_restriction_at(epoch: Epoch) -> Problem {
    Code::NotFound
        .because(format!("there is no stop or pause at epoch {epoch}; `killcord log` lists them"))
}
