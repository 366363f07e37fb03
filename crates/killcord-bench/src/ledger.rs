//! What a long ledger costs: one stop for each cancelled job is normal use.

use std::time::Instant;

use crate::Effort;
use crate::report::{Report, millis};
use crate::serve::Serve;
use crate::stop::{Round, Samples};

pub async fn measure(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    let (mut serve, mut placed) = (Serve::start(None)?, 0);
    for &stops in effort.pick::<&[usize]>(&[10_000], &[10, 50_000, 100_000]) {
        serve.cancel_jobs(placed..stops).await?;
        placed = stops;
        report.group(format!("A ledger of {stops} stops"));
        let began = Instant::now();
        serve.restart()?;
        report.add("a restart after SIGKILL", "ms", [millis(began.elapsed())]);
        report.add("the controller's resident memory", "MiB", [serve.process.resident_mib()?]);
        let began = Instant::now();
        let guard = serve.guard("consumer").watch("jobs").connect().await?;
        report.add("joining, for a guard that hears them all", "ms", [millis(began.elapsed())]);
        guard.close().await;
        let mut samples = Samples::default();
        Round { workers: 50, stops: effort.pick(10, 100) }.killcord(&serve, &mut samples).await?;
        report.add("a stop of 50 workers, confirmed", "ms", samples.confirmed);
    }
    Ok(())
}
