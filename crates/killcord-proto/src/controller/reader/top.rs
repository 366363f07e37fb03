//! The busiest scopes and workers, from all the controllers' summaries.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Reader, invalid, optional_scope, page_size};
use crate::api::{Busy, BusyScope, BusyWorker, Top, TopQuery};
use crate::base::ids::{Epoch, Serial};
use crate::base::named;
use crate::base::problem::Problem;
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::base::tally::{Effect, Effects, Figures, Key, SLOT};
use crate::controller::activity::{self, Summary};

const WORKERS: &str = "@worker";

impl Reader<'_> {
    pub fn top(&self, query: &TopQuery, summaries: &[Arc<Summary>]) -> Result<Top, Problem> {
        let (size, within) = (page_size(query.limit)?, optional_scope(query.scope.as_deref())?);
        let name = query.worker.as_deref().map(named::parse).transpose().map_err(invalid)?;
        self.caller.require_on(Permission::View, &within)?;
        let is_shown = |scope: &Scope| !is_about_workers(scope) && self.caller.token.reaches(scope);

        let mut sums = Sums::default();
        let mut folded = BTreeSet::new();
        for summary in self.of_this_ledger(summaries) {
            for (key, figures) in &summary.rows {
                folded.extend(key.rest.iter().map(Scope::as_str));
                let worker = key.scopes.iter().find_map(|it| summary.names.get_key_value(it));
                let is_named = |asked: &String| {
                    let names = worker.into_iter().flat_map(|(_, name)| named::names_of(name));
                    names.into_iter().any(|it| it.eq_ignore_ascii_case(asked))
                };
                if key.all().any(|it| self.caller.token.reaches(it))
                    && within.as_ref().is_none_or(|scope| key.all().any(|it| scope.covers(it)))
                    && name.as_ref().is_none_or(is_named)
                {
                    sums.add(key, worker, *figures);
                }
            }
        }

        // Some of a scope's actions may be among the rest of any scope above it.
        let may_be_short = |scope: &Scope| {
            scope.covering().any(|above| above != scope.as_str() && folded.contains(above))
        };
        let partial = activity::leave_somebody_out(self.state, self.now, summaries)
            || self.of_this_ledger(summaries).any(|it| it.is_partial);
        let workers_are_short = folded.contains(WORKERS);

        let all_are_estimates = partial
            || activity::overlap(self.state, summaries)
            || within.iter().chain(&self.caller.token.scopes).any(may_be_short)
            || (name.is_some() && workers_are_short);
        let line = |(scope, figures): (Scope, Figures)| BusyScope {
            busy: busy(figures, all_are_estimates || may_be_short(&scope)),
            scope,
        };
        let scopes_total = sums.scopes.keys().filter(|it| is_shown(&Scope::known(it))).count();
        let workers_total = sums.workers.len();
        let lines = |sums: BTreeMap<&str, Figures>| {
            let all = sums.into_iter().map(|(scope, figures)| (Scope::known(scope), figures));
            busiest(all.filter(|(scope, _)| is_shown(scope)), size).map(line).collect()
        };
        let workers = busiest(sums.workers.into_iter(), size).map(|((serial, name), figures)| {
            let busy = busy(figures, all_are_estimates || workers_are_short);
            BusyWorker { serial, name: name.into(), busy }
        });
        Ok(Top {
            total: busy(sums.total, all_are_estimates),
            scopes: lines(sums.scopes),
            scopes_total,
            workers_total,
            rest: lines(sums.rest),
            workers: workers.collect(),
            partial,
        })
    }

    /// For a caller who has been given that stop's receipt.
    pub fn effect_of(&self, stop: Epoch, summaries: &[Arc<Summary>]) -> Option<Effect> {
        let mut all = Effects::default();
        self.of_this_ledger(summaries).for_each(|summary| all.add_all(&summary.stops));
        all.of(stop)
    }

    fn of_this_ledger<'s>(&self, all: &'s [Arc<Summary>]) -> impl Iterator<Item = &'s Summary> {
        let ledger = self.state.ledger_id();
        all.iter().map(Arc::as_ref).filter(move |summary| summary.ledger == ledger)
    }
}

fn is_about_workers(scope: &Scope) -> bool {
    scope.as_str().split('/').next() == Some(WORKERS)
}

#[derive(Default)]
struct Sums<'a> {
    total: Figures,
    scopes: BTreeMap<&'a str, Figures>,
    rest: BTreeMap<&'a str, Figures>,
    workers: BTreeMap<(Serial, &'a str), Figures>,
}

impl<'a> Sums<'a> {
    fn add(&mut self, key: &'a Key, worker: Option<(&Scope, &'a String)>, figures: Figures) {
        self.total += figures;
        // A first segment, such as `tenants`, only says what kind of scope follows.
        let parents = key.all().flat_map(|scope| scope.covering().skip(2));
        for scope in BTreeSet::from_iter(parents.chain(key.scopes.iter().map(Scope::as_str))) {
            *self.scopes.entry(scope).or_default() += figures;
        }
        for scope in &key.rest {
            *self.rest.entry(scope.as_str()).or_default() += figures;
        }
        if let Some((scope, name)) = worker
            && let Some(Ok(serial)) = scope.as_str().rsplit('/').next().map(str::parse)
        {
            *self.workers.entry((Serial(serial), name)).or_default() += figures;
        }
    }
}

fn busiest<T>(
    all: impl Iterator<Item = (T, Figures)>,
    size: usize,
) -> impl Iterator<Item = (T, Figures)> {
    let mut all: Vec<_> = all.collect();
    all.sort_by_cached_key(|(_, it)| Reverse((it.actions.sum().max(it.running), it.refused.sum())));
    all.into_iter().take(size)
}

fn busy(Figures { actions, refused, cut, running, unsure }: Figures, estimate: bool) -> Busy {
    Busy {
        actions: actions.sum(),
        refused: refused.sum(),
        cut: cut.sum(),
        running,
        rate: actions.0[0].max(actions.0[1]) as f64 / SLOT.as_secs_f64(),
        trend: actions.0.into_iter().rev().collect(),
        estimate: estimate || unsure,
    }
}
