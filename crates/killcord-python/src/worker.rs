//! The worker behind a `killcord.Guard`, which each forked child joins again as.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use killcord::{Builder, Error, Mode, Refusal};
use killcord_guard::roles::{self, HostedGuard, NestedGuardListener, last_goodbye};
use killcord_proto::base::{limits, text};
use pyo3::prelude::*;
use tokio::task::AbortHandle;

use crate::errors::{raise, refused};
use crate::per_process::PerProcess;
use crate::{log, waiting};

pub struct Worker {
    options: Builder,
    name: String,
    pub mode: Mode,
    /// How long a forked child's first use waits for its own lease, if it waits.
    timeout: Option<Duration>,
    pub first_ticket: OnceLock<String>,
    /// In a child that `multiprocessing` started afresh: its parent's `first_ticket`s.
    parents_tickets: Vec<String>,
    closed: AtomicBool,
    joined: PerProcess<Joined>,
}

struct Joined {
    guard: HostedGuard,
    /// The name under which this process meets its forks, and the task that does.
    listener: OnceLock<(String, AbortHandle)>,
}

impl Joined {
    fn by(
        py: Python<'_>,
        options: Builder,
        join: impl FnOnce(Builder) -> PyResult<HostedGuard>,
    ) -> PyResult<Self> {
        let sink = log::sink(py)?;
        let joining = py.import("killcord._joining")?;
        let executable: Option<PathBuf> = joining.call_method0("executable")?.extract()?;
        let guard = join(HostedGuard::logging_to(options, sink))?;
        if let Some(executable) = executable {
            last_goodbye::prepare(&guard, executable, &[libc::SIGTERM]);
        }
        Ok(Self { guard, listener: OnceLock::new() })
    }
}

impl Worker {
    /// With no `timeout`, it does not wait for a lease.
    pub fn join(
        py: Python<'_>,
        options: Builder,
        timeout: Option<Duration>,
        parent: Option<String>,
        parents_tickets: Vec<String>,
    ) -> PyResult<Self> {
        let joined = Joined::by(py, options.clone(), |options| match timeout {
            Some(_) => waiting::finish(py, HostedGuard::connect(options, parent))?.map_err(raise),
            None => HostedGuard::start(options, parent).map_err(raise),
        })?;
        let name = joined.guard.observe(|worker| worker.spec().name.clone()).map_err(refused)?;
        let mode = joined.guard.mode();
        Ok(Self {
            options: options.mode(mode),
            name,
            mode,
            timeout: timeout.filter(|_| mode.obeys()),
            first_ticket: OnceLock::new(),
            parents_tickets,
            closed: false.into(),
            joined: PerProcess::new(joined),
        })
    }

    /// In a forked child, this begins to join.
    pub fn guard(&self) -> Result<&HostedGuard, Error> {
        let join = |parent: &Joined| {
            if self.closed.load(Ordering::Relaxed) {
                return Err(Refusal::Closed.into());
            }
            // A stop on the parent's name goes by this form.
            let name = format!(
                "{}:{}",
                text::cut(&self.name, limits::NAME_BYTES - 12),
                std::process::id()
            );
            let parent = parent.listener.get().map(|(name, _)| name.clone());
            let start = |options| HostedGuard::start(options, parent).map_err(raise);
            Python::attach(|py| {
                let joined = Joined::by(py, self.options.clone().name(&name), start);
                joined.map_err(|error| Error::Invalid(error.value(py).to_string()))
            })
        };
        self.joined.get_or_make(join).map(|joined| &joined.guard)
    }

    /// The same, unless this is a forked child that has not joined.
    pub fn joined_guard(&self) -> Option<&HostedGuard> {
        self.joined.get().map(|joined| &joined.guard)
    }

    /// Returns the listener's name. Without one, a child that dies with no goodbye is named as
    /// lapsed, which is safe.
    pub fn expect_children(&self) -> Option<String> {
        let joined = self.joined.get()?;
        if joined.listener.get().is_none() {
            let listener = NestedGuardListener::open().ok()?;
            let name = listener.name.clone();
            // A stranger gains nothing by connecting: it would have to know a secret entry id.
            let task = roles::spawn(listener.serve((*joined.guard).clone(), |_| true)).ok()?;
            _ = joined.listener.set((name, task.abort_handle()));
        }
        joined.listener.get().map(|(name, _)| name.clone())
    }

    /// The parent's tickets, while this child is importing a module that the parent has imported
    /// before it. A grant taken there stands for the one that the parent took.
    pub fn repeating(&self, py: Python<'_>) -> PyResult<Option<&[String]>> {
        let repeats = !self.parents_tickets.is_empty()
            && py.import("killcord._multiprocessing")?.call_method0("is_importing")?.is_truthy()?;
        Ok(repeats.then_some(&self.parents_tickets))
    }

    /// This process's guard, once it has heard of the children that have already died.
    pub fn about_to_leave(&self) -> Option<HostedGuard> {
        self.closed.store(true, Ordering::Relaxed);
        let joined = self.joined.get()?;
        if let Some((_, listener)) = joined.listener.get().filter(|(_, task)| !task.is_finished()) {
            let ((done, heard), listener) = (std::sync::mpsc::channel(), listener.clone());
            _ = roles::spawn(async move {
                tokio::time::sleep(Duration::from_millis(2)).await;
                listener.abort();
                _ = done.send(());
            });
            _ = heard.recv();
        }
        Some(joined.guard.clone())
    }

    /// This process's guard. A forked child's first use waits for its view, if `connect` did.
    pub fn ready(&self, py: Python<'_>) -> PyResult<&HostedGuard> {
        let guard = self.guard().map_err(raise)?;
        let Some(timeout) = self.timeout else { return Ok(guard) };
        let has_view = || !guard.is_joining();
        if has_view()
            || waiting::retry(py, guard, Some(Instant::now() + timeout), has_view, |has| *has)?
        {
            return Ok(guard);
        }
        Err(refused(Refusal::unconfirmed()))
    }
}
