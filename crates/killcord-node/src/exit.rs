//! The goodbyes of a thread or a process that ends with its guards open.
#![allow(unsafe_code)]

use std::sync::Once;
use std::time::Duration;

use killcord_guard::roles::{self, HostedGuard, last_goodbye};
use napi::{Env, Result};
use parking_lot::Mutex;

use crate::{action, children, grant};

pub const FATAL_SIGNALS: last_goodbye::Signals = &[libc::SIGTERM, libc::SIGINT];
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
const KILL_TIMEOUT: Duration = Duration::from_secs(2);
const BETWEEN_LOOKS: Duration = Duration::from_millis(20);

static OPEN: Mutex<Vec<HostedGuard>> = Mutex::new(Vec::new());

pub fn leave_with(env: &Env, guard: &HostedGuard) -> Result<()> {
    // Later than `process.on("exit")`, after which another listener could still have an effect.
    extern "C" fn at_exit() {
        // This thread's own variables have been destroyed by now.
        _ = std::thread::Builder::new().spawn(leave_all).map(|thread| thread.join());
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the function calls nothing of Node's, and the addon is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let mut open = OPEN.lock();
    open.retain(|guard| guard.observe(|worker| worker.has_left()) == Ok(false));
    open.push(guard.clone());
    env.add_env_cleanup_hook(guard.clone(), leave_with_thread).map(drop)
}

/// The thread's code can do nothing more, so its actions have ended, but for their children.
fn leave_with_thread(guard: HostedGuard) {
    action::ACTIONS.with(|all| all.clear());
    grant::GRANTS.with(|all| all.clear());
    _ = roles::spawn(async move {
        while children::any_of(&guard) {
            tokio::time::sleep(BETWEEN_LOOKS).await;
        }
        guard.close().await
    });
}

/// A guard whose children outlive the process says no goodbye. A neighbour does, once they have ended.
fn leave_all() {
    children::settle(KILL_TIMEOUT);
    let mut guards = OPEN.lock().clone();
    guards.retain(|guard| !children::any_of(guard));
    HostedGuard::leave_at_exit(&guards, GOODBYE_TIMEOUT);
}
