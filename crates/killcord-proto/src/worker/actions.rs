//! The work that a worker is running, and which stops and pauses it keeps from being proved.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use slab::Slab;

use super::budgets::Credit;
use crate::base::grant::Grant;
use crate::base::ids::{Epoch, LedgerId};
use crate::base::restriction::{Restriction, RestrictionKind};
use crate::base::scope::Scope;
use crate::view::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ActionId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ActionKind {
    /// Code that calls the check before it starts anything more.
    Cooperating,
    /// A process tree, which calls no check and so may start anything while it runs.
    RunningTree,
    /// A tree seen frozen, or a stream that a gateway holds.
    Frozen,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Running {
    grant: Grant,
    label: Cow<'static, str>,
    kind: ActionKind,
    covered_by: BTreeMap<Epoch, RestrictionKind>,
    credit: Credit,
}

impl Running {
    fn first_stop(&self) -> Option<Epoch> {
        self.covered_by.iter().find(|(_, kind)| **kind == RestrictionKind::Stop).map(|(at, _)| *at)
    }
}

/// What the running actions mean for an answer.
#[derive(Default)]
pub(super) struct Outstanding<'a> {
    /// The first stop or pause that a running tree has yet to obey.
    pub unobeyed: Option<Epoch>,
    pub draining: BTreeSet<Epoch>,
    pub frozen_by: BTreeSet<Epoch>,
    pub labels: BTreeSet<&'a str>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Actions {
    /// Slots are used again, so that beginning an action allocates nothing.
    running: Slab<Running>,
    /// Kept apart so that an answer costs nothing while no stop is about.
    covered: BTreeSet<ActionId>,
}

impl Actions {
    pub fn begin(&mut self, grant: Grant, label: Cow<'static, str>, credit: Credit) -> ActionId {
        let (kind, covered_by) = (ActionKind::Cooperating, BTreeMap::new());
        ActionId(self.running.insert(Running { grant, label, kind, covered_by, credit }))
    }

    /// Returns whether an answer may now claim more. It may not while another action stands in the
    /// same way, which spares a gateway an answer for each of a thousand streams.
    pub fn end(&mut self, id: ActionId) -> bool {
        let Some(ended) = self.running.try_remove(id.0) else { return false };
        if !self.covered.remove(&id) {
            return false;
        }
        let other = self.covered.last().map(|other| &self.running[other.0]);
        other.is_none_or(|other| other.kind != ended.kind || other.covered_by != ended.covered_by)
    }

    pub fn grant(&self, id: ActionId) -> &Grant {
        &self.running[id.0].grant
    }

    pub fn credit(&self, id: ActionId) -> Option<(&Grant, Credit)> {
        self.running.get(id.0).map(|action| (&action.grant, action.credit))
    }

    pub fn use_credit(&mut self, id: ActionId) {
        self.running[id.0].credit = Credit::default();
    }

    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.running.iter().map(|(_, action)| &action.grant)
    }

    pub fn set_kind(&mut self, id: ActionId, kind: ActionKind) {
        self.running[id.0].kind = kind;
    }

    pub fn set_label(&mut self, id: ActionId, label: Cow<'static, str>) {
        self.running[id.0].label = label;
    }

    pub fn is_covered(&self, id: ActionId) -> bool {
        self.covered.contains(&id)
    }

    pub fn count_covered_by(&self, epoch: Epoch) -> usize {
        self.covered.iter().filter(|id| self.running[id.0].covered_by.contains_key(&epoch)).count()
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// An action passed the check before these were applied, so its scopes alone decide. The exception
    /// is one left over from a retired ledger, which every stop has to wait for.
    ///
    /// It takes a whole update's restrictions, so that a flood of them reads each action once.
    /// `on_cut` is told of each action that a stop covers for the first time.
    pub fn cover(
        &mut self,
        restrictions: &[Arc<Restriction>],
        ledger: LedgerId,
        mut on_cut: impl FnMut(&Grant, Epoch),
    ) {
        if restrictions.is_empty() || self.running.is_empty() {
            return;
        }
        let root = Scope::root();
        let mut by_scope = BTreeMap::<&str, Vec<&Restriction>>::new();
        for restriction in restrictions {
            let scope = if restriction.worker.is_some() {
                root.as_str()
            } else {
                restriction.scope.as_str()
            };
            by_scope.entry(scope).or_default().push(restriction);
        }
        for (slot, action) in &mut self.running {
            let above = action.grant.scopes().flat_map(Scope::covering);
            let covering = above.filter_map(|scope| by_scope.get(scope)).flatten().copied();
            let all = if action.grant.ledger() == ledger || action.grant.is_blank() {
                &[]
            } else {
                restrictions
            };
            let voiding = all.iter().map(Arc::as_ref).filter(|it| it.kind == RestrictionKind::Stop);
            let was_cut = action.first_stop().is_some();
            for restriction in covering.chain(voiding) {
                action.covered_by.insert(restriction.epoch, restriction.kind);
                self.covered.insert(ActionId(slot));
            }
            if let Some(stop) = action.first_stop().filter(|_| !was_cut) {
                on_cut(&action.grant, stop);
            }
        }
    }

    /// The end of an agent's token is a stop on all that was begun with it.
    pub fn cover_revoked(&mut self, view: &View) {
        for (slot, action) in &mut self.running {
            if view.has_revoked(&action.grant) {
                action.covered_by.insert(view.epoch(), RestrictionKind::Stop);
                self.covered.insert(ActionId(slot));
            }
        }
    }

    /// A stop goes on waiting for its actions after the resume. A pause does not. Returns whether
    /// an answer may now claim more.
    pub fn lift(&mut self, lifts: &[Epoch]) -> bool {
        let any_covered = !self.covered.is_empty();
        self.uncover(|epoch, kind| kind == RestrictionKind::Pause && lifts.contains(&epoch));
        any_covered
    }

    pub fn uncover(&mut self, is_over: impl Fn(Epoch, RestrictionKind) -> bool) {
        self.covered.retain(|id| {
            let action = &mut self.running[id.0];
            action.covered_by.retain(|&epoch, &mut kind| !is_over(epoch, kind));
            !action.covered_by.is_empty()
        });
    }

    pub fn outstanding(&self) -> Outstanding<'_> {
        let mut outstanding = Outstanding::default();
        for action in self.covered.iter().map(|id| &self.running[id.0]) {
            for (&epoch, &restriction) in &action.covered_by {
                match (action.kind, restriction) {
                    (ActionKind::Frozen, RestrictionKind::Pause) => {
                        outstanding.frozen_by.insert(epoch);
                        continue;
                    }
                    (ActionKind::RunningTree, _) => {
                        outstanding.unobeyed =
                            Some(outstanding.unobeyed.unwrap_or(epoch).min(epoch));
                    }
                    _ => _ = outstanding.draining.insert(epoch),
                }
                outstanding.labels.insert(&action.label);
            }
        }
        outstanding
    }
}

// For the model check, which compares whole machines. `covered` follows from the rest.
impl PartialEq for Actions {
    fn eq(&self, other: &Self) -> bool {
        self.running.iter().eq(&other.running)
    }
}

impl Eq for Actions {}

impl Hash for Actions {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        for action in &self.running {
            action.hash(hasher);
        }
    }
}
