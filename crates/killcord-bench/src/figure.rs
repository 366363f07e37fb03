//! One measured figure.

use std::fmt;

use serde::Serialize;

#[derive(Serialize)]
pub struct Figure {
    name: String,
    unit: &'static str,
    median: f64,
    p99: f64,
    samples: usize,
}

impl Figure {
    pub fn new(
        name: impl ToString,
        unit: &'static str,
        samples: impl IntoIterator<Item = f64>,
    ) -> Self {
        let mut samples: Vec<_> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let at = |percent: usize| samples[((samples.len() - 1) * percent).div_ceil(100)];
        Self { name: name.to_string(), unit, median: at(50), p99: at(99), samples: samples.len() }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, unit, median, p99, samples } = self;
        write!(f, "{name:<62} {median:>9.2} {unit:<4}")?;
        if *samples > 1 { write!(f, " p99 {p99:>8.2}, of {samples}") } else { Ok(()) }
    }
}
