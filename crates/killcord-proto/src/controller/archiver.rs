//! Moves old records, and their settled verdicts, into archives.

use super::Config;
use super::contributors::{Commit, Contributor};
use super::draft::Draft;
use crate::base::time::BootTime;
use crate::store::archive::Archive;
use crate::store::rows::{Change, Key, Row};
use crate::store::state::State;
use crate::store::verdicts::Sought;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Archiver {
    is_due: bool,
}

impl Archiver {
    pub fn new(state: &State, config: &Config) -> Self {
        Self { is_due: state.is_compact() && has_a_slice_to_archive(state, config) }
    }
}

/// The newest slice stays as it is, since pushes read it. A verdict that still waits for somebody is
/// about to change, and does so within a lease, unless that worker fails open.
fn has_a_slice_to_archive(state: &State, config: &Config) -> bool {
    let mut recent = state.ledger.recent();
    if recent.len() < 2 * config.slice {
        return false;
    }
    let last = recent.nth(config.slice - 1).expect("there are twice as many").record.epoch;
    let waiting = &state.verdicts.listed().waiting - state.roster.failing_open();
    let sought = Sought { waiting, ..Sought::default() };
    state.verdicts.listing(sought, last).next().is_none()
}

impl Contributor for Archiver {
    fn on_committed(&mut self, commit: &Commit) {
        *self = Self::new(commit.state, commit.config);
    }

    fn due_at(&self) -> BootTime {
        if self.is_due { BootTime::AT_ONCE } else { BootTime::NEVER }
    }

    fn contribute(&mut self, draft: &mut Draft) {
        if !self.is_due {
            return;
        }
        let state = draft.state;
        let oldest = || state.ledger.recent().take(draft.config.slice);
        let is_changing = |epoch| {
            draft.verdicts.contains_key(&epoch) && state.archivable_verdict(epoch).is_some()
        };
        if oldest().any(|filed| is_changing(filed.record.epoch)) {
            return;
        }
        let archive = Archive::pack(oldest().map(|filed| {
            let verdict = state.archivable_verdict(filed.record.epoch).cloned();
            (filed.record.clone(), filed.lifted.clone(), verdict)
        }));
        let epochs = archive.epochs();
        draft.change(Change::Put(Row::Archive(archive.into())));
        for epoch in epochs {
            draft.change(Change::Delete(Key::Record(epoch)));
            if state.archivable_verdict(epoch).is_some() {
                draft.change(Change::Delete(Key::Verdict(epoch)));
            }
        }
    }
}
