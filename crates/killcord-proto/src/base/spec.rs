//! What a worker declares when it joins.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::ids::Digest;
use crate::base::mode::Mode;
use crate::base::scope::Scope;
use crate::base::time::format_duration;
use crate::base::{is_default, limits, text};

/// None of it changes for the life of the entry.
///
/// An unknown field is refused in the store. In a join it never gets here, since it is flattened.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub name: String,
    /// All the worker's grants carry these.
    pub scopes: Vec<Scope>,
    /// Roots under which a grant may add scopes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub watch: Vec<Scope>,
    pub lease_ms: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub grace_ms: u64,
    /// How a supervisor holds its tree. Only shown, never relied on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub containment: Option<String>,
    /// The hash of the credential that a supervisor gives its tree. A pod's is of no credential.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tree_secret_hash: Option<Digest>,
    /// It acts for agents, and so is told of their tokens. It needs no scope of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gateway: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Mode,
    /// About how long a hold may last before something else, such as a probe, kills the work.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hold_limit_ms: Option<u64>,
}

impl Spec {
    pub fn lease(&self) -> Duration {
        Duration::from_millis(self.lease_ms)
    }

    pub fn grace(&self) -> Duration {
        Duration::from_millis(self.grace_ms)
    }

    /// How long the worker may go on after asking for a lease, by its own clock.
    pub fn authority(&self) -> Duration {
        self.lease() + self.grace()
    }

    pub fn interests(&self) -> impl Iterator<Item = &Scope> {
        self.scopes.iter().chain(&self.watch)
    }

    pub fn is_concerned_by(&self, scope: &Scope) -> bool {
        self.interests().any(|own| own.overlaps(scope))
    }

    /// Whether this is a gateway that may act for an agent with these scopes.
    pub fn serves_agent(&self, scopes: &[Scope]) -> bool {
        self.gateway && scopes.iter().all(|scope| self.interests().any(|own| own.covers(scope)))
    }

    pub fn validate(&self, max_lease: Duration) -> Result<(), String> {
        for label in [&self.name].into_iter().chain(&self.containment) {
            if text::name("worker's name or containment", label)? != *label {
                return Err("a worker's name or containment has white space around it".into());
            }
        }
        let placed = !self.scopes.is_empty() || (self.gateway && !self.watch.is_empty());
        if !placed || self.scopes.iter().any(Scope::is_root) {
            return Err("a worker needs at least one scope, and the root is not one".into());
        }
        if self.scopes.len().max(self.watch.len()) > limits::SCOPES_PER_LIST {
            let most = limits::SCOPES_PER_LIST;
            return Err(format!("a worker has at most {most} scopes, and watches at most {most}"));
        }
        if self.lease() < limits::SHORTEST_LEASE {
            return Err(format!("a lease is at least {}", format_duration(limits::SHORTEST_LEASE)));
        }
        self.require_within(max_lease)
    }

    /// The only part of [`Spec::validate`] that can cease to hold, when a controller's options change.
    pub(crate) fn require_within(&self, max_lease: Duration) -> Result<(), String> {
        if self.authority() > max_lease {
            return Err(format!(
                "the lease and grace add up to {}, above the controller's --max-lease of {}",
                format_duration(self.authority()),
                format_duration(max_lease)
            ));
        }
        Ok(())
    }
}
