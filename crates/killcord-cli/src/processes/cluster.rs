//! `killcord node`, and the chart's other parts.

use anyhow::anyhow;
use killcord_controller::Tls;
use killcord_kubernetes::{gate, keeper, node, release, trust, webhook};
use tokio::signal::unix::{SignalKind, signal};

use super::listening;
use crate::args::{Cluster, Node};
use crate::exit::{Exit, Outcome};
use crate::output;

pub fn node(Node { cluster, node, pod, lease, ready_listen }: Node) -> Outcome {
    let _flushed_on_drop = listening::start_log();
    listening::abort_on_panic();
    node::run(node::Options { cluster, node, pod_uid: pod, lease, ready_at: ready_listen })?;
    Ok(Exit::Done)
}

pub async fn play(part: Cluster) -> Outcome {
    match part {
        Cluster::Gate => {
            output::line(
                "waiting until Killcord's agent on this node holds a lease for this pod, and no stop or pause covers it",
            );
            gate::wait().await?;
        }
        Cluster::Keep => keeper::keep()?,
        Cluster::Release => release::release().await?,
        Cluster::Trust { cluster, agents } => {
            until_terminated(trust::keep_trusting(&cluster, &agents)).await?
        }
        Cluster::Admit { listen, tls_cert, tls_key, image } => {
            let tls = Tls::load(&tls_cert, &tls_key).map_err(|why| anyhow!(why))?;
            let listener = listening::bind(listen, "the chart")?;
            until_terminated(async {
                webhook::serve(listener, tls.config(), &image).await;
                Ok(())
            })
            .await?;
        }
    }
    Ok(Exit::Done)
}

/// A container's first process is ended by no signal that it does not handle.
async fn until_terminated(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let _flushed_on_drop = listening::start_log();
    let mut terminated = signal(SignalKind::terminate())?;
    tokio::select! {
        ended = work => ended,
        _ = terminated.recv() => Ok(()),
    }
}
