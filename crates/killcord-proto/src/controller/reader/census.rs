//! Counts the workers in each branch of the tree of scopes.

use std::collections::{BTreeMap, BTreeSet};

use super::search::Search;
use crate::api::{Branch, FleetQuery};
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::scope::{self, Scope};
use crate::store::roster::{Entry, Presence};

#[derive(Default)]
struct Count {
    workers: usize,
    silent: usize,
    has_branches: bool,
    last_counted: Option<usize>,
}

/// `held_by` is left for the caller.
pub(super) fn branches<'a>(
    workers: impl Iterator<Item = &'a Entry>,
    query: &FleetQuery,
) -> Result<Vec<Branch>, Problem> {
    let open: Vec<_> = query
        .open
        .iter()
        .flat_map(|open| open.split(','))
        .filter(|open| !open.is_empty())
        .collect();
    if open.len() > limits::OPEN_BRANCHES {
        return Err(Code::Invalid
            .because(format!("at most {} branches can be open", limits::OPEN_BRANCHES)));
    }
    let (open, root) =
        (scope::parse_list(&open).map_err(|why| Code::Invalid.because(why))?, Scope::root());
    let open: BTreeSet<_> = open.iter().chain([&root]).map(Scope::as_str).collect();
    let search = Search::new(query.find.as_deref());
    let found = workers.filter(|it| search.finds_worker(&it.spec));

    // Keyed by parent, and then by scope. The root's parent is empty.
    let mut counts = BTreeMap::from([(("", root.as_str()), Count::default())]);
    for (number, Entry { spec, presence, .. }) in found.enumerate() {
        for own in spec.scopes.iter().chain([&root]) {
            let parents = [""].into_iter().chain(own.covering());
            for key in parents
                .zip(own.covering())
                .take_while(|(parent, _)| parent.is_empty() || open.contains(parent))
            {
                let count = counts.entry(key).or_default();
                count.has_branches |= key.1 != own.as_str();
                if count.last_counted.replace(number) != Some(number) {
                    count.workers += 1;
                    count.silent += usize::from(*presence != Presence::Open);
                }
            }
        }
    }
    let (mut branches, mut unvisited) = (Vec::new(), vec![("", root.as_str())]);
    while let Some(key) = unvisited.pop() {
        let own: Vec<_> = counts
            .range((key.1, "")..)
            .map(|(key, _)| *key)
            .take_while(|(parent, _)| *parent == key.1)
            .collect();
        let (Count { workers, silent, has_branches, .. }, shown) =
            (&counts[&key], own.len().min(limits::BRANCHES_SHOWN));
        let scope = Scope::parse_shown(key.1).expect("it begins a scope");
        branches.push(Branch {
            scope,
            workers: *workers,
            silent: *silent,
            is_leaf: !has_branches,
            omitted: own.len() - shown,
            held_by: None,
        });
        unvisited.extend(own[..shown].iter().rev());
    }
    Ok(branches)
}
