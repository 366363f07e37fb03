//! A pod's name and scopes as a worker.

use killcord_proto::base::scope::{self, Scope};
use killcord_proto::base::{limits, text};

use crate::objects::Pod;

pub const ANNOTATION: &str = "killcord/scopes";
/// Every pod has three of its own.
const MOST_ANNOTATED: usize = limits::SCOPES_PER_LIST - 3;
/// Kubernetes allows longer names than a scope has room for.
const SEGMENT_BYTES: usize = 180;

/// Where a pod runs.
pub struct Site<'a> {
    pub cluster: &'a str,
    pub node: &'a str,
    pub zone: Option<&'a str>,
}

pub fn name_of(pod: &Pod) -> String {
    text::cut(&format!("{}/{}", pod.namespace(), pod.name()), limits::NAME_BYTES).into()
}

pub fn own(pod: &Pod, workload: &str, site: &Site) -> Vec<Scope> {
    let in_cluster = path(&["k8s", site.cluster, pod.namespace(), workload, pod.name()]);
    let zone = site.zone.and_then(|zone| path(&["zone", zone]));
    [in_cluster, zone, path(&["node", site.cluster, site.node])].into_iter().flatten().collect()
}

fn path(names: &[&str]) -> Option<Scope> {
    let segment = |name: &&str| text::cut(&Scope::encode_segment(name), SEGMENT_BYTES).to_owned();
    Scope::parse(&names.iter().map(segment).collect::<Vec<_>>().join("/")).ok()
}

/// They are separated by commas or line ends. A space may be part of a name, so it is refused.
pub fn annotated(pod: &Pod) -> Result<Vec<Scope>, String> {
    let Some(typed) = pod.annotation(ANNOTATION) else { return Ok(Vec::new()) };
    let words = typed.split([',', '\n', '\r']).map(str::trim).filter(|it| !it.is_empty());
    let scopes = scope::parse_list(&words.collect::<Vec<_>>());
    let scopes = scopes.map_err(|why| format!("in the annotation {ANNOTATION}, {why}"))?;
    match scopes.len() {
        0 => Err(format!("the annotation {ANNOTATION} is empty; is a variable unset?")),
        1..=MOST_ANNOTATED => Ok(scopes),
        _ => Err(format!("the annotation {ANNOTATION} has more than {MOST_ANNOTATED} scopes")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(typed: &str) -> Result<String, String> {
        let pod = json!({"metadata": {"annotations": {ANNOTATION: typed}}});
        annotated(&serde_json::from_value(pod).unwrap()).map(|scopes| scope::list(&scopes))
    }

    #[test]
    fn the_annotation_is_read_as_people_type_it() {
        for typed in ["a/b,c", " A/B , c,", "c\r\na/b\n", "a/b, c, a/b"] {
            assert_eq!(read(typed).unwrap(), "a/b, c");
        }
        assert!(read("tenant/").unwrap_err().contains("empty segment"));
        assert!(read("tenant/Acme Corp").is_err());
        assert!(read(" ").unwrap_err().contains("is empty"));
        let many: Vec<_> = (0..30).map(|n| n.to_string()).collect();
        assert!(read(&many.join(",")).unwrap_err().contains("more than 29"));
    }

    #[test]
    fn the_longest_names_still_give_every_scope() {
        let (label, name) = ("l".repeat(63), "n".repeat(253));
        let pod = json!({"metadata": {"name": name, "namespace": label}});
        let site = Site { cluster: &label, node: &name, zone: Some("EU_west-1") };
        let scopes = own(&serde_json::from_value(pod).unwrap(), &name, &site);
        assert!(scopes[0].as_str().starts_with(&format!("k8s/{label}/{label}/nnn")));
        assert_eq!((scopes.len(), scopes[1].as_str()), (3, "zone/eu_west-1"));
    }
}
