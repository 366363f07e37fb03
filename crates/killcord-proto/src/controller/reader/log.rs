//! Pages of the ledger.

use std::sync::Arc;

use crate::api::{Log, LogLine, LogQuery};
use crate::base::ids::Epoch;
use crate::base::limits;
use crate::base::problem::Problem;
use crate::base::restriction::Restriction;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::base::time::parse_duration;
use crate::store::ledger::Filed;
use crate::store::record::{Event, Record};

use super::search::Search;
use super::{Reader, invalid, optional_scope, page, page_size};

impl Reader<'_> {
    pub fn log(&self, query: &LogQuery) -> Result<Log, Problem> {
        let (ledger, caller) = (&self.state.ledger, self.allowed(Permission::View)?);
        let size = page_size(query.limit)?;
        let scope = optional_scope(query.scope.as_deref())?;
        let since = query.since.as_deref().map(parse_duration).transpose().map_err(invalid)?;
        let since = since.map(|age| self.now.wall.before(age));
        let wanted = |other: &Scope| {
            caller.sees(other) && scope.as_ref().is_none_or(|scope| scope.overlaps(other))
        };
        let is_kept = |epoch, on: &Scope| {
            self.sees(epoch, on) && scope.as_ref().is_none_or(|scope| scope.overlaps(on))
        };
        let search = Search::new(query.find.as_deref());
        let lifted_by = |record: &Record| {
            let mut reading = ledger.cursor();
            let lifted = record.lifts().iter().filter_map(|epoch| reading.restriction(*epoch));
            Vec::from_iter(lifted.filter(|it| is_kept(it.epoch, &it.scope)))
        };
        let is_found = |record: &Record| {
            (!query.drills || matches!(record.event, Event::Drill { .. }))
                && (search.finds_record(record)
                    || lifted_by(record).iter().any(|it| search.finds_text(&target(it))))
        };
        let kept = |filed: &Arc<Filed>| {
            let record = &filed.record;
            let in_scope = match &record.event {
                Event::Stop { scope, .. } | Event::Pause { scope, .. } | Event::Drill { scope } => {
                    is_kept(record.epoch, scope)
                }
                Event::BudgetSet { budget, .. } => budget.reach().any(wanted),
                Event::BudgetReset { scope, only, .. } => wanted(only.as_ref().unwrap_or(scope)),
                Event::BudgetRemoved { scope, .. } | Event::BudgetWarning { scope, .. } => {
                    wanted(scope)
                }
                Event::ResumeAsked { .. } => !lifted_by(record).is_empty(),
                Event::RuleSet { scope } | Event::RuleRemoved { scope } => wanted(scope),
                Event::Resume { lifts, .. } => {
                    lifts.iter().zip(&filed.lifted).any(|(epoch, scope)| is_kept(*epoch, scope))
                }
                Event::TokenCreated { scopes, .. } if scopes.iter().any(wanted) => true,
                Event::Recover { .. } | Event::Upgrade { .. } => true,
                _ => scope.is_none() && caller.token.scopes.is_empty(),
            };
            in_scope && since.is_none_or(|since| record.at >= since) && is_found(record)
        };
        let end = Epoch(u64::MAX);
        let (scanned, scan_cursor) = match query.after {
            Some(after) => {
                page(ledger.epochs(after, end), limits::RECORDS_SEARCHED, |epoch| *epoch)
            }
            None => page(
                ledger.epochs(Epoch(0), query.cursor.unwrap_or(end)).rev(),
                limits::RECORDS_SEARCHED,
                |epoch| *epoch,
            ),
        };
        let mut reading = ledger.cursor();
        let scanned = scanned.into_iter().filter_map(|epoch| reading.get(epoch));
        let (records, cursor) = page(scanned.filter(kept), size, |filed| filed.record.epoch);
        let line = |filed: Arc<Filed>| {
            let verdict = self.render(filed.record.epoch, limits::NAMES_PER_LISTED_VERDICT);
            let lifted = if query.targets { lifted_by(&filed.record) } else { Vec::new() };
            let targets = lifted.iter().take(limits::NAMES_PER_LISTED_VERDICT).map(|it| target(it));
            LogLine::new(&filed.record, verdict, targets.collect())
        };
        Ok(Log {
            ledger: self.state.ledger_id(),
            epoch: ledger.tip().epoch,
            records: records.into_iter().map(line).collect(),
            cursor: cursor.or(scan_cursor),
            seals: Vec::new(),
        })
    }
}

fn target(Restriction { kind, epoch, scope, worker, .. }: &Restriction) -> String {
    match worker {
        Some(name) => format!("{kind} {epoch} on the worker {name}"),
        None if scope.is_root() => format!("{kind} {epoch} on everything (all scopes)"),
        None => format!("{kind} {epoch} on {scope}"),
    }
}
