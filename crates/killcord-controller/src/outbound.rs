//! One request to somebody else's server: a recipient of notifications, or the sign-on provider.

use std::error::Error;

use axum::body::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::http::request;
use hyper::{Method, Request, StatusCode, Uri, header};
use hyper_util::rt::TokioIo;
use killcord_net::address::Address;
use tokio_rustls::TlsConnector;

pub(crate) struct Url {
    pub address: Address,
    host: String,
    /// With its query.
    path: String,
}

impl Url {
    pub fn parse(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let host = uri.authority()?.to_string();
        let address = Address::parse_list(&format!("{}://{host}", uri.scheme()?)).ok()?.pop()?;
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        Some(Self { address, host, path: format!("{}{query}", uri.path()) })
    }

    pub fn request(&self, method: Method) -> request::Builder {
        Request::builder()
            .method(method)
            .uri(&self.path)
            .header(header::HOST, &self.host)
            .header(header::USER_AGENT, concat!("killcord/", env!("CARGO_PKG_VERSION")))
    }

    /// With no `most_bytes`, the reply's body is left unread.
    pub async fn send(
        &self,
        tls: Option<&TlsConnector>,
        request: Request<Full<Bytes>>,
        most_bytes: Option<usize>,
    ) -> Result<(StatusCode, Bytes), Box<dyn Error + Send + Sync>> {
        let transport = TokioIo::new(self.address.connect(tls).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(transport).await?;
        let reply = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            let Some(most) = most_bytes else { return Ok((head.status, Bytes::new())) };
            Ok((head.status, Limited::new(body, most).collect().await?.to_bytes()))
        };
        tokio::join!(reply, connection).0
    }
}
