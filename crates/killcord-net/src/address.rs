//! Where a controller is, and opening a connection to it.

use std::net::IpAddr;
use std::{fmt, io};

use http::Uri;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::{TlsConnector, client, server};

pub const DEFAULT_PORT: u16 = 7117;
const MOST_ADDRESSES: usize = 64;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {
    /// The socket beneath any TLS.
    fn tcp(&mut self) -> &mut TcpStream;
}

impl Stream for TcpStream {
    fn tcp(&mut self) -> &mut TcpStream {
        self
    }
}

impl Stream for client::TlsStream<TcpStream> {
    fn tcp(&mut self) -> &mut TcpStream {
        self.get_mut().0
    }
}

impl Stream for server::TlsStream<TcpStream> {
    fn tcp(&mut self) -> &mut TcpStream {
        self.get_mut().0
    }
}

pub type Transport = Box<dyn Stream>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub secure: bool,
    host: String,
    port: u16,
    /// For a controller behind a proxy that serves it under a path.
    prefix: String,
    /// The name that its certificate must have, if that is not its host.
    pub(crate) tls_name: Option<String>,
}

impl Address {
    /// Reads controllers' URLs, separated by commas. The scheme may be left out.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        let typed = text.split(',').map(str::trim).filter(|url| !url.is_empty());
        let addresses = typed.map(Self::parse).collect::<Result<Vec<_>, _>>()?;
        match addresses.len() {
            1..=MOST_ADDRESSES => Ok(addresses),
            count => {
                Err(format!("it names {count} controllers, and needs from 1 to {MOST_ADDRESSES}"))
            }
        }
    }

    fn parse(typed: &str) -> Result<Self, String> {
        if typed.contains('@') {
            return Err(
                "a URL takes no user or password; the credential goes in KILLCORD_TOKEN".into()
            );
        }
        let bad = |why: &str| {
            format!("{typed:?} is not a URL such as http://127.0.0.1:{DEFAULT_PORT}: {why}")
        };
        let (rest, default_port, secure) = match typed.split_once("://") {
            None => (typed, DEFAULT_PORT, false),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (rest, 80, false),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (rest, 443, true),
            Some(_) => return Err(bad("the scheme must be http or https")),
        };
        let uri =
            format!("http://{rest}").parse::<Uri>().map_err(|error| bad(&error.to_string()))?;
        let authority = uri
            .authority()
            .filter(|a| !a.host().is_empty())
            .ok_or_else(|| bad("it has no host"))?;
        let port = match authority.port_u16() {
            None if authority.as_str() != authority.host() => {
                return Err(bad("its port is not a number below 65536"));
            }
            port => port.unwrap_or(default_port),
        };
        Ok(Self {
            secure,
            host: authority.host().to_ascii_lowercase(),
            port,
            prefix: uri.path().trim_end_matches('/').into(),
            tls_name: None,
        })
    }

    pub fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn path(&self, route: &str) -> String {
        format!("{}{route}", self.prefix)
    }

    fn bare_host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    /// The port, if the controller is on this machine.
    pub fn local_port(&self) -> Option<u16> {
        let local = self.host == "localhost"
            || self.bare_host().parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        local.then_some(self.port)
    }

    /// `tls` is there whenever some address is secure.
    pub async fn connect(&self, tls: Option<&TlsConnector>) -> io::Result<Transport> {
        let stream = TcpStream::connect((self.bare_host(), self.port)).await?;
        stream.set_nodelay(true)?;
        if !self.secure {
            return Ok(Box::new(stream));
        }
        let name = self.tls_name.as_deref().unwrap_or(self.bare_host());
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let secured = tls.ok_or(io::ErrorKind::Unsupported)?.connect(name, stream).await;
        let explain = |error: io::Error| {
            io::Error::other(format!("TLS failed: {error}; a private CA goes in KILLCORD_CA_FILE"))
        };
        Ok(Box::new(secured.map_err(explain)?))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "http{}://{}{}",
            if self.secure { "s" } else { "" },
            self.authority(),
            self.prefix
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_read_as_people_type_them() {
        let read =
            Address::parse_list(" HTTP://LocalHost:9/ , b,[::1]:8,http://c/kc/,\r\n").unwrap();
        let shown: Vec<_> = read.iter().map(ToString::to_string).collect();
        assert_eq!(
            shown,
            ["http://localhost:9", "http://b:7117", "http://[::1]:8", "http://c:80/kc"]
        );
        assert_eq!(
            read.iter().map(Address::local_port).collect::<Vec<_>>(),
            [Some(9), None, Some(8), None]
        );
    }

    #[test]
    fn a_bad_url_is_refused_and_a_password_is_not_repeated() {
        for typed in ["", " , ", "ftp://a", "http://", "a:99999", "a:port", "a b"] {
            assert!(Address::parse_list(typed).is_err(), "{typed}");
        }
        assert!(!Address::parse_list("http://me:hunter2@a").unwrap_err().contains("hunter2"));
    }
}
