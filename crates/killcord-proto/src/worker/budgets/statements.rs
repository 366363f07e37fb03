//! When a worker sends a statement, and what it does with the reply.

use std::time::Duration;

use super::Budgets;
use crate::base::budget::AccountId;
use crate::base::limits;
use crate::base::time::BootTime;
use crate::wire::budgets::{Given, Statement};

/// A statement that has had no reply.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Open {
    statement: Statement,
    first_sent: BootTime,
    /// If a budget has changed since, the reply may have been decided under its old terms.
    version: u64,
}

impl Budgets {
    pub fn has_news(&self) -> bool {
        self.open.is_none() && !self.due.is_empty()
    }

    /// Whether the store has all that this worker had to say.
    pub fn is_quiet(&self) -> bool {
        self.open.is_none() && self.due.is_empty()
    }

    pub fn open_statement(&self) -> Option<Statement> {
        Some(self.open.as_ref()?.statement.clone())
    }

    pub fn wake_at(&self) -> BootTime {
        let tick_at = if self.is_empty() { BootTime::NEVER } else { self.tick_at };
        self.retries.first().map_or(tick_at, |retry_at| tick_at.min(*retry_at))
    }

    pub fn keep_time(&mut self, lease: Duration, now: BootTime) {
        while self.retries.first().is_some_and(|retry_at| *retry_at <= now) {
            self.retries.pop_first();
        }
        if self.is_empty() || now < self.tick_at {
            return;
        }
        self.tick_at = now + lease / 5;
        self.repeats.clear();
        // A reply needs its purses.
        let awaited = self.open.iter().flat_map(|open| &open.statement.lines);
        for account in Vec::from_iter(awaited.map(|line| line.account.clone())) {
            self.change(&account, |purse| purse.is_due = true);
        }
        self.change_all(None, |purse| purse.tick(lease, now));
    }

    pub fn next_statement(&mut self, now: BootTime) -> Option<Statement> {
        let mut lines = Vec::new();
        while self.has_news() && lines.len() < limits::LINES_PER_STATEMENT {
            let account = self.due.pop_front()?;
            let purse = self.purse(&account).filter(|purse| purse.is_due);
            lines.extend(purse.map(|purse| purse.line(account, now)));
        }
        if lines.is_empty() {
            return None;
        }
        self.last_number += 1;
        let statement = Statement { number: self.last_number, lines };
        self.open = Some(Open { statement, first_sent: now, version: self.version });
        self.open_statement()
    }

    /// Rule 4: a statement is good for one reply.
    pub fn on_reply(&mut self, number: u64, given: &[Given], lease: Duration, now: BootTime) {
        let is_answered = |open: &mut Open| {
            (open.statement.number, open.statement.lines.len()) == (number, given.len())
        };
        let Some(open) = self.open.take_if(is_answered) else { return };
        let is_outdated = open.version != self.version;
        for (line, given) in open.statement.lines.iter().zip(given) {
            let mut retry_at = None;
            self.change(&line.account, |purse| {
                retry_at = purse.on_reply(line, given, open.first_sent, lease, now);
                if is_outdated {
                    purse.expire(now);
                }
            });
            self.retries.extend(retry_at);
        }
    }

    pub fn on_recall(&mut self, account: &AccountId) {
        self.change(account, |purse| purse.ask_back());
    }

    /// Reports all that is spent, and gives back all that is not.
    pub fn give_back(&mut self, now: BootTime) {
        self.version += 1;
        self.change_all(None, |purse| {
            purse.expire(now);
            true
        });
    }

    pub fn on_new_entry(&mut self, now: BootTime) {
        (self.open, self.last_number) = (None, 0);
        self.change_all(None, |purse| {
            purse.lose(now);
            true
        });
    }
}
