//! `killcord.Action`. Its blocking form is all here, since it may sit in an inner loop.

use std::borrow::Cow;
use std::sync::Arc;

use killcord::Error;
use killcord_guard::roles::{self, Call, Relabel, forks};
use killcord_proto::base::budget::{Place as Guarding, Spend};
use killcord_proto::base::{limits, text};
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};

use crate::errors::{Invalid, is_brief, is_held, raise};
use crate::grant::Grant;
use crate::{frames, waiting};

/// What `killcord._context` keeps the open blocks in.
struct Context {
    module: Py<PyModule>,
    get: Py<PyAny>,
    set: Py<PyAny>,
    reset: Py<PyAny>,
    in_generators: Py<PyDict>,
}

fn context(py: Python<'_>) -> PyResult<&Context> {
    static CONTEXT: PyOnceLock<Context> = PyOnceLock::new();
    CONTEXT.get_or_try_init(py, || {
        let module = py.import("killcord._context")?;
        let variable = module.getattr("BLOCK")?;
        let method = |name| variable.getattr(name).map(Bound::unbind);
        Ok(Context {
            get: method("get")?,
            set: method("set")?,
            reset: method("reset")?,
            in_generators: module.getattr("IN_FRAMES")?.extract()?,
            module: module.unbind(),
        })
    })
}

/// Work that a stop's verdict waits for.
#[pyclass(frozen, module = "killcord")]
pub struct Action {
    #[pyo3(get)]
    grant: Py<Grant>,
    #[pyo3(get, name = "_label")]
    label: Option<Py<PyString>>,
    #[pyo3(get, name = "_wait")]
    wait: Option<f64>,
    spend: Vec<Spend>,
    /// Never held across a call into Python, which dropping a Python object may be.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: Option<Arc<killcord::Action>>,
    /// Tells the process that counts it from a forked child, which has only a copy.
    forks: u64,
    /// Set inside the block.
    place: Option<Place>,
    /// The block that this one is inside.
    outer: Option<Py<PyAny>>,
    /// A `killcord._work.Work`, once the action has started something.
    work: Option<Py<PyAny>>,
    used: bool,
    detached: bool,
    /// See [`Call`].
    guarding: Guarding,
    layer: u32,
    is_paid: bool,
}

/// Where an open block is recorded.
enum Place {
    /// In the context variable, which this token resets.
    Context(Py<PyAny>),
    /// Wherever `_context.open_block` put it.
    Chosen(Py<PyAny>),
}

impl State {
    fn work_here(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.work.as_ref().filter(|_| self.forks == forks()).map(|work| work.clone_ref(py))
    }
}

/// Keeps an action counted until `end`.
#[pyclass(frozen, name = "_Count", module = "killcord._native")]
pub struct Count(Mutex<Option<Arc<killcord::Action>>>);

#[pymethods]
impl Count {
    fn relabel(&self, label: &str) {
        if let Some(running) = &*self.0.lock() {
            running.relabel(text::cut(label, limits::NOTE_BYTES));
        }
    }

    fn end(&self) {
        self.0.lock().take();
    }
}

impl Action {
    pub fn new(
        py: Python<'_>,
        grant: Py<Grant>,
        label: Option<Py<PyString>>,
        wait: Option<f64>,
        spend: Vec<Spend>,
    ) -> Self {
        let layer = if grant.get().may_be_counted() { frames::caller_id(py) } else { 0 };
        Self { grant, label, wait, spend, state: Mutex::new(State { layer, ..State::default() }) }
    }

    /// The action that may be a layer around the same call. Only a budget needs to know.
    fn enclosing(&self, py: Python<'_>) -> PyResult<Option<Arc<killcord::Action>>> {
        let context = context(py)?;
        if context.in_generators.bind(py).is_empty() && context.get.call0(py)?.is_none(py) {
            return Ok(None);
        }
        let found = context.module.call_method0(py, intern!(py, "enclosing_action"))?;
        let Ok(outer) = found.cast_bound::<Self>(py) else { return Ok(None) };
        let state = outer.get().state.lock();
        Ok(state.running.clone().filter(|_| state.forks == forks()))
    }

