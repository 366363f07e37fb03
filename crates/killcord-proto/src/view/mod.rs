//! A copy of the ledger's effect on some scopes, and the check against it.

mod reasons;
mod stops;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::stops::Stops;
use crate::base::grant::Grant;
use crate::base::ids::{Digest, Epoch, LedgerId, TokenId};
use crate::base::refusal::{GrantError, Refusal};
use crate::base::restriction::{Restriction, RestrictionKind};
use crate::base::scope::Scope;
use crate::wire::{Agent, Notice};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    ledger: LedgerId,
    epoch: Epoch,
    stops: Stops,
    /// Those in force, oldest first. A pause leaves nothing behind once it is lifted.
    pauses: BTreeMap<Scope, Vec<Arc<Restriction>>>,
    paused_scopes: BTreeMap<Epoch, Scope>,
    /// Where the stops and pauses on this worker's own names are kept.
    own_names: BTreeSet<Scope>,
    agents: BTreeMap<TokenId, Arc<Agent>>,
    agents_by_hash: BTreeMap<Digest, Arc<Agent>>,
}

impl View {
    pub fn new(ledger: LedgerId) -> Self {
        Self {
            ledger,
            epoch: Epoch(0),
            stops: Stops::default(),
            pauses: BTreeMap::new(),
            paused_scopes: BTreeMap::new(),
            own_names: BTreeSet::new(),
            agents: BTreeMap::new(),
            agents_by_hash: BTreeMap::new(),
        }
    }

    pub fn ledger(&self) -> LedgerId {
        self.ledger
    }

    /// The epoch through which this view is complete.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// The caller applies notices in order and leaves none out.
    pub(crate) fn apply(&mut self, notice: &Notice) {
        match notice {
            Notice::Restriction(named) if named.worker.is_some() => {
                let scope = named.filed_under();
                self.own_names.insert(scope.clone());
                self.apply(&Notice::Restriction(
                    Restriction { scope, worker: None, ..(**named).clone() }.into(),
                ));
            }
            Notice::Restriction(restriction) => match restriction.kind {
                RestrictionKind::Stop => self.stops.add(restriction),
                RestrictionKind::Pause => {
                    self.pauses
                        .entry(restriction.scope.clone())
                        .or_default()
                        .push(restriction.clone());
                    self.paused_scopes.insert(restriction.epoch, restriction.scope.clone());
                }
            },
            Notice::Resume { lifts, .. } => {
                for &epoch in lifts {
                    self.lift(epoch);
                }
            }
            Notice::Drill { .. } | Notice::Budget { .. } => {}
            Notice::Agent(agent) => self.replace_agent(agent),
        }
        self.advance(notice.epoch());
    }

    fn replace_agent(&mut self, agent: &Arc<Agent>) {
        if let Some(former) = self.agents.remove(&agent.token) {
            for hash in &former.hashes {
                self.agents_by_hash.remove(hash);
            }
        }
        let is_revoked = agent.hashes.is_empty();
        if !is_revoked {
            self.agents.insert(agent.token, agent.clone());
        }
        for &hash in &agent.hashes {
            self.agents_by_hash.insert(hash, agent.clone());
        }
    }

    pub fn agent(&self, credential: Digest) -> Option<&Arc<Agent>> {
        self.agents_by_hash.get(&credential)
    }

    pub(crate) fn has_revoked(&self, grant: &Grant) -> bool {
        grant.credential.as_ref().is_some_and(|hash| self.agent(**hash).is_none())
    }

    fn lift(&mut self, epoch: Epoch) {
        self.stops.lift(epoch);
        let Some(scope) = self.paused_scopes.remove(&epoch) else { return };
        let pauses = self.pauses.get_mut(&scope).expect("a pause in force is listed");
        pauses.retain(|pause| pause.epoch != epoch);
        if pauses.is_empty() {
            self.pauses.remove(&scope);
        }
    }

    pub(crate) fn advance(&mut self, through: Epoch) {
        self.epoch = self.epoch.max(through);
    }

