//! The fifty workers, and what their files say.

use std::process::Child;
use std::time::Duration;

use anyhow::{Context, bail};

use crate::eventually;
use crate::zones::{self, ZONES};

pub const WORKERS: usize = 50;

pub fn name(worker: usize) -> String {
    format!("w{worker}")
}

pub fn zone_of(worker: usize) -> usize {
    ZONES[worker % ZONES.len()]
}

/// Its own scope, and one that it shares with every second worker of each zone.
pub fn scopes(worker: usize) -> [String; 2] {
    [format!("zone/{}/w{worker}", zone_of(worker)), format!("half/{}", worker % 2)]
}

/// `granted` is no earlier than the taking of the grant.
pub enum Deed {
    /// The action began after `asked`, and was still running at `made`.
    Effect {
        asked: Duration,
        made: Duration,
        granted: Duration,
    },
    Held {
        at: Duration,
    },
    Ended {
        at: Duration,
        granted: Duration,
    },
}

pub struct Fleet {
    _processes: Vec<Child>,
}

impl Fleet {
    pub fn start() -> anyhow::Result<Self> {
        let start = |worker: usize| {
            let mut command = zones::inside(zone_of(worker), std::env::current_exe()?)?;
            Ok(command.args(["--worker", &worker.to_string()]).spawn()?)
        };
        let fleet = Self { _processes: (0..WORKERS).map(start).collect::<anyhow::Result<_>>()? };
        fleet.await_work()?;
        Ok(fleet)
    }

    /// Returns once every worker has made another effect.
    pub fn await_work(&self) -> anyhow::Result<()> {
        let since = crate::now();
        (0..WORKERS).try_for_each(|worker| {
            let working = || {
                matches!(last_deed(worker)?, Deed::Effect { asked, .. } if asked > since)
                    .then_some(())
            };
            eventually(&format!("an effect by {}", name(worker)), working)
        })
    }

    pub fn histories(&self) -> anyhow::Result<Vec<Vec<Deed>>> {
        (0..WORKERS)
            .map(|worker| {
                std::fs::read_to_string(name(worker))?
                    .split_inclusive('\n')
                    .filter(|line| line.ends_with('\n'))
                    .map(parse)
                    .collect()
            })
            .collect()
    }
}

fn last_deed(worker: usize) -> Option<Deed> {
    use std::os::unix::fs::FileExt;
    let (file, mut end) = (std::fs::File::open(name(worker)).ok()?, [0; 128]);
    let length = file.read_at(&mut end, file.metadata().ok()?.len().saturating_sub(128)).ok()?;
    parse(str::from_utf8(&end[..length]).ok()?.lines().last()?).ok()
}

fn parse(line: &str) -> anyhow::Result<Deed> {
    let (kind, times) = line.trim().split_once(' ').context("a line has no time")?;
    let times = times
        .split(' ')
        .map(|nanos| nanos.parse().map(Duration::from_nanos))
        .collect::<Result<Vec<_>, _>>()?;
    Ok(match (kind, times.as_slice()) {
        ("effect", &[asked, made, granted]) => Deed::Effect { asked, made, granted },
        ("held", &[at]) => Deed::Held { at },
        ("ended", &[at, granted]) => Deed::Ended { at, granted },
        _ => bail!("cannot read {line:?}"),
    })
}
