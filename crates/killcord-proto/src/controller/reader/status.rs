//! What is in force, and the workers.

use std::collections::BTreeSet;

use crate::api::{Status, StatusQuery, WorkerStatus};
use crate::base::format::Format;
use crate::base::ids::Epoch;
use crate::base::limits;
use crate::base::named::names_of;
use crate::base::problem::Problem;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::base::set::Epochs;
use crate::store::roster::{Entry, Roster};

use super::{Reader, invalid, optional_scope, page, page_size};

impl Reader<'_> {
    pub fn status(&self, query: &StatusQuery) -> Result<Status, Problem> {
        let (state, caller) = (self.state, self.allowed(Permission::View)?);
        let size = page_size(query.limit)?;
        let name = query.about.as_deref().map(str::trim);
        let is_named =
            |entry: &Entry| name.is_some_and(|name| entry.spec.name.eq_ignore_ascii_case(name));
        let named: Vec<_> =
            state.roster.entries().filter(|e| is_named(e) && caller.sees_worker(e)).collect();
        // A worker's name need not be a scope, but what is neither must be reported as a bad scope.
        let about =
            optional_scope(name).or_else(|error| named.first().map(|_| None).ok_or(error))?;

        let shown = |entry: &&Entry| {
            let asked_for = name.is_none()
                || is_named(entry)
                || about.iter().any(|s| entry.spec.is_concerned_by(s));
            asked_for && !entry.kept_for_verdict && caller.sees_worker(entry)
        };
        let workers = || state.roster.entries().rev().filter(shown);
        let unread = workers()
            .skip_while(|entry| query.workers_cursor.is_some_and(|cursor| entry.serial >= cursor));
        let (listed_workers, workers_cursor) = page(unread, size, |entry| entry.serial);

        let around = about.iter().chain(named.iter().flat_map(|entry| entry.spec.interests()));
        let names = name
            .into_iter()
            .chain(workers().filter(|_| name.is_some()).flat_map(|it| names_of(&it.spec.name)));
        let names = names.filter(|_| !state.ledger.by_name().is_empty()).map(Scope::of_worker);
        let in_force = self.stops_asked_for(query, around.cloned().chain(names).collect())?;
        let unread = in_force.before(query.stops_cursor.unwrap_or(Epoch(u64::MAX)));
        let (epochs, stops_cursor) = page(unread, size, |epoch| *epoch);
        let verdict = |epoch| {
            self.render(epoch, limits::NAMES_PER_LISTED_VERDICT)
                .filter(|it| self.sees(epoch, &it.scope))
        };
        Ok(Status {
            ledger: state.ledger_id(),
            epoch: state.ledger.tip().epoch,
            format: state.identity.format,
            newest_format: Format::NEWEST,
            signer: state.identity.lineage.key.fingerprint(),
            trouble: self.unavailable_reason.clone(),
            warnings: Vec::new(),
            stops: epochs.into_iter().filter_map(verdict).collect(),
            stops_total: in_force.len(),
            stops_cursor,
            workers: listed_workers
                .into_iter()
                .map(|it| worker_status(&state.roster, it))
                .collect(),
            workers_total: workers().count(),
            workers_cursor,
        })
    }

    /// The stops in force that the query keeps and the caller may see.
    fn stops_asked_for(
        &self,
        query: &StatusQuery,
        around: BTreeSet<Scope>,
    ) -> Result<Epochs, Problem> {
        let (ledger, caller) = (&self.state.ledger, self.caller);
        let typed_or_root = |typed: &Option<String>| {
            typed.as_deref().map(Scope::parse_shown).transpose().map_err(invalid)
        };
        let (on, covering) = (typed_or_root(&query.on)?, typed_or_root(&query.covering)?);
        let asked_for: Epochs = match (on, covering) {
            (Some(scope), _) => ledger.on(scope.as_str()).collect(),
            (None, Some(scope)) => ledger.covering(&scope).collect(),
            _ if around.is_empty() => ledger.in_force().clone(),
            _ => ledger.overlapping(around.iter(), Epoch(0)).collect(),
        };
        let in_force = &asked_for & ledger.in_force();
        if caller.token.scopes.is_empty() {
            return Ok(in_force);
        }
        let by_name = &in_force & ledger.by_name();
        let by_name = by_name.iter().filter(|epoch| self.sees(*epoch, &Scope::root()));
        Ok(&in_force
            & &ledger.overlapping(caller.token.scopes.iter(), Epoch(0)).chain(by_name).collect())
    }
}

fn worker_status(roster: &Roster, entry: &Entry) -> WorkerStatus {
    let spec = (*entry.spec).clone();
    WorkerStatus {
        serial: entry.serial,
        name: spec.name,
        scopes: spec.scopes,
        watch: spec.watch,
        presence: entry.presence,
        mode: spec.mode,
        supervisor: entry.inside.and_then(|tree| Some(roster.supervisor_with(tree)?.serial)),
        lease_ms: spec.lease_ms,
        grace_ms: spec.grace_ms,
        containment: spec.containment,
        hold_limit_ms: spec.hold_limit_ms,
        marked: entry.has_external_work,
        trouble: entry.trouble.clone(),
        joined_at: entry.joined_at,
    }
}
