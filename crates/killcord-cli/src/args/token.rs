//! The `token` commands.

use std::time::Duration;

use clap::Subcommand;
use killcord::Scope;
use killcord_proto::base::role::{Privilege, Role};
use killcord_proto::base::time::parse_duration;
use killcord_proto::store::issuers;
use killcord_proto::store::tokens::token_name;

use super::{StoreArgs, issuer};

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
        /// Revoke it this long after it is made, or last rotated
        #[arg(long, value_name = "D", value_parser = super::lifetime)]
        expires: Option<Duration>,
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
