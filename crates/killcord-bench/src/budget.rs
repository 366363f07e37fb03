//! What a budget costs and what it bounds, beside a limiter made of Redis's INCR.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use killcord::{Grant, Refusal};
use killcord_proto::api::{BudgetList, BudgetSet};
use serde_json::json;

use crate::Effort;
use crate::check::{interleave, subject};
use crate::fleet::Fleet;
use crate::peers::etcd::Cluster;
use crate::peers::redis::{self, Redis};
use crate::report::{Report, millis};
use crate::serve::Serve;

const LIMIT: u64 = 1000;
const RACERS: usize = 20;
const BETWEEN_EFFECTS: Duration = Duration::from_millis(20);

pub async fn measure(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    cost(report, effort).await?;
    tenants(report, effort, Serve::start(None)?, "the embedded store").await?;
    let cluster = Cluster::start(3).await?;
    tenants(report, effort, Serve::one_for_each_member(&cluster)?, "three controllers on etcd")
        .await?;
    drop(cluster);
    through_a_restart(report).await
}

async fn set_budget(serve: &Serve, limit: u64, then: &str) -> anyhow::Result<()> {
    let terms = json!({"name": "emails", "scope": "tools/email", "each": "tenants", "limit": limit, "per": "1mo", "then": then, "wait": "10s"});
    serve.post::<BudgetSet>("/v1/budgets", &terms).await.map(drop)
}

async fn join(serve: &Serve, workers: usize) -> anyhow::Result<Fleet> {
    Fleet::join_with(workers, |scope| serve.guard(scope).watch("tools").watch("tenants")).await
}

fn email(fleet: &Fleet, worker: usize, tenant: usize) -> anyhow::Result<Grant> {
    Ok(fleet.0[worker % fleet.0.len()]
        .grant()?
        .derive("tools/email")?
        .derive(&format!("tenants/{tenant}"))?)
}

fn act(grant: &Grant) -> Result<(), Refusal> {
    loop {
        match grant.begin("action") {
            Err(held) if held.is_held() => grant.allowed_blocking(None)?,
            begun => return begun.map(drop),
        }
    }
}

async fn cost(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    let (plain, budgeted) = (Serve::start(None)?, Serve::start(None)?);
    set_budget(&budgeted, 1_000_000_000_000, "wait").await?;
    let fleets = [join(&plain, 1).await?, join(&budgeted, 1).await?];
    let grants = [&email(&fleets[0], 0, 0)?, &email(&fleets[1], 0, 0)?];
    let (quick, durable) = (Redis::with(&[])?, Redis::start()?);
    let incr = |server: &Redis| {
        let mut connection =
            redis::client(server.address).and_then(|it| it.get_connection()).expect("Redis is up");
        move || ::redis::cmd("INCR").arg("count").exec(&mut connection).expect("Redis is up")
    };
    let subjects = [
        subject("Killcord: an empty action", || || act(grants[0]).expect("nothing is stopped")),
        subject("Killcord: the same under a budget", || {
            || act(grants[1]).expect("nothing is stopped")
        }),
        subject("Redis INCR, as Redis ships", || incr(&quick)),
        subject("Redis INCR, with every write synced", || incr(&durable)),
    ];
    report.group("An action under a budget");
    let measured = subjects.iter().zip(interleave(&subjects, 1, effort.pick(20, 200)));
    let medians =
        Vec::from_iter(measured.map(|(subject, samples)| report.add(subject.name, "ns", samples)));
    report.target("a budgeted action, over a plain one", medians[1] / medians[0], 1.5);
    Ok(())
}

