//! What a renewal or a goodbye calls for, given the state. Nothing here changes anything.

use super::Config;
use super::barriers::Fresh;
use super::workers::{Leaving, PendingGoodbye, PendingRenewal};
use crate::base::format::Format;
use crate::base::head::Head;
use crate::base::limits;
use crate::base::mode::Mode;
use crate::base::problem::{Code, Problem};
use crate::base::role::Permission;
use crate::store::access::Caller;
use crate::store::roster::{Entry, Presence};
use crate::store::state::State;
use crate::wire::{Join, Renewal};

pub(super) enum Admission<'a> {
    /// The state holds the worker's open entry.
    Lease(&'a Entry),
    /// This entry must be written first.
    Reopen(Entry),
    Join(Caller<'a>, &'a Join),
    /// The worker has shown history that this store lacks.
    Halt(Head),
    Refuse(Problem),
    /// Its worker should still hear of stops, so that it can answer them.
    RefuseButPush(Problem, &'a Entry),
}

pub(super) fn renewal<'a>(
    state: &'a State,
    config: &Config,
    pending: &'a Fresh<PendingRenewal>,
) -> Admission<'a> {
    let renewal = &pending.renewal;
    if let Some(halted) = state.halted() {
        return Admission::Refuse(halted);
    }
    // The head comes before the token, which may itself be among the lost records.
    if let Some(head) = renewal.head
        && (head.ledger != state.ledger_id() || !state.ledger.contains(head.tip()))
    {
        return unknown_head(state, head);
    }
    let caller = match state.caller(pending.credential) {
        Ok(caller) => caller,
        Err(problem) => return Admission::Refuse(problem),
    };
    match (state.roster.with_id(renewal.entry), &renewal.join) {
        (Some(entry), _) if !entry.kept_for_verdict => {
            known_entry(state, config, caller, entry, renewal)
        }
        (None, Some(_)) if pending.is_expired && !state.goodbyes.contains(&renewal.entry) => {
            let why = "the token has expired, or is not yet valid, so it can make no new entry";
            Admission::Refuse(Code::Forbidden.because(why))
        }
        (None, Some(join)) if !state.goodbyes.contains(&renewal.entry) => {
            match may_join(state, config, caller, join) {
                Ok(()) => Admission::Join(caller, join),
                Err(problem) => Admission::Refuse(problem),
            }
        }
        _ => Admission::Refuse(Code::UnknownEntry.because("the roster has no such entry")),
    }
}

/// Rule 3: a head that this ledger's key signed, and that the store lacks, shows a rollback.
fn unknown_head(state: &State, head: Head) -> Admission<'_> {
    let lineage = &state.identity.lineage;
    if lineage.retired.contains(&head.ledger) {
        let why = "the ledger was recovered; join its successor";
        return Admission::Refuse(Code::LedgerRetired.because(why));
    }
    if head.is_signed_by(lineage.key) {
        return Admission::Halt(head);
    }
    let why = "this controller keeps another ledger than the one that the worker joined";
    Admission::Refuse(Code::OtherLedger.because(why))
}

fn known_entry<'a>(
    state: &State,
    config: &Config,
    caller: Caller,
    entry: &'a Entry,
    renewal: &Renewal,
) -> Admission<'a> {
    if !caller.speaks_for(entry) {
        let why = "this token does not speak for that entry";
        return Admission::Refuse(Code::Forbidden.because(why));
    }
    if let Err(problem) = may_renew(state, config, caller, entry) {
        return Admission::RefuseButPush(problem, entry);
    }
    let external_work_version = renewal.external_work_version;
    let has_news_of_work = external_work_version > entry.external_work_version;
    let trouble = renewal.trouble.clone().filter(|_| state.identity.format >= Format::MODES);
    let counts_budgets = counts_budgets(state, renewal);
    let has_news =
        has_news_of_work || trouble != entry.trouble || counts_budgets != entry.counts_budgets;
    if entry.presence == Presence::Open && entry.token == caller.token.id && !has_news {
        return Admission::Lease(entry);
    }
    let mut reopened = Entry {
        presence: Presence::Open,
        token: caller.token.id,
        trouble,
        counts_budgets,
        ..entry.clone()
    };
    if has_news_of_work {
        reopened.has_external_work = external_work_version % 2 == 1;
        reopened.external_work_version = external_work_version;
    }
    Admission::Reopen(reopened)
}

