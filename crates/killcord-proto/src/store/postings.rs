//! An index from a text, such as an id or a scope, to the epochs of the records that have it.
//!
//! It covers the whole ledger, so it keeps only hashes, and one bit for each of a text's nearby epochs.
//! Two texts may share a hash, so whoever decides anything from an epoch checks its record.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use imbl::OrdMap;

use crate::base::ids::Epoch;

const EPOCHS_PER_POSTING: u64 = 32;
/// The highest that fits, which is 137 billion.
pub(super) const LAST_EPOCH: Epoch = Epoch(u32::MAX as u64 * EPOCHS_PER_POSTING);
/// A change after a copy of the state was taken copies one shard.
const SHARDS: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Posting {
    hash: u64,
    group: u32,
    /// One for each epoch in the group.
    bits: u32,
}

impl Posting {
    fn epochs(&self) -> impl DoubleEndedIterator<Item = Epoch> {
        let (lowest, highest) = (self.bits.trailing_zeros(), self.bits.ilog2());
        let set = (lowest..=highest).filter(|bit| self.bits >> bit & 1 == 1);
        set.map(|bit| Epoch(u64::from(self.group) * EPOCHS_PER_POSTING + u64::from(bit)))
    }
}

/// Each shard is sorted by hash, and then by group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Postings(OrdMap<u64, Arc<Vec<Posting>>>);

fn locate(text: &str, epoch: Epoch) -> (u64, u32) {
    let group = epoch.min(LAST_EPOCH).0 / EPOCHS_PER_POSTING;
    (BuildHasherDefault::<DefaultHasher>::new().hash_one(text), group as u32)
}

impl Postings {
    pub fn insert(&mut self, text: &str, epoch: Epoch) {
        let ((hash, group), bits) = (locate(text, epoch), 1 << (epoch.0 % EPOCHS_PER_POSTING));
        let shard = Arc::make_mut(self.0.entry(hash % SHARDS).or_default());
        match shard.binary_search_by_key(&(hash, group), |posting| (posting.hash, posting.group)) {
            Ok(found) => shard[found].bits |= bits,
            Err(place) => {
                // The shards fill in step, so doubling them would double the whole index at once.
                if shard.len() == shard.capacity() {
                    shard.reserve_exact(shard.len() / 4 + 1);
                }
                shard.insert(place, Posting { hash, group, bits });
            }
        }
    }

    /// The text's epochs above `after`, in rising order.
    pub fn get<'a>(
        &'a self,
        text: &str,
        after: Epoch,
    ) -> impl DoubleEndedIterator<Item = Epoch> + use<'a> {
        let (hash, group) = locate(text, after);
        let shard = self.0.get(&(hash % SHARDS)).map_or(&[][..], |shard| shard);
        let start = shard.partition_point(|posting| (posting.hash, posting.group) < (hash, group));
        let end = shard.partition_point(|posting| posting.hash <= hash);
        shard[start..end].iter().flat_map(Posting::epochs).filter(move |epoch| *epoch > after)
    }
}
