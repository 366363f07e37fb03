//! The versions of what is stored, and the kinds of record that a worker understands.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::restriction::RestrictionKind;

/// The format of a ledger's rows, in a store and in a backup. A controller reads every format up to
/// its newest, and writes nothing beyond the ledger's own.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(transparent)]
pub struct Format(pub u32);

impl Format {
    pub const FIRST: Self = Self(1);
    /// The first that has archives and late proofs.
    pub const COMPACT: Self = Self(2);
    /// The first that has modes, privileges, stops by name, and what workers report of themselves.
    pub const MODES: Self = Self(2);
    /// The first that has budgets, and remembers which notifications were delivered.
    pub const BUDGETS: Self = Self(2);
    /// The first that has issuers, tokens that go by claims, and what pods declare.
    pub const ISSUERS: Self = Self(2);
    /// The first that has sign-ins, locks, timed pauses, and tokens that expire.
    pub const PEOPLE: Self = Self(2);
    pub const NEWEST: Self = Self(2);

    pub fn is_known(self) -> bool {
        (Self::FIRST..=Self::NEWEST).contains(&self)
    }
}

/// A controller that does not state a format knows only the first.
impl Default for Format {
    fn default() -> Self {
        Self::FIRST
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The kinds of restriction that a worker can obey, and whether it counts budgets. On the wire it is a
/// list of their names, in which those from a newer Killcord are passed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<Name>", into = "Vec<Name>")]
pub struct Understands(u8);

impl Understands {
    pub const ALL: Self = Self::of(&RestrictionKind::ALL).and_budgets();
    const BUDGETS: u8 = 1 << 7;

    pub const fn and_budgets(self) -> Self {
        Self(self.0 | Self::BUDGETS)
    }

    pub fn budgets(self) -> bool {
        self == self.and_budgets()
    }

    pub(crate) fn every_restriction(self) -> bool {
        self.and_budgets() == Self::ALL
    }

    pub const fn of(kinds: &[RestrictionKind]) -> Self {
        match kinds {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << *first as u8 | Self::of(rest).0),
        }
    }

    pub fn includes(self, kind: RestrictionKind) -> bool {
        self.0 & Self::of(&[kind]).0 != 0
    }
}

/// What a worker that says nothing understands. No later kind may ever be added here.
impl Default for Understands {
    fn default() -> Self {
        Self::of(&[RestrictionKind::Stop, RestrictionKind::Pause])
    }
}

/// Every renewal has a list of these, so they are not read as strings.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Name {
    Stop,
    Pause,
    Budget,
    #[serde(other)]
    Newer,
}

impl From<RestrictionKind> for Name {
    fn from(kind: RestrictionKind) -> Self {
        match kind {
            RestrictionKind::Stop => Self::Stop,
            RestrictionKind::Pause => Self::Pause,
        }
    }
}

impl From<Vec<Name>> for Understands {
    fn from(names: Vec<Name>) -> Self {
        let named = RestrictionKind::ALL.into_iter().filter(|&kind| names.contains(&kind.into()));
        let kinds = Self(named.fold(0, |bits, kind| bits | Self::of(&[kind]).0));
        if names.contains(&Name::Budget) { kinds.and_budgets() } else { kinds }
    }
}

impl From<Understands> for Vec<Name> {
    fn from(understands: Understands) -> Self {
        let kinds = RestrictionKind::ALL.into_iter().filter(|kind| understands.includes(*kind));
        kinds.map(Name::from).chain(understands.budgets().then_some(Name::Budget)).collect()
    }
}
