//! The gateway beside nginx, each with one thread, and a stop that cuts open streams.

mod nginx;
mod streams;

use std::net::SocketAddr;

use anyhow::{Context, ensure};
use killcord_proto::api::{BudgetList, BudgetSet, TokenInfo};
use serde_json::json;
use tokio::process::Command;

use self::nginx::Nginx;
use crate::Effort;
use crate::process::{Process, free_address};
use crate::report::Report;
use crate::serve::Serve;

const AGENT: &str = "agents/a";
const BUSY_CONNECTIONS: usize = 32;

struct Gateway {
    process: Process,
    address: SocketAddr,
}

impl Gateway {
    fn start(serve: &Serve, upstream: SocketAddr) -> anyhow::Result<Self> {
        let (mut command, address) = (serve.killcord()?, free_address()?);
        let options = format!(
            "gateway --threads 1 --listen {address} --upstream http://{upstream} --upstream-key-env KEY"
        );
        let (process, _) =
            Process::announced(command.args(options.split(' ')).env("KEY", "the-upstreams-key"))?;
        Ok(Self { process, address })
    }
}

pub async fn measure(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    requests(report, effort).await?;
    streams::measure(report, effort).await
}

async fn agent_key(serve: &Serve) -> anyhow::Result<String> {
    let agent: TokenInfo =
        serve.post("/v1/tokens", &json!({"name": "a", "role": "agent", "scopes": [AGENT]})).await?;
    agent.token.context("a new token has a secret")
}

async fn requests(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    let serve = Serve::start(None)?;
    let key = agent_key(&serve).await?;
    let upstream = Nginx::replying()?;
    let (nginx, gateway) =
        (Nginx::proxying(upstream.address)?, Gateway::start(&serve, upstream.address)?);
    // Usage is read only under a budget, and this one is far above what the run spends.
    let budget = json!({"name": "tokens", "scope": AGENT, "unit": "tokens", "limit": 1e12, "per": "1mo", "then": "wait", "wait": 5});
    serve.post::<BudgetSet>("/v1/budgets", &budget).await?;
    let mut samples = <[[Vec<f64>; 2]; 2]>::default();
    for _ in 0..effort.pick(1, 10) {
        for (address, [latency, throughput]) in
            [nginx.address, gateway.address].into_iter().zip(&mut samples)
        {
            latency.push(wrk(address, &key, 1).await?.median_us);
            throughput.push(wrk(address, &key, BUSY_CONNECTIONS).await?.each_second);
        }
    }
    let BudgetList { budgets } = serve.get("/v1/budgets").await?;
    ensure!(budgets[0].counts.iter().any(|it| it.spent > 0.0), "the gateway read no usage");
    report.group("A request through a proxy with one thread");
    let mut add = |name: &str, [latency, throughput]: [Vec<f64>; 2]| {
        (
            report.add(format!("{name}: latency on one connection"), "µs", latency),
            report.add(
                format!("{name}: requests on {BUSY_CONNECTIONS} connections"),
                "/s",
                throughput,
            ),
        )
    };
    let [of_nginx, of_gateway] = samples;
    let (of_nginx, of_gateway) = (add("nginx", of_nginx), add("Killcord", of_gateway));
    report.target("the gateway's latency, over nginx's", of_gateway.0 / of_nginx.0, 1.15);
    report.target("nginx's throughput, over the gateway's", of_nginx.1 / of_gateway.1, 1.0 / 0.9);
    Ok(())
}

struct Load {
    median_us: f64,
    each_second: f64,
}

async fn wrk(address: SocketAddr, key: &str, connections: usize) -> anyhow::Result<Load> {
    let ran = Command::new("wrk")
        .args(["--threads", "1", "--duration", "1s", "--connections", &connections.to_string()])
        .args(["--script", concat!(env!("CARGO_MANIFEST_DIR"), "/src/gateway/request.lua")])
        .args(["--header", &format!("Authorization: Bearer {key}")])
        .arg(format!("http://{address}/v1/chat/completions"))
        .output()
        .await?;
    let (median_us, each_second, failed): (f64, f64, u64) =
        serde_json::from_slice(&ran.stderr).with_context(|| format!("wrk failed: {ran:?}"))?;
    ensure!(failed == 0, "{failed} requests failed");
    Ok(Load { median_us, each_second })
}
