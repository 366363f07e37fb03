//! The store's rows at one revision, indexed for the controller.
//!
//! A copy costs the same whatever the state holds, since its collections share their contents until
//! one of them changes. So long reads take a copy, and keep nobody waiting.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::budgets::Budgets;
use super::deadlines::Lifting;
use super::issuers::Issuer;
use super::locks::ResumeRule;
use super::rows::Delivery;
use crate::base::format::Format;
use crate::base::head::Head;
use crate::base::ids::{Digest, Epoch, LedgerId, Revision, WorkerId};
use crate::base::problem::{Code, Problem};
use crate::base::restriction::RestrictionKind;
use crate::base::scope::Scope;
use crate::base::set::{Epochs, Serials};
use crate::base::time::BootTime;
use crate::store::access::Caller;
use crate::store::damage::{self, Damage};
use crate::store::ledger::Ledger;
use crate::store::roster::Roster;
use crate::store::rows::{Change, Counters, Identity, Key, Row, Snapshot, Write};
use crate::store::tokens::Tokens;
use crate::store::verdict::StoredVerdict;
use crate::store::verdicts::{Sought, Verdicts};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    pub revision: Revision,
    pub identity: Arc<Identity>,
    pub counters: Counters,
    pub halt: Option<Arc<Head>>,
    pub ledger: Ledger,
    pub tokens: Tokens,
    pub roster: Roster,
    pub goodbyes: OrdSet<WorkerId>,
    pub verdicts: Verdicts,
    pub budgets: Budgets,
    pub deliveries: OrdMap<Digest, Delivery>,
    pub issuers: OrdMap<Digest, Arc<Issuer>>,
    pub clock: Option<BootTime>,
    pub liftings: OrdMap<Epoch, Lifting>,
    pub resume_rules: OrdMap<Digest, ResumeRule>,
}

impl State {
    pub fn load(Snapshot { revision, mut rows }: Snapshot) -> Result<Self, Damage> {
        rows.sort_unstable_by_key(Row::key);
        let Some(Row::Identity(identity)) = rows.first() else { return Err(Damage::NoLedger) };
        damage::require_known(identity.format)?;
        let mut state = Self {
            revision,
            identity: identity.clone(),
            counters: Counters::default(),
            halt: None,
            ledger: Ledger::new(),
            tokens: Tokens::default(),
            roster: Roster::default(),
            goodbyes: OrdSet::new(),
            verdicts: Verdicts::default(),
            budgets: Budgets::default(),
            deliveries: OrdMap::new(),
            issuers: OrdMap::new(),
            clock: None,
            liftings: OrdMap::new(),
            resume_rules: OrdMap::new(),
        };
        for row in rows {
            damage::require_allowed(&row, state.identity.format)?;
            match &row {
                Row::Archive(archive) => {
                    state.ledger.append_archive(archive.clone())?;
                    continue;
                }
                Row::Record(record) => damage::require_next(record, state.ledger.tip())?,
                Row::LateProof(late) => damage::require_next_proof(late, &state)?,
                _ => {}
            }
            state.put(&row);
        }
        let rows = state.verdicts.clone();
        state.verdicts.sum_up(rows.rows().map(|row| row.epoch));
        state.verdicts.note_lapses(state.ledger.archives().rev().map(Arc::as_ref));
        state.check_whole()?;
        Ok(state)
    }

    fn check_whole(&self) -> Result<(), Damage> {
        let (last, verdicts) = (self.ledger.tip().epoch, &self.verdicts);
        if last == Epoch(0) {
            return Err(Damage::NoLedger);
        }
        let tokens = self.tokens.all().map(|token| token.id.0);
        if verdicts.rows().map(|row| row.epoch).chain(tokens).any(|epoch| epoch > last) {
            return Err(Damage::BrokenChain(last.next()));
        }
        let restrictions = self.ledger.recent().filter_map(|filed| filed.restriction.as_ref());
        let unjudged = restrictions.map(|it| it.epoch).filter(|it| verdicts.row(*it).is_none());
        let open = || verdicts.open_rows().map(|row| row.epoch);
        let unrecorded = open().filter(|&epoch| self.ledger.get(epoch).is_none());
        let strangers = verdicts
            .perhaps_awaited()
            .filter(|&serial| self.roster.get(serial).is_none() && verdicts.awaits(serial))
            .map(|serial| {
                verdicts.open_rows().find(|row| row.unconfirmed().any(|(it, _)| it == serial))
            })
            .map(|row| row.map_or(last, |row| row.epoch));
        let broken = unjudged.chain(unrecorded).chain(strangers).next();
        broken.map_or(Ok(()), |epoch| Err(Damage::BrokenVerdict(epoch)))
    }

