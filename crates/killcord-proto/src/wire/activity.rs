//! A worker's account of its last minute, which rides on a renewal or on its goodbye.
//!
//! Each is whole in itself and replaces the one before. So a repeat changes nothing, a lost one is
//! made good by the next, and a controller that has just started knows the whole minute.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::base::tally::{Effects, Row};
use crate::base::{is_default, limits};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Report {
    /// How much of the present slot has passed.
    pub slot_ms: u64,
    /// Their keys leave out the worker's own scopes.
    pub rows: Vec<Row>,
    /// Since the worker started.
    #[serde(skip_serializing_if = "is_default")]
    pub stops: Effects,
}

/// Kept as JSON until somebody asks, since most are replaced unread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EncodedReport(Arc<str>);

impl EncodedReport {
    pub(crate) fn within_limit(json: &str) -> Option<Self> {
        (json.len() <= limits::ACTIVITY_BYTES).then(|| Self(json.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// One that cannot be read counts nothing. It is no reason to hold its worker.
    pub(crate) fn read(&self) -> Report {
        serde_json::from_str(&self.0).unwrap_or_default()
    }
}
