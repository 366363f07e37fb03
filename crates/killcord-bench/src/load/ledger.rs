//! What a long ledger costs: one stop for each cancelled job is normal use.

use std::time::Instant;

use anyhow::ensure;

use super::Store;
use super::crowd::Crowd;
use crate::Effort;
use crate::process::folder_on_disk;
use crate::report::{Report, millis};
use crate::serve::Serve;
use crate::stop::{Round, Samples};

pub async fn measure(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    for store in Store::BOTH {
        let etcd = store.start().await?;
        let (mut serve, mut placed) = (Serve::start(etcd.as_ref())?, 0);
        let guard_alone = join_and_leave(&serve)?.grown_kib;
        for &stops in effort.pick::<&[usize]>(&[100_000], &[10_000, 50_000, 100_000, 500_000]) {
            let began = Instant::now();
            serve.cancel_jobs(placed..stops).await?;
            report.group(format!("A ledger of {stops} stops, {store}"));
            report.add(
                "placing them",
                "/s",
                [(stops - placed) as f64 / began.elapsed().as_secs_f64()],
            );
            placed = stops;
            let running = report.add(
                "the most memory while they were placed",
                "MiB",
                [serve.process.most_resident_mib()?],
            );
            if let Some(etcd) = &etcd {
                report.add("etcd's size, never compacted", "MiB", [etcd.size_mib().await?]);
            }
            let began = Instant::now();
            serve.restart()?;
            let restart = report.add("a restart after SIGKILL", "ms", [millis(began.elapsed())]);

            let joins =
                (0..3).map(|_| join_and_leave(&serve)).collect::<anyhow::Result<Vec<_>>>()?;
            let join = report.add(
                "joining, for a guard that hears them all",
                "ms",
                joins.iter().map(|it| it.joined_in_ms),
            );
            let each =
                joins.into_iter().map(|it| (it.grown_kib - guard_alone) * 1024.0 / stops as f64);
            let bytes = report.add("that guard's memory for each stop", "bytes", each);

            if stops <= 100_000 {
                let mut crowd = Crowd::join(&serve, 50)?;
                report.add("joining, for 50 such guards on one thread", "ms", [crowd.joined_in_ms]);
                crowd.end()?;
            }

            let (folder, began) = (folder_on_disk()?, Instant::now());
            let backup =
                serve.killcord()?.arg("backup").arg(folder.path().join("saved")).output()?;
            ensure!(backup.status.success(), "{backup:?}");
            report.add("a backup", "ms", [millis(began.elapsed())]);
            let restarted = report.add(
                "the most memory since the restart",
                "MiB",
                [serve.process.most_resident_mib()?],
            );

            let mut samples = Samples::default();
            Round { workers: 50, stops: effort.pick(10, 50) }
                .killcord(&serve, &mut samples)
                .await?;
            report.add("a stop of 50 workers, confirmed", "ms", samples.confirmed);
            let name = |what: &str| format!("ledger, {stops} stops, {store}: {what}");
            if stops == 100_000 {
                report.target(name("ms to join"), join, 1000.0);
                report.target(name("bytes a stop in the guard"), bytes, 100.0);
            } else if stops == 500_000 {
                report.target(name("MiB"), running.max(restarted), 150.0);
                report.target(name("ms to be ready"), restart, 3000.0);
            }
        }
    }
    Ok(())
}

fn join_and_leave(serve: &Serve) -> anyhow::Result<Crowd> {
    let mut guard = Crowd::join(serve, 1)?;
    guard.end()?;
    Ok(guard)
}
