//! What an operator may have meant by a stop that matched nothing.

use std::collections::BTreeSet;

use crate::api::Near;
use crate::base::limits::NEAR_SCOPES;
use crate::base::scope::Scope;
use crate::base::scope::distance;
use crate::store::access::Caller;
use crate::store::state::State;

pub(super) fn near(state: &State, caller: Caller, typed: &Scope) -> Near {
    let depth = typed.as_str().split('/').count();
    let mut best = BTreeSet::new();
    let is_seen = |known: &str| {
        caller.token.scopes.is_empty() || Scope::parse(known).is_ok_and(|known| caller.sees(&known))
    };
    for (known, is_named) in state.roster.known_scopes().filter(|(known, _)| *known != "*") {
        let candidate = (distance(typed.as_str(), known), known);
        let is_better =
            best.len() <= NEAR_SCOPES || best.last().is_some_and(|last| candidate < *last);
        // A mere parent of a scope, shallower than what was typed, would stop more than was meant.
        if is_better && (is_named || known.split('/').count() >= depth) && is_seen(known) {
            best.insert(candidate);
        }
        if best.len() > NEAR_SCOPES + 1 {
            best.pop_last();
        }
    }
    let scopes = best.into_iter().filter_map(|(_, text)| Scope::parse(text).ok());
    let named = state.roster.entries().filter(|entry| {
        !entry.kept_for_verdict
            && entry.spec.name.eq_ignore_ascii_case(typed.as_str())
            && caller.sees_worker(entry)
    });
    let of_named: BTreeSet<_> = named.flat_map(|entry| entry.spec.scopes.iter().cloned()).collect();
    Near {
        scopes: scopes.filter(|scope| scope != typed).take(NEAR_SCOPES).collect(),
        scopes_of_named_workers: of_named.into_iter().take(20).collect(),
    }
}
