//! Loads that must hold no healthy worker. Each is measured on both stores, at sizes ten times apart.

pub mod crowd;
pub mod flood;
pub mod forget;
pub mod ledger;
pub mod tls;

use std::fmt;

use crate::peers::etcd::Cluster;

#[derive(Clone, Copy, PartialEq)]
enum Store {
    Embedded,
    /// With this many members.
    Etcd(usize),
}

impl Store {
    const BOTH: [Self; 2] = [Self::Embedded, Self::Etcd(1)];

    async fn start(self) -> anyhow::Result<Option<Cluster>> {
        let Self::Etcd(members) = self else { return Ok(None) };
        Cluster::start(members).await.map(Some)
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedded => f.write_str("embedded"),
            Self::Etcd(1) => f.write_str("etcd"),
            Self::Etcd(members) => write!(f, "etcd of {members}"),
        }
    }
}
