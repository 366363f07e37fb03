//! `killcord doctor`: tries everything that a worker on this host depends on.

use std::time::{Duration, Instant};

use killcord_client::Client;
use killcord_net::linux;
use killcord_net::settings;
use killcord_net::socket::{PROXY_ADVICE, Socket};
use killcord_proto::base::role::Role;
use killcord_proto::base::scope;
use killcord_proto::base::time::{BootTime, WallTime, format_duration};
use killcord_supervisor::{Mechanism, try_out};
use serde::Serialize;
use serde_json::json;

use crate::access::login;
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Grade {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    grade: Grade,
    detail: String,
}

fn finding(check: impl ToString, grade: Grade, detail: impl ToString) -> Finding {
    Finding { check: check.to_string(), grade, detail: detail.to_string() }
}

pub async fn doctor(out: Output) -> Outcome {
    let mut findings = Vec::new();
    for mechanism in Mechanism::ALL {
        findings.push(containment(mechanism).await);
    }
    findings.push(clock().await);
    match login::client_for_each_controller() {
        Ok(clients) => {
            for client in clients {
                findings.extend(controller(&client).await);
            }
        }
        Err(error) => findings.push(finding("environment", Grade::Failed, error)),
    }
    let healthy = findings.iter().all(|finding| finding.grade != Grade::Failed);
    out.result(&json!({"healthy": healthy, "findings": findings}), || {
        let row = |f: &Finding| {
            [
                ["ok", "warning", "FAILED"][f.grade as usize].into(),
                f.check.clone(),
                f.detail.clone(),
            ]
        };
        output::table(findings.iter().map(row));
    });
    Ok(if healthy { Exit::Done } else { Exit::Failed })
}

async fn containment(mechanism: Mechanism) -> Finding {
    let Err(why) = try_out(mechanism).await else {
        return finding(mechanism, Grade::Ok, "a tree was frozen, thawed and killed");
    };
    let (grade, remedy) = match mechanism {
        Mechanism::Cgroup => (
            Grade::Warning,
            "Run it in a systemd unit with Delegate=yes, or under `systemd-run --user --scope`",
        ),
        Mechanism::PidNamespace => (
            Grade::Warning,
            "Allow unprivileged user namespaces, or give a container CAP_SYS_ADMIN",
        ),
        Mechanism::Subreaper => (
            Grade::Failed,
            "`killcord run` needs /proc, a subreaper, and signals that reach its command",
        ),
    };
    finding(mechanism, grade, format!("{why}. {remedy}"))
}

/// Leases assume that the boot clock runs within 10% of true.
async fn clock() -> Finding {
    let (boot, raw) = both_clocks();
    tokio::time::sleep(Duration::from_millis(400)).await;
    let (later_boot, later_raw) = both_clocks();
    let rate = later_boot.since(boot).as_secs_f64() / (later_raw - raw).as_secs_f64();
    let measured = format!("the boot clock runs at {:.1}% of the hardware's rate", rate * 100.0);
    if (0.9..=1.1).contains(&rate) {
        finding("clock", Grade::Ok, measured)
    } else {
        finding(
            "clock",
            Grade::Failed,
            format!("{measured}; limit the time daemon's slew to under 10%"),
        )
    }
}

/// Takes the tightest of several readings. Losing the CPU between the two clocks would look like slew.
fn both_clocks() -> (BootTime, Duration) {
    let read = |_| (linux::unslewed_time(), linux::boot_time(), linux::unslewed_time());
    let tightest = (0..10).map(read).min_by_key(|(before, _, after)| *after - *before);
    let (raw, boot, _) = tightest.expect("there are ten readings");
    (boot, raw)
}

async fn controller(client: &Client) -> Vec<Finding> {
    let (address, asked) = (client.address(), Instant::now());
    let reply = match client.whoami().await {
        Ok(reply) => reply,
        Err(error) if error.is_transient() => return vec![finding(address, Grade::Failed, error)],
        Err(error) => return vec![finding("token", Grade::Failed, error)],
    };
    let took = asked.elapsed();
    let mut findings = vec![match &reply.trouble {
        Some(trouble) => finding(address, Grade::Failed, format!("it gives no leases: {trouble}")),
        None if let Err(why) = try_the_stream(client).await => {
            finding(address, Grade::Failed, format!("commands reach it, but workers cannot: {why}"))
        }
        None => finding(
            address,
            Grade::Ok,
            format!("ready, with ledger {}; answered in {}", reply.ledger, format_duration(took)),
        ),
    }];
    findings.extend(reply.warnings.iter().map(|said| finding("store", Grade::Warning, said)));
    let apart = |a: WallTime, b: WallTime| a.since(b).max(b.since(a));
    let skew = apart(linux::now().wall, reply.time);
    if skew > Duration::from_secs(5) {
        let detail = format!(
            "{} from the controller's. Stops are unaffected, but logs will mislead; run NTP",
            format_duration(skew)
        );
        findings.push(finding("wall clock", Grade::Warning, detail));
    }
    let token = &reply.token;
    let scopes =
        if token.scopes.is_empty() { "all scopes".into() } else { scope::list(&token.scopes) };
    let described = format!("`{}` has the role {} on {scopes}", token.name, token.role);
    findings.push(match token.role {
        Role::Admin => {
            let remedy = format!(
                "For workers, set {} from `killcord token create NAME --role worker`",
                settings::TOKEN
            );
            finding(
                "token",
                Grade::Warning,
                format!("{described}, and so could lift its own stop. {remedy}"),
            )
        }
        Role::Worker => finding("token", Grade::Ok, described),
        _ => finding(
            "token",
            Grade::Ok,
            format!("{described}; it cannot be used with `killcord run`"),
        ),
    });
    findings
}

/// A proxy may open a WebSocket and then carry no frames, so this waits for a reply to one.
async fn try_the_stream(client: &Client) -> Result<(), String> {
    let silent = || format!("its WebSocket gave no reply; {PROXY_ADVICE}");
    let exchange = async {
        let mut socket = Socket::dial(client.settings(), client.address()).await?;
        socket.send_whole("{}".into()).await.map_err(|_| silent())?;
        socket.receive().await.map(drop).map_err(|_| silent())
    };
    tokio::time::timeout(Duration::from_secs(5), exchange).await.map_err(|_| silent())?
}
