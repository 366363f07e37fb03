//! The bound, at the controller: an allowance is stored before it is given, and never given twice.
//!
//! `accounts` decides what each line of a statement gets, `windows` keeps the calendar, and this file
//! takes statements in, answers them, and writes off what silent workers hold.

mod accounts;
mod windows;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use self::accounts::Books;
use self::windows::Windows;
use super::contributors::{Commit, Contributor};
use super::draft::Draft;
use super::timers::Timers;
use super::{Config, ConnectionId, Controller, Output};
use crate::base::format::Format;
use crate::base::ids::{AccountKey, Digest, Serial, WorkerId};
use crate::base::limits;
use crate::base::time::{BootTime, Now, wait_out};
use crate::store::budgets::{Allowance, LastStatement};
use crate::store::roster::Entry;
use crate::store::rows::{Change, Key, Row, Write};
use crate::store::state::State;
use crate::wire::ToWorker;
use crate::wire::budgets::Statement;

/// Keeps a write short, since a stop may have to wait for it.
const LINES_PER_WRITE: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Pending {
    connection: ConnectionId,
    credential: Digest,
    statement: Statement,
}

/// Where a statement stands, in a state.
enum Standing<'a> {
    /// Its worker sends it again if it still matters.
    Ignored,
    Stored,
    New(&'a Entry),
}

fn last_number(state: &State, entry: &Entry) -> u64 {
    let last = state.budgets.statement(entry.serial).filter(|last| last.entry == entry.id);
    last.map_or(0, |last| last.number)
}