    pub fn rows(&self) -> impl Iterator<Item = Row> {
        [Row::Identity(self.identity.clone()), Row::Counters(self.counters)]
            .into_iter()
            .chain(self.halt.clone().map(Row::Halt))
            .chain(self.ledger.archives().cloned().map(Row::Archive))
            .chain(self.ledger.recent().map(|filed| Row::Record(filed.record.clone())))
            .chain(self.tokens.all().cloned().map(Arc::new).map(Row::Token))
            .chain(self.roster.entries().cloned().map(Row::Entry))
            .chain(self.goodbyes.iter().copied().map(Row::Goodbye))
            .chain(self.verdicts.rows().cloned().map(Row::Verdict))
            .chain(self.verdicts.late_proofs().cloned().map(Row::LateProof))
            .chain(self.budgets.all().cloned().map(Row::Budget))
            .chain(self.budgets.accounts().cloned().map(Row::Account))
            .chain(self.budgets.allowances().cloned().map(Row::Allowance))
            .chain(self.budgets.statements().copied().map(Row::Statement))
            .chain(self.deliveries.values().copied().map(Row::Delivery))
            .chain(self.issuers.values().cloned().map(Row::Issuer))
            .chain(self.clock.map(Row::Clock))
            .chain(self.liftings.values().cloned().map(Row::Lifting))
            .chain(self.resume_rules.values().cloned().map(Row::ResumeRule))
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot { revision: self.revision, rows: self.rows().collect() }
    }

    /// On an error, nothing has changed.
    pub fn apply(&mut self, write: &Write) -> Result<(), Damage> {
        assert_eq!(write.revision, self.revision.next(), "writes are applied in order");
        damage::require_applicable(write, self)?;
        self.revision = write.revision;
        for change in &write.changes {
            match change {
                Change::Put(row) => self.put(row),
                Change::Delete(Key::Halt) => self.halt = None,
                Change::Delete(Key::Entry(serial)) => self.roster.remove(*serial),
                Change::Delete(Key::Goodbye(id)) => _ = self.goodbyes.remove(id),
                Change::Delete(Key::Verdict(epoch)) => self.verdicts.remove(*epoch),
                Change::Delete(Key::Budget(id)) => self.budgets.remove(*id),
                Change::Delete(Key::Account(key)) => self.budgets.remove_account(*key),
                Change::Delete(Key::Allowance(key, holder)) => {
                    self.budgets.remove_allowance(*key, *holder)
                }
                Change::Delete(Key::Statement(serial)) => self.budgets.remove_statement(*serial),
                Change::Delete(Key::Issuer(id)) => _ = self.issuers.remove(id),
                Change::Delete(Key::Lifting(epoch)) => _ = self.liftings.remove(epoch),
                Change::Delete(Key::ResumeRule(id)) => _ = self.resume_rules.remove(id),
                // Its archive has taken its place.
                Change::Delete(Key::Record(_)) => {}
                Change::Delete(key) => unreachable!("deleting {key} was refused above"),
            }
        }
        self.verdicts.sum_up(write.changed_verdicts());
        Ok(())
    }

    fn put(&mut self, row: &Row) {
        match row {
            Row::Identity(identity) => self.identity = identity.clone(),
            Row::Counters(counters) => self.counters = *counters,
            Row::Halt(head) => self.halt = Some(head.clone()),
            Row::Record(record) => self.ledger.append(record.clone()),
            Row::Token(token) => self.tokens.put(token.clone()),
            Row::Entry(entry) => self.roster.put(entry.clone()),
            Row::Goodbye(id) => _ = self.goodbyes.insert(*id),
            Row::Verdict(verdict) => self.verdicts.put(verdict.clone()),
            Row::Archive(archive) => {
                self.ledger.move_to_archive(archive.clone());
                self.verdicts.note_lapses([&**archive].into_iter());
            }
            Row::LateProof(late) => self.verdicts.put_late_proof(late.clone()),
            Row::Budget(budget) => self.budgets.put(budget.clone()),
            Row::Account(account) => self.budgets.put_account(account.clone()),
            Row::Allowance(allowance) => self.budgets.put_allowance(allowance.clone()),
            Row::Statement(last) => self.budgets.put_statement(*last),
            Row::Delivery(delivery) => _ = self.deliveries.insert(delivery.recipient, *delivery),
            Row::Clock(clock) => self.clock = Some(*clock),
            Row::Lifting(lifting) => _ = self.liftings.insert(lifting.epoch, lifting.clone()),
            Row::ResumeRule(rule) => {
                _ = self.resume_rules.insert(ResumeRule::id(&rule.scope), rule.clone())
            }
            Row::Issuer(issuer) => {
                _ = self.issuers.insert(Issuer::id(&issuer.name), issuer.clone())
            }
        }
    }

    pub fn ledger_id(&self) -> LedgerId {
        self.identity.lineage.ledger
    }

