//! What a controller requires of rows before it acts on them.

use super::archive::Archive;
use super::postings::LAST_EPOCH;
use super::proof::LateProof;
use super::record::Record;
use super::rows::{Change, Key, Row, Write};
use super::state::State;
use crate::base::format::Format;
use crate::base::head::Tip;
use crate::base::ids::Epoch;

/// Why rows cannot be trusted.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Damage {
    #[error("it holds no ledger")]
    NoLedger,
    #[error("it has format {0}, and this version of Killcord reads formats {first} to {newest}", first = Format::FIRST, newest = Format::NEWEST)]
    Format(Format),
    #[error("it is damaged, or holds something from a newer Killcord ({0})")]
    NotUnderstood(String),
    #[error("its hash chain is broken at epoch {0}")]
    BrokenChain(Epoch),
    #[error("the verdict of epoch {0} is missing, has fallen, or names an unknown worker")]
    BrokenVerdict(Epoch),
}

impl From<serde_json::Error> for Damage {
    fn from(error: serde_json::Error) -> Self {
        Self::NotUnderstood(error.to_string())
    }
}

pub fn require_known(format: Format) -> Result<(), Damage> {
    if format.is_known() { Ok(()) } else { Err(Damage::Format(format)) }
}

pub(super) fn require_allowed(row: &Row, format: Format) -> Result<(), Damage> {
    if row.needs_format() > format {
        return Err(Damage::NotUnderstood(format!("{} is not of format {format}", row.key())));
    }
    Ok(())
}

/// Rule 3: a record follows the last one, at a higher epoch, and is what its hash says.
pub(super) fn require_next(record: &Record, tip: Tip) -> Result<(), Damage> {
    let follows =
        record.previous == tip.hash && record.epoch > tip.epoch && record.epoch <= LAST_EPOCH;
    if !follows || record.hash != record.content_hash() {
        return Err(Damage::BrokenChain(record.epoch));
    }
    Ok(())
}

/// Rule 5: a late proof is its worker's next, and takes nothing back.
pub(super) fn require_next_proof(late: &LateProof, state: &State) -> Result<(), Damage> {
    let follows = match state.verdicts.last_proof(late.serial) {
        None => late.number == 0,
        Some(last) => {
            let both = last.proof.with(&late.proof);
            let takes_nothing_back =
                (both.applied, &both.draining) == (late.proof.applied, &late.proof.draining);
            late.number == last.number + 1 && takes_nothing_back
        }
    };
    if !follows || late.proof.applied > state.ledger.tip().epoch {
        return Err(Damage::BrokenVerdict(late.proof.applied));
    }
    Ok(())
}

/// An archive holds the oldest records that have rows, and their verdicts, exactly.
fn require_faithful(archive: &Archive, state: &State) -> Result<(), Damage> {
    let (records, verdicts) = (archive.open_records()?, archive.open_verdicts()?);
    let mut recent = state.ledger.recent();
    for epoch in archive.epochs() {
        let (record, lifted) = records.get(epoch)?;
        if recent.next().is_none_or(|filed| *filed.record != record || filed.lifted != lifted) {
            return Err(Damage::BrokenChain(epoch));
        }
        if verdicts.get(epoch)?.as_ref() != state.archivable_verdict(epoch).map(|it| &**it) {
            return Err(Damage::BrokenVerdict(epoch));
        }
    }
    Ok(())
}

/// Checks the whole write, so that none of it is applied unless all of it can be.
pub(super) fn require_applicable(write: &Write, state: &State) -> Result<(), Damage> {
    let format = write.format().unwrap_or(state.identity.format);
    require_known(format)?;
    let mut tip = state.ledger.tip();
    for record in write.records() {
        require_next(record, tip)?;
        tip = record.tip();
    }
    let mut archived = None;
    for change in &write.changes {
        if let Change::Put(row) = change {
            require_allowed(row, format)?;
        }
        let is_archived = |epoch| archived.is_some_and(|it: &Archive| it.span().contains(epoch));
        match change {
            Change::Put(Row::Verdict(verdict)) => {
                let stored = state.stored_verdict(verdict.epoch);
                let has_fallen = stored.is_some_and(|stored| verdict.state() < stored.state());
                if has_fallen || verdict.epoch > tip.epoch {
                    return Err(Damage::BrokenVerdict(verdict.epoch));
                }
            }
            Change::Put(Row::Archive(archive)) => {
                require_faithful(archive, state)?;
                archived = Some(archive);
            }
            Change::Put(Row::LateProof(late)) => require_next_proof(late, state)?,
            Change::Put(_) | Change::Delete(Key::Halt | Key::Entry(_) | Key::Goodbye(_)) => {}
            Change::Delete(
                Key::Budget(_)
                | Key::Account(_)
                | Key::Allowance(..)
                | Key::Statement(_)
                | Key::Issuer(_)
                | Key::Lifting(_)
                | Key::ResumeRule(_),
            ) => {}
            Change::Delete(Key::Record(epoch)) if is_archived(epoch) => {}
            Change::Delete(Key::Verdict(epoch))
                if is_archived(epoch) && state.archivable_verdict(*epoch).is_some() => {}
            Change::Delete(key) => {
                return Err(Damage::NotUnderstood(format!("a write deletes {key}")));
            }
        }
    }
    Ok(())
}

/// Checks the hash of every archived record. A store has checksums of its own, so a start does without
/// this, but a backup may have been anywhere.
pub fn require_whole_archives(state: &State) -> Result<(), Damage> {
    for archive in state.ledger.archives() {
        let (records, verdicts) = (archive.open_records()?, archive.open_verdicts()?);
        for epoch in archive.epochs() {
            let (record, _) = records.get(epoch)?;
            if record.hash != record.content_hash() {
                return Err(Damage::BrokenChain(epoch));
            }
            let has_verdict = verdicts.get(epoch)?.is_some() || state.verdicts.row(epoch).is_some();
            if record.restriction().is_some() && !has_verdict {
                return Err(Damage::BrokenVerdict(epoch));
            }
        }
    }
    Ok(())
}
