//! Setting, resetting and removing budgets.

use std::sync::Arc;

use super::{Decision, Outcome};
use crate::base::amount::Amount;
use crate::base::budget::{AccountId, Budget};
use crate::base::ids::Window;
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::controller::draft::Draft;
use crate::store::access::Caller;
use crate::store::budgets::{Account, StoredBudget};
use crate::store::record::{Author, Event};
use crate::store::rows::{Change, Key, Row};
use crate::store::state::State;

/// Rule 4: the same terms again change nothing. New terms for the same count keep what is spent.
pub(super) fn set(
    draft: &mut Draft,
    caller: Caller,
    budget: &Arc<Budget>,
    author: Author,
) -> Result<Decision, Problem> {
    let state = draft.state;
    caller.require_on(Permission::Budget, budget.reach())?;
    let former = state.budgets.named(&budget.name);
    match former {
        Some(same) if same.budget == *budget => {
            return Ok(Decision::AlreadySo(Outcome::Repeated(same.version)));
        }
        Some(other) => caller.require_on_stored(Permission::Budget, other.budget.reach())?,
        None if state.budgets.all().len() >= limits::BUDGETS => {
            return Err(Code::Limit
                .because(format!("there are {} budgets, which is the limit", limits::BUDGETS)));
        }
        None => {}
    }
    let former_scope = former.map(|it| it.budget.scope.clone()).filter(|it| *it != budget.scope);
    let epoch = draft.record(Event::BudgetSet { budget: budget.clone(), former_scope }, author);
    let concerned = &state.roster.concerned_by(&budget.scope) - state.roster.unbound();
    draft.await_answers(epoch, concerned, true);

    let (version, budget) = (epoch, budget.clone());
    let stored = match former {
        Some(former) if former.budget.counts_like(&budget) => {
            StoredBudget { version, budget, warnings: 0, ..former.clone() }
        }
        _ => {
            former.into_iter().for_each(|it| draft.change(Change::Delete(Key::Budget(it.id))));
            let (window, window_start) = (Window(1), budget.per.start(draft.now.wall));
            StoredBudget {
                id: epoch,
                version,
                budget,
                window,
                last_window: window,
                window_start,
                eighths: 0,
                held: false,
                warnings: 0,
            }
        }
    };
    draft.change(Change::Put(Row::Budget(stored.into())));
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}

/// The budget with this name, if the caller may change it.
fn managed<'a>(state: &'a State, caller: Caller, name: &str) -> Result<&'a StoredBudget, Problem> {
    caller.require(Permission::Budget)?;
    let stored = state.budgets.named(name).ok_or_else(|| {
        Code::NotFound
            .because(format!("no budget is named `{name}`; `killcord budget list` shows them"))
    })?;
    caller.require_on_stored(Permission::Budget, stored.budget.reach())?;
    Ok(stored)
}

/// It opens a window early, for every count or for one.
pub(super) fn reset(
    draft: &mut Draft,
    caller: Caller,
    name: &Arc<str>,
    only: Option<&Scope>,
    author: Author,
) -> Result<Decision, Problem> {
    let mut stored = managed(draft.state, caller, name)?.clone();
    match only {
        None => {
            stored.open_window(draft.now.wall);
            (stored.held, stored.warnings) = (false, 0);
        }
        Some(_) if stored.held => {
            return Err(Code::Conflict.because(format!(
                "history was lost, so all of `{name}` is held; reset it without a scope"
            )));
        }
        Some(scope) => {
            let id = AccountId { budget: stored.id, child: child_named(&stored.budget, scope)? };
            if draft.state.budgets.stored_window(id.key()) < Some(stored.window) {
                return Err(Code::NotFound.because(format!("{scope} has spent none of `{name}` in this window; `killcord budget list {name}` shows who has")));
            }
            stored.last_window = stored.last_window.next();
            let (window, version) = (stored.last_window, stored.version);
            let (spent, lost) = (Amount::ZERO, Amount::ZERO);
            let account =
                Account { id, window, spent, lost, version, trip: None, warned: Vec::new() };
            draft.change(Change::Put(Row::Account(account.into())));
        }
    }
    let event = Event::BudgetReset {
        name: name.clone(),
        scope: stored.budget.scope.clone(),
        only: only.cloned(),
    };
    draft.change(Change::Put(Row::Budget(stored.into())));
    Ok(Decision::Drafted(Outcome::Recorded(draft.record(event, author))))
}

/// The budget's own scope names the count that is shared.
fn child_named(budget: &Budget, scope: &Scope) -> Result<Option<Scope>, Problem> {
    match &budget.each {
        Some(each) if each.child_toward(scope) == Some(scope.as_str()) => Ok(Some(scope.clone())),
        _ if *scope == budget.scope => Ok(None),
        Some(each) => Err(Code::Invalid.because(format!(
            "`{}` has no count for {scope}; name a child such as {each}/NAME, or {} for the count that is shared",
            budget.name, budget.scope
        ))),
        None => Err(Code::Invalid.because(format!("`{}` has one count, so reset it without a scope", budget.name))),
    }
}

pub(super) fn remove(
    draft: &mut Draft,
    caller: Caller,
    name: &Arc<str>,
    author: Author,
) -> Result<Decision, Problem> {
    let stored = managed(draft.state, caller, name)?;
    draft.change(Change::Delete(Key::Budget(stored.id)));
    let event = Event::BudgetRemoved { name: name.clone(), scope: stored.budget.scope.clone() };
    Ok(Decision::Drafted(Outcome::Recorded(draft.record(event, author))))
}
