//! When each of many things is due, kept so that finding the next reads none of the others.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::time::BootTime;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Timers<K> {
    by_key: BTreeMap<K, BootTime>,
    in_order: BTreeSet<(BootTime, K)>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), in_order: BTreeSet::new() }
    }
}

impl<K: Copy + Ord> Timers<K> {
    pub fn set(&mut self, key: K, due: BootTime) {
        if let Some(former) = self.by_key.insert(key, due) {
            self.in_order.remove(&(former, key));
        }
        self.in_order.insert((due, key));
    }

    pub fn remove(&mut self, key: K) {
        if let Some(due) = self.by_key.remove(&key) {
            self.in_order.remove(&(due, key));
        }
    }

    pub fn has(&self, key: K) -> bool {
        self.by_key.contains_key(&key)
    }

    pub fn keys_from(&self, first: K) -> impl Iterator<Item = K> {
        self.by_key.range(first..).map(|(key, _)| *key)
    }

    pub fn next_at(&self) -> BootTime {
        self.in_order.first().map_or(BootTime::NEVER, |(due, _)| *due)
    }

    /// The earliest first.
    pub fn due(&self, now: BootTime) -> impl Iterator<Item = K> {
        self.in_order.iter().take_while(move |(due, _)| *due <= now).map(|(_, key)| *key)
    }
}
