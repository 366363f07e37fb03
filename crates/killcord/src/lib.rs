//! The guard that lets an operator stop a worker, and prove that it has stopped.
//!
//! ```no_run
//! # async fn send_email() {}
//! # async fn agent() -> Result<(), killcord::Error> {
//! let guard = killcord::Guard::builder("prod/billing/agent-7").watch("tools").connect().await?;
//! let grant = guard.grant()?; // one for each unit of work
//!
//! let email = grant.derive("tools/email")?;
//! let action = loop {
//!     email.allowed().await?; // waits out a pause, a lapse or a budget, and fails on a stop
//!     match email.begin("send-email") {
//!         Err(refusal) if refusal.is_held() => continue, // a pause came between the two
//!         begun => break begun?,
//!     }
//! };
//! tokio::select! {
//!     () = send_email() => {}
//!     refusal = action.cancelled() => return Err(refusal.into()),
//! }
//! drop(action);
//! guard.close().await;
//! # Ok(())
//! # }
//! ```
//!
//! Guards renew their leases on one background thread of their own, so a busy or blocked host
//! causes no lapse. The futures here run on any executor, and each has a `_blocking` twin.

pub use killcord_guard::{Action, Builder, Error, Grant, Guard};
pub use killcord_proto::base::ids::Epoch;
pub use killcord_proto::base::mode::Mode;
pub use killcord_proto::base::refusal::Refusal;
pub use killcord_proto::base::scope::{Scope, ScopeError};
pub use killcord_proto::base::ticket::TicketError;
pub use killcord_proto::worker::Observed;

/// Connects a worker with one scope, taking everything else from the environment.
///
/// [`Guard::builder`] has the options.
pub async fn connect(scope: &str) -> Result<Guard, Error> {
    Guard::builder(scope).connect().await
}

/// [`connect`] for code without an async runtime.
pub fn connect_blocking(scope: &str) -> Result<Guard, Error> {
    Guard::builder(scope).connect_blocking()
}
