//! The guards' warnings. The background thread never takes the GIL, so they reach Python's `logging`
//! through a socket, and are dropped while that is full.

use std::io::Write;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use killcord_guard::roles::{Sink, forks};
use parking_lot::Mutex;
use pyo3::prelude::*;

/// With the process that it is for. Locked only under the GIL.
static SINK: Mutex<Option<(u64, Sink)>> = Mutex::new(None);

pub fn sink(py: Python<'_>) -> PyResult<Sink> {
    if let Some((_, sink)) = SINK.lock().as_ref().filter(|(made_at, _)| *made_at == forks()) {
        return Ok(sink.clone());
    }
    let (reader, writer) = UnixStream::pair()?;
    reader.set_nonblocking(true).and(writer.set_nonblocking(true))?;
    let sink: Sink = Arc::new(move |line| _ = (&writer).write_all(format!("{line}\n").as_bytes()));
    // A child that has closed its descriptors may have given the old one's number to another file.
    std::mem::forget(SINK.lock().replace((forks(), sink.clone())));
    py.import("killcord._joining")?.call_method1("log_from", (reader.into_raw_fd(),))?;
    Ok(sink)
}
