//! Verdicts and receipts.

use crate::api::attest::{self, Unsigned};
use crate::api::{Counts, Unconfirmed, Verdict};
use crate::base::ids::Epoch;
use crate::base::mode::Mode;
use crate::base::problem::Problem;
use crate::base::role::Permission;
use crate::base::time::millis;
use crate::base::{limits, scope};
use crate::store::record::Event;
use crate::store::verdict::{VerdictKind, VerdictState, WorkerState};

use super::{Reader, nearest};
use crate::store::ledger::no_restriction_at;

impl Reader<'_> {
    pub fn verdict(&self, epoch: Epoch) -> Result<Verdict, Problem> {
        let caller = self.allowed(Permission::View)?;
        let verdict = self.render(epoch, limits::NAMES_PER_VERDICT);
        let mut verdict = verdict
            .filter(|verdict| self.sees(epoch, &verdict.scope))
            .ok_or_else(|| no_restriction_at(epoch))?;
        if !verdict.matched && verdict.worker.is_none() {
            let used =
                self.state.stored_verdict(epoch).map(|it| it.near.clone()).unwrap_or_default();
            let mut near = nearest::near(self.state, caller, &verdict.scope);
            let known = near.scopes.iter().chain(used.iter().filter(|it| caller.sees(it)));
            near.scopes = scope::nearest(&verdict.scope, known);
            verdict.near = Some(near);
        }
        verdict.lifted_by = self.what_lifted(&verdict);
        if verdict.matched_nothing() {
            verdict.warnings.push(Verdict::MATCHED_NOTHING.into());
        }
        Ok(verdict)
    }

    /// A signed account of the verdict as it stands, which names all the unconfirmed.
    pub fn receipt(&self, epoch: Epoch) -> Result<Unsigned, Problem> {
        let caller = self.allowed(Permission::View)?;
        let (Some(mut verdict), Some(record)) =
            (self.render(epoch, usize::MAX), self.state.ledger.get(epoch))
        else {
            return Err(no_restriction_at(epoch));
        };
        // Anybody else would be given only some of the names.
        caller.require_on_stored(
            Permission::View,
            &self.state.ledger.audience(epoch, &verdict.scope),
        )?;
        verdict.lifted_by = self.what_lifted(&verdict);
        verdict.ledger = self.state.ledger.id_at(epoch).unwrap_or(verdict.ledger);
        Ok(Unsigned {
            killcord_receipt: attest::FORMAT,
            verdict,
            previous: record.previous,
            hash: record.hash,
            issued_at: self.now.wall,
            activity: None,
        })
    }

    fn what_lifted(&self, Verdict { epoch, scope, lifted, .. }: &Verdict) -> Option<String> {
        let mut records = lifted.then(|| self.state.ledger.cursor())?;
        let later = self.state.ledger.on(scope.as_str()).skip_while(|it| it <= epoch);
        let mut later = later.take(limits::RECORDS_SEARCHED).filter_map(|it| records.get(it));
        later.find(|it| it.record.lifts().contains(epoch)).map(|it| it.record.summary())
    }

    pub(super) fn render(&self, epoch: Epoch, most_names: usize) -> Option<Verdict> {
        let (state, caller) = (self.state, self.caller);
        let (record, verdict) = (state.ledger.get(epoch)?, state.verdict(epoch)?);
        let (kind, id, scope) = record.subject()?;
        let sees_all =
            state.ledger.audience(epoch, scope).iter().all(|it| caller.token.reaches(it));
        let observers = verdict.observers.iter().map(|serial| (serial, WorkerState::Waiting));
        let named = verdict.unconfirmed().chain(observers).filter_map(|(serial, worker_state)| {
            let entry = state.roster.get(serial);
            let mode = if verdict.observers.contains(serial) {
                Mode::Observe
            } else if verdict.failing_open.contains(serial) {
                Mode::FailOpen
            } else {
                entry.map(|entry| entry.spec.mode).unwrap_or_default()
            };
            let name =
                entry.map(|entry| &entry.spec.name).or_else(|| verdict.last_names.get(&serial));
            let name = name
                .map(String::as_str)
                .or((mode == Mode::Observe).then_some("(off the roster)"))?;
            let note = verdict.notes.get(&serial).cloned();
            let lease_end = entry
                .filter(|_| worker_state != WorkerState::Lapsed && mode == Mode::Enforce)
                .and_then(|entry| self.clocks.lease_ends(epoch, entry.spec.authority()));
            let has_grace = worker_state == WorkerState::Waiting
                && matches!(record.event, Event::Stop { skip_grace: false, .. });
            let lease_ends_ms = lease_end.map_or(0, |end| millis(end.since(self.now.boot)));
            (sees_all || entry.is_some_and(|entry| caller.sees_worker(entry))).then(|| {
                Unconfirmed {
                    serial,
                    name: name.into(),
                    state: worker_state,
                    mode,
                    lease_ends_ms,
                    grace_ms: entry.filter(|_| has_grace).map_or(0, |entry| entry.spec.grace_ms),
                    note,
                }
            })
        });
        let in_force = state.ledger.in_force().contains(epoch);
        let mut observers_since = 0;
        if in_force && !state.roster.observers().is_empty() {
            let covered =
                &state.roster.reached_by(scope, record.named()) & state.roster.observers();
            observers_since = (&covered - &verdict.observers).len();
        }
        let (locked, lifting) = (in_force && state.is_locked(&record), state.liftings.get(&epoch));
        let reported = verdict.reported_state();
        let awaited = &verdict.waiting | &verdict.draining;
        let last_lease = self.clocks.leases_end(epoch, &awaited, &state.roster).next_back();
        let (waiting, lapsed, draining) = (
            verdict.waiting.len() + verdict.observers.len(),
            verdict.lapsed.len(),
            verdict.draining.len(),
        );
        let stopped = verdict.concerned.saturating_sub(waiting + lapsed + draining);
        let as_millis = |micros: Option<u64>| micros.map(|micros| (micros / 100) as f64 / 10.0);
        Some(Verdict {
            epoch,
            id,
            kind,
            scope: scope.clone(),
            worker: record.named().map(|named| named.name.clone()),
            within: record.named().map(|named| named.within.clone()).unwrap_or_default(),
            troubles: verdict.troubles.iter().filter(|_| sees_all).cloned().collect(),
            now: matches!(record.event, Event::Stop { skip_grace: true, .. }),
            locked,
            lifted_by: None,
            asked: state
                .requests(epoch)
                .filter_map(|it| Some(state.ledger.get(it.record)?.author.clone()))
                .collect(),
            lifts_at: lifting
                .filter(|_| !locked)
                .map(|it| self.now.wall.after(it.deadline.earliest.since(self.clock))),
            lifted: matches!(kind, VerdictKind::Stop | VerdictKind::Pause) && !in_force,
            ledger: state.ledger_id(),
            matched: verdict.matched,
            state: reported,
            fenced_ms: as_millis(verdict.fenced_us.filter(|_| reported >= VerdictState::Fenced)),
            stopped_ms: as_millis(verdict.stopped_us.filter(|_| reported == VerdictState::Stopped)),
            last_answer_ms: as_millis(verdict.answered_us),
            counts: Counts { waiting, lapsed, draining, stopped },
            observers: verdict.observers.len(),
            failing_open: verdict.failing_open.len(),
            observers_since,
            unconfirmed: named.take(most_names).collect(),
            forgotten: verdict
                .forgotten
                .iter()
                .filter(|_| sees_all)
                .take(most_names)
                .cloned()
                .collect(),
            at: record.at,
            author: record.author.clone(),
            leases_end_ms: last_lease.map_or(0, |(end, _)| millis(end.since(self.now.boot))),
            near: None,
            warnings: Vec::new(),
        })
    }
}
