//! The scopes that grants have lately added. The roster does not show them, so only the worker can
//! say that a stop on one matched something, or what a stop that missed may have meant.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::base::grant::Grant;
use crate::base::ids::Epoch;
use crate::base::index;
use crate::base::restriction::Restriction;
use crate::base::scope::{self, Scope};
use crate::base::time::BootTime;
use crate::wire::NearMiss;

const REMEMBERED_MATCHES: usize = 64;
const REMEMBERED_FOR: Duration = Duration::from_secs(600);
/// Past twice this many, those that have been idle for longest go early.
const REMEMBERED_IDLE: usize = 10_000;
const BETWEEN_SWEEPS: Duration = Duration::from_secs(10);
/// A near miss is looked for among this many scopes on each side, in sorted order.
const NEIGHBOURS: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Use {
    grants: usize,
    /// Set by the first sweep that finds it without a grant, so that dropping one reads no clock.
    idle_since: Option<BootTime>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct UsedScopes {
    scopes: BTreeMap<Scope, Use>,
    idle: usize,
    sweep_at: BootTime,
    /// The newest first.
    matched: VecDeque<Epoch>,
    /// With whether a sweep has passed it. The next drops it, so that renewals stay short.
    near: Option<(NearMiss, bool)>,
}

impl UsedScopes {
    pub fn add(&mut self, grant: &Grant) {
        for scope in grant.scopes() {
            match self.scopes.get_mut(scope) {
                Some(used) => {
                    self.idle -= usize::from(used.grants == 0);
                    *used = Use { grants: used.grants + 1, idle_since: None };
                }
                None => _ = self.scopes.insert(scope.clone(), Use { grants: 1, idle_since: None }),
            }
        }
    }

    pub fn remove(&mut self, grant: &Grant) {
        for scope in grant.scopes() {
            if let Some(used) = self.scopes.get_mut(scope).filter(|used| used.grants > 0) {
                used.grants -= 1;
                self.idle += usize::from(used.grants == 0);
            }
        }
        if self.idle > 2 * REMEMBERED_IDLE {
            self.drop_the_oldest();
        }
    }

    fn drop_the_oldest(&mut self) {
        let idle = self.scopes.iter().filter(|(_, used)| used.grants == 0);
        let mut idle: Vec<_> = idle
            .map(|(scope, used)| (used.idle_since.unwrap_or(BootTime::NEVER), scope.clone()))
            .collect();
        idle.sort_by_key(|(since, _)| *since);
        for (_, scope) in &idle[..idle.len() - REMEMBERED_IDLE] {
            self.scopes.remove(scope);
        }
        self.idle = REMEMBERED_IDLE;
    }

    pub fn sweep_if_due(&mut self, now: BootTime) {
        if now < self.sweep_at || (self.scopes.is_empty() && self.near.is_none()) {
            return;
        }
        self.sweep_at = now + BETWEEN_SWEEPS;
        let before = self.scopes.len();
        self.scopes.retain(|_, used| {
            used.grants > 0 || now < *used.idle_since.get_or_insert(now) + REMEMBERED_FOR
        });
        self.idle -= before - self.scopes.len();
        self.near = self.near.take().and_then(|(near, is_old)| (!is_old).then_some((near, true)));
    }

    pub fn note_match(&mut self, restriction: &Restriction) {
        if index::covers_any(&restriction.scope, &self.scopes) {
            self.matched.push_front(restriction.epoch);
            self.matched.truncate(REMEMBERED_MATCHES);
        }
    }

    pub fn note_if_missed(&mut self, Restriction { epoch, scope, .. }: &Restriction) {
        if self.scopes.is_empty() || self.matched.front() == Some(epoch) {
            return;
        }
        let below = self.scopes.range::<Scope, _>(..scope).rev().take(NEIGHBOURS);
        let above = self.scopes.range::<Scope, _>(scope..).take(NEIGHBOURS);
        let scopes = scope::nearest(scope, below.chain(above).map(|(known, _)| known));
        self.near = Some((NearMiss { epoch: *epoch, scopes }, false));
    }

    pub fn matched(&self) -> Vec<Epoch> {
        self.matched.iter().copied().collect()
    }

    pub fn near(&self) -> Option<Box<NearMiss>> {
        self.near.as_ref().map(|(near, _)| near.clone().into())
    }

    pub fn forget_matches(&mut self) {
        self.matched.clear();
        self.near = None;
    }
}
