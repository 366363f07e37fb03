//! The verdicts that have rows of their own, the late proofs, and which workers are still owed for.

use std::sync::Arc;

use imbl::OrdMap;

use crate::base::ids::{Epoch, Serial};
use crate::base::set::{Epochs, Serials};
use crate::base::time::{WallTime, micros};
use crate::store::archive::Archive;
use crate::store::proof::{LateProof, Proof, ProvedBy};
use crate::store::verdict::{StoredVerdict, WorkerState};

/// Open rows are summed up in blocks of this many epochs, so that a search for a worker can pass
/// over a block at a time. An index by worker would cost workers times stops.
const EPOCHS_PER_BLOCK: u64 = 256;

fn block_of(epoch: Epoch) -> Epoch {
    Epoch(epoch.0 - epoch.0 % EPOCHS_PER_BLOCK)
}

/// The workers whom some open rows list in each state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Listed {
    pub waiting: Serials,
    pub lapsed: Serials,
    pub draining: Serials,
}

impl Listed {
    fn of(verdict: &StoredVerdict) -> Self {
        let StoredVerdict { waiting, lapsed, draining, .. } = verdict;
        Self { waiting: waiting.clone(), lapsed: lapsed.clone(), draining: draining.clone() }
    }

    fn sum(all: impl Iterator<Item = Self>) -> Self {
        all.fold(Self::default(), |mut sum, next| {
            sum.waiting |= &next.waiting;
            sum.lapsed |= &next.lapsed;
            sum.draining |= &next.draining;
            sum
        })
    }
}

/// Whom a search is for, by the state in which a row lists them.
pub type Sought = Listed;

