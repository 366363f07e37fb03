//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::Pid;
use rustix::io::{FdFlags, fcntl_setfd};

/// Forks, with the child born inside `cgroup` if there is one. Moving it there afterwards would
/// wait for the kernel's RCU grace period, which takes tens of milliseconds.
///
/// Only the keeper may call this, because only the keeper never has a second thread.
pub(crate) fn fork_keeper(cgroup: Option<BorrowedFd>) -> io::Result<Option<Pid>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let pid = match cgroup {
        // SAFETY: with one thread, no lock can be held across the fork.
        None => unsafe { libc::fork() },
        Some(cgroup) => {
            // The kernel's `clone_args`: flags first, the exit signal fifth, and the cgroup last.
            let mut arguments = [0_u64; 11];
            arguments[0] = CLONE_INTO_CGROUP;
            arguments[4] = libc::SIGCHLD as u64;
            arguments[10] = cgroup.as_raw_fd() as u64;
            // SAFETY: the arguments outlive the call, and with no stack or sharing flag it acts as
            // the fork above. libc's cached thread id goes stale, which only threads would notice.
            unsafe {
                libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments))
                    as libc::pid_t
            }
        }
    };
    match pid {
        -1 => Err(io::Error::last_os_error()),
        0 => Ok(None),
        pid => Ok(Some(Pid::from_raw(pid))),
    }
}

/// Ends a forked process without running its parent's destructors.
pub(crate) fn exit_fork(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// Closes every descriptor, and sleeps until killed.
pub(crate) fn close_all_and_sleep() -> ! {
    // SAFETY: nothing runs after this that could use a closed descriptor.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) != 0 {
            (0..1024).for_each(|fd| _ = libc::close(fd));
        }
    }
    loop {
        nix::unistd::pause();
    }
}

/// Takes a descriptor that [`pass_on`] left open for this process, and keeps it from children.
pub(crate) fn inherit(fd: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: `fcntl` only fails on a number that is not open.
    if fd < 3 || unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } != 0 {
        return Err(io::ErrorKind::NotFound.into());
    }
    // SAFETY: it is open, and is taken once, before this process has opened anything of its own.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Leaves `fd` open in the command, and returns its number there.
pub(crate) fn pass_on(command: &mut Command, fd: OwnedFd) -> RawFd {
    let number = fd.as_raw_fd();
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(move || Ok(fcntl_setfd(fd.as_fd(), FdFlags::empty())?)) };
    number
}

/// The supervisor blocks signals, and a command would inherit that.
pub(crate) fn unblock_signals_in(command: &mut Command) {
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
}

pub(crate) fn ignore(ignored: Signal) {
    // SAFETY: no handler is installed, so no code runs in signal context.
    _ = unsafe { signal(ignored, SigHandler::SigIgn) };
}

/// Returns whether it had been ignored.
pub(crate) fn restore_default(restored: Signal) -> bool {
    // SAFETY: as in `ignore`.
    matches!(unsafe { signal(restored, SigHandler::SigDfl) }, Ok(SigHandler::SigIgn))
}
