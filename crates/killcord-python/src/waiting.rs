//! Waiting without the GIL, in a way that Ctrl-C interrupts, and waking an event loop.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use killcord::Refusal;
use killcord_guard::roles::{self, HostedGuard};
use pyo3::prelude::*;
use tokio::task::AbortHandle;

use crate::errors::{Invalid, refused};

const BETWEEN_SIGNAL_CHECKS: Duration = Duration::from_millis(50);
const SHORTEST_NAP: Duration = Duration::from_millis(1);

pub fn seconds(name: &str, seconds: f64) -> PyResult<Duration> {
    const FOR_EVER: f64 = 1e9;
    if seconds >= 0.0 {
        Ok(Duration::from_secs_f64(seconds.min(FOR_EVER)))
    } else {
        Err(Invalid::new_err(format!("{name} must be a number of seconds, not {seconds}")))
    }
}

pub fn deadline(name: &str, limit: Option<f64>) -> PyResult<Option<Instant>> {
    limit.map(|limit| Ok(Instant::now() + seconds(name, limit)?)).transpose()
}

/// A wait that the caller has left open may be limited by the request that it is made in.
pub fn or_patience(
    py: Python<'_>,
    wait: Option<f64>,
    held: Option<&Refusal>,
) -> PyResult<Option<f64>> {
    if wait.is_some() {
        return Ok(wait);
    }
    py.import("killcord._context")?
        .call_method1("patience", (held.cloned().map(refused),))?
        .extract()
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Gives `None` at the deadline. The future is polled with the GIL held, so a fork by another
/// Python thread never lands in the middle of a step.
pub fn block_on<T>(
    py: Python<'_>,
    deadline: Option<Instant>,
    future: impl Future<Output = T>,
) -> PyResult<Option<T>> {
    // On the heap, since the background thread may touch a timer in it while another greenlet has
    // taken this stack's place.
    let mut future = Box::pin(future);
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    let mut nap = SHORTEST_NAP;
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(Some(value));
        }
        let left = deadline
            .map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()));
        if left.is_zero() {
            return Ok(None);
        }
        if let Some(sleep) = cooperative_sleep(py)? {
            sleep.call1((left.min(nap).as_secs_f64(),))?;
            nap = BETWEEN_SIGNAL_CHECKS.min(nap * 2);
        } else {
            py.detach(|| thread::park_timeout(left.min(BETWEEN_SIGNAL_CHECKS)));
        }
        py.check_signals()?;
    }
}

/// `time.sleep`, if gevent or eventlet has patched it. Parking would hold all their other work.
fn cooperative_sleep(py: Python<'_>) -> PyResult<Option<Bound<'_, PyAny>>> {
    // Nothing can be imported while the interpreter exits.
    let Ok(time) = py.import("time") else { return Ok(None) };
    let sleep = time.getattr("sleep")?;
    let module = sleep.getattr_opt("__module__")?.map(|name| name.to_string()).unwrap_or_default();
    Ok((module.starts_with("gevent") || module.starts_with("eventlet")).then_some(sleep))
}

pub fn finish<T>(py: Python<'_>, future: impl Future<Output = T>) -> PyResult<T> {
    Ok(block_on(py, None, future)?.expect("there is no deadline"))
}

/// Repeats `attempt` after each of the guard's replies, until it is `done` or the deadline passes.
pub fn retry<T>(
    py: Python<'_>,
    guard: &HostedGuard,
    deadline: Option<Instant>,
    mut attempt: impl FnMut() -> T,
    done: impl Fn(&T) -> bool,
) -> PyResult<T> {
    loop {
        let (progress, outcome) = (guard.progress(), attempt());
        if done(&outcome) || block_on(py, deadline, progress)?.is_none() {
            return Ok(outcome);
        }
    }
}

/// A descriptor that becomes readable after each of a guard's replies and records. The background
/// thread rings it, and so never needs the GIL.
#[pyclass(frozen, name = "_Bell", module = "killcord._native")]
pub struct Bell {
    heard: UnixStream,
    rope: Arc<UnixStream>,
    ringer: Option<AbortHandle>,
    forks: u64,
}

impl Bell {
    pub fn new(guard: HostedGuard) -> io::Result<Self> {
        let (heard, rope) = UnixStream::pair()?;
        heard.set_nonblocking(true).and(rope.set_nonblocking(true))?;
        let rope = Arc::new(rope);
        let (pulled, mut progress) = (rope.clone(), guard.progress());
        let ringer = roles::spawn(async move {
            loop {
                progress.await;
                progress = guard.progress();
                ring(&pulled);
            }
        })?;
        Ok(Self {
            heard,
            rope,
            ringer: Some(ringer.abort_handle()),
            forks: killcord_guard::roles::forks(),
        })
    }
}

fn ring(mut rope: &UnixStream) {
    // A full buffer has rung already.
    _ = rope.write(&[0]);
}

#[pymethods]
impl Bell {
    fn ring(&self) {
        ring(&self.rope);
    }

    fn fileno(&self) -> i32 {
        self.heard.as_raw_fd()
    }

    fn clear(&self) {
        _ = (&self.heard).read(&mut [0; 4096]);
    }
}

impl Drop for Bell {
    fn drop(&mut self) {
        match self.ringer.take() {
            Some(ringer) if self.forks == killcord_guard::roles::forks() => ringer.abort(),
            // The parent's runtime must not be touched after a fork.
            inherited => std::mem::forget(inherited),
        }
    }
}
