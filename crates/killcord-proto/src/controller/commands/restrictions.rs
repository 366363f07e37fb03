//! Stops, pauses, resumes and drills.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Decision, Outcome, require_count};
use crate::api::Resumed;
use crate::base::budget::AccountId;
use crate::base::ids::Epoch;
use crate::base::limits;
use crate::base::named::Named;
use crate::base::problem::{Code, Problem};
use crate::base::restriction::RestrictionKind;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::controller::draft::Draft;
use crate::controller::lanes;
use crate::store::access::Caller;
use crate::store::firing::Firing;
use crate::store::ledger::no_restriction_at;
use crate::store::record::{Author, Event, Record};
use crate::store::state::State;

/// What a stop or a pause is placed on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Scope(Scope),
    Worker(Arc<str>),
}

impl Target {
    /// What its record would hold, if the caller may place it.
    pub(crate) fn resolve(&self, caller: Caller) -> Result<(Scope, Option<Named>), Problem> {
        match self {
            Self::Scope(scope) => {
                caller.require_on(Permission::Restrict, [scope])?;
                Ok((scope.clone(), None))
            }
            Self::Worker(name) => {
                caller.require(Permission::Restrict)?;
                let named = Named { name: name.clone(), within: caller.token.scopes.clone() };
                Ok((Scope::of_worker(name), Some(named)))
            }
        }
    }
}

impl From<Scope> for Target {
    fn from(scope: Scope) -> Self {
        Self::Scope(scope)
    }
}

/// Rule 4: the same id again gives the same record.
pub(super) fn restrict(
    draft: &mut Draft,
    caller: Caller,
    kind: RestrictionKind,
    target: &Target,
    id: &Arc<str>,
    skip_grace: bool,
    author: Author,
) -> Result<Decision, Problem> {
    let (scope, worker) = target.resolve(caller)?;
    if let Some(first) = draft.state.ledger.repeated_by(id) {
        if first.kind == kind && first.scope == scope && first.worker.is_some() == worker.is_some()
        {
            return Ok(Decision::AlreadySo(Outcome::Repeated(first.epoch)));
        }
        let (kind, scope, epoch) = (first.kind, caller.name_of(&first.scope), first.epoch);
        return Err(Code::Conflict.because(format!(
            "the id `{id}` already names the {kind} on {scope} at epoch {epoch}; choose another id"
        )));
    }
    let claim = Firing::from_id(id).map_or_else(|| id.clone(), |firing| firing.alert.into());
    if !draft.restriction_ids.insert(claim) {
        return Ok(Decision::NextWrite);
    }

    let concerned = draft.state.roster.reached_by(&scope, worker.as_ref());
    let matched = if worker.is_some() {
        let mut entries = concerned.iter().filter_map(|serial| draft.state.roster.get(serial));
        entries.any(|entry| !entry.stands_for_lost_roster())
    } else {
        draft.state.matches(&scope)
    };
    let event = match kind {
        RestrictionKind::Stop => Event::Stop { scope, id: id.clone(), skip_grace, worker },
        RestrictionKind::Pause => Event::Pause { scope, id: id.clone(), worker },
    };
    let epoch = draft.record(event, author);
    draft.await_answers(epoch, concerned, matched);
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}

pub(super) fn drill(
    draft: &mut Draft,
    caller: Caller,
    scope: &Scope,
    author: Author,
) -> Result<Decision, Problem> {
    caller.require_on(Permission::Drill, [scope])?;
    let epoch = draft.record(Event::Drill { scope: scope.clone() }, author);
    draft.await_drill(epoch, scope);
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}

/// Rule 4: it names the epochs that it lifts, so a late one cannot lift a newer stop.
pub(super) fn resume(
    draft: &mut Draft,
    caller: Caller,
    epochs: &[Epoch],
    author: Author,
) -> Result<Decision, Problem> {
    let state = draft.state;
    caller.require(Permission::Resume)?;
    require_count("epochs", epochs.len(), limits::LIFTS_PER_RESUME)?;
    if draft.lifted.len() + epochs.len() > limits::LIFTS_PER_RESUME {
        return Ok(Decision::NextWrite);
    }
    let (mut cursor, mut lifts) = (state.ledger.cursor(), Vec::new());
    for &epoch in epochs.iter().collect::<BTreeSet<_>>() {
        let restriction = cursor.restriction(epoch).ok_or_else(|| no_restriction_at(epoch))?;
        caller.require_on_stored(
            Permission::Resume,
            &state.ledger.audience(epoch, &restriction.scope),
        )?;
        if state.ledger.in_force().contains(epoch) {
            lifts.push(restriction);
        }
    }
    if lifts.is_empty() {
        return Ok(Decision::AlreadySo(Outcome::Resumed(Resumed::default())));
    }
    if lifts.iter().any(|restriction| draft.lifted.contains(&restriction.epoch)) {
        return Ok(Decision::NextWrite);
    }
    for pause in lifts.iter().filter(|restriction| restriction.kind == RestrictionKind::Pause) {
        draft.end_verdict(pause.epoch);
    }
    let lifted: Vec<_> = lifts.iter().map(|restriction| restriction.epoch).collect();
    draft.lifted.extend(&lifted);
    draft.further_cost = lanes::cost_of_resume(&lifts, &state.roster);
    let records = lifted.iter().filter_map(|epoch| cursor.get(*epoch));
    let warnings = records
        .filter_map(|it| grants_nothing_more(state, &it.record))
        .take(limits::NAMES_PER_LISTED_VERDICT)
        .collect();
    let epoch = Some(draft.record(Event::Resume { lifts: lifted.clone() }, author));
    Ok(Decision::Drafted(Outcome::Resumed(Resumed { epoch, lifted, warnings })))
}

/// What must be said on lifting a budget's trip.
fn grants_nothing_more(state: &State, record: &Record) -> Option<String> {
    let stored = state.budgets.named(record.author.budgets_name()?)?;
    let (name, scope) = (&stored.budget.name, record.restriction()?.1.scope);
    let child =
        stored.budget.each.as_ref().and_then(|each| each.child_toward(&scope)).map(Scope::known);
    let account = state.budgets.account(stored, &AccountId { budget: stored.id, child });
    (account.trip == Some(record.epoch)).then(|| format!(
 "resuming grants nothing more: what would spend the budget {name} for {scope} waits until {}. `killcord budget reset {name} {scope}` gives it the whole limit again", stored.window_end()))
}
