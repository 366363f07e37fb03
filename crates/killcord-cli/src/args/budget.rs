//! The arguments of `killcord budget`.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use clap::{Args, Subcommand};
use killcord_proto::base::amount::Amount;
use killcord_proto::base::budget::{self, Place, Then};
use killcord_proto::base::period::Period;
use killcord_proto::base::scope::Scope;
use killcord_proto::base::time::parse_duration;

const BUDGET_STATUSES: &str = "\
Exit status:
  0  every worker that it can bind has confirmed
  1  refused, or not known to be committed; it is safe to repeat
  3  it binds, but the workers named have not confirmed
  4  only committed when the wait ended";

#[derive(Subcommand)]
pub enum Budget {
    /// Make a budget, or change one
    #[command(after_help = BUDGET_STATUSES)]
    Set(SetBudget),
    /// Show the budgets, what is spent of them, and the workers that they cannot bind
    List {
        #[arg(value_parser = budget_name)]
        name: Option<Arc<str>>,
        /// How many counts to show for each [default: 10, or 100 with --json]
        #[arg(long, value_name = "N")]
        limit: Option<usize>,
    },
    /// Start counting from nothing; it lifts no stop or pause
    Reset {
        #[arg(value_parser = budget_name)]
        name: Arc<str>,
        /// Only this child's count
        #[arg(value_parser = Scope::parse)]
        scope: Option<Scope>,
        /// For the log
        #[arg(long, value_name = "TEXT")]
        reason: Option<OsString>,
    },
    /// End a budget; it lifts no stop or pause
    Remove {
        #[arg(value_parser = budget_name)]
        name: Arc<str>,
    },
}

#[derive(Args)]
pub struct SetBudget {
    #[arg(value_parser = budget_name)]
    pub name: Arc<str>,
    /// Counts the actions whose grant has this scope, or one beneath it
    #[arg(long, value_parser = Scope::parse)]
    pub scope: Scope,
    /// Gives each child of this scope a count of its own
    #[arg(long, value_name = "SCOPE", value_parser = Scope::parse)]
    pub each: Option<Scope>,
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub limit: Amount,
    /// actions; tokens or usd, at a gateway; or any that a program spends
    #[arg(long, default_value = budget::ACTIONS, value_parser = |typed: &str| budget::word("unit", typed))]
    pub unit: Arc<str>,
    /// The window, in the UTC calendar: such as 1m, 1h, 1d, 1w or 1mo
    #[arg(long, value_name = "D")]
    pub per: Period,
    /// notify, which limits nothing; wait, for the next window; pause; or stop
    #[arg(long, value_name = "WHAT")]
    pub then: Then,
    /// Where a call that passes several guards is counted: caller, gateway or server [default: at each]
    #[arg(long, value_name = "PLACE")]
    pub at: Option<Place>,
    /// For the log
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<OsString>,
    /// How long to wait for the verdict [default: until the leases have ended]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
}

fn budget_name(typed: &str) -> Result<Arc<str>, String> {
    budget::word("budget's name", typed)
}
