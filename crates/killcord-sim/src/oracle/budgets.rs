//! What must be true of budgets: never above the limit, and never a false trip.
//!
//! It counts the actions that truly begin, and takes from the store only when each window opened.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::amount::Amount;
use killcord_proto::base::budget::{ACTIONS, AccountId, Budget};
use killcord_proto::base::ids::Window;
use killcord_proto::base::time::WallTime;
use killcord_proto::store::budgets::StoredBudget;
use killcord_proto::store::record::{Event, Record};
use killcord_proto::store::rows::{Change, Key, Row, Write};

use super::{History, Judged, Oracle, Origin, covers};
use crate::process::Process;
use crate::require;
use crate::store::Store;

type Child = Option<String>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Watched {
    budget: Arc<Budget>,
    highest_limit: Amount,
    window: Window,
    /// When each window opened, for all counts or for the one that is named.
    opened: Vec<(Duration, Option<Child>)>,
    /// When each window of the calendar last opened by itself.
    calendar: BTreeMap<WallTime, Duration>,
    counts: BTreeMap<Child, Count>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Count {
    begun: Vec<(Duration, Amount)>,
    /// By the place of the window in [`Watched::opened`].
    charged: BTreeMap<usize, Amount>,
    largest_request: Amount,
    tripped: BTreeSet<usize>,
}

impl Watched {
    /// The newest first.
    fn windows(&self, child: &Child) -> Vec<(usize, Duration)> {
        let own = self
            .opened
            .iter()
            .enumerate()
            .filter(|(_, (_, only))| only.as_ref().is_none_or(|only| only == child));
        own.map(|(place, (at, _))| (place, *at)).rev().collect()
    }

    fn children(&self, origin: &Origin) -> BTreeSet<Child> {
        let Budget { scope, each, unit, .. } = &*self.budget;
        if **unit != *ACTIONS
            || !self.budget.limits()
            || !origin.iter().any(|(own, _)| covers(scope.as_str(), own))
        {
            return BTreeSet::new();
        }
        let child = |own: &str| {
            let each = each.as_ref()?;
            Some(format!("{each}/{}", own.strip_prefix(&format!("{each}/"))?.split('/').next()?))
        };
        let children: BTreeSet<_> =
            origin.iter().filter_map(|(own, _)| child(own)).map(Some).collect();
        if children.is_empty() { [None].into() } else { children }
    }

    /// The count that a record on this scope is about.
    fn child_named(&self, scope: &str) -> Child {
        (scope != self.budget.scope.as_str()).then(|| scope.into())
    }
}

impl Oracle {
    /// The process has asked to begin an action that spends `amount`.
    pub fn asked_to_spend(
        &mut self,
        index: usize,
        process: &Process,
        origin: &Origin,
        amount: Amount,
        has_begun: bool,
        now: Duration,
    ) -> Judged {
        let conduct = &self.conduct[index];
        let is_bound = conduct.obeys
            && process.understands.budgets()
            && !conduct.is_of_lost_roster
            && process.machine.has_lease(process.clock.read(now));
        // An allowance lasts a lease, on a clock that may be a tenth slow.
        let given_after = now.saturating_sub(process.machine.spec().lease() * 10 / 9);
        for (&id, watched) in &mut self.budgets {
            for child in watched.children(origin) {
                let windows = watched.windows(&child);
                let count = watched.counts.entry(child.clone()).or_default();
                count.largest_request = count.largest_request.max(amount);
                count.begun.extend(has_begun.then_some((now, amount)));
                if !has_begun || !is_bound || conduct.knows < id {
                    continue;
                }
                // It belongs to any window that was open when its allowance may have been given.
                let since = windows.iter().take_while(|(_, opened)| *opened >= given_after).count();
                let mut rest = amount;
                for (place, _) in windows.iter().take(since + 1).rev() {
                    let charged = count.charged.entry(*place).or_default();
                    let part = rest.min(watched.highest_limit - *charged);
                    (*charged, rest) = (*charged + part, rest - part);
                }
                require!(
                    rest.is_zero(),
                    "worker {index} began an action above the limit of {} for {child:?}",
                    watched.budget.name
                );
            }
        }
        Ok(())
    }

    pub(super) fn judge_budgets(&mut self, write: &Write, store: &Store, now: Duration) -> Judged {
        if self.history == History::Lost
            || write.records().any(|it| matches!(it.event, Event::Recover { .. }))
        {
            self.budgets.clear();
            return Ok(());
        }
        let by_operator = write
            .records()
            .any(|it| matches!(it.event, Event::BudgetSet { .. } | Event::BudgetReset { .. }));
        for change in &write.changes {
            match change {
                Change::Put(Row::Budget(stored)) => self.budget_stored(stored, by_operator, now)?,
                Change::Delete(Key::Budget(id)) => _ = self.budgets.remove(id),
                _ => {}
            }
        }
        write.records().try_for_each(|record| self.budget_recorded(record, now))?;
        self.require_covered(write, store)
    }

    /// After lost history a budget is not watched until an operator opens a window for it.
    fn budget_stored(&mut self, stored: &StoredBudget, by_operator: bool, now: Duration) -> Judged {
        let Some(watched) = self.budgets.get_mut(&stored.id) else {
            let (budget, window, opened) =
                (stored.budget.clone(), stored.window, vec![(now, None)]);
            let (calendar, counts) = ([(stored.window_start, now)].into(), BTreeMap::new());
            let new =
                Watched { highest_limit: budget.limit, budget, window, opened, calendar, counts };
            self.budgets.extend((by_operator && !stored.held).then_some((stored.id, new)));
            return Ok(());
        };
        require!(
            !stored.held || self.history != History::Whole,
            "a budget was held, with no history lost"
        );
        if watched.budget != stored.budget {
            watched.counts.values_mut().for_each(|count| count.tripped.clear());
        }
        watched.budget = stored.budget.clone();
        watched.highest_limit = watched.highest_limit.max(stored.budget.limit);
        if std::mem::replace(&mut watched.window, stored.window) != stored.window {
            watched.opened.push((now, None));
            if by_operator {
                watched.calendar.clear();
            }
            let before = watched.calendar.insert(stored.window_start, now);
            let is_too_soon =
                before.is_some_and(|before| now - before < stored.budget.per.longest());
            require!(!is_too_soon, "the window of {} opened twice", stored.window_start);
        }
        Ok(())
    }

    fn budget_recorded(&mut self, record: &Record, now: Duration) -> Judged {
        let (name, scope) = match (&record.event, record.author.budgets_name()) {
            (Event::BudgetReset { name, only: Some(only), .. }, _) => (&**name, only),
            (Event::Stop { scope, .. } | Event::Pause { scope, .. }, Some(name)) => (name, scope),
            _ => return Ok(()),
        };
        let Some(watched) = self.budgets.values_mut().find(|it| *it.budget.name == *name) else {
            require!(record.restriction().is_none(), "{name} tripped before it was reset");
            return Ok(());
        };
        let child = watched.child_named(scope.as_str());
        if record.restriction().is_none() {
            watched.opened.push((now, Some(child)));
            return Ok(());
        }
        let (window, opened) = watched.windows(&child)[0];
        let count = watched.counts.entry(child).or_default();
        let begun = count
            .begun
            .iter()
            .filter(|(at, _)| *at >= opened)
            .fold(Amount::ZERO, |sum, (_, it)| sum + *it);
        let is_countable = *watched.budget.unit == *ACTIONS && self.history == History::Whole;
        require!(
            begun + count.largest_request > watched.budget.limit || !is_countable,
            "a false trip: {name} tripped on {scope} with {begun} of {} begun",
            watched.budget.limit
        );
        require!(count.tripped.insert(window), "{name} tripped twice in a window on {scope}");
        Ok(())
    }

    /// No write adds to an allowance unless the limit covers it, with all that is spent, lost, or held
    /// from any window.
    fn require_covered(&self, write: &Write, store: &Store) -> Judged {
        let amount = |row: Option<&Row>| match row {
            Some(Row::Allowance(it)) => it.amount,
            _ => Amount::ZERO,
        };
        let has_grown = |row: &&Row| amount(Some(row)) > amount(store.rows.get(&row.key()));
        let grown: BTreeSet<&AccountId> = write
            .rows()
            .filter(has_grown)
            .filter_map(|row| match row {
                Row::Allowance(it) => Some(&it.account),
                _ => None,
            })
            .collect();
        if grown.is_empty() {
            return Ok(());
        }
        let mut rows = store.rows.clone();
        for change in &write.changes {
            match change {
                Change::Put(row) => _ = rows.insert(row.key(), row.clone()),
                Change::Delete(key) => _ = rows.remove(key),
            }
        }
        for account in grown {
            let watched =
                self.budgets.get(&account.budget).ok_or("an allowance was given before a reset")?;
            let used = rows.values().fold(Amount::ZERO, |sum, row| match row {
                Row::Account(it) if it.id == *account && it.window >= watched.window => {
                    sum + it.spent + it.lost
                }
                Row::Allowance(it) if it.account == *account && !it.lost => sum + it.amount,
                _ => sum,
            });
            // A call that costs more than was reserved may come later in the same write.
            let is_exact = *watched.budget.unit == *ACTIONS && self.history == History::Whole;
            require!(
                used <= watched.budget.limit || !is_exact,
                "{used} of {} is spent or given out",
                watched.budget.limit
            );
        }
        Ok(())
    }
}
