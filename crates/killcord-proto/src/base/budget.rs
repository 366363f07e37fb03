//! Budgets: how much may be spent in a window, by whom, and what happens then.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::amount::Amount;
use crate::base::grant::Grant;
use crate::base::ids::{AccountKey, Digest, Epoch};
use crate::base::period::Period;
use crate::base::restriction::RestrictionKind;
use crate::base::scope::Scope;
use crate::base::{is_default, limits, text};

pub const ACTIONS: &str = "actions";
pub const TOKENS: &str = "tokens";
pub const USD: &str = "usd";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct Budget {
    pub name: Arc<str>,
    pub scope: Scope,
    /// Each child of this scope has a count of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub each: Option<Scope>,
    #[serde(rename = "limit_millionths")]
    pub limit: Amount,
    pub unit: Arc<str>,
    #[schemars(with = "String")]
    pub per: Period,
    pub then: Then,
    /// Without it, every guard that a call passes counts that call.
    #[serde(default, skip_serializing_if = "is_default")]
    pub at: Option<Place>,
}

impl Budget {
    /// Where a trip can place its record.
    pub fn reach(&self) -> impl Iterator<Item = &Scope> {
        [&self.scope].into_iter().chain(&self.each)
    }

    /// Whether it holds anything back, and so gives out allowances.
    pub fn limits(&self) -> bool {
        self.then != Then::Notify
    }

    /// Whether what one has counted is true of the other too.
    pub(crate) fn counts_like(&self, other: &Self) -> bool {
        self.limits() == other.limits()
            && *self == Self { limit: self.limit, then: self.then, ..other.clone() }
    }

    pub(crate) fn counted_scopes<'a>(&self, grant: &'a Grant) -> impl Iterator<Item = &'a Scope> {
        grant.scopes().filter(|scope| self.scope.covers(scope))
    }

    /// The children whose counts the grant spends. A grant that has none spends the shared count.
    pub(crate) fn children<'a>(&self, grant: &'a Grant) -> impl Iterator<Item = &'a str> {
        let scopes = grant.stamped_scopes();
        let child = |(scope, _): &'a (Scope, Epoch)| self.each.as_ref()?.child_toward(scope);
        let is_first = move |&(place, found): &(usize, &str)| {
            !scopes[..place].iter().any(|earlier| child(earlier) == Some(found))
        };
        let all =
            scopes.iter().enumerate().filter_map(move |(place, it)| Some((place, child(it)?)));
        all.filter(is_first).map(|(_, found)| found)
    }

    /// Such as `200 actions per 1h`.
    pub fn rate(&self) -> String {
        format!("{} {} per {}", self.limit, self.unit, self.per)
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.rate(), self.scope)?;
        if let Some(each) = &self.each {
            write!(f, " for each of {each}")?;
        }
        if let Some(at) = self.at {
            write!(f, ", counted at the {at}")?;
        }
        write!(f, ", then {}", self.then)
    }
}

/// Reads a budget's name or a unit as people type it. `what` names it in the error.
pub fn word(what: &str, typed: &str) -> Result<Arc<str>, String> {
    let word = text::name(what, typed)?.to_ascii_lowercase();
    let is_plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if !is_plain || word.starts_with(['.', '-']) || word.len() > limits::BUDGET_WORD_BYTES {
        let most = limits::BUDGET_WORD_BYTES;
        return Err(format!(
            "a {what} is up to {most} ASCII letters, digits and -_., not {typed:?}"
        ));
    }
    Ok(word.into())
}

/// What happens at the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Then {
    Notify,
    Wait,
    Pause,
    Stop,
}

impl Then {
    pub(crate) fn restriction(self) -> Option<RestrictionKind> {
        match self {
            Self::Notify | Self::Wait => None,
            Self::Pause => Some(RestrictionKind::Pause),
            Self::Stop => Some(RestrictionKind::Stop),
        }
    }
}

impl fmt::Display for Then {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["notify", "wait", "pause", "stop"][*self as usize])
    }
}

impl FromStr for Then {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        text::one_of("response", typed, &[Self::Notify, Self::Wait, Self::Pause, Self::Stop])
    }
}

/// The guards that one call may pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Place {
    #[default]
    Caller,
    Gateway,
    Server,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["caller", "gateway", "server"][*self as usize])
    }
}

impl FromStr for Place {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        text::one_of("place", typed, &[Self::Caller, Self::Gateway, Self::Server])
    }
}

/// One count of one budget.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AccountId {
    /// The epoch at which the budget began to count. A name can be used again; this cannot.
    pub budget: Epoch,
    /// None for the count that is shared.
    #[serde(default, skip_serializing_if = "is_default")]
    pub child: Option<Scope>,
}

impl AccountId {
    pub fn key(&self) -> AccountKey {
        let child = self.child.as_ref().map_or("", Scope::as_str);
        let hash = Digest::of(format!("{} {child}", self.budget));
        AccountKey(*hash.0.first_chunk().expect("a digest is longer than a key"))
    }
}

/// Why a budget gives no allowance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shortage {
    /// What has been reported leaves too little.
    Spent,
    /// The rest is in other workers' hands, or reserved for calls that are running.
    TiedUp,
    /// Nobody knows what has been spent.
    LostHistory,
}

/// What one action spends of one unit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spend {
    pub(crate) unit: Arc<str>,
    pub(crate) amount: Amount,
    /// It is reserved, and settled once the true amount is known.
    pub(crate) is_estimate: bool,
}

impl Spend {
    pub fn exact(unit: Arc<str>, amount: Amount) -> Self {
        Self { unit, amount, is_estimate: false }
    }

    pub fn estimate(unit: Arc<str>, amount: Amount) -> Self {
        Self { unit, amount: amount.max(Amount::LEAST), is_estimate: true }
    }

    /// Reads what a program says that an action spends.
    pub fn list<'a>(typed: impl IntoIterator<Item = (&'a str, f64)>) -> Result<Vec<Self>, String> {
        let mut all: Vec<Self> = Vec::new();
        for (unit, amount) in typed {
            let (unit, amount) = (word("unit", unit)?, Amount::new(amount)?);
            match all.iter_mut().find(|it| it.unit == unit) {
                Some(same) => same.amount += amount,
                None => all.push(Self::exact(unit, amount)),
            }
            if all.len() > limits::UNITS_PER_ACTION {
                return Err(format!("an action spends at most {} units", limits::UNITS_PER_ACTION));
            }
        }
        Ok(all)
    }
}
