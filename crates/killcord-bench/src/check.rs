//! One check, with a live guard renewing behind it.

use std::hint::black_box;
use std::time::Instant;

use killcord::internal::linux::boot_time;

use crate::allocations;
use crate::figure::Figure;
use crate::serve::Serve;

const CALLS: u32 = 100_000;
const BATCHES: usize = 200;

fn nanoseconds_each(mut call: impl FnMut()) -> f64 {
    let began = Instant::now();
    (0..CALLS).for_each(|_| call());
    began.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
}

pub async fn measure(serve: &Serve, ledger: &str) -> anyhow::Result<Vec<Figure>> {
    // It watches `jobs`, so its view holds every stop that the ledger suite places.
    let guard =
        serve.guard("prod/billing/agent-7").scope("zone/eu-1a").watch("jobs").connect().await?;
    let grant = guard.grant()?.derive("jobs/running")?;
    let check = || assert!(black_box(&grant).check().is_ok());
    let allocations = allocations::made_by(|| (0..CALLS).for_each(|_| check()));
    let (clock, checks): (Vec<_>, Vec<_>) = (0..BATCHES)
        .map(|_| (nanoseconds_each(|| _ = black_box(boot_time())), nanoseconds_each(check)))
        .unzip();
    let actions = (0..BATCHES / 10)
        .map(|_| nanoseconds_each(|| drop(grant.begin("action").expect("nothing is stopped"))));
    let figures = vec![
        Figure::new("a bare read of the boot clock", "ns", clock),
        Figure::new(format!("a check, with {ledger}"), "ns", checks),
        Figure::new(
            format!("allocations in {CALLS} checks, with {ledger}"),
            "",
            [allocations as f64],
        ),
        Figure::new(format!("an empty action, with {ledger}"), "ns", actions),
    ];
    guard.close().await;
    Ok(figures)
}
