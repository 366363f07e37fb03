//! Budgets, as a client sets and reads them.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Verdict, Wait};
use crate::base::amount::Amount;
use crate::base::budget::{self, ACTIONS, Budget, Place, Then};
use crate::base::ids::{Epoch, Serial};
use crate::base::scope::Scope;
use crate::base::time::WallTime;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BudgetRequest {
    pub name: String,
    pub scope: String,
    pub each: Option<String>,
    pub limit: f64,
    /// The default is `actions`.
    pub unit: Option<String>,
    pub per: String,
    /// One of `notify`, `wait`, `pause` and `stop`.
    pub then: String,
    /// One of `caller`, `gateway` and `server`.
    pub at: Option<String>,
    pub reason: Option<String>,
    pub wait: Option<Wait>,
}

impl BudgetRequest {
    pub fn budget(&self) -> Result<Budget, String> {
        let scope = |typed: &str| Scope::parse(typed).map_err(|error| error.to_string());
        let budget = Budget {
            name: budget::word("budget's name", &self.name)?,
            scope: scope(&self.scope)?,
            each: self.each.as_deref().map(scope).transpose()?,
            limit: Amount::new(self.limit)?,
            unit: budget::word("unit", self.unit.as_deref().unwrap_or(ACTIONS))?,
            per: self.per.parse()?,
            then: self.then.parse()?,
            at: self.at.as_deref().map(str::parse).transpose()?,
        };
        if budget.limit.is_zero() {
            return Err("the limit must be above zero; to allow nothing, pause the scope".into());
        }
        if *budget.unit == *ACTIONS && budget.limit != budget.limit.rounded_down() {
            return Err("a limit on actions is a whole number; is the unit missing?".into());
        }
        Ok(budget)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BudgetSet {
    /// A worker that is `stopped` in it counts the budget, and one that is `lapsed` will before it acts.
    pub verdict: Verdict,
    /// Absent if it has been removed since.
    pub budget: Option<BudgetStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ResetRequest {
    /// The one count to reset.
    pub scope: Option<String>,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BudgetQuery {
    pub name: Option<String>,
    /// How many counts, and how many unbound workers, to give for each budget.
    pub limit: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BudgetList {
    pub budgets: Vec<BudgetStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BudgetStatus {
    pub name: Arc<str>,
    pub scope: Scope,
    pub each: Option<Scope>,
    pub limit: f64,
    pub unit: Arc<str>,
    pub per: String,
    pub then: Then,
    pub at: Option<Place>,
    /// The same terms, in words.
    pub terms: String,
    /// When it was last set.
    pub epoch: Epoch,
    pub window_ends_at: WallTime,
    /// History was lost, so nothing may be spent until it is reset.
    pub held: bool,
    /// The fullest first.
    pub counts: Vec<AccountStatus>,
    pub counts_total: usize,
    pub unbound: Vec<Unbound>,
    pub unbound_total: usize,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AccountStatus {
    /// The child, or the budget's own scope for the count that is shared.
    pub scope: Scope,
    pub spent: f64,
    pub given_out: f64,
    pub lost: f64,
    /// The stop or pause that it placed in this window.
    pub trip: Option<Epoch>,
}

/// A worker that may do the budget's work, and that it cannot hold to the limit.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Unbound {
    pub serial: Serial,
    pub name: String,
    pub why: String,
}
