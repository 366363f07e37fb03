//! Stops and pauses that go by a worker's name.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::scope::Scope;
use crate::base::spec::Spec;
use crate::base::{is_default, limits, text};

/// Whom such a record is for. It is filed under [`Scope::of_worker`], which no ticket carries.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct Named {
    pub name: Arc<str>,
    /// The scopes of its sender's token, if that had any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub within: Vec<Scope>,
}

impl Named {
    /// It reaches only workers whose work its sender could have stopped whole, by scope.
    pub(crate) fn reaches(&self, spec: &Spec) -> bool {
        let is_within = |scope: &Scope| {
            self.within.is_empty() || self.within.iter().any(|own| own.covers(scope))
        };
        let may_stop = spec.scopes.iter().any(is_within) || spec.interests().all(is_within);
        may_stop && names_of(&spec.name).any(|name| name.eq_ignore_ascii_case(&self.name))
    }

    /// A token must reach all of these to lift it, and see one of them to be shown it.
    pub(crate) fn audience(&self) -> Vec<Scope> {
        if self.within.is_empty() { vec![Scope::root()] } else { self.within.clone() }
    }
}

/// A worker's own name, and those of the workers that it was forked from. A fork adds `:PID` to its
/// parent's name, and a spawned process of a pool adds `:spawned`.
pub(crate) fn names_of(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| {
        let (parent, added) = name.rsplit_once(':')?;
        (added == "spawned" || added.parse::<u32>().is_ok()).then_some(parent)
    })
}

/// Reads the name in such a command, as people type it.
pub fn parse(typed: &str) -> Result<String, String> {
    let name = text::name("worker's name", typed)?;
    if name.len() > limits::STOPPED_NAME_BYTES {
        let most = limits::STOPPED_NAME_BYTES;
        return Err(format!("a stop by name takes a name of at most {most} bytes; use a scope"));
    }
    Ok(name)
}
