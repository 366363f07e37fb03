//! Every stop that a view has heard of. None is ever evicted, since it is what keeps old grants void
//! after the resume. So each takes a few dozen bytes, and no allocation of its own.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, Hasher};
use std::num::NonZeroU32;

use hashbrown::HashTable;

use super::reasons::Reasons;
use crate::base::ids::Epoch;
use crate::base::refusal::Refusal;
use crate::base::restriction::Restriction;
use crate::base::scope::Scope;
use crate::base::set::Epochs;

/// A stop's place among them all, from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Place(NonZeroU32);

impl Place {
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Stop {
    epoch: Epoch,
    /// Where its scope lies in [`Stops::scopes`].
    scope: (u32, u32),
    /// The last stop on the same scope that was in force when this one came.
    earlier: Option<Place>,
    /// The last one there that was given with `--now`, which may be this one.
    without_grace: Option<Place>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Stops {
    all: Vec<Stop>,
    /// Each scope once, end to end.
    scopes: String,
    /// Each with its scope's hash, so that growing the table reads no scope. Guards that share a process
    /// all grow at the same stop, and on the thread that renews their leases.
    last_on_scope: HashTable<(ShortHash, Place)>,
    in_force: Epochs,
    reasons: Reasons,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ShortHash(u32);

impl ShortHash {
    fn of(scope: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(scope) as u32)
    }

    /// The table uses both ends of a hash.
    fn widened(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.0)
    }
}

fn narrow(count: usize) -> u32 {
    count.try_into().expect("a view holds less than 4 GiB of scopes")
}

impl Stops {
    pub fn add(&mut self, stop: &Restriction) {
        let (text, hash) = (stop.scope.as_str(), ShortHash::of(stop.scope.as_str()));
        let last = self.find(text, hash);
        let place = Place(NonZeroU32::MIN.saturating_add(narrow(self.all.len())));
        let scope = last.map(|last| self.at(last).scope).unwrap_or_else(|| {
            self.scopes.push_str(text);
            (narrow(self.scopes.len() - text.len()), narrow(self.scopes.len()))
        });
        let earlier = self.in_force_from(last).next();
        let without_grace = last.and_then(|last| self.at(last).without_grace);
        let without_grace = if stop.skip_grace { Some(place) } else { without_grace };
        self.all.push(Stop { epoch: stop.epoch, scope, earlier, without_grace });
        self.in_force.insert(stop.epoch);
        self.reasons.push(stop.reason.clone());

        let is_last = |(_, other): &(ShortHash, Place)| Some(*other) == last;
        self.last_on_scope
            .entry(hash.widened(), is_last, |(hash, _)| hash.widened())
            .insert((hash, place));
    }

    pub fn lift(&mut self, epoch: Epoch) {
        self.in_force.remove(epoch);
    }

    /// What refuses a scope that was taken at `taken`, among the stops on exactly `scope`.
    pub fn refusal(&self, scope: &str, taken: Epoch) -> Option<Refusal> {
        let last = self.last_on(scope)?;
        let is_voiding = self.at(last).epoch > taken;
        let place = if is_voiding { last } else { self.in_force_from(Some(last)).last()? };
        Some(Refusal::Stopped {
            epoch: self.at(place).epoch,
            scope: Scope::parse_shown(scope).expect("a stop was placed on it"),
            reason: self.reasons.get(place.index()),
        })
    }

    pub fn last_without_grace(&self, scope: &str) -> Option<Epoch> {
        Some(self.at(self.at(self.last_on(scope)?).without_grace?).epoch)
    }

    fn at(&self, place: Place) -> &Stop {
        &self.all[place.index()]
    }

    fn last_on(&self, scope: &str) -> Option<Place> {
        self.find(scope, ShortHash::of(scope))
    }

    fn find(&self, scope: &str, hash: ShortHash) -> Option<Place> {
        let is_it =
            |&(other, place): &(ShortHash, Place)| other == hash && self.scope_at(place) == scope;
        self.last_on_scope.find(hash.widened(), is_it).map(|(_, place)| *place)
    }

    fn scope_at(&self, place: Place) -> &str {
        let (start, end) = self.at(place).scope;
        &self.scopes[start as usize..end as usize]
    }

    /// The newest first.
    fn in_force_from(&self, last: Option<Place>) -> impl Iterator<Item = Place> {
        let chain = std::iter::successors(last, |place| self.at(*place).earlier);
        chain.filter(|place| self.in_force.contains(self.at(*place).epoch))
    }

    /// For the model check, which compares whole machines. The table follows from these.
    fn content(&self) -> impl Eq + Hash {
        (&self.all, &self.scopes, &self.in_force, &self.reasons)
    }
}

impl PartialEq for Stops {
    fn eq(&self, other: &Self) -> bool {
        self.content() == other.content()
    }
}

impl Eq for Stops {}

impl Hash for Stops {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.content().hash(hasher);
    }
}
