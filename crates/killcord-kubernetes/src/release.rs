//! Lets every pod go, before an uninstall. An agent's mere end would leave its pods to freeze.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{bail, ensure};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::coordination::v1::Lease;
use killcord_proto::base::text;
use kube::Api;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::RELEASE_ANNOTATION;
use crate::objects::Pod;

const AGENTS: &str = "app.kubernetes.io/name=killcord,app.kubernetes.io/component=node";
const WEBHOOK: &str = "killcord";
const PATIENCE: Duration = Duration::from_secs(120);
/// A kubelet renews its node's lease every ten seconds.
const TWO_HEARTBEATS: Duration = Duration::from_secs(22);

pub async fn release() -> anyhow::Result<()> {
    let client = crate::client().await?;
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let agents =
        async || pods.list(&ListParams::default().labels(AGENTS)).await.map(|list| list.items);
    let is_told = |agent: &Pod| agent.annotation(RELEASE_ANNOTATION).is_some();

    let untold = agents().await?.into_iter().filter(|agent| !is_told(agent));
    let (running, absent): (Vec<_>, Vec<_>) = untold.partition(Pod::is_running);
    ensure!(
        absent.is_empty(),
        "nothing was changed, since the agents on {} are not running, and their pods would stay frozen",
        nodes(&absent)
    );
    let silent = on_silent_nodes(client.clone(), running).await?;
    ensure!(
        silent.is_empty(),
        "nothing was changed, since nothing is heard from {}, whose pods would stay frozen",
        nodes(&silent)
    );

    Api::<MutatingWebhookConfiguration>::all(client)
        .delete_opt(WEBHOOK, &DeleteParams::default())
        .await?;
    let told = Patch::Merge(json!({"metadata": {"annotations": {RELEASE_ANNOTATION: "true"}}}));
    let give_up_at = Instant::now() + PATIENCE;
    loop {
        let mut busy = agents().await?;
        // Only a release ends an agent with status 0.
        busy.retain(|agent| !agent.has_succeeded());
        if busy.is_empty() {
            return Ok(());
        } else if Instant::now() > give_up_at {
            bail!(
                "the agents on {} have not released their pods; the others have, and guard no more",
                nodes(&busy)
            );
        }
        for agent in busy.iter().filter(|agent| !is_told(agent)) {
            pods.patch_metadata(agent.name(), &PatchParams::default(), &told).await?;
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// A node that is cut off shows its pods as running for most of a minute.
async fn on_silent_nodes(client: kube::Client, mut agents: Vec<Pod>) -> kube::Result<Vec<Pod>> {
    let leases = Api::<Lease>::namespaced(client, "kube-node-lease");
    let heartbeats = async || -> kube::Result<HashMap<_, _>> {
        let all = leases.list(&ListParams::default()).await?.items.into_iter();
        Ok(all.filter_map(|it| it.metadata.name.zip(it.metadata.resource_version)).collect())
    };
    let (first, give_up_at) = (heartbeats().await?, Instant::now() + TWO_HEARTBEATS);
    while !agents.is_empty() && Instant::now() < give_up_at {
        sleep(Duration::from_secs(1)).await;
        let last = heartbeats().await?;
        agents.retain(|agent| last.get(&agent.spec.node_name) == first.get(&agent.spec.node_name));
    }
    Ok(agents)
}

fn nodes(agents: &[Pod]) -> String {
    text::some_of(agents.iter().map(|agent| &agent.spec.node_name))
}
