//! The same figures with a long ledger: one stop for each cancelled job is normal use.

use std::time::Instant;

use futures_util::future::try_join_all;

use crate::figure::Figure;
use crate::serve::{Serve, proc_field};
use crate::{check, stop};

pub async fn measure(serve: &mut Serve) -> anyhow::Result<Vec<Figure>> {
    let (mut figures, mut placed) = (Vec::new(), 0);
    for stops in [10, 50_000, 100_000] {
        while placed < stops {
            let batch = placed..stops.min(placed + 200);
            placed = batch.end;
            try_join_all(batch.map(|job| serve.stop(format!("jobs/{job}")))).await?;
        }
        let began = Instant::now();
        serve.restart()?;
        figures.push(Figure::new(
            format!("a restart after SIGKILL, with {stops} stops"),
            "ms",
            [began.elapsed().as_secs_f64() * 1e3],
        ));
        let resident =
            proc_field(&format!("/proc/{}/status", serve.process.id()), "VmRSS:")? / 1024.0;
        figures.push(Figure::new(
            format!("the controller's resident memory, with {stops} stops"),
            "MiB",
            [resident],
        ));
    }
    let began = Instant::now();
    let guard = serve.guard("consumer").watch("jobs").connect().await?;
    figures.push(Figure::new(
        format!("joining, for a guard that hears all {placed} stops"),
        "ms",
        [began.elapsed().as_secs_f64() * 1e3],
    ));
    guard.close().await;
    let ledger = format!("{placed} stops");
    figures.extend(check::measure(serve, &ledger).await?.into_iter().skip(1));
    figures.extend(stop::measure(serve, &ledger).await?);
    Ok(figures)
}
