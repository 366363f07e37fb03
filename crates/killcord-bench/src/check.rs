//! One check, with a live guard renewing behind it, beside the peers' checks.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::ensure;
use killcord_net::linux::boot_time;
use serde_json::json;
use unleash_yggdrasil::{Context, EngineState};

use crate::peers::etcd::{self, Cluster};
use crate::peers::redis::{self, FLAG, Redis};
use crate::process::beside_this_executable;
use crate::report::Report;
use crate::serve::Serve;
use crate::{Effort, allocations};

const STOPS: usize = 100_000;
const BATCH: Duration = Duration::from_millis(5);

/// Makes that many calls, and gives the nanoseconds that each took.
type Batch<'a> = Box<dyn FnMut(u32) -> f64 + 'a>;

pub struct Subject<'a> {
    pub name: &'static str,
    /// Called once on each thread.
    prepare: Box<dyn Fn() -> Batch<'a> + Sync + 'a>,
}

pub fn subject<'a, C: FnMut() + 'a>(
    name: &'static str,
    prepare: impl Fn() -> C + Sync + 'a,
) -> Subject<'a> {
    let prepare = move || -> Batch<'a> {
        let mut call = prepare();
        Box::new(move |calls| {
            let began = Instant::now();
            (0..calls).for_each(|_| call());
            began.elapsed().as_secs_f64() * 1e9 / f64::from(calls)
        })
    };
    Subject { name, prepare: Box::new(prepare) }
}

/// The subjects take turns, and every thread runs the same one at the same time.
pub fn interleave(subjects: &[Subject], threads: usize, turns: usize) -> Vec<Vec<f64>> {
    let together = Barrier::new(threads);
    let one_thread = || {
        let mut batches: Vec<_> = subjects.iter().map(|subject| (subject.prepare)()).collect();
        let mut samples = vec![Vec::new(); subjects.len()];
        for _ in 0..turns {
            for (batch, samples) in batches.iter_mut().zip(&mut samples) {
                batch(5);
                let calls = (BATCH.as_nanos() as f64 / batch(10)).ceil() as u32;
                together.wait();
                samples.push(batch(calls));
            }
        }
        samples
    };
    std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(one_thread)).collect();
        let each: Vec<_> =
            running.into_iter().map(|thread| thread.join().expect("a check failed")).collect();
        (0..subjects.len())
            .map(|n| each.iter().flat_map(|samples| samples[n].clone()).collect())
            .collect()
    })
}

pub async fn measure(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    let (serve, redis, cluster) = (Serve::start(None)?, Redis::start()?, Cluster::start(1).await?);
    let stops = effort.pick(STOPS / 10, STOPS);
    serve.cancel_jobs(0..stops).await?;
    // It watches `jobs`, so its view holds every one of those stops.
    let guard =
        serve.guard("prod/billing/agent-7").scope("zone/eu-1a").watch("jobs").connect().await?;
    let grant = &guard.grant()?.derive("jobs/running")?;

    let flags = json!({"version": 2, "features": [{"name": "work", "enabled": true, "strategies": [{
        "name": "default",
        "constraints": [{"contextName": "userId", "operator": "NOT_IN", "values": ["agent-8"]}],
    }]}]});
    let unleash = &EngineState::default();
    unleash.take_state(serde_json::from_value(flags.clone())?);
    let context = &Context { user_id: Some("agent-7".into()), ..Context::default() };

    let check = move || assert!(black_box(grant).check().is_ok());
    let subjects = [
        subject("a read of the boot clock", || || _ = black_box(boot_time())),
        subject("Killcord: a check", || check),
        subject("Killcord: an empty action", || {
            || drop(grant.begin("action").expect("nothing is stopped"))
        }),
        subject("Unleash's engine", || {
            || assert!(unleash.is_enabled(black_box("work"), context, &None))
        }),
        subject("Redis GET", || {
            let mut connection = redis::client(redis.address)
                .and_then(|client| client.get_connection())
                .expect("Redis is up");
            move || ::redis::cmd("GET").arg(FLAG).exec(&mut connection).expect("Redis is up")
        }),
        subject("etcd read", || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .expect("a runtime starts");
            let mut client =
                runtime.block_on(etcd::Client::connect(&cluster.urls[0])).expect("etcd is up");
            move || drop(runtime.block_on(client.get()).expect("etcd is up"))
        }),
    ];
    let turns = effort.pick(10, 200);
    let [one, two] = [(1, "one thread"), (2, "two threads")].map(|(threads, title)| {
        report.group(format!("A check from Rust on {title}, with {stops} stops in the ledger"));
        let measured = subjects.iter().zip(interleave(&subjects, threads, turns));
        let medians: Vec<_> =
            measured.map(|(subject, samples)| report.add(subject.name, "ns", samples)).collect();
        medians[1] / medians[0]
    });
    report.target("a Rust check, over the clock read", one, 1.5);
    // Two threads may share a core, which slows the clock read too. The allowance is for noise.
    report.target("that ratio on two threads, over one", two / one, 1.05);
    let allocations = allocations::made_by(|| (0..STOPS).for_each(|_| check()));
    report.target(format!("allocations in {STOPS} checks"), allocations as f64, 0.0);
    guard.close().await;

    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/check.py");
    let mut python = serve.client(beside_this_executable("../bench/venv/bin/python")?);
    python.env("PYTHONPATH", beside_this_executable("../bench")?);
    let ran = python
        .args([script, &turns.to_string(), &redis.address.to_string()])
        .args([&cluster.urls[0], &flags.to_string()])
        .output()?;
    ensure!(ran.status.success(), "{script} failed: {}", String::from_utf8_lossy(&ran.stderr));
    report.group(format!("A check from Python, with {stops} stops in the ledger"));
    let measured: Vec<(String, Vec<f64>)> = serde_json::from_slice(&ran.stdout)?;
    let medians: BTreeMap<_, _> = measured
        .into_iter()
        .map(|(name, samples)| (name.clone(), report.add(name, "ns", samples)))
        .collect();
    report.target(
        "a Python check, over time.clock_gettime",
        medians["Killcord: a check"] / medians["time.clock_gettime"],
        1.0,
    );
    report.target(
        "an empty Python action, over a block under nullcontext",
        medians["Killcord: an empty action"]
            / medians["an empty block under contextlib.nullcontext"],
        1.0,
    );
    Ok(())
}
