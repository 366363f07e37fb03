//! The init container that a guarded pod starts with. It needs no volume, network or privilege: the
//! agent finds it by its name, in the pod's cgroup, and opens it with a signal.

use std::ffi::CString;

use anyhow::bail;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::signal::unix::{SignalKind, signal};

/// Of the container, and of its process once that is waiting.
pub(crate) const NAME: &str = "killcord-gate";

/// Call it on the main thread.
pub async fn wait() -> anyhow::Result<()> {
    let (mut opened, mut ended) =
        (signal(SignalKind::user_defined1())?, signal(SignalKind::terminate())?);
    rustix::thread::set_name(&CString::new(NAME)?)?;
    tokio::select! {
        _ = opened.recv() => Ok(()),
        _ = ended.recv() => bail!("the pod was ended at its gate"),
    }
}

pub(crate) fn is_gate(pid: Pid) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name.trim_end() == NAME)
}

pub(crate) fn open(pid: Pid) {
    if let Ok(process) = pidfd_open(pid, PidfdFlags::empty())
        && is_gate(pid)
    {
        _ = pidfd_send_signal(process, Signal::USR1);
    }
}
