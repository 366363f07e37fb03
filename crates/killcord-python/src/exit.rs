//! The open guards of this process, for its forks and its exit.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use killcord_guard::roles::{HostedGuard, Identity};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::worker::Worker;

const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
const REPORT_TIMEOUT: Duration = Duration::from_millis(200);

/// Locked only under the GIL, or once the interpreter has gone.
pub static OPEN: Mutex<Vec<Arc<Worker>>> = Mutex::new(Vec::new());
/// The children that each worker still counted when the interpreter began to exit.
static COUNTED: Mutex<Vec<(Arc<Worker>, Identity)>> = Mutex::new(Vec::new());

/// Later than `atexit`: by then daemon threads can make no more effects, and `multiprocessing` has
/// ended the children that this process speaks for.
pub fn register() -> PyResult<()> {
    extern "C" fn after_finalization() {
        _ = std::panic::catch_unwind(leave_all);
    }
    // SAFETY: the caller is attached to the interpreter, and the function calls no Python API.
    match unsafe { pyo3::ffi::Py_AtExit(Some(after_finalization)) } {
        0 => Ok(()),
        _ => Err(PyRuntimeError::new_err("the interpreter has no room for another exit handler")),
    }
}

/// The worker says no goodbye if that process outlives it. A neighbour does, once both have ended.
pub fn count_at_exit(worker: &Arc<Worker>, pid: i32) {
    COUNTED.lock().extend(Identity::of(pid).map(|child| (worker.clone(), child)));
}

fn leave_all() {
    let mut workers = std::mem::take(&mut *OPEN.lock());
    for (parent, _) in COUNTED.lock().iter().filter(|(_, child)| !child.has_ended()) {
        workers.retain(|worker| !Arc::ptr_eq(worker, parent));
    }
    let guards: Vec<_> = workers.iter().filter_map(|worker| worker.about_to_leave()).collect();
    HostedGuard::leave_at_exit(&guards, GOODBYE_TIMEOUT);
}

/// For `os._exit`, which is how most forked children end. It keeps the GIL, so no thread does more.
#[pyfunction]
pub fn report_activity() {
    for guard in OPEN.lock().iter().filter_map(|worker| worker.joined_guard()) {
        guard.report_activity(REPORT_TIMEOUT);
    }
}

#[pyfunction]
pub fn before_fork() {
    for worker in OPEN.lock().iter() {
        worker.expect_children();
    }
}

/// Where a guard in a child that was not forked can meet this process, which will see it end.
#[pyfunction]
pub fn reception() -> Option<String> {
    OPEN.lock().iter().find_map(|worker| worker.expect_children())
}

/// The first grant that each open guard gave.
#[pyfunction]
pub fn first_tickets() -> Vec<String> {
    OPEN.lock().iter().filter_map(|worker| worker.first_ticket.get().cloned()).collect()
}
