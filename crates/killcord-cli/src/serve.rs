//! `killcord serve`.

use std::fs::DirBuilder;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use killcord::internal::settings::{self, Secret};
use killcord::internal::{linux, random};
use killcord_controller::store::{Folder, FolderError, write_private};
use killcord_proto::controller::Config;
use killcord_proto::head::SecretKey;
use killcord_proto::ids::LedgerId;
use killcord_proto::recovery;
use killcord_proto::state::State;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_appender::non_blocking::NonBlockingBuilder;

use crate::args::{Data, Serve};
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};

/// In the store's folder, beside the ledger that it opens.
const ADMIN_TOKEN_FILE: &str = "admin-token";

pub fn serve(args: Serve, out: Output) -> Outcome {
    // A standard error that nobody reads costs log lines, and must not cost a stop.
    let (log, _flushed_on_drop) = NonBlockingBuilder::default()
        .lossy(true)
        .buffered_lines_limit(4096)
        .finish(std::io::stderr());
    tracing_subscriber::fmt().with_writer(log).with_target(false).init();
    let address = listen_address(&args)?;
    let folder = lock_folder(&args.data)?;
    let runtime = tokio::runtime::Runtime::new()?;
    let _entered = runtime.enter();
    let listener = listen(address)?;
    let address = listener.local_addr()?;

    if folder.is_new() {
        create_ledger(&folder)?;
    }
    let token_file = folder.path().join(ADMIN_TOKEN_FILE);
    let (store, state) = folder.open()?;
    let valid = |secret: &Secret| {
        state.caller(secret.hash()).is_ok_and(|caller| caller.require_valid().is_ok())
    };
    if let Some(secret) = Secret::read(&token_file).ok().filter(valid) {
        match save_for_user(&secret, address.port()) {
            Ok(()) => tracing::info!(
                "commands run here by this user use the admin token in {}",
                token_file.display()
            ),
            Err(error) => {
                tracing::warn!("{error:#}; set KILLCORD_TOKEN_FILE={}", token_file.display())
            }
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
    let (url, ledger, epoch) =
        (format!("http://{address}"), state.ledger_id(), state.ledger.tip().epoch);
    out.result(&json!({"url": url, "ledger": ledger, "epoch": epoch}), || {
        output::line(format_args!("listening on {url} (ledger {ledger}, epoch {epoch})"));
    });
    let config = Config {
        max_lease: args.data.max_lease,
        forget_after: args.forget_after,
        entries_per_token: args.workers_per_token,
    };
    runtime.spawn(killcord_controller::serve(listener, Arc::new(store), state, config));
    runtime.block_on(async {
        tokio::select! {
            _ = interrupted.recv() => {}
            _ = terminated.recv() => {}
        }
    });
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
    if !address.ip().is_loopback() && !args.insecure_plaintext {
        return Err(Exit::Usage.because(format!(
            "on {address}, tokens would cross the network unencrypted. Put a TLS proxy in front of a loopback \
             address, or add --insecure-plaintext"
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

pub fn lock_folder(data: &Data) -> anyhow::Result<Folder> {
    let default = || settings::user_folder().map(|folder| folder.join("data"));
    let path: PathBuf = data
        .data
        .clone()
        .or_else(default)
        .context("this user has no home folder; name one with --data")?;
    // A controller that has just been killed may hold the lock for a moment more.
    for _ in 0..20 {
        match Folder::lock(&path) {
            Err(FolderError::InUse(_)) => std::thread::sleep(Duration::from_millis(25)),
            locked => return Ok(locked?),
        }
    }
    Ok(Folder::lock(&path)?)
}

fn create_ledger(folder: &Folder) -> anyhow::Result<()> {
    let secret = match settings::variable(settings::ADMIN_TOKEN)? {
        Some(given) => Secret::parse(&given, settings::ADMIN_TOKEN)?,
        None => {
            // Saved before the ledger exists, so that a crash cannot leave one that nobody can open.
            let (secret, path) = (Secret::generate("kc"), folder.path().join(ADMIN_TOKEN_FILE));
            write_private(&path, format!("{}\n", secret.expose()).as_bytes()).with_context(
                || format!("cannot write {}; choose another folder with --data", path.display()),
            )?;
            secret
        }
    };
    let genesis = recovery::genesis(
        LedgerId(random()),
        SecretKey(random()),
        secret.hash(),
        linux::now().wall,
    );
    folder.install(&State::load(genesis)?)?;
    tracing::info!("created a ledger in {}", folder.path().display());
    Ok(())
}

fn save_for_user(secret: &Secret, port: u16) -> anyhow::Result<()> {
    for path in settings::saved_token_paths(port)
        .context("this user has no home folder to save the token in")?
    {
        let folder = path.parent().expect("it is in the user's folder");
        let saved = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        saved
            .and_then(|()| write_private(&path, format!("{}\n", secret.expose()).as_bytes()))
            .with_context(|| format!("cannot save the admin token in {}", path.display()))?;
    }
    Ok(())
}
