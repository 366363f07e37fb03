//! Killcord's benchmarks. `scripts/bench` runs them, and `docs/performance.md` has the method.

mod allocations;
mod budget;
mod check;
mod fleet;
mod gateway;
mod leak;
mod load;
mod nodes;
mod peers;
mod process;
mod report;
mod scale;
mod serve;
mod soak;
mod stop;
mod supervisor;

use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};

use crate::report::Report;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// One check, from Rust and Python, beside the peers'
    Check,
    /// An action under a budget, and the bound through a restart, beside a Redis limiter
    Budget,
    /// A stop, beside the floor, Redis and etcd
    Stop,
    /// Effects made after a stop, with one worker cut off
    Leak,
    /// A controller with 10,000 workers
    Scale,
    /// A controller with 100,000 workers, a hundred to a connection
    Nodes,
    /// A flood of stops, beside dead workers
    Flood,
    /// Forgetting dead workers after many stops
    Forget,
    /// What a long ledger costs
    Ledger,
    /// A restart under a fleet that uses TLS
    Tls,
    /// What `killcord run` adds to a command
    Supervisor,
    /// The gateway, beside nginx
    Gateway,
    /// 10,000 workers for a long time, with joins, goodbyes and stops
    Soak,
}

#[derive(Parser)]
#[command(bin_name = "scripts/bench")]
struct Options {
    /// [default: all but soak]
    suites: Vec<Suite>,
    /// Take a few minutes, with fewer samples and at most 1,000 workers
    #[arg(long)]
    quick: bool,
    /// How long the soak lasts
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = humantime::parse_duration)]
    soak_for: Duration,
    /// Use these sizes of fleet for `stop`, `flood` and `tls`, and the largest of them for `scale`
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = RangedU64ValueParser::<usize>::new().range(50..=20_000))]
    workers: Vec<usize>,
    /// Be the floor's server, for this many listeners
    #[arg(long, hide = true)]
    floor: Option<usize>,
    /// Be a process that holds this many guards
    #[arg(long, hide = true)]
    crowd: Option<usize>,
}

/// How much is measured.
#[derive(Clone, Copy)]
pub struct Effort {
    quick: bool,
}

impl Effort {
    pub fn pick<T>(self, quick: T, full: T) -> T {
        if self.quick { quick } else { full }
    }
}

/// Refuses a fleet whose figures would show this machine's settings, not the controller.
fn make_room_for(workers: usize) -> anyhow::Result<()> {
    let files = killcord_controller::raise_file_limit();
    ensure!(
        files > workers as u64 + 1000,
        "{workers} workers need more than the {files} files of `ulimit -Hn`"
    );
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
    let (low, high) = range.trim().split_once('\t').context("the range of ports has no tab")?;
    let ports = high.parse::<usize>()? - low.parse::<usize>()?;
    // `connect` tries the even ports first, and slows sharply once they are all taken.
    ensure!(
        ports >= 2 * workers,
        "{workers} workers need {} ports, and net.ipv4.ip_local_port_range has {ports}",
        2 * workers
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    if let Some(listeners) = options.floor {
        return stop::floor::serve(listeners);
    }
    if let Some(guards) = options.crowd {
        return load::crowd::play(guards).await;
    }
    ensure!(!cfg!(debug_assertions), "figures from a debug build mean nothing; use scripts/bench");
    let effort = Effort { quick: options.quick };
    let largest = options.workers.iter().copied().max().unwrap_or(effort.pick(1000, 10_000));
    make_room_for(largest)?;

    let chosen = |suite: &&Suite| {
        if options.suites.is_empty() {
            **suite != Suite::Soak
        } else {
            options.suites.contains(suite)
        }
    };
    let mut report = Report::default();
    for suite in Suite::value_variants().iter().filter(chosen) {
        match suite {
            Suite::Check => check::measure(&mut report, effort).await?,
            Suite::Budget => budget::measure(&mut report, effort).await?,
            Suite::Stop => stop::measure(&mut report, effort, &options.workers).await?,
            Suite::Leak => leak::measure(&mut report, effort).await?,
            Suite::Scale => scale::measure(&mut report, effort, largest).await?,
            Suite::Nodes => nodes::measure(&mut report, effort).await?,
            Suite::Flood => load::flood::measure(&mut report, effort, &options.workers).await?,
            Suite::Forget => load::forget::measure(&mut report, effort).await?,
            Suite::Ledger => load::ledger::measure(&mut report, effort).await?,
            Suite::Tls => load::tls::measure(&mut report, effort, &options.workers).await?,
            Suite::Supervisor => supervisor::measure(&mut report, effort)?,
            Suite::Gateway => gateway::measure(&mut report, effort).await?,
            Suite::Soak => soak::measure(&mut report, effort, options.soak_for).await?,
        }
    }
    report
        .finish(&process::beside_this_executable("../bench")?.canonicalize()?.join("figures.json"))
}
