//! The id of a stop that an alert placed, and which alerts it stands for.

use std::fmt;
use std::time::Duration;

use crate::base::ids::Digest;
use crate::base::time::{WallTime, millis};

const PREFIX: &str = "alert-";
const HASH_DIGITS: usize = 32;

/// One firing of one alert. As an id it reads `alert-LABELS-START`, with a hash of the labels and the
/// start in milliseconds since 1970.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Firing {
    /// The id without its start, which all the firings of this alert share.
    pub(crate) alert: String,
    started: WallTime,
}

impl Firing {
    pub fn new(labels: Digest, started: WallTime) -> Self {
        Self { alert: format!("{PREFIX}{}", &labels.to_string()[..HASH_DIGITS]), started }
    }

    pub(crate) fn from_id(id: &str) -> Option<Self> {
        let (hash, start) = id.strip_prefix(PREFIX)?.split_once('-')?;
        let started = WallTime::from_unix(Duration::from_millis(start.parse().ok()?));
        (hash.len() == HASH_DIGITS).then(|| Self { alert: format!("{PREFIX}{hash}"), started })
    }

    /// Rule 4: two Prometheus servers see one firing begin at different times, and Alertmanager moves
    /// its start back to the earlier. A new firing starts later. A start that lay in the future when
    /// it was recorded must not swallow the firings before it.
    pub(super) fn repeats(&self, last: &Self, recorded_at: WallTime) -> bool {
        self.alert == last.alert && self.started <= last.started.min(recorded_at)
    }
}

impl fmt::Display for Firing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.alert, millis(self.started.since(WallTime::default())))
    }
}