    /// Unless it `may_block`, it does not even wait for an allowance that is on its way.
    fn begin(
        &self,
        py: Python<'_>,
        wait: Option<f64>,
        may_block: bool,
    ) -> PyResult<Arc<killcord::Action>> {
        let label = self.label.as_ref().map(|label| label.bind(py).to_string_lossy());
        let label = || {
            label.as_ref().map_or(Cow::Borrowed("action"), |label| {
                text::cut(label, limits::NOTE_BYTES).to_owned().into()
            })
        };
        let grant = self.grant.get();
        let attempt = || -> Result<_, Error> {
            let (here, mut call) = (grant.here()?, Call { spend: &self.spend, ..Call::default() });
            let mut outer = None;
            if roles::has_budgets(here) {
                outer = self.enclosing(py).map_err(|error| Error::Invalid(error.to_string()))?;
                let state = self.state.lock();
                call.layer = state.layer;
                // A forked child goes on with what its parent has paid for.
                (call.place, call.is_paid) =
                    (state.guarding, state.is_paid || state.running.is_some());
            }
            Ok(Call { outer: outer.as_deref(), ..call }.begin(here, label())?)
        };
        let mut begun = attempt();
        if may_block && is_brief(&begun) {
            begun = grant.retry(py, None, attempt, |begun| !is_brief(begun))?;
        }
        if let Err(Error::Refused(held)) = &begun
            && held.is_held()
        {
            let wait = waiting::or_patience(py, wait, Some(held))?;
            begun = grant
                .retry(py, waiting::deadline("wait", wait)?, attempt, |begun| !is_held(begun))?;
        }
        begun.map(Arc::new).map_err(raise)
    }

    fn run(&self, running: Arc<killcord::Action>) -> PyResult<()> {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.used, true) {
            return Err(Invalid::new_err("an action runs once; call `grant.action()` again"));
        }
        (state.running, state.forks) = (Some(running), forks());
        Ok(())
    }

    /// A child that was forked inside the action, and carries on with it, is a worker of its own.
    /// Unless it counted the action too, it would answer `stopped` in mid-step.
    fn count_in_a_forked_child(&self, py: Python<'_>, wait: Option<f64>) -> PyResult<()> {
        let state = self.state.lock();
        if state.running.is_none() || state.forks == forks() {
            return Ok(());
        }
        drop(state);
        self.grant.get().joined(py)?;
        let running = self.begin(py, wait, false)?;
        let mut state = self.state.lock();
        state.forks = forks();
        let parents = (state.running.replace(running), state.work.take());
        drop(state);
        drop(parents);
        Ok(())
    }

    /// Keeps a chain of tasks, each started by the last, from holding on to all their blocks.
    fn skip_finished_outer_blocks(&self, py: Python<'_>) -> PyResult<()> {
        while let Some(outer) = self._outer(py)
            && outer.getattr(py, intern!(py, "_finished"))?.is_truthy(py)?
        {
            let next = outer.getattr(py, intern!(py, "_outer"))?;
            self.state.lock().outer = (!next.is_none(py)).then_some(next);
        }
        Ok(())
    }
}

