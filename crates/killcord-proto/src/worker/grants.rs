//! Taking, deriving and redeeming grants.

use super::Worker;
use crate::base::grant::Grant;
use crate::base::ids::Epoch;
use crate::base::mode::Mode;
use crate::base::refusal::{GrantError, Refusal};
use crate::base::scope::Scope;
use crate::base::time::BootTime;

impl Worker {
    /// What has ended this grant for good, even after the worker has left.
    pub fn stop_covering(&self, grant: &Grant) -> Option<Refusal> {
        let view = self.ledger.view().filter(|_| self.spec.mode.obeys())?;
        view.check(grant).err().filter(|refusal| !refusal.is_held())
    }

    /// What has ended the ticket given at joining, and so every grant that this worker could take.
    pub fn inherited_refusal(&self) -> Option<Refusal> {
        self.stop_covering(self.inherited.as_ref()?)
    }

    pub fn grant(&self) -> Result<Grant, GrantError> {
        self.issue(self.inherited.iter(), &self.spec.scopes)
    }

    /// The one place where a grant is made from the present view.
    pub(super) fn issue<'a>(
        &self,
        parents: impl Iterator<Item = &'a Grant>,
        added: &[Scope],
    ) -> Result<Grant, GrantError> {
        if self.spec.mode.obeys() || self.is_leaving() {
            return self.view()?.grant(parents, added);
        }
        // Nothing refuses it here, and its ticket still has the epochs that an enforcing worker needs.
        let mut grant = Grant::blank(added)?;
        let mut parents = parents.peekable();
        if let Some(view) = self.ledger.view().filter(|_| self.has_view())
            && parents.peek().is_none_or(|it| it.is_blank() || it.ledger() == view.ledger())
        {
            grant = Grant::new(view.ledger(), added.iter().map(|it| (it.clone(), view.epoch())))?;
        }
        let mut taken = self.ledger.epoch();
        for parent in parents {
            taken = parent.taken_here.map_or(taken, |older| older.min(taken));
            grant = grant.joined_with(parent).unwrap_or(grant);
        }
        Ok(grant.taken_by(taken))
    }

    /// For a worker without a view. It is held until [`Worker::fill_in`] has been given it.
    pub fn blank_grant(&self) -> Result<Grant, GrantError> {
        if self.spec.mode.obeys() && !self.is_leaving() {
            Grant::blank(&self.spec.scopes)
        } else {
            self.grant()
        }
    }

    /// Call it with the first whole view. A stop in force then makes the grant void for good, as it
    /// would have refused one that was asked for then.
    pub fn fill_in(&self, blank: &Grant) -> Option<Grant> {
        let view = self.ledger.view()?;
        let at = |epoch| {
            let grant = Grant::new(view.ledger(), blank.scopes().map(|it| (it.clone(), epoch)));
            let joined =
                self.inherited.iter().fold(grant, |grant, ticket| grant?.joined_with(ticket));
            // Only a ticket from another ledger fails to join, and that refuses the work by itself.
            joined.ok().or_else(|| self.inherited.clone()).map(|grant| grant.taken_by(epoch))
        };
        let is_refused = self.stop_covering(&at(view.epoch())?).is_some();
        at(if is_refused { Epoch(0) } else { view.epoch() })
    }

    pub fn derive(&self, parent: &Grant, scope: Scope) -> Result<Grant, GrantError> {
        self.require_watched(&scope)?;
        if parent.is_blank() && !self.has_view() {
            return Grant::blank(parent.scopes().chain([&scope]));
        }
        self.issue([parent].into_iter(), &[scope])
    }

    /// For a process that repeats its parent's start-up, where a forked one would have inherited the
    /// result: the grant that the parent took, of which `earlier` has one for each of its guards.
    pub fn grant_as_of(&self, earlier: &[Grant]) -> Result<Grant, GrantError> {
        if !self.spec.mode.obeys() {
            return self.grant();
        }
        let view = self.view()?;
        let is_twin = |grant: &Grant| grant.scopes().eq(&self.spec.scopes);
        let same_ledger = earlier.iter().filter(|grant| grant.ledger() == view.ledger());
        match same_ledger.min_by_key(|grant| (!is_twin(grant), grant.newest_epoch())) {
            Some(first) => {
                view.grant_as_of(self.inherited.as_ref(), &self.spec.scopes, first.newest_epoch())
            }
            None => self.grant(),
        }
    }

    /// [`Worker::derive`] for such a process.
    pub fn derive_as_of(&self, parent: &Grant, scope: Scope) -> Result<Grant, GrantError> {
        if !self.spec.mode.obeys() || parent.is_blank() {
            return self.derive(parent, scope);
        }
        self.require_watched(&scope)?;
        self.view()?.grant_as_of(Some(parent), &[scope], parent.newest_epoch())
    }

    pub(super) fn require_watched(&self, scope: &Scope) -> Result<(), GrantError> {
        if !self.spec.interests().any(|own| own.covers(scope)) && self.spec.mode != Mode::Observe {
            return Err(GrantError::Unwatched(scope.clone()));
        }
        Ok(())
    }

    /// On [`Refusal::Ahead`], call [`Worker::renew_now`] and try again once that has been served.
    pub fn redeem(&self, ticket: &Grant) -> Result<Grant, GrantError> {
        if let Some(unheard) =
            self.unheard_scope(ticket).filter(|_| self.spec.mode != Mode::Observe)
        {
            return Err(GrantError::Unwatched(unheard.clone()));
        }
        self.issue([ticket].into_iter().chain(&self.inherited), &self.spec.scopes)
    }

    /// A scope may also lie above the worker's: every stop on it is heard all the same.
    pub fn unheard_scope<'a>(&self, grant: &'a Grant) -> Option<&'a Scope> {
        grant.scopes().find(|scope| !self.spec.is_concerned_by(scope))
    }

    /// A worker that is failing open can get no renewal for a ticket that is ahead of its view. Lower
    /// epochs only let more stops refuse it, so it takes those, if the ticket then passes.
    pub fn within_view(&self, ticket: &Grant, now: BootTime) -> Grant {
        let view = self.ledger.view().filter(|_| self.is_failing_open(now));
        let lowered = view.and_then(|view| {
            let scopes = ticket
                .stamped_scopes()
                .iter()
                .map(|(scope, at)| (scope.clone(), view.epoch().min(*at)));
            Grant::new(ticket.ledger(), scopes).ok().filter(|it| view.check(it).is_ok())
        });
        lowered.unwrap_or_else(|| ticket.clone())
    }

    /// Notes a grant, so that a stop on a scope that it added is known to match. Returns
    /// whether it added any, and so is owed a call of [`Worker::untrack_grant`].
    pub fn track_grant(&mut self, grant: &Grant) -> bool {
        let adds_scopes = grant.stamped_scopes().len() > self.spec.scopes.len();
        if adds_scopes {
            self.used_scopes.add(grant);
            self.observe_unheard(grant);
        }
        adds_scopes
    }

    pub fn untrack_grant(&mut self, grant: &Grant) {
        self.used_scopes.remove(grant);
    }
}
