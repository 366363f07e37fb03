//! A handle for each role that needs more of a guard than a program does. Each is also a [`Guard`].
//!
//! [`Guard`]: crate::Guard

mod calls;
mod gateway;
mod hosted;
mod tree;

use std::io;
use std::sync::Arc;

use killcord_proto::base::ticket;
use tokio::task::JoinHandle;

pub use self::calls::{Call, Reserved, counts_any, has_budgets};
pub use self::gateway::{GatewayGuard, Stream};
pub use self::hosted::HostedGuard;
pub use self::tree::{Tree, TreeGuard, TreeOptions};
use crate::error::from_grant;
pub use crate::linux::{Identity, forks};
pub use crate::log::Sink;
pub use crate::nested::NestedGuardListener;
use crate::runtime::Background;
pub use crate::witness::notes::{Doubt, Notes};
use crate::{Action, Error};

pub trait Relabel {
    /// Changes what a verdict says of the action.
    fn relabel(&self, label: &str);
}

impl Relabel for Action {
    fn relabel(&self, label: &str) {
        _ = self.grant.shared().with(|worker| worker.relabel(self.id, label.into()));
    }
}

/// Runs the task on the guards' background thread.
pub fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    Ok(Background::get()?.spawn(task))
}

/// A ticket that any stop on either of the two refuses.
pub fn join_tickets(first: &str, second: &str) -> Result<String, Error> {
    let joined = ticket::decode(first)?.joined_with(&ticket::decode(second)?);
    Ok(ticket::encode(&joined.map_err(from_grant)?))
}

/// The ticket that deriving would have given from `onto`, where from `base` it gave `derived`.
pub fn rebase_ticket(derived: &str, base: &str, onto: &str) -> Result<String, Error> {
    let (base, onto) = (ticket::decode(base)?, ticket::decode(onto)?);
    Ok(ticket::encode(&ticket::decode(derived)?.rebased(&base, &onto).map_err(from_grant)?))
}

/// What this process tells its neighbours, who say goodbye for it if it dies.
pub fn notes() -> Option<Arc<Notes>> {
    Background::get().ok()?.notes
}

pub mod last_goodbye {
    pub use crate::witness::fatal_signals::{Signals, catch_signals, prepare};
    pub use crate::witness::last_goodbye::say_if_asked;
}
