//! A guard that stands for a supervised process tree.

use std::ops::Deref;
use std::time::Duration;

use killcord_net::linux::boot_time;
use killcord_proto::base::ids::Digest;
use killcord_proto::base::refusal::Refusal;
use killcord_proto::tree::control::TreeControl;
use killcord_proto::tree::switch::Order;
use killcord_proto::worker::Worker;

use crate::builder::RoleOptions;
use crate::log::Sink;
use crate::{Action, Builder, Error, Grant, Guard};

pub struct TreeOptions {
    pub grace: Duration,
    pub containment: String,
    pub tree_secret_hash: Digest,
    pub has_external_work: bool,
    /// Waits for the first lease however long it takes.
    pub waits_for_ever: bool,
    pub log: Sink,
}

#[derive(Clone)]
pub struct TreeGuard(Guard);

impl TreeGuard {
    pub async fn connect(mut options: Builder, tree: TreeOptions) -> Result<Self, Error> {
        options.role = RoleOptions {
            grace: tree.grace,
            containment: Some(tree.containment),
            tree_secret_hash: Some(tree.tree_secret_hash),
            has_external_work: tree.has_external_work,
            waits_for_ever: tree.waits_for_ever,
            log: Some(tree.log),
            ..RoleOptions::default()
        };
        Ok(Self(options.connect().await?))
    }

    /// Completes once a record or a lease has arrived after this call.
    pub fn next_change(&self) -> impl Future<Output = Result<(), Refusal>> {
        let shared = self.shared();
        let now = |worker: &mut Worker| (worker.generation(), worker.lease_end());
        let before = shared.with(now);
        shared.until(&shared.progressed, move |worker| (Ok(now(worker)) != before).then_some(()))
    }

    /// What has ended the ticket given at joining. No resume revives that.
    pub fn inherited_refusal(&self) -> Option<Refusal> {
        self.shared().with(|worker| worker.inherited_refusal()).ok()?
    }

    /// What has ended this grant for good, even if the guard has since closed.
    pub fn stop_covering(&self, grant: &Grant) -> Option<Refusal> {
        self.shared().with(|worker| worker.stop_covering(grant.inner())).ok()?
    }

    /// Why the guard has no lease, as far as it knows.
    pub fn unavailable_reason(&self) -> Option<String> {
        let shared = self.shared();
        let refusal = shared.with(|worker| worker.unavailable_reason().map(ToString::to_string));
        refusal.ok()?.or_else(|| shared.link_failure())
    }
}

impl Deref for TreeGuard {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.0
    }
}

/// The tree, counted as one action until this is dropped. [`TreeControl`] decides for it.
pub struct Tree {
    action: Action,
    control: TreeControl,
}

impl Tree {
    pub fn begin(grant: &Grant) -> Result<Self, Refusal> {
        let action = grant.begin("the process tree")?;
        Ok(Self { control: TreeControl::new(action.id), action })
    }

    pub fn action(&self) -> &Action {
        &self.action
    }

    pub fn last_order(&self) -> Option<Order> {
        self.control.last_order()
    }

    /// Loses nothing if it is cancelled.
    pub async fn next_order(&mut self) -> Result<(u64, Order), Refusal> {
        let shared = self.action.grant.shared();
        shared.until(&shared.progressed, |worker| self.control.poll(worker, boot_time())).await
    }

    pub fn kill(&mut self) -> (u64, Order) {
        self.control.kill()
    }

    /// Returns whether the tree is still known to be frozen.
    pub fn on_frozen(&self, as_of_order: u64) -> bool {
        let shared = self.action.grant.shared();
        shared.with(|worker| self.control.on_frozen(worker, as_of_order)) == Ok(true)
    }

    pub fn on_suspended(&mut self) {
        self.control.on_suspended();
    }

    pub fn on_continued(&mut self) {
        _ = self.action.grant.shared().with(|worker| self.control.on_continued(worker));
    }

    pub fn on_empty(self) {
        let Self { action, control } = self;
        _ = action.grant.shared().with(|worker| control.on_empty(worker));
    }
}
