//! `killcord node`: the agent. This file has its start and its end, and `agent` has its life.

mod agent;
mod changes;
mod guarded;
mod login;
mod lookout;
mod pods;
mod wishes;
mod witness;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setpriority_process, setrlimit};
use tokio::runtime::Builder;
use tokio::sync::watch;

use self::agent::Agent;
use self::lookout::Lookout;
use self::wishes::Wishes;
use crate::keeper::Keeper;
use crate::{cgroup, table};

/// Below this, the keeper would look too seldom.
pub const SHORTEST_LEASE: Duration = Duration::from_secs(2);
/// How long gates are still opened after a release, for stopped pods that the kubelet starts again.
const LAST_GATES_TAKE: Duration = Duration::from_secs(30);

pub struct Options {
    pub cluster: String,
    pub node: String,
    /// Of the agent's own pod.
    pub pod_uid: String,
    pub lease: Duration,
    /// It listens here once it could take over, so that an upgrade waits for that.
    pub ready_at: SocketAddr,
}

/// Returns only on a release or a failure. Any other end leaves the pods to the keeper and the next agent.
pub fn run(options: Options) -> anyhow::Result<()> {
    let (root, lease) = (cgroup::pods_root()?, options.lease);
    // The threads and the keeper inherit both. The witness has three files open for each container.
    _ = setpriority_process(None, -20);
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let wishes = follow_the_api(Arc::new(options))?;
    tracing::info!("waiting for any other agent on this node to end");
    let _lock = table::lock().context("cannot lock the node's /run/killcord")?;
    let lookout = Lookout::start(&root)?;
    let gates = lookout.gates.clone();

    let runtime = Builder::new_current_thread().enable_all().build()?;
    let mut agent = runtime.block_on(async { Agent::take_over(lease, lookout, wishes) })?;
    let (keeper, pods_root) = (Keeper::start(&root)?, root.clone());
    let minder =
        std::thread::Builder::new().name("minder".into()).spawn(move || keeper.mind(&pods_root))?;
    tracing::info!("guarding this node");
    let has_waiting_pods = runtime.block_on(agent.guard_until_released())?;

    table::remove()?;
    _ = minder.join();
    // All of them, so that none stays frozen even if an earlier agent got only this far.
    cgroup::pods(&root).for_each(|(_, pod)| _ = pod.set_frozen(false));
    gates.open_all();
    tracing::info!("every pod has been released");
    std::thread::sleep(if has_waiting_pods { LAST_GATES_TAKE } else { Duration::from_secs(1) });
    Ok(())
}

fn follow_the_api(options: Arc<Options>) -> anyhow::Result<watch::Receiver<Wishes>> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let client = runtime.block_on(crate::client())?;
    let (sender, wishes) = watch::channel(Wishes::default());
    let (mut first, ready_at) = (wishes.clone(), options.ready_at);
    runtime.spawn(async move {
        _ = first.changed().await;
        login::read_the_present().await;
        let _listener = TcpListener::bind(ready_at)
            .inspect_err(|error| tracing::error!("cannot listen on {ready_at}: {error}"));
        std::future::pending::<()>().await;
    });
    let follow = move || runtime.block_on(wishes::follow(client, options, sender));
    std::thread::Builder::new().name("api".into()).spawn(follow)?;
    Ok(wishes)
}
