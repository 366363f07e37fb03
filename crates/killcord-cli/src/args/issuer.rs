//! The arguments of `killcord issuer`, and a token's claims.

use std::path::PathBuf;

use clap::Subcommand;
use killcord_proto::store::issuers;

#[derive(Subcommand)]
pub enum Issuer {
    /// Trust an issuer, or replace its keys
    Set {
        #[arg(value_parser = issuers::name)]
        name: String,
        /// What its tokens have as `iss`
        #[arg(long)]
        url: String,
        /// Its public keys, as a JSON Web Key Set
        #[arg(long, value_name = "FILE", required_unless_present = "client_id")]
        keys: Option<PathBuf>,
        /// Have people sign in with it by OpenID Connect, with Killcord as this public client
        #[arg(long, value_name = "ID", conflicts_with_all = ["keys", "audience"])]
        client_id: Option<String>,
        /// What its tokens must have as `aud`
        #[arg(long, default_value = "killcord")]
        audience: String,
    },
    /// Show the issuers
    List,
    /// Remove an issuer that no valid token uses
    Remove {
        #[arg(value_parser = issuers::name)]
        name: String,
    },
}

pub fn claim(typed: &str) -> Result<(String, String), &'static str> {
    let (name, value) = typed.split_once('=').ok_or("write a claim as NAME=VALUE")?;
    Ok((name.trim().into(), value.into()))
}
