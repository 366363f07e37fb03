//! The arguments of `killcord rule`.

use std::ffi::OsString;

use clap::{ArgGroup, Args, Subcommand};
use killcord::Scope;

#[derive(Subcommand)]
pub enum Rule {
    /// Make it take two people to lift what is placed on, above or beneath a scope
    Set(RuleTarget),
    /// Show the rules
    List,
    /// Remove a rule; what is in force under it stays locked
    Remove(RuleTarget),
}

#[derive(Args)]
#[command(group(ArgGroup::new("target").required(true).args(["scope", "all"])))]
pub struct RuleTarget {
    #[arg(value_parser = Scope::parse)]
    pub scope: Option<Scope>,
    /// The rule on everything
    #[arg(long)]
    pub all: bool,
    /// For the log
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<OsString>,
}
