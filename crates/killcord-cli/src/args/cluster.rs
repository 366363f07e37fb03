//! The arguments of what runs in a Kubernetes cluster. The chart gives them all.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use killcord_kubernetes::node::SHORTEST_LEASE;
use killcord_proto::base::time::format_duration;
use killcord_proto::store::issuers;

#[derive(Args)]
pub struct Node {
    /// The cluster's name in scopes
    #[arg(long, value_name = "NAME", value_parser = issuers::name)]
    pub cluster: String,
    /// The node that it runs on
    #[arg(long, value_name = "NAME")]
    pub node: String,
    /// The UID of its own pod
    #[arg(long, value_name = "UID")]
    pub pod: String,
    /// How long a pod may run without word from a controller
    #[arg(long, value_name = "D", default_value = "5s", value_parser = lease)]
    pub lease: Duration,
    /// It takes connections here once it can reach the API server and a controller
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:7119")]
    pub ready_listen: SocketAddr,
}

/// The chart's own parts, which are no interface for anybody else.
#[derive(Subcommand)]
pub enum Cluster {
    Gate,
    Keep,
    Release,
    Trust {
        #[arg(value_parser = issuers::name)]
        cluster: String,
        agents: String,
    },
    Admit {
        listen: SocketAddr,
        tls_cert: PathBuf,
        tls_key: PathBuf,
        image: String,
    },
}

fn lease(typed: &str) -> Result<Duration, String> {
    let lease = Some(super::lease(typed)?).filter(|lease| *lease >= SHORTEST_LEASE);
    lease.ok_or_else(|| format!("a pod's lease is at least {}", format_duration(SHORTEST_LEASE)))
}
