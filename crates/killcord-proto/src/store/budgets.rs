//! The stored budgets, their counts, and the allowances that workers hold.

use std::fmt;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::amount::Amount;
use crate::base::budget::{AccountId, Budget};
use crate::base::ids::{AccountKey, Epoch, Serial, Window, WorkerId};
use crate::base::is_default;
use crate::base::time::WallTime;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredBudget {
    /// See [`AccountId::budget`].
    pub id: Epoch,
    /// The epoch at which it was last set.
    pub version: Epoch,
    pub budget: Arc<Budget>,
    /// A count from an earlier window is zero.
    pub window: Window,
    /// The highest given out, to it or to a count that was reset alone.
    pub last_window: Window,
    /// By the clock of the controller that opened it.
    pub window_start: WallTime,
    /// How many eighths of a window have passed, for a controller to which it lies in the future.
    #[serde(default, skip_serializing_if = "is_default")]
    pub eighths: u32,
    /// History was lost, so nothing is given until a reset.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub warnings: u32,
}

impl StoredBudget {
    pub(crate) fn open_window(&mut self, now: WallTime) {
        self.last_window = self.last_window.next();
        (self.window, self.window_start) = (self.last_window, self.budget.per.start(now));
        self.eighths = 0;
    }

    pub fn window_end(&self) -> WallTime {
        self.budget.per.end(self.window_start)
    }
}

/// One count, in one window.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Account {
    pub id: AccountId,
    pub window: Window,
    /// What workers have reported.
    pub spent: Amount,
    /// What workers held when they fell silent. It may have been spent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost: Amount,
    /// The version of the budget under which the two below came about.
    pub version: Epoch,
    /// Its stop or pause.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trip: Option<Epoch>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub warned: Vec<Warning>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "BudgetWarning")]
pub enum Warning {
    /// At four fifths of the limit.
    NearlySpent,
    Spent,
    TiedUp,
    LostHistory,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NearlySpent => "has reached 80%",
            Self::Spent => "is spent",
            Self::TiedUp => "has its rest tied up",
            Self::LostHistory => "is held until it is reset",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Allowance {
    pub account: AccountId,
    pub holder: WorkerId,
    pub window: Window,
    pub amount: Amount,
    /// For how long after this write its holder may spend it.
    pub lease_ms: u64,
    /// Tells one write from the next, though the amount is the same.
    pub statement: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub asked_back: bool,
    /// Its lease has been waited out, and it counts in [`Account::lost`] instead. The row stays in
    /// case its holder returns.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lost: bool,
}

impl Allowance {
    /// What its holder may yet spend, in this window or the next.
    pub(crate) fn given_out(&self) -> Amount {
        if self.lost { Amount::ZERO } else { self.amount }
    }
}

/// The last statement that has taken effect for an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LastStatement {
    pub serial: Serial,
    pub entry: WorkerId,
    pub number: u64,
}

/// The allowances of one count that are not lost.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct GivenOut {
    pub amount: Amount,
    pub holders: u64,
    pub(crate) not_asked_back: OrdSet<WorkerId>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Budgets {
    by_id: OrdMap<Epoch, Arc<StoredBudget>>,
    by_name: OrdMap<Arc<str>, Epoch>,
    accounts: OrdMap<AccountKey, Arc<Account>>,
    by_window: OrdSet<(Epoch, Window, AccountKey)>,
    allowances: OrdMap<(AccountKey, WorkerId), Arc<Allowance>>,
    given_out: OrdMap<AccountKey, GivenOut>,
    statements: OrdMap<Serial, LastStatement>,
}

const FIRST_KEY: AccountKey = AccountKey([0; 16]);

impl Budgets {
    pub(super) fn put(&mut self, stored: Arc<StoredBudget>) {
        self.by_name.insert(stored.budget.name.clone(), stored.id);
        self.by_id.insert(stored.id, stored);
    }

    pub(super) fn remove(&mut self, id: Epoch) {
        if let Some(removed) = self.by_id.remove(&id)
            && self.by_name.get(&removed.budget.name) == Some(&id)
        {
            self.by_name.remove(&removed.budget.name);
        }
    }

    pub(super) fn put_account(&mut self, account: Arc<Account>) {
        let key = account.id.key();
        self.remove_account(key);
        self.by_window.insert((account.id.budget, account.window, key));
        self.accounts.insert(key, account);
    }

    pub(super) fn remove_account(&mut self, key: AccountKey) {
        if let Some(removed) = self.accounts.remove(&key) {
            self.by_window.remove(&(removed.id.budget, removed.window, key));
        }
    }

