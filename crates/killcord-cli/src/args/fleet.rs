//! The commands with which an operator stops a fleet and looks at it.

use std::ffi::OsString;
use std::time::Duration;

use clap::{ArgGroup, Args};
use killcord::Scope;
use killcord_proto::base::time::parse_duration;
use killcord_proto::base::{limits, named, text};

use super::{Consent, number};

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["scope", "all", "worker"])))]
pub struct Restrict {
    /// Covers this scope and all beneath it
    #[arg(value_parser = Scope::parse)]
    pub scope: Option<Scope>,
    /// Covers everything
    #[arg(long)]
    pub all: bool,
    /// Covers the workers of this name, with their forks and restarts, and voids no ticket
    #[arg(long, value_name = "NAME", value_parser = named::parse)]
    pub worker: Option<String>,
    /// For the log and the workers
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<OsString>,
    /// Makes a repeat of this command harmless [default: random]
    #[arg(long, value_name = "KEY", value_parser = |typed: &str| text::name("id", typed))]
    pub id: Option<String>,
    /// Make it take two people to lift
    #[arg(long)]
    pub lock: bool,
    /// How long to wait for the verdict [default: until the leases have ended]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// Exit 0 even if nothing matched
    #[arg(long)]
    pub allow_unmatched: bool,
    /// While no controller can take it, go on trying until it is committed
    #[arg(long)]
    pub keep_trying: bool,
    /// List who and what it would reach, and write nothing
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["scope", "all"])))]
pub struct Drill {
    /// Asks the workers that a stop on this scope would
    #[arg(value_parser = Scope::parse)]
    pub scope: Option<Scope>,
    /// Asks every worker
    #[arg(long)]
    pub all: bool,
    /// For the log
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<OsString>,
    /// How long to wait for answers [default: until the leases have ended]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["scope", "all", "worker", "epoch"])))]
pub struct Resume {
    /// Lifts what was placed on exactly this scope
    #[arg(value_parser = Scope::parse)]
    pub scope: Option<Scope>,
    /// Lifts what was placed with --all
    #[arg(long)]
    pub all: bool,
    /// Lifts what was placed with --worker
    #[arg(long, value_name = "NAME", value_parser = named::parse)]
    pub worker: Option<String>,
    /// Lifts this one stop or pause
    #[arg(long, value_name = "N", value_parser = number)]
    pub epoch: Option<u64>,
    /// As an admin, lift alone what takes two people; the log says so
    #[arg(long = "override", requires = "reason")]
    pub overrides: bool,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["workers", "lost"])))]
pub struct Forget {
    /// Each worker's name, or its number as `status` shows it, such as '#12'
    pub workers: Vec<String>,
    /// Every lapsed worker, or those with a scope of their own at or beneath this one. It skips those that fail open or have work elsewhere
    #[arg(long, value_name = "SCOPE", value_parser = Scope::parse, conflicts_with = "epoch")]
    pub lost: Option<Option<Scope>>,
    /// Also look among the workers that this stop's verdict names, after --forget-after has passed
    #[arg(long, value_name = "N", value_parser = number)]
    pub epoch: Option<u64>,
    #[command(flatten)]
    pub consent: Consent,
}

#[derive(Args)]
pub struct Top {
    /// Count only the work in this scope, to see one tenant's tools, say
    pub scope: Option<Scope>,
    /// How many scopes, and how many workers, to show [default: 10, or 100 with --json]
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
}

#[derive(Args)]
pub struct Status {
    /// Show only what concerns this scope, or the worker with this name
    #[arg(value_name = "SCOPE | WORKER")]
    pub about: Option<String>,
    /// Show the verdict of this stop or pause
    #[arg(long, value_name = "N", conflicts_with = "about", value_parser = number)]
    pub epoch: Option<u64>,
    /// How many stops, and how many workers, to show
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub limit: usize,
    /// Go on from an earlier page's stops_cursor
    #[arg(long, value_name = "N")]
    pub stops_cursor: Option<u64>,
    /// Go on from an earlier page's workers_cursor
    #[arg(long, value_name = "N")]
    pub workers_cursor: Option<u64>,
}

#[derive(Args)]
pub struct Log {
    /// Show only what lies above or beneath this scope
    #[arg(long, value_parser = Scope::parse)]
    pub scope: Option<Scope>,
    /// Show only what is younger than this
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub since: Option<Duration>,
    /// Go on printing new records, and verdicts as they rise
    #[arg(long, short)]
    pub follow: bool,
    /// How many of the newest records to show
    #[arg(long, value_name = "N", default_value_t = limits::PAGE)]
    pub limit: usize,
    /// Go on from an earlier page's cursor
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    pub cursor: Option<u64>,
}
