//! `killcord.Action`. Its blocking form is all here, since it may sit in an inner loop.

use std::borrow::Cow;
use std::sync::Arc;

use killcord::Error;
use killcord::internal::hosting;
use killcord_proto::{limits, text};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use crate::errors::{Invalid, is_held, raise};
use crate::grant::Grant;
use crate::waiting;

/// The bound methods of the context variable that holds the current grant.
struct Current {
    get: Py<PyAny>,
    set: Py<PyAny>,
    reset: Py<PyAny>,
}

fn current(py: Python<'_>) -> PyResult<&Current> {
    static CURRENT: PyOnceLock<Current> = PyOnceLock::new();
    CURRENT.get_or_try_init(py, || {
        let variable = py.import("killcord._context")?.getattr("CURRENT")?;
        let method = |name| variable.getattr(name).map(Bound::unbind);
        Ok(Current { get: method("get")?, set: method("set")?, reset: method("reset")? })
    })
}

/// Work that a stop's verdict waits for.
#[pyclass(frozen, module = "killcord")]
pub struct Action {
    #[pyo3(get)]
    grant: Py<Grant>,
    label: Option<Py<PyString>>,
    #[pyo3(get, name = "_wait")]
    wait: Option<f64>,
    /// Never held across a call into Python.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: Option<Arc<killcord::Action>>,
    /// Set inside the block: what restores the outer grant, or Python's `None` if that is this one.
    outer_grant: Option<Py<PyAny>>,
    used: bool,
    detached: bool,
}

/// Keeps an action counted for as long as it lives.
#[pyclass(frozen, name = "_Count", module = "killcord._native")]
pub struct Count {
    _running: Option<Arc<killcord::Action>>,
}

impl Action {
    pub fn new(grant: Py<Grant>, label: Option<Py<PyString>>, wait: Option<f64>) -> Self {
        Self { grant, label, wait, state: Mutex::default() }
    }

    fn begin(&self, py: Python<'_>, wait: Option<f64>) -> PyResult<Arc<killcord::Action>> {
        let label = self.label.as_ref().map(|label| label.bind(py).to_string_lossy());
        let label = || {
            label.as_ref().map_or(Cow::Borrowed("action"), |label| {
                text::cut(label, limits::NOTE_BYTES).to_owned().into()
            })
        };
        let grant = self.grant.get();
        let attempt = || -> Result<_, Error> { Ok(grant.here()?.begin(label())?) };
        let mut begun = attempt();
        if is_held(&begun) {
            begun = grant
                .retry(py, waiting::deadline("wait", wait)?, attempt, |begun| !is_held(begun))?;
        }
        begun.map(Arc::new).map_err(raise)
    }

    fn keep(&self, running: Arc<killcord::Action>) -> PyResult<()> {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.used, true) {
            return Err(Invalid::new_err("an action runs once; call `grant.action()` again"));
        }
        state.running = Some(running);
        Ok(())
    }
}

#[pymethods]
impl Action {
    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let action = this.get();
        action._begin(this.py(), action.wait)?;
        action._enter(this.py())?;
        Ok(this)
    }

    #[pyo3(signature = (_kind, _error, _traceback, /))]
    fn __exit__(
        &self,
        py: Python<'_>,
        _kind: &Bound<'_, PyAny>,
        _error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let mut state = self.state.lock();
        let (outer_grant, detached) = (state.outer_grant.take(), state.detached);
        let ended = state.running.take_if(|_| !detached);
        drop((state, ended));
        // A generator may be finished in another context than it began in, which has nothing to undo.
        _ = outer_grant
            .filter(|token| !token.is_none(py))
            .map(|token| current(py)?.reset.call1(py, (token,)));
        Ok(())
    }

    fn __aenter__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("killcord._aio")?.call_method1("enter", (&this,))
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __aexit__<'py>(
        this: Bound<'py, Self>,
        _kind: &Bound<'py, PyAny>,
        error: &Bound<'py, PyAny>,
        _traceback: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("killcord._aio")?.call_method1("leave", (&this, error))
    }

    /// Raises `Stopped` or `Held` unless the next step may start.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.grant.get().check(py)
    }

    /// Sleeps for `timeout` seconds, or for ever, and raises `Stopped` as soon as a stop arrives.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let grant = self.grant.get();
        grant
            .retry(
                py,
                waiting::deadline("timeout", timeout)?,
                || grant.unless_ended(),
                Result::is_err,
            )?
            .map_err(raise)
    }

    /// Keeps the action running after its block, until `end`.
    fn detach(&self) {
        self.state.lock().detached = true;
    }

    /// Says that detached work has finished.
    fn end(&self) {
        let mut state = self.state.lock();
        state.detached = false;
        // Inside its block, the code is still running.
        let inside = state.outer_grant.is_some();
        let ended = state.running.take_if(|_| !inside);
        drop((state, ended));
    }

    fn _begin(&self, py: Python<'_>, wait: Option<f64>) -> PyResult<()> {
        self.keep(self.begin(py, wait)?)
    }

    fn _enter(&self, py: Python<'_>) -> PyResult<()> {
        let Current { get, set, .. } = current(py)?;
        let token =
            if get.call0(py)?.is(&self.grant) { py.None() } else { set.call1(py, (&self.grant,))? };
        self.state.lock().outer_grant = Some(token);
        Ok(())
    }

    fn _count(&self) -> Count {
        Count { _running: self.state.lock().running.clone() }
    }

    fn _relabel(&self, label: &str) {
        if let Some(running) = &self.state.lock().running {
            hosting::relabel(running, text::cut(label, limits::NOTE_BYTES));
        }
    }
}
