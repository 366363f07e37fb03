//! The way out to an upstream: direct, or through the proxy that `HTTPS_PROXY` names.

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::net::TcpStream;
use tower_service::Service;

use crate::BoxError;

fn variable(name: &str) -> String {
    let value = std::env::var(name).or_else(|_| std::env::var(name.to_lowercase()));
    value.unwrap_or_default().trim().into()
}

pub(crate) fn proxy_for(upstream: &Uri) -> Result<Option<Intercept>, String> {
    let named = variable("HTTPS_PROXY");
    let chosen = |proxy: &str, exempt: String| {
        Matcher::builder().https(proxy).no(exempt).build().intercept(upstream)
    };
    // The matcher passes over a proxy that it cannot read, so it is first asked with one that it can.
    if named.is_empty() || chosen("http://proxy", variable("NO_PROXY")).is_none() {
        return Ok(None);
    }
    // The value is not repeated, since it may hold a password.
    let proxy = chosen(&named, String::new()).filter(|it| it.uri().scheme_str() == Some("http"));
    proxy.map(Some).ok_or_else(|| "HTTPS_PROXY is not a URL such as http://proxy:3128".into())
}

pub(crate) async fn through(proxy: &Intercept, upstream: &Uri) -> Result<TcpStream, BoxError> {
    let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
    if let Some(password) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(password.clone());
    }
    let opened = tunnel.call(upstream.clone()).await;
    Ok(opened.map_err(|error| format!("through HTTPS_PROXY: {error}"))?.into_inner())
}
