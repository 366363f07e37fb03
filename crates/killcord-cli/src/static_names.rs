//! How the static executable finds hosts, users and groups.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Whatever else `nsswitch.conf` names is a module for the host's own glibc, and loading one into
/// another glibc can crash.
pub fn use_only_files_and_dns() {
    let lookups = [
        (c"hosts", c"files dns"),
        (c"passwd", c"files"),
        (c"group", c"files"),
        (c"initgroups", c"files"),
    ];
    for (database, services) in lookups {
        // SAFETY: both are C strings that last for ever, and no other thread has been started.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
