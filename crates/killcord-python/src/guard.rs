//! `killcord.Guard`: one worker in each process that uses it.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use killcord::{Builder, Error, Observed};
use killcord_guard::roles::HostedGuard;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::{Invalid, raise, refused};
use crate::exit::OPEN;
use crate::grant::Grant;
use crate::waiting::{self, Bell, seconds};
use crate::worker::Worker;

/// One worker: it holds a lease, hears of stops, and answers them.
#[pyclass(frozen, module = "killcord")]
pub struct Guard(pub Arc<Worker>);

#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "they are `killcord.connect`'s keywords")]
pub fn connect(
    py: Python<'_>,
    scopes: Vec<String>,
    watch: Option<Vec<String>>,
    name: Option<String>,
    lease: f64,
    timeout: f64,
    url: Option<&str>,
    token: Option<&str>,
    ticket: Option<&str>,
    mode: Option<&str>,
    wait: bool,
    parent: Option<String>,
    parents_tickets: Vec<String>,
) -> PyResult<Guard> {
    let (first, more) = scopes
        .split_first()
        .ok_or_else(|| Invalid::new_err("a worker needs at least one scope"))?;
    let timeout = seconds("timeout", timeout)?;
    let mut options =
        killcord::Guard::builder(first).lease(seconds("lease", lease)?).timeout(timeout);
    options = more.iter().fold(options, |options, scope| options.scope(scope));
    options = match watch {
        Some(roots) => roots.iter().fold(options, |options, root| options.watch(root)),
        None => options.watch_all(),
    };
    options = name.as_deref().into_iter().fold(options, Builder::name);
    options = url.into_iter().fold(options, Builder::url);
    options = token.into_iter().fold(options, Builder::token);
    options = ticket.into_iter().fold(options, Builder::ticket);
    let mode = mode.map(str::parse).transpose().map_err(Invalid::new_err::<String>)?;
    options = mode.into_iter().fold(options, Builder::mode);
    let worker =
        Arc::new(Worker::join(py, options, wait.then_some(timeout), parent, parents_tickets)?);
    OPEN.lock().push(worker.clone());
    Ok(Guard(worker))
}

#[pymethods]
impl Guard {
    /// Takes authority for one unit of work. A stop in force refuses it.
    fn grant(this: Bound<'_, Self>) -> PyResult<Grant> {
        this.get().0.ready(this.py())?;
        Self::_grant_now(this)
    }

    /// It does not wait for a forked child to join.
    fn _grant_now(this: Bound<'_, Self>) -> PyResult<Grant> {
        let worker = &this.get().0;
        let guard = worker.guard().map_err(raise)?;
        let grant = match worker.repeating(this.py())? {
            Some(tickets) if !guard.is_joining() => guard.grant_as_of(tickets),
            _ => guard.grant(),
        };
        let grant = grant.map_err(raise)?;
        if !HostedGuard::is_blank(&grant) {
            worker.first_ticket.get_or_init(|| grant.ticket());
        }
        Ok(Grant::new(this.unbind(), grant))
    }

