//! Modes: how far a worker obeys.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// How far a worker obeys. Each but the first weakens a guarantee, and is meant for a first rollout.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Mode {
    /// It obeys stops and pauses, and is held when its lease runs out.
    #[default]
    Enforce,
    /// It obeys the stops and pauses that it hears of, and works through a lapse.
    FailOpen,
    /// It obeys nothing, and logs and counts what it would have done.
    Observe,
    /// It connects to nothing. For tests and local development.
    Off,
}

impl Mode {
    const ALL: [Self; 4] = [Self::Enforce, Self::FailOpen, Self::Observe, Self::Off];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::FailOpen => "fail-open",
            Self::Observe => "observe",
            Self::Off => "off",
        }
    }

    /// Whether stops and pauses bind the worker.
    pub fn obeys(self) -> bool {
        matches!(self, Self::Enforce | Self::FailOpen)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        super::text::one_of("mode", text, &Self::ALL)
    }
}
