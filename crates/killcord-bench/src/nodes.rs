//! A very large fleet, carried a hundred workers to a connection as a node's agent carries its pods.
//!
//! The workers are the shipped machines, all on one thread. They have no cgroups to freeze.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use killcord_guard::roles;
use killcord_net::link::{Event, Link};
use killcord_net::linux::boot_time;
use killcord_net::random;
use killcord_net::settings::Settings;
use killcord_net::socket::Socket;
use killcord_proto::base::spec::Spec;
use killcord_proto::base::time::BootTime;
use killcord_proto::wire::{ToWorker, encode_bundle};
use killcord_proto::worker::bundle::{Bundle, Output};
use killcord_proto::worker::{Setup, Worker};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::Effort;
use crate::fleet::{LEASE, scope};
use crate::report::{Report, millis};
use crate::serve::Serve;

const PODS_PER_NODE: usize = 100;

#[derive(Clone, Copy, Default)]
struct Standing {
    /// The end of the lease that ends first, once all its pods have had one.
    leased_until: Option<BootTime>,
    /// How many leases have run out before the next came.
    lapses: usize,
}

async fn node(settings: Arc<Settings>, first: usize, standing: watch::Sender<Standing>) {
    let pod = |number| {
        let scopes = vec![scope(number).parse().expect("it is a scope")];
        let (name, lease_ms) = (format!("pod-{number}"), LEASE.as_millis() as u64);
        let spec = Spec { name, scopes, lease_ms, ..Spec::default() };
        Worker::new(Setup { spec, has_external_work: false, inherited: None, seed: random() })
    };
    let mut pods = Vec::from_iter((first..first + PODS_PER_NODE).map(pod));
    let places: HashMap<_, _> = pods.iter().map(Worker::entry).zip(0..).collect();
    let mut pods = Vec::from_iter(&mut pods);
    let (mut bundle, mut link, mut lapses) = (Bundle::new(LEASE, random::<1>()[0]), Link::Down, 0);
    loop {
        let mut failure = None;
        while let Some(output) = bundle.poll(&mut pods, boot_time()) {
            match output {
                Output::Dial => {
                    let to = settings.clone();
                    let dial = async move { Socket::dial(&to, &to.addresses[0]).await };
                    link = Link::Dialling(Box::pin(dial));
                }
                Output::HangUp => link = Link::Down,
                Output::Send(messages) => {
                    for frame in encode_bundle(&messages) {
                        failure = link.send(frame).await.or(failure);
                    }
                }
            }
        }
        let wake_at = pods.iter().map(|pod| pod.wake_at()).fold(bundle.wake_at(), BootTime::min);
        let mut next = match failure {
            None => timeout(wake_at.since(boot_time()), link.next()).await.ok(),
            failure => failure,
        };
        while let Some(event) = next {
            let now = boot_time();
            match event {
                Event::Connected(socket) => {
                    link = Link::Up(socket);
                    bundle.on_connected(&mut pods, now);
                }
                Event::Received(message) => {
                    bundle.on_message(&message);
                    if let Some(&place) = message.entry().and_then(|entry| places.get(&entry)) {
                        let pod: &mut Worker = pods[place];
                        let has_lapsed = pod.lease_end().is_some_and(|end| end <= now);
                        lapses +=
                            usize::from(has_lapsed && matches!(message, ToWorker::Lease { .. }));
                        pod.on_message(message, now);
                    }
                }
                Event::Failed(_) => {
                    link = Link::Down;
                    bundle.on_disconnected(&mut pods, now);
                }
            }
            next = link.next().now_or_never();
        }
        let leased_until = pods.iter().map(|pod| pod.lease_end()).min().flatten();
        standing.send_replace(Standing { leased_until, lapses });
    }
}

/// Returns once every pod has a lease that it asked for after the call.
async fn all_renewed(nodes: &mut [watch::Receiver<Standing>]) -> anyhow::Result<()> {
    let fresh = Some(boot_time() + LEASE);
    for node in nodes {
        timeout(Duration::from_secs(120), node.wait_for(|it| it.leased_until > fresh)).await??;
    }
    Ok(())
}

pub async fn measure(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    let workers: usize = effort.pick(10_000, 100_000);
    let mut serve = Serve::with(None, &[format!("--workers-per-token={}", 2 * workers)])?;
    let settings = Arc::new(serve.settings()?);
    let (mut nodes, mut tasks) = (Vec::new(), Vec::new());
    for first in (0..workers).step_by(PODS_PER_NODE) {
        let (standing, seen) = watch::channel(Standing::default());
        tasks.push(roles::spawn(node(settings.clone(), first, standing))?);
        nodes.push(seen);
        sleep(Duration::from_millis(10)).await;
    }
    all_renewed(&mut nodes).await?;
    let lapses = |nodes: &[watch::Receiver<Standing>]| -> usize {
        nodes.iter().map(|node| node.borrow().lapses).sum()
    };

    let [mut cores, mut stops, mut back, mut memory] = <[Vec<f64>; 4]>::default();
    for _ in 0..effort.pick(2, 10) {
        let (began, used) = (Instant::now(), serve.process.cpu_seconds()?);
        sleep(Duration::from_secs(1)).await;
        cores.push((serve.process.cpu_seconds()? - used) / began.elapsed().as_secs_f64());
    }
    for _ in 0..effort.pick(1, 5) {
        let sent = Instant::now();
        let verdict = serve.stop_all_of("fleet", workers).await?;
        stops.push(millis(sent.elapsed()));
        serve.resume(&verdict).await?;
        sleep(Duration::from_secs(2)).await;
        all_renewed(&mut nodes).await?;
    }
    memory.push(serve.resident_mib()?);
    let lapsed_before = lapses(&nodes);
    for _ in 0..effort.pick(1, 3) {
        let killed = Instant::now();
        serve.restart()?;
        all_renewed(&mut nodes).await?;
        back.push(millis(killed.elapsed()));
        sleep(Duration::from_secs(3)).await;
        memory.push(serve.resident_mib()?);
    }
    tasks.iter().for_each(|task| task.abort());

    report.group(format!("{workers} workers, {PODS_PER_NODE} to a connection"));
    let stop = report.add("a stop on all of them", "ms", stops);
    let cores = report.add("processor at rest", "cores", cores);
    let memory = report.add("the most resident memory", "MiB", memory.into_iter().reduce(f64::max));
    report.add("from SIGKILL until all have a new lease", "ms", back);
    report.target(format!("ms to `stopped` for {workers} bundled workers"), stop, 1000.0);
    report.target(format!("cores at rest with {workers} bundled workers"), cores, 0.5);
    report.target(format!("MiB with {workers} bundled workers"), memory, 400.0);
    report.target("lapses before the restarts", lapsed_before as f64, 0.0);
    report.target("lapses in the restarts", (lapses(&nodes) - lapsed_before) as f64, 0.0);
    Ok(())
}
