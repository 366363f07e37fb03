//! Forgetting dead workers that very many verdicts name.

use std::time::{Duration, Instant};

use anyhow::ensure;
use killcord_proto::api::{ForgetRequest, Recorded, Status, Verdict};
use killcord_proto::base::ids::Serial;
use killcord_proto::store::roster::Presence;
use killcord_proto::store::verdict::VerdictState;
use tokio::time::sleep;

use super::Store;
use super::crowd::Crowd;
use crate::Effort;
use crate::report::{Report, millis};
use crate::serve::Serve;

const DEAD: usize = 500;

pub async fn measure(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    for store in Store::BOTH {
        for &stops in effort.pick::<&[usize]>(&[20_000], &[2000, 20_000]) {
            let etcd = store.start().await?;
            let serve = Serve::start(etcd.as_ref())?;
            drop(Crowd::join(&serve, DEAD)?);
            let mut living = Crowd::join(&serve, 20)?;
            let serials = await_lost(&serve).await?;
            let first = serve.place_stop("jobs/first".into()).await?;
            serve.cancel_jobs(1..stops).await?;
            sleep(Duration::from_secs(2)).await;

            report.group(format!("Forgetting {DEAD} workers after {stops} stops, {store}"));
            report.add("the controller's resident memory", "MiB", [serve.resident_mib()?]);
            let writer = etcd.as_ref().map_or(&serve.process, |etcd| &etcd.members[0]);
            let (before, sent) = (writer.written_mib()?, Instant::now());
            serve.post::<Recorded>("/v1/forget", &ForgetRequest { serials, reason: None }).await?;
            report.add("the forget", "ms", [millis(sent.elapsed())]);
            sleep(Duration::from_secs(2)).await;
            let written =
                report.add("written by the store", "MiB", [writer.written_mib()? - before]);
            let first: Verdict = serve.get(&format!("/v1/stops/{}", first.epoch)).await?;
            ensure!(first.state == VerdictState::Stopped && first.forgotten.len() == DEAD);
            let name = |what: &str| format!("forget, {stops} stops, {store}: {what}");
            report.target(name("MiB written"), written, 5.0);
            report.target(name("workers held"), living.end()?[0], 0.0);
        }
    }
    Ok(())
}

async fn await_lost(serve: &Serve) -> anyhow::Result<Vec<Serial>> {
    for _ in 0..60 {
        let status: Status = serve.get("/v1/status?limit=1000").await?;
        let lost = status.workers.iter().filter(|worker| worker.presence == Presence::Lost);
        let serials: Vec<_> = lost.map(|worker| worker.serial).collect();
        if serials.len() == DEAD {
            return Ok(serials);
        }
        sleep(Duration::from_millis(500)).await;
    }
    anyhow::bail!("the dead workers were never lost")
}
