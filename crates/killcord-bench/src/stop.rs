//! A stop of fifty guards, each on its own connection, from the HTTP request to `stopped`.

use std::time::{Duration, Instant};

use anyhow::ensure;
use killcord::Refusal;
use killcord_proto::api::{ResumeRequest, Resumed};
use killcord_proto::tally::Proof;

use crate::figure::Figure;
use crate::serve::Serve;

const GUARDS: usize = 50;
const STOPS: usize = 200;

pub async fn measure(serve: &Serve, ledger: &str) -> anyhow::Result<Vec<Figure>> {
    let mut guards = Vec::new();
    for number in 0..GUARDS {
        guards.push(serve.guard(&format!("fleet/{number}")).connect().await?);
    }
    let mut times = Vec::new();
    for _ in 0..STOPS {
        // Lets the last resume arrive, and the machine go as idle as it is before a real stop.
        tokio::time::sleep(Duration::from_millis(20)).await;
        let grants = guards.iter().map(|guard| guard.grant()).collect::<Result<Vec<_>, _>>()?;
        let sent = Instant::now();
        let verdict = serve.stop("fleet".into()).await?;
        times.push(sent.elapsed().as_secs_f64() * 1e3);
        ensure!(verdict.state == Proof::Stopped && verdict.counts.stopped == GUARDS, "{verdict:?}");
        ensure!(
            grants.iter().all(|grant| matches!(grant.check(), Err(Refusal::Stopped { .. }))),
            "a guard was not stopped"
        );
        let _: Resumed = serve
            .call("/v1/resumes", &ResumeRequest { epochs: vec![verdict.epoch], reason: None })
            .await?;
    }
    Ok(vec![Figure::new(
        format!("a stop confirmed by {GUARDS} guards, with {ledger}"),
        "ms",
        times,
    )])
}
