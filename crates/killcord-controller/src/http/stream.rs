//! One worker's WebSocket.

use std::future::poll_fn;
use std::os::fd::AsFd;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use killcord_net::address::Transport;
use killcord_net::socket::{Ended, Role, Socket};
use killcord_proto::base::ids::Digest;
use killcord_proto::base::limits;
use killcord_proto::base::problem::Code;
use killcord_proto::base::role::Permission;
use killcord_proto::wire::{Frame, ToWorker};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;

use super::extract::{Failure, Login, invalid, login};
use crate::connections::WorkerConnection;
use crate::engine::Engine;
use crate::signed::Verified;
use crate::stream_threads;

/// A token that is not known here may be among lost records, and its worker the only one who can
/// say so. A few such streams are let in, to be judged by the machine.
static DOUBTFUL_STREAMS: Semaphore = Semaphore::const_new(256);

pub(super) async fn upgrade(
    State(engine): State<Arc<Engine>>,
    mut request: Request,
) -> Result<Response, Failure> {
    let Login { credential, signed } = login(&engine, request.headers())?;
    let accepted = create_response_with_body(&request, Body::empty)
        .map_err(|error| invalid(format!("this route is a WebSocket: {error}")))?;
    let valid = engine
        .peek(|controller, _| controller.state().caller(credential)?.require(Permission::Work));
    let (signed, doubt) = (signed.clone().and_then(Result::ok), signed.and_then(Result::err));
    let permit = doubt
        .clone()
        .or(valid.err())
        .map(|problem| DOUBTFUL_STREAMS.try_acquire().map_err(|_| problem))
        .transpose()?;
    let upgraded = hyper::upgrade::on(&mut request);
    engine.clone().stream_threads.spawn(|outbox| async move {
        if let Some(socket) = open(upgraded).await {
            converse(WorkerConnection::new(socket, outbox, doubt), &engine, credential, signed)
                .await;
        }
        drop(permit);
    });
    Ok(accepted)
}

/// Takes the transport back from hyper, which frees that one's buffers.
async fn open(upgraded: OnUpgrade) -> Option<Socket> {
    let parts = upgraded.await.ok()?.downcast::<TokioIo<Transport>>();
    let parts = parts.expect("the listener serves a `Transport`");
    let mut transport = parts.io.into_inner();
    let tcp = transport.tcp();
    // A socket is watched by the runtime that it was made on, so it is made again on this one.
    let remade = tcp.as_fd().try_clone_to_owned().and_then(|fd| TcpStream::from_std(fd.into()));
    *tcp = remade
        .inspect_err(|error| tracing::warn!(%error, "cannot serve a worker; raise `ulimit -n`"))
        .ok()?;
    Some(Socket::new(transport, parts.read_buf.to_vec(), Role::Server))
}

/// Whether a signed token's rule has been revoked, and another would now take it.
fn should_log_in_again(engine: &Engine, credential: Digest, signed: &Verified) -> bool {
    let state = engine.peek(|controller, _| {
        let state = controller.state();
        state.caller(credential).is_ok_and(|caller| caller.token.revoked).then(|| state.clone())
    });
    state.is_some_and(|state| signed.credential(&state) != Ok(credential))
}

async fn converse(
    line: Arc<WorkerConnection>,
    engine: &Arc<Engine>,
    credential: Digest,
    signed: Option<Verified>,
) {
    let connection = engine.connect(credential, line.clone());
    if let Some(signed) = &signed {
        engine.tell(|it, now| it.admit_joins_until(connection, signed.valid_until(now)));
    }
    let ended = loop {
        match poll_fn(|cx| line.poll_receive(cx)).await {
            Ok(_) if signed.iter().any(|it| should_log_in_again(engine, credential, it)) => {
                break Ended::Closed;
            }
            Ok(Frame::Bundle(messages)) => {
                stream_threads::frame_was_read();
                line.make_room_for_bundles();
                engine.receive_bundle(connection, messages);
            }
            Ok(Frame::One(message, report)) => {
                stream_threads::frame_was_read();
                engine.receive(connection, message, report.map(|report| (credential, report)));
            }
            Err(ended) => break ended,
        }
    };
    engine.disconnect(connection);
    line.abandon();
    if let Ended::Broken(why) = ended {
        let why = killcord_proto::base::text::cut(&why, limits::REASON_BYTES);
        let error = Code::Invalid.because(format!("the frame was not understood: {why}"));
        line.say_last(&ToWorker::Error { error });
    }
}
