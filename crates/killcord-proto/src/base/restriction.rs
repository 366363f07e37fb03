//! Stops and pauses: the records that restrict work.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::Epoch;
use crate::base::is_default;
use crate::base::refusal::Refusal;
use crate::base::scope::Scope;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "HoldKind")]
pub enum RestrictionKind {
    Stop,
    Pause,
}

impl RestrictionKind {
    pub const ALL: [Self; 2] = [Self::Stop, Self::Pause];
}

impl fmt::Display for RestrictionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stop => "stop",
            Self::Pause => "pause",
        })
    }
}

/// A stop or a pause.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Restriction {
    pub epoch: Epoch,
    pub kind: RestrictionKind,
    pub scope: Scope,
    pub reason: Arc<str>,
    #[serde(rename = "now", default, skip_serializing_if = "is_default")]
    pub skip_grace: bool,
    /// Set if it goes by a worker's name. It then covers all that such a worker does, and no ticket.
    /// On the wire `scope` is one of that worker's own, so that an older guard obeys it too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub worker: Option<Arc<str>>,
}

impl Restriction {
    pub(crate) fn filed_under(&self) -> Scope {
        self.worker.as_deref().map_or_else(|| self.scope.clone(), Scope::of_worker)
    }

    pub(crate) fn refusal(&self) -> Refusal {
        let (epoch, scope, reason) = (self.epoch, self.filed_under(), self.reason.clone());
        match self.kind {
            RestrictionKind::Stop => Refusal::Stopped { epoch, scope, reason },
            RestrictionKind::Pause => Refusal::Paused { epoch, scope, reason },
        }
    }
}
