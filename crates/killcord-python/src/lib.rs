//! `killcord._native`. It translates, and leaves the deciding to the guard.

mod action;
mod client;
mod errors;
mod exit;
mod frames;
mod grant;
mod guard;
mod log;
mod notes;
mod per_process;
mod waiting;
mod worker;

use std::collections::HashMap;
use std::ffi::OsString;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use super::*;
    #[pymodule_export]
    use crate::action::{Action, Count};
    #[pymodule_export]
    use crate::client::Api;
    #[pymodule_export]
    use crate::exit::{before_fork, first_tickets, reception, report_activity};
    #[pymodule_export]
    use crate::frames::wrapped_item;
    #[pymodule_export]
    use crate::grant::{Grant, Mark, join_tickets, rebase_ticket, segment, ticket_scopes};
    #[pymodule_export]
    use crate::guard::{Guard, Redemption, connect};
    #[pymodule_export]
    use crate::notes::{Doubt, note_child};
    #[pymodule_export]
    use crate::waiting::Bell;

    /// What a child would inherit. `os.environ` lacks whatever was set with `putenv`.
    #[pyfunction]
    fn environment() -> HashMap<OsString, OsString> {
        std::env::vars_os().collect()
    }

    /// Call it whenever the program has put the default action back.
    #[pyfunction]
    fn catch_default_sigterm() {
        killcord_guard::roles::last_goodbye::catch_signals();
    }

    #[pymodule_init]
    fn init(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        exit::register()
    }
}
