//! Things about the interpreter's frames and calls that PyO3 has no safe call for.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicPtr, Ordering};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};

/// Python's `CO_GENERATOR | CO_ASYNC_GENERATOR`.
const YIELDS: u32 = 0x20 | 0x200;

/// The code of the last plain caller, which spares an inner loop the look at its attributes.
static LAST_PLAIN: AtomicPtr<ffi::PyObject> = AtomicPtr::new(std::ptr::null_mut());
/// Keeps that code alive, so that no other can take its address. Locked only under the GIL.
static KEPT: Mutex<Option<Py<PyAny>>> = Mutex::new(None);

/// Whether a block that the calling function opens is certain not to span a `yield`.
pub fn caller_is_plain(py: Python<'_>) -> PyResult<bool> {
    // SAFETY: the thread is attached, so its running frame is alive, and `PyFrame_GetCode` gives a
    // new reference that is never null.
    let code = unsafe {
        let frame = ffi::PyEval_GetFrame();
        if frame.is_null() {
            return Ok(true);
        }
        Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame).cast())
    };
    if LAST_PLAIN.load(Ordering::Relaxed) == code.as_ptr() {
        return Ok(true);
    }
    let flags: u32 = code.getattr(intern!(py, "co_flags"))?.extract()?;
    let name = code.getattr(intern!(py, "co_name"))?;
    // Such as `__enter__` and `enter_context`, which open a block for their own caller.
    let enters = name.cast::<PyString>()?.to_str()?.contains("enter");
    if flags & YIELDS != 0 || enters {
        return Ok(false);
    }
    LAST_PLAIN.store(code.as_ptr(), Ordering::Relaxed);
    let former = KEPT.lock().replace(code.unbind());
    drop(former);
    Ok(true)
}

/// `call1`, without the tuple that PyO3 makes for it under the stable ABI.
pub fn call(function: &Py<PyAny>, argument: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
    let end = std::ptr::null_mut::<ffi::PyObject>();
    // SAFETY: the thread is attached, both objects are alive, and the list ends with null. The result
    // is a new reference, or null with an exception set.
    unsafe {
        let result = ffi::PyObject_CallFunctionObjArgs(function.as_ptr(), argument.as_ptr(), end);
        Bound::from_owned_ptr_or_err(argument.py(), result).map(Bound::unbind)
    }
}

/// Runs an async generator to its next `yield`, and gives the item as the interpreter wraps it.
/// An awaitable that yields this suspends the generator awaiting it, just as a `yield` would.
#[pyfunction]
pub fn wrapped_item<'py>(generator: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, mut item) = (generator.py(), std::ptr::null_mut());
    // SAFETY: `PyIter_Send` takes any object, and leaves a new reference in `item`, or null with
    // an exception set.
    unsafe {
        ffi::PyIter_Send(generator.as_ptr(), ffi::Py_None(), &raw mut item);
        Bound::from_owned_ptr_or_err(py, item)
    }
}

/// A number for the calling line of code, which is the same whenever that runs.
pub fn caller_id(py: Python<'_>) -> u32 {
    // SAFETY: as in `caller_is_plain`.
    let (code, line) = unsafe {
        let frame = ffi::PyEval_GetFrame();
        if frame.is_null() {
            return 0;
        }
        (
            Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(frame).cast()),
            ffi::PyFrame_GetLineNumber(frame),
        )
    };
    (code.as_ptr().addr() as u32).wrapping_add(line.cast_unsigned() << 20)
}
