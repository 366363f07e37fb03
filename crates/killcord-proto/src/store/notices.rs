//! What each worker is told of the ledger.

use std::sync::Arc;

use super::ledger::{Filed, Ledger};
use super::record::{Event, Record};
use super::state::State;
use super::tokens::Tokens;
use crate::base::format::Understands;
use crate::base::ids::{Digest, Epoch};
use crate::base::named::names_of;
use crate::base::scope::Scope;
use crate::wire::budgets::Counting;

use crate::base::restriction::{Restriction, RestrictionKind};

use crate::base::spec::Spec;
use crate::wire::{Agent, Notice};

/// Who is at the other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Peer {
    /// The hash of the secret that it presented.
    pub credential: Digest,
    pub understands: Understands,
}

/// Keeps the making of one frame short, however thinly a worker's records are spread.
const ARCHIVES_PER_FRAME: usize = 4;

/// One frame's worth of records.
pub(crate) struct Frame {
    pub notices: Vec<Notice>,
    /// Nothing that concerns the worker is missing, up to here.
    pub through: Epoch,
    /// It comes next, and the worker could not obey it. So its view goes no further, which denies it
    /// a lease and keeps its answers from covering this.
    pub not_understood: Option<Arc<Restriction>>,
    /// It ends only for lack of room, and another can follow.
    pub is_full: bool,
}

impl State {
    /// Whether the worker lacks more than `most` records. It reads none of them.
    pub(crate) fn is_far_behind(&self, spec: &Spec, after: Epoch, most: usize) -> bool {
        after.0.saturating_add(most as u64) < self.ledger.tip().epoch.0
            && self.ledger.concerning(spec, after).nth(most).is_some()
    }

    pub(crate) fn frame(&self, peer: Peer, spec: &Spec, after: Epoch, most: usize) -> Frame {
        self.frame_until(peer, spec, after, self.ledger.tip().epoch, most)
    }

    pub(crate) fn frame_until(
        &self,
        peer: Peer,
        spec: &Spec,
        after: Epoch,
        until: Epoch,
        most: usize,
    ) -> Frame {
        let mut frame =
            Frame { notices: Vec::new(), through: until, not_understood: None, is_full: false };
        let epochs = self.ledger.concerning(spec, after).take_while(|it| *it <= until);
        let mut cursor = self.ledger.cursor();
        for (looked_at, epoch) in epochs.enumerate() {
            if looked_at == most || cursor.archives_opened == ARCHIVES_PER_FRAME {
                return Frame { through: epoch.previous(), is_full: true, ..frame };
            }
            let filed = cursor.get(epoch).expect("the index names only records");
            let (record, notice) = (&filed.record, filed.notice(spec));
            let notice = notice.or_else(|| agent_notice(&self.tokens, record, spec));
            let Some(notice) = notice.or_else(|| self.budget_notice(peer, record, spec)) else {
                continue;
            };
            match notice {
                Notice::Restriction(restriction)
                    if !peer.understands.includes(restriction.kind) =>
                {
                    if self.ledger.still_matters(&restriction) {
                        let through = record.epoch.previous();
                        return Frame { through, not_understood: Some(restriction), ..frame };
                    }
                }
                // A gateway whose token has ended still hears of stops, so that it can answer them,
                // but only up to the next agent's secret. Leaving that out would leave a gap if it got
                // a new token.
                Notice::Agent(agent) if !agent.hashes.is_empty() && !self.may_join(peer, spec) => {
                    return Frame { through: record.epoch.previous(), ..frame };
                }
                notice => frame.notices.push(notice),
            }
        }
        frame
    }

    /// It is the budget as it is now. A guard that cannot count is told nothing, and is named beside it.
    fn budget_notice(&self, peer: Peer, record: &Record, spec: &Spec) -> Option<Notice> {
        let (name, mut scopes) = record.changed_budget().filter(|_| peer.understands.budgets())?;
        let present = self.budgets.named(name).filter(|it| spec.is_concerned_by(&it.budget.scope));
        let counting = present.map(|it| Counting { id: it.id, budget: it.budget.clone() });
        let notice = Notice::Budget { epoch: record.epoch, name: name.clone(), counting };
        scopes.any(|scope| spec.is_concerned_by(scope)).then_some(notice)
    }

    fn may_join(&self, peer: Peer, spec: &Spec) -> bool {
        self.caller(peer.credential).and_then(|caller| caller.may_join(spec)).is_ok()
    }
}

impl Ledger {
    /// A pause leaves nothing behind once it is lifted. A stop keeps older grants void for ever.
    fn still_matters(&self, restriction: &Restriction) -> bool {
        match restriction.kind {
            RestrictionKind::Stop => true,
            RestrictionKind::Pause => self.in_force().contains(restriction.epoch),
        }
    }
}

impl Filed {
    /// What the record means for this worker.
    fn notice(&self, spec: &Spec) -> Option<Notice> {
        let epoch = self.record.epoch;
        if let Some((named, restriction)) = self.record.named().zip(self.restriction.as_deref()) {
            let scope = spec.scopes.first().cloned().unwrap_or_else(Scope::root);
            let own = Restriction { scope, ..restriction.clone() };
            return named.reaches(spec).then(|| Notice::Restriction(own.into()));
        }
        match &self.record.event {
            Event::Stop { scope, .. } | Event::Pause { scope, .. } => self
                .restriction
                .clone()
                .filter(|_| spec.is_concerned_by(scope))
                .map(Notice::Restriction),
            Event::Resume { lifts, .. } => {
                let is_own_name = |scope: &Scope| {
                    scope.is_of_a_worker()
                        && names_of(&spec.name).any(|it| Scope::of_worker(it) == *scope)
                };
                let heard = lifts
                    .iter()
                    .zip(&self.lifted)
                    .filter(|(_, scope)| spec.is_concerned_by(scope) || is_own_name(scope));
                let lifts: Vec<_> = heard.map(|(lifted, _)| *lifted).collect();
                (!lifts.is_empty()).then_some(Notice::Resume { epoch, lifts })
            }
            Event::Drill { scope } => {
                spec.is_concerned_by(scope).then_some(Notice::Drill { epoch })
            }
            // No catch-all: whoever adds a kind of record must decide what workers are told of it.
            Event::TokenCreated { .. }
            | Event::TokenRotated { .. }
            | Event::OldSecretEnded { .. }
            | Event::TokenRevoked { .. }
            | Event::BudgetSet { .. }
            | Event::BudgetReset { .. }
            | Event::BudgetRemoved { .. }
            | Event::BudgetWarning { .. }
            | Event::IssuerSet { .. }
            | Event::IssuerRemoved { .. }
            | Event::ResumeAsked { .. }
            | Event::RuleSet { .. }
            | Event::RuleRemoved { .. }
            | Event::SignedIn { .. }
            | Event::TokenExpiring { .. }
            | Event::Forget { .. }
            | Event::Recover { .. }
            | Event::Upgrade { .. } => None,
        }
    }
}

/// What a gateway is told of a record about an agent's token. It is the token as it is now, so an
/// old record never brings back a secret that has since ended.
fn agent_notice(tokens: &Tokens, record: &Record, spec: &Spec) -> Option<Notice> {
    let token =
        tokens.get(record.agent_token().filter(|(_, scopes)| spec.serves_agent(scopes))?.0)?;
    let hashes = token.hashes().filter(|_| !token.revoked).collect();
    Some(Notice::Agent(Arc::new(Agent {
        epoch: record.epoch,
        token: token.id,
        name: token.name.clone(),
        scopes: token.scopes.clone(),
        hashes,
    })))
}
