//! Why work may not start.

use std::sync::Arc;
use std::time::Duration;

use crate::base::budget::Shortage;
use crate::base::ids::Epoch;
use crate::base::scope::Scope;
use crate::base::text::Plain;
use crate::base::time::format_duration;

/// Why a grant does not pass.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// A stop covers the grant. It will never pass again, even after a resume.
    #[error("stopped at epoch {epoch}, on {scope}{}", because(.reason))]
    #[non_exhaustive]
    Stopped { epoch: Epoch, scope: Scope, reason: Arc<str> },
    /// A pause is in force. The grant passes again after the resume.
    #[error("paused at epoch {epoch}, on {scope}{}", because(.reason))]
    #[non_exhaustive]
    Paused { epoch: Epoch, scope: Scope, reason: Arc<str> },
    /// No controller has been heard for a lease. The grant passes again if the next renewal shows
    /// no stop.
    #[error("{}", lapse(*.overdue))]
    #[non_exhaustive]
    Lapsed { overdue: Duration },
    /// A budget has no allowance for the action. It may begin once there is one.
    #[error("the budget `{name}` {}", short_of(.scope, *.shortage))]
    #[non_exhaustive]
    Budget {
        name: Arc<str>,
        scope: Scope,
        /// None while a controller is being asked.
        #[doc(hidden)]
        shortage: Option<Shortage>,
        #[doc(hidden)]
        is_brief: bool,
    },
    /// The grant or ticket comes from another Killcord, or from before a recovery.
    #[error("the grant or ticket belongs to another ledger")]
    OtherLedger,
    /// The ticket names an epoch that the ledger has not reached.
    #[error("the ticket is from epoch {ticket}, but the ledger ends at {known}")]
    #[non_exhaustive]
    Ahead { ticket: Epoch, known: Epoch },
    /// At a gateway: the agent's token is unknown, or has been revoked.
    #[error("the key is not a valid agent token here")]
    #[doc(hidden)]
    UnknownAgent,
    /// The guard was closed, or belongs to the process that this one was forked from.
    #[error("the guard is closed")]
    Closed,
}

impl Refusal {
    /// Held until a controller is heard from, though no lease has run out.
    #[doc(hidden)]
    pub fn unconfirmed() -> Self {
        Self::Lapsed { overdue: Duration::ZERO }
    }

    /// Whether an allowance is on its way, so that even a caller who waits for no hold should wait.
    #[doc(hidden)]
    pub fn is_brief(&self) -> bool {
        matches!(self, Self::Budget { is_brief: true, .. })
    }

    /// Whether the work is only held, by a pause, a lapse or a budget, so that waiting may help.
    pub fn is_held(&self) -> bool {
        matches!(self, Self::Paused { .. } | Self::Lapsed { .. } | Self::Budget { .. })
    }
}

fn lapse(overdue: Duration) -> String {
    match overdue {
        Duration::ZERO => "waiting to hear from a controller".into(),
        _ => format!("the lease ran out {} ago", format_duration(overdue)),
    }
}

fn short_of(scope: &Scope, shortage: Option<Shortage>) -> String {
    match shortage {
        None => format!("has yet to give this worker an allowance for {scope}"),
        Some(Shortage::Spent) => format!("has too little left for {scope} in this window"),
        Some(Shortage::TiedUp) => {
            format!(
                "has the rest for {scope} tied up in running calls, or at workers that hold it or have died"
            )
        }
        Some(Shortage::LostHistory) => "is held until it is reset, since history was lost".into(),
    }
}

fn because(reason: &str) -> String {
    if reason.is_empty() { String::new() } else { format!(": {}", Plain(reason)) }
}

/// Why a grant could not be made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrantError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(
        "this worker would not hear of a stop on `{0}`; connect with that scope, or watch a root above it"
    )]
    Unwatched(Scope),
    #[error("a grant holds at most {} scopes", crate::base::limits::SCOPES_PER_LIST)]
    TooManyScopes,
}
