//! Narrow stops that a whole fleet watches, first at a steady rate and then as fast as they are taken.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use killcord_proto::api::Verdict;
use tokio::time::{sleep, sleep_until};

use super::Store;
use super::crowd::Crowd;
use crate::Effort;
use crate::fleet::Fleet;
use crate::report::{Report, millis};
use crate::serve::Serve;

const STOPS_A_SECOND: u64 = 100;
const SENDERS: usize = 8;
/// One stop in this many is followed, as an operator would, until its verdict shows the answers.
const FOLLOWED: u64 = 50;

pub async fn measure(report: &mut Report, effort: Effort, chosen: &[usize]) -> anyhow::Result<()> {
    let sizes =
        if chosen.is_empty() { effort.pick::<&[usize]>(&[1000], &[100, 1000]) } else { chosen };
    let runs =
        Store::BOTH.into_iter().flat_map(|store| sizes.iter().map(move |size| (store, *size)));
    for (store, watchers) in
        runs.chain(effort.pick(None, sizes.last().map(|size| (Store::Etcd(3), *size))))
    {
        let etcd = store.start().await?;
        let serve = etcd.as_ref().map_or_else(|| Serve::start(None), Serve::one_for_each_member)?;
        let dead = watchers / 50;
        let mut living = Crowd::join(&serve, watchers - dead)?;
        let bystanders = Fleet::join(&serve, 10).await?;
        let their_leases = bystanders.watch_leases();
        drop(Crowd::join(&serve, dead)?);
        report
            .group(format!("A flood of stops: {watchers} watchers, {dead} of them dead, {store}"));
        let seconds = effort.pick(15, if watchers < 1000 { 30 } else { 120 });
        let answered = steady(report, &serve, seconds, watchers - dead).await?;
        if let Some(etcd) = &etcd {
            let kib = etcd.size_mib().await? * 1024.0 / (seconds * STOPS_A_SECOND) as f64;
            report.add("etcd's growth for each stop, never compacted", "KiB", [kib]);
        }
        let broad = flat_out(report, &serve, Duration::from_secs(effort.pick(10, 30))).await?;
        report.add("the controllers' resident memory", "MiB", [serve.resident_mib()?]);
        let [lapsed, least_margin] = living.end()?;
        report.add("the least lease that a watcher had left", "ms", [least_margin]);
        let others = their_leases.end();
        report.add(
            "the same for ten others, on a thread of their own",
            "ms",
            [millis(others.least_margin)],
        );
        bystanders.leave().await;
        report.add("workers held", "", [lapsed + others.lapsed as f64]);
        let name = |what: &str| format!("flood, {watchers} watchers, {store}: {what}");
        report.target(name("workers held"), lapsed + others.lapsed as f64, 0.0);
        report.target(name("ms to be answered, at p99"), answered, 250.0);
        report.target(name("ms for the slowest broad stop"), broad, 200.0);
    }
    Ok(())
}

/// Returns the 99th percentile of the time to the last answer.
async fn steady(
    report: &mut Report,
    serve: &Serve,
    seconds: u64,
    living: usize,
) -> anyhow::Result<f64> {
    let (began, used) = (tokio::time::Instant::now(), serve.process.cpu_seconds()?);
    let due = stream::iter(0..seconds * STOPS_A_SECOND).then(async |job| {
        sleep_until(began + Duration::from_millis(job * 1000 / STOPS_A_SECOND)).await;
        job
    });
    let placing = due.map(async |job| {
        let sent = Instant::now();
        let mut verdict = serve.place_stop(format!("jobs/{job}")).await?;
        let committed = millis(sent.elapsed());
        while job % FOLLOWED == 0 && verdict.counts.stopped < living {
            ensure!(sent.elapsed().as_secs() < 30, "a stop stays at {:?}", verdict.counts);
            sleep(Duration::from_millis(10)).await;
            verdict = serve.get(&format!("/v1/stops/{}", verdict.epoch)).await?;
        }
        Ok((verdict.epoch, committed, (job % FOLLOWED == 0).then(|| millis(sent.elapsed()))))
    });
    let placed: Vec<_> = placing.buffer_unordered(1000).try_collect().await?;
    let cores = (serve.process.cpu_seconds()? - used) / began.elapsed().as_secs_f64();
    sleep(Duration::from_secs(1)).await;
    let answers = stream::iter(&placed).map(async |(epoch, committed, _)| {
        let verdict: Verdict = serve.get(&format!("/v1/stops/{epoch}")).await?;
        ensure!(verdict.counts.stopped == living, "a stop ended at {:?}", verdict.counts);
        // The verdict counts from the start of its write, so the sum has the write in it twice.
        Ok(committed + verdict.last_answer_ms.unwrap_or(f64::MAX))
    });
    let mut answers: Vec<f64> = answers.buffer_unordered(100).try_collect().await?;
    report.add("at 100 a second: committed", "ms", placed.iter().map(|it| it.1));
    report.add("at 100 a second: answered by the living", "ms", answers.clone());
    report.add(
        "at 100 a second: the verdict shows that",
        "ms",
        placed.iter().filter_map(|it| it.2),
    );
    report.add("at 100 a second: the first controller's processor", "cores", [cores]);
    answers.sort_by(f64::total_cmp);
    Ok(answers[answers.len() * 99 / 100])
}

/// Returns the longest that a stop on the whole fleet took to be committed meanwhile.
async fn flat_out(report: &mut Report, serve: &Serve, lasts: Duration) -> anyhow::Result<f64> {
    let (began, placed) = (Instant::now(), Cell::new(0));
    let sender = async |_| {
        while began.elapsed() < lasts {
            serve.place_stop(format!("jobs/more-{}", placed.replace(placed.get() + 1))).await?;
        }
        anyhow::Ok(())
    };
    let broad = async {
        let mut times = Vec::new();
        while began.elapsed() < lasts {
            sleep(Duration::from_secs(1)).await;
            let sent = Instant::now();
            let verdict = serve.place_stop("fleet".into()).await?;
            times.push(millis(sent.elapsed()));
            serve.resume(&verdict).await?;
        }
        Ok(times)
    };
    let (_, times) = tokio::try_join!(try_join_all((0..SENDERS).map(sender)), broad)?;
    report.add("flat out: stops taken", "/s", [f64::from(placed.get()) / lasts.as_secs_f64()]);
    report.add("flat out: a broad stop, committed", "ms", times.clone());
    Ok(times.into_iter().fold(0.0, f64::max))
}
