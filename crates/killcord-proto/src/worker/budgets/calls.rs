//! What an action spends, and when it is only one more layer around a call that has been counted.

use std::num::NonZeroU32;

use super::SHARED;
use crate::base::amount::Amount;
use crate::base::budget::{ACTIONS, Budget, Place, Spend};
use crate::base::grant::Grant;
use crate::base::time::BootTime;
use crate::wire::budgets::Waiting;
use crate::worker::ActionId;

/// What budgets need to know of an action.
#[derive(Clone, Copy, Debug, Default)]
pub struct Call<'a> {
    pub place: Place,
    /// It spends one of `actions`, unless this says otherwise.
    pub spend: &'a [Spend],
    /// The action that it is inside, which may be a layer around the same call.
    pub outer: Option<ActionId>,
    /// Which piece of code begins it. A call that comes round to the same layer is another call.
    pub layer: u32,
    /// It goes on with a call that an earlier action has paid for.
    pub is_paid: bool,
}

impl Call<'_> {
    pub(super) fn spend_of(&self, budget: &Budget) -> Option<Waiting> {
        let (amount, is_estimate) = match self.spend.iter().find(|it| it.unit == budget.unit) {
            Some(spend) => (spend.amount, spend.is_estimate),
            None if *budget.unit == *ACTIONS => (Amount::ONE, false),
            None => return None,
        };
        let is_counted =
            budget.at.is_none_or(|at| at == self.place) && !amount.is_zero() && !self.is_paid;
        is_counted.then_some(Waiting { amount, is_estimate, is_overdue: false })
    }

    /// Whether it spends one of `actions`, whatever came before it.
    pub(super) fn is_plain(&self) -> bool {
        self.spend.is_empty() && self.outer.is_none() && !self.is_paid
    }

    pub(super) fn says_how_many_actions(&self) -> bool {
        self.spend.iter().any(|it| *it.unit == *ACTIONS)
    }
}

/// What an action has paid, which the first action inside it need not pay again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Credit {
    /// The end of the window in which it was paid.
    pub(super) until: BootTime,
    pub(super) version: u64,
    /// The layers that share this payment, of which there are only so many.
    pub(super) layers: [Option<NonZeroU32>; 5],
}

fn numbered(layer: u32) -> Option<NonZeroU32> {
    NonZeroU32::new(layer).or(Some(NonZeroU32::MAX))
}

impl Credit {
    #[inline]
    pub(super) fn new(until: BootTime, version: u64, layer: u32) -> Self {
        Self { until, version, layers: [numbered(layer), None, None, None, None] }
    }

    pub(super) fn shared_with(mut self, layer: u32) -> Option<Self> {
        let layer = numbered(layer);
        let place = self.layers.iter().position(|it| it.is_none() || *it == layer)?;
        std::mem::replace(&mut self.layers[place], layer).is_none().then_some(self)
    }
}

/// Whether two nested actions are one call, as far as this count can tell.
pub(super) fn is_same_call(budget: &Budget, child: &str, outer: &Grant, inner: &Grant) -> bool {
    let mut children = budget.children(outer);
    budget
        .counted_scopes(inner)
        .all(|it| budget.counted_scopes(outer).any(|around| around.covers(it)))
        && if child == SHARED { children.next().is_none() } else { children.any(|it| it == child) }
}
