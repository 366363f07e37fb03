//! The commands that are workers themselves: `run` and `gateway`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args};
use killcord::{Mode, Scope};
use killcord_net::settings;
use killcord_proto::base::text;
use killcord_proto::base::time::parse_duration;
use killcord_supervisor::Mechanism;

use super::{TlsArgs, lease};
use crate::exit::Exit;

#[derive(Args)]
pub struct ModeArg {
    /// enforce; fail-open, to work through an outage; or observe, to stop nothing [default: KILLCORD_MODE, or enforce]
    #[arg(long)]
    mode: Option<Mode>,
}

impl ModeArg {
    pub fn chosen(&self) -> anyhow::Result<Mode> {
        match self.mode.map_or_else(settings::mode, Ok).map_err(|why| Exit::Usage.because(why))? {
            Mode::Off => Err(Exit::Usage.because(
                "the mode `off` is only for the libraries; use `observe`, or do without this command",
            )),
            mode => Ok(mode),
        }
    }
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
    /// Or the file that holds it, which is read again when it changes
    #[arg(long, value_name = "FILE", conflicts_with_all = ["config", "upstream_key_env"])]
    pub upstream_key_file: Option<String>,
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

/// An empty command would succeed, and so confirm that work had ended.
fn shell_command(typed: &str) -> Result<String, &'static str> {
    if typed.trim().is_empty() {
        Err("the command is empty; is a variable unset?")
    } else {
        Ok(typed.into())
    }
}