/// Each tenant acts once a second, on one of the workers.
async fn tenants(
    report: &mut Report,
    effort: Effort,
    serve: Serve,
    store: &str,
) -> anyhow::Result<()> {
    let (tenants, rounds) = (effort.pick(1000, 10_000), effort.pick(3, 20));
    let fleet = join(&serve, 50).await?;
    set_budget(&serve, LIMIT, "pause").await?;
    let (watch, start) =
        (fleet.watch_leases(), tokio::time::Instant::now() + Duration::from_secs(1));
    let grants = (0..tenants)
        .map(|tenant| email(&fleet, tenant, tenant))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let working = grants.into_iter().enumerate().map(|(tenant, grant)| {
        tokio::spawn(async move {
            let mut waits = Vec::new();
            for round in 0..rounds {
                let due = Duration::from_secs(round)
                    + Duration::from_secs(1).mul_f64(tenant as f64 / tenants as f64);
                tokio::time::sleep_until(start + due).await;
                let asked = Instant::now();
                while grant.begin("action").is_err() {
                    grant.allowed().await?;
                }
                waits.push(millis(asked.elapsed()));
            }
            anyhow::Ok(waits)
        })
    });
    let waits = try_join_all(working).await?.into_iter().collect::<anyhow::Result<Vec<_>>>()?;
    let (lapsed, resident) = (watch.end().lapsed, serve.resident_mib()?);
    report.group(format!(
        "{tenants} tenants under one budget, each acting once a second, with {store}"
    ));
    report.add("the wait for a tenant's first action", "ms", waits.iter().map(|it| it[0]));
    report.add("the wait for any action", "ms", waits.iter().flatten().copied());
    report.add("the longest wait", "ms", waits.iter().flatten().copied().max_by(f64::total_cmp));
    report.add("the controllers' memory", "MiB", [resident]);
    fleet.leave().await;
    let counts = serve.get::<BudgetList>("/v1/budgets?limit=1000").await?.budgets.remove(0).counts;
    let wrong = counts.iter().filter(|it| it.spent != rounds as f64 || it.trip.is_some()).count();
    report.target(
        format!("workers held, or tenants miscounted, with {store}"),
        (lapsed + wrong) as f64,
        0.0,
    );
    Ok(())
}

/// Runs the racers for a while, and `restart` once half the limit is spent. Gives the effects made.
fn race<A: FnMut() -> bool>(
    racer: impl Fn(usize) -> A + Sync,
    restart: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<u64> {
    let (effects, until) = (AtomicU64::new(0), Instant::now() + Duration::from_secs(6));
    std::thread::scope(|threads| {
        for number in 0..RACERS {
            let (racer, effects) = (&racer, &effects);
            threads.spawn(move || {
                let mut may_act = racer(number);
                while Instant::now() < until {
                    effects.fetch_add(may_act().into(), Ordering::Relaxed);
                    std::thread::sleep(BETWEEN_EFFECTS);
                }
            });
        }
        while effects.load(Ordering::Relaxed) < LIMIT / 2 && Instant::now() < until {
            std::thread::sleep(Duration::from_millis(1));
        }
        restart()
    })?;
    Ok(effects.into_inner())
}

async fn through_a_restart(report: &mut Report) -> anyhow::Result<()> {
    report.group(format!(
        "Effects under a limit of {LIMIT}, with the server killed and restarted halfway"
    ));
    let mut serve = Serve::start(None)?;
    let fleet = join(&serve, RACERS).await?;
    set_budget(&serve, LIMIT, "wait").await?;
    let racer = |worker| {
        let grant = email(&fleet, worker, 0).expect("nothing is stopped");
        move || grant.begin("action").is_ok()
    };
    let effects = report.add("Killcord", "", [race(racer, || serve.restart())? as f64]);
    report.target("effects through a restart, over the limit", effects / LIMIT as f64, 1.0);

    let servers =
        [("as Redis ships", Redis::with(&[])?), ("with every write synced", Redis::start()?)];
    for (persistence, mut server) in servers {
        let address = server.address;
        let incr = move || {
            ::redis::cmd("INCR")
                .arg("count")
                .query::<u64>(&mut redis::client(address)?.get_connection()?)
        };
        let effects =
            race(|_| move || incr().is_ok_and(|count| count <= LIMIT), || server.restart())?;
        report.add(format!("Redis INCR, {persistence}"), "", [effects as f64]);
    }
    Ok(())
}
