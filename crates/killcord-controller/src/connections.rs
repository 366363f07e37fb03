//! The workers' open streams, and each thread's one task that writes to them, in the machine's order.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use killcord_net::socket::{Ended, Socket};
use killcord_proto::base::limits;
use killcord_proto::base::problem::Problem;
use killcord_proto::wire::{Encoder, Frame, ToWorker};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Sleep, sleep};

/// Frames that a worker may leave unread before it is disconnected.
const MOST_UNSENT: usize = 256;
/// How long a worker that has stopped reading keeps its connection.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct WorkerConnection {
    outbox: Outbox,
    unsent: AtomicUsize,
    most_unsent: AtomicUsize,
    /// Why its signed token is nobody's, which the machine does not know.
    pub doubt: Option<Box<Problem>>,
    state: Mutex<State>,
}

struct State {
    socket: Socket,
    /// What the line's own task has to send.
    backlog: VecDeque<Outgoing>,
    task: Waker,
    /// Set while the socket is full, and ends the line if it stays so.
    blocked: Option<Pin<Box<Sleep>>>,
    closed: bool,
}

impl WorkerConnection {
    pub fn new(socket: Socket, outbox: Outbox, doubt: Option<Problem>) -> Arc<Self> {
        let (backlog, task) = (VecDeque::new(), Waker::noop().clone());
        let state = State { socket, backlog, task, blocked: None, closed: false };
        let (unsent, most_unsent, doubt) = (0.into(), MOST_UNSENT.into(), doubt.map(Box::new));
        Arc::new(Self { outbox, unsent, most_unsent, doubt, state: Mutex::new(state) })
    }

    /// Each entry may be owed a lease, a push and a refusal at once.
    pub fn make_room_for_bundles(&self) {
        self.most_unsent.store(MOST_UNSENT + 3 * limits::ENTRIES_PER_CONNECTION, Ordering::Relaxed);
    }

    fn carries_bundles(&self) -> bool {
        self.most_unsent.load(Ordering::Relaxed) > MOST_UNSENT
    }

    /// For the line's own task. It reads nothing from a worker that is not reading.
    pub fn poll_receive(&self, cx: &mut Context) -> Poll<Result<Frame, Ended>> {
        let mut state = self.state.lock();
        state.task.clone_from(cx.waker());
        let sent = self.send_backlog(&mut state, cx)?;
        if state.closed {
            return Poll::Ready(Err(Ended::Closed));
        }
        if sent.is_pending() {
            let deadline = state.blocked.get_or_insert_with(|| Box::pin(sleep(SEND_TIMEOUT)));
            return deadline.as_mut().poll(cx).map(|()| Err(Ended::Closed));
        }
        let frame = ready!(state.socket.poll_receive(cx))?;
        drop(state);
        Poll::Ready(Frame::parse(&frame).map_err(Ended::Broken))
    }

    fn send_backlog(&self, state: &mut State, cx: &mut Context) -> Poll<Result<(), Ended>> {
        ready!(state.socket.poll_flush(cx))?;
        state.blocked = None;
        while let Some(next) = state.backlog.pop_front() {
            let frame = match next {
                Outgoing::Message(message) => {
                    self.unsent.fetch_sub(1, Ordering::Relaxed);
                    Encoder::default().encode(&message)
                }
                Outgoing::Frame(frame) => frame,
                Outgoing::Mark(reached) => {
                    _ = reached.send(());
                    continue;
                }
            };
            ready!(state.socket.send(cx, frame))?;
        }
        Poll::Ready(Ok(()))
    }

    /// For a line that the machine no longer knows. It is sent only if the socket has room.
    pub fn say_last(&self, message: &ToWorker) {
        let frame = Encoder::default().encode(message);
        _ = self.state.lock().socket.send(&mut Context::from_waker(Waker::noop()), frame);
    }

    /// Returns false, and closes the line, if its worker has left too much unread.
    pub fn send(self: &Arc<Self>, message: ToWorker) -> bool {
        let has_room =
            self.unsent.fetch_add(1, Ordering::Relaxed) < self.most_unsent.load(Ordering::Relaxed);
        _ = self.outbox.0.send((self.clone(), has_room.then_some(Outgoing::Message(message))));
        has_room
    }

    /// Completes when the socket has taken them all, and fails if the line ends first.
    pub fn send_batch(self: &Arc<Self>, frames: Vec<String>) -> oneshot::Receiver<()> {
        let (mark, reached) = oneshot::channel();
        for next in frames.into_iter().map(Outgoing::Frame).chain([Outgoing::Mark(mark)]) {
            _ = self.outbox.0.send((self.clone(), Some(next)));
        }
        reached
    }

    /// After whatever has been sent.
    pub fn close(self: Arc<Self>) {
        _ = self.outbox.0.send((self.clone(), None));
    }

    fn send_now(&self, next: Outgoing, encoder: &mut Encoder) {
        let State { socket, backlog, task, blocked, closed } = &mut *self.state.lock();
        if *closed {
            return;
        }
        let is_clear = blocked.is_none() && backlog.is_empty();
        let (Outgoing::Message(message), true) = (&next, is_clear) else {
            backlog.push_back(next);
            return task.wake_by_ref();
        };
        self.unsent.fetch_sub(1, Ordering::Relaxed);
        let (cx, frame) = (&mut Context::from_waker(task), encoder.encode(message));
        // The line's own task runs next, and sends all of a bundle's replies in few system calls.
        let sent = if self.carries_bundles() {
            task.wake_by_ref();
            socket.gather(cx, frame)
        } else {
            socket.send(cx, frame)
        };
        if !matches!(sent, Poll::Ready(Ok(()))) {
            *blocked = Some(Box::pin(sleep(SEND_TIMEOUT)));
            task.wake_by_ref();
        }
    }

    /// For the line's own task, as it ends. Whoever waits for a batch to be sent then gives up.
    pub fn abandon(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        state.backlog.clear();
    }

    fn close_now(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        state.task.wake_by_ref();
    }
}

enum Outgoing {
    Message(ToWorker),
    /// Part of a long view. The line's own task sends it, so that it holds up no push in the outbox.
    Frame(String),
    /// Says that all before it has been sent.
    Mark(oneshot::Sender<()>),
}

/// What to send, or else the end of the line.
type Addressed = (Arc<WorkerConnection>, Option<Outgoing>);

#[derive(Clone)]
pub(crate) struct Outbox(mpsc::UnboundedSender<Addressed>);

impl Outbox {
    pub fn start(runtime: &Handle) -> Self {
        let (sender, queue) = mpsc::unbounded_channel();
        // With a budget, the sockets would seem full after a few writes.
        runtime.spawn(tokio::task::unconstrained(keep_sending(queue)));
        Self(sender)
    }
}

async fn keep_sending(mut queue: mpsc::UnboundedReceiver<Addressed>) {
    let mut encoder = Encoder::default();
    while let Some(first) = queue.recv().await {
        // Only what is there now, so that this thread's other tasks get their turn.
        let waiting = queue.len();
        let rest = std::iter::from_fn(|| queue.try_recv().ok()).take(waiting);
        for (line, message) in std::iter::once(first).chain(rest) {
            match message {
                Some(message) => line.send_now(message, &mut encoder),
                None => line.close_now(),
            }
        }
        if !queue.is_empty() {
            tokio::task::yield_now().await;
        }
    }
}
