//! Lifting stops and pauses, which may take two people.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Decision, Outcome, require_count};
use crate::api::Resumed;
use crate::base::budget::AccountId;
use crate::base::ids::Epoch;
use crate::base::problem::{Code, Problem};
use crate::base::restriction::RestrictionKind;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::base::time::format_duration;
use crate::base::{limits, text};
use crate::controller::draft::Draft;
use crate::controller::lanes;
use crate::store::access::Caller;
use crate::store::deadlines::{Asking, Lifting};
use crate::store::ledger::no_restriction_at;
use crate::store::record::{Author, Event, Record};
use crate::store::rows::{Change, Key, Row};
use crate::store::state::State;

/// Rule 4: it names the epochs that it lifts, so a late one cannot lift a newer stop. It lifts all of
/// them or none.
pub(super) fn resume(
    draft: &mut Draft,
    caller: Caller,
    epochs: &[Epoch],
    overrides: bool,
    author: Author,
) -> Result<Decision, Problem> {
    let state = draft.state;
    let permission = if overrides { Permission::Override } else { Permission::Resume };
    caller.require(permission)?;
    require_count("epochs", epochs.len(), limits::LIFTS_PER_RESUME)?;
    if draft.claimed.len() + epochs.len() > limits::LIFTS_PER_RESUME {
        return Ok(Decision::NextWrite);
    }
    let (mut cursor, mut lifts, mut records) = (state.ledger.cursor(), Vec::new(), Vec::new());
    for &epoch in epochs.iter().collect::<BTreeSet<_>>() {
        let restriction = cursor.restriction(epoch).ok_or_else(|| no_restriction_at(epoch))?;
        caller.require_on_stored(permission, &state.ledger.audience(epoch, &restriction.scope))?;
        if state.ledger.in_force().contains(epoch) {
            lifts.push(restriction);
            records.extend(cursor.get(epoch).map(|filed| filed.record.clone()));
        }
    }
    if lifts.is_empty() {
        return Ok(Decision::AlreadySo(Outcome::Resumed(Resumed::default())));
    }
    if lifts.iter().any(|restriction| draft.claimed.contains(&restriction.epoch)) {
        return Ok(Decision::NextWrite);
    }

    let locked = Vec::from_iter(records.iter().filter(|it| state.is_locked(it)).map(|it| it.epoch));
    let overridden = overrides && !locked.is_empty();
    let mut asked_by = Vec::new();
    if !locked.is_empty() {
        require_standing(&locked, overrides, &author)?;
    }
    if !locked.is_empty() && !overrides {
        match others_who_asked(state, &locked, &author) {
            Some(others) => asked_by = others,
            None => return Ok(ask(draft, &locked, caller, author)),
        }
    }

    draft.further_cost = lanes::cost_of_resume(&lifts, &state.roster);
    let warnings = records
        .iter()
        .filter_map(|record| grants_nothing_more(state, record))
        .take(limits::NAMES_PER_LISTED_VERDICT)
        .collect();
    let lifted: Vec<_> = lifts.iter().map(|restriction| restriction.epoch).collect();
    lifted.iter().for_each(|epoch| prepare_to_lift(draft, *epoch));
    let event = Event::Resume { lifts: lifted.clone(), asked_by, overridden };
    let epoch = Some(draft.record(event, author));
    Ok(Decision::Drafted(Outcome::Resumed(Resumed { epoch, lifted, warnings })))
}

/// All that goes with a resume's record.
pub(in crate::controller) fn prepare_to_lift(draft: &mut Draft, epoch: Epoch) {
    draft.claimed.insert(epoch);
    if draft.state.ledger.kind(epoch) == Some(RestrictionKind::Pause) {
        draft.end_verdict(epoch);
    }
    if draft.state.liftings.contains_key(&epoch) {
        draft.change(Change::Delete(Key::Lifting(epoch)));
    }
}

/// A token is nobody, so making more of them gains nothing.
fn require_standing(locked: &[Epoch], overrides: bool, author: &Author) -> Result<(), Problem> {
    let lacks = if author.person.is_none() && !overrides {
        "A token counts as nobody: sign in with `killcord login`, or as an admin use --override"
    } else if author.reason.is_empty() {
        "Give a reason"
    } else {
        return Ok(());
    };
    Err(Code::Locked.because(format!(
        "nothing was lifted: it takes two people to lift {}. {lacks}",
        text::some_of(locked.iter())
    )))
}

/// Their names, if somebody else has asked for each of these very epochs.
fn others_who_asked(state: &State, locked: &[Epoch], author: &Author) -> Option<Vec<Arc<str>>> {
    let mut cursor = state.ledger.cursor();
    let other = |epoch: &Epoch| {
        let mut askers = state.requests(*epoch).filter_map(|it| cursor.get(it.record));
        Some(askers.find(|it| !it.record.author.is_same_person(author))?.record.author.by.clone())
    };
    let names: BTreeSet<_> = locked.iter().map(other).collect::<Option<_>>()?;
    Some(names.into_iter().collect())
}

/// Two who have asked are enough for anybody to be the other of a pair.
fn ask(draft: &mut Draft, locked: &[Epoch], caller: Caller, author: Author) -> Decision {
    let (state, mut cursor) = (draft.state, draft.state.ledger.cursor());
    let earlier = |epoch: &Epoch| Vec::from_iter(state.requests(*epoch));
    let is_new = |epoch: &&Epoch| match earlier(epoch)[..] {
        [] => true,
        [only] => {
            cursor.get(only.record).is_some_and(|it| !it.record.author.is_same_person(&author))
        }
        _ => false,
    };
    let new = Vec::from_iter(locked.iter().filter(is_new));
    let waiting = Outcome::Waiting(format!(
        "nothing is lifted yet: lifting {} waits for a second person, who must sign in and resume \
         the same within {}",
        text::some_of(locked.iter()),
        format_duration(limits::REQUEST_LASTS)
    ));
    if new.is_empty() {
        return Decision::AlreadySo(waiting);
    }
    let record = draft.record(Event::ResumeAsked { lifts: locked.into() }, author);
    let lapses = draft.deadline(limits::REQUEST_LASTS);
    for epoch in new {
        // A second request does not keep the first alive.
        let mut requests = earlier(epoch);
        let first = state.liftings.get(epoch).filter(|_| !requests.is_empty());
        let deadline = first.map_or(lapses, |it| it.deadline);
        requests.push(Asking { record, sign_in: caller.token.id });
        draft.claimed.insert(*epoch);
        draft.change(Change::Put(Row::Lifting(Lifting { epoch: *epoch, deadline, requests })));
    }
    Decision::Drafted(waiting)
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
