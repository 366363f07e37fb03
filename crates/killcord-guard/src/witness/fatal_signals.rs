//! Catches a signal that is about to end a host such as Python or Node, for [`last_goodbye`].
//!
//! The handler is in place only while the program has none of its own, and the host does not see it.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::last_goodbye;
use crate::roles::{self, HostedGuard};

/// Of SIGTERM and SIGINT, those that end the host at once.
pub type Signals = &'static [c_int];

/// All that the handler needs, made beforehand since it may not allocate.
struct Plan {
    pid: u32,
    guards: BTreeSet<BTreeMap<&'static str, String>>,
    program: *const c_char,
    signals: Signals,
    /// For each signal.
    arguments: Vec<[*const c_char; 3]>,
    environment: Vec<*const c_char>,
}

/// No plan is ever freed, since a handler may be reading it.
static PLAN: AtomicPtr<Plan> = AtomicPtr::new(null_mut());

/// Node's own handler, which puts the terminal back and raises the signal again.
static ONE_SHOT: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// The handler may take no lock, so it only sets this, and the guards' own thread gives back their allowances.
static IS_DYING: AtomicBool = AtomicBool::new(false);
/// How many guards of this process have yet to.
static SPENDING: AtomicUsize = AtomicUsize::new(0);
const BETWEEN_LOOKS: Duration = Duration::from_millis(10);
const MOST_LOOKS: usize = 100;

async fn give_back_when_dying(guard: HostedGuard) {
    let is_spending = || guard.observe(|it| it.is_spending() && !it.is_leaving()) == Ok(true);
    while guard.observe_until(|it| it.is_spending() || it.is_leaving()).await.is_ok()
        && is_spending()
    {
        SPENDING.fetch_add(1, Ordering::SeqCst);
        while is_spending() && !IS_DYING.load(Ordering::SeqCst) {
            tokio::time::sleep(BETWEEN_LOOKS).await;
        }
        let is_dying = IS_DYING.load(Ordering::SeqCst);
        if is_dying {
            guard.close_budgets().await;
        }
        SPENDING.fetch_sub(1, Ordering::SeqCst);
        if is_dying {
            return;
        }
    }
}

/// A forked child has none until it joins.
fn plan() -> Option<&'static Plan> {
    // SAFETY: it is null, or points to a plan that is never freed or changed.
    unsafe { PLAN.load(Ordering::Acquire).as_ref() }.filter(|plan| plan.pid == std::process::id())
}

fn leaked(text: impl Into<Vec<u8>>) -> *const c_char {
    CString::new(text).unwrap_or_default().into_raw()
}

/// For one more guard. A host that forks must not do so on another thread meanwhile.
pub fn prepare(guard: &HostedGuard, executable: PathBuf, signals: Signals) {
    static PREPARING: Mutex<()> = Mutex::new(());
    let Some(variables) = guard.as_variables() else { return };
    let _alone = PREPARING.lock();
    if plan().is_none() {
        IS_DYING.store(false, Ordering::SeqCst);
        SPENDING.store(0, Ordering::SeqCst);
    }
    _ = roles::spawn(give_back_when_dying(guard.clone()));
    let mut guards = plan().map(|plan| plan.guards.clone()).unwrap_or_default();
    if guards.insert(variables.into_iter().collect()) {
        let own = format!("{}={}", last_goodbye::VARIABLE, serde_json::json!(guards));
        let trust = ["SSL_CERT_FILE", "SSL_CERT_DIR"].into_iter();
        let trust = trust.filter_map(|name| Some(format!("{name}={}", std::env::var(name).ok()?)));
        let plan = Plan {
            pid: std::process::id(),
            guards,
            program: leaked(executable.into_os_string().into_vec()),
            signals,
            arguments: Vec::from_iter(
                signals
                    .iter()
                    .map(|it| [leaked(last_goodbye::NAME), leaked(it.to_string()), null()]),
            ),
            environment: trust.chain([own]).map(leaked).chain([null()]).collect(),
        };
        PLAN.store(Box::into_raw(plan.into()), Ordering::Release);
    }
    catch_signals();
}

/// Call it again whenever the program has put the default action back.
pub fn catch_signals() {
    // The default action does nothing to PID 1.
    let Some(plan) = plan().filter(|plan| plan.pid != 1) else { return };
    for &signal in plan.signals {
        // SAFETY: a zeroed `sigaction` is valid, and the handler makes only calls that a handler may.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            if libc::sigaction(signal, null(), &raw mut action) != 0 {
                continue;
            }
            // Only Node has SIGINT here, and only its default handler is for one use.
            if plan.signals.contains(&libc::SIGINT) && action.sa_flags & libc::SA_RESETHAND != 0 {
                ONE_SHOT.store(action.sa_sigaction, Ordering::SeqCst);
            } else if action.sa_sigaction != libc::SIG_DFL {
                continue;
            }
            action.sa_sigaction = on_signal as Handler as usize;
            // The next program keeps this mask, so no other signal can change how the process ends.
            libc::sigfillset(&raw mut action.sa_mask);
            action.sa_flags = libc::SA_SIGINFO;
            libc::sigaction(signal, &raw const action, null_mut());
        }
    }
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: each call is async-signal-safe, and each list ends in a null and is never freed.
    // `ONE_SHOT` was a signal's handler, and the signal that it raises is blocked.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &raw mut action);
        // Native code that has since set a handler of its own may call the one that it replaced.
        if action.sa_sigaction != on_signal as Handler as usize {
            return;
        }
        if let Some(plan) = plan()
            && let Some(place) = plan.signals.iter().position(|it| *it == signal)
        {
            IS_DYING.store(true, Ordering::SeqCst);
            for _ in (0..MOST_LOOKS).take_while(|_| SPENDING.load(Ordering::SeqCst) > 0) {
                libc::poll(null_mut(), 0, BETWEEN_LOOKS.as_millis() as c_int);
            }
            let one_shot = ONE_SHOT.load(Ordering::SeqCst);
            if one_shot != libc::SIG_DFL {
                std::mem::transmute::<usize, Handler>(one_shot)(signal, info, context);
            }
            libc::execve(plan.program, plan.arguments[place].as_ptr(), plan.environment.as_ptr());
        }
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
