//! The admission webhook, which gives each new pod its gate and warns of what would defeat a stop.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::routing::post;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use killcord_proto::base::time::format_duration;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

use crate::objects::Pod;
use crate::{GUARD_LABEL, gate, probes, scopes};

/// A review holds a pod twice, and the API server takes none above 3 MiB.
const REVIEW_BYTES: usize = 8 << 20;
const CONNECTIONS: usize = 1000;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// `image` is Killcord's own, which the gate runs.
pub async fn serve(listener: TcpListener, tls: ServerConfig, image: &str) {
    let enforce =
        async |State(image): State<Arc<str>>, Json(review)| Json(answer(&review, Some(&image)));
    let observe = async |Json(review)| Json(answer(&review, None));
    let routes = Router::new().route("/enforce", post(enforce)).route("/observe", post(observe));
    let routes = routes.route("/label", post(async |Json(review)| Json(answer_label(&review))));
    let routes = routes.layer(DefaultBodyLimit::max(REVIEW_BYTES)).with_state(image.into());
    let (tls, room) = (TlsAcceptor::from(Arc::new(tls)), Arc::new(Semaphore::new(CONNECTIONS)));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(place) = room.clone().try_acquire_owned() else { continue };
        let (tls, service) = (tls.clone(), TowerToHyperService::new(routes.clone()));
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
                let mut server = hyper::server::conn::http1::Builder::new();
                // Longer than the API server keeps an idle connection.
                server.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(120));
                _ = server.serve_connection(TokioIo::new(stream), service).await;
            }
            drop(place);
        });
    }
}

/// Without a gate's image it only observes, and then it refuses and changes nothing.
fn answer(review: &Value, image: Option<&str>) -> Value {
    let request = &review["request"];
    let mut response = json!({"uid": request["uid"], "allowed": true});
    match (
        Pod::deserialize(&request["object"])
            .map_err(|why| why.to_string())
            .and_then(|pod| judge(request, pod)),
        image,
    ) {
        (Ok(pod), _) if request["operation"] == "CREATE" => {
            response["warnings"] = json!(Vec::from_iter(probe_warning(&pod)));
            if let Some(image) = image {
                response["patchType"] = "JSONPatch".into();
                response["patch"] = BASE64_STANDARD
                    .encode(gate_first(&request["object"]["spec"], image).to_string())
                    .into();
            }
        }
        (Ok(_), _) => {}
        (Err(why), None) => response["warnings"] = json!([format!("killcord: {why}")]),
        (Err(why), Some(_)) => {
            response["allowed"] = false.into();
            response["status"] = json!({"code": 400, "message": why});
        }
    }
    review_with(&response)
}

/// A verdict counts only pods that have joined, so whoever changes a label is told which have not.
fn answer_label(review: &Value) -> Value {
    let request = &review["request"];
    let enforces = |which: &str| request[which]["metadata"]["labels"][GUARD_LABEL] == "enforce";
    let warnings: &[&str] = match (enforces("oldObject"), enforces("object")) {
        (false, true) => &[
            "killcord: a stop misses running pods until their node's agent adopts them; compare `killcord status` with `kubectl get pods`",
        ],
        (true, false) => &["killcord: new pods here will run, even under a stop or a pause"],
        _ => &[],
    };
    review_with(&json!({"uid": request["uid"], "allowed": true, "warnings": warnings}))
}

fn review_with(response: &Value) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

fn judge(request: &Value, pod: Pod) -> Result<Pod, String> {
    if request["subResource"] != "ephemeralcontainers" {
        scopes::annotated(&pod)?;
    } else if pod.is_before_gate() {
        return Err(
            "the pod is waiting at Killcord's gate, which a debug container would pass".into()
        );
    }
    Ok(pod)
}

fn probe_warning(pod: &Pod) -> Option<String> {
    let (limit, container) = probes::hold_limit(pod)?;
    Some(format!(
        "killcord: the liveness probe of {container} kills it if it is paused for {}; use a tcpSocket probe, or raise its failureThreshold",
        format_duration(limit)
    ))
}

/// Any other container of the gate's name goes, so that no pod brings a gate of its own.
fn gate_first(spec: &Value, image: &str) -> Value {
    let mut gate = json!({
        "name": gate::NAME,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["cluster", "gate"],
        "securityContext": {
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    if spec["securityContext"]["runAsUser"].as_u64().is_none_or(|user| user == 0) {
        gate["securityContext"]["runAsUser"] = 65532.into();
    }
    // It runs alone, so this costs nothing, meets any quota, and keeps the pod's class of service.
    for kind in ["requests", "limits"] {
        for resource in ["cpu", "memory", "ephemeral-storage"] {
            if let Some(amount) = spec["containers"][0]["resources"][kind].get(resource) {
                gate["resources"][kind][resource] = amount.clone();
            }
        }
    }
    let others = spec["initContainers"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|it| it["name"] != gate::NAME);
    let all: Vec<_> = [&gate].into_iter().chain(others).collect();
    json!([{"op": "add", "path": "/spec/initContainers", "value": all}])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn created(pod: &Value, image: Option<&str>) -> Value {
        answer(&json!({"request": {"uid": "u", "operation": "CREATE", "object": pod}}), image)["response"].take()
    }

    #[test]
    fn the_gate_comes_first_and_replaces_a_forged_one() {
        let pod = json!({"spec": {
            "initContainers": [{"name": "fetch"}, {"name": gate::NAME, "image": "forged"}],
            "containers": [{"resources": {"limits": {"memory": "1Gi", "example.com/gpu": "1"}}}],
        }});
        let patch = BASE64_STANDARD.decode(created(&pod, Some("own"))["patch"].as_str().unwrap());
        let patch: Value = serde_json::from_slice(&patch.unwrap()).unwrap();
        let [gate, fetch] = &patch[0]["value"].as_array().unwrap()[..] else { panic!("{patch}") };
        assert_eq!((&gate["image"], &fetch["name"]), (&json!("own"), &json!("fetch")));
        assert_eq!(gate["resources"], json!({"limits": {"memory": "1Gi"}}));
    }

    #[test]
    fn observing_only_warns() {
        let pod = json!({"metadata": {"annotations": {scopes::ANNOTATION: "tenant/*"}}});
        assert_eq!(created(&pod, Some("own"))["allowed"], false);
        let observed = created(&pod, None);
        assert!(observed["allowed"] == true && observed["warnings"][0].is_string());
        assert_eq!(created(&json!({}), None).get("patch"), None);
    }
}
