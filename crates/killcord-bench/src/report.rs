//! The figures and their targets, as a table and as JSON.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Report {
    figures: Vec<Figure>,
    targets: Vec<Target>,
    #[serde(skip)]
    group: String,
}

#[derive(Serialize)]
struct Figure {
    group: String,
    name: String,
    unit: &'static str,
    median: f64,
    /// The spread: half of the samples lie between these.
    quartiles: [f64; 2],
    p99: f64,
    samples: usize,
}

#[derive(Serialize)]
struct Target {
    name: String,
    measured: f64,
    at_most: f64,
    met: bool,
}

impl Report {
    pub fn group(&mut self, title: impl ToString) {
        self.group = title.to_string();
        println!("\n{}", self.group);
    }

    /// Prints the figure, and returns its median.
    pub fn add(
        &mut self,
        name: impl ToString,
        unit: &'static str,
        samples: impl IntoIterator<Item = f64>,
    ) -> f64 {
        let (name, mut samples) = (name.to_string(), Vec::from_iter(samples));
        samples.sort_by(f64::total_cmp);
        let at = |percent: usize| samples[((samples.len() - 1) * percent).div_ceil(100)];
        let ([low, median, high, p99], samples) = ([25, 50, 75, 99].map(at), samples.len());
        print!("  {name:<56} {median:>10.2} {unit:<5}");
        if samples > 1 {
            print!(" p99 {p99:>10.2}   quartiles {low:.2} to {high:.2}, of {samples}");
        }
        println!();
        let (group, quartiles) = (self.group.clone(), [low, high]);
        self.figures.push(Figure { group, name, unit, median, quartiles, p99, samples });
        median
    }

    pub fn target(&mut self, name: impl ToString, measured: f64, at_most: f64) {
        let met = measured <= at_most;
        self.targets.push(Target { name: name.to_string(), measured, at_most, met });
    }

    pub fn finish(self, json: &Path) -> anyhow::Result<()> {
        println!("\nTargets");
        for Target { name, measured, at_most, met } in &self.targets {
            let outcome = if *met { "met" } else { "MISSED" };
            println!("  {name:<72} {measured:>8.2}  at most {at_most:<7.2} {outcome}");
        }
        std::fs::write(json, serde_json::to_string_pretty(&self)? + "\n")
            .with_context(|| format!("cannot write {}", json.display()))?;
        println!("\nThe figures are in {}.", json.display());
        Ok(())
    }
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}