    /// For a feature that would store what an older controller could misread.
    pub fn require_format(&self, needed: Format) -> Result<(), Problem> {
        let format = self.identity.format;
        if needed <= format {
            return Ok(());
        }
        Err(Code::Conflict.because(format!(
            "this needs a ledger of format {needed}, and this one has format {format}. Once every \
         controller runs this version, an admin can run `killcord upgrade`"
        )))
    }

    pub fn halted(&self) -> Option<Problem> {
        let (head, own) = (self.halt.as_ref()?, self.ledger.tip().epoch);
        Some(Code::Halted.because(format!(
            "history was lost: this store, at epoch {own}, lacks writes that were seen at epoch {} of ledger {}. \
             The whole fleet is held until an admin runs `killcord recover`",
            head.epoch, head.ledger
        )))
    }

    /// Whether there is no need to halt over a head that this state lacks: it has halted already, or
    /// that head's ledger has been recovered from.
    pub(crate) fn accounts_for_loss_of(&self, head: &Head) -> bool {
        self.halt.is_some() || self.identity.lineage.retired.contains(&head.ledger)
    }

    /// Whether it may hold archives and late proofs.
    pub fn is_compact(&self) -> bool {
        self.identity.format >= Format::COMPACT
    }

    /// Seeks the rows that must be written again to raise these workers. Where late proofs are
    /// allowed, one of those raises a lapsed worker instead.
    pub(crate) fn sought_in_rows(&self, workers: &Serials) -> Sought {
        let lapsed = if self.is_compact() { Serials::default() } else { workers.clone() };
        Sought { waiting: workers.clone(), lapsed, draining: workers.clone() }
    }

    /// The stops in force that are not yet `stopped`.
    pub fn unconfirmed_stops(&self) -> Epochs {
        let is_unconfirmed = |row: &&Arc<StoredVerdict>| {
            !row.is_settled() || !self.verdicts.have_all_stopped(&row.lapsed, row.epoch)
        };
        let rows = self.verdicts.open_rows().filter(is_unconfirmed);
        let mut all: Epochs = rows.map(|row| row.epoch).collect();
        for (workers, epochs) in self.ledger.archives().flat_map(|archive| &archive.lapsed) {
            all |= &self.verdicts.unproved(workers, epochs);
        }
        all |= &self
            .verdicts
            .rows()
            .filter(|row| !row.observers.is_empty())
            .map(|row| row.epoch)
            .collect();
        self.ledger.archives().for_each(|archive| all |= &archive.observed);
        &all & &self.ledger.stops_in_force()
    }

    /// Whether `scope` covers a worker's own scope or an agent's token. A watched root is no match.
    pub(crate) fn matches(&self, scope: &Scope) -> bool {
        self.roster.count_within(scope) > 0 || self.tokens.has_agent_within(scope)
    }

    /// All that is proved of the record at this epoch.
    pub fn verdict(&self, epoch: Epoch) -> Option<Arc<StoredVerdict>> {
        let stored = self.stored_verdict(epoch)?;
        if stored.lapsed.is_empty() {
            return Some(stored);
        }
        Some(self.verdicts.with_late_proofs(&stored, self.ledger.get(epoch)?.at).into())
    }

    /// The same without the late proofs: what its row, or else its archive, says.
    pub fn stored_verdict(&self, epoch: Epoch) -> Option<Arc<StoredVerdict>> {
        let archived = || self.ledger.archive_of(epoch)?.open_verdicts().ok()?.get(epoch).ok()?;
        self.verdicts.row(epoch).cloned().or_else(|| archived().map(Arc::new))
    }

    /// The row, if nothing but a late proof can ever raise it.
    pub(crate) fn archivable_verdict(&self, epoch: Epoch) -> Option<&Arc<StoredVerdict>> {
        let is_stop = self.ledger.kind(epoch) == Some(RestrictionKind::Stop);
        self.verdicts.row(epoch).filter(|row| !row.is_open() || (is_stop && row.is_settled()))
    }

    /// The provider that people sign in with.
    pub fn sign_on(&self) -> Option<&Issuer> {
        self.issuers.values().map(Arc::as_ref).find(|issuer| issuer.is_sign_on())
    }

    /// Who holds the secret with this hash.
    pub fn caller(&self, credential: Digest) -> Result<Caller<'_>, Problem> {
        let in_tree = || {
            let supervisor = self.roster.supervisor_with(credential)?;
            Some(Caller { token: self.tokens.get(supervisor.token)?, supervisor: Some(supervisor) })
        };
        let direct = self.tokens.with_hash(credential);
        if direct.is_some_and(|token| self.tokens.has_lost_a_role(token)) {
            return Err(Code::Unauthorized.because("a role of this sign-in has been revoked"));
        }
        direct
            .map(|token| Caller { token, supervisor: None })
            .or_else(in_tree)
            .ok_or_else(|| Code::Unauthorized.because("the controller does not know this token"))
    }
}
