//! The store's end of each controller, which asks [`Replica`] what the etcd store asks it, and the
//! ways in which history is lost.
//!
//! [`Replica`]: killcord_proto::store::replica::Replica

use std::sync::Arc;

use killcord_proto::base::ids::{LedgerId, Revision};
use killcord_proto::base::time::WallTime;
use killcord_proto::controller::BarrierId;
use killcord_proto::store::record::Author;
use killcord_proto::store::recovery::FailOpen;
use killcord_proto::store::recovery::{self, Succession};
use killcord_proto::store::replica::{Next, Position, Seen};
use killcord_proto::store::rows::{Change, Key, Snapshot, Write, Written};
use killcord_proto::store::state::State;

use super::World;
use crate::event::{Event, Life};
use crate::oracle::Judged;
use crate::require;
use crate::store::Store;

const RELOADING: &str = "it is reloading";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Followed {
    Write(Arc<Write>),
    Whole { state: Box<State>, rolled_back: bool },
}

fn load(store: &Store) -> Result<State, String> {
    State::load(store.snapshot()).map_err(|damage| format!("the store cannot be loaded: {damage}"))
}

impl World {
    pub fn load(&self) -> Result<State, String> {
        load(&self.store)
    }

    pub(super) fn send_write(&mut self, controller: usize, write: Arc<Write>) {
        let life = self.life(controller);
        self.sent.push(match self.controllers[controller].replica.usable_tip() {
            None => Event::Written(life, Written::Unknown(RELOADING.into())),
            Some(tip) if write.revision != tip.revision.next() => {
                Event::Written(life, Written::Conflict)
            }
            Some(tip) => Event::Write(Some(life), tip, write),
        });
    }

    pub(super) fn send_barrier(&mut self, controller: usize, id: BarrierId) {
        let life = self.life(controller);
        self.sent.push(match self.controllers[controller].replica.usable_tip() {
            None => Event::BarrierEnded(life, id, Err(RELOADING.into())),
            Some(tip) => Event::Barrier(life, id, tip),
        });
    }

    pub(super) fn deliver_to_store(&mut self, event: Event) -> Judged {
        match event {
            Event::Write(sender, previous, write) if previous == self.store.head => {
                self.oracle.committing(&write, &self.store, &self.processes, self.now)?;
                self.commit(write)?;
                if let Some(life) = sender {
                    self.sent.push(Event::Written(life, Written::Committed));
                }
                for controller in 0..self.controllers.len() {
                    let life = self.life(controller);
                    // The sender applies its own write when it hears that it was committed.
                    if self.is_living(life) && self.catch_up(controller)? && sender != Some(life) {
                        self.send_followed(controller);
                    }
                }
            }
            Event::Write(Some(life), previous, _) if self.is_living(life) => {
                let outcome = match self.barrier(life, previous)? {
                    Ok(_) => Written::Conflict,
                    Err(cause) => Written::Unknown(cause),
                };
                self.sent.push(Event::Written(life, outcome));
            }
            Event::Barrier(life, id, before) if self.is_living(life) => {
                let seen = self.barrier(life, before)?;
                self.sent.push(Event::BarrierEnded(life, id, seen));
            }
            _ => {}
        }
        Ok(())
    }

    /// Loading the store is slow, so it is done only around the writes that could spoil a verdict.
    fn commit(&mut self, write: Arc<Write>) -> Judged {
        let removes = write.changes.iter().any(|it| matches!(it, Change::Delete(Key::Entry(_))));
        let has_late_proofs =
            matches!(self.store.rows.last_key_value(), Some((Key::LateProof(..), _)));
        let changed: Vec<_> = write.changed_verdicts().filter(|_| has_late_proofs).collect();
        let before = (!changed.is_empty()).then(|| self.load()).transpose()?;
        self.store.commit(write);
        if !removes && before.is_none() {
            return Ok(());
        }
        let after = self.load()?;
        for old in changed.into_iter().filter_map(|epoch| before.as_ref()?.verdict(epoch)) {
            let new = after.verdict(old.epoch).ok_or("a verdict has gone")?;
            let fallen = new.unconfirmed().find(|(serial, state)| *state < old.state_of(*serial));
            require!(fallen.is_none(), "in verdict {}, a worker fell to {fallen:?}", old.epoch);
        }
        Ok(())
    }

