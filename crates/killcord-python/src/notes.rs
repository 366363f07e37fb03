//! What this process tells its neighbours of the work that could outlive it.

use killcord_guard::roles;
use parking_lot::Mutex;
use pyo3::prelude::*;

#[pyfunction]
pub fn note_child(pid: i32) {
    if let Some(notes) = roles::notes() {
        notes.add_child(pid);
    }
}

/// Stands for a child that is being started, until `end`.
#[pyclass(frozen, name = "_Doubt", module = "killcord._native")]
pub struct Doubt(Mutex<Option<roles::Doubt>>);

#[pymethods]
impl Doubt {
    #[new]
    fn new() -> Self {
        Self(Mutex::new(roles::notes().map(|notes| notes.doubt())))
    }

    fn end(&self) {
        self.0.lock().take();
    }
}
