//! What the API server says should be guarded. Nothing that it says is taken as proof of a stop.
//!
//! It has a thread of its own, so that the API server can delay no lease.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Namespace, Node};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use killcord_proto::base::mode::Mode;
use killcord_proto::base::spec::Spec;
use killcord_proto::base::time::millis;
use kube::core::PartialObjectMeta;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Resource};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Options;
use crate::objects::Pod;
use crate::scopes::{self, Site};
use crate::{GUARD_LABEL, RELEASE_ANNOTATION, probes};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const SYSTEM: [&str; 3] = ["kube-system", "kube-public", "kube-node-lease"];
const RETRY_AFTER: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(5);
/// A page is in memory whole.
const PAGE: u32 = 20;

#[derive(Clone, PartialEq, Eq)]
pub enum Wish {
    Guard {
        spec: Spec,
        is_before_gate: bool,
        /// What is wrong with its annotation.
        trouble: Option<String>,
    },
    Unguarded,
}

#[derive(Default, PartialEq, Eq)]
pub struct Wishes {
    /// By UID. A pod that is missing stays as it is, since its deletion from the API proves nothing.
    pub pods: HashMap<String, Wish>,
    pub is_released: bool,
}

/// What is asked only once about a pod.
#[derive(Default)]
struct Learned {
    workload: Option<String>,
    /// A mode short of `enforce`, which a direct read of the namespace has borne out.
    lenient: Option<Option<Mode>>,
}

struct Follower {
    client: Client,
    options: Arc<Options>,
    pods: Store<Pod>,
    namespaces: Store<PartialObjectMeta<Namespace>>,
    nodes: Store<PartialObjectMeta<Node>>,
    learned: HashMap<String, Learned>,
}

/// Keeps `wishes` up to date for good. It is first sent when everything has been listed.
pub async fn follow(client: Client, options: Arc<Options>, wishes: watch::Sender<Wishes>) {
    let all = || watcher::Config::default().page_size(PAGE);
    let (pods, pod_news) =
        mirror(&client, all().fields(&format!("spec.nodeName={}", options.node)));
    let (namespaces, namespace_news) = mirror(&client, all().labels(GUARD_LABEL));
    let (nodes, node_news) =
        mirror(&client, all().fields(&format!("metadata.name={}", options.node)));
    let mut news =
        stream::select_all([pod_news.boxed(), namespace_news.boxed(), node_news.boxed()]);
    let mut follower =
        Follower { client, options, pods, namespaces, nodes, learned: HashMap::new() };
    loop {
        let mut is_whole = true;
        if follower.has_listed() {
            is_whole = follower.learn().await;
            wishes.send_replace(follower.wishes());
        }
        tokio::select! {
            _ = news.next() => while news.next().now_or_never().is_some() {},
            () = sleep(RETRY_AFTER), if !is_whole => {}
        }
    }
}

fn mirror<K>(
    client: &Client,
    config: watcher::Config,
) -> (Store<K>, impl Stream<Item = ()> + use<K>)
where
    K: Resource<DynamicType = ()>
        + Clone
        + std::fmt::Debug
        + serde::de::DeserializeOwned
        + Send
        + Sync
        + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(Api::<K>::all(client.clone()), config)
        .modify(|it| it.meta_mut().managed_fields = None);
    // The library's own back-off would keep new pods at their gates for half a minute after an outage.
    let news = events.reflect(writer).then(async |event| {
        if let Err(error) = event {
            tracing::warn!(
                "cannot follow the API server, so new pods may wait at their gates: {error}"
            );
            sleep(RETRY_AFTER).await;
        }
    });
    (store, news)
}

fn label<'a>(metadata: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    Some(metadata.labels.as_ref()?.get(name)?)
}

/// The webhook is chosen by the exact value, so no other spelling may count here.
fn mode_of(namespace: &ObjectMeta) -> Option<Mode> {
    match label(namespace, GUARD_LABEL)? {
        "enforce" => Some(Mode::Enforce),
        "observe" => Some(Mode::Observe),
        _ => None,
    }
}

fn controller_of(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
}

impl Follower {
    fn has_listed(&self) -> bool {
        self.pods.wait_until_ready().now_or_never().is_some()
            && self.namespaces.wait_until_ready().now_or_never().is_some()
            && self.nodes.wait_until_ready().now_or_never().is_some()
    }

    fn is_exempt(&self, pod: &Pod) -> bool {
        pod.namespace() == self.client.default_namespace() || SYSTEM.contains(&pod.namespace())
    }

