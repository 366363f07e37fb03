//! Budgets, with what is spent of them and whom they cannot bind.

use std::cmp::Reverse;

use super::{Reader, invalid, page_size};
use crate::api::{AccountStatus, BudgetQuery, BudgetStatus, Unbound};
use crate::base::budget::{self, ACTIONS, Budget, Place, TOKENS, USD};
use crate::base::problem::Problem;
use crate::base::role::Permission;
use crate::store::budgets::StoredBudget;
use crate::store::roster::{Entry, Presence};

impl Reader<'_> {
    pub fn budgets(&self, query: &BudgetQuery) -> Result<Vec<BudgetStatus>, Problem> {
        let (caller, most) = (self.allowed(Permission::View)?, page_size(query.limit)?);
        let name = query
            .name
            .as_deref()
            .map(|it| budget::word("budget's name", it))
            .transpose()
            .map_err(invalid)?;
        let all =
            self.state.budgets.all().filter(|it| it.budget.reach().any(|scope| caller.sees(scope)));
        let named = all.filter(|it| name.as_ref().is_none_or(|name| it.budget.name == *name));
        Ok(named.map(|stored| self.budget_status(stored, most)).collect())
    }

    fn budget_status(&self, stored: &StoredBudget, most: usize) -> BudgetStatus {
        let (budgets, roster, budget) = (&self.state.budgets, &self.state.roster, &*stored.budget);
        let scope_of = |child: &Option<_>| child.clone().unwrap_or(budget.scope.clone());
        let mut accounts = Vec::from_iter(
            budgets.accounts_of(stored).filter(|it| self.caller.sees(&scope_of(&it.id.child))),
        );
        accounts.sort_by_key(|it| (Reverse(it.spent + it.lost), &it.id));
        let counts = accounts.iter().take(most).map(|account| AccountStatus {
            scope: scope_of(&account.id.child),
            spent: account.spent.units(),
            given_out: budgets.given_out(account.id.key()).amount.units(),
            lost: account.lost.units(),
            trip: account.trip,
        });
        let concerned = roster.concerned_by(&budget.scope);
        let entries = concerned.iter().filter_map(|serial| roster.get(serial));
        let entries = Vec::from_iter(entries.filter(|entry| self.caller.sees_worker(entry)));
        let unbound = Vec::from_iter(entries.iter().filter_map(|entry| {
            let why = why_unbound(budget, entry)?.into();
            Some(Unbound { serial: entry.serial, name: entry.spec.name.clone(), why })
        }));
        let Budget { name, scope, each, limit, unit, per, then, at } = budget.clone();
        BudgetStatus {
            name,
            scope,
            each,
            limit: limit.units(),
            unit,
            per: per.to_string(),
            then,
            at,
            terms: budget.to_string(),
            epoch: stored.version,
            window_ends_at: stored.window_end(),
            held: stored.held,
            counts: counts.collect(),
            counts_total: accounts.len(),
            unbound_total: unbound.len(),
            unbound: unbound.into_iter().take(most).collect(),
            warnings: warnings(stored, &entries, accounts.is_empty()),
        }
    }
}

fn why_unbound(budget: &Budget, entry: &Entry) -> Option<&'static str> {
    let counts_elsewhere = budget.at.is_some_and(|at| (at == Place::Gateway) != entry.spec.gateway);
    if counts_elsewhere || (entry.presence == Presence::Lost && !entry.fails_open()) {
        None
    } else if !budget.limits() {
        entry
            .why_unbound()
            .filter(|_| !entry.counts_budgets || entry.spec.tree_secret_hash.is_some())
    } else {
        entry
            .why_unbound()
            .or(entry.fails_open().then_some("it fails open, so it is not bound in a lapse"))
    }
}

fn warnings(stored: &StoredBudget, concerned: &[&Entry], is_unspent: bool) -> Vec<String> {
    let Budget { name, scope, unit, at, .. } = &*stored.budget;
    let has_gateway = concerned.iter().any(|entry| entry.spec.gateway);
    let has_library = concerned.iter().any(|it| !it.spec.gateway && it.why_unbound().is_none());
    let mut warnings = Vec::new();
    if stored.held {
        warnings.push(format!(
            "history was lost, so nothing may be spent until `killcord budget reset {name}`"
        ));
    }
    if concerned.is_empty() {
        warnings.push(format!("no worker has or watches {scope} at present; check the scope"));
    } else if !has_gateway && ([TOKENS, USD].contains(&&**unit) || *at == Some(Place::Gateway)) {
        warnings.push(format!("no gateway serves {scope} at present, so none is counting {unit}"));
    } else if is_unspent && **unit != *ACTIONS && ![TOKENS, USD].contains(&&**unit) {
        warnings.push(format!("nothing has spent `{unit}` in this window. Only a program that names it in `spend` does; Killcord's own units are actions, tokens and usd"));
    } else if at.is_some_and(|at| at != Place::Gateway)
        && (!has_library || [TOKENS, USD].contains(&&**unit))
    {
        warnings.push(format!(
            "no guard but a gateway's is known to spend {unit} here, and `--at` leaves gateways out"
        ));
    } else if has_gateway && has_library && at.is_none() && **unit == *ACTIONS {
        warnings.push("a call that passes both a program's guard and a gateway counts twice; `--at caller` or `--at gateway` says where to count it".into());
    }
    warnings
}
