//! The gate on one connection to an upstream.
//!
//! Every read and write of the socket checks the grant, under the lock that a cut takes. So whatever
//! the protocol, and whether or not the caller is reading, no byte passes once the gateway has
//! answered a stop or a pause. The exception is an MCP call that has been sent. A closed connection
//! may not end it, so a stop leaves the gateway listening for its end, and `draining`.
//! A WebSocket's pongs also pass a pause.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use killcord::{Action, Refusal};
use killcord_guard::roles::Stream;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use crate::memory::Charge;

const LONGEST_IDLE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Permit {
    /// `None` for a clean-up call, which nothing refuses.
    pub action: Option<Arc<Action>>,
    pub cut_when_held: bool,
    /// The length of the request's body, if that is an MCP call and has not been answered.
    pub call_bytes: Option<usize>,
    #[expect(dead_code, reason = "it is given back when the request ends")]
    pub place: Option<Charge>,
}

#[derive(Clone, Copy)]
pub(crate) enum Waiter {
    Reader,
    Writer,
    Caller,
}

enum Use {
    Idle {
        since: Instant,
    },
    Open(Permit),
    Held(Permit),
    /// Refused, with an MCP call unanswered. Whoever reads it holds the action, and passes nothing on.
    Listening(Refusal),
    Cut(Refusal),
}

struct State {
    socket: Option<TcpStream>,
    used: Use,
    was_held: bool,
    /// Bytes of this request that have been sent. `None` during a handshake.
    written: Option<usize>,
    waiters: [Option<Waker>; 3],
    /// By waiter. A WebSocket is read through a hold, and its pongs are written.
    passes_when_held: [bool; 3],
}

#[derive(Clone)]
pub(crate) struct Valve(Arc<Mutex<State>>);

impl State {
    /// Returns whether anything changed.
    fn review(&mut self) -> bool {
        let (checked, cuts, was_open) = match &self.used {
            Use::Open(Permit { action: Some(action), cut_when_held, .. }) => {
                (action.check(), *cut_when_held, true)
            }
            Use::Held(Permit { action: Some(action), .. }) => (action.thaw(), false, false),
            _ => return false,
        };
        match checked {
            Err(refusal) if cuts || !refusal.is_held() => {
                if self.has_sent_call() {
                    self.used = Use::Listening(refusal);
                } else {
                    self.cut(refusal);
                }
            }
            checked if checked.is_ok() == was_open => return false,
            _ => {
                self.was_held = true;
                self.used = match std::mem::replace(&mut self.used, Use::Cut(Refusal::Closed)) {
                    Use::Open(permit) => {
                        if let Some(action) = &permit.action {
                            action.freeze();
                        }
                        Use::Held(permit)
                    }
                    Use::Held(permit) => Use::Open(permit),
                    other => other,
                };
            }
        }
        true
    }

    fn cut(&mut self, refusal: Refusal) {
        // A plain close would go on sending what the kernel has buffered.
        if let Some(socket) = self.socket.take() {
            _ = socket.set_zero_linger();
        }
        self.used = Use::Cut(refusal);
    }

    /// A server cannot have begun a call unless it has been sent at least the whole body.
    fn has_sent_call(&self) -> bool {
        match &self.used {
            Use::Open(permit) | Use::Held(permit) => {
                permit.call_bytes.is_some() && self.written >= permit.call_bytes
            }
            Use::Listening(_) => true,
            Use::Idle { .. } | Use::Cut(_) => false,
        }
    }

    fn wakers(&mut self) -> impl Iterator<Item = Waker> + use<> {
        std::mem::take(&mut self.waiters).into_iter().flatten()
    }

    fn poll_open(&mut self, waiter: Waiter, cx: &Context) -> Poll<Result<(), Refusal>> {
        if self.review() {
            self.wakers().for_each(Waker::wake);
        }
        match &mut self.waiters[waiter as usize] {
            Some(known) => known.clone_from(cx.waker()),
            empty => *empty = Some(cx.waker().clone()),
        }
        match (&self.used, waiter) {
            (Use::Cut(refusal), _) => Poll::Ready(Err(refusal.clone())),
            (Use::Held(_), _) if self.passes_when_held[waiter as usize] => Poll::Ready(Ok(())),
            (Use::Held(_), _) => Poll::Pending,
            // Only the rest of an upload that was answered early could be written now.
            (Use::Idle { .. }, Waiter::Writer) => Poll::Ready(Err(Refusal::Closed)),
            (Use::Idle { .. } | Use::Open(_) | Use::Listening(_), _) => Poll::Ready(Ok(())),
        }
    }
}

impl Valve {
    /// Ready while bytes may pass, and with an error once they never will. The waiter is woken at
    /// the next change, even if it was ready.
    pub fn poll_open(&self, waiter: Waiter, cx: &Context) -> Poll<Result<(), Refusal>> {
        self.0.lock().poll_open(waiter, cx)
    }

    pub async fn until_cut(&self) -> Refusal {
        std::future::poll_fn(|cx| match self.poll_open(Waiter::Caller, cx) {
            Poll::Ready(Err(refusal)) => Poll::Ready(refusal),
            _ => Poll::Pending,
        })
        .await
    }

    /// Completes once it is held, or once it is open.
    pub async fn until_held(&self, wanted: bool) {
        std::future::poll_fn(|cx| match self.poll_open(Waiter::Caller, cx) {
            Poll::Pending if wanted => Poll::Ready(()),
            Poll::Ready(Ok(())) if !wanted => Poll::Ready(()),
            _ => Poll::Pending,
        })
        .await
    }

