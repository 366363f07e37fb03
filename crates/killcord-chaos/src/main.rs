//! Builds three zones as network namespaces, breaks them, stops workers throughout, and judges what
//! the workers did. `docs/testing.md` says what is required of each fault.

mod faults;
mod fleet;
mod flood;
mod judge;
mod operator;
mod worker;
mod zones;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Parser;
use fastrand::Rng;
use killcord_proto::base::time::parse_duration;

use crate::faults::{Fault, Trial};
use crate::fleet::Fleet;
use crate::operator::Operator;
use crate::zones::Zones;

const LEASE: Duration = Duration::from_secs(5);

#[derive(Parser)]
struct Options {
    /// Chooses the order of the faults, their zones, and the stops
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Go on for this long [default: until each fault has been tried once]
    #[arg(long = "for", value_name = "D", value_parser = parse_duration)]
    length: Option<Duration>,
    /// Try only these faults
    #[arg(long, value_delimiter = ',')]
    only: Vec<Fault>,
    /// Keep the logs and the workers' effects in this folder
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    #[arg(long, hide = true)]
    worker: Option<usize>,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    if let Some(number) = options.worker {
        return worker::work(number);
    }
    if std::process::id() != 1 {
        // Every process, address and mount then ends with this one, and nothing can leave the machine.
        let mut unshare = Command::new("unshare");
        unshare
            .args(["--net", "--pid", "--mount-proc", "--kill-child"])
            .arg(std::env::current_exe()?);
        return Err(unshare.args(std::env::args_os().skip(1)).exec()).context("cannot run unshare");
    }
    let temporary = tempfile::tempdir()?;
    let folder = options.keep.as_deref().unwrap_or(temporary.path());
    std::fs::create_dir_all(folder)?;
    ensure!(std::fs::read_dir(folder)?.next().is_none(), "{} is not empty", folder.display());
    std::env::set_current_dir(folder)?;
    run(&options)
}

fn run(options: &Options) -> anyhow::Result<()> {
    let mut random = Rng::with_seed(options.seed);
    let zones = Zones::build()?;
    let (fleet, operator, done) = (Fleet::start()?, Operator::default(), AtomicBool::new(false));
    let mut trial = Trial {
        zones,
        fleet: &fleet,
        operator: &operator,
        random: random.fork(),
        outages: Vec::new(),
        commits: Vec::new(),
    };
    let (began, mut tried) = (Instant::now(), 0);
    std::thread::scope(|threads| {
        let stopping =
            threads.spawn(|| operator.keep_stopping(Rng::with_seed(options.seed), &done));
        let mut rounds = || loop {
            let mut faults =
                if options.only.is_empty() { Fault::all() } else { options.only.clone() };
            random.shuffle(&mut faults);
            for fault in faults {
                println!("{:>5}s {fault:?}", began.elapsed().as_secs());
                trial
                    .inject(fault)
                    .with_context(|| format!("{fault:?}, with seed {}", options.seed))?;
                tried += 1;
            }
            if options.length.is_none_or(|length| began.elapsed() >= length) {
                return anyhow::Ok(());
            }
        };
        let outcome = rounds();
        done.store(true, Ordering::Relaxed);
        outcome.and(stopping.join().expect("the operator does not panic"))
    })?;

    let Trial { outages, mut commits, .. } = trial;
    let stops = operator.into_stops();
    let (effects, broken) = judge::judge(&fleet.histories()?, &stops, &outages);
    for line in broken.iter().take(20) {
        println!("BROKEN: {line}");
    }
    commits.sort();
    if let Some(slowest) = commits.last() {
        println!(
            "with a zone's servers down, {} stops committed: median {:.2?}, slowest {slowest:.2?}",
            commits.len(),
            commits[commits.len() / 2]
        );
    }
    let fenced_first = stops.iter().filter(|stop| stop.fenced_at != stop.stopped_at).count();
    println!(
        "seed {}: {}s, {tried} faults, {} stops ({fenced_first} only fenced at first), {effects} effects, {} broken",
        options.seed,
        began.elapsed().as_secs(),
        stops.len(),
        broken.len()
    );
    ensure!(broken.is_empty(), "the history breaks a rule");
    Ok(())
}

/// The boot clock, which all the namespaces share and libfaketime leaves alone.
fn now() -> Duration {
    Duration::from_nanos(killcord_net::linux::boot_time().nanos())
}

fn eventually<T>(what: &str, mut happened: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
    let began = Instant::now();
    loop {
        if let Some(value) = happened() {
            return Ok(value);
        }
        ensure!(began.elapsed() < Duration::from_secs(90), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
