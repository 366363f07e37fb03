//! What each line of a statement is given, and when a budget warns or trips.

use std::collections::BTreeMap;

use crate::base::amount::Amount;
use crate::base::budget::{ACTIONS, AccountId, Budget, Shortage};
use crate::base::ids::{AccountKey, Epoch, WorkerId};
use crate::base::limits;
use crate::base::restriction::RestrictionKind;
use crate::base::scope::Scope;
use crate::base::time::{WallTime, millis};
use crate::controller::draft::Draft;
use crate::store::budgets::{Account, Allowance, GivenOut, StoredBudget, Warning};
use crate::store::record::{Author, Event};
use crate::store::roster::Entry;
use crate::store::rows::{Change, Key, Row};
use crate::store::state::State;
use crate::wire::budgets::{Given, Line};

/// How many holders one waiting action has asked back at a time.
const RECALLS: usize = 32;

/// One count, as this draft leaves it.
struct Page {
    account: Account,
    unchanged: Account,
    out: GivenOut,
    /// None for one that is deleted.
    allowances: BTreeMap<WorkerId, Option<Allowance>>,
}

impl Page {
    fn allowance(&self, state: &State, holder: WorkerId) -> Option<Allowance> {
        let stored = || state.budgets.allowance(self.account.id.key(), holder).cloned();
        self.allowances.get(&holder).cloned().unwrap_or_else(stored)
    }

    /// Takes the allowance off the books, and returns how much it was good for.
    fn withdraw(&mut self, state: &State, holder: WorkerId) -> Amount {
        let Some(old) = self.allowance(state, holder) else { return Amount::ZERO };
        self.allowances.insert(holder, None);
        if !old.lost {
            self.out.amount -= old.amount;
            self.out.holders -= 1;
            self.out.not_asked_back.remove(&holder);
        } else if old.window == self.account.window {
            self.account.lost -= old.amount;
        } else {
            return Amount::ZERO;
        }
        old.amount
    }

    fn give(&mut self, allowance: Allowance) {
        self.out.amount += allowance.amount;
        self.out.holders += 1;
        self.out.not_asked_back.insert(allowance.holder);
        self.allowances.insert(allowance.holder, Some(allowance));
    }

    fn ask_back(&mut self, state: &State) {
        for _ in 0..RECALLS {
            let Some(holder) = self.out.not_asked_back.remove_min() else { return };
            let held = self.allowance(state, holder).map(|it| Allowance { asked_back: true, ..it });
            self.allowances.insert(holder, held);
        }
    }
}

/// The budgets and counts that one draft has touched.
pub(super) struct Books<'a> {
    pub state: &'a State,
    budgets: BTreeMap<Epoch, StoredBudget>,
    pages: BTreeMap<AccountKey, Page>,
    /// The allowances of budgets that are gone.
    orphans: Vec<Key>,
}

impl<'a> Books<'a> {
    pub fn new(state: &'a State) -> Self {
        Self { state, budgets: BTreeMap::new(), pages: BTreeMap::new(), orphans: Vec::new() }
    }

    fn budget(&self, id: Epoch) -> Option<StoredBudget> {
        self.budgets.get(&id).or(self.state.budgets.get(id)).cloned()
    }

    pub fn change_budget(&mut self, stored: &StoredBudget) -> &mut StoredBudget {
        self.budgets.entry(stored.id).or_insert_with(|| stored.clone())
    }

    fn page(&mut self, of: &StoredBudget, id: &AccountId) -> &mut Page {
        let (budgets, key) = (&self.state.budgets, id.key());
        self.pages.entry(key).or_insert_with(|| {
            let account = budgets.account(of, id);
            Page {
                unchanged: account.clone(),
                account,
                out: budgets.given_out(key),
                allowances: BTreeMap::new(),
            }
        })
    }

    /// For an allowance whose holder can spend it no longer. In its own window it may have been spent,
    /// so it is not given out again.
    pub fn write_off(&mut self, key: AccountKey, holder: WorkerId) {
        let state = self.state;
        let old = state.budgets.allowance(key, holder).expect("a timer goes with its allowance");
        let Some(stored) = self.budget(old.account.budget).filter(|_| !old.lost) else {
            return self.orphans.push(Key::Allowance(key, holder));
        };
        let page = self.page(&stored, &old.account);
        page.withdraw(state, holder);
        if old.window == page.account.window {
            page.account.lost += old.amount;
            page.allowances.insert(holder, Some(Allowance { lost: true, ..old.clone() }));
        }
    }