#[pymethods]
impl Action {
    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let action = this.get();
        action.run(action.begin(this.py(), action.wait, true)?)?;
        Self::_enter(&this)?;
        Ok(this)
    }

    #[pyo3(signature = (_kind, error, _traceback, /))]
    fn __exit__(
        this: &Bound<'_, Self>,
        _kind: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (py, action) = (this.py(), this.get());
        let mut state = action.state.lock();
        let (place, detached, work) = (state.place.take(), state.detached, state.work_here(py));
        let (ended, is_nested) = (state.running.take_if(|_| !detached), state.outer.is_some());
        drop(state);
        drop(ended);
        match place {
            // It fails in another context than the block began in, which has nothing to undo.
            Some(Place::Context(token)) => _ = frames::call(&context(py)?.reset, token.bind(py)),
            Some(Place::Chosen(place)) => {
                context(py)?.module.call_method1(py, intern!(py, "close_block"), (this, place))?;
            }
            None => {}
        }
        if is_nested {
            action.skip_finished_outer_blocks(py)?;
        }
        if let Some(work) = work {
            work.call_method1(py, intern!(py, "leave"), (error, detached))?;
        }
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
        if forks() != 0 {
            self.count_in_a_forked_child(py, Some(0.0))?;
        }
        self.grant.get().check(py)
    }

    /// Sleeps for `timeout` seconds, or for ever, and raises `Stopped` as soon as a stop arrives.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let (grant, deadline) = (self.grant.get(), waiting::deadline("timeout", timeout)?);
        self.count_in_a_forked_child(py, None)?;
        grant.retry(py, deadline, || grant.unless_ended(), Result::is_err)?.map_err(raise)
    }

    /// Keeps the action running after its block, until `end`.
    fn detach(&self) {
        self.state.lock().detached = true;
    }

    /// Says that detached work has finished.
    fn end(&self, py: Python<'_>) -> PyResult<()> {
        let mut state = self.state.lock();
        state.detached = false;
        // Inside its block, the code is still running.
        if state.place.is_some() {
            return Ok(());
        }
        let (ended, work) = (state.running.take(), state.work_here(py));
        drop(state);
        if let (Some(_), Some(work)) = (ended, work) {
            work.call_method0(py, intern!(py, "release"))?;
        }
        Ok(())
    }

    fn _begin(&self, py: Python<'_>, wait: Option<f64>) -> PyResult<()> {
        self.run(self.begin(py, wait, false)?)
    }

    /// It goes on with a call that a budget has counted, or it is no call at all.
    fn _paid(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this.get().state.lock().is_paid = true;
        this
    }

    /// For code that makes actions on behalf of many layers.
    fn _of_layer<'py>(
        this: Bound<'py, Self>,
        layer: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, Self>> {
        let hash = layer.hash()?;
        this.get().state.lock().layer = hash as u32;
        Ok(this)
    }

    fn _at_server(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this.get().state.lock().guarding = Guarding::Server;
        this
    }

    /// Makes this the innermost block.
    fn _enter(this: &Bound<'_, Self>) -> PyResult<()> {
        let (py, context) = (this.py(), context(this.py())?);
        let is_plain = context.in_generators.bind(py).is_empty() && frames::caller_is_plain(py)?;
        let (outer, place) = if is_plain {
            (context.get.call0(py)?, Place::Context(frames::call(&context.set, this)?))
        } else {
            let opened = context.module.call_method1(py, intern!(py, "open_block"), (this,))?;
            let (outer, place): (Py<PyAny>, _) = opened.extract(py)?;
            (outer, Place::Chosen(place))
        };
        let outer = (!outer.is_none(py)).then_some(outer);
        let mut state = this.get().state.lock();
        (state.outer, state.place) = (outer, Some(place));
        Ok(())
    }

    #[getter(_outer)]
    fn _outer(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.state.lock().outer.as_ref().map(|outer| outer.clone_ref(py))
    }

    /// Whether nothing of it is counted in this process any more.
    #[getter(_finished)]
    fn _finished(&self) -> bool {
        let state = self.state.lock();
        state.forks != forks() || (state.running.is_none() && state.work.is_none())
    }

    #[getter(_work)]
    fn _work(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        self.state.lock().work_here(py)
    }

    /// Hands the action its work, unless it has ended or another thread came first.
    fn _attach(&self, work: Py<PyAny>) -> Option<Count> {
        let mut state = self.state.lock();
        let is_first = state.forks == forks() && state.work.is_none();
        let running = state.running.clone().filter(|_| is_first)?;
        state.work = Some(work);
        Some(Count(Mutex::new(Some(running))))
    }

    fn _forget_work(&self) {
        let work = self.state.lock().work.take();
        drop(work);
    }
}
