//! A hash map whose values lie side by side, in the order in which they came.

use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

use hashbrown::DefaultHashBuilder;
use indexmap::IndexMap;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Table<K: Eq + Hash, V>(IndexMap<K, V, DefaultHashBuilder>);

impl<K: Eq + Hash, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(IndexMap::default())
    }
}

impl<K: Eq + Hash, V> Deref for Table<K, V> {
    type Target = IndexMap<K, V, DefaultHashBuilder>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<K: Eq + Hash, V> DerefMut for Table<K, V> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// The model check tells states apart by their hashes, and the order is no part of a state.
impl<K: Ord + Hash, V: Hash> Hash for Table<K, V> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let mut rows = Vec::from_iter(&self.0);
        rows.sort_unstable_by_key(|(key, _)| *key);
        rows.hash(hasher);
    }
}
