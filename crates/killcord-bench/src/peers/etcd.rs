//! An etcd cluster with default settings, and plain gRPC calls to it.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::{StreamExt, stream};
use http::uri::PathAndQuery;
use http_body_util::BodyExt;
use killcord_controller::store::etcd::messages::{
    Put, Range, RangeResponse, WatchRequest, WatchResponse,
};
use prost::Message;
use tempfile::TempDir;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;

use crate::process::{Process, folder_on_disk, free_address};

const FLAG: &str = "stopped";

pub struct Cluster {
    pub members: Vec<Process>,
    pub urls: Vec<String>,
    _folder: TempDir,
}

impl Cluster {
    pub async fn start(size: usize) -> anyhow::Result<Self> {
        let urls = || {
            (0..size)
                .map(|_| Ok(format!("http://{}", free_address()?)))
                .collect::<anyhow::Result<Vec<_>>>()
        };
        let (folder, urls, peers) = (folder_on_disk()?, urls()?, urls()?);
        let named: Vec<_> =
            peers.iter().enumerate().map(|(n, peer)| format!("m{n}={peer}")).collect();
        let member = |n: usize| {
            let (url, peer, cluster) = (&urls[n], &peers[n], named.join(","));
            let options = format!(
                "--name m{n} --listen-client-urls {url} --advertise-client-urls {url} \
                 --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster {cluster}"
            );
            Process::start(
                Command::new("etcd").args(options.split_whitespace()).current_dir(&folder),
            )
        };
        let members = (0..size).map(member).collect::<anyhow::Result<_>>()?;
        for url in &urls {
            wait_for(url).await?;
        }
        Ok(Self { members, urls, _folder: folder })
    }
}

impl Cluster {
    /// What the first member counts against its quota. Nothing here compacts it.
    pub async fn size_mib(&self) -> anyhow::Result<f64> {
        let reply = crate::serve::http().get(format!("{}/metrics", self.urls[0]).parse()?).await?;
        let text = String::from_utf8(reply.into_body().collect().await?.to_bytes().into())?;
        let size = text.lines().find_map(|it| it.strip_prefix("etcd_mvcc_db_total_size_in_bytes "));
        Ok(size.context("etcd does not give its size")?.parse::<f64>()? / 1024.0 / 1024.0)
    }
}

async fn wait_for(url: &str) -> anyhow::Result<()> {
    for _ in 0..500 {
        if async { Client::connect(url).await?.put().await }.await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    bail!("etcd did not start")
}

/// One connection.
pub struct Client(Grpc<Channel>);

impl Client {
    pub async fn connect(url: &str) -> anyhow::Result<Self> {
        Ok(Self(Grpc::new(Endpoint::from_shared(url.to_owned())?.connect().await?)))
    }

    async fn call<R: Message + Default + 'static>(
        &mut self,
        path: &'static str,
        message: impl Message + 'static,
    ) -> anyhow::Result<R> {
        self.0.ready().await?;
        let path = PathAndQuery::from_static(path);
        Ok(self.0.unary(Request::new(message), path, ProstCodec::default()).await?.into_inner())
    }

    pub async fn put(&mut self) -> anyhow::Result<()> {
        self.call("/etcdserverpb.KV/Put", Put { key: FLAG.into(), value: vec![1] }).await
    }

    /// Linearizable, which is the default.
    pub async fn get(&mut self) -> anyhow::Result<RangeResponse> {
        self.call("/etcdserverpb.KV/Range", Range { key: FLAG.into(), ..Range::default() }).await
    }

    /// Returns once etcd has confirmed the watch.
    pub async fn watch(&mut self) -> anyhow::Result<Streaming<WatchResponse>> {
        self.0.ready().await?;
        let create = Some(Range { key: FLAG.into(), ..Range::default() });
        let requests =
            Request::new(stream::iter([WatchRequest { create }]).chain(stream::pending()));
        let path = PathAndQuery::from_static("/etcdserverpb.Watch/Watch");
        let mut changes =
            self.0.streaming(requests, path, ProstCodec::default()).await?.into_inner();
        changes.message().await?.context("etcd ended the watch")?;
        Ok(changes)
    }
}
