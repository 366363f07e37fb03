//! Lets every pod go, before an uninstall. An agent's mere end would leave its pods to freeze.

use std::time::Duration;

use anyhow::{bail, ensure};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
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

pub async fn release() -> anyhow::Result<()> {
    let client = crate::client().await?;
    let pods = Api::<Pod>::default_namespaced(client.clone());
    let agents =
        async || pods.list(&ListParams::default().labels(AGENTS)).await.map(|list| list.items);
    let is_told = |agent: &Pod| agent.annotation(RELEASE_ANNOTATION).is_some();

    let mut absent = agents().await?;
    absent.retain(|agent| !agent.is_running() && !is_told(agent));
    ensure!(
        absent.is_empty(),
        "nothing was changed, since the agents on {} are not running, and their pods would stay frozen",
        nodes(&absent)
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

fn nodes(agents: &[Pod]) -> String {
    text::some_of(agents.iter().map(|agent| &agent.spec.node_name))
}
