//! Which stops and pauses it takes two people to lift.

use serde::{Deserialize, Serialize};

use super::deadlines::Asking;
use super::record::{Event, Record};
use super::state::State;
use crate::base::ids::{Digest, Epoch};
use crate::base::named::Named;
use crate::base::scope::Scope;

/// Locks all that is placed on, above or beneath its scope.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResumeRule {
    pub scope: Scope,
    /// What was placed before this stays locked, or removing the rule would be a way round it.
    pub removed_in: Option<Epoch>,
}

impl ResumeRule {
    pub fn id(scope: &Scope) -> Digest {
        Digest::of(scope.as_str())
    }
}

impl State {
    /// For a stop or a pause that is in force. Once true, it stays true.
    pub fn is_locked(&self, record: &Record) -> bool {
        match &record.event {
            Event::Stop { scope, worker, lock, .. } | Event::Pause { scope, worker, lock, .. } => {
                *lock || self.is_under_a_rule(record.epoch, scope, worker.as_ref())
            }
            _ => false,
        }
    }

    /// The requests to lift it that still stand.
    pub(crate) fn requests(&self, epoch: Epoch) -> impl Iterator<Item = Asking> {
        let stands = |asking: &Asking| {
            let sign_in = self.tokens.get(asking.sign_in);
            sign_in.is_some_and(|it| !it.revoked && !self.tokens.has_lost_a_role(it))
        };
        self.liftings.get(&epoch).into_iter().flat_map(|it| &it.requests).copied().filter(stands)
    }

    /// Any worker may come to have a name, so a stop by name is wherever its sender could reach.
    pub(crate) fn is_under_a_rule(&self, epoch: Epoch, scope: &Scope, by: Option<&Named>) -> bool {
        let reach = by.map_or_else(|| vec![scope.clone()], Named::audience);
        self.resume_rules.values().any(|rule| {
            rule.removed_in.is_none_or(|removed| epoch < removed)
                && reach.iter().any(|scope| scope.overlaps(&rule.scope))
        })
    }
}