    /// Rule 1: all of the check but the lease. A stop outranks a pause, since waiting would be in vain.
    pub fn check(&self, grant: &Grant) -> Result<(), Refusal> {
        if grant.ledger() != self.ledger {
            return Err(if grant.is_blank() {
                Refusal::unconfirmed()
            } else {
                Refusal::OtherLedger
            });
        }
        // Before the stops: a resume that this view has yet to hear of may have lifted one.
        if let Some(&(_, ticket)) =
            grant.stamped_scopes().iter().find(|(_, taken)| *taken > self.epoch)
        {
            return Err(Refusal::Ahead { ticket, known: self.epoch });
        }
        if self.has_revoked(grant) {
            return Err(Refusal::UnknownAgent);
        }
        if let Some(stopped) =
            self.covering(grant).find_map(|(scope, taken)| self.stops.refusal(scope, taken))
        {
            return Err(stopped);
        }
        let paused =
            self.covering(grant).filter_map(|(scope, _)| self.pauses.get(scope)?.last()).last();
        paused.map_or(Ok(()), |pause| Err(pause.refusal()))
    }

    /// Whether a stop that refuses `grant` was given with `--now`.
    pub fn skips_grace(&self, grant: &Grant) -> bool {
        self.covering(grant)
            .any(|(scope, taken)| self.stops.last_without_grace(scope) > Some(taken))
    }

    /// A grant with all the scopes of `parents` at their old epochs, and `added` at this view's.
    ///
    /// A stop refuses it, or it would come alive at the resume. A pause does not.
    pub fn grant<'a>(
        &self,
        parents: impl IntoIterator<Item = &'a Grant>,
        added: &[Scope],
    ) -> Result<Grant, GrantError> {
        let unless_ended = |grant: &Grant| match self.check(grant) {
            Err(refusal) if !refusal.is_held() => Err(refusal),
            _ => Ok(()),
        };
        let mut scopes: Vec<_> = added.iter().map(|scope| (scope.clone(), self.epoch)).collect();
        let mut taken = self.epoch;
        for parent in parents {
            if parent.is_blank() {
                scopes.extend(parent.scopes().map(|scope| (scope.clone(), self.epoch)));
                continue;
            }
            unless_ended(parent)?;
            taken = parent.taken_here.map_or(taken, |older| older.min(taken));
            scopes.extend_from_slice(parent.stamped_scopes());
        }
        let grant = Grant::new(self.ledger, scopes)?.taken_by(taken);
        unless_ended(&grant)?;
        Ok(grant)
    }

    /// The grant that [`View::grant`] gave at `epoch`. A stop since then does not refuse it, but has
    /// made it void for good.
    pub fn grant_as_of(
        &self,
        parent: Option<&Grant>,
        added: &[Scope],
        epoch: Epoch,
    ) -> Result<Grant, GrantError> {
        if parent.is_some_and(Grant::is_blank) {
            return self.grant(parent, added);
        }
        if parent.is_some_and(|parent| parent.ledger() != self.ledger) {
            return Err(Refusal::OtherLedger.into());
        }
        let epoch = epoch.min(self.epoch);
        let inherited = parent.into_iter().flat_map(Grant::stamped_scopes).cloned();
        let added = added.iter().map(|scope| (scope.clone(), epoch));
        let taken = parent.and_then(|parent| parent.taken_here).unwrap_or(epoch).min(epoch);
        let grant = Grant::new(self.ledger, inherited.chain(added))?.taken_by(taken);
        match self.check(&grant) {
            Err(Refusal::Stopped { epoch: stop, .. }) if stop > epoch => Ok(grant),
            Err(refusal) if !refusal.is_held() => Err(refusal.into()),
            _ => Ok(grant),
        }
    }

    /// Every scope that covers one of the grant's, with the epoch at which that one was taken.
    fn covering<'a>(&'a self, grant: &'a Grant) -> impl Iterator<Item = (&'a str, Epoch)> {
        let scopes = grant.stamped_scopes().iter();
        let names =
            self.own_names.iter().filter_map(|name| Some((name.as_str(), grant.taken_here?)));
        scopes.flat_map(|(scope, taken)| scope.covering().map(|above| (above, *taken))).chain(names)
    }
}
