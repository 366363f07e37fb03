//! Keeps [the ledger's clock](crate::store::deadlines), and writes what falls due by it.

use std::time::Duration;

use super::commands::{prepare_to_lift, revoke_token};
use super::contributors::{Commit, Contributor};
use super::draft::Draft;
use super::timers::Timers;
use crate::base::ids::{Epoch, TokenId};
use crate::base::time::BootTime;
use crate::store::deadlines::Deadline;
use crate::store::record::{Author, Event};
use crate::store::rows::{Change, Key, Row};
use crate::store::state::State;
use crate::store::tokens::Token;

/// A restart loses the time since the clock was stored. That is at most a sixteenth of the wait for
/// the next deadline, within these bounds.
const SHORTEST_TICK: Duration = Duration::from_secs(2);
const LONGEST_TICK: Duration = Duration::from_secs(600);
/// How soon an admin token that was spared is looked at again.
const SPARED_FOR: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Due {
    Lifting(Epoch),
    Token(TokenId),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Deadlines {
    /// The stored reading, and when this controller saw it. That is after the write was made, so all
    /// that is counted from there has passed since every stored deadline was set.
    stored: BootTime,
    seen_at: BootTime,
    /// On the ledger's clock.
    timers: Timers<Due>,
    /// The lost records may hold a rule, or a rotation.
    is_halted: bool,
}

impl Deadlines {
    pub fn new(state: &State, now: BootTime) -> Self {
        let (stored, is_halted) = (state.clock.unwrap_or_default(), state.halt.is_some());
        let mut deadlines = Self { stored, seen_at: now, timers: Timers::default(), is_halted };
        state.tokens.valid().for_each(|token| deadlines.on_token(token));
        for lifting in state.liftings.values() {
            deadlines.timers.set(Due::Lifting(lifting.epoch), lifting.deadline.earliest);
        }
        deadlines
    }

    pub fn clock(&self, now: BootTime) -> BootTime {
        self.stored + now.since(self.seen_at)
    }

    fn on_token(&mut self, token: &Token) {
        match token.expiry.filter(|_| !token.revoked) {
            Some(expiry) if token.needs_warning() => {
                self.timers.set(Due::Token(token.id), expiry.warn_at())
            }
            Some(expiry) => self.timers.set(Due::Token(token.id), expiry.deadline.earliest),
            None => self.timers.remove(Due::Token(token.id)),
        }
    }

    /// If it has not, its timer is moved on.
    fn has_passed(&mut self, due: Due, deadline: Deadline, draft: &Draft) -> bool {
        let at = deadline.due(draft.clock, draft.now.wall);
        self.timers.set(due, at);
        at <= draft.clock
    }

    fn end_lifting(&mut self, draft: &mut Draft, epoch: Epoch) {
        let state = draft.state;
        if draft.claimed.contains(&epoch)
            || !self.has_passed(Due::Lifting(epoch), state.liftings[&epoch].deadline, draft)
        {
            return;
        }
        // Only what is locked has requests. A pause that a rule has come to cover is left to people.
        if state.ledger.get(epoch).is_none_or(|record| state.is_locked(&record)) {
            return draft.change(Change::Delete(Key::Lifting(epoch)));
        }
        prepare_to_lift(draft, epoch);
        let event = Event::Resume { lifts: vec![epoch], asked_by: Vec::new(), overridden: false };
        draft.record(event, Author::controller("its time is over"));
    }

    fn warn_or_revoke(&mut self, draft: &mut Draft, id: TokenId) {
        let tokens = &draft.state.tokens;
        let token = tokens.get(id).expect("tokens are never deleted");
        let expiry = token.expiry.expect("it has a timer");
        if token.needs_warning() {
            let event =
                Event::TokenExpiring { name: token.name.to_string(), ends: expiry.deadline.at };
            draft.record(event, Author::controller(""));
            let warned = Token { expiry: Some(expiry.warned_at(draft.clock)), ..token.clone() };
            draft.change(Change::Put(Row::Token(warned.into())));
        } else if !tokens.has_unlimited_admin_besides(id) {
            self.timers.set(Due::Token(id), draft.clock + SPARED_FOR);
        } else if self.has_passed(Due::Token(id), expiry.deadline, draft) {
            revoke_token(draft, token, Author::controller("it has expired"));
        }
    }
}

impl Contributor for Deadlines {
    fn on_committed(&mut self, commit: &Commit) {
        self.is_halted = commit.state.halt.is_some();
        for change in commit.changes {
            match change {
                Change::Put(Row::Clock(clock)) => {
                    (self.stored, self.seen_at) = (*clock, commit.now.boot)
                }
                Change::Put(Row::Token(token)) => self.on_token(token),
                Change::Put(Row::Lifting(it)) => {
                    self.timers.set(Due::Lifting(it.epoch), it.deadline.earliest)
                }
                Change::Delete(Key::Lifting(epoch)) => self.timers.remove(Due::Lifting(*epoch)),
                _ => {}
            }
        }
    }

    fn due_at(&self) -> BootTime {
        if self.is_halted || self.timers.next_at() == BootTime::NEVER {
            return BootTime::NEVER;
        }
        let wait = self.timers.next_at().since(self.stored);
        self.seen_at + (wait / 16).clamp(SHORTEST_TICK, LONGEST_TICK).min(wait)
    }

    /// One in each write, so that many which fall due together keep no stop waiting.
    fn contribute(&mut self, draft: &mut Draft) {
        if draft.now.boot < self.due_at() {
            return;
        }
        draft.store_clock();
        let due = self.timers.due(draft.clock).next();
        match due {
            Some(Due::Lifting(epoch)) => self.end_lifting(draft, epoch),
            Some(Due::Token(id)) => self.warn_or_revoke(draft, id),
            None => {}
        }
    }
}
