//! The kernel's news of cgroups.

use std::collections::BTreeSet;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::fs::inotify::{self, CreateFlags, Reader};

pub fn open() -> io::Result<OwnedFd> {
    Ok(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)
}

/// The watches that have had news since the last call. Some may be lost, so callers also look by time.
pub fn take(news: &OwnedFd) -> BTreeSet<i32> {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut reader = Reader::new(news, &mut buffer);
    std::iter::from_fn(|| reader.next().ok().map(|event| event.wd())).collect()
}