    /// For a worker that has shown that writes were lost.
    pub fn hold_all_of(&mut self, entry: &Entry, draft: &mut Draft) {
        for stored in self.state.budgets.all() {
            let Budget { name, scope, .. } = &*stored.budget;
            if stored.budget.limits()
                && entry.spec.is_concerned_by(scope)
                && !std::mem::replace(&mut self.change_budget(stored).held, true)
            {
                let why = format!("the store lacks spending that {} has reported", entry.spec.name);
                let (name, scope, warning) = (name.clone(), scope.clone(), Warning::LostHistory);
                let author = Author::budget(&name, &why);
                draft.record(Event::BudgetWarning { name, scope, warning }, author);
            }
        }
    }

    /// `may_work` is false for a token that has ended, which can still give back what it holds.
    pub fn take_line(
        &mut self,
        entry: &Entry,
        may_work: bool,
        statement: u64,
        line: &Line,
        draft: &mut Draft,
    ) {
        let state = self.state;
        let Some(stored) = self.budget(line.account.budget) else { return };
        let budget = &*stored.budget;
        if !is_its_to_spend(entry, budget, &line.account)
            || !state.budgets.has_room_for(&line.account)
        {
            return;
        }
        let page = self.page(&stored, &line.account);
        let had = page.withdraw(state, entry.id);
        // What was spent of an old window's allowance belongs to that window.
        if line.window == page.account.window || !budget.limits() {
            page.account.spent += if may_work { line.spent } else { line.spent.min(had) };
        }
        let Account { spent, lost, window, .. } = page.account;
        let mut warnings =
            Vec::from_iter((spent * 5 >= budget.limit * 4).then_some(Warning::NearlySpent));
        if !budget.limits() {
            warnings.extend((spent >= budget.limit).then_some(Warning::Spent));
            return self.warn(&stored, &line.account, &warnings, draft);
        }

        let is_served = may_work && entry.spec.mode.obeys() && !stored.held;
        let left = budget.limit - spent;
        // An old window's allowances are among those given out, so they count against this one.
        let room = if is_served { left - lost - page.out.amount } else { Amount::ZERO };
        let mut share = room / (4 * (page.out.holders + 1));
        if *budget.unit == *ACTIONS {
            share = share.rounded_down();
        }
        let mut amount = (line.reserved + line.unspent).min(had - line.spent);
        amount = amount.max((line.reserved + line.wish.min(share)).min(room));
        let mut trip = None;
        match line.waiting.filter(|_| is_served).map(|it| (it.needs(left), it.is_overdue)) {
            None => {}
            Some((needs, _)) if line.reserved + needs <= room => {
                amount = amount.max(line.reserved + needs)
            }
            // No false trip: only what has been reported counts here.
            Some((needs, _)) if needs > left => match budget.then.restriction() {
                Some(kind) => trip = page.account.trip.is_none().then_some((kind, needs)),
                None => warnings.push(Warning::Spent),
            },
            Some((needs, is_overdue)) => {
                page.ask_back(state);
                warnings.extend((is_overdue || needs > left - lost).then_some(Warning::TiedUp));
            }
        }
        if !amount.is_zero() {
            let (account, holder, lease_ms) = (line.account.clone(), entry.id, entry.spec.lease_ms);
            page.give(Allowance {
                account,
                holder,
                window,
                amount,
                lease_ms,
                statement,
                asked_back: false,
                lost: false,
            });
        }
        self.warn(&stored, &line.account, &warnings, draft);
        if let Some((kind, needs)) = trip {
            let account = &mut self.page(&stored, &line.account).account;
            account.trip = Some(place_trip(budget, account, kind, needs, draft));
        }
    }

