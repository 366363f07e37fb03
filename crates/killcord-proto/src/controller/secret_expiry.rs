//! Ends a rotated token's old secrets when their overlap is over.
//!
//! It takes a write, so that all controllers agree on which secrets are valid.

use super::contributors::{Commit, Contributor};
use super::draft::Draft;
use super::timers::Timers;
use crate::base::ids::{Digest, TokenId};
use crate::base::time::{BootTime, Now};
use crate::store::record::{Author, Event};
use crate::store::rows::{Change, Row};
use crate::store::state::State;
use crate::store::tokens::Token;

/// When each old secret ends, by token.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct SecretExpiry(Timers<(TokenId, Digest)>);

impl SecretExpiry {
    pub fn new(state: &State, now: Now) -> Self {
        let mut expiry = Self(Timers::default());
        for token in state.tokens.all() {
            expiry.on_stored(token, now);
        }
        expiry
    }

    /// The stated end is a wall time, since it must outlast restarts. It is read once, and a wrong
    /// clock moves it only by that clock's error.
    fn on_stored(&mut self, token: &Token, now: Now) {
        let known =
            self.0.keys_from((token.id, Digest::ZERO)).take_while(|(id, _)| *id == token.id);
        for key @ (_, hash) in known.collect::<Vec<_>>() {
            if token.old_secrets.iter().all(|old| old.hash != hash) {
                self.0.remove(key);
            }
        }
        for old in &token.old_secrets {
            if !self.0.has((token.id, old.hash)) {
                self.0.set((token.id, old.hash), now.boot + old.until.since(now.wall));
            }
        }
    }
}

impl Contributor for SecretExpiry {
    fn on_committed(&mut self, commit: &Commit) {
        for change in commit.changes {
            if let Change::Put(Row::Token(token)) = change {
                self.on_stored(token, commit.now);
            }
        }
    }

    fn due_at(&self) -> BootTime {
        self.0.next_at()
    }

    fn contribute(&mut self, draft: &mut Draft) {
        let due = self.0.due(draft.now.boot).next();
        let Some((id, hash)) = due.filter(|_| !draft.changes_a_token()) else { return };
        let mut token = draft.state.tokens.get(id).expect("tokens are never deleted").clone();
        token.old_secrets.retain(|old| old.hash != hash);
        let event = Event::OldSecretEnded { name: token.name.to_string(), agent: token.agent() };
        draft.record(event, Author::controller("its overlap is over"));
        draft.change(Change::Put(Row::Token(token.into())));
    }
}
