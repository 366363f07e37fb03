//! Pages of the ledger.

use std::sync::Arc;

use crate::api::{Log, LogLine, LogQuery};
use crate::base::ids::Epoch;
use crate::base::limits;
use crate::base::problem::Problem;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::base::time::parse_duration;
use crate::store::ledger::Filed;
use crate::store::record::Event;

use super::{Reader, invalid, optional_scope, page, page_size};

/// A page of the log looks at no more records than this, however few of them it keeps.
const LOG_SCAN: usize = 10_000;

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
                Event::Resume { lifts } => {
                    lifts.iter().zip(&filed.lifted).any(|(epoch, scope)| is_kept(*epoch, scope))
                }
                Event::TokenCreated { scopes, .. } if scopes.iter().any(wanted) => true,
                Event::Recover { .. } | Event::Upgrade { .. } => true,
                _ => scope.is_none() && caller.token.scopes.is_empty(),
            };
            in_scope && since.is_none_or(|since| record.at >= since)
        };
        let end = Epoch(u64::MAX);
        let (scanned, scan_cursor) = match query.after {
            Some(after) => page(ledger.epochs(after, end), LOG_SCAN, |epoch| *epoch),
            None => page(
                ledger.epochs(Epoch(0), query.cursor.unwrap_or(end)).rev(),
                LOG_SCAN,
                |epoch| *epoch,
            ),
        };
        let mut reading = ledger.cursor();
        let scanned = scanned.into_iter().filter_map(|epoch| reading.get(epoch));
        let (records, cursor) = page(scanned.filter(kept), size, |filed| filed.record.epoch);
        let line = |filed: Arc<Filed>| {
            let verdict = self.render(filed.record.epoch, limits::NAMES_PER_LISTED_VERDICT);
            LogLine::new(&filed.record, verdict)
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
