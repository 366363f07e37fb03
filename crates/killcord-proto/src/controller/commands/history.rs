//! The commands that rest on an admin's word: `forget`, `recover` and `upgrade`.

use std::collections::BTreeSet;

use super::{Decision, Outcome, require_count};
use crate::base::format::Format;
use crate::base::ids::{LedgerId, Serial};
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::controller::departures::Departure;
use crate::controller::draft::Draft;
use crate::store::access::Caller;
use crate::store::record::{Author, Event};
use crate::store::recovery::{self, FailOpen, Succession};
use crate::store::roster::Presence;
use crate::store::rows::{Change, Identity, Row};

pub(super) fn forget(
    draft: &mut Draft,
    caller: Caller,
    serials: &[Serial],
    author: Author,
) -> Result<Decision, Problem> {
    let state = draft.state;
    caller.require(Permission::Forget)?;
    require_count("workers", serials.len(), limits::ROSTER_CHANGES_PER_WRITE)?;
    let mut entries = Vec::new();
    for &serial in serials.iter().collect::<BTreeSet<_>>() {
        let entry = state.roster.get(serial);
        let entry = entry.ok_or_else(|| {
            Code::NotFound.because(format!("worker #{serial} is not on the roster"))
        })?;
        caller.require_on_stored(Permission::Forget, entry.spec.interests())?;
        // A mistaken word must not cost the fence, so it is taken only once the lease is over.
        let is_awaited = state.verdicts.listed().waiting.contains(serial) && !entry.fails_open();
        if entry.presence != Presence::Lost && (!entry.kept_for_verdict || is_awaited) {
            return Err(Code::Conflict.because(format!(
                "{} (#{serial}) may still hold a lease; it can be forgotten once `killcord status` shows it lapsed",
                entry.spec.name
            )));
        }
        entries.push(entry);
    }
    for &entry in &entries {
        draft.depart(Departure { entry, is_forgotten: true });
    }
    let workers = entries.iter().map(|entry| entry.spec.name.clone()).collect();
    Ok(Decision::Drafted(Outcome::Recorded(
        draft.record(Event::Forget { workers, automatic: false }, author),
    )))
}

pub(super) fn recover(
    draft: &mut Draft,
    caller: Caller,
    retire: LedgerId,
    successor: LedgerId,
    force: bool,
    never_fail_open: bool,
    author: Author,
) -> Result<Decision, Problem> {
    let state = draft.state;
    caller.require_on(Permission::Administer, [&Scope::root()])?;
    if retire != state.ledger_id() {
        return Err(Code::Conflict
            .because(format!("the ledger is now {}, not {retire}", state.ledger_id())));
    }
    if state.halt.is_none() && !force {
        return Err(Code::Conflict
            .because("no lost history has been noticed, so there is nothing to recover from"));
    }
    let succession = Succession {
        ledger: successor,
        also_known: Vec::new(),
        max_lease: draft.config.max_lease,
        fail_open: FailOpen::given(never_fail_open),
        author,
        at: draft.now.wall,
    };
    let (changes, stop) = recovery::succeed(state, succession);
    for change in changes {
        draft.change(change);
    }
    Ok(Decision::Drafted(Outcome::Recorded(stop)))
}

pub(super) fn upgrade(
    draft: &mut Draft,
    caller: Caller,
    to: Format,
    author: Author,
) -> Result<Decision, Problem> {
    caller.require_on(Permission::Administer, [&Scope::root()])?;
    let identity = &*draft.state.identity;
    if to == identity.format {
        return Ok(Decision::AlreadySo(Outcome::Current));
    }
    if to < identity.format || to > Format::NEWEST {
        return Err(Code::Invalid.because(format!(
            "the ledger has format {}, and this controller can only raise that, as far as {}",
            identity.format,
            Format::NEWEST
        )));
    }
    draft.change(Change::Put(Row::Identity(Identity { format: to, ..identity.clone() }.into())));
    Ok(Decision::Drafted(Outcome::Recorded(draft.record(Event::Upgrade { format: to }, author))))
}
