//! What can go wrong, apart from being refused.

use killcord_net::settings::SettingError;
use killcord_proto::base::refusal::{GrantError, Refusal};
use killcord_proto::base::scope::{Scope, ScopeError};
use killcord_proto::base::text::Plain;
use killcord_proto::base::ticket::TicketError;

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A stop, a pause, a lapse or a budget.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Scope(#[from] ScopeError),
    #[error(transparent)]
    Ticket(#[from] TicketError),
    /// The scope lies outside those that the guard named or watches.
    #[error("{}", GrantError::Unwatched(.0.clone()))]
    Unwatched(Scope),
    /// An option or an environment variable cannot be used, or a limit was passed.
    #[error("{}", Plain(.0))]
    Invalid(String),
    /// A controller turned the worker away: its token, its scopes or its lease.
    #[error("{}", Plain(.0))]
    Denied(String),
    /// No controller gave a lease in time.
    #[error("{}", Plain(.0))]
    Unreachable(String),
}

/// Not a `From`, which would put the protocol crate's type into this crate's interface.
pub(crate) fn from_grant(error: GrantError) -> Error {
    match error {
        GrantError::Refused(refusal) => Error::Refused(refusal),
        GrantError::Unwatched(scope) => Error::Unwatched(scope),
        GrantError::TooManyScopes => Error::Invalid(error.to_string()),
    }
}

pub(crate) fn from_setting(SettingError(why): SettingError) -> Error {
    Error::Invalid(why)
}
