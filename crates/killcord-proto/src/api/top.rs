//! Who has been busy in the last minute.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::Serial;
use crate::base::scope::Scope;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TopQuery {
    /// Counts only the actions that a stop on this scope would cover.
    pub scope: Option<String>,
    /// Counts only the actions of workers with this name.
    pub worker: Option<String>,
    /// How many scopes, and how many workers, to list.
    pub limit: Option<usize>,
}

/// Each list has the busiest first, by `actions` or by `running` if that is more.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Top {
    pub total: Busy,
    /// An action counts under each scope of its grant, and under their parents below the first segment.
    pub scopes: Vec<BusyScope>,
    pub scopes_total: usize,
    /// Beneath each of these scopes, the sum of those that were too quiet to be kept by name.
    pub rest: Vec<BusyScope>,
    pub workers: Vec<BusyWorker>,
    pub workers_total: usize,
    /// Whether some workers' counts are missing, since their controller was not heard or was full.
    pub partial: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Busy {
    /// Begun in the last minute.
    pub actions: u64,
    /// Turned away by a stop in that time.
    pub refused: u64,
    /// Running when a stop came, in that time.
    pub cut: u64,
    pub running: u64,
    /// Actions a second, in the busier of the last two parts of `trend`.
    pub rate: f64,
    /// The actions in each five seconds, the oldest first. The last is still filling.
    pub trend: Vec<u64>,
    /// Whether these figures are not exact.
    pub estimate: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BusyScope {
    pub scope: Scope,
    #[serde(flatten)]
    pub busy: Busy,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BusyWorker {
    pub serial: Serial,
    pub name: String,
    #[serde(flatten)]
    pub busy: Busy,
}
