//! Killcord's benchmarks. `docs/performance.md` has the method and the current figures.

mod allocations;
mod check;
mod figure;
mod ledger;
mod serve;
mod stop;
mod supervisor;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// One check, beside a bare clock read
    Check,
    /// A stop, from the request to `stopped`
    Stop,
    /// What a long ledger costs
    Ledger,
    /// What `killcord run` adds to a command
    Supervisor,
}

#[derive(Parser)]
struct Options {
    /// [default: all]
    suites: Vec<Suite>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    anyhow::ensure!(
        !cfg!(debug_assertions),
        "figures from a debug build mean nothing; add --release"
    );
    let executable = serve::build()?;
    let mut figures = Vec::new();
    for &suite in Suite::value_variants()
        .iter()
        .filter(|suite| options.suites.is_empty() || options.suites.contains(suite))
    {
        let mut serve = serve::Serve::start(&executable)?;
        let measured = match suite {
            Suite::Check => check::measure(&serve, "an empty ledger").await?,
            Suite::Stop => stop::measure(&serve, "an empty ledger").await?,
            Suite::Ledger => ledger::measure(&mut serve).await?,
            Suite::Supervisor => supervisor::measure(&serve)?,
        };
        if !options.json {
            measured.iter().for_each(|figure| println!("{figure}"));
        }
        figures.extend(measured);
    }
    if options.json {
        println!("{}", serde_json::to_string_pretty(&figures)?);
    }
    Ok(())
}
