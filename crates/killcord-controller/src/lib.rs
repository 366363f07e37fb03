//! Killcord's server: it gives the controller's machine a store, a clock and one port.
//!
//! This crate is internal to Killcord.

mod activity;
pub mod backup;
mod catch_up;
mod connections;
mod engine;
mod http;
mod linux;
mod metrics;
pub mod notify;
mod outbound;
mod provider;
mod signed;
pub mod store;
mod stream_threads;
mod tls;
mod turns;

use std::io;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use killcord_proto::controller::Config;
use killcord_proto::store::state::State;
use tokio::net::TcpListener;
use tokio::runtime::Builder;

pub use crate::http::listen;
pub use crate::linux::raise_file_limit;
pub use crate::tls::Tls;

/// Ends only if it cannot start. There is nothing to shut down: a controller may end at any instant.
///
/// The caller's runtime keeps the time and talks to the store. Requests and handshakes get a runtime of
/// their own, so that no flood of them is ever ahead of a barrier in a queue.
pub async fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    store: Arc<dyn store::Store>,
    state: State,
    config: Config,
    recipients: notify::Recipients,
) -> io::Result<()> {
    let couriers = recipients.couriers(&state);
    let (engine, listener) =
        (engine::Engine::new(store, state, config, recipients), listener.into_std()?);
    let requests = Builder::new_multi_thread().thread_name("requests").enable_all().build()?;
    let requests = ManuallyDrop::new(requests);
    let listener = {
        let _on_that_runtime = requests.enter();
        TcpListener::from_std(listener)?
    };
    requests.spawn(http::accept(listener, tls, engine.clone()));
    requests.spawn(activity::keep(engine.clone()));
    for (index, courier) in couriers.into_iter().enumerate() {
        requests.spawn(notify::keep_telling(engine.clone(), index, courier));
    }
    tokio::join!(engine.keep_time(), engine.follow_store());
    Ok(())
}
