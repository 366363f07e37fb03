//! Counts of the last minute's actions by their scopes, in bounded space.
//!
//! When there are too many rows, the quietest scopes give way to their parents: `tenants/a` becomes
//! part of "the rest of `tenants`". So no action is ever lost or counted twice, a parent's sum stays
//! exact, and a figure is never too high. Who stays is chosen as in Space-Saving, a batch at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::AddAssign;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::Epoch;
use crate::base::scope::Scope;
use crate::base::{is_default, limits};

pub const SLOT: Duration = Duration::from_secs(5);
const SLOTS: usize = 12;

/// How many whole slots fit in `span`, up to all of them.
pub(crate) fn slots_in(span: Duration) -> usize {
    (span.as_secs() / SLOT.as_secs()).min(SLOTS as u64) as usize
}

/// A count for each slot, from the present one back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<u64>", into = "Vec<u64>")]
pub struct Series(pub [u64; SLOTS]);

impl Series {
    pub fn now(count: u64) -> Self {
        vec![count].into()
    }

    pub fn sum(&self) -> u64 {
        self.0.iter().copied().fold(0, u64::saturating_add)
    }

    fn age(&mut self, slots: usize) {
        self.0.rotate_right(slots);
        self.0[..slots].fill(0);
    }
}

impl AddAssign for Series {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, more)| *own = own.saturating_add(more));
    }
}

impl From<Vec<u64>> for Series {
    fn from(counts: Vec<u64>) -> Self {
        Self(std::array::from_fn(|slot| counts.get(slot).copied().unwrap_or(0)))
    }
}

impl From<Series> for Vec<u64> {
    fn from(Series(counts): Series) -> Self {
        counts[..counts.iter().rposition(|count| *count > 0).map_or(0, |last| last + 1)].into()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    #[serde(skip_serializing_if = "is_default")]
    pub actions: Series,
    #[serde(skip_serializing_if = "is_default")]
    pub refused: Series,
    #[serde(skip_serializing_if = "is_default")]
    pub cut: Series,
    #[serde(skip_serializing_if = "is_default")]
    pub running: u64,
    /// Some of it is from a worker that went away without a last report.
    #[serde(skip_serializing_if = "is_default")]
    pub unsure: bool,
}

impl Figures {
    pub(crate) fn age(&mut self, slots: usize) {
        for series in [&mut self.actions, &mut self.refused, &mut self.cut] {
            series.age(slots);
        }
    }

    pub(crate) fn weight(&self) -> u64 {
        let sums = [self.actions.sum(), self.refused.sum(), self.cut.sum()];
        sums.into_iter().fold(self.running, u64::saturating_add)
    }
}

impl AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.actions += other.actions;
        self.refused += other.refused;
        self.cut += other.cut;
        self.running = self.running.saturating_add(other.running);
        self.unsure |= other.unsure;
    }
}

/// What the grants of one row have in common.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Key {
    #[serde(skip_serializing_if = "is_default")]
    pub scopes: Vec<Scope>,
    /// They also had something beneath each of these, which was too quiet to keep.
    #[serde(skip_serializing_if = "is_default")]
    pub rest: Vec<Scope>,
}

impl Key {
    pub fn of(scopes: impl IntoIterator<Item = Scope>) -> Self {
        Self { scopes: scopes.into_iter().collect(), rest: Vec::new() }.tidied()
    }

    pub(crate) fn tidied(mut self) -> Self {
        for list in [&mut self.scopes, &mut self.rest] {
            list.sort();
            list.dedup();
        }
        self
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Scope> {
        self.scopes.iter().chain(&self.rest)
    }

    fn within(&self, kept: &HashMap<&str, Scope>) -> Self {
        let nearest = |scope: &Scope| {
            let above = scope.covering().filter_map(|above| kept.get(above));
            above.last().cloned().unwrap_or_else(Scope::root)
        };
        let (scopes, dropped): (Vec<_>, Vec<_>) =
            self.scopes.iter().cloned().partition(|scope| kept.contains_key(scope.as_str()));
        Self { scopes, rest: dropped.iter().chain(&self.rest).map(nearest).collect() }.tidied()
    }
}

pub type Row = (Key, Figures);

#[derive(Clone, Debug)]
pub struct Table {
    rows: BTreeMap<Key, Figures>,
    /// At twice this many rows it is folded down to this many.
    size: usize,
    /// The most that a scope which is not here can have had. A newcomer competes as if it had that,
    /// or it could be dropped again and again for being new.
    floor: u64,
    /// What each scope that outlasted the last fold was given in that way.
    head_starts: BTreeMap<Scope, u64>,
}

impl Table {
    pub fn new(size: usize) -> Self {
        Self { rows: BTreeMap::new(), size, floor: 0, head_starts: BTreeMap::new() }
    }

