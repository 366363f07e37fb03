//! What must be true of each write that the store takes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::format::Format;
use killcord_proto::base::ids::{Digest, Epoch};
use killcord_proto::base::role::Role;
use killcord_proto::store::record::{Event, Record};
use killcord_proto::store::roster::{Entry, Presence};
use killcord_proto::store::rows::{Change, Key, Row, Write};
use killcord_proto::store::tokens::Token;
use killcord_proto::store::verdict::VerdictState;

use super::{
    Forgotten, History, Judged, Kind, Oracle, Placed, covers, scope_of_name, scope_of_secret,
};
use crate::process::Process;
use crate::require;
use crate::store::Store;

/// A write that the store is about to apply.
struct Commit<'a> {
    write: &'a Write,
    store: &'a Store,
    processes: &'a [Process],
    now: Duration,
}

impl Oracle {
    pub fn committing(
        &mut self,
        write: &Write,
        store: &Store,
        processes: &[Process],
        now: Duration,
    ) -> Judged {
        let commit = Commit { write, store, processes, now };
        self.moment += 1;
        require_same_format(write, store)?;
        self.judge_budgets(write, store, now)?;
        let mut forgets = None;
        for record in write.records() {
            require_authorised(record, store)?;
            self.judge_people(record, store, now)?;
            self.recorded(record, &commit)?;
            if let Event::Forget { automatic, .. } = record.event {
                forgets = Some(if automatic { Forgotten::ByTime } else { Forgotten::ByOperator });
            }
        }
        for change in &write.changes {
            match change {
                Change::Put(Row::Halt(_)) => {
                    require!(self.history == History::Lost, "a halt, with no history lost");
                }
                Change::Put(Row::Token(token)) => self.token_stored(token, &commit),
                Change::Put(Row::Entry(entry)) => {
                    self.entry_changed(entry, entry.kept_for_verdict, forgets, &commit)?;
                }
                Change::Delete(key) if let Some(Row::Entry(entry)) = store.rows.get(key) => {
                    self.entry_changed(entry, true, forgets, &commit)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// `store` is what is left.
    pub fn history_lost(&mut self, store: &Store) {
        assert_eq!(self.history, History::Whole, "a run loses history once at most");
        let left = store.records().map(|record| (record.epoch, record.hash)).collect();
        self.lost.extend(std::mem::replace(&mut self.chain, left).into_values());
        self.history = History::Lost;
        self.placed.clear();
        self.ended_secrets.clear();
        self.budgets.clear();
        self.protected.clear();
    }

    fn recorded(&mut self, record: &Record, commit: &Commit) -> Judged {
        let (epoch, last) = (record.epoch, self.last_epoch());
        let may_leap = matches!(record.event, Event::Recover { .. });
        require!(
            epoch == last.next() || (may_leap && epoch > last),
            "rule 3: epoch {epoch} follows {last}"
        );
        self.chain.insert(epoch, record.hash);
        match &record.event {
            Event::Recover { .. } => self.recovered(),
            Event::Stop { scope, id, worker, .. } | Event::Pause { scope, id, worker, .. } => {
                let is_new = self.placed.values().all(|other| !other.answers_to(id));
                require!(is_new, "rule 4: {id} was committed twice");
                let is_stop = matches!(record.event, Event::Stop { .. });
                let kind = if is_stop { Kind::Stop } else { Kind::Pause };
                let on =
                    worker.as_ref().map_or(scope.as_str().into(), |it| scope_of_name(&it.name));
                let is_beyond_its_sender = worker.as_ref().is_some_and(|worker| {
                    let named = commit
                        .processes
                        .iter()
                        .map(|it| it.machine.spec())
                        .filter(|it| it.name == *worker.name);
                    let mut own = named.flat_map(|spec| &spec.scopes);
                    !worker.within.is_empty()
                        && !own.any(|own| {
                            worker.within.iter().any(|it| covers(it.as_str(), own.as_str()))
                        })
                });
                let scopes = if is_beyond_its_sender { Vec::new() } else { vec![on] };
                let placed = self.placing(kind, scopes, commit.now);
                let is_concerned = |entry: &&Entry| {
                    if let Some(worker) = worker {
                        return entry.spec.name == *worker.name;
                    }
                    let mut interests = entry.spec.interests().map(|own| own.as_str());
                    interests.any(|own| covers(own, scope.as_str()) || covers(scope.as_str(), own))
                };
                let observers = commit
                    .store
                    .entries()
                    .filter(|it| !it.spec.mode.obeys() && !it.kept_for_verdict);
                // A recovery takes every worker off the roster.
                let is_recovery = commit.write.format().is_some();
                let rostered = observers
                    .filter(is_concerned)
                    .filter(|_| !is_recovery)
                    .filter_map(|it| self.owner(it.id))
                    .collect();
                self.place(epoch, Placed { id: Some(id.clone()), rostered, ..placed });
            }
            Event::Drill { scope } => {
                let would_hear = |process: &Process| {
                    let mut interests = process.machine.spec().interests().map(|own| own.as_str());
                    holds_lease(process, commit.now)
                        && interests
                            .any(|own| covers(own, scope.as_str()) || covers(scope.as_str(), own))
                };
                let all = 0..commit.processes.len();
                let must_hear = all.filter(|&index| would_hear(&commit.processes[index])).collect();
                self.place(
                    epoch,
                    Placed { must_hear, ..self.placing(Kind::Drill, vec![], commit.now) },
                );
            }
            Event::Resume { lifts, .. } => {
                for lifted in lifts {
                    let was_in_force = match self.placed.get_mut(lifted) {
                        Some(placed) => placed.lifted.replace(self.moment).is_none(),
                        None => self.history != History::Whole,
                    };
                    require!(
                        was_in_force,
                        "rule 4: {lifted} was lifted twice, or was never placed"
                    );
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn recovered(&mut self) {
        self.history = History::Recovered;
        self.placed.clear();
        self.protected.clear();
        for conduct in &mut self.conduct {
            (conduct.knows, conduct.is_of_lost_roster) = (Epoch(0), true);
        }
    }

    fn placing(&self, kind: Kind, scopes: Vec<Arc<str>>, at: Duration) -> Placed {
        let forgotten = self.conduct.iter().map(|conduct| conduct.forgotten).enumerate();
        Placed {
            kind,
            has_verdict: true,
            lifted: None,
            reported: VerdictState::Committed,
            scopes,
            id: None,
            at,
            exempt: forgotten.filter_map(|(index, how)| Some((index, how?))).collect(),
            must_hear: Vec::new(),
            rostered: Vec::new(),
        }
    }

    fn place(&mut self, epoch: Epoch, placed: Placed) {
        if self.history != History::Lost {
            self.placed.insert(epoch, placed);
        }
    }

    fn token_stored(&mut self, token: &Token, commit: &Commit) {
        let Some(Row::Token(before)) = commit.store.rows.get(&Key::Token(token.id)) else { return };
        let ended = &valid_secrets(before) - &valid_secrets(token);
        self.ended_secrets.extend(&ended);
        if token.role == Role::Agent {
            let is_its_own = |record: &&Arc<Record>| record.summary().contains(&*token.name);
            let record = commit.write.records().filter(is_its_own).last();
            let epoch = record.expect("a token changes with a record").epoch;
            let has_verdict = commit.write.verdicts().any(|verdict| verdict.epoch == epoch);
            let scopes = ended.into_iter().map(scope_of_secret).collect();
            self.place(
                epoch,
                Placed { has_verdict, ..self.placing(Kind::Token, scopes, commit.now) },
            );
        }
    }

    fn entry_changed(
        &mut self,
        entry: &Entry,
        is_gone: bool,
        forgets: Option<Forgotten>,
        commit: &Commit,
    ) -> Judged {
        let forgotten = forgets.filter(|_| is_gone);
        let was_given_up = self.given_up.contains(&entry.id);
        if forgotten == Some(Forgotten::ByOperator) {
            self.given_up.insert(entry.id);
        }
        if entry.stands_for_lost_roster() && is_gone && !was_given_up {
            require!(
                forgotten == Some(Forgotten::ByOperator),
                "the lost roster went on nobody's word"
            );
            self.lost_roster_forgotten();
        }
        let Some(index) = self.owner(entry.id) else { return Ok(()) };
        let (process, conduct) = (&commit.processes[index], &mut self.conduct[index]);
        let is_current = process.machine.entry() == entry.id;
        if self.ever_stored.insert(entry.id) && self.history != History::Lost {
            self.protected.insert(entry.id);
            if is_current {
                (conduct.forgotten, conduct.is_of_lost_roster) = (None, false);
            }
        }
        if is_gone && is_current && conduct.asked_for_release && forgotten.is_none() {
            conduct.forgotten = Some(Forgotten::Released);
            return Ok(());
        }
        let is_written_off = is_gone || entry.presence == Presence::Lost;
        let is_protected = is_current && self.protected.contains(&entry.id);
        require!(
            !(is_written_off && is_protected && holds_lease(process, commit.now)),
            "worker {index} was written off while it held a lease"
        );
        if is_current {
            conduct.forgotten = conduct.forgotten.max(forgotten);
        }
        if forgotten == Some(Forgotten::ByOperator) {
            self.exempt_from_all_so_far(index);
        }
        Ok(())
    }

    /// The admin's word is that all the work of the retired ledger has ended.
    fn lost_roster_forgotten(&mut self) {
        for index in 0..self.conduct.len() {
            self.exempt_from_all_so_far(index);
            if self.conduct[index].is_of_lost_roster {
                self.conduct[index].forgotten = Some(Forgotten::ByOperator);
            }
        }
    }

    fn exempt_from_all_so_far(&mut self, index: usize) {
        for placed in self.placed.values_mut() {
            placed.exempt.insert(index, Forgotten::ByOperator);
        }
    }
}

fn holds_lease(process: &Process, now: Duration) -> bool {
    process.alive && process.machine.lease_end() > Some(process.clock.read(now))
}

fn valid_secrets(token: &Token) -> BTreeSet<Digest> {
    let all = token.old_secrets.iter().map(|old| old.hash).chain([token.secret_hash]);
    all.filter(|_| !token.revoked).collect()
}

/// Only an upgrade changes the format, or a recovery that has to wait for workers which fail open.
fn require_same_format(write: &Write, store: &Store) -> Judged {
    let fails_open = write.verdicts().any(|verdict| !verdict.failing_open.is_empty());
    let upgraded_to = write.records().find_map(|record| match record.event {
        Event::Upgrade { format } => Some(format),
        Event::Recover { .. } if fails_open => Some(Format::MODES),
        _ => None,
    });
    let (before, after) = (store.identity().format, write.format());
    require!(
        after.unwrap_or(before) == upgraded_to.unwrap_or(before),
        "format {before} became {after:?}"
    );
    Ok(())
}

/// What is not by an admin or by Killcord itself can only be a stopper's, within its scopes.
fn require_authorised(record: &Record, store: &Store) -> Judged {
    let by = &*record.author.by;
    if by.starts_with('(') || matches!(record.event, Event::SignedIn { .. }) {
        return Ok(());
    }
    let is_theirs = |token: &&Token| match &token.sign_in {
        Some(sign_in) => record.author.person.as_ref() == Some(&sign_in.person),
        None => *token.name == *by,
    };
    let token = store.valid_tokens().find(is_theirs);
    let token = token.ok_or(format!("{by} made a record with no valid token"))?;
    let may = match (&record.event, token.role) {
        (_, Role::Admin | Role::Operator) => true,
        (Event::Stop { scope, .. } | Event::Pause { scope, .. }, Role::Stopper) => {
            token.scopes.iter().any(|own| covers(own.as_str(), scope.as_str()))
        }
        _ => false,
    };
    require!(may, "{by} was not allowed to make {}", record.summary());
    Ok(())
}