pub(super) fn counts_budgets(state: &State, renewal: &Renewal) -> bool {
    renewal.understands.budgets() && state.identity.format >= Format::BUDGETS
}

fn may_renew(state: &State, config: &Config, caller: Caller, entry: &Entry) -> Result<(), Problem> {
    caller.may_join(&entry.spec)?;
    entry.spec.require_within(config.max_lease).map_err(|why| Code::Invalid.because(why))?;
    let is_counted = entry.presence != Presence::Lost && entry.token == caller.token.id;
    if is_counted { Ok(()) } else { require_room(state, config, caller) }
}

fn may_join(state: &State, config: &Config, caller: Caller, join: &Join) -> Result<(), Problem> {
    caller.may_join(&join.spec)?;
    join.spec.validate(config.max_lease).map_err(|why| Code::Invalid.because(why))?;
    if join.spec.mode != Mode::Enforce {
        let refused = |why| {
            Code::Forbidden.because(format!("the mode `{}` is refused: {why}", join.spec.mode))
        };
        state.require_format(Format::MODES).map_err(refused)?;
    }
    if join.spec.hold_limit_ms.is_some() {
        state.require_format(Format::ISSUERS).map_err(|why| Code::Forbidden.because(why))?;
    }
    if let Some(hash) = join.spec.tree_secret_hash {
        let holder = state.roster.supervisor_with(hash);
        let is_shared = holder.is_some_and(|other| Some(other.id) != join.replaces);
        if caller.supervisor.is_some() || is_shared {
            let why = "a supervisor cannot run inside, or share, another's tree";
            return Err(Code::Forbidden.because(why));
        }
    }
    require_room(state, config, caller)
}

fn require_room(state: &State, config: &Config, caller: Caller) -> Result<(), Problem> {
    if state.roster.workers_of(caller.token.id).len() < config.entries_per_token {
        return Ok(());
    }
    Err(Code::Limit.because(format!(
        "the token `{}` has {} workers, which is the controller's --workers-per-token",
        caller.token.name, config.entries_per_token
    )))
}

pub(super) enum Parting<'a> {
    Remove(&'a Entry),
    /// It may have overtaken its join.
    Remember,
    /// There is nothing more that this goodbye can do.
    Farewell,
    /// The sender asks again, and another controller or a later state may know better.
    Ignore,
}

pub(super) fn goodbye(state: &State, goodbye: PendingGoodbye) -> Parting<'_> {
    let PendingGoodbye { credential, entry: id, leaving, .. } = goodbye;
    let Ok(caller) = state.caller(credential) else { return Parting::Ignore };
    match state.roster.with_id(id) {
        Some(entry) if !caller.speaks_for(entry) => Parting::Ignore,
        // The process has ended, and the work that it handed elsewhere has not.
        Some(entry) if entry.has_external_work && leaving == Leaving::Witnessed => {
            Parting::Farewell
        }
        // Rule 5: its work goes on, so its leaving must raise no verdict.
        Some(entry) if leaving == Leaving::Released && state.verdicts.awaits(entry.serial) => {
            Parting::Ignore
        }
        Some(entry) => Parting::Remove(entry),
        None if state.goodbyes.contains(&id) => Parting::Farewell,
        None if caller.require(Permission::Work).is_err() => Parting::Farewell,
        None if state.goodbyes.len() >= limits::REMEMBERED_GOODBYES => Parting::Ignore,
        None => Parting::Remember,
    }
}
