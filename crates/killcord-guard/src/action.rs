//! Work that is running, and how it learns that it should end.

use std::time::Duration;

use killcord_proto::base::limits;
use killcord_proto::base::refusal::Refusal;
use killcord_proto::worker::{ActionId, Worker};

use crate::Grant;
use crate::runtime::block_on;
use killcord_net::linux::boot_time;

/// Work between [`Grant::begin`] and this value's drop.
///
/// While it lives, a stop that covers it is `fenced` at best: the worker is `draining`.
#[derive(Debug)]
#[must_use = "the action ends as soon as this is dropped"]
pub struct Action {
    pub(crate) grant: Grant,
    pub(crate) id: ActionId,
}

impl Action {
    /// Whether the next step may start. It also reports a pause or a lapse.
    #[inline]
    pub fn check(&self) -> Result<(), Refusal> {
        self.grant.check()
    }

    /// Completes when a stop covers the action or its guard closes, but not on a pause or a lapse.
    pub async fn cancelled(&self) -> Refusal {
        self.grant.ended().await
    }

    /// [`Action::cancelled`] for code without an async runtime. Gives `None` after `limit`.
    pub fn cancelled_blocking(&self, limit: Option<Duration>) -> Option<Refusal> {
        block_on(self.grant.shared().background.within(limit, self.cancelled()))
    }

    /// Like [`Action::cancelled`], for work that must not run through a pause or a lapse either.
    pub async fn interrupted(&self) -> Refusal {
        let (shared, grant) = (self.grant.shared(), self.grant.inner());
        loop {
            let lease_end = match shared.with(|worker| worker.check(grant, boot_time())).flatten() {
                Ok(lease_end) => lease_end,
                Err(refusal) => return refusal,
            };
            let changed = |worker: &mut Worker| {
                (worker.check(grant, boot_time()) != Ok(lease_end)).then_some(())
            };
            let lease_left = lease_end.since(boot_time());
            shared
                .background
                .within(
                    Some(lease_left.min(limits::LONGEST_LEASE)),
                    shared.until(&shared.progressed, changed),
                )
                .await;
        }
    }

    /// [`Action::interrupted`] for code without an async runtime. Gives `None` after `limit`.
    pub fn interrupted_blocking(&self, limit: Option<Duration>) -> Option<Refusal> {
        block_on(self.grant.shared().background.within(limit, self.interrupted()))
    }
}

impl Drop for Action {
    fn drop(&mut self) {
        _ = self.grant.shared().with(|worker| worker.end(self.id));
    }
}
