//! What silence does to an entry: it is closed, then lost, then forgotten. It is never just deleted.

use std::time::Duration;

use super::Config;
use super::contributors::{Commit, Contributor};
use super::draft::Draft;
use super::timers::Timers;
use crate::base::ids::{Serial, WorkerId};
use crate::base::limits;
use crate::base::mode::Mode;
use crate::base::time::{BootTime, wait_out};
use crate::store::record::{Author, Event};
use crate::store::roster::{Entry, Presence};
use crate::store::rows::{Change, Key, Row};
use crate::store::state::State;

/// Entries that fall due at about the same time share a write.
const BETWEEN_SWEEPS: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct EntryExpiry {
    /// When each entry takes its next step, if it is still as it was when the timer was set. An
    /// open entry has a timer only at the controllers that have served it.
    entries: Timers<Serial>,
    /// When each remembered goodbye may be dropped.
    goodbyes: Timers<WorkerId>,
    /// Goodbyes are dropped this late and together, so that steady turnover makes few writes.
    goodbyes_wait: Duration,
    not_before: BootTime,
}

impl EntryExpiry {
    pub fn new(state: &State, config: &Config, now: BootTime) -> Self {
        let mut expiry = Self {
            entries: Timers::default(),
            goodbyes: Timers::default(),
            goodbyes_wait: config.max_lease / 4,
            not_before: BootTime::AT_ONCE,
        };
        for entry in state.roster.entries() {
            // Whoever served it before may be gone, and closing an entry is always safe.
            expiry.on_entry_stored(entry, true, config, now);
        }
        for &id in &state.goodbyes {
            expiry.on_goodbye_stored(id, config, now);
        }
        expiry
    }

    pub fn heard_from(&mut self, entry: &Entry, now: BootTime) {
        self.close_at(entry, now + entry.spec.lease());
    }

    fn close_at(&mut self, entry: &Entry, due: BootTime) {
        if entry.presence == Presence::Open && !entry.kept_for_verdict {
            self.entries.set(entry.serial, due);
        }
    }

    /// The timer starts afresh every time, so an entry that was reopened in between is never declared
    /// lost early.
    fn on_entry_stored(
        &mut self,
        entry: &Entry,
        served_here: bool,
        config: &Config,
        now: BootTime,
    ) {
        self.entries.remove(entry.serial);
        match entry.presence {
            _ if entry.kept_for_verdict => {
                self.entries.set(entry.serial, now + config.forget_after)
            }
            Presence::Open if served_here => self.heard_from(entry, now),
            Presence::Open => {}
            Presence::Closed => {
                self.entries.set(entry.serial, now + wait_out(entry.spec.authority()))
            }
            // Later stops have to go on waiting for these.
            Presence::Lost if entry.has_external_work || entry.fails_open() => {}
            Presence::Lost => self.entries.set(entry.serial, now + config.forget_after),
        }
    }

    fn on_goodbye_stored(&mut self, id: WorkerId, config: &Config, now: BootTime) {
        self.goodbyes.set(id, now + wait_out(config.max_lease));
    }

    fn sweep_entries(&mut self, draft: &mut Draft) {
        let (state, now) = (draft.state, draft.now.boot);
        let due: Vec<_> = self.entries.due(now).take(limits::ROSTER_CHANGES_PER_WRITE).collect();
        let mut forgotten = Vec::new();
        for serial in due {
            let entry = state.roster.get(serial).expect("a timer goes with its entry");
            if draft.has_touched(entry.id) {
                continue;
            }
            match take_step(draft, entry) {
                Step::Taken => {}
                Step::Forgotten => forgotten.push(entry.spec.name.clone()),
                Step::PutOff => self.entries.set(serial, now + draft.config.forget_after),
            }
        }
        if !forgotten.is_empty() {
            let author = Author::controller("lapsed for longer than --forget-after");
            draft.record(Event::Forget { workers: forgotten, automatic: true }, author);
        }
    }

    fn sweep_goodbyes(&self, draft: &mut Draft) {
        for id in self.goodbyes.due(draft.now.boot).take(limits::ROSTER_CHANGES_PER_WRITE) {
            if !draft.has_touched(id) {
                draft.change(Change::Delete(Key::Goodbye(id)));
            }
        }
    }
}

enum Step {
    Taken,
    Forgotten,
    PutOff,
}

fn take_step(draft: &mut Draft, entry: &Entry) -> Step {
    let is_named_by_a_verdict = draft.awaits(entry.serial);
    match entry.presence {
        _ if entry.kept_for_verdict && is_named_by_a_verdict => return Step::PutOff,
        _ if entry.kept_for_verdict => draft.remove_entry(entry.serial),
        Presence::Open => draft.put_entry(Entry { presence: Presence::Closed, ..entry.clone() }),
        // No stop was ever proved of an observer, so nothing rests on its entry.
        Presence::Closed if entry.spec.mode == Mode::Observe && is_named_by_a_verdict => {
            draft.put_entry(Entry {
                presence: Presence::Lost,
                kept_for_verdict: true,
                ..entry.clone()
            });
        }
        Presence::Closed if entry.spec.mode == Mode::Observe => draft.remove_entry(entry.serial),
        Presence::Closed => draft.put_entry(Entry { presence: Presence::Lost, ..entry.clone() }),
        // It is silent for as long as its tree is frozen, and may be in mid-action. If it dies, its
        // supervisor says so.
        Presence::Lost if draft.state.roster.is_supervised(entry) => return Step::PutOff,
        Presence::Lost if is_named_by_a_verdict => {
            draft.put_entry(Entry { kept_for_verdict: true, ..entry.clone() });
            return Step::Forgotten;
        }
        Presence::Lost => {
            draft.remove_entry(entry.serial);
            return Step::Forgotten;
        }
    }
    Step::Taken
}

impl Contributor for EntryExpiry {
    fn on_committed(&mut self, commit: &Commit) {
        let (config, now) = (commit.config, commit.now.boot);
        for change in commit.changes {
            match change {
                Change::Put(Row::Entry(entry)) => {
                    let served_here = commit.began_here.is_some()
                        || commit.sessions.subscribed().contains(entry.serial);
                    self.on_entry_stored(entry, served_here, config, now);
                }
                Change::Delete(Key::Entry(serial)) => self.entries.remove(*serial),
                Change::Delete(Key::Goodbye(id)) => self.goodbyes.remove(*id),
                Change::Put(Row::Goodbye(id)) => self.on_goodbye_stored(*id, config, now),
                Change::Put(Row::Token(token)) if token.revoked => {
                    let (roster, workers) =
                        (&commit.state.roster, commit.state.roster.workers_of(token.id));
                    for entry in workers.iter().filter_map(|serial| roster.get(serial)) {
                        self.close_at(entry, now);
                    }
                }
                _ => {}
            }
        }
    }

    fn due_at(&self) -> BootTime {
        self.entries
            .next_at()
            .min(self.goodbyes.next_at() + self.goodbyes_wait)
            .max(self.not_before)
    }

    fn contribute(&mut self, draft: &mut Draft) {
        let (roster, now) = (&draft.state.roster, draft.now.boot);
        // The controller that served it may be gone, and then nobody else has a timer for it.
        for serial in (&draft.lapsed - roster.lost()).iter() {
            if let Some(entry) = roster.get(serial).filter(|_| !self.entries.has(serial)) {
                self.close_at(entry, now);
            }
        }
        if now >= self.due_at() {
            self.sweep_entries(draft);
            self.sweep_goodbyes(draft);
            self.not_before = now + BETWEEN_SWEEPS;
        }
    }
}
