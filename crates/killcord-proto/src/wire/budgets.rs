//! How a worker gets allowances, and reports what it has spent.
//!
//! It has one statement open at a time, and repeats that until the reply comes. The store keeps the
//! number of each worker's last, so a statement takes effect once, whichever controllers it reaches.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::base::amount::Amount;
use crate::base::budget::{AccountId, Budget, Shortage};
use crate::base::ids::{Epoch, Window};
use crate::base::is_default;

/// A budget, as workers are told of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Counting {
    /// See [`AccountId::budget`].
    pub id: Epoch,
    pub budget: Arc<Budget>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Statement {
    /// From 1 for each entry, with no gaps.
    pub number: u64,
    pub lines: Vec<Line>,
}

/// Whatever of its allowance a worker neither has spent nor keeps, it gives back.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Line {
    pub account: AccountId,
    /// That of the allowance from which `spent` came.
    #[serde(default, skip_serializing_if = "is_default")]
    pub window: Window,
    /// Since the last statement.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spent: Amount,
    /// Kept for calls whose cost is not known yet.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reserved: Amount,
    /// Kept for spending.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unspent: Amount,
    /// What it would like to have for spending.
    #[serde(default, skip_serializing_if = "is_default")]
    pub wish: Amount,
    #[serde(default, skip_serializing_if = "is_default")]
    pub waiting: Option<Waiting>,
}

/// The smallest action that is waiting. Nothing else can trip a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Waiting {
    pub amount: Amount,
    /// Such an action needs no more than what is left of the limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_estimate: bool,
    /// It has waited for longer than it takes to ask allowances back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_overdue: bool,
}

impl Waiting {
    pub(crate) fn needs(self, left: Amount) -> Amount {
        if self.is_estimate { self.amount.min(left.max(Amount::LEAST)) } else { self.amount }
    }
}

/// The reply to one line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Given {
    pub window: Window,
    /// The whole allowance, with what the worker kept.
    pub amount: Amount,
    /// The limit, less what has been reported.
    pub left: Amount,
    pub window_ends_ms: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub shortage: Option<Shortage>,
}
