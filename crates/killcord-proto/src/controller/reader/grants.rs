//! Tickets and checks, for callers that link no guard.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::{Checked, GrantRequest, Passage, Ticket};
use crate::base::grant::Grant;
use crate::base::problem::{Code, Problem};
use crate::base::refusal::{GrantError, Refusal};
use crate::base::restriction::RestrictionKind;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::base::{limits, scope, ticket};
use crate::store::state::State;
use crate::view::View;
use crate::wire::Notice;

use super::{Reader, invalid};

impl Reader<'_> {
    fn grant(
        &self,
        permission: Permission,
        request: &GrantRequest,
    ) -> Result<Result<(Grant, View), Refusal>, Problem> {
        if request.scopes.len().max(request.tickets.len()) > limits::SCOPES_PER_LIST {
            return Err(invalid(GrantError::TooManyScopes));
        }
        let added = scope::parse_list(&request.scopes).map_err(invalid)?;
        let parents = request.tickets.iter().map(|text| ticket::decode(text).map_err(invalid));
        let parents = parents.collect::<Result<Vec<_>, _>>()?;
        if added.is_empty() && parents.is_empty() {
            return Err(invalid("name at least one scope or ticket"));
        }
        let inherited = || parents.iter().flat_map(Grant::scopes);
        self.caller.require_on(permission, added.iter().chain(inherited()))?;
        self.caller.require_outer_scopes(|outer| inherited().any(|scope| scope == outer))?;
        let view = view_of(self.state, added.iter().chain(inherited()));
        match view.grant(&parents, &added) {
            Ok(grant) => Ok(Ok((grant, view))),
            Err(GrantError::Refused(refusal)) => Ok(Err(refusal)),
            Err(other) => Err(invalid(other)),
        }
    }

    /// The state must have been refreshed for this request.
    pub fn ticket(&self, request: &GrantRequest) -> Result<Ticket, Problem> {
        let grant = self.grant(Permission::Work, request)?;
        let (grant, view) = grant.map_err(|refusal| Code::Stopped.because(refusal))?;
        let ticket =
            Ticket { ticket: ticket::encode(&grant), ledger: grant.ledger(), epoch: view.epoch() };
        self.unavailable_reason.clone().map_or(Ok(ticket), Err)
    }

    /// `stale` says why the state could not be refreshed for this request. Then nothing passes.
    pub fn check(
        &self,
        request: &GrantRequest,
        stale: Option<Problem>,
    ) -> Result<Checked, Problem> {
        let grant = self.grant(Permission::Check, request)?;
        let checked = grant.and_then(|(grant, view)| view.check(&grant));
        let (state, why) = match (stale.or_else(|| self.unavailable_reason.clone()), checked) {
            (Some(problem), _) => (Passage::Held, Some(problem.message)),
            (None, Err(refusal)) if refusal.is_held() => (Passage::Held, Some(refusal.to_string())),
            (None, Err(refusal)) => (Passage::Stopped, Some(refusal.to_string())),
            (None, Ok(())) => (Passage::Allowed, None),
        };
        Ok(Checked { state, why })
    }
}

/// A view with only the records that can decide a check on these scopes: for each scope that covers
/// one, its last stop, its first stop in force, and its last pause in force.
fn view_of<'a>(state: &State, scopes: impl Iterator<Item = &'a Scope>) -> View {
    use RestrictionKind::{Pause, Stop};
    let (ledger, mut deciding) = (&state.ledger, BTreeMap::new());
    for scope in scopes.flat_map(Scope::covering).collect::<BTreeSet<_>>() {
        let of_kind =
            |kind| ledger.on(scope).filter(move |epoch| ledger.kind(*epoch) == Some(kind));
        let in_force = |kind| of_kind(kind).filter(|epoch| ledger.in_force().contains(*epoch));
        let read =
            |epoch| ledger.cursor().restriction(epoch).filter(|it| it.scope.as_str() == scope);
        let found = [
            of_kind(Stop).rev().find_map(read),
            in_force(Stop).find_map(read),
            in_force(Pause).rev().find_map(read),
        ];
        deciding.extend(found.into_iter().flatten().map(|it| (it.epoch, it)));
    }
    let lifts = deciding.keys().copied().filter(|it| !ledger.in_force().contains(*it)).collect();
    let mut view = View::new(state.ledger_id());
    deciding.into_values().for_each(|it| view.apply(&Notice::Restriction(it)));
    view.apply(&Notice::Resume { epoch: ledger.tip().epoch, lifts });
    view
}
