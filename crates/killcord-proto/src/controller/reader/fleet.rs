//! Looking over the fleet: who is there, and whom a stop would hit.

use super::{Reader, census, nearest};
use crate::api::{Branch, FleetQuery, Hit, Preview};
use crate::base::ids::Epoch;
use crate::base::limits;
use crate::base::problem::Problem;
use crate::base::restriction::RestrictionKind;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::controller::Target;
use crate::store::roster::Entry;

impl Reader<'_> {
    /// The tree of scopes, without the branches that are beside the caller's.
    pub fn branches(&self, query: &FleetQuery) -> Result<Vec<Branch>, Problem> {
        let (caller, ledger) = (self.allowed(Permission::View)?, &self.state.ledger);
        let seen =
            self.state.roster.entries().filter(|it| !it.kept_for_verdict && caller.sees_worker(it));
        let mut branches = census::branches(seen, query)?;
        branches.retain(|branch| caller.sees(&branch.scope));
        for branch in &mut branches {
            branch.held_by = self.strongest_in_force(ledger.covering(&branch.scope));
        }
        Ok(branches)
    }

    pub(super) fn strongest_in_force(
        &self,
        epochs: impl Iterator<Item = Epoch>,
    ) -> Option<RestrictionKind> {
        let ledger = &self.state.ledger;
        let in_force = epochs.filter(|epoch| ledger.in_force().contains(*epoch));
        in_force
            .filter_map(|epoch| ledger.kind(epoch))
            .max_by_key(|kind| *kind == RestrictionKind::Stop)
    }

    /// It is refused to whoever the stop would be refused to.
    pub fn preview(&self, target: &Target) -> Result<Preview, Problem> {
        let (state, caller) = (self.state, self.caller);
        let (scope, named) = target.resolve(caller)?;
        let covers = |scopes: &[Scope]| scopes.iter().any(|own| scope.covers(own));
        let concerned = state.roster.reached_by(&scope, named.as_ref());
        let (observers, failing_open) = (
            (&concerned & state.roster.observers()).len(),
            (&concerned & state.roster.failing_open()).len(),
        );
        let concerned = concerned.iter().filter_map(|serial| state.roster.get(serial));
        let (workers, watchers): (Vec<_>, Vec<_>) = concerned.partition(|entry| {
            (named.is_some() && !entry.stands_for_lost_roster()) || covers(&entry.spec.scopes)
        });
        let agents: Vec<_> = state
            .tokens
            .agents()
            .filter(|token| covers(&token.scopes))
            .map(|token| &token.name)
            .collect();
        let hit = |entry: &&Entry| Hit {
            serial: entry.serial,
            name: entry.spec.name.clone(),
            scopes: entry.spec.scopes.clone(),
            presence: entry.presence,
            mode: entry.spec.mode,
            hold_limit_ms: entry.spec.hold_limit_ms,
        };
        let listed = |entries: &[&Entry]| entries.iter().take(limits::PAGE).map(hit).collect();
        Ok(Preview {
            workers: listed(&workers),
            workers_total: workers.len(),
            watchers: listed(&watchers),
            watchers_total: watchers.len(),
            observers,
            failing_open,
            agents: agents.iter().take(limits::PAGE).map(|&name| name.clone()).collect(),
            agents_total: agents.len(),
            locked: state.is_under_a_rule(state.ledger.tip().epoch.next(), &scope, named.as_ref()),
            near: (workers.is_empty() && agents.is_empty() && named.is_none())
                .then(|| nearest::near(state, caller, &scope)),
            scope,
        })
    }
}
