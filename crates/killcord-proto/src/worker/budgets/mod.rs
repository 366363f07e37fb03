//! The bound, at the worker: an action begins only out of an allowance that is in hand.

mod calls;
mod purse;
mod repeats;
mod statements;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

pub use self::calls::Call;
pub(super) use self::calls::Credit;
use self::calls::is_same_call;
use self::purse::Purse;
use self::repeats::Repeats;
use self::statements::Open;
use super::Worker;
use crate::base::amount::Amount;
use crate::base::budget::{ACTIONS, AccountId, Budget, Spend};
use crate::base::grant::Grant;
use crate::base::ids::Epoch;
use crate::base::limits;
use crate::base::refusal::Refusal;
use crate::base::scope::Scope;
use crate::base::time::BootTime;
use crate::wire::budgets::{Counting, Waiting};

/// Stands for the count that grants with no child share. No child is the root.
const SHARED: &str = "*";

/// What was set aside for an action whose cost was not known. It must be given to [`Worker::settle`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Reservation {
    ledgers: u64,
    parts: Vec<Reserved>,
}

impl Reservation {
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Reserved {
    account: AccountId,
    amount: Amount,
    estimate: Amount,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Counted {
    budget: Arc<Budget>,
    /// By child.
    purses: BTreeMap<Scope, Purse>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Budgets {
    by_id: BTreeMap<Epoch, Counted>,
    purses: usize,
    repeats: Repeats,
    /// Rises with each change to a budget.
    version: u64,
    /// How many ledgers this worker has left behind.
    ledgers: u64,
    /// The purses that have something to say, oldest first.
    due: VecDeque<AccountId>,
    open: Option<Open>,
    last_number: u64,
    tick_at: BootTime,
    /// The host's waiting actions are woken then, and ask again.
    retries: BTreeSet<BootTime>,
    /// The process is about to end, so nothing more is spent or asked for.
    is_closed: bool,
}

fn account(budget: Epoch, child: &str) -> AccountId {
    AccountId { budget, child: (child != SHARED).then(|| Scope::known(child)) }
}

/// One count that an action touches.
struct Touch<'a> {
    account: (Epoch, &'a str),
    budget: &'a Budget,
    /// None if the worker has no room for another.
    purse: Option<&'a mut Purse>,
    amount: Waiting,
}

impl Budgets {
    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// Calls `visit` for each count that the call spends. Returns whether `outer` has paid for any.
    fn each_touched(
        &mut self,
        grant: &Grant,
        call: Call,
        outer: Option<&Grant>,
        now: BootTime,
        mut visit: impl FnMut(Touch),
    ) -> bool {
        let mut is_credited = false;
        for (&id, Counted { budget, purses }) in &mut self.by_id {
            let Some(amount) =
                budget.counted_scopes(grant).next().and_then(|_| call.spend_of(budget))
            else {
                continue;
            };
            let mut touch = |child: &str| {
                if *budget.unit == *ACTIONS
                    && outer.is_some_and(|outer| is_same_call(budget, child, outer, grant))
                {
                    is_credited = true;
                    return;
                }
                let account = (id, child);
                let purse = match purses.get_mut(child) {
                    Some(purse) => purse,
                    None if self.purses >= limits::ACCOUNTS_PER_WORKER => {
                        return visit(Touch { account, budget, purse: None, amount });
                    }
                    None => {
                        self.purses += 1;
                        purses.entry(Scope::known(child)).or_insert(Purse::new(budget.limit, now))
                    }
                };
                let was_due = purse.is_due;
                visit(Touch { account, budget, purse: Some(purse), amount });
                if purse.is_due && !was_due {
                    self.due.push_back(self::account(id, child));
                }
            };
            if budget.children(grant).map(&mut touch).count() == 0 {
                touch(SHARED);
            }
        }
        is_credited
    }

    fn change(&mut self, account: &AccountId, change: impl FnOnce(&mut Purse)) {
        let Some(purse) = self.purse(account) else { return };
        let was_due = purse.is_due;
        change(purse);
        if purse.is_due && !was_due {
            self.due.push_back(account.clone());
        }
    }

    fn purse(&mut self, account: &AccountId) -> Option<&mut Purse> {
        let child = account.child.as_ref().map_or(SHARED, Scope::as_str);
        self.by_id.get_mut(&account.budget)?.purses.get_mut(child)
    }

    /// Keeps the purses for which `change` gives true.
    fn change_all(&mut self, only: Option<Epoch>, mut change: impl FnMut(&mut Purse) -> bool) {
        for (&id, counted) in
            self.by_id.iter_mut().filter(|(id, _)| only.is_none_or(|it| it == **id))
        {
            counted.purses.retain(|child, purse| {
                let (was_due, is_kept) = (purse.is_due, change(purse));
                if purse.is_due && !was_due {
                    self.due.push_back(account(id, child.as_str()));
                }
                self.purses -= usize::from(!is_kept);
                is_kept
            });
        }
    }

    /// Once this is done nothing is spent under the old terms, which is what the worker's answer proves.
    pub fn on_notice(&mut self, name: &str, counting: Option<&Counting>, now: BootTime) {
        self.version += 1;
        self.repeats.clear();
        self.by_id.retain(|id, counted| {
            let is_kept = *counted.budget.name != *name || counting.is_some_and(|it| it.id == *id);
            self.purses -= if is_kept { 0 } else { counted.purses.len() };
            is_kept
        });
        let Some(Counting { id, budget }) = counting else { return };
        let new = Counted { budget: budget.clone(), purses: BTreeMap::new() };
        self.by_id.entry(*id).or_insert(new).budget = budget.clone();
        self.change_all(Some(*id), |purse| {
            purse.on_new_limit(budget.limit);
            purse.expire(now);
            true
        });
    }

    pub fn on_new_ledger(&mut self) {
        *self = Self { version: self.version + 1, ledgers: self.ledgers + 1, ..Self::default() };
    }
}

impl Worker {
    /// The budgets that this worker has heard of, and that count this grant's actions.
    pub fn budgets_of<'a>(&'a self, grant: &'a Grant) -> impl Iterator<Item = &'a Budget> {
        let all = self.budgets.by_id.values().map(|counted| &*counted.budget);
        all.filter(|budget| budget.counted_scopes(grant).next().is_some())
    }

    pub fn has_budgets(&self) -> bool {
        !self.budgets.is_empty()
    }

    /// Whether it has lately spent, and so may hold an allowance or have something to report.
    pub fn is_spending(&self) -> bool {
        self.budgets.purses > 0
    }

    /// For a process that a signal is about to end. It gives everything back, and later actions wait.
    pub fn close_budgets(&mut self, now: BootTime) {
        self.budgets.is_closed = true;
        self.budgets.give_back(now);
    }

    /// A worker that fails open is not bound in a lapse, and an observer never is.
    fn is_bound(&self, now: BootTime) -> bool {
        self.spec.mode.obeys() && self.has_lease(now)
    }

    /// Asks for every allowance that `suffices` finds lacking, and gives the most lasting refusal.
    fn require_allowances(
        &mut self,
        grant: &Grant,
        call: Call,
        outer: Option<&Grant>,
        now: BootTime,
        suffices: impl Fn(&Purse, Waiting) -> bool,
    ) -> Result<(), Refusal> {
        let (lease, is_closed, mut refusal) =
            (self.spec.lease(), self.budgets.is_closed, None::<Refusal>);
        self.budgets.each_touched(
            grant,
            call,
            outer,
            now,
            |Touch { account, budget, purse, amount }| {
                let (shortage, is_brief) = match purse {
                    _ if !budget.limits() => return,
                    _ if is_closed => (None, true),
                    Some(purse) if suffices(purse, amount) => return,
                    Some(purse) => purse.wait(amount, lease, now),
                    None => (None, false),
                };
                if refusal.as_ref().is_none_or(Refusal::is_brief) {
                    let scope =
                        self::account(account.0, account.1).child.unwrap_or(budget.scope.clone());
                    refusal = Some(Refusal::Budget {
                        name: budget.name.clone(),
                        scope,
                        shortage,
                        is_brief,
                    });
                }
            },
        );
        refusal.map_or(Ok(()), Err)
    }

    /// Takes from every count that the call spends, or else from none.
    #[inline]
    pub(super) fn spend(
        &mut self,
        grant: &Grant,
        call: Call,
        now: BootTime,
    ) -> Result<(Credit, Reservation), Refusal> {
        if call.is_plain()
            && self.is_bound(now)
            && let Some(until) = self.budgets.spend_again(grant, call.place, now)
        {
            return Ok((
                Credit::new(until, self.budgets.version, call.layer),
                Reservation::default(),
            ));
        }
        self.spend_afresh(grant, call, now)
    }

    fn spend_afresh(
        &mut self,
        grant: &Grant,
        call: Call,
        now: BootTime,
    ) -> Result<(Credit, Reservation), Refusal> {
        let (version, is_bound) = (self.budgets.version, self.is_bound(now));
        let outer = call.outer.filter(|_| !call.says_how_many_actions());
        let credit = outer.and_then(|outer| self.actions.credit(outer));
        let credit = credit.filter(|(_, credit)| credit.version == version && now < credit.until);
        let credit =
            credit.and_then(|(grant, credit)| Some((grant, credit.shared_with(call.layer)?)));
        let (outer_grant, outer_credit) =
            credit.map(|(grant, credit)| (grant.clone(), credit)).unzip();
        if is_bound {
            self.require_allowances(grant, call, outer_grant.as_ref(), now, |purse, amount| {
                purse.covers(amount, now)
            })?;
        }
        let mut reservation = Reservation { ledgers: self.budgets.ledgers, parts: Vec::new() };
        let mut until =
            if call.says_how_many_actions() { BootTime::AT_ONCE } else { BootTime::NEVER };
        let is_credited =
            self.budgets.each_touched(grant, call, outer_grant.as_ref(), now, |touch| {
                let Touch { account: (id, child), budget, purse: Some(purse), amount } = touch
                else {
                    return;
                };
                let mut reserved = Amount::ZERO;
                if budget.limits() && !is_bound {
                    return;
                } else if budget.limits() {
                    reserved = purse.take(amount);
                    until = until.min(purse.window_end);
                } else if !amount.is_estimate {
                    purse.count(amount.amount);
                }
                if amount.is_estimate {
                    reservation.parts.push(Reserved {
                        account: account(id, child),
                        amount: reserved,
                        estimate: amount.amount,
                    });
                }
            });
        if let Some((outer, credit)) = outer.zip(outer_credit).filter(|_| is_credited) {
            self.actions.use_credit(outer);
            return Ok((Credit { until: until.min(credit.until), ..credit }, reservation));
        }
        if call.is_plain() {
            self.budgets.remember(grant, call, now);
        }
        Ok((Credit::new(until, version, call.layer), reservation))
    }

    /// The check, and an allowance for one action, which is set aside for a caller that is about to begin.
    pub fn allow(&mut self, grant: &Grant, spend: &[Spend], now: BootTime) -> Result<(), Refusal> {
        self.check(grant, now)?;
        if self.is_bound(now) {
            let call = Call { spend, ..Call::default() };
            self.require_allowances(grant, call, None, now, |purse, it| {
                purse.can_promise(it.amount, now)
            })?;
            self.budgets.each_touched(grant, call, None, now, |touch| {
                if let Some(purse) = touch.purse.filter(|_| touch.budget.limits()) {
                    purse.promise(touch.amount.amount);
                }
            });
        }
        Ok(())
    }

    /// Charges what the action did cost. A unit that `spent` leaves out is charged its estimate.
    pub fn settle(&mut self, reservation: Reservation, spent: &[Spend], now: BootTime) {
        let budgets = &mut self.budgets;
        let parts =
            if reservation.ledgers == budgets.ledgers { reservation.parts } else { Vec::new() };
        for Reserved { account, amount, estimate } in parts {
            let Some(Counted { budget, purses }) = budgets.by_id.get_mut(&account.budget) else {
                continue;
            };
            let cost =
                spent.iter().find(|it| it.unit == budget.unit).map_or(estimate, |it| it.amount);
            // Nothing keeps the purse of a budget that only notifies.
            purses.entry(account.child.clone().unwrap_or_else(Scope::root)).or_insert_with(|| {
                budgets.purses += 1;
                Purse::new(budget.limit, now)
            });
            budgets.change(&account, |purse| purse.settle(amount, cost));
        }
    }
}
