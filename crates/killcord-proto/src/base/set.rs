//! Sets of workers or of epochs, as compressed bitmaps. Whole sets are joined and compared without a
//! step for each member, and copies share their bits until one of them changes.

use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub, SubAssign};
use std::sync::{Arc, LazyLock};

use roaring::RoaringTreemap;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::base::ids::{Epoch, Serial};

/// Far above any roster; keeps a damaged backup from asking for all memory.
const MOST_STORED: usize = 10_000_000;

static EMPTY: LazyLock<Arc<RoaringTreemap>> = LazyLock::new(Arc::default);

pub type Serials = Set<Serial>;
pub type Epochs = Set<Epoch>;

#[derive(Clone, Debug)]
pub struct Set<T>(Arc<RoaringTreemap>, PhantomData<T>);

impl<T> Set<T> {
    fn of(bits: RoaringTreemap) -> Self {
        if bits.is_empty() { Self::default() } else { Self(bits.into(), PhantomData) }
    }

    pub fn len(&self) -> usize {
        self.0.len() as usize
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        !self.0.is_disjoint(&other.0)
    }
}

impl<T: From<u64> + Into<u64>> Set<T> {
    pub fn contains(&self, member: T) -> bool {
        self.0.contains(member.into())
    }

    /// Returns whether it is new.
    pub fn insert(&mut self, member: T) -> bool {
        let number = member.into();
        !self.0.contains(number) && Arc::make_mut(&mut self.0).insert(number)
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, member: T) -> bool {
        let number = member.into();
        self.0.contains(number) && Arc::make_mut(&mut self.0).remove(number)
    }

    /// In rising order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = T> {
        self.0.iter().map(T::from)
    }

    /// The members below `end`, in falling order.
    pub fn before(&self, end: T) -> impl Iterator<Item = T> {
        let (mut members, end) = (self.0.iter(), end.into());
        members.advance_back_to(end);
        members.rev().filter(move |number| *number < end).map(T::from)
    }
}

impl<T> BitAnd for &Set<T> {
    type Output = Set<T>;

    fn bitand(self, other: Self) -> Set<T> {
        if self.0.is_subset(&other.0) {
            return Set(self.0.clone(), PhantomData);
        }
        Set::of(&*self.0 & &*other.0)
    }
}

impl<T> Sub for &Set<T> {
    type Output = Set<T>;

    fn sub(self, other: Self) -> Set<T> {
        if !self.overlaps(other) {
            return Set(self.0.clone(), PhantomData);
        }
        Set::of(&*self.0 - &*other.0)
    }
}

impl<T> BitOr for &Set<T> {
    type Output = Set<T>;

    fn bitor(self, other: Self) -> Set<T> {
        let mut both = Set(self.0.clone(), PhantomData);
        both |= other;
        both
    }
}

impl<T> BitOrAssign<&Self> for Set<T> {
    fn bitor_assign(&mut self, other: &Self) {
        if self.is_empty() {
            self.0 = other.0.clone();
        } else if !Arc::ptr_eq(&self.0, &other.0) && !other.0.is_subset(&self.0) {
            *Arc::make_mut(&mut self.0) |= &*other.0;
        }
    }
}

impl<T> SubAssign<&Self> for Set<T> {
    fn sub_assign(&mut self, other: &Self) {
        *self = &*self - other;
    }
}

impl<T> Default for Set<T> {
    fn default() -> Self {
        Self(EMPTY.clone(), PhantomData)
    }
}

impl<T: Into<u64>> FromIterator<T> for Set<T> {
    fn from_iter<I: IntoIterator<Item = T>>(members: I) -> Self {
        Self::of(members.into_iter().map(T::into).collect())
    }
}

impl<T> PartialEq for Set<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || (self.len() == other.len() && self.0.is_subset(&other.0))
    }
}

impl<T> Eq for Set<T> {}

impl<T> Hash for Set<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.iter().collect::<Vec<_>>().hash(hasher);
    }
}

/// It is stored as `[first, last]` pairs, since members are mostly consecutive.
impl<T> Serialize for Set<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut runs: Vec<(u64, u64)> = Vec::new();
        for number in self.0.iter() {
            match runs.last_mut() {
                Some((_, last)) if *last + 1 == number => *last = number,
                _ => runs.push((number, number)),
            }
        }
        to.collect_seq(runs)
    }
}

impl<'de, T> Deserialize<'de> for Set<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let runs = Vec::<(u64, u64)>::deserialize(from)?;
        let numbers = || runs.iter().flat_map(|&(first, last)| first..=last);
        match numbers().nth(MOST_STORED) {
            Some(_) => Err(D::Error::custom("a verdict names too many workers")),
            None => Ok(Self::of(numbers().collect())),
        }
    }
}
