use serde_json::Value;

use super::{Lab, Process, Ran, Run, eventually};

/// One real etcd member, on a lab's address.
pub struct Etcd {
    pub url: String,
    pub process: Process,
    client_options: String,
}

impl Etcd {
    pub fn start(lab: &Lab) -> Self {
        Self::with(lab, "http", "", "")
    }

    pub fn with(lab: &Lab, scheme: &str, options: &str, client_options: &str) -> Self {
        let (url, peer) =
            (format!("{scheme}://{}", lab.at(2379)), format!("http://{}", lab.at(2380)));
        let options = format!(
            "--data-dir etcd --listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer} \
             --initial-advertise-peer-urls {peer} --initial-cluster default={peer} {options}"
        );
        let process = lab.program("etcd").args(options.split_whitespace()).start();
        let etcd = Self { url, process, client_options: client_options.into() };
        eventually("etcd's start", || etcd.ctl(lab, "endpoint health").status.success());
        etcd
    }

    pub fn option(&self) -> String {
        format!("--etcd {}", self.url)
    }

    pub fn ctl(&self, lab: &Lab, arguments: &str) -> Ran {
        let arguments = format!("--endpoints {} {} {arguments}", self.url, self.client_options);
        lab.program("etcdctl").args(arguments.split_whitespace()).run()
    }

    /// Holds `header.revision`, and `raftIndex`, which counts barriers too.
    pub fn status(&self, lab: &Lab) -> Value {
        self.ctl(lab, "endpoint status -w json").exits(0).json()[0]["Status"].clone()
    }
}
