//! `killcord.Grant`: the same scopes and epochs in every process that inherits it.

use std::collections::HashMap;
use std::time::Instant;

use killcord::{Error, Refusal, Scope};
use killcord_guard::roles::{self, HostedGuard};
use killcord_proto::base::budget::Spend;
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::action::Action;
use crate::errors::{Invalid, is_held, raise, refused};
use crate::guard::Guard;
use crate::per_process::PerProcess;
use crate::waiting;

/// Authority for one unit of work. Once a stop has covered it, it never passes again.
#[pyclass(frozen, module = "killcord")]
pub struct Grant {
    #[pyo3(get, name = "_guard")]
    guard: Py<Guard>,
    grant: PerProcess<killcord::Grant>,
}

impl Grant {
    pub fn new(guard: Py<Guard>, grant: killcord::Grant) -> Self {
        Self { guard, grant: PerProcess::new(grant) }
    }

    /// Held, in a forked child, until that has joined.
    #[inline]
    pub fn here(&self) -> Result<&killcord::Grant, Error> {
        self.grant.get_or_make(|inherited| self.guard.get().0.guard()?.adopt(inherited))
    }

    #[inline]
    pub fn joined(&self, py: Python<'_>) -> PyResult<&killcord::Grant> {
        match self.grant.get() {
            Some(grant) => Ok(grant),
            None => self.guard.get().0.ready(py).and_then(|_| self.here().map_err(raise)),
        }
    }

    /// Repeats `attempt` until it is `done`, or the deadline passes.
    pub fn retry<T>(
        &self,
        py: Python<'_>,
        deadline: Option<Instant>,
        attempt: impl FnMut() -> T,
        done: impl Fn(&T) -> bool,
    ) -> PyResult<T> {
        waiting::retry(py, self.guard.get().0.guard().map_err(raise)?, deadline, attempt, done)
    }

    /// An error only if the grant will never pass again.
    pub fn unless_ended(&self) -> Result<(), Error> {
        let checked = self.here().and_then(|grant| Ok(grant.check()?));
        if is_held(&checked) { Ok(()) } else { checked }
    }
}

#[pymethods]
impl Grant {
    /// Raises `Stopped` or `Held` unless work may start now.
    #[inline]
    pub fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.joined(py)?.check().map_err(refused)
    }

    /// A grant for part of the work, which a stop on `scope` refuses too.
    fn derive(&self, py: Python<'_>, scope: &str) -> PyResult<Self> {
        let parent = self.joined(py)?;
        let derived = match self.guard.get().0.repeating(py)? {
            Some(_) => HostedGuard::derive_as_of(parent, scope),
            None => parent.derive(scope),
        };
        Ok(Self::new(self.guard.clone_ref(py), derived.map_err(raise)?))
    }

    /// This grant as text, for a queue message, a header or a child's environment.
    #[getter]
    fn ticket(&self) -> PyResult<String> {
        let mut grant = self.grant.newest();
        if HostedGuard::is_blank(grant) && self.guard.get().0.mode.obeys() {
            grant = self.here().map_err(raise)?;
            if HostedGuard::is_blank(grant) {
                return Err(refused(Refusal::unconfirmed()));
            }
        }
        Ok(grant.ticket())
    }

    /// Work that a stop's verdict waits for, to be used in `with` or `async with`.
    #[pyo3(signature = (label = None, *, wait = None, cancel = None, spend = None))]
    fn action<'py>(
        this: Bound<'py, Self>,
        label: Option<Py<PyString>>,
        wait: Option<f64>,
        cancel: Option<Bound<'py, PyAny>>,
        spend: Option<HashMap<String, f64>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        wait.map(|wait| waiting::seconds("wait", wait)).transpose()?;
        let spend = spend.map(|all| Spend::list(all.iter().map(|(unit, n)| (unit.as_str(), *n))));
        let spend = spend.transpose().map_err(Invalid::new_err)?.unwrap_or_default();
        let action = Bound::new(py, Action::new(py, this.unbind(), label, wait, spend))?.into_any();
        match cancel {
            None => Ok(action),
            Some(cancel) => {
                py.import("killcord._elsewhere")?.call_method1("RemoteAction", (action, cancel))
            }
        }
    }

    fn __enter__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        this.py()
            .import("killcord._context")?
            .call_method1(intern!(this.py(), "push"), (&this,))?;
        Ok(this)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(this: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        let py = this.py();
        py.import("killcord._context")?.call_method1(intern!(py, "pop"), (this,)).map(drop)
    }

    fn __repr__(&self) -> String {
        format!("<killcord.{:?}>", self.grant.newest())
    }

    /// The `Stopped` that has ended this grant, if one has.
    fn _ended(&self) -> Option<PyErr> {
        self.unless_ended().err().map(raise)
    }

    #[pyo3(name = "_may_be_counted")]
    pub fn may_be_counted(&self) -> bool {
        self.grant.get().is_none_or(roles::has_budgets)
    }

    fn _mark(&self) -> PyResult<Mark> {
        let guard = self.guard.get().0.guard().map_err(raise)?.clone();
        let renewal = guard.begin_external_work().map_err(refused)?;
        Ok(Mark { guard: Mutex::new(Some(guard)), renewal })
    }
}

/// Keeps the worker's entry marked until it is released. Dropping it is not enough, since that
/// also happens when the interpreter exits with the work still open.
#[pyclass(frozen, name = "_Mark", module = "killcord._native")]
pub struct Mark {
    guard: Mutex<Option<HostedGuard>>,
    renewal: u64,
}

#[pymethods]
impl Mark {
    fn is_stored(&self) -> bool {
        self.guard.lock().as_ref().is_some_and(|guard| guard.may_hand_over(self.renewal))
    }

    fn release(&self) {
        if let Some(guard) = self.guard.lock().take() {
            guard.end_external_work();
        }
    }
}

/// Percent-encodes any id so that it can be one segment of a scope. Letter case is ignored.
#[pyfunction]
pub fn segment(id: &str) -> String {
    Scope::encode_segment(id)
}

#[pyfunction]
pub fn join_tickets(first: &str, second: &str) -> PyResult<String> {
    roles::join_tickets(first, second).map_err(raise)
}

#[pyfunction]
pub fn rebase_ticket(derived: &str, base: &str, onto: &str) -> PyResult<String> {
    roles::rebase_ticket(derived, base, onto).map_err(raise)
}

#[pyfunction]
pub fn ticket_scopes(ticket: &str) -> PyResult<Vec<String>> {
    let grant =
        killcord_proto::base::ticket::decode(ticket).map_err(|error| raise(error.into()))?;
    Ok(grant.scopes().map(ToString::to_string).collect())
}
