//! The list of commands, and the options that several of them share.

mod budget;
#[cfg(feature = "kubernetes")]
mod cluster;
mod fleet;
mod guards;
mod issuer;
mod ledger;
mod rule;
mod token;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use killcord::Scope;
use killcord_proto::base::ids::Digest;
use killcord_proto::base::time::{self, format_duration, parse_duration};
use killcord_proto::base::{limits, text, ticket};

pub use self::budget::{Budget, SetBudget};
#[cfg(feature = "kubernetes")]
pub use self::cluster::{Cluster, Node};
pub use self::fleet::{Drill, Forget, Log, Restrict, Resume, Status, Top};
pub use self::guards::{Gateway, Run};
pub use self::issuer::Issuer;
pub use self::ledger::{EtcdArgs, Migrate, Recover, Restore, Serve, StoreArgs};
pub use self::rule::{Rule, RuleTarget};
pub use self::token::Token;
use crate::demo::part::Part;

const ENVIRONMENT: &str = "\
Environment:
  KILLCORD_URL         Controllers, separated by commas [default: http://127.0.0.1:7117]
  KILLCORD_TOKEN       The caller's token [default: your sign-in, or what a local `serve` saved]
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

const RESUME_STATUSES: &str = "\
Exit status:
  0  done
  7  another stop or pause still covers that scope
  8  it is locked: it takes two people, so it has not been lifted";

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
    #[cfg(feature = "kubernetes")]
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
    Pause {
        #[command(flatten)]
        args: Restrict,
        /// Have it lift itself after this long, or up to a tenth later
        #[arg(long = "for", value_name = "D", value_parser = lifetime, conflicts_with = "lock")]
        lasts: Option<Duration>,
    },
    /// Lift stops and pauses; what a stop ended stays ended
    #[command(after_help = RESUME_STATUSES)]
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
    /// Sign in as yourself, with your organisation's provider
    Login,
    /// End your sign-in
    Logout,
    /// Say where it takes two people to resume
    #[command(subcommand)]
    Rule(Rule),
    /// Create, list, rotate and revoke tokens
    #[command(subcommand)]
    Token(Token),
    /// Trust a provider that people sign in with, or a cluster's signed tokens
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
    #[cfg(feature = "kubernetes")]
    Cluster(Cluster),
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
pub struct Consent {
    /// For the log
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<OsString>,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
}

#[derive(Subcommand)]
pub enum Notify {
    /// Send a test to each recipient, and exit non-zero unless all take it
    Test,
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

fn lifetime(typed: &str) -> Result<Duration, String> {
    time::lifetime(parse_duration(typed)?)
}

fn checked_ticket(typed: &str) -> Result<String, ticket::TicketError> {
    ticket::decode(typed).map(|_| typed.into())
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
