//! Grants: authority for one unit of work.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::ids::{Digest, Epoch, LedgerId};
use crate::base::limits;
use crate::base::refusal::{GrantError, Refusal};
use crate::base::scope::Scope;

const NO_LEDGER: LedgerId = LedgerId([0; 16]);

/// Scopes, each with the epoch of the view in which it was taken.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Grant {
    ledger: LedgerId,
    scopes: Arc<[(Scope, Epoch)]>,
    /// At a gateway: the hash of the agent's secret, without which the grant is void.
    pub(crate) credential: Option<Arc<Digest>>,
    /// The epoch at which this worker took it, or the oldest grant that it derives from. A later stop
    /// on the worker's name voids it. A ticket has none, so that another worker can take up the work.
    pub(crate) taken_here: Option<Epoch>,
}

impl Grant {
    /// A scope given twice keeps its lower epoch: that is why deriving never launders a grant.
    pub fn new(
        ledger: LedgerId,
        scopes: impl IntoIterator<Item = (Scope, Epoch)>,
    ) -> Result<Self, GrantError> {
        let mut oldest = BTreeMap::new();
        for (scope, epoch) in scopes {
            let kept = oldest.entry(scope).or_insert(epoch);
            *kept = epoch.min(*kept);
        }
        if oldest.len() > limits::SCOPES_PER_LIST {
            return Err(GrantError::TooManyScopes);
        }
        Ok(Self {
            ledger,
            scopes: oldest.into_iter().collect(),
            credential: None,
            taken_here: None,
        })
    }

    /// For a worker that has yet to hear of any ledger. Its scopes get their epochs from the first
    /// view that takes it up.
    pub(crate) fn blank<'a>(
        scopes: impl IntoIterator<Item = &'a Scope>,
    ) -> Result<Self, GrantError> {
        Self::new(NO_LEDGER, scopes.into_iter().map(|scope| (scope.clone(), Epoch(0))))
    }

    pub(crate) fn taken_by(self, epoch: Epoch) -> Self {
        Self { taken_here: Some(self.taken_here.map_or(epoch, |older| older.min(epoch))), ..self }
    }

    pub fn is_blank(&self) -> bool {
        self.ledger == NO_LEDGER
    }

    /// A grant that any stop on either of the two refuses.
    pub fn joined_with(&self, other: &Self) -> Result<Self, GrantError> {
        if self.is_blank() != other.is_blank() {
            let (blank, real) = if self.is_blank() { (self, other) } else { (other, self) };
            let added = blank.scopes().map(|scope| (scope.clone(), real.newest_epoch()));
            return Self::new(real.ledger, real.scopes.iter().cloned().chain(added));
        }
        if self.ledger != other.ledger {
            return Err(Refusal::OtherLedger.into());
        }
        Self::new(self.ledger, self.scopes.iter().chain(other.scopes.iter()).cloned())
    }

    /// `onto`, with the scopes that this grant added to `base`. If it was not derived from `base`,
    /// it stays as it is.
    pub fn rebased(&self, base: &Self, onto: &Self) -> Result<Self, GrantError> {
        let is_derived = base.scopes.iter().all(|stamped| self.scopes.contains(stamped));
        if self.ledger != base.ledger || !is_derived {
            return Ok(self.clone());
        }
        let added = self.scopes.iter().filter(|stamped| !base.scopes.contains(stamped));
        onto.joined_with(&Self::new(self.ledger, added.cloned())?)
    }

    pub fn ledger(&self) -> LedgerId {
        self.ledger
    }

    pub fn stamped_scopes(&self) -> &[(Scope, Epoch)] {
        &self.scopes
    }

    /// No other grant can have it while a copy of this one is kept.
    pub(crate) fn address(&self) -> usize {
        self.scopes.as_ptr().addr()
    }

    pub(crate) fn newest_epoch(&self) -> Epoch {
        self.scopes.iter().map(|(_, epoch)| *epoch).max().unwrap_or_default()
    }

    pub fn scopes(&self) -> impl Iterator<Item = &Scope> {
        self.scopes.iter().map(|(scope, _)| scope)
    }
}
