//! One upstream, and which requests are its.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, Uri};
use hyper_util::client::proxy::matcher::Intercept;
use killcord::Scope;
use killcord_net::trust;
use percent_encoding::percent_decode_str;
use tokio_rustls::TlsConnector;

use crate::config::RouteOptions;
use crate::egress;
use crate::real_key::RealKey;

pub struct Route {
    pub(crate) prefix: String,
    pub(crate) upstream: Uri,
    pub(crate) host: HeaderValue,
    pub(crate) tls: Option<TlsConnector>,
    pub(crate) http2: bool,
    pub(crate) proxy: Option<Intercept>,
    pub(crate) key: Option<Arc<RealKey>>,
    pub(crate) key_header: Option<HeaderName>,
    pub(crate) scope: Option<Scope>,
    pub(crate) caller_scopes: Vec<Scope>,
    cleanup: Vec<(Method, String)>,
    pub(crate) show_reason: bool,
    pub(crate) cut_when_held: bool,
    pub(crate) wait: Duration,
    pub(crate) timeout: Duration,
    pub(crate) mcp: Option<bool>,
}

impl Route {
    pub(crate) fn new(options: RouteOptions) -> Result<Self, String> {
        let upstream = options.upstream.0;
        let key = match (options.key_env, options.key_file.map(|it| it.0)) {
            (Some(_), Some(_)) => return Err("give a `key_env` or a `key_file`, not both".into()),
            (Some(key), None) => Some(RealKey::new(key.0, None)),
            (None, Some((key, file))) => Some(RealKey::new(key, Some(file))),
            (None, None) if options.key_header.is_none() => None,
            (None, None) => {
                return Err("this route has a `key_header`, but no `key_env` or `key_file`".into());
            }
        };
        let tls = (upstream.scheme_str() == Some("https"))
            .then(|| trust::connector(options.ca_file.as_deref()))
            .transpose()?;
        let protocol = if options.http2 { "h2" } else { "http/1.1" };
        let tls = tls.map(|tls| {
            let mut config = (**tls.config()).clone();
            config.alpn_protocols = vec![protocol.into()];
            Arc::new(config).into()
        });
        Ok(Self {
            prefix: options.path.0,
            host: upstream
                .authority()
                .expect("it was checked")
                .as_str()
                .parse()
                .expect("a host is text"),
            proxy: egress::proxy_for(&upstream)?,
            upstream,
            tls,
            http2: options.http2,
            key: key.map(Arc::new),
            key_header: options.key_header.map(|header| header.0),
            scope: options.scope.map(|scope| scope.0),
            caller_scopes: options.caller_scopes.into_iter().map(|scope| scope.0).collect(),
            cleanup: options.cleanup.into_iter().map(|call| call.0).collect(),
            show_reason: options.show_reason,
            cut_when_held: options.cut_when_held,
            wait: options.wait.map_or(Duration::from_secs(2), |span| span.0),
            timeout: options.timeout.map_or(Duration::from_secs(600), |span| span.0),
            mcp: options.mcp,
        })
    }

    /// The scopes that this route's requests may add, all of which the gateway must hear of.
    pub fn scopes(&self) -> impl Iterator<Item = Scope> {
        let tools = (self.mcp == Some(true)).then(|| Scope::parse("tools").expect("it is a scope"));
        self.scope.iter().chain(&self.caller_scopes).cloned().chain(tools)
    }

    /// The upstream, for a log. Its path is left out, since a webhook's is its secret.
    pub(crate) fn origin(&self) -> String {
        let (scheme, host) = (self.upstream.scheme_str(), self.host.to_str());
        format!("{}://{}", scheme.unwrap_or_default(), host.unwrap_or_default())
    }

    /// What follows this route's prefix, if the path has it.
    pub(crate) fn rest<'a>(&self, path: &'a str) -> Option<&'a str> {
        path.strip_prefix(&self.prefix).filter(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// Only the path and the query are ever the caller's.
    pub(crate) fn target(&self, asked: &Uri) -> Option<Uri> {
        let (base, rest) = (self.upstream.path(), self.rest(asked.path())?);
        if self.prefix.is_empty() && base == "/" && !self.http2 {
            return asked.path_and_query().cloned().map(Uri::from);
        }
        let path = if rest.is_empty() || (rest == "/" && self.prefix.is_empty()) {
            [base, ""]
        } else {
            [base.trim_end_matches('/'), rest]
        };
        let query = asked.query().map_or(["", ""], |query| ["?", query]);
        let mut parts =
            if self.http2 { self.upstream.clone().into_parts() } else { Default::default() };
        parts.path_and_query = Some([path, query].concat().concat().try_into().ok()?);
        Uri::from_parts(parts).ok()
    }

    /// The path and query of a redirect, if it leads to the upstream's own host.
    pub(crate) fn own_location(&self, location: &HeaderValue) -> Option<Uri> {
        let to: Uri = location.as_bytes().try_into().ok()?;
        let address = |uri: &Uri| {
            let usual = if uri.scheme_str() == Some("https") { 443 } else { 80 };
            (uri.host().map(str::to_ascii_lowercase), uri.port_u16().filter(|port| *port != usual))
        };
        // A server behind another proxy often has its own scheme wrong.
        let is_own = to.host().is_none() || address(&to) == address(&self.upstream);
        let is_plain = to.path().starts_with('/') && !to.path()[1..].starts_with(['/', '\\']);
        to.path_and_query().filter(|_| is_own && is_plain).cloned().map(Uri::from)
    }

    /// What a caller would ask the gateway for in order to reach that, if anything leads there.
    pub(crate) fn way_to(&self, own: &Uri) -> Option<String> {
        let rest = own.path().strip_prefix(self.upstream.path().trim_end_matches('/'))?;
        let path = if self.prefix.is_empty() && rest.is_empty() { "/" } else { rest };
        let query = own.query().map(|query| format!("?{query}")).unwrap_or_default();
        let way = format!("{}{path}{query}", self.prefix);
        let arrives = self.target(&way.parse().ok()?)?.path() == own.path();
        (arrives && !way[1..].starts_with(['/', '\\'])).then_some(way)
    }

    /// These pass a stop, so nothing that a server might read as another call can match.
    pub(crate) fn is_cleanup(&self, method: &Method, asked: &Uri) -> bool {
        let is_id = |segment: &str| {
            segment.starts_with(|c: char| c.is_ascii_alphanumeric())
                && segment.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let rest = self.rest(asked.path()).unwrap_or_default();
        let matches = |pattern: &str| {
            let (pattern, rest) =
                (pattern.trim_end_matches('/').split('/'), rest.trim_end_matches('/').split('/'));
            pattern.clone().count() == rest.clone().count()
                && pattern.zip(rest).all(|(listed, asked)| match listed.strip_prefix('*') {
                    Some(verb) => asked.strip_suffix(verb).is_some_and(is_id),
                    None => listed == asked,
                })
        };
        // Azure has this on every call.
        asked.query().is_none_or(|query| query.strip_prefix("api-version=").is_some_and(is_id))
            && self.cleanup.iter().any(|(listed, pattern)| listed == method && matches(pattern))
    }
}

/// Whether a server might resolve the path to somewhere above the upstream's own.
pub(crate) fn climbs(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    decoded.split(['/', '\\', ';']).any(|segment| segment == "..")
}
