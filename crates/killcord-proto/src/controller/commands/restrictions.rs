//! Stops, pauses and drills.

use std::sync::Arc;
use std::time::Duration;

use super::{Decision, Outcome};
use crate::base::named::Named;
use crate::base::problem::{Code, Problem};
use crate::base::restriction::RestrictionKind;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::base::time::millis;
use crate::controller::draft::Draft;
use crate::store::access::Caller;
use crate::store::deadlines::Lifting;
use crate::store::firing::Firing;
use crate::store::record::{Author, Event};
use crate::store::rows::{Change, Row};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Terms {
    /// For a stop.
    pub skip_grace: bool,
    pub lock: bool,
    /// For a pause that lifts itself.
    pub lasts: Option<Duration>,
}

/// What a stop or a pause is placed on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Scope(Scope),
    Worker(Arc<str>),
}

impl Target {
    /// What its record would hold, if the caller may place it.
    pub(crate) fn resolve(&self, caller: Caller) -> Result<(Scope, Option<Named>), Problem> {
        match self {
            Self::Scope(scope) => {
                caller.require_on(Permission::Restrict, [scope])?;
                Ok((scope.clone(), None))
            }
            Self::Worker(name) => {
                caller.require(Permission::Restrict)?;
                let named = Named {
                    name: name.clone(),
                    within: caller.token.limit_on(Permission::Restrict),
                };
                Ok((Scope::of_worker(name), Some(named)))
            }
        }
    }
}

impl From<Scope> for Target {
    fn from(scope: Scope) -> Self {
        Self::Scope(scope)
    }
}

/// Rule 4: the same id again gives the same record.
pub(super) fn restrict(
    draft: &mut Draft,
    caller: Caller,
    kind: RestrictionKind,
    target: &Target,
    id: &Arc<str>,
    Terms { skip_grace, lock, lasts }: Terms,
    author: Author,
) -> Result<Decision, Problem> {
    let (scope, worker) = target.resolve(caller)?;
    if let Some(first) = draft.state.ledger.repeated_by(id) {
        if first.kind == kind && first.scope == scope && first.worker.is_some() == worker.is_some()
        {
            return Ok(Decision::AlreadySo(Outcome::Repeated(first.epoch)));
        }
        let (kind, scope, epoch) = (first.kind, caller.name_of(&first.scope), first.epoch);
        return Err(Code::Conflict.because(format!(
            "the id `{id}` already names the {kind} on {scope} at epoch {epoch}; choose another id"
        )));
    }
    let claim = Firing::from_id(id).map_or_else(|| id.clone(), |firing| firing.alert.into());
    if !draft.restriction_ids.insert(claim) {
        return Ok(Decision::NextWrite);
    }

    let concerned = draft.state.roster.reached_by(&scope, worker.as_ref());
    let matched = if worker.is_some() {
        let mut entries = concerned.iter().filter_map(|serial| draft.state.roster.get(serial));
        entries.any(|entry| !entry.stands_for_lost_roster())
    } else {
        draft.state.matches(&scope)
    };
    let event = match kind {
        RestrictionKind::Stop => Event::Stop { scope, id: id.clone(), skip_grace, worker, lock },
        RestrictionKind::Pause => {
            Event::Pause { scope, id: id.clone(), worker, lock, for_ms: lasts.map(millis) }
        }
    };
    let epoch = draft.record(event, author);
    draft.await_answers(epoch, concerned, matched);
    if let Some(span) = lasts.filter(|_| kind == RestrictionKind::Pause) {
        let deadline = draft.deadline(span).whatever_the_time();
        draft.change(Change::Put(Row::Lifting(Lifting { epoch, deadline, requests: Vec::new() })));
    }
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}

pub(super) fn drill(
    draft: &mut Draft,
    caller: Caller,
    scope: &Scope,
    author: Author,
) -> Result<Decision, Problem> {
    caller.require_on(Permission::Drill, [scope])?;
    let epoch = draft.record(Event::Drill { scope: scope.clone() }, author);
    draft.await_drill(epoch, scope);
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}
