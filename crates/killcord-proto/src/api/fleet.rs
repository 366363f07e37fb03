//! The fleet as a tree of scopes, and what a stop would hit.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Near;
use crate::base::ids::Serial;
use crate::base::mode::Mode;
use crate::base::restriction::RestrictionKind;
use crate::base::scope::Scope;
use crate::store::roster::Presence;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct FleetQuery {
    /// The scopes whose branches are wanted, separated by commas. The root's always are.
    pub open: Option<String>,
    /// Keeps the workers with this text in their name or in a scope.
    pub find: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Fleet {
    /// The root first, and each branch after its parent.
    pub branches: Vec<Branch>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Branch {
    pub scope: Scope,
    /// With a scope of their own at or beneath this one.
    pub workers: usize,
    /// Those among them whose entries are closed or lost.
    pub silent: usize,
    pub is_leaf: bool,
    /// Its branches that are left out, past the limit.
    pub omitted: usize,
    /// What is in force at or above it.
    pub held_by: Option<RestrictionKind>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PreviewQuery {
    pub scope: Option<String>,
    pub all: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<String>,
}

/// The totals are whole, and the lists hold the first of them.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Preview {
    pub scope: Scope,
    /// All of their work would be stopped.
    pub workers: Vec<Hit>,
    pub workers_total: usize,
    /// They would be asked, and would stop only their work under this scope.
    pub watchers: Vec<Hit>,
    pub watchers_total: usize,
    /// How many of all those only observe, and how many fail open.
    #[serde(default)]
    pub observers: usize,
    #[serde(default)]
    pub failing_open: usize,
    /// The agents' tokens that gateways would refuse.
    pub agents: Vec<Arc<str>>,
    pub agents_total: usize,
    /// A rule would make it take two people to lift.
    #[serde(default)]
    pub locked: bool,
    /// What may have been meant, if no worker's own scope and no agent is covered.
    pub near: Option<Near>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Hit {
    pub serial: Serial,
    pub name: String,
    pub scopes: Vec<Scope>,
    pub presence: Presence,
    #[serde(default)]
    pub mode: Mode,
    /// About how long it can be held before something else, such as a probe, kills it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_limit_ms: Option<u64>,
}
