//! What `serve` and `gateway` share: a port, its TLS, and a log.

use std::io::IsTerminal;
use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::anyhow;
use killcord_controller::Tls;
use tokio::net::TcpListener;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

use crate::args::TlsArgs;
use crate::exit::Exit;

pub struct Port {
    pub listener: TcpListener,
    pub tls: Option<Tls>,
    pub url: String,
}

pub fn address(typed: &str, flag: &str) -> anyhow::Result<SocketAddr> {
    let found = typed.trim().to_socket_addrs().ok();
    found.and_then(|found| found.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| {
        Exit::Usage.because(format!("{flag} {typed:?} is not an address such as 127.0.0.1:7117"))
    })
}

pub fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    killcord_controller::listen(address).map_err(|error| {
        let next_step = match error.kind() {
            std::io::ErrorKind::AddrInUse => "Stop whatever is using that port, or choose another",
            _ => "Choose another address",
        };
        anyhow!("cannot listen on {address}: {error}. {next_step} with {flag}")
    })
}

pub fn open(typed: &str, args: &TlsArgs) -> anyhow::Result<Port> {
    let address = address(typed, "--listen")?;
    if !address.ip().is_loopback() && args.tls_cert.is_none() && !args.insecure_plaintext {
        return Err(Exit::Usage.because(format!("on {address}, tokens would cross the network unencrypted. Add --tls-cert and --tls-key, or --insecure-plaintext")));
    }
    let files = args.tls_cert.as_ref().zip(args.tls_key.as_ref());
    let tls = files
        .map(|(certificate, key)| Tls::load(certificate, key))
        .transpose()
        .map_err(|why| anyhow!(why))?;
    let listener = bind(address, "--listen")?;
    let url = format!("http{}://{}", if tls.is_some() { "s" } else { "" }, listener.local_addr()?);
    Ok(Port { listener, tls, url })
}

/// Lines of JSON, unless a person is watching. They are flushed when the value is dropped.
pub fn start_log() -> WorkerGuard {
    // A standard error that nobody reads costs log lines, and must not cost a stop.
    let (writer, flush) = NonBlockingBuilder::default()
        .lossy(true)
        .buffered_lines_limit(4096)
        .finish(std::io::stderr());
    let log = tracing_subscriber::fmt().with_writer(writer).with_target(false);
    if std::io::stderr().is_terminal() {
        log.init()
    } else {
        log.json().flatten_event(true).init()
    }
    flush
}

/// A broken invariant must end the whole server, not one task of it. Leases make that safe.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}