    /// Each is recorded once for a count in a window.
    fn warn(
        &mut self,
        stored: &StoredBudget,
        id: &AccountId,
        warnings: &[Warning],
        draft: &mut Draft,
    ) {
        for &warning in warnings {
            let Page { account, out, .. } = self.page(stored, id);
            if account.warned.contains(&warning)
                || account.spent.is_zero() && warning == Warning::NearlySpent
            {
                continue;
            }
            account.warned.push(warning);
            let budget = &stored.budget;
            let mut why = format!("spent {} of {}", account.spent, budget.rate());
            if warning == Warning::TiedUp {
                why += &format!(
                    ", and actions wait: {} is lost with silent workers, and {} is given out or reserved",
                    account.lost, out.amount
                );
            }
            let given = &mut self.change_budget(stored).warnings;
            if *given < limits::BUDGET_WARNINGS {
                *given += 1;
                let (name, scope) = (budget.name.clone(), scope_of(budget, id));
                draft.record(
                    Event::BudgetWarning { name, scope, warning },
                    Author::budget(&budget.name, &why),
                );
            }
        }
    }

    pub fn finish(self, draft: &mut Draft) {
        self.orphans.into_iter().for_each(|key| draft.change(Change::Delete(key)));
        for stored in self.budgets.into_values() {
            if self.state.budgets.get(stored.id) != Some(&stored) {
                draft.change(Change::Put(Row::Budget(stored.into())));
            }
        }
        for (key, Page { account, unchanged, out, allowances }) in self.pages {
            // A count is listed from its first allowance.
            let is_new =
                out.holders > 0 && self.state.budgets.stored_window(key) != Some(account.window);
            if account != unchanged || is_new {
                draft.change(Change::Put(Row::Account(account.into())));
            }
            for (holder, allowance) in allowances {
                draft.change(match allowance {
                    Some(allowance) => Change::Put(Row::Allowance(allowance.into())),
                    None => Change::Delete(Key::Allowance(key, holder)),
                });
            }
        }
    }
}

/// A worker can spend, and trip, only the counts that its own grants could.
fn is_its_to_spend(entry: &Entry, budget: &Budget, id: &AccountId) -> bool {
    let is_a_child = |child: &Scope| {
        budget.each.as_ref().and_then(|each| each.child_toward(child)) == Some(child.as_str())
    };
    entry.spec.is_concerned_by(&budget.scope)
        && id
            .child
            .as_ref()
            .is_none_or(|child| is_a_child(child) && entry.spec.is_concerned_by(child))
}

fn scope_of(budget: &Budget, id: &AccountId) -> Scope {
    id.child.as_ref().unwrap_or(&budget.scope).clone()
}

/// An ordinary stop or pause.
fn place_trip(
    budget: &Budget,
    account: &Account,
    kind: RestrictionKind,
    needs: Amount,
    draft: &mut Draft,
) -> Epoch {
    let (scope, name) = (scope_of(budget, &account.id), &budget.name);
    let id =
        format!("budget-{name}-{}-{}-{}", account.version, account.window, account.id.key()).into();
    let asked = if account.spent < budget.limit { format!("{needs} more") } else { "more".into() };
    let why = format!(
        "the budget {name} allows {} on {}; {} was spent, and {asked} was asked for",
        budget.rate(),
        budget.scope,
        account.spent
    );
    let concerned = draft.state.roster.concerned_by(&scope);
    let event = match kind {
        RestrictionKind::Stop => {
            Event::Stop { scope, id, skip_grace: false, worker: None, lock: false }
        }
        RestrictionKind::Pause => {
            Event::Pause { scope, id, worker: None, lock: false, for_ms: None }
        }
    };
    let epoch = draft.record(event, Author::budget(name, &why));
    draft.await_answers(epoch, concerned, true);
    epoch
}

/// What a worker is told of a line that is stored. Later writes can only have taken from it.
pub(super) fn reply(state: &State, holder: WorkerId, line: &Line, now: WallTime) -> Given {
    let Some(stored) = state.budgets.get(line.account.budget) else {
        return Given { shortage: Some(Shortage::TiedUp), ..Given::default() };
    };
    let account = state.budgets.account(stored, &line.account);
    let held = state.budgets.allowance(line.account.key(), holder);
    let (window, amount) =
        held.map_or((account.window, Amount::ZERO), |it| (it.window, it.given_out()));
    let left = stored.budget.limit - account.spent;
    let shortage = line.waiting.map(|it| it.needs(left)).and_then(|needs| match needs {
        _ if line.reserved + needs <= amount => None,
        _ if stored.held => Some(Shortage::LostHistory),
        _ if needs > left => Some(Shortage::Spent),
        _ => Some(Shortage::TiedUp),
    });
    let window_left =
        if window == account.window { stored.window_end().since(now) } else { Default::default() };
    Given { window, amount, left, window_ends_ms: millis(window_left), shortage }
}
