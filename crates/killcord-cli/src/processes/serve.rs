//! `killcord serve`.

use anyhow::Context;
use killcord_controller::notify::Recipients;
use killcord_net::settings::{self, Secret};

use killcord_proto::controller::Config;
use serde_json::json;

use tokio::signal::unix::{SignalKind, signal};

use super::files;
use crate::args::Serve;
use crate::exit::Outcome;
use crate::output::{self, Output};
use crate::processes::listening::{self, Port};
use crate::store::storage::{self, Opened, Storage};

pub fn serve(args: Serve, out: Output) -> Outcome {
    let _flushed_on_drop = listening::start_log();
    tokio::runtime::Runtime::new()?.block_on(run(args, out))
}

async fn run(args: Serve, out: Output) -> Outcome {
    let read = |file| files::read(file, files::CONFIG_BYTES, Recipients::parse);
    let recipients = args.notify.as_deref().map(read).transpose()?.unwrap_or_default();
    let storage = Storage::named(&args.store)?;
    let Port { listener, tls, url } = listening::open(&args.listen, &args.tls)?;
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
    if let Some(halted) = state.halted() {
        tracing::error!("{halted}");
    }

    listening::abort_on_panic();
    let (mut interrupted, mut terminated) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);

    let (ledger, epoch) = (state.ledger_id(), state.ledger.tip().epoch);
    out.result(&json!({"url": url, "ledger": ledger, "epoch": epoch}), || {
        output::line(format_args!("listening on {url} (ledger {ledger}, epoch {epoch})"));
    });
    let config = Config {
        max_lease: args.max_lease.max_lease,
        forget_after: args.forget_after,
        entries_per_token: args.workers_per_token,
        ..Config::default()
    };
    let serving =
        tokio::spawn(killcord_controller::serve(listener, tls, store, state, config, recipients));
    tokio::select! {
        ended = serving => ended??,
        _ = interrupted.recv() => {}
        _ = terminated.recv() => {}
    }
    // Tasks cancelled by a shutdown could be taken for failures. Ending abruptly is always safe.
    std::process::exit(0)
}

fn save_for_user(secret: &Secret, port: u16) -> anyhow::Result<()> {
    let paths = settings::saved_token_paths(port)
        .context("this user has no home folder to save the token in")?;
    paths.iter().try_for_each(|path| storage::save_token(path, secret))
}
