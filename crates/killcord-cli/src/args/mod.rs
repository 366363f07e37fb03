//! The command line.

mod budget;
mod cluster;
mod issuer;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand};
use killcord::{Mode, Scope};
use killcord_net::settings;
use killcord_proto::base::ids::Digest;
use killcord_proto::base::role::{Privilege, Role};
use killcord_proto::base::time::{format_duration, parse_duration};
use killcord_proto::base::{limits, named, text, ticket};
use killcord_proto::store::issuers;
use killcord_proto::store::tokens::token_name;
use killcord_supervisor::Mechanism;

pub use self::budget::{Budget, SetBudget};
pub use self::cluster::{Cluster, Node};
pub use self::issuer::Issuer;
use crate::demo::part::Part;
use crate::exit::Exit;

const ENVIRONMENT: &str = "\
Environment:
  KILLCORD_URL         Controllers, separated by commas [default: http://127.0.0.1:7117]
  KILLCORD_TOKEN       The caller's token [default: the one that a local `serve` saved]
  KILLCORD_TOKEN_FILE  The same, from a file
  KILLCORD_CA_FILE     The authority that signed the controllers' certificates
  KILLCORD_TLS_NAME    The name in those certificates [default: each URL's host]";

const RESTRICT_STATUSES: &str = "\
Exit status:
  0  stopped: nothing covered is running or can start
  1  refused, or not known to be committed; then repeat it with the same --id
  3  fenced: nothing new can start, but the workers named have not confirmed
  4  only committed when the wait ended
  5  that --id names one that has since been lifted
  6  in force, but it matched nothing; check the scope";

const RUN_STATUSES: &str = "\
Exit status: the command's own, or
  75  not started, because of a pause or for want of a lease
  77  refused or ended by a stop";

/// The emergency stop for fleets of AI agents.
#[derive(Parser)]
#[command(name = "killcord", version, after_help = ENVIRONMENT)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as JSON
    #[arg(long, global = true, display_order = 100)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Stop fifty real processes, one of them cut off, and show that it worked
    Demo {
        /// Then leave the fleet running, for the console
        #[arg(long)]
        keep: bool,
    },
    /// Run a controller
    Serve(Serve),
    /// Run any program under a guard
    #[command(after_help = RUN_STATUSES)]
    Run(Run),
    /// Stand in front of model APIs and MCP servers, holding their keys
    Gateway(Gateway),
    /// Guard the pods of a Kubernetes node; the Helm chart runs this
    Node(Node),
    /// End all work in a scope, and prove it
    #[command(after_help = RESTRICT_STATUSES)]
    Stop {
        #[command(flatten)]
        args: Restrict,
        /// Kill at once, whatever --grace the workers declared
        #[arg(long)]
        now: bool,
    },
    /// Freeze all work in a scope until it is resumed
    #[command(after_help = RESTRICT_STATUSES)]
    Pause(Restrict),
    /// Lift stops and pauses; what a stop ended stays ended
    Resume(Resume),
    /// Show what is stopped, and the workers
    Status(Status),
    /// Show the busiest tenants, tools and workers of the last minute
    Top(Top),
    /// Limit how much may be done or spent in a window of time
    #[command(subcommand)]
    Budget(Budget),
    /// Try the controller's notifications
    #[command(subcommand)]
    Notify(Notify),
    /// Show who did what, when, why, and with what verdict
    Log(Log),
    /// Send a harmless record down a stop's path, and exit non-zero unless every worker answers
    Drill(Drill),
    /// Print a signed account of one stop
    Receipt {
        #[arg(long, value_name = "N", value_parser = number)]
        epoch: u64,
    },
    /// Check a receipt or the output of `log --json`, with no controller
    Verify {
        /// `-` is standard input
        file: PathBuf,
        /// Require this signer, as `killcord status` shows it, or its public key
        #[arg(long, value_name = "FINGERPRINT", value_parser = fingerprint)]
        key: Option<Digest>,
    },
    /// Print a ticket, which any later stop on its scopes makes void
    Ticket {
        #[arg(long, required = true, value_parser = Scope::parse)]
        scope: Vec<Scope>,
    },
    /// Exit 0 if work may start, 75 if it is held, and 77 if it is stopped
    Check {
        #[arg(long, value_parser = Scope::parse)]
        scope: Vec<Scope>,
        #[arg(long, value_parser = checked_ticket)]
        ticket: Option<String>,
    },
    /// Create, list, rotate and revoke tokens
    #[command(subcommand)]
    Token(Token),
    /// Trust signed tokens, such as those of a cluster's service accounts
    #[command(subcommand)]
    Issuer(Issuer),
    /// Give your word that lapsed workers are dead, so that they count as stopped
    Forget(Forget),
    /// Save a copy of a running controller's store
    Backup {
        /// Where to write it. It holds the signing key, so it is made readable by you alone
        file: PathBuf,
    },
    /// Start a new ledger from a backup, with a stop on everything
    Restore(Restore),
    /// Start a new ledger after history was lost, with a stop on everything
    Recover(Recover),
    /// Move a ledger from its folder to etcd, with `serve` shut down
    Migrate(Migrate),
    /// Move the ledger to the newest format, once every controller runs this version
    Upgrade(Consent),
    /// Try this host, its clock, the controllers and the token, and say what to change
    Doctor,
    /// Print a completion script for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    #[command(subcommand, hide = true)]
    DemoPart(Part),
    #[command(subcommand, hide = true)]
    Cluster(Cluster),
}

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
pub struct ModeArg {
    /// enforce; fail-open, to work through an outage; or observe, to stop nothing [default: KILLCORD_MODE, or enforce]
    #[arg(long)]
    mode: Option<Mode>,
}

impl ModeArg {
    pub fn chosen(&self) -> anyhow::Result<Mode> {
        match self.mode.map_or_else(settings::mode, Ok).map_err(|why| Exit::Usage.because(why))? {
Mode::Off => Err(Exit::Usage.because("the mode `off` is only for the libraries; use `observe`, or do without this command")),
mode => Ok(mode),
}
    }
}

#[derive(Args)]
pub struct NeverFailOpen {
    /// Give your word that no worker has ever had the mode fail-open, so that time can fence the old ones
    #[arg(long)]
    pub never_fail_open: bool,
}

#[derive(Args)]
pub struct TlsArgs {
    /// Serve TLS, with this PEM certificate chain
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Allow listening beyond loopback without TLS, although tokens then cross the network unencrypted
    #[arg(long)]
    pub insecure_plaintext: bool,
}

#[derive(Args)]
#[command(group(ArgGroup::new("routes").required(true).args(["config", "upstream"])))]
pub struct Gateway {
    /// A TOML file of routes
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The one upstream, such as https://api.openai.com
    #[arg(long, value_name = "URL")]
    pub upstream: Option<String>,
    /// The variable that holds its real key
    #[arg(long, value_name = "VAR", conflicts_with = "config")]
    pub upstream_key_env: Option<String>,
    /// It is an MCP server: inspect every request, whatever its path and headers
    #[arg(long, conflicts_with = "config")]
    pub mcp: bool,
    /// Where agents connect [default: the file's `listen`, or 127.0.0.1:7118]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Models' prices for budgets in usd, as the JSON that pydantic's genai-prices publishes
    #[arg(long, value_name = "FILE")]
    pub prices: Option<PathBuf>,
    /// Log one line for each request, with its agent, scopes, epochs and outcome
    #[arg(long)]
    pub access_log: bool,
    /// Serve /metrics on this address, over plain HTTP and without a token
    #[arg(long, value_name = "ADDRESS")]
    pub metrics_listen: Option<String>,
    #[command(flatten)]
    pub tls: TlsArgs,
    /// A scope of all that passes this gateway, such as its zone
    #[arg(long, value_parser = Scope::parse)]
    pub scope: Vec<Scope>,
    #[command(flatten)]
    pub mode: ModeArg,
    /// What operators see [default: `gateway@`, the host and process id]
    #[arg(long, value_parser = |typed: &str| text::name("name", typed))]
    pub name: Option<String>,
    /// How long it forwards without hearing from a controller
    #[arg(long, value_name = "D", default_value = "5s", value_parser = lease)]
    pub lease: Duration,
    /// How long requests have to finish after SIGTERM; a second signal cuts them at once
    #[arg(long, value_name = "D", default_value = "10m", value_parser = parse_duration)]
    pub drain: Duration,
    /// [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<std::num::NonZero<usize>>,
}

#[derive(Args)]
pub struct Run {
    /// A scope of this work; a stop on any of them ends it
    #[arg(long, required = true, value_parser = Scope::parse)]
    pub scope: Vec<Scope>,
    /// What operators see [default: the host and process id]
    #[arg(long, value_parser = |typed: &str| text::name("name", typed))]
    pub name: Option<String>,
    #[command(flatten)]
    pub mode: ModeArg,
    /// How long it may run without hearing from a controller
    #[arg(long, value_name = "D", default_value = "5s", value_parser = lease)]
    pub lease: Duration,
    /// On a stop, send SIGTERM and wait this long before killing
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub grace: Option<Duration>,
    /// Wait for a lease, and for a resume, instead of exiting 75 or 77
    #[arg(long)]
    pub wait: bool,
    /// A shell command that cancels work handed elsewhere; run whenever the tree ends, until it succeeds
    #[arg(long, value_name = "COMMAND", value_parser = shell_command)]
    pub cleanup: Option<String>,
    /// Run the command as this user, who cannot reach the supervisor or its token
    #[arg(long)]
    pub user: Option<String>,
    /// Refuse to start without this containment: cgroup or pid-namespace
    #[arg(long, value_name = "KIND")]
    pub require_containment: Vec<Mechanism>,
    /// Use only this containment, even where more is possible: cgroup, pid-namespace or subreaper
    #[arg(long, value_name = "KIND", conflicts_with = "require_containment")]
    pub weaken_containment: Option<Mechanism>,
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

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
pub struct Consent {
    /// For the log
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<OsString>,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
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

#[derive(Subcommand)]
pub enum Notify {
    /// Send a test to each recipient, and exit non-zero unless all take it
    Test,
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

#[derive(Subcommand)]
pub enum Token {
    /// Make a token and print it, this once
    Create {
        #[arg(value_parser = token_name)]
        name: String,
        /// admin, operator, stopper, viewer, worker or agent
        #[arg(long)]
        role: Role,
        /// Limit it to this scope and all beneath it
        #[arg(long, value_parser = Scope::parse)]
        scope: Vec<Scope>,
        /// Let a worker `observe` or `fail-open`, or let an operator `forget`
        #[arg(long, value_name = "WHAT", value_delimiter = ',')]
        allow: Vec<Privilege>,
        /// Give it no secret, and let that issuer's signed tokens stand for it
        #[arg(long, requires = "claim", value_parser = issuers::name)]
        issuer: Option<String>,
        /// What those must claim; a value may end in `*`
        #[arg(long, value_name = "NAME=VALUE", requires = "issuer", value_parser = issuer::claim)]
        claim: Vec<(String, String)>,
    },
    /// Show the valid tokens, without their secrets
    List,
    /// Give a token a new secret, and print it; the old one works for a while longer
    Rotate {
        #[arg(value_parser = token_name)]
        name: String,
        /// How long the old secret stays valid; 0s ends it, and any older, at once
        #[arg(long, value_name = "D", default_value = "1h", value_parser = parse_duration)]
        overlap: Duration,
    },
    /// Replace a lost admin token, through the store itself
    ResetAdmin(StoreArgs),
    /// End a token; its workers are held within a lease
    Revoke {
        #[arg(value_parser = token_name)]
        name: String,
    },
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

fn fingerprint(typed: &str) -> Result<Digest, &'static str> {
    typed.trim().parse().map_err(|_| "it must be 64 hexadecimal digits")
}

fn number(typed: &str) -> Result<u64, std::num::ParseIntError> {
    typed.trim().parse()
}

fn lease(typed: &str) -> Result<Duration, String> {
    let (shortest, longest) = (limits::SHORTEST_LEASE, limits::LONGEST_LEASE);
    Some(parse_duration(typed)?).filter(|lease| (shortest..=longest).contains(lease)).ok_or_else(
        || format!("it must be from {} to {}", format_duration(shortest), format_duration(longest)),
    )
}

fn checked_ticket(typed: &str) -> Result<String, ticket::TicketError> {
    ticket::decode(typed).map(|_| typed.into())
}

/// An empty command would succeed, and so confirm that work had ended.
fn shell_command(typed: &str) -> Result<String, &'static str> {
    if typed.trim().is_empty() {
        Err("the command is empty; is a variable unset?")
    } else {
        Ok(typed.into())
    }
}

/// A reason that is too long, or is not UTF-8, must not cost a stop.
pub fn reason(typed: Option<&OsString>) -> Option<String> {
    let typed = typed?.to_string_lossy();
    let cut = text::cut(typed.trim(), limits::REASON_BYTES);
    if cut.len() < typed.trim().len() {
        crate::output::warning(text::reason_was_cut());
    }
    Some(cut.into())
}
