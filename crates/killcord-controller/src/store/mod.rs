//! What a controller needs from a store. Several controllers may share one.

mod disk;
mod embedded;
pub mod etcd;
mod folder;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use killcord_proto::base::ids::Revision;
use killcord_proto::store::damage::Damage;
use killcord_proto::store::rows::{Write, Written};
use killcord_proto::store::state::State;

pub use self::embedded::Embedded;
pub use self::folder::{Folder, FolderError, write_private};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// The store did not answer, or could not take a write. Trying again may help.
    #[error("{0}")]
    Unavailable(String),
    /// It answered, with something that must not be acted on.
    #[error("the stored ledger cannot be used: {0}")]
    Damaged(Damage),
    /// A key that the ledger needs is not there.
    #[error("{0}")]
    Missing(String),
    #[error("etcd has been rolled back")]
    RolledBack,
    #[error("this controller is reloading the ledger from etcd")]
    Reloading,
    /// The options that name the store cannot be used.
    #[error("{0}")]
    Options(String),
}

// With `#[from]` the damage would also be the error's source, and so be printed twice.
impl From<Damage> for StoreError {
    fn from(damage: Damage) -> Self {
        Self::Damaged(damage)
    }
}

pub enum Followed {
    Write(Arc<Write>),
    /// In place of writes that are no longer there to be read, or that the store has lost.
    Whole {
        state: Box<State>,
        rolled_back: bool,
    },
}

/// How full a store with a quota is, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub used: f64,
    pub quota: f64,
}

impl Space {
    pub fn share_used(self) -> f64 {
        self.used / self.quota
    }

    /// Half leaves room for a burst, and for the days that an operator may take.
    pub fn warning(self) -> Option<String> {
        (self.share_used() >= 0.5).then(|| {
            format!(
                "etcd has used {:.0}% of its quota of {:.0} MiB, and the fleet is held once it is full. \
                 Compact and defragment it, or raise its --quota-backend-bytes",
                self.share_used() * 100.0,
                self.quota / f64::from(1 << 20)
            )
        })
    }
}

pub trait Store: Send + Sync {
    /// Makes the write durable, if the store is at the revision just before it. It may block the
    /// thread that polls it, which spares a stop two changes of thread.
    fn write(&self, write: Arc<Write>) -> BoxFuture<'_, Written>;

    /// A revision no older than any write that was committed before this call. It fails, with the
    /// cause, unless the store could take a write.
    fn barrier(&self) -> BoxFuture<'_, Result<Revision, StoreError>>;

    /// A whole barrier, if it can succeed without waiting for anything.
    fn barrier_at_once(&self) -> Option<Revision> {
        None
    }

    /// The next committed write. Together with those that `write` reported as committed, these
    /// leave no revision out and are in order. It may repeat one.
    fn follow(&self) -> BoxFuture<'_, Followed>;

    /// As it was last seen, if the store has a quota and says what it is.
    fn space(&self) -> Option<Space> {
        None
    }

    /// The way to the other controllers, if there can be any.
    fn channel(&self) -> Option<&dyn Channel> {
        None
    }

    /// Background work, polled for as long as the store is in use.
    fn maintain(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }
}

/// Carries messages between controllers. It keeps none, and may lose any.
pub trait Channel: Send + Sync {
    fn send(&self, message: Vec<u8>) -> BoxFuture<'_, ()>;

    /// Hears this controller's own as well. It never completes.
    fn listen<'a>(&'a self, hear: &'a (dyn Fn(&[u8]) + Sync)) -> BoxFuture<'a, ()>;
}

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("rows are plain data")
}

#[cfg(test)]
mod faulty_disk;
