//! How long a pod can be frozen before the kubelet kills it.

use std::time::Duration;

use crate::objects::{Container, Pod};

/// A probe that allows this long was set so on purpose.
const LONG_ENOUGH: Duration = Duration::from_secs(3600);

/// The container whose liveness probe gives up first, and when.
pub fn hold_limit(pod: &Pod) -> Option<(Duration, &str)> {
    let containers = pod.spec.containers.iter().chain(&pod.spec.init_containers);
    containers.filter_map(|it| Some((patience(it)?, it.name.as_str()))).min()
}

fn patience(container: &Container) -> Option<Duration> {
    // The kernel accepts a connection for a frozen process, while its listen queue has room.
    let probe = container.liveness_probe.as_ref().filter(|it| it.tcp_socket.is_none())?;
    let period = Duration::from_secs(probe.period_seconds.unwrap_or(10).into());
    Some(period.saturating_mul(probe.failure_threshold.unwrap_or(3))).filter(|it| *it < LONG_ENOUGH)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn seconds(probes: &[Value]) -> Option<u64> {
        let containers: Vec<_> = probes.iter().map(|it| json!({"livenessProbe": it})).collect();
        let pod = serde_json::from_value(json!({"spec": {"containers": containers}})).unwrap();
        hold_limit(&pod).map(|(limit, _)| limit.as_secs())
    }

    #[test]
    fn the_least_patient_probe_that_needs_the_process_sets_the_limit() {
        let (http, tcp) = (json!({"httpGet": {}}), json!({"tcpSocket": {"port": 80}}));
        assert_eq!(seconds(&[tcp.clone(), Value::Null]), None);
        assert_eq!(seconds(&[tcp, http.clone()]), Some(30));
        assert_eq!(seconds(&[http, json!({"exec": {}, "periodSeconds": 2})]), Some(6));
        assert_eq!(seconds(&[json!({"grpc": {}, "failureThreshold": 360})]), None);
    }
}
