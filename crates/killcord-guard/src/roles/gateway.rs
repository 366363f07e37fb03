//! A guard that acts for agents.

use std::ops::Deref;
use std::sync::Arc;

use event_listener::EventListener;
use killcord_net::linux::boot_time;
use killcord_proto::base::ids::{Digest, Epoch};
use killcord_proto::base::refusal::Refusal;
use killcord_proto::base::scope::Scope;
use killcord_proto::wire::Agent;

use crate::{Action, Builder, Error, Grant, Guard};

#[derive(Clone)]
pub struct GatewayGuard(Guard);

impl GatewayGuard {
    /// A gateway has no scope of its own until it is given one.
    pub fn builder() -> Builder {
        Builder::new(Vec::new())
    }

    pub async fn connect(mut options: Builder) -> Result<Self, Error> {
        options.role.gateway = true;
        Ok(Self(options.connect().await?))
    }

    /// Whether it knows the agents' tokens, and is not held for want of a lease.
    pub fn is_ready(&self) -> bool {
        self.shared()
            .with(|worker| worker.has_view() && worker.permitted_until() > Some(boot_time()))
            == Ok(true)
    }

    /// Begins to join, and returns at once.
    pub fn start(mut options: Builder) -> Result<Self, Error> {
        options.role.gateway = true;
        Ok(Self(options.start()?))
    }

    pub fn narrow_watch(&self, roots: Vec<Scope>) {
        _ = self.shared().with(|worker| worker.narrow_watch(roots));
    }

    pub fn agent(&self, credential: Digest) -> Result<Arc<Agent>, Refusal> {
        self.shared().with(|worker| worker.agent(credential, boot_time()).cloned())?
    }

    pub fn grant_for_agent(
        &self,
        credential: Digest,
        ticket: Option<&Grant>,
        added: &[Scope],
    ) -> Result<Grant, Error> {
        let agent = self.agent(credential)?;
        let carried = ticket.into_iter().flat_map(|ticket| ticket.inner().scopes());
        let asked = agent.scopes.iter().chain(added).chain(carried);
        Grant::make_for(&self.keep_open, asked, |worker| {
            worker.grant_for_agent(credential, ticket.map(Grant::inner), added, boot_time())
        })
    }

    /// Completes when a stop covers the grant, or the guard closes.
    pub async fn until_ended(&self, grant: &Grant) -> Refusal {
        grant.ended().await
    }

    pub fn scopes_of(grant: &Grant) -> &[(Scope, Epoch)] {
        grant.inner().stamped_scopes()
    }

    /// Gives the refusal in place of any wait.
    pub fn redeem_now(&self, ticket: &str) -> Result<Grant, Error> {
        self.0.redeem_now(ticket)
    }

    /// Completes after the guard's next reply or record.
    pub fn progress(&self) -> EventListener {
        self.shared().progressed.listen()
    }
}

impl Deref for GatewayGuard {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.0
    }
}

/// An action whose bytes the gateway can hold still.
pub trait Stream {
    /// Nothing of it moves until [`Stream::thaw`] succeeds, so a pause may count it as stopped.
    fn freeze(&self);

    fn thaw(&self) -> Result<(), Refusal>;
}

impl Stream for Action {
    fn freeze(&self) {
        _ = self.grant.shared().with(|worker| worker.freeze_stream(self.id));
    }

    fn thaw(&self) -> Result<(), Refusal> {
        self.grant.shared().with(|worker| worker.thaw_stream(self.id, boot_time()))?
    }
}
