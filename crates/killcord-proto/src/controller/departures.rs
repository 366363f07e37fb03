//! Rule 5: a worker that has said goodbye, or that an admin has forgotten, counts as stopped in every
//! verdict. Its entry goes with the last of them, which may be some writes later.

use std::collections::{BTreeMap, BTreeSet};

use super::contributors::{Commit, Contributor};
use super::draft::Draft;
use super::shares::Budget;
use crate::base::ids::{Epoch, Serial, WorkerId};
use crate::base::limits;
use crate::base::set::Serials;
use crate::base::time::BootTime;
use crate::store::proof::{Proof, ProvedBy};
use crate::store::record::Event;
use crate::store::roster::Entry;
use crate::store::rows::{Change, Row};
use crate::store::verdict::{StoredVerdict, WorkerState};

#[derive(Clone, Copy)]
pub(super) struct Departure<'a> {
    pub entry: &'a Entry,
    /// It rests on an admin's word, and not on a goodbye.
    pub is_forgotten: bool,
}

pub(super) fn settle(draft: &mut Draft, departing: &BTreeMap<Serial, Departure>) {
    if departing.is_empty() {
        return;
    }
    let unfinished = raise_rows(draft, departing);
    let state = draft.state;
    for (&serial, &Departure { entry, is_forgotten }) in departing {
        if unfinished.contains(serial) {
            // A goodbye is drafted again by its request, and a forgotten worker by `Forgetting`.
            if is_forgotten && draft.sealed {
                draft.put_entry(Entry { kept_for_verdict: true, ..entry.clone() });
            }
            continue;
        }
        if state.is_compact() && state.verdicts.is_lapsed_somewhere(serial) {
            let name = || ProvedBy::Forgetting(entry.spec.name.clone());
            let by = if is_forgotten { name() } else { ProvedBy::Goodbye };
            let everything = Proof { applied: state.ledger.tip().epoch, ..Proof::default() };
            draft.prove_late(serial, &everything, by);
        }
        draft.remove_entry(serial);
    }
}

/// Returns those whom rows may still list, since the write had no room for more.
fn raise_rows(draft: &mut Draft, departing: &BTreeMap<Serial, Departure>) -> Serials {
    let (state, all) = (draft.state, departing.keys().copied().collect::<Serials>());
    let forgotten = departing.iter().filter(|(_, it)| it.is_forgotten).map(|(serial, _)| *serial);
    let forgotten: Serials = forgotten.collect();
    let raise = |verdict: &mut StoredVerdict| {
        let named = &verdict.unconfirmed_workers() & &forgotten;
        verdict.name_forgotten(named.iter().map(|serial| &departing[&serial].entry.spec.name));
        verdict.raise(&all, WorkerState::Stopped);
    };
    // These may list them otherwise than the stored rows do.
    draft.verdicts.values_mut().for_each(raise);
    let mut budget = Budget::new(draft.config);
    for row in state.verdicts.listing(state.sought_in_rows(&all), Epoch(u64::MAX)) {
        if budget.is_spent() {
            let rest = state.verdicts.listed_from(row.epoch);
            return &(&rest.waiting | &rest.lapsed) | &rest.draining;
        }
        let verdict = draft.verdict(row.epoch);
        raise(verdict);
        budget.spend(verdict);
    }
    Serials::default()
}

/// The workers whose `forget` did not fit in its own write. Every controller that saw that write goes
/// on with it. If they all restart first, the workers stay unconfirmed and can be forgotten again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Forgetting(BTreeSet<WorkerId>);

impl Contributor for Forgetting {
    fn on_committed(&mut self, commit: &Commit) {
        let is_forget = commit.changes.iter().any(|change| {
            matches!(change, Change::Put(Row::Record(record))
                if matches!(record.event, Event::Forget { automatic: false, .. }))
        });
        for change in commit.changes.iter().filter(|_| is_forget) {
            if let Change::Put(Row::Entry(entry)) = change {
                self.0.insert(entry.id);
            }
        }
        // One that comes back does so under a new id.
        self.0.retain(|id| commit.state.roster.with_id(*id).is_some());
    }

    fn due_at(&self) -> BootTime {
        if self.0.is_empty() { BootTime::NEVER } else { BootTime::AT_ONCE }
    }

    fn contribute(&mut self, draft: &mut Draft) {
        let roster = &draft.state.roster;
        for &id in self.0.iter().take(limits::ROSTER_CHANGES_PER_WRITE) {
            if let Some(entry) = roster.with_id(id).filter(|_| !draft.has_touched(id)) {
                draft.depart(Departure { entry, is_forgotten: true });
            }
        }
    }
}