impl Pending {
    fn standing<'a>(&self, state: &'a State, id: WorkerId) -> Standing<'a> {
        let is_its_own =
            |entry: &&Entry| state.caller(self.credential).is_ok_and(|it| it.speaks_for(entry));
        let is_serving = state.halt.is_none() && state.identity.format >= Format::BUDGETS;
        let Some(entry) = state.roster.with_id(id).filter(is_its_own).filter(|_| is_serving) else {
            return Standing::Ignored;
        };
        match self.statement.number.cmp(&last_number(state, entry)) {
            std::cmp::Ordering::Less => Standing::Ignored,
            std::cmp::Ordering::Equal => Standing::Stored,
            std::cmp::Ordering::Greater => Standing::New(entry),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Bookkeeper {
    /// One for each worker at most, so the roster bounds them.
    pending: BTreeMap<WorkerId, Pending>,
    in_turn: VecDeque<WorkerId>,
    /// Statements that are stored already, and only need their replies again.
    repeats: Vec<(WorkerId, Pending)>,
    windows: Windows,
    /// When each allowance is lost, or if it is, when its row goes.
    silences: Timers<(AccountKey, WorkerId)>,
    /// Those that have gone from the roster, and left a statement's number behind.
    departed: BTreeSet<Serial>,
    has_outdated_accounts: bool,
}

impl Bookkeeper {
    pub fn new(state: &State, config: &Config, now: Now) -> Self {
        let serials = state.budgets.statements().map(|last| last.serial);
        let mut bookkeeper = Self {
            pending: BTreeMap::new(),
            in_turn: VecDeque::new(),
            repeats: Vec::new(),
            windows: Windows::new(state, now),
            silences: Timers::default(),
            departed: serials.filter(|serial| state.roster.get(*serial).is_none()).collect(),
            has_outdated_accounts: state.budgets.outdated_accounts().next().is_some(),
        };
        for allowance in state.budgets.allowances() {
            bookkeeper.on_allowance_stored(allowance, config, now.boot);
        }
        bookkeeper
    }

    /// Its holder's time counts from before the write, and this from after.
    fn on_allowance_stored(&mut self, allowance: &Allowance, config: &Config, now: BootTime) {
        let lease = wait_out(Duration::from_millis(allowance.lease_ms));
        let wait = if allowance.lost { config.forget_after } else { lease };
        self.silences.set((allowance.account.key(), allowance.holder), now + wait);
    }

    /// Takes out the statements at the front that need no write. Returns those that are owed a reply.
    fn take_stored(&mut self, state: &State) -> Vec<(WorkerId, Pending)> {
        let mut stored = Vec::new();
        let front = Vec::from_iter(self.in_turn.drain(..self.in_turn.len().min(LINES_PER_WRITE)));
        for id in front.into_iter().rev() {
            match self.pending[&id].standing(state, id) {
                Standing::New(_) => self.in_turn.push_front(id),
                Standing::Stored => stored.extend(self.pending.remove_entry(&id)),
                Standing::Ignored => _ = self.pending.remove(&id),
            }
        }
        stored
    }

    fn draft_statements(&self, books: &mut Books, draft: &mut Draft) {
        let (state, mut lines) = (draft.state, 0);
        for &id in self.in_turn.iter().take(LINES_PER_WRITE) {
            let pending @ Pending { credential, statement, .. } = &self.pending[&id];
            let Standing::New(entry) = pending.standing(state, id) else { continue };
            // The worker has had a reply for a write that the store lacks.
            if statement.number > last_number(state, entry) + 1 {
                books.hold_all_of(entry, draft);
            }
            let may_work =
                state.caller(*credential).is_ok_and(|it| it.may_join(&entry.spec).is_ok());
            let mut seen = BTreeSet::new();
            for line in statement.lines.iter().filter(|line| seen.insert(&line.account)) {
                books.take_line(entry, may_work, statement.number, line, draft);
            }
            let last = LastStatement { serial: entry.serial, entry: id, number: statement.number };
            draft.change(Change::Put(Row::Statement(last)));
            lines += statement.lines.len();
            if lines >= LINES_PER_WRITE {
                break;
            }
        }
    }
}

impl Contributor for Bookkeeper {
    fn on_committed(&mut self, commit: &Commit) {
        let (budgets, mut may_have_outdated) = (&commit.state.budgets, false);
        for change in commit.changes {
            match change {
                Change::Put(Row::Budget(stored)) => self.windows.on_stored(stored, commit.now),
                Change::Delete(Key::Budget(id)) => self.windows.on_removed(*id),
                Change::Put(Row::Allowance(allowance)) => {
                    self.on_allowance_stored(allowance, commit.config, commit.now.boot)
                }
                Change::Delete(Key::Allowance(key, holder)) => {
                    self.silences.remove((*key, *holder))
                }
                Change::Delete(Key::Entry(serial)) if budgets.statement(*serial).is_some() => {
                    self.departed.insert(*serial);
                }
                Change::Delete(Key::Statement(serial)) => _ = self.departed.remove(serial),
                _ => {}
            }
            may_have_outdated |=
                matches!(change, Change::Put(Row::Budget(_)) | Change::Delete(Key::Budget(_)));
        }
        if may_have_outdated || self.has_outdated_accounts {
            self.has_outdated_accounts = budgets.outdated_accounts().next().is_some();
        }
    }

    fn due_at(&self) -> BootTime {
        if !self.in_turn.is_empty() || !self.departed.is_empty() || self.has_outdated_accounts {
            return BootTime::AT_ONCE;
        }
        self.windows.due_at().min(self.silences.next_at())
    }

    fn contribute(&mut self, draft: &mut Draft) {
        let (state, slice) = (draft.state, limits::ROSTER_CHANGES_PER_WRITE);
        let mut books = Books::new(state);
        // Deleted first, since a row that is put in the same write takes its place.
        if self.has_outdated_accounts {
            for key in state.budgets.outdated_accounts().take(slice) {
                draft.change(Change::Delete(Key::Account(key)));
            }
        }
        for serial in self.departed.iter().take(slice) {
            draft.change(Change::Delete(Key::Statement(*serial)));
        }
        self.windows.turn(&mut books, draft.now);
        for (key, holder) in self.silences.due(draft.now.boot).take(slice) {
            books.write_off(key, holder);
        }
        self.draft_statements(&mut books, draft);
        books.finish(draft);
    }
}

impl Controller {
    pub(super) fn on_statement(
        &mut self,
        connection: ConnectionId,
        credential: Digest,
        id: WorkerId,
        statement: Statement,
    ) {
        let pending = Pending { connection, credential, statement };
        let Bookkeeper { pending: all, in_turn, repeats, .. } = &mut self.contributors.bookkeeper;
        match pending.standing(&self.state, id) {
            Standing::Ignored => {}
            Standing::Stored => repeats.push((id, pending)),
            Standing::New(_)
                if all
                    .get(&id)
                    .is_some_and(|it| it.statement.number > pending.statement.number) => {}
            Standing::New(_) => in_turn.extend(all.insert(id, pending).is_none().then_some(id)),
        }
    }

    /// Answers the statements that are stored, from what is stored.
    fn reply_to_statements(&mut self, stored: Vec<(WorkerId, Pending)>, now: Now) {
        for (entry, Pending { connection, statement, .. }) in stored {
            let given = statement
                .lines
                .iter()
                .map(|line| accounts::reply(&self.state, entry, line, now.wall));
            let reply =
                ToWorker::Allowances { entry, number: statement.number, given: given.collect() };
            self.outputs.push_back(Output::Send(connection, reply));
        }
    }

    pub(super) fn reply_to_repeats(&mut self, now: Now) {
        let mut repeats = std::mem::take(&mut self.contributors.bookkeeper.repeats);
        repeats.retain(|(id, it)| matches!(it.standing(&self.state, *id), Standing::Stored));
        self.reply_to_statements(repeats, now);
    }

    pub(super) fn serve_statements(&mut self, now: Now) {
        let stored = self.contributors.bookkeeper.take_stored(&self.state);
        self.reply_to_statements(stored, now);
    }

    /// For a write that has just been committed.
    pub(super) fn serve_budgets(&mut self, write: &Write, now: Now) {
        self.serve_statements(now);
        for row in write.rows() {
            if let Row::Allowance(allowance) = row
                && allowance.asked_back
                && !allowance.lost
                && let Some(entry) = self.state.roster.with_id(allowance.holder)
                && let Some((connection, _)) = self.sessions.subscriber(entry.serial)
            {
                let recall =
                    ToWorker::Recall { entry: entry.id, account: allowance.account.clone() };
                self.outputs.push_back(Output::Send(connection, recall));
            }
        }
    }
}