    pub fn is_held(&self) -> bool {
        matches!(self.0.lock().used, Use::Held(_))
    }

    pub fn pass_when_held(&self, waiter: Waiter, passes: bool) {
        self.0.lock().passes_when_held[waiter as usize] = passes;
    }

    pub fn refusal(&self) -> Option<Refusal> {
        if let Use::Cut(refusal) = &self.0.lock().used { Some(refusal.clone()) } else { None }
    }

    pub fn connected(&self, socket: TcpStream) {
        let mut state = self.0.lock();
        state.socket = (!matches!(state.used, Use::Cut(_))).then_some(socket);
    }

    /// The handshake is done, so what is written from now on is the request.
    pub fn count_writes(&self) {
        self.0.lock().written = Some(0);
    }

    pub fn has_sent_call(&self) -> bool {
        self.0.lock().has_sent_call()
    }

    /// Gives the permit back if the connection has closed.
    pub fn open(&self, permit: Permit) -> Result<(), Permit> {
        let mut state = self.0.lock();
        if !matches!(state.used, Use::Idle { .. }) {
            return Err(permit);
        }
        (state.used, state.was_held, state.written) = (Use::Open(permit), false, Some(0));
        // The sweep for a stop may have passed just before.
        state.review();
        Ok(())
    }

    /// Ends the use without cancelling anything, and leaves the connection fit for another.
    pub fn release(&self) -> Option<Permit> {
        let mut state = self.0.lock();
        match std::mem::replace(&mut state.used, Use::Idle { since: Instant::now() }) {
            Use::Open(permit) | Use::Held(permit) => Some(permit),
            other => {
                state.used = other;
                None
            }
        }
    }

    /// The upstream has answered, so there is nothing left to listen for.
    pub fn answered(&self) {
        let mut state = self.0.lock();
        match &mut state.used {
            Use::Open(permit) | Use::Held(permit) => permit.call_bytes = None,
            Use::Listening(refusal) => {
                let refusal = refusal.clone();
                state.cut(refusal);
                state.wakers().for_each(Waker::wake);
            }
            Use::Idle { .. } | Use::Cut(_) => {}
        }
    }

    pub fn close(&self) {
        let mut state = self.0.lock();
        if !matches!(state.used, Use::Cut(_)) {
            state.cut(Refusal::Closed);
            state.wakers().for_each(Waker::wake);
        }
    }

    /// Whether it is held, or has been since this was last asked.
    pub fn was_held(&self) -> bool {
        let mut state = self.0.lock();
        std::mem::take(&mut state.was_held) || matches!(state.used, Use::Held(_))
    }

    /// `act` gives the number of bytes that it has written.
    fn with_socket(
        &self,
        waiter: Waiter,
        cx: &mut Context,
        act: impl FnOnce(Pin<&mut TcpStream>, &mut Context) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let mut state = self.0.lock();
        ready!(state.poll_open(waiter, cx)).map_err(io::Error::other)?;
        let socket = state.socket.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let count = ready!(act(Pin::new(socket), cx))?;
        if let Some(written) = &mut state.written {
            *written = written.saturating_add(count);
        }
        Poll::Ready(Ok(count))
    }
}

impl AsyncRead for Valve {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.with_socket(Waiter::Reader, cx, |socket, cx| {
            socket.poll_read(cx, buffer).map_ok(|()| 0)
        })
        .map_ok(drop)
    }
}

impl AsyncWrite for Valve {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.with_socket(Waiter::Writer, cx, |socket, cx| socket.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.with_socket(Waiter::Writer, cx, |socket, cx| socket.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.with_socket(Waiter::Writer, cx, |socket, cx| socket.poll_shutdown(cx).map_ok(|()| 0))
            .map_ok(drop)
    }
}

/// All the gateway's valves.
#[derive(Default)]
pub(crate) struct Valves(Mutex<Vec<Weak<Mutex<State>>>>);

impl Valves {
    pub fn add(&self, permit: Permit) -> Valve {
        let state = State {
            socket: None,
            used: Use::Open(permit),
            was_held: false,
            written: None,
            waiters: Default::default(),
            passes_when_held: Default::default(),
        };
        let valve = Valve(Arc::new(Mutex::new(state)));
        self.0.lock().push(Arc::downgrade(&valve.0));
        // The sweep for a stop may have passed just before.
        valve.0.lock().review();
        valve
    }

    /// Applies the view to every valve, and returns how many are in use.
    pub fn sweep(&self) -> usize {
        let valves: Vec<_> = {
            let mut all = self.0.lock();
            all.retain(|valve| valve.strong_count() > 0);
            all.iter().filter_map(Weak::upgrade).collect()
        };
        let (mut wakers, mut in_use, now) = (Vec::new(), 0, Instant::now());
        for valve in valves {
            let mut state = valve.lock();
            let stale = matches!(state.used, Use::Idle { since } if now > since + LONGEST_IDLE);
            if stale {
                state.cut(Refusal::Closed);
            }
            if stale || state.review() {
                wakers.extend(state.wakers());
            }
            in_use += usize::from(matches!(state.used, Use::Open(_) | Use::Held(_)));
        }
        // Telling the callers comes last, since the verdict does not wait for it.
        wakers.into_iter().for_each(Waker::wake);
        in_use
    }
}
