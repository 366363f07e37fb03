//! The little that Killcord reads of a pod. A whole one would take many times the memory.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::gate;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub init_containers: Vec<Container>,
    pub containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub liveness_probe: Option<Probe>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Probe {
    pub tcp_socket: Option<IgnoredAny>,
    pub period_seconds: Option<u32>,
    pub failure_threshold: Option<u32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    conditions: Vec<Condition>,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
    ephemeral_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    #[serde(rename = "containerID")]
    container_id: String,
    state: State,
    last_state: State,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct State {
    running: Option<IgnoredAny>,
    terminated: Option<Termination>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Termination {
    exit_code: i32,
}

#[derive(Clone, Debug, Deserialize)]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
}

impl Pod {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, name: &str) -> Option<&str> {
        Some(self.metadata.annotations.as_ref()?.get(name)?)
    }

    /// Whether it is running, on a node that the API server hears from.
    pub fn is_running(&self) -> bool {
        let is =
            |kind| self.status.conditions.iter().any(|it| it.kind == kind && it.status == "True");
        // A silent node's pods lose only the first of these.
        (is("Ready") || !is("ContainersReady"))
            && self.status.container_statuses.iter().any(|it| it.state.running.is_some())
    }

    /// Whether a container has just ended with status 0.
    pub fn has_succeeded(&self) -> bool {
        let states =
            self.status.container_statuses.iter().flat_map(|it| [&it.state, &it.last_state]);
        states.flat_map(|it| &it.terminated).any(|it| it.exit_code == 0)
    }

    /// Whether it has a gate, and the kubelet has not reported anything else to have started.
    pub fn is_before_gate(&self) -> bool {
        let status = &self.status;
        let all = [
            &status.init_container_statuses,
            &status.container_statuses,
            &status.ephemeral_container_statuses,
        ];
        let is_unstarted =
            |it: &ContainerStatus| it.name == gate::NAME || it.container_id.is_empty();
        self.spec.init_containers.iter().any(|it| it.name == gate::NAME)
            && all.into_iter().flatten().all(is_unstarted)
    }
}

impl k8s_openapi::Resource for Pod {
    const API_VERSION: &str = "v1";
    const GROUP: &str = "";
    const KIND: &str = "Pod";
    const VERSION: &str = "v1";
    const URL_PATH_SEGMENT: &str = "pods";
    type Scope = k8s_openapi::NamespaceResourceScope;
}

impl k8s_openapi::Metadata for Pod {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
