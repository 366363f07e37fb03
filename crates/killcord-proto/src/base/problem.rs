//! Why a controller turned something down, on the API or on the stream.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Invalid,
    Unauthorized,
    Forbidden,
    NotFound,
    Conflict,
    TooLarge,
    /// A count or a queue is at its limit.
    Limit,
    /// This controller cannot reach or write its store. A command may or may not have committed.
    Unavailable,
    /// History was lost, and an admin must recover.
    Halted,
    /// A stop refuses the ticket that was asked for.
    Stopped,
    /// A resume is refused, since it takes two people and this cannot count as one of them.
    Locked,
    /// A resume has lifted nothing, and waits for a second person.
    Waiting,
    /// On the stream: the roster has no such entry, so the worker joins under a new id.
    UnknownEntry,
    /// On the stream: the worker's head is from some other Killcord.
    OtherLedger,
    /// On the stream: the worker's ledger has a successor.
    LedgerRetired,
    /// A code from a newer controller.
    #[serde(other)]
    Unknown,
}

impl Code {
    /// Whether a renewal was refused for something about the worker, which waiting will not mend.
    pub fn denies_the_worker(self) -> bool {
        matches!(self, Self::Unauthorized | Self::Forbidden | Self::Invalid | Self::Limit)
    }

    /// A halt is stored, so every controller repeats it.
    pub(crate) fn another_controller_may_serve(self) -> bool {
        !self.denies_the_worker() && self != Self::Halted
    }

    pub fn because(self, message: impl ToString) -> Problem {
        Problem { code: self, message: message.to_string() }
    }
}

#[derive(
    Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema, thiserror::Error,
)]
#[error("{}", crate::base::text::Plain(.message))]
pub struct Problem {
    pub code: Code,
    pub message: String,
}
