//! Applies guards to the pods of a Kubernetes node.
//!
//! The *agent* in [`node`] holds a lease for each pod, and freezes, thaws and kills the pod's cgroup. It
//! saves a table, from which its [`keeper`] freezes the pods if it fails. The [`webhook`] puts a [`gate`]
//! in each new pod, which only an agent opens. [`trust`] and [`release`] begin and end an installation.
//!
//! This crate is internal to Killcord.

mod cgroup;
pub mod gate;
pub mod keeper;
pub mod node;
mod objects;
mod probes;
pub mod release;
mod scopes;
mod table;
pub mod trust;
pub mod webhook;

/// With the pod's own service account.
async fn client() -> anyhow::Result<kube::Client> {
    Ok(kube::Config::incluster()?.try_into()?)
}

/// On a namespace: `enforce` or `observe`.
const GUARD_LABEL: &str = "killcord/guard";
/// On an agent's own pod: Killcord is being uninstalled.
const RELEASE_ANNOTATION: &str = "killcord/release";
