//! The goodbye of a process that is dying of a signal.
//!
//! While its threads can run it may not say one. So it replaces itself with the `killcord`
//! executable, which ends them all at once and keeps its id. That reads the notes as a neighbour would.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use killcord_net::settings::Settings;

use super::goodbyes;
use super::notes::{self, Notes};

/// The name that the executable is given. It is installed beside the library that starts it.
pub const NAME: &str = "kc-goodbye";
/// A JSON list with [`Settings::as_variables`] for each guard.
pub const VARIABLE: &str = "KILLCORD_GOODBYE";
/// Children that were sent the same signal need a moment to die of it.
const CHILDREN_TIMEOUT: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_millis(1500);

/// If this process was started for that, does what it can, and returns the signal to die of.
pub fn say_if_asked() -> Option<i32> {
    let mut arguments = std::env::args_os();
    arguments.next().filter(|name| name == NAME)?;
    let (done, ended) = std::sync::mpsc::channel();
    _ = std::thread::Builder::new().spawn(move || done.send(say()));
    _ = ended.recv_timeout(TIMEOUT);
    // A running program of an earlier release, whose package has been upgraded, names none.
    Some(arguments.next().and_then(|it| it.to_str()?.parse().ok()).unwrap_or(libc::SIGTERM))
}

fn say() -> Option<()> {
    let guards: BTreeSet<BTreeMap<String, String>> =
        serde_json::from_str(&std::env::var(VARIABLE).ok()?).ok()?;
    let (own, began) = (Notes::open()?.own, Instant::now());
    let proved = loop {
        let entries = Some(own.entries()).filter(|entries| !entries.is_empty())?;
        let proved = notes::with_nothing_left(vec![(own.clone(), entries)]);
        if !proved.is_empty() || began.elapsed() > CHILDREN_TIMEOUT {
            break proved;
        }
        std::thread::sleep(CHILDREN_TIMEOUT / 10);
    };
    let all: Vec<_> = guards.iter().filter_map(Settings::from_variables).collect();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
    let saying = all.iter().map(|settings| goodbyes::say(settings, proved.clone()));
    runtime.block_on(futures_util::future::join_all(saying));
    Some(())
}
