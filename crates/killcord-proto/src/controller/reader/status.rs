//! What is in force, and the workers.

use std::collections::BTreeSet;

use crate::api::{Status, StatusQuery, WorkerStatus};
use crate::base::format::Format;
use crate::base::ids::Epoch;
use crate::base::limits;
use crate::base::mode::Mode;
use crate::base::named::names_of;
use crate::base::problem::Problem;
use crate::base::restriction::RestrictionKind;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::base::set::{Epochs, Serials};
use crate::store::record::Record;
use crate::store::roster::{Entry, Presence, Roster};

use super::search::Search;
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

        let search = Search::new(query.find.as_deref());
        let mode: Option<Mode> =
            query.mode.as_deref().map(str::parse).transpose().map_err(invalid)?;
        let shown = |entry: &&Entry| {
            let asked_for = name.is_none()
                || is_named(entry)
                || about.iter().any(|s| entry.spec.is_concerned_by(s));
            let is_found =
                search.finds_worker(&entry.spec) && mode.is_none_or(|it| it == entry.spec.mode);
            asked_for && is_found && !entry.kept_for_verdict && caller.sees_worker(entry)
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
        let most = if search.is_empty() { size } else { limits::RECORDS_SEARCHED };
        let (searched, search_cursor) = page(unread, most, |epoch| *epoch);
        let mut records = state.ledger.cursor();
        let all: Serials = workers().map(|entry| entry.serial).collect();
        let is_found = |record: &Record| {
            let by_name = record.restricted_scope().zip(record.named());
            let reached = by_name.map(|(scope, named)| state.roster.reached_by(scope, Some(named)));
            search.finds_record(record) || reached.is_some_and(|it| it.overlaps(&all))
        };
        let found = searched.into_iter().filter(|epoch| {
            search.is_empty() || records.get(*epoch).is_some_and(|it| is_found(&it.record))
        });
        let (epochs, stops_cursor) = page(found, size, |epoch| *epoch);
        let worker = |entry| WorkerStatus {
            held_by: query.find.as_ref().and_then(|_| self.what_holds(entry)),
            ..worker_status(&state.roster, entry)
        };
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
            warnings: self.expiry_warnings(),
            stops: epochs.into_iter().filter_map(verdict).collect(),
            stops_total: in_force.len(),
            stops_cursor: stops_cursor.or(search_cursor),
            workers: listed_workers.into_iter().map(worker).collect(),
            workers_total: all.len(),
            observers: (&all & state.roster.observers()).len(),
            failing_open: (&all & state.roster.failing_open()).len(),
            silent: all
                .iter()
                .filter_map(|it| state.roster.get(it))
                .filter(|it| it.presence != Presence::Open)
                .count(),
            workers_cursor,
        })
    }

    fn what_holds(&self, Entry { spec, .. }: &Entry) -> Option<RestrictionKind> {
        let (ledger, root) = (&self.state.ledger, Scope::root());
        let reaches = |epoch: &Epoch| {
            let record = ledger.in_force().contains(*epoch).then(|| ledger.get(*epoch)).flatten();
            record.is_some_and(|it| it.named().is_some_and(|named| named.reaches(spec)))
        };
        let by_scope = spec.scopes.iter().chain([&root]).flat_map(|own| ledger.covering(own));
        self.strongest_in_force(by_scope.chain(ledger.naming(spec, Epoch(0)).filter(reaches)))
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
        held_by: None,
    }
}
