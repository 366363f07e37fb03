//! The joins, returns and goodbyes that wait for a write to the roster.

use std::collections::VecDeque;
use std::sync::Arc;

use super::admission::{self, Admission, Parting};
use super::barriers::Fresh;
use super::contributors::{Commit, Contributor};
use super::departures::Departure;
use super::draft::Draft;
use super::workers::{Leaving, PendingGoodbye, PendingRenewal};
use crate::base::limits;
use crate::base::time::BootTime;
use crate::store::access::Caller;
use crate::store::roster::{Entry, Presence};
use crate::wire::{Join, Renewal};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum RosterRequest {
    Renewal(Fresh<PendingRenewal>),
    Goodbye(PendingGoodbye),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct RosterRequests(VecDeque<RosterRequest>);

impl RosterRequests {
    pub fn push(&mut self, request: RosterRequest) {
        self.0.push_back(request);
    }

    pub fn take_all(&mut self) -> VecDeque<RosterRequest> {
        std::mem::take(&mut self.0)
    }

    /// Those that the last write may have dealt with.
    pub fn take_first(&mut self) -> Vec<RosterRequest> {
        self.0.drain(..self.0.len().min(limits::ROSTER_CHANGES_PER_WRITE)).collect()
    }

    /// Gives back their places to those that were pushed again after [`Self::take_first`].
    pub fn move_to_front(&mut self, last: usize) {
        self.0.rotate_right(last);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

impl Contributor for RosterRequests {
    /// The controller takes the first after each write, and puts back those that still need one.
    fn on_committed(&mut self, _: &Commit) {}

    fn due_at(&self) -> BootTime {
        if self.0.is_empty() { BootTime::NEVER } else { BootTime::AT_ONCE }
    }

    fn contribute(&mut self, draft: &mut Draft) {
        for request in self.0.iter().take(limits::ROSTER_CHANGES_PER_WRITE) {
            match request {
                RosterRequest::Renewal(pending) => draft_renewal(draft, pending),
                RosterRequest::Goodbye(goodbye) => draft_goodbye(draft, *goodbye),
            }
        }
    }
}

fn draft_renewal(draft: &mut Draft, pending: &Fresh<PendingRenewal>) {
    let id = pending.renewal.entry;
    if draft.has_touched(id) {
        return;
    }
    match admission::renewal(draft.state, draft.config, pending) {
        Admission::Reopen(entry) => draft.put_entry(entry),
        Admission::Join(caller, join) => draft_join(draft, &pending.renewal, caller, join),
        _ => {}
    }
}

/// Leaves the draft alone if something in it has to be committed first.
fn draft_join(draft: &mut Draft, renewal: &Renewal, caller: Caller, join: &Join) {
    let (state, token) = (draft.state, caller.token.id);
    let joined_in_draft = draft.joins_per_token.get(&token).copied().unwrap_or(0);
    if join.replaces.is_some_and(|old| draft.has_touched(old))
        || state.roster.workers_of(token).len() + joined_in_draft >= draft.config.entries_per_token
    {
        return;
    }
    draft.joins_per_token.insert(token, joined_in_draft + 1);
    // Taking over its old serial number lets a forgotten worker answer the verdicts that name it.
    let former = join.replaces.and_then(|old| state.roster.with_id(old));
    let serial = match former.filter(|old| old.spec == join.spec && caller.speaks_for(old)) {
        Some(old) => old.serial,
        None => {
            draft.counters.last_serial = draft.counters.last_serial.next();
            draft.counters.last_serial
        }
    };

    draft.put_entry(Entry {
        serial,
        id: renewal.entry,
        token,
        spec: Arc::clone(&join.spec),
        presence: Presence::Open,
        joined_at: draft.now.wall,
        has_external_work: join.has_external_work,
        external_work_version: 0,
        inside: caller.supervisor.and_then(|outer| outer.spec.tree_secret_hash),
        kept_for_verdict: false,
        trouble: None,
        counts_budgets: admission::counts_budgets(state, renewal),
    });
}

fn draft_goodbye(draft: &mut Draft, goodbye: PendingGoodbye) {
    if draft.has_touched(goodbye.entry) {
        return;
    }
    match admission::goodbye(draft.state, goodbye) {
        // Rule 5: a stop in this very write waits for it.
        Parting::Remove(entry)
            if goodbye.leaving == Leaving::Released && draft.awaits(entry.serial) => {}
        Parting::Remove(entry) => {
            draft.depart(Departure { entry, is_forgotten: false });
            // Its own join may yet arrive a second time, and would leave a lost entry.
            let goodbyes = &draft.state.goodbyes;
            if goodbyes.len() < limits::REMEMBERED_GOODBYES && !goodbyes.contains(&entry.id) {
                draft.remember_goodbye(goodbye.entry);
            }
        }
        Parting::Remember => draft.remember_goodbye(goodbye.entry),
        Parting::Farewell | Parting::Ignore => {}
    }
}
