//! The commands that serve, move or rebuild a ledger.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use killcord_proto::base::limits;
use killcord_proto::base::time::parse_duration;

use super::{Consent, TlsArgs, lease};

#[derive(Args)]
pub struct EtcdArgs {
    /// Keep the ledger on this etcd cluster, which any number of controllers can share
    #[arg(long, value_name = "URL,URL,...", value_delimiter = ',')]
    pub etcd: Vec<String>,
    /// What all its keys begin with
    #[arg(long, value_name = "PREFIX", default_value = "/killcord", requires = "etcd")]
    pub etcd_prefix: String,
    /// The authority that signed etcd's certificates [default: the system's]
    #[arg(long, value_name = "FILE", requires = "etcd")]
    pub etcd_ca: Option<PathBuf>,
    /// A client certificate to show etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    pub etcd_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
    /// The user to log in to etcd as
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    pub etcd_user: Option<String>,
    /// Holds that user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    pub etcd_password_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct StoreArgs {
    /// The embedded store's folder [default: ~/.local/share/killcord/data]
    #[arg(long, value_name = "DIR", conflicts_with = "etcd")]
    pub data: Option<PathBuf>,
    #[command(flatten)]
    pub etcd: EtcdArgs,
}

#[derive(Args)]
#[command(mut_arg("etcd", |etcd| etcd.required(true)))]
pub struct Migrate {
    /// The folder to retire [default: ~/.local/share/killcord/data]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    #[command(flatten)]
    pub etcd: EtcdArgs,
}

#[derive(Args)]
pub struct MaxLease {
    /// The most that a worker's lease and grace may add up to
    #[arg(long, value_name = "D", default_value = "60s", value_parser = lease)]
    pub max_lease: Duration,
}

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    pub store: StoreArgs,
    #[command(flatten)]
    pub max_lease: MaxLease,
    /// The one port for the API and the workers
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7117")]
    pub listen: String,
    #[command(flatten)]
    pub tls: TlsArgs,
    /// How long later stops go on waiting for a lapsed worker
    #[arg(long, value_name = "D", default_value = "1h", value_parser = parse_duration)]
    pub forget_after: Duration,
    /// How many workers one token may have, not counting the lapsed
    #[arg(long, value_name = "N", default_value_t = limits::DEFAULT_ENTRIES_PER_TOKEN)]
    pub workers_per_token: usize,
    /// A TOML file that says whom to tell of stops, trips and resumes
    #[arg(long, value_name = "FILE")]
    pub notify: Option<PathBuf>,
}

#[derive(Args)]
pub struct NeverFailOpen {
    /// Give your word that no worker has ever had the mode fail-open, so that time can fence the old ones
    #[arg(long)]
    pub never_fail_open: bool,
}

#[derive(Args)]
pub struct Restore {
    /// A file from `killcord backup`
    pub file: PathBuf,
    #[command(flatten)]
    pub store: StoreArgs,
    #[command(flatten)]
    pub max_lease: MaxLease,
    #[command(flatten)]
    pub word: NeverFailOpen,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
pub struct Recover {
    /// Recover although no worker has yet shown that history was lost
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub word: NeverFailOpen,
    #[command(flatten)]
    pub consent: Consent,
}