    /// `enforce`, `fail-open`, `observe` or `off`.
    #[getter]
    fn mode(&self) -> &'static str {
        self.0.mode.as_str()
    }

    /// How many actions an observer would have `refused`, `held` and `cancelled`, in this process.
    #[getter]
    fn observed(&self) -> BTreeMap<&'static str, u64> {
        let Observed { refused, held, cancelled, .. } =
            self.0.joined_guard().map(|it| it.observed()).unwrap_or_default();
        [("refused", refused), ("held", held), ("cancelled", cancelled)].into()
    }

    fn _unheard_scope(&self, ticket: &str) -> PyResult<Option<String>> {
        let scope = self.0.guard().and_then(|guard| guard.unheard_scope(ticket)).map_err(raise)?;
        Ok(scope.map(|scope| scope.to_string()))
    }

    fn _report_trouble(&self, what: &str) -> PyResult<()> {
        self.0.guard().map(|guard| guard.report_trouble(what)).map_err(raise)
    }

    /// Turns a ticket back into a grant. Waits out a pause or a lapse, for at most `wait` seconds.
    #[pyo3(signature = (ticket, *, wait = None))]
    fn redeem(this: Bound<'_, Self>, ticket: String, wait: Option<f64>) -> PyResult<Grant> {
        let py = this.py();
        let deadline = waiting::deadline("wait", waiting::or_patience(py, wait, None)?)?;
        let guard = this.get().0.guard().map_err(raise)?.clone();
        let redeemed = match waiting::block_on(py, deadline, guard.redeem(&ticket))? {
            Some(redeemed) => redeemed,
            None => guard.redeem_now(&ticket),
        };
        Ok(Grant::new(this.unbind(), redeemed.map_err(raise)?))
    }

    /// The awaitable form of `redeem`.
    #[pyo3(signature = (ticket, *, wait = None))]
    fn aredeem<'py>(
        this: Bound<'py, Self>,
        ticket: String,
        wait: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        waiting::deadline("wait", wait)?;
        this.py().import("killcord._aio")?.call_method1("redeem", (&this, ticket, wait))
    }

    /// Gives up the lease, cancels the running actions, waits for them, and says goodbye. Returns
    /// whether a controller has stored the goodbye.
    #[pyo3(signature = (timeout = 10.0))]
    fn close(&self, py: Python<'_>, timeout: f64) -> PyResult<bool> {
        let deadline = waiting::deadline("timeout", Some(timeout))?;
        let Some(guard) = self.0.about_to_leave() else { return Ok(true) };
        let stored = waiting::block_on(py, deadline, guard.close())?;
        // One that is still waiting for an action gets its goodbye when the process exits.
        OPEN.lock().retain(|open| stored.is_none() || !Arc::ptr_eq(open, &self.0));
        Ok(stored == Some(true))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.close(py, 10.0).map(drop)
    }

    fn _family(&self) -> PyResult<String> {
        Ok(self.0.guard().map_err(raise)?.expect_action_children())
    }

    fn _count_at_exit(&self, pid: i32) {
        crate::exit::count_at_exit(&self.0, pid);
    }

    fn _bell(&self) -> PyResult<Bell> {
        Ok(Bell::new(self.0.guard().map_err(raise)?.clone())?)
    }

    fn _redemption(this: Bound<'_, Self>, ticket: String) -> PyResult<Redemption> {
        let guard = this.get().0.guard().map_err(raise)?.clone();
        Ok(Redemption {
            guard: this.unbind(),
            future: Mutex::new(Some(Box::pin(async move { guard.redeem(&ticket).await }))),
        })
    }

    fn _ticket_refusal(&self, py: Python<'_>, ticket: &str) -> PyResult<Option<PyErr>> {
        Ok(self.0.ready(py)?.ticket_refusal(ticket).map_err(raise)?.map(refused))
    }
}

type Redeeming = Pin<Box<dyn Future<Output = Result<killcord::Grant, Error>> + Send>>;

/// A `redeem` that an event loop polls at each ring of the bell.
#[pyclass(frozen, name = "_Redemption", module = "killcord._native")]
pub struct Redemption {
    guard: Py<Guard>,
    future: Mutex<Option<Redeeming>>,
}

#[pymethods]
impl Redemption {
    fn poll(&self, py: Python<'_>) -> PyResult<Option<Grant>> {
        let mut future = self.future.lock();
        let polled = future
            .as_mut()
            .map(|future| future.as_mut().poll(&mut Context::from_waker(Waker::noop())));
        let Some(Poll::Ready(redeemed)) = polled else { return Ok(None) };
        *future = None;
        Ok(Some(Grant::new(self.guard.clone_ref(py), redeemed.map_err(raise)?)))
    }
}
