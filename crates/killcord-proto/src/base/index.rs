//! Finds what lies at or beneath a scope without looking at anything else.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use crate::base::scope::Scope;

/// The values in `map` whose keys lie strictly beneath `scope`.
fn beneath<'a, V>(
    map: &'a BTreeMap<Scope, V>,
    scope: &Scope,
) -> impl Iterator<Item = &'a V> + use<'a, V> {
    // `0` is the character after `/`.
    let (first, end) = (format!("{scope}/"), format!("{scope}0"));
    let bounds = if scope.is_root() {
        (Unbounded, Unbounded)
    } else {
        (Included(first.as_str()), Excluded(end.as_str()))
    };
    map.range::<str, _>(bounds).filter(|(key, _)| !key.is_root()).map(|(_, value)| value)
}

pub(crate) fn covers_any<V>(scope: &Scope, map: &BTreeMap<Scope, V>) -> bool {
    !map.is_empty() && (map.contains_key(scope) || beneath(map, scope).next().is_some())
}
