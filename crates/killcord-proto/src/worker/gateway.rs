//! For a gateway: grants on behalf of agents, and streams that it holds still.

use std::sync::Arc;

use super::Worker;
use super::actions::{ActionId, ActionKind};
use crate::base::grant::Grant;
use crate::base::ids::Digest;
use crate::base::refusal::{GrantError, Refusal};
use crate::base::scope::Scope;
use crate::base::time::BootTime;
use crate::wire::Agent;

impl Worker {
    pub fn agent(&self, credential: Digest, now: BootTime) -> Result<&Arc<Agent>, Refusal> {
        // This holds in every mode: it decides who may use the real keys, and not what is stopped.
        match self.view()?.agent(credential) {
            Some(agent) => Ok(agent),
            None if self.has_lease(now) => Err(Refusal::UnknownAgent),
            // Without a lease, a token that the view lacks may only be new.
            None => Err(Refusal::unconfirmed()),
        }
    }

    /// The grant for one request. It has the token's scopes whatever else is given.
    pub fn grant_for_agent(
        &self,
        credential: Digest,
        ticket: Option<&Grant>,
        added: &[Scope],
        now: BootTime,
    ) -> Result<Grant, GrantError> {
        let agent = self.agent(credential, now)?;
        for scope in added {
            self.require_watched(scope)?;
        }
        let redeemed = ticket.map(|ticket| self.redeem(ticket)).transpose()?;
        let scopes = [&self.spec.scopes, &agent.scopes, added].concat();
        let mut grant = self.issue(self.inherited.iter().chain(&redeemed), &scopes)?;
        grant.credential = Some(credential.into());
        Ok(grant)
    }

    /// Nothing of the stream moves until [`Worker::thaw_stream`], so a pause counts it as stopped.
    pub fn freeze_stream(&mut self, action: ActionId) {
        self.set_action_kind(action, ActionKind::Frozen);
    }

    /// Checks and thaws in one step.
    pub fn thaw_stream(&mut self, action: ActionId, now: BootTime) -> Result<(), Refusal> {
        self.check(self.actions.grant(action), now)?;
        self.set_action_kind(action, ActionKind::Cooperating);
        Ok(())
    }
}
