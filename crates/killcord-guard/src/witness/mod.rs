//! Says goodbye for workers on this host whose processes have died without one.
//!
//! Each process leaves [`notes`] of its entries, and of whatever could outlive it. Any other that has
//! the same user, boot and namespaces can then prove that it has ended. Without proof it says nothing.

pub(crate) mod fatal_signals;
mod goodbyes;
pub(crate) mod last_goodbye;
pub(crate) mod notes;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use killcord_net::settings::Settings;
use killcord_proto::base::ids::{Digest, LedgerId};
use tokio::sync::watch;
use tokio::task::{AbortHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

use self::notes::{Folder, Notes};
use crate::linux::Identity;

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// Every process looks at all the others, so each looks less often where there are many.
const PAUSE_PER_NEIGHBOUR: Duration = Duration::from_millis(100);
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(2);
/// How long a worker's own goodbye waits for its first look, so that a short job takes its turn too.
const FIRST_LOOK_TIMEOUT: Duration = Duration::from_millis(300);

/// Keeps watch for one ledger with one token, for as long as some guard holds it.
pub(crate) struct Witness {
    task: AbortHandle,
    has_looked: watch::Receiver<bool>,
}

impl Witness {
    /// Call it on the background thread.
    pub fn shared(notes: &Arc<Notes>, settings: &Arc<Settings>, ledger: LedgerId) -> Arc<Self> {
        thread_local! {
            static ALL: RefCell<HashMap<(LedgerId, Digest), Weak<Witness>>> = RefCell::default();
        }
        let key = (ledger, Digest::of(format!("{:?}", settings.as_variables())));
        ALL.with_borrow_mut(|all| {
            all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
                let (looked, has_looked) = watch::channel(false);
                let watch = Watch {
                    notes: notes.clone(),
                    settings: settings.clone(),
                    ledger,
                    put_off: HashMap::new(),
                };
                let task = tokio::spawn(watch.run(looked)).abort_handle();
                let witness = Arc::new(Self { task, has_looked });
                all.retain(|_, other| other.strong_count() > 0);
                all.insert(key, Arc::downgrade(&witness));
                witness
            })
        })
    }

    pub async fn first_look(&self) {
        _ = timeout(FIRST_LOOK_TIMEOUT, self.has_looked.clone().wait_for(|has| *has)).await;
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Watch {
    notes: Arc<Notes>,
    settings: Arc<Settings>,
    ledger: LedgerId,
    /// Until when each is left alone, or for good if all its entries are of other ledgers.
    put_off: HashMap<Identity, Option<Instant>>,
}

impl Watch {
    async fn run(mut self, looked: watch::Sender<bool>) {
        loop {
            self.notes.drop_ended_children();
            let (living, dead) = self.notes.survey();
            self.speak_for(dead).await;
            looked.send_replace(true);
            sleep(SHORTEST_PAUSE.max(PAUSE_PER_NEIGHBOUR * living)).await;
        }
    }

    async fn speak_for(&mut self, dead: Vec<Folder>) {
        let (earlier, now) = (std::mem::take(&mut self.put_off), Instant::now());
        let mut due = Vec::new();
        for folder in dead {
            let until = match earlier.get(&folder.owner) {
                Some(until) if until.is_none_or(|until| now < until) => *until,
                _ => {
                    let entries = folder.entries();
                    if entries.is_empty() {
                        folder.remove();
                    }
                    let own = entries
                        .into_iter()
                        .filter(|it| it.ledger.is_none_or(|it| it == self.ledger));
                    let own: Vec<_> = own.collect();
                    let again = (!own.is_empty()).then_some(now + LOOK_AGAIN_AFTER);
                    due.extend(again.map(|_| (folder.clone(), own)));
                    again
                }
            };
            self.put_off.insert(folder.owner, until);
        }
        if due.is_empty() {
            return;
        }
        // Reading another process's environment can block.
        let proved = spawn_blocking(move || notes::with_nothing_left(due)).await;
        goodbyes::say(&self.settings, proved.unwrap_or_default()).await;
    }
}
