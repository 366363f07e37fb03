//! Finds the workers above or beneath a scope, in one step for each of its segments.

use std::sync::Arc;

use imbl::OrdMap;

use crate::base::ids::Serial;
use crate::base::scope::Scope;
use crate::base::set::Serials;
use crate::base::spec::Spec;

/// Most scopes are one worker's own, and a bitmap for each would take more than the rest of its entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Workers {
    #[default]
    None,
    One(Serial),
    Many(Serials),
}

impl Workers {
    fn set(&mut self, serial: Serial, is_member: bool) {
        match (&mut *self, is_member) {
            (Self::None, true) => *self = Self::One(serial),
            (Self::One(only), true) if *only != serial => {
                *self = Self::Many([*only, serial].into_iter().collect())
            }
            (Self::One(only), false) if *only == serial => *self = Self::None,
            (Self::Many(many), true) => _ = many.insert(serial),
            (Self::Many(many), false) => _ = many.remove(serial),
            _ => {}
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::None => 0,
            Self::One(_) => 1,
            Self::Many(many) => many.len(),
        }
    }

    fn add_to(&self, all: &mut Serials) {
        match self {
            Self::None => {}
            Self::One(only) => _ = all.insert(*only),
            Self::Many(many) => *all |= many,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Node {
    /// Those that have or watch exactly this scope.
    at: Workers,
    /// Those that have or watch this scope or one beneath it.
    within: Workers,
    /// Those whose own scope is this or one beneath it.
    own_within: Workers,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct ScopeIndex(OrdMap<Arc<str>, Node>);

impl ScopeIndex {
    /// Adds or removes a worker. No empty node stays, so what comes and goes does not grow the index.
    pub fn set(&mut self, serial: Serial, spec: &Spec, is_member: bool) {
        for (number, scope) in spec.interests().enumerate() {
            for above in scope.covering() {
                let node = self.0.entry(above.into()).or_default();
                node.within.set(serial, is_member);
                if above == scope.as_str() {
                    node.at.set(serial, is_member);
                }
                if number < spec.scopes.len() {
                    node.own_within.set(serial, is_member);
                }
                if node.within.len() == 0 {
                    self.0.remove(above);
                }
            }
        }
    }

    pub fn overlapping(&self, scope: &Scope) -> Serials {
        let mut all = Serials::default();
        for above in scope.covering() {
            match self.0.get(above) {
                Some(node) if above == scope.as_str() => node.within.add_to(&mut all),
                Some(node) => node.at.add_to(&mut all),
                None => break,
            }
        }
        all
    }

    pub fn count_within(&self, scope: &Scope) -> usize {
        self.0.get(scope.as_str()).map_or(0, |node| node.own_within.len())
    }

    /// Every scope at or above a worker's, with whether some worker has or watches exactly that one.
    pub fn scopes(&self) -> impl Iterator<Item = (&str, bool)> {
        self.0.iter().map(|(scope, node)| (&**scope, node.at.len() > 0))
    }
}
