//! `killcord serve`.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, anyhow};
use killcord::internal::settings::{self, Secret};
use killcord_controller::Tls;
use killcord_proto::controller::Config;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_appender::non_blocking::NonBlockingBuilder;

use crate::args::Serve;
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};
use crate::storage::{self, Opened, Storage};

pub fn serve(args: Serve, out: Output) -> Outcome {
    // A standard error that nobody reads costs log lines, and must not cost a stop.
    let (log, _flushed_on_drop) = NonBlockingBuilder::default()
        .lossy(true)
        .buffered_lines_limit(4096)
        .finish(std::io::stderr());
    tracing_subscriber::fmt().with_writer(log).with_target(false).init();
    tokio::runtime::Runtime::new()?.block_on(run(args, out))
}

async fn run(args: Serve, out: Output) -> Outcome {
    let address = listen_address(&args)?;
    let files = args.tls_cert.as_ref().zip(args.tls_key.as_ref());
    let tls = files
        .map(|(certificate, key)| Tls::load(certificate, key))
        .transpose()
        .map_err(|why| anyhow!(why))?;
    let storage = Storage::named(&args.store)?;
    let listener = listen(address)?;
    let address = listener.local_addr()?;

    storage.create_if_new().await?;
    let Opened { store, state, token_file } = storage.open().await?;
    let valid = |secret: &Secret| {
        state.caller(secret.hash()).is_ok_and(|caller| caller.require_valid().is_ok())
    };
    if let Some(file) = token_file
        && let Some(secret) = Secret::read(&file).ok().filter(valid)
    {
        match save_for_user(&secret, address.port()) {
            Ok(()) => tracing::info!(
                "commands run here by this user use the admin token in {}",
                file.display()
            ),
            Err(error) => tracing::warn!("{error:#}; set KILLCORD_TOKEN_FILE={}", file.display()),
        }
    }
    state.halted().inspect(|halted| tracing::error!("{halted}"));

    // A broken invariant must end the controller, not one task of it. Workers are safe without it.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let (mut interrupted, mut terminated) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let url = format!("http{}://{address}", if tls.is_some() { "s" } else { "" });
    let (ledger, epoch) = (state.ledger_id(), state.ledger.tip().epoch);
    out.result(&json!({"url": url, "ledger": ledger, "epoch": epoch}), || {
        output::line(format_args!("listening on {url} (ledger {ledger}, epoch {epoch})"));
    });
    let config = Config {
        max_lease: args.max_lease.max_lease,
        forget_after: args.forget_after,
        entries_per_token: args.workers_per_token,
    };
    tokio::spawn(killcord_controller::serve(listener, tls, store, state, config));
    tokio::select! {
        _ = interrupted.recv() => {}
        _ = terminated.recv() => {}
    }
    // Tasks cancelled by a shutdown could be taken for failures. Ending abruptly is always safe.
    std::process::exit(0)
}

fn listen_address(args: &Serve) -> anyhow::Result<SocketAddr> {
    let typed = args.listen.trim();
    let address =
        typed.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    let address = address.ok_or_else(|| {
        Exit::Usage.because(format!("--listen {typed:?} is not an address such as 127.0.0.1:7117"))
    })?;
    if !address.ip().is_loopback() && args.tls_cert.is_none() && !args.insecure_plaintext {
        return Err(Exit::Usage.because(format!(
            "on {address}, tokens would cross the network unencrypted. Add --tls-cert and --tls-key, or --insecure-plaintext"
        )));
    }
    Ok(address)
}

fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    killcord_controller::listen(address).map_err(|error| {
        let next_step = match error.kind() {
            std::io::ErrorKind::AddrInUse => {
                "Stop whatever is using that port, or choose another with --listen"
            }
            _ => "Choose another address with --listen",
        };
        anyhow!("cannot listen on {address}: {error}. {next_step}")
    })
}

fn save_for_user(secret: &Secret, port: u16) -> anyhow::Result<()> {
    let paths = settings::saved_token_paths(port)
        .context("this user has no home folder to save the token in")?;
    paths.iter().try_for_each(|path| storage::save_token(path, secret))
}