    pub fn add(&mut self, key: Key, figures: Figures) {
        if figures.weight() > 0 {
            *self.rows.entry(key).or_default() += figures;
        }
        if self.rows.len() > 2 * self.size {
            self.fold_to(self.size);
        }
    }

    pub fn age(&mut self, slots: usize) {
        self.rows.retain(|_, figures| {
            figures.age(slots);
            figures.weight() > 0
        });
        let fade = |count: &mut u64| *count = *count / SLOTS as u64 * (SLOTS - slots) as u64;
        self.head_starts.values_mut().chain([&mut self.floor]).for_each(fade);
    }

    pub fn rows(&self) -> impl Iterator<Item = (&Key, &Figures)> {
        self.rows.iter()
    }

    /// Folds it until `encode` gives no more than `bytes`. Fails if one row is too many.
    pub(crate) fn encode_within<T: AsRef<[u8]>>(
        mut self,
        bytes: usize,
        encode: impl Fn(Vec<Row>) -> T,
    ) -> Option<T> {
        // What is sent is chosen by the counts that are certain.
        (self.floor, self.head_starts) = Default::default();
        loop {
            let encoded = encode(self.rows.clone().into_iter().collect());
            let (rows, length) = (self.rows.len(), encoded.as_ref().len());
            if length <= bytes {
                return Some(encoded);
            } else if rows <= 2 {
                return None;
            }
            self.fold_to((rows * bytes / length * 9 / 10).max(2));
            (self.floor, self.head_starts) = Default::default();
        }
    }

    fn fold_to(&mut self, size: usize) {
        let (rows, former) =
            (std::mem::take(&mut self.rows), std::mem::take(&mut self.head_starts));
        let head_start = |scope: &str| former.get(scope).copied().unwrap_or(self.floor);
        let mut weights = HashMap::<&str, u64>::new();
        for (key, figures) in &rows {
            let weight = figures.weight();
            for scope in key.all().flat_map(|scope| scope.covering().skip(1)) {
                let sum = weights.entry(scope).or_insert_with(|| head_start(scope));
                *sum = sum.saturating_add(weight);
            }
        }
        let mut ranked: Vec<_> = weights.into_iter().collect();
        ranked.sort_unstable_by_key(|&(scope, weight)| (Reverse(weight), scope.len(), scope));

        // Each row has several scopes, so there is no telling how many of those leave `size` rows.
        let mut count = size.min(ranked.len().saturating_sub(1));
        let mut kept: HashMap<_, _> =
            ranked[..count].iter().map(|&(scope, _)| (scope, Scope::known(scope))).collect();
        let folded = loop {
            let mut folded = BTreeMap::<Key, Figures>::new();
            for (key, figures) in &rows {
                *folded.entry(key.within(&kept)).or_default() += *figures;
            }
            if folded.len() <= size || count == 0 {
                break folded;
            }
            let fewer = count * size / folded.len() * 9 / 10;
            ranked[fewer..count].iter().for_each(|(scope, _)| _ = kept.remove(scope));
            count = fewer;
        };
        let head_starts = kept.into_iter().map(|(name, scope)| (scope, head_start(name))).collect();
        self.floor = ranked.get(count).map_or(0, |(_, weight)| *weight).max(self.floor);
        (self.rows, self.head_starts) = (folded, head_starts);
    }
}

/// What one stop has done to actions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Effect {
    /// They were running when it came.
    pub cut: u64,
    /// They were asked for afterwards.
    pub refused: u64,
}

/// Those of the latest stops that have had any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Effects(BTreeMap<Epoch, Effect>);

impl Effects {
    pub fn add(&mut self, epoch: Epoch, more: Effect) {
        let Effect { cut, refused } = self.0.entry(epoch).or_default();
        (*cut, *refused) = (cut.saturating_add(more.cut), refused.saturating_add(more.refused));
        if self.0.len() > limits::STOPS_WITH_ACTIVITY {
            self.0.pop_first();
        }
    }

    pub fn add_all(&mut self, other: &Self) {
        other.0.iter().for_each(|(epoch, effect)| self.add(*epoch, *effect));
    }

    /// `None` if it is so old that it may have been dropped.
    pub fn of(&self, epoch: Epoch) -> Option<Effect> {
        let is_full = self.0.len() >= limits::STOPS_WITH_ACTIVITY;
        let is_too_old = is_full && self.0.keys().next().is_some_and(|oldest| epoch < *oldest);
        (!is_too_old).then(|| self.0.get(&epoch).copied().unwrap_or_default())
    }
}
