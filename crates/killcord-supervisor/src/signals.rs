//! The signals that the supervisor passes on, and ending or stopping as its child did.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal::{
    self, SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU,
    SIGUSR1, SIGUSR2, SIGWINCH,
};
use nix::sys::signal::{SigSet, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::sys;

const RELAYED: [Signal; 12] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGTTIN,
    SIGTTOU, SIGCONT,
];

#[derive(Clone, Copy)]
pub(crate) struct Received {
    pub signal: Signal,
    /// The terminal signals a whole process group.
    pub from_terminal: bool,
    /// Whether it asks for the command to end, and would not have been ignored without `run`.
    pub asks_to_end: bool,
}

pub(crate) struct Signals {
    fd: SignalFd,
    readable: AsyncFd<OwnedFd>,
    /// As the caller left them: `nohup` ignores SIGHUP, and a script's background jobs SIGINT.
    ignored: SigSet,
}

impl Signals {
    /// Must come before any other thread starts. They are blocked rather than handled, so that the
    /// child inherits the caller's choice of which to ignore.
    pub fn take_over() -> io::Result<Self> {
        let relayed: SigSet = RELAYED.into_iter().collect();
        // With SIGTTOU blocked, the terminal can be taken back from the background.
        relayed.thread_block()?;
        sys::restore_default(SIGCHLD);
        let ignored: SigSet = [SIGHUP, SIGINT, SIGQUIT, SIGTERM]
            .into_iter()
            .filter(|s| sys::restore_default(*s))
            .collect();
        ignored.iter().for_each(sys::ignore);
        let fd = SignalFd::with_flags(&relayed, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self {
            readable: killcord::internal::linux::readable(fd.as_fd().try_clone_to_owned()?)?,
            fd,
            ignored,
        })
    }

    pub async fn next(&self) -> Received {
        let read =
            |_: &OwnedFd| self.fd.read_signal()?.ok_or_else(|| io::ErrorKind::WouldBlock.into());
        let info =
            self.readable.async_io(Interest::READABLE, read).await.expect("a signalfd can be read");
        let signal = Signal::try_from(info.ssi_signo.cast_signed())
            .expect("only known signals are asked for");
        let asks_to_end =
            matches!(signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM) && !self.ignored.contains(signal);
        Received { signal, from_terminal: info.ssi_code == libc::SI_KERNEL, asks_to_end }
    }

    /// For while there is no command to pass signals to. Gives the status to end with.
    pub async fn request_to_end(&self) -> ExitStatus {
        loop {
            match self.next().await {
                Received { asks_to_end: true, signal, .. } => {
                    return ExitStatus::from_raw(signal as i32);
                }
                Received { signal: SIGTSTP, .. } => take(SIGTSTP),
                _ => {}
            }
        }
    }
}

/// Lets a signal have its default effect on this process. After a stop, it returns when continued.
pub(crate) fn take(signal: Signal) {
    let only = SigSet::from(signal);
    _ = raise(signal);
    _ = only.thread_unblock();
    _ = only.thread_block();
}

/// Ends this process as the child ended, so that the caller sees the same wait status.
pub fn exit_like(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal().and_then(|signal| Signal::try_from(signal).ok()) {
        sys::restore_default(signal);
        take(signal);
    }
    // PID 1 cannot be ended by its own signal.
    std::process::exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
}
