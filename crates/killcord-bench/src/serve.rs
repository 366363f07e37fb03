//! The release `killcord serve`, in a process of its own, with fsync on.

use std::net::SocketAddr;
use std::process::Command;

use anyhow::ensure;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use killcord::{Builder, Guard};
use killcord_net::settings::{self, Settings};
use killcord_proto::api::{RestrictionRequest, ResumeRequest, Resumed, Verdict, Wait};
use killcord_proto::store::verdict::VerdictState;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::peers::etcd::Cluster;
use crate::process::{Process, beside_this_executable, folder_on_disk, free_address};

const TOKEN: &str = "the-benchmarks-admin-token";

/// It keeps its connections open, as the peers' clients do.
pub type Http = Client<HttpConnector, Full<Bytes>>;

pub fn http() -> Http {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    Client::builder(TokioExecutor::new()).build(connector)
}

pub struct Serve {
    pub process: Process,
    pub address: SocketAddr,
    /// Controllers on the same store, which share the guards. Operators use this one.
    equals: Vec<Self>,
    command: Command,
    http: Http,
    _folder: TempDir,
}

impl Serve {
    /// On the embedded store, unless a cluster is given.
    pub fn start(etcd: Option<&Cluster>) -> anyhow::Result<Self> {
        Self::with(etcd, &[])
    }

    pub fn with(etcd: Option<&Cluster>, options: &[String]) -> anyhow::Result<Self> {
        let (folder, address) = (folder_on_disk()?, free_address()?);
        let mut command = Command::new(beside_this_executable("killcord")?);
        command.args(["serve", "--listen", &address.to_string()]);
        command.args(options).env(settings::ADMIN_TOKEN, TOKEN);
        match etcd {
            Some(cluster) => command.arg("--etcd").arg(cluster.urls.join(",")),
            None => command.arg("--data").arg(folder.path()),
        };
        let (process, _) = Process::announced(&mut command)?;
        Ok(Self { process, address, equals: Vec::new(), command, http: http(), _folder: folder })
    }

    pub fn one_for_each_member(etcd: &Cluster) -> anyhow::Result<Self> {
        let first = Self::start(Some(etcd))?;
        let equals = etcd.members[1..].iter().map(|_| Self::start(Some(etcd)));
        Ok(Self { equals: equals.collect::<anyhow::Result<_>>()?, ..first })
    }

    fn controllers(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.equals)
    }

    pub fn resident_mib(&self) -> anyhow::Result<f64> {
        self.controllers().map(|serve| serve.process.resident_mib()).sum()
    }

    /// With SIGKILL. Returns when it serves again.
    pub fn restart(&mut self) -> anyhow::Result<()> {
        self.process.kill();
        (self.process, _) = Process::announced(&mut self.command)?;
        self.http = http();
        Ok(())
    }

    pub fn guard(&self, scope: &str) -> Builder {
        Guard::builder(scope).url(&self.urls()).token(TOKEN)
    }

    pub fn settings(&self) -> anyhow::Result<Settings> {
        Ok(Settings::new(Some(&self.urls()), Some(TOKEN))?)
    }

    pub fn urls(&self) -> String {
        self.controllers().map(|serve| serve.address.to_string()).collect::<Vec<_>>().join(",")
    }

    /// A command that has this controller's address and token.
    pub fn client(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env(settings::URL, self.address.to_string()).env(settings::TOKEN, TOKEN);
        command
    }

    pub fn killcord(&self) -> anyhow::Result<Command> {
        Ok(self.client(beside_this_executable("killcord")?))
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        route: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.call(Method::POST, route, serde_json::to_vec(body)?).await
    }

    pub async fn get<T: DeserializeOwned>(&self, route: &str) -> anyhow::Result<T> {
        self.call(Method::GET, route, Vec::new()).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &str,
        body: Vec<u8>,
    ) -> anyhow::Result<T> {
        let request = http::Request::builder()
            .method(method)
            .uri(format!("http://{}{route}", self.address))
            .header("authorization", format!("Bearer {TOKEN}"))
            .body(body.into())?;
        let (head, body) = self.http.request(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        ensure!(head.status.is_success(), "{route}: {}", String::from_utf8_lossy(&body));
        Ok(serde_json::from_slice(&body)?)
    }

    /// Waits for the verdict.
    pub async fn stop(&self, scope: &str) -> anyhow::Result<Verdict> {
        let (scope, wait) = (Some(scope.into()), Some(Wait::Seconds(10.0)));
        self.post("/v1/stops", &RestrictionRequest { scope, wait, ..Default::default() }).await
    }

    /// Fails unless exactly that many workers confirm.
    pub async fn stop_all_of(&self, scope: &str, workers: usize) -> anyhow::Result<Verdict> {
        let verdict = self.stop(scope).await?;
        ensure!(
            verdict.state == VerdictState::Stopped && verdict.counts.stopped == workers,
            "the stop on {scope} ended at {:?}",
            verdict.counts
        );
        Ok(verdict)
    }

    pub async fn resume(&self, verdict: &Verdict) -> anyhow::Result<()> {
        let request = ResumeRequest { epochs: vec![verdict.epoch], ..Default::default() };
        self.post::<Resumed>("/v1/resumes", &request).await.map(drop)
    }

    /// Returns once it is committed.
    pub async fn place_stop(&self, scope: String) -> anyhow::Result<Verdict> {
        let (scope, reason) = (Some(scope), Some("cancelled by its owner".into()));
        self.post("/v1/stops", &RestrictionRequest { scope, reason, ..Default::default() }).await
    }

    /// Places a stop on `jobs/N` for each number, 200 at a time.
    pub async fn cancel_jobs(&self, numbers: std::ops::Range<usize>) -> anyhow::Result<()> {
        let placing = stream::iter(numbers).map(|job| self.place_stop(format!("jobs/{job}")));
        placing.buffer_unordered(200).try_for_each(async |_| Ok(())).await
    }
}
