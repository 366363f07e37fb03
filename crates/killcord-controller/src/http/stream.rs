//! One worker's WebSocket.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::http::HeaderMap;
use axum::response::Response;
use killcord_proto::access::Permission;
use killcord_proto::api::Code;
use killcord_proto::ids::Digest;
use killcord_proto::limits;
use killcord_proto::wire::{ToController, ToWorker};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::extract::{Failure, credential, invalid};
use crate::engine::Engine;

/// How long a worker that has stopped reading keeps its connection.
const SEND_PATIENCE: Duration = Duration::from_secs(5);

/// A token that is not known here may be among lost records, and its worker the only one who can
/// say so. A few such streams are let in, to be judged by the machine.
static DOUBTFUL_STREAMS: Semaphore = Semaphore::const_new(256);

pub(super) async fn upgrade(
    State(engine): State<Arc<Engine>>,
    headers: HeaderMap,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Failure> {
    let credential = credential(&headers)?;
    let upgrade =
        upgrade.map_err(|error| invalid(format!("this route is a WebSocket: {error}")))?;
    let valid = engine
        .peek(|controller, _| controller.state().caller(credential)?.require(Permission::Work));
    let permit = valid
        .err()
        .map(|problem| DOUBTFUL_STREAMS.try_acquire().map_err(|_| problem))
        .transpose()?;
    let upgrade = upgrade
        .read_buffer_size(1024)
        .max_message_size(limits::WORKER_FRAME_BYTES)
        .max_frame_size(limits::WORKER_FRAME_BYTES);
    Ok(upgrade.on_upgrade(async move |socket| {
        converse(socket, &engine, credential).await;
        drop(permit);
    }))
}

async fn converse(mut socket: WebSocket, engine: &Arc<Engine>, credential: Digest) {
    let (connection, mut frames) = engine.connect(credential);
    let complaint = loop {
        tokio::select! {
            biased;
            frame = frames.recv() => match frame {
                Some(frame) if send(&mut socket, &frame).await => {}
                _ => break None,
            },
            received = socket.recv() => match received {
                Some(Ok(Message::Text(frame))) => match ToController::parse(frame.as_bytes()) {
                    Ok(message) => engine.receive(connection, message),
                    Err(why) => break Some(why),
                },
                Some(Ok(Message::Binary(_))) => break Some("frames are text".into()),
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                Some(Ok(Message::Close(_))) | None => break None,
                Some(Err(error)) => break Some(error.to_string()),
            },
        }
    };
    engine.disconnect(connection);
    if let Some(why) = complaint {
        let why = killcord_proto::text::cut(&why, limits::REASON_BYTES);
        let error = Code::Invalid.because(format!("the frame was not understood: {why}"));
        send(&mut socket, &ToWorker::Error { error }).await;
    }
}

async fn send(socket: &mut WebSocket, message: &ToWorker) -> bool {
    let frame = serde_json::to_string(message).expect("a message is plain data");
    matches!(timeout(SEND_PATIENCE, socket.send(Message::text(frame))).await, Ok(Ok(())))
}
