//! `killcord gateway`.

use std::time::Duration;

use anyhow::anyhow;
use killcord_client::Client;
use killcord_gateway::{Gateway, Prices, Route, config};
use killcord_guard::roles::GatewayGuard;
use killcord_net::linux;
use killcord_net::settings::Settings;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use super::files;
use crate::args;
use crate::exit::{Exit, Outcome};
use crate::output::{self, Output};
use crate::processes::listening::{self, Port};

const PRICES_BYTES: u64 = 64 << 20;

pub async fn gateway(client: &Client, args: args::Gateway, out: Output) -> Outcome {
    let mode = args.mode.chosen()?;
    let (listen, routes) = match (&args.config, &args.upstream) {
        (Some(file), _) => files::read(file, files::CONFIG_BYTES, config::parse)?,
        (None, upstream) => {
            let route = config::single(
                upstream.as_deref().unwrap_or_default(),
                args.upstream_key_env.as_deref(),
                args.upstream_key_file.as_deref(),
                args.mcp,
            );
            (None, vec![route.map_err(|why| Exit::Usage.because(why))?])
        }
    };
    let prices =
        args.prices.map(|file| files::read(&file, PRICES_BYTES, Prices::parse)).transpose()?;
    let listen = args.listen.or(listen).unwrap_or_else(|| "127.0.0.1:7118".into());
    let Port { listener, tls, url } = listening::open(&listen, &args.tls)?;
    let metrics_port = args
        .metrics_listen
        .map(|typed| {
            listening::bind(listening::address(&typed, "--metrics-listen")?, "--metrics-listen")
        })
        .transpose()?;

    let known = match mode.obeys() {
        true => Some(client.whoami().await?),
        false => timeout(Duration::from_secs(1), client.whoami()).await.ok().and_then(Result::ok),
    };
    let (is_known, allowed) =
        (known.is_some(), known.map(|it| it.token.scopes).unwrap_or_default());
    if let Some(beyond) = routes
        .iter()
        .flat_map(Route::scopes)
        .find(|scope| !allowed.is_empty() && !allowed.iter().any(|root| root.covers(scope)))
    {
        return Err(anyhow!(
            "a route uses the scope {beyond}, which the gateway's token does not allow"
        ));
    }
    let name = args
        .name
        .unwrap_or_else(|| format!("gateway@{}:{}", linux::host_name(), std::process::id()));
    let mut worker = GatewayGuard::builder().name(&name).mode(mode).lease(args.lease);
    worker = args.scope.iter().fold(worker, |worker, scope| worker.scope(scope.as_str()));
    worker = if allowed.is_empty() {
        worker.watch_all()
    } else {
        allowed.iter().fold(worker, |worker, root| worker.watch(root.as_str()))
    };

    let _flushed_on_drop = listening::start_log();
    listening::abort_on_panic();
    killcord_controller::raise_file_limit();
    let (mut interrupted, mut terminated) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let guard = if is_known {
        GatewayGuard::connect(worker).await?
    } else {
        let guard = GatewayGuard::start(worker)?;
        tokio::spawn(watch_what_is_allowed(guard.clone(), Client::new(Settings::new(None, None)?)));
        guard
    };
    out.result(&json!({"url": url}), || _ = output::line(format_args!("listening on {url}")));

    let (signalled, mut signals) = tokio::sync::watch::channel(0);
    tokio::spawn(async move {
        while tokio::select! { got = interrupted.recv() => got, got = terminated.recv() => got }
            .is_some()
        {
            signalled.send_modify(|count| *count += 1);
        }
    });
    let mut later = signals.clone();
    let hurry = async { timeout(args.drain, later.wait_for(|count| *count > 1)).await };
    let threads = args.threads.map_or_else(std::thread::available_parallelism, Ok)?;
    let gateway = Gateway {
        guard,
        routes,
        tls: tls.map(|tls| tls.config()),
        threads,
        access_log: args.access_log,
        metrics_port,
        prices: prices.unwrap_or_default(),
    };
    if !gateway.serve(listener, async { _ = signals.changed().await }, hurry).await? && mode.obeys()
    {
        output::warning(
            "no controller took the goodbye, or an MCP call is still not cancelled, so stops will name this gateway as lapsed",
        );
    }
    Ok(Exit::Done)
}

/// For an observer that started with no controller. A token with scopes may not watch everything.
async fn watch_what_is_allowed(guard: GatewayGuard, client: Client) {
    let allowed = loop {
        match client.whoami().await {
            Ok(known) => break known.token.scopes,
            Err(_) => sleep(Duration::from_secs(1)).await,
        }
    };
    if !allowed.is_empty() {
        guard.narrow_watch(allowed);
    }
}