    fn mode(&self, pod: &Pod) -> Option<Mode> {
        let namespace = self.namespaces.get(&ObjectRef::new(pod.namespace()))?;
        mode_of(&namespace.metadata).filter(|_| !self.is_exempt(pod))
    }

    /// Returns whether nothing is left to ask.
    async fn learn(&mut self) -> bool {
        let pods = self.pods.state();
        self.learned.retain(|uid, _| pods.iter().any(|pod| pod.uid() == uid));
        let mut is_whole = true;
        for pod in pods {
            let mut learned = self.learned.remove(pod.uid()).unwrap_or_default();
            let asked = timeout(PATIENCE, self.ask_about(&pod, &mut learned)).await;
            self.learned.insert(pod.uid().into(), learned);
            let Ok(asked) = asked else { return false };
            if let Err(error) = asked {
                tracing::warn!("cannot yet tell how to guard {}: {error:#}", scopes::name_of(&pod));
                is_whole = false;
            }
        }
        is_whole
    }

    async fn ask_about(&self, pod: &Pod, learned: &mut Learned) -> anyhow::Result<()> {
        let mode = self.mode(pod);
        learned.lenient.take_if(|lenient| *lenient != mode);
        if mode.is_some() && learned.workload.is_none() {
            learned.workload = Some(self.workload(pod).await?);
        }
        // The news of a pod may come before that of its namespace's label.
        if mode != Some(Mode::Enforce) && learned.lenient.is_none() {
            if !self.is_exempt(pod) {
                let namespace = Api::<Namespace>::all(self.client.clone())
                    .get_metadata(pod.namespace())
                    .await?;
                (mode_of(&namespace.metadata) == mode)
                    .then_some(())
                    .context("its namespace's label is changing")?;
            }
            learned.lenient = Some(mode);
        }
        Ok(())
    }

    /// The Deployment above a ReplicaSet, the CronJob above a Job, or else its owner or itself.
    async fn workload(&self, pod: &Pod) -> kube::Result<String> {
        let Some(owner) = controller_of(&pod.metadata) else { return Ok(pod.name().into()) };
        let (client, namespace) = (self.client.clone(), pod.namespace());
        let between = match (owner.api_version.as_str(), owner.kind.as_str()) {
            ("apps/v1", "ReplicaSet") => Api::<ReplicaSet>::namespaced(client, namespace)
                .get_metadata_opt(&owner.name)
                .await?
                .map(|it| it.metadata),
            ("batch/v1", "Job") => Api::<Job>::namespaced(client, namespace)
                .get_metadata_opt(&owner.name)
                .await?
                .map(|it| it.metadata),
            _ => None,
        };
        Ok(between.as_ref().and_then(controller_of).unwrap_or(owner).name.clone())
    }

    fn wishes(&self) -> Wishes {
        let (pods, node) = (self.pods.state(), self.nodes.get(&ObjectRef::new(&self.options.node)));
        let zone = node.as_ref().and_then(|node| label(&node.metadata, ZONE_LABEL));
        let site = Site { cluster: &self.options.cluster, node: &self.options.node, zone };
        let own = pods.iter().find(|pod| pod.uid() == self.options.pod_uid);
        Wishes {
            pods: pods
                .iter()
                .filter_map(|pod| Some((pod.uid().into(), self.wish(pod, &site)?)))
                .collect(),
            is_released: own.is_some_and(|own| own.annotation(RELEASE_ANNOTATION).is_some()),
        }
    }

    fn wish(&self, pod: &Pod, site: &Site) -> Option<Wish> {
        let (learned, mode) = (self.learned.get(pod.uid())?, self.mode(pod));
        if mode != Some(Mode::Enforce) && learned.lenient != Some(mode) {
            return None;
        }
        let Some(mode) = mode else { return Some(Wish::Unguarded) };
        let annotated = scopes::annotated(pod);
        let mut scopes = scopes::own(pod, learned.workload.as_ref()?, site);
        scopes.extend(annotated.iter().flatten().cloned());
        let spec = Spec {
            name: scopes::name_of(pod),
            scopes,
            lease_ms: millis(self.options.lease),
            containment: Some("pod".into()),
            mode,
            hold_limit_ms: probes::hold_limit(pod).map(|(limit, _)| millis(limit)),
            ..Spec::default()
        };
        Some(Wish::Guard { spec, is_before_gate: pod.is_before_gate(), trouble: annotated.err() })
    }
}
