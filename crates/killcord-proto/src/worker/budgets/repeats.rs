//! The quick way to spend, for a grant that is used again: its scopes are not matched a second time.

use std::collections::BTreeMap;

use super::{Budgets, Call, account};
use crate::base::amount::Amount;
use crate::base::budget::{AccountId, Place};
use crate::base::grant::Grant;
use crate::base::scope::Scope;
use crate::base::time::BootTime;
use crate::wire::budgets::Waiting;

const RECENT_GRANTS: usize = 1024;
const ONE: Waiting = Waiting { amount: Amount::ONE, is_estimate: false, is_overdue: false };

/// By the grant's address. It is emptied at each tick, and whenever a budget changes.
pub(super) type Repeats = BTreeMap<usize, Repeat>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Repeat {
    grant: Grant,
    place: Place,
    /// The one count that a plain action under it spends, if there is any.
    account: Option<AccountId>,
}

impl Budgets {
    /// A grant that spends several counts is left to the way that takes from all or from none.
    pub(super) fn remember(&mut self, grant: &Grant, call: Call, now: BootTime) {
        if self.repeats.len() >= RECENT_GRANTS || self.repeats.contains_key(&grant.address()) {
            return;
        }
        let (mut touched, mut last) = (0, None);
        self.each_touched(grant, call, None, now, |touch| {
            (touched, last) = (touched + 1, Some(account(touch.account.0, touch.account.1)));
        });
        if touched <= 1 {
            let repeat = Repeat { grant: grant.clone(), place: call.place, account: last };
            self.repeats.insert(grant.address(), repeat);
        }
    }

    /// Spends one action if that needs no more thought, and returns the end of its window.
    #[inline]
    pub(super) fn spend_again(
        &mut self,
        grant: &Grant,
        place: Place,
        now: BootTime,
    ) -> Option<BootTime> {
        let repeat = self.repeats.get(&grant.address()).filter(|it| it.place == place)?;
        let Some(account) = &repeat.account else { return Some(BootTime::NEVER) };
        let counted = self.by_id.get_mut(&account.budget)?;
        let purse =
            counted.purses.get_mut(account.child.as_ref().map_or(super::SHARED, Scope::as_str))?;
        if !counted.budget.limits() {
            purse.count(ONE.amount);
            return Some(BootTime::NEVER);
        }
        if self.is_closed || !purse.covers(ONE, now) {
            return None;
        }
        let was_due = purse.is_due;
        purse.take(ONE);
        if purse.is_due && !was_due {
            self.due.push_back(account.clone());
        }
        Some(purse.window_end)
    }
}