impl Sought {
    fn finds(&self, waiting: &Serials, lapsed: &Serials, draining: &Serials) -> bool {
        self.waiting.overlaps(waiting)
            || self.lapsed.overlaps(lapsed)
            || self.draining.overlaps(draining)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Verdicts {
    /// A row here takes the place of what an archive holds for the same epoch.
    rows: OrdMap<Epoch, Arc<StoredVerdict>>,
    /// By first epoch, and only those that have an open row.
    blocks: OrdMap<Epoch, Listed>,
    listed: Listed,
    /// The last archived stop that lists each worker as lapsed, until a late proof reaches it.
    last_archived_lapse: OrdMap<Serial, Epoch>,
    late: OrdMap<Serial, Arc<Vec<Arc<LateProof>>>>,
    with_late_proofs: Serials,
}

impl Verdicts {
    /// Call [`Verdicts::sum_up`] after this, and after [`Verdicts::remove`].
    pub(super) fn put(&mut self, verdict: Arc<StoredVerdict>) {
        self.rows.insert(verdict.epoch, verdict);
    }

    pub(super) fn remove(&mut self, epoch: Epoch) {
        self.rows.remove(&epoch);
    }

    pub(super) fn sum_up(&mut self, changed: impl Iterator<Item = Epoch>) {
        let mut blocks: Vec<_> = changed.map(block_of).collect();
        blocks.sort_unstable();
        blocks.dedup();
        for &block in &blocks {
            let sum = Listed::sum(self.open_in(block).map(|row| Listed::of(row)));
            if sum == Listed::default() {
                self.blocks.remove(&block);
            } else {
                self.blocks.insert(block, sum);
            }
        }
        if !blocks.is_empty() {
            self.listed = self.listed_from(Epoch(0));
        }
    }

    /// The archives come newest first, so that each worker is noted once.
    pub(super) fn note_lapses<'a>(&mut self, archives: impl Iterator<Item = &'a Archive>) {
        let mut noted = Serials::default();
        for archive in archives {
            let groups = archive.lapsed.iter();
            let mut groups: Vec<_> =
                groups.filter_map(|(who, of)| Some((of.iter().next_back()?, who))).collect();
            groups.sort_unstable_by_key(|(last, _)| *last);
            for (last, workers) in groups.into_iter().rev() {
                for serial in (workers - &noted).iter() {
                    if self.last_proof(serial).is_none_or(|late| late.proof.applied < last) {
                        self.last_archived_lapse.insert(serial, last);
                    }
                }
                noted |= workers;
            }
        }
    }

    pub(super) fn put_late_proof(&mut self, late: Arc<LateProof>) {
        let serial = late.serial;
        if self.last_archived_lapse.get(&serial).is_some_and(|last| *last <= late.proof.applied) {
            self.last_archived_lapse.remove(&serial);
        }
        self.with_late_proofs.insert(serial);
        Arc::make_mut(self.late.entry(serial).or_default()).push(late);
    }

    pub fn row(&self, epoch: Epoch) -> Option<&Arc<StoredVerdict>> {
        self.rows.get(&epoch)
    }

    pub fn rows(&self) -> impl DoubleEndedIterator<Item = &Arc<StoredVerdict>> {
        self.rows.values()
    }

    /// Oldest first. Late proofs may have raised some of them all the way.
    pub fn open_rows(&self) -> impl Iterator<Item = &Arc<StoredVerdict>> {
        self.blocks.keys().flat_map(|&block| self.open_in(block))
    }

    fn open_in(&self, block: Epoch) -> impl DoubleEndedIterator<Item = &Arc<StoredVerdict>> {
        let rows = self.rows.range(block..Epoch(block.0.saturating_add(EPOCHS_PER_BLOCK)));
        rows.map(|(_, row)| row).filter(|row| row.is_open())
    }

    /// Everybody whom an open row lists.
    pub fn listed(&self) -> &Listed {
        &self.listed
    }

    /// The same from that epoch on, and perhaps from a little before.
    pub fn listed_from(&self, epoch: Epoch) -> Listed {
        Listed::sum(self.blocks.range(block_of(epoch)..).map(|(_, block)| block.clone()))
    }

    /// The open rows up to `through` that list any of the sought, oldest first.
    pub fn listing(
        &self,
        sought: Sought,
        through: Epoch,
    ) -> impl DoubleEndedIterator<Item = &Arc<StoredVerdict>> {
        let in_block = sought.clone();
        let blocks = self.blocks.range(..=through);
        let blocks =
            blocks.filter(move |(_, it)| in_block.finds(&it.waiting, &it.lapsed, &it.draining));
        let rows = blocks.flat_map(|(&block, _)| self.open_in(block));
        rows.filter(move |it| {
            it.epoch <= through && sought.finds(&it.waiting, &it.lapsed, &it.draining)
        })
    }

    pub fn late_proofs(&self) -> impl Iterator<Item = &Arc<LateProof>> {
        self.late.values().flat_map(|proofs| proofs.iter())
    }

    pub fn last_proof(&self, serial: Serial) -> Option<&LateProof> {
        self.late.get(&serial)?.last().map(Arc::as_ref)
    }

    /// Whether it is lapsed in some verdict that no late proof has raised all the way.
    pub fn is_lapsed_somewhere(&self, serial: Serial) -> bool {
        let proved = self.last_proof(serial).map(|late| &late.proof);
        let is_lapsed_in_a_row = || {
            let sought = Sought { lapsed: Serials::from_iter([serial]), ..Sought::default() };
            let last = self.listing(sought, Epoch(u64::MAX)).next_back();
            last.is_some_and(|last| proved.is_none_or(|proved| proved.applied < last.epoch))
        };
        proved.is_some_and(|proved| !proved.draining.is_empty())
            || self.last_archived_lapse.contains_key(&serial)
            || (self.listed.lapsed.contains(serial) && is_lapsed_in_a_row())
    }

    /// Whether this, as a late proof, could raise the worker in some verdict.
    pub(crate) fn has_use_for(&self, serial: Serial, proof: &Proof) -> bool {
        let none = Proof::default();
        let last = self.last_proof(serial).map_or(&none, |late| &late.proof);
        let is_lapsed_in_a_row = || {
            let sought = Sought { lapsed: Serials::from_iter([serial]), ..Sought::default() };
            self.listing(sought, proof.applied)
                .next_back()
                .is_some_and(|it| it.epoch > last.applied)
        };
        let is_lapsed = || {
            self.last_archived_lapse.contains_key(&serial)
                || (self.listed.lapsed.contains(serial) && is_lapsed_in_a_row())
        };
        last.draining.iter().any(|epoch| proof.state_in(*epoch) == WorkerState::Stopped)
            || (proof.applied > last.applied && is_lapsed())
    }

    /// Whether some verdict has yet to count it as stopped.
    pub fn awaits(&self, serial: Serial) -> bool {
        self.listed.waiting.contains(serial)
            || self.listed.draining.contains(serial)
            || self.is_lapsed_somewhere(serial)
    }

    /// The same, but quick enough for every renewal, and true of some who are no longer awaited.
    pub(crate) fn may_await(&self, serial: Serial) -> bool {
        let Listed { waiting, lapsed, draining } = &self.listed;
        [waiting, lapsed, draining].iter().any(|listed| listed.contains(serial))
            || self.is_lapsed_somewhere(serial)
    }

    /// All of whom [`Verdicts::awaits`] may be true.
    pub(crate) fn perhaps_awaited(&self) -> impl Iterator<Item = Serial> {
        let Listed { waiting, lapsed, draining } = &self.listed;
        let in_archives = self.last_archived_lapse.keys().copied();
        let listed = [waiting, lapsed, draining, &self.with_late_proofs];
        listed.into_iter().flat_map(Serials::iter).chain(in_archives)
    }

    /// The verdict of a record made at `made_at`, with what its lapsed workers have since proved.
    pub(crate) fn with_late_proofs(
        &self,
        stored: &StoredVerdict,
        made_at: WallTime,
    ) -> StoredVerdict {
        let (mut verdict, epoch) = (stored.clone(), stored.epoch);
        if !stored.is_open() {
            return verdict;
        }
        let (mut stopped, mut last_at) = (Serials::default(), made_at);
        let mut forgotten = Vec::new();
        for serial in (&stored.lapsed & &self.with_late_proofs).iter() {
            let proofs = &self.late[&serial];
            let first =
                proofs.partition_point(|it| it.proof.state_in(epoch) < WorkerState::Stopped);
            let Some(late) = proofs.get(first) else {
                let last = &proofs.last().expect("there is one").proof;
                if last.state_in(epoch) == WorkerState::Draining {
                    verdict.raise(&Serials::from_iter([serial]), WorkerState::Draining);
                    verdict.take_note(serial, last.note.as_deref());
                }
                continue;
            };
            stopped.insert(serial);
            last_at = last_at.max(late.at);
            match &late.by {
                ProvedBy::Answer => {
                    let answered = Some(micros(late.at.since(made_at)));
                    verdict.answered_us = verdict.answered_us.max(answered);
                }
                ProvedBy::Goodbye => {}
                ProvedBy::Forgetting(name) => forgotten.push((late.at, name)),
            }
        }
        forgotten.sort_by_key(|(at, _)| *at);
        verdict.name_forgotten(forgotten.into_iter().map(|(_, name)| name));
        verdict.raise(&stopped, WorkerState::Stopped);
        verdict.stamp(last_at.since(made_at));
        verdict
    }

    /// Those of `epochs` in which late proofs have yet to raise one of `lapsed` to stopped.
    pub(crate) fn unproved(&self, lapsed: &Serials, epochs: &Epochs) -> Epochs {
        let (mut applied, mut draining) = (Epoch(u64::MAX), Epochs::default());
        for serial in lapsed.iter() {
            let Some(late) = self.last_proof(serial) else { return epochs.clone() };
            applied = applied.min(late.proof.applied);
            draining |= &late.proof.draining.iter().copied().collect();
        }
        epochs.iter().filter(|epoch| *epoch > applied || draining.contains(*epoch)).collect()
    }

    /// Whether late proofs have raised all of these lapsed workers to stopped.
    pub(crate) fn have_all_stopped(&self, lapsed: &Serials, epoch: Epoch) -> bool {
        let state = |serial| self.last_proof(serial).map(|late| late.proof.state_in(epoch));
        lapsed.iter().all(|serial| state(serial) == Some(WorkerState::Stopped))
    }
}