    pub(super) fn put_allowance(&mut self, allowance: Arc<Allowance>) {
        let (key, holder) = (allowance.account.key(), allowance.holder);
        self.remove_allowance(key, holder);
        if !allowance.lost {
            let out = self.given_out.entry(key).or_default();
            (out.amount, out.holders) = (out.amount + allowance.amount, out.holders + 1);
            out.not_asked_back.extend((!allowance.asked_back).then_some(holder));
        }
        self.allowances.insert((key, holder), allowance);
    }

    pub(super) fn remove_allowance(&mut self, key: AccountKey, holder: WorkerId) {
        let Some(removed) = self.allowances.remove(&(key, holder)).filter(|it| !it.lost) else {
            return;
        };
        let out = self.given_out.get_mut(&key).expect("it was counted");
        (out.amount, out.holders) = (out.amount - removed.amount, out.holders - 1);
        out.not_asked_back.remove(&holder);
        if out.holders == 0 {
            self.given_out.remove(&key);
        }
    }

    pub(super) fn put_statement(&mut self, last: LastStatement) {
        self.statements.insert(last.serial, last);
    }

    pub(super) fn remove_statement(&mut self, serial: Serial) {
        self.statements.remove(&serial);
    }

    /// Oldest first.
    pub fn all(&self) -> impl ExactSizeIterator<Item = &Arc<StoredBudget>> {
        self.by_id.values()
    }

    pub fn get(&self, id: Epoch) -> Option<&StoredBudget> {
        self.by_id.get(&id).map(Arc::as_ref)
    }

    pub fn named(&self, name: &str) -> Option<&StoredBudget> {
        self.get(*self.by_name.get(name)?)
    }

    pub fn accounts(&self) -> impl ExactSizeIterator<Item = &Arc<Account>> {
        self.accounts.values()
    }

    /// The count as it stands in the present window, whether or not it has a row.
    pub fn account(&self, of: &StoredBudget, id: &AccountId) -> Account {
        let (window, spent, lost) = match self.accounts.get(&id.key()) {
            Some(row) if row.window < of.window => (of.window, Amount::ZERO, Amount::ZERO),
            Some(row) if row.version == of.version => return (**row).clone(),
            Some(row) => (row.window, row.spent, row.lost),
            None => (of.window, Amount::ZERO, Amount::ZERO),
        };
        Account {
            id: id.clone(),
            window,
            spent,
            lost,
            version: of.version,
            trip: None,
            warned: Vec::new(),
        }
    }

    pub(crate) fn stored_window(&self, key: AccountKey) -> Option<Window> {
        Some(self.accounts.get(&key)?.window)
    }

    /// Whether that count has a row, or there is room for one.
    pub(crate) fn has_room_for(&self, id: &AccountId) -> bool {
        self.accounts.len() < crate::base::limits::ACCOUNTS || self.accounts.contains_key(&id.key())
    }

    /// Those that have a row in the present window.
    pub(crate) fn accounts_of(&self, of: &StoredBudget) -> impl Iterator<Item = &Account> {
        let present = (of.id, of.window, FIRST_KEY)..(of.id.next(), Window(0), FIRST_KEY);
        self.by_window.range(present).map(|(.., key)| &*self.accounts[key])
    }

    /// The rows of past windows and of budgets that are gone. It reads no others.
    pub(crate) fn outdated_accounts(&self) -> impl Iterator<Item = AccountKey> {
        let from = |id: Epoch| self.by_window.range((id, Window(0), FIRST_KEY)..);
        let first_from = move |id| from(id).next().map(|(id, ..)| *id);
        let ids = std::iter::successors(first_from(Epoch(0)), move |id| first_from(id.next()));
        ids.flat_map(move |id| {
            let present = self.get(id).map_or(Window(u64::MAX), |it| it.window);
            from(id).take_while(move |row| (row.0, row.1) < (id, present)).map(|(.., key)| *key)
        })
    }

    pub fn allowances(&self) -> impl Iterator<Item = &Arc<Allowance>> {
        self.allowances.values()
    }

    pub fn allowance(&self, key: AccountKey, holder: WorkerId) -> Option<&Allowance> {
        self.allowances.get(&(key, holder)).map(Arc::as_ref)
    }

    pub fn given_out(&self, key: AccountKey) -> GivenOut {
        self.given_out.get(&key).cloned().unwrap_or_default()
    }

    pub(crate) fn statements(&self) -> impl Iterator<Item = &LastStatement> {
        self.statements.values()
    }

    pub(crate) fn statement(&self, serial: Serial) -> Option<&LastStatement> {
        self.statements.get(&serial)
    }
}