    fn barrier(
        &mut self,
        life: Life,
        before: Position,
    ) -> Result<Result<Revision, String>, String> {
        let controller = life.controller;
        let mut has_news = self.catch_up(controller)?;
        let replica = &self.controllers[controller].replica;
        let seen = replica.judge_barrier(before, self.store.head);
        if seen == Seen::RolledBack && replica.contains(before) {
            has_news |= self.reload(controller, true)?;
        }
        if has_news {
            self.send_followed(controller);
        }
        Ok(match seen {
            Seen::Revision(revision) => Ok(revision),
            Seen::Reloading => Err(RELOADING.into()),
            Seen::RolledBack => Err("it has been rolled back".into()),
        })
    }

    /// Returns whether the controller has anything new to follow.
    fn catch_up(&mut self, controller: usize) -> Result<bool, String> {
        let mut has_news = false;
        loop {
            let replica = &mut self.controllers[controller].replica;
            let tip = replica.tip();
            if tip.revision >= self.store.head.revision {
                return Ok(has_news);
            }
            let Some(logged) = self.store.logged_after(tip.revision) else {
                return self.reload(controller, false);
            };
            if let Next::Reload { rolled_back } = tip.judge_next(logged.previous) {
                return self.reload(controller, rolled_back);
            }
            if !replica.advance(logged.previous, logged.position) {
                return Err(format!("controller {controller} will not follow the next write"));
            }
            self.queue_followed(controller, Followed::Write(logged.write.clone()));
            has_news = true;
        }
    }

    fn reload(&mut self, controller: usize, rolled_back: bool) -> Result<bool, String> {
        let is_taken = self.controllers[controller].replica.on_loaded(self.store.head, rolled_back);
        if is_taken {
            self.queue_followed(
                controller,
                Followed::Whole { state: self.load()?.into(), rolled_back },
            );
        }
        Ok(is_taken)
    }

    fn queue_followed(&mut self, controller: usize, followed: Followed) {
        let node = &mut self.controllers[controller];
        node.last_followed += 1;
        node.followed.push_back((node.last_followed, followed));
    }

    fn send_followed(&mut self, controller: usize) {
        self.sent.push(Event::Follow(controller, self.controllers[controller].last_followed));
    }

    /// The store loses every write after that revision, and nobody is told.
    pub fn roll_back(&mut self, to: Revision) {
        self.store = self.store.as_of(to);
        self.oracle.history_lost(&self.store);
        for node in &mut self.controllers {
            node.lost_position =
                Some(node.replica.tip()).filter(|it| it.revision > self.store.head.revision);
        }
    }

    /// What `killcord restore` does under running controllers, with a backup from that revision.
    pub fn restore(&mut self, from: Revision, ledger: LedgerId) -> Judged {
        let (backup, present) = (self.store.as_of(from), self.load()?);
        let succession = Succession {
            ledger,
            also_known: Vec::new(),
            max_lease: self.config.max_lease,
            fail_open: FailOpen::given(!self.has_had_fail_open()),
            author: Author::controller("restored"),
            at: WallTime::from_unix(self.now),
        };
        let (state, _) = recovery::restore(load(&backup)?, Some(&present), succession);
        let revision = present.revision.max(state.revision).next();
        let restored = Store::new(Snapshot { revision, ..state.snapshot() });

        let is_new = |row: &&_| !backup.rows.values().any(|old| old == *row);
        let changes = restored.rows.values().filter(is_new).cloned().map(Change::Put).collect();
        self.oracle.history_lost(&backup);
        self.oracle.committing(&Write { revision, changes }, &backup, &self.processes, self.now)?;
        self.store = restored;
        Ok(())
    }
}
