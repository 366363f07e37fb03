//! A worker's place on the roster.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::mode::Mode;
use killcord_proto::base::refusal::{GrantError, Refusal};
use killcord_proto::base::ticket;
use killcord_proto::worker::Observed;

use crate::error::from_grant;
use crate::runtime::block_on;
use crate::shared::{GOODBYE_ON_DROP, KeepOpen, Shared};
use crate::{Builder, Error, Grant};
use killcord_net::linux::boot_time;

/// One worker: it holds a lease, hears of stops, and answers them.
///
/// Clones share the worker. It leaves on [`Guard::close`], or when the last clone, grant and action
/// is dropped, which then blocks for up to half a second to say goodbye. A process that exits with
/// neither stays on the roster, and stops will name it as lapsed.
#[derive(Clone)]
pub struct Guard {
    pub(crate) keep_open: Arc<KeepOpen>,
}

impl Guard {
    /// Starts on the options for a worker with this scope.
    pub fn builder(scope: &str) -> Builder {
        Builder::new(vec![scope.into()])
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.keep_open.0
    }

    /// Takes authority for one unit of work. It never waits.
    ///
    /// A stop in force refuses it. A pause or a lapse does not, though the grant will not pass
    /// until they are over.
    pub fn grant(&self) -> Result<Grant, Error> {
        Grant::make(&self.keep_open, |worker| {
            if worker.has_view() { worker.grant() } else { worker.blank_grant() }
        })
    }

    /// The mode that it was connected in.
    pub fn mode(&self) -> Mode {
        self.shared().mode
    }

    /// What it would have done to actions so far, if it only observes.
    pub fn observed(&self) -> Observed {
        self.shared().with(|worker| worker.observed()).unwrap_or_default()
    }

    /// Turns a ticket back into a grant, which every stop since the ticket was made refuses.
    ///
    /// It waits out a pause or a lapse.
    pub async fn redeem(&self, ticket: &str) -> Result<Grant, Error> {
        self.redeem_within(ticket, None).await
    }

    /// [`Guard::redeem`] for code without an async runtime. After `limit`, it gives the refusal.
    pub fn redeem_blocking(&self, ticket: &str, limit: Option<Duration>) -> Result<Grant, Error> {
        block_on(self.redeem_within(ticket, limit))
    }

    async fn redeem_within(&self, ticket: &str, limit: Option<Duration>) -> Result<Grant, Error> {
        let (shared, ticket) = (self.shared(), ticket::decode(ticket)?);
        let mut renewal = None;
        let mut waiting_on = Refusal::Closed;
        let settled = shared.until(&shared.progressed, |worker| {
            let now = boot_time();
            let checked = worker
                .redeem(&worker.within_view(&ticket, now))
                .and_then(|grant| Ok(worker.check(&grant, now)?));
            waiting_on = match checked {
                Ok(_) => return Some(Ok(())),
                Err(GrantError::Refused(refusal)) if refusal.is_held() => refusal,
                // The view hears only what concerns it, so a true ticket is often a little ahead.
                Err(GrantError::Refused(Refusal::Ahead { .. }))
                    if !renewal.is_some_and(|number| worker.has_been_served(number)) =>
                {
                    renewal.get_or_insert_with(|| worker.renew_now());
                    Refusal::unconfirmed()
                }
                Err(error) => return Some(Err(from_grant(error))),
            };
            None
        });
        match shared.background.within(limit, settled).await {
            Some(settled) => settled??,
            None => return Err(waiting_on.into()),
        }
        Grant::make(&self.keep_open, |worker| {
            worker.redeem(&worker.within_view(&ticket, boot_time()))
        })
    }

    /// Gives the refusal in place of any wait.
    pub(crate) fn redeem_now(&self, ticket: &str) -> Result<Grant, Error> {
        let ticket = ticket::decode(ticket)?;
        let grant = Grant::make(&self.keep_open, |worker| {
            match worker.redeem(&worker.within_view(&ticket, boot_time())) {
                Err(GrantError::Refused(Refusal::Ahead { .. })) => {
                    Err(Refusal::unconfirmed().into())
                }
                redeemed => redeemed,
            }
        })?;
        grant.check()?;
        Ok(grant)
    }

    /// Gives up the lease, cancels the running actions, waits for them to end, and says goodbye.
    ///
    /// Returns whether a controller stored the goodbye within one lease. If none did, stops will
    /// name this worker as lapsed until it is forgotten.
    pub async fn close(&self) -> bool {
        let shared = self.shared();
        let done = shared.until(&shared.progressed, |worker| {
            worker.leave();
            worker.is_done().then(|| worker.spec().lease())
        });
        match done.await {
            Ok(lease) if self.mode().obeys() => shared.farewell(lease).await,
            // Its entry drops off the roster by itself.
            Ok(_) => shared.farewell(GOODBYE_ON_DROP).await,
            Err(_) => false,
        }
    }

    /// [`Guard::close`] for code without an async runtime.
    pub fn close_blocking(&self) -> bool {
        block_on(self.close())
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}
