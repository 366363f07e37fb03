//! How full etcd is. Only a member's `/metrics` gives its quota, and to a user who is not root.

use std::error::Error;
use std::time::Duration;

use axum::body::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, header};
use hyper_util::rt::TokioIo;
use killcord_net::address::Address;
use killcord_net::trust;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::Options;
use crate::store::Space;

const BETWEEN_LOOKS: Duration = Duration::from_secs(5);
const METRICS_BYTES: usize = 8 << 20;

pub(super) struct SpaceWatch {
    members: Vec<Address>,
    tls: Option<TlsConnector>,
    fullest: Mutex<Option<Space>>,
}

impl SpaceWatch {
    pub fn new<'a>(urls: impl Iterator<Item = &'a str>, options: &Options) -> Self {
        let members: Vec<_> = urls.flat_map(Address::parse_list).flatten().collect();
        let connector =
            || trust::from_pem(options.ca.as_deref(), options.certificate_and_key.as_ref());
        let tls = members.iter().any(|it| it.secure).then(connector).and_then(Result::ok);
        Self { members, tls, fullest: Mutex::new(None) }
    }

    pub fn fullest(&self) -> Option<Space> {
        *self.fullest.lock()
    }

    /// Never completes.
    pub async fn keep_looking(&self) {
        let mut has_complained = false;
        loop {
            let looks = self.members.iter().map(|member| timeout(BETWEEN_LOOKS, self.look(member)));
            let seen = join_all(looks).await.into_iter().flatten().flatten();
            match seen.max_by(|a, b| a.share_used().total_cmp(&b.share_used())) {
                Some(space) => *self.fullest.lock() = Some(space),
                None if self.fullest().is_some() || has_complained => {}
                None => {
                    has_complained = true;
                    tracing::warn!(
                        "no etcd member serves /metrics here, so nothing warns when it fills"
                    );
                }
            }
            sleep(BETWEEN_LOOKS).await;
        }
    }

    async fn look(&self, member: &Address) -> Result<Space, Box<dyn Error + Send + Sync>> {
        let transport = TokioIo::new(member.connect(self.tls.as_ref()).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(transport).await?;
        let request = Request::get("/metrics").header(header::HOST, member.authority());
        let request = request.body(Empty::<Bytes>::new())?;
        let reply = async move {
            let body = sender.send_request(request).await?.into_body();
            Limited::new(body, METRICS_BYTES).collect().await
        };
        let text = String::from_utf8(tokio::join!(reply, connection).0?.to_bytes().into())?;
        let gauge = |name: &str| {
            let value = text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
            value.filter(|bytes: &f64| *bytes > 0.0).ok_or("a gauge is missing")
        };
        let used = gauge("etcd_mvcc_db_total_size_in_bytes ")?;
        Ok(Space { used, quota: gauge("etcd_server_quota_backend_bytes ")? })
    }
}
