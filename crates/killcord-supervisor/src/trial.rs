//! `doctor`'s trial of one kind of containment.
//!
//! It waits for events and races no deadline, so a loaded host is only slow to pass.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};
use std::time::Duration;

use killcord_net::linux::boot_time;
use killcord_proto::tree::switch::Order;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::channel::{Plan, Report, ToKeeper};
use crate::containment::{Containment, Mechanism};
use crate::launch::{self, Keeper};
use crate::priority;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Outlasts the trial.
const LEASE: Duration = Duration::from_secs(300);
/// Three processes that repeat their input, and end with it.
const ECHO: &str = "repeat() { while read -r line; do echo; done; }; repeat | repeat";

/// Freezes, thaws and kills a small tree. Trials must not overlap, and the caller must start no
/// other process meanwhile: it ends whatever a dead keeper leaves.
pub async fn try_out(mechanism: Mechanism) -> Result<(), String> {
    let is_subreaper = launch::become_subreaper();
    let plan = Plan {
        command: ["sh", "-c", ECHO].map(Into::into).to_vec(),
        lease: LEASE,
        grace: Duration::ZERO,
        containment: Containment::only(mechanism),
        user: None,
        nice: priority::current(),
        quota: None,
        doubt: None,
    };
    let (mut tree, trees_end) = socket_pair().map_err(|error| error.to_string())?;
    let connect = move |keeper: &mut Command| {
        keeper.stdin(trees_end.try_clone()?).stdout(trees_end.try_clone()?).stderr(Stdio::null());
        Ok(None)
    };
    let mut keeper = Keeper::launch(plan, &[mechanism], connect).await?;
    let outcome = tokio::time::timeout(TIMEOUT, exercise(&mut keeper, &mut tree))
        .await
        .unwrap_or(Err("the tree was not frozen, thawed and killed within a minute"));
    if outcome.is_err() && is_subreaper {
        keeper.kill();
        _ = keeper.end_orphans().await;
    }
    keeper.dismiss();
    Ok(outcome?)
}

fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}

async fn exercise(keeper: &mut Keeper, tree: &mut UnixStream) -> Result<(), &'static str> {
    let run = Order::Run { until: boot_time() + LEASE };
    keeper.tell(ToKeeper::Ticket(String::new())).await;
    keeper.order(1, run).await;
    _ = tree.write_u8(b'\n').await;
    echo(keeper, tree).await.ok_or("the tree did not start, or `sh` is missing")?;

    keeper.order(2, Order::Freeze).await;
    until(keeper, |report| matches!(report, Report::Frozen { order: 2 }))
        .await
        .ok_or("the tree ended before it was seen frozen")?;
    _ = tree.write_u8(b'\n').await;
    if tokio::time::timeout(Duration::from_millis(50), tree.read_u8()).await.is_ok() {
        return Err("the tree ran on after it was seen frozen");
    }

    keeper.order(3, run).await;
    echo(keeper, tree).await.ok_or("the tree ended instead of thawing")?;

    keeper.order(4, Order::Kill).await;
    until(keeper, |report| matches!(report, Report::Ended(_)))
        .await
        .ok_or("the keeper died before it had killed the tree")
}

async fn echo(keeper: &mut Keeper, tree: &mut UnixStream) -> Option<u8> {
    tokio::select! {
        byte = tree.read_u8() => byte.ok(),
        _ = until(keeper, |_| false) => None,
    }
}

/// `None` if the keeper goes first.
async fn until(keeper: &mut Keeper, wanted: impl Fn(&Report) -> bool) -> Option<()> {
    while !wanted(&keeper.report().await?) {}
    Some(())
}
