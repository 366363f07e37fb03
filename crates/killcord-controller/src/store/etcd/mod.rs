//! The store that any number of controllers share.

mod channel;
mod checkpoint;
mod cluster;
mod follower;
mod layout;
pub mod messages;
mod space;

use std::sync::Arc;

use killcord_proto::base::ids::Revision;
use killcord_proto::store::replica::Position;
use killcord_proto::store::rows::Snapshot;
use killcord_proto::store::state::State;

use self::cluster::Cluster;
pub use self::cluster::Options;
pub use self::follower::Follower;
use self::layout::{Layout, decode};
use self::messages::{Txn, get};
use super::StoreError;

/// One key prefix on one cluster.
pub struct Etcd(Arc<Layout>);

impl Etcd {
    /// Connects only when it is first used. It needs a Tokio runtime.
    pub fn new(options: &Options) -> Result<Self, StoreError> {
        let prefix = options.prefix.trim().trim_end_matches('/');
        if prefix.is_empty() {
            return Err(StoreError::Options("--etcd-prefix is empty; is a variable unset?".into()));
        }
        Ok(Self(Arc::new(Layout { cluster: Cluster::new(options)?, prefix: prefix.into() })))
    }

    /// Tells this place from any other, whatever URLs reach it.
    pub async fn name(&self) -> Result<String, StoreError> {
        let read = self.0.cluster.txn(Txn::of([get(self.0.key("head"))])).await?;
        Ok(format!("{} on etcd cluster {:x}", self.0.prefix, read.header.cluster_id))
    }

    pub async fn is_new(&self) -> Result<bool, StoreError> {
        let (head, log) = self.0.page(Revision(0), 0).await?;
        Ok(head.is_none() && log.is_empty() && self.0.load().await?.is_none())
    }

    /// `None` if the prefix holds no ledger.
    pub async fn open(&self) -> Result<Option<(Follower, State)>, StoreError> {
        let Some((snapshot, position)) = self.0.load().await? else { return Ok(None) };
        let state = State::load(snapshot)?;
        Ok(Some((Follower::new(self.0.clone(), position), state)))
    }

    /// Puts a whole ledger in place, unless the prefix holds one. Returns whether it did.
    pub async fn create(&self, state: &State) -> Result<bool, StoreError> {
        self.0.install(state.snapshot(), None).await
    }

    /// Puts a whole ledger in place of whatever is there, and running controllers reload it.
    pub async fn replace(&self, state: &State) -> Result<(), StoreError> {
        for _ in 0..10 {
            let head = self.0.cluster.txn(Txn::of([get(self.0.key("head"))])).await?.take_value(0);
            let present = head
                .as_deref()
                .and_then(|head| decode::<Position>(head).ok())
                .map_or(Revision(0), |head| head.revision);
            // Past what is there, or those controllers would take it for a rollback.
            let snapshot =
                Snapshot { revision: present.max(state.revision).next(), ..state.snapshot() };
            if self.0.install(snapshot, head).await? {
                return Ok(());
            }
        }
        Err(StoreError::Unavailable(
            "controllers keep writing to etcd; shut them down first".into(),
        ))
    }
}
