//! The guard's errors as the exceptions of `killcord._errors`.

use killcord::{Error, Refusal};
use pyo3::prelude::*;

pyo3::import_exception!(killcord._errors, Stopped);
pyo3::import_exception!(killcord._errors, Held);
pyo3::import_exception!(killcord._errors, Fetching);
pyo3::import_exception!(killcord._errors, Invalid);
pyo3::import_exception!(killcord._errors, Denied);
pyo3::import_exception!(killcord._errors, Unreachable);

pub fn refused(refusal: Refusal) -> PyErr {
    let arguments = match &refusal {
        Refusal::Stopped { epoch, scope, reason, .. }
        | Refusal::Paused { epoch, scope, reason, .. } => {
            (refusal.to_string(), Some(epoch.0), Some(scope.to_string()), Some(reason.to_string()))
        }
        _ => (refusal.to_string(), None, None, None),
    };
    if refusal.is_brief() {
        Fetching::new_err(arguments)
    } else if refusal.is_held() {
        Held::new_err(arguments)
    } else {
        Stopped::new_err(arguments)
    }
}

pub fn raise(error: Error) -> PyErr {
    match error {
        Error::Refused(refusal) => refused(refusal),
        Error::Denied(_) => Denied::new_err(error.to_string()),
        Error::Unreachable(_) => Unreachable::new_err(error.to_string()),
        _ => Invalid::new_err(error.to_string()),
    }
}

pub fn is_held<T>(result: &Result<T, Error>) -> bool {
    matches!(result, Err(Error::Refused(refusal)) if refusal.is_held())
}

pub fn is_brief<T>(result: &Result<T, Error>) -> bool {
    matches!(result, Err(Error::Refused(refusal)) if refusal.is_brief())
}
