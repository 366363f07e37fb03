//! How one controller keeps up with the log. [`Replica`] decides what each reading means.
//!
//! The watch is only the fast way. Whatever it misses, through a silent member or etcd's
//! compaction, is read from the log's keys, at the latest by the next barrier.

mod writing;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use futures_util::future::BoxFuture;
use killcord_proto::base::ids::Revision;
use killcord_proto::store::damage::Damage;
use killcord_proto::store::replica::{Next, Position, Replica, Seen};
use killcord_proto::store::rows::{Write, Written};
use killcord_proto::store::state::State;
use parking_lot::Mutex;

use tokio::sync::{Notify, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};

use super::layout::{Body, Layout, Logged, decode, decode_head, missing};
use super::messages::{Compare, Txn, get, put};
use crate::store::{Channel, Followed, Space, Store, StoreError};

/// Each barrier serves every renewal that is waiting, so this bounds etcd's load from any fleet.
const BETWEEN_BARRIERS: Duration = Duration::from_millis(50);

pub struct Follower {
    /// Tells this controller's mark in `waiting` from another's.
    name: [u8; 8],
    /// The bytes that it has logged since it last made a checkpoint.
    logged_bytes: Arc<AtomicUsize>,
    checkpointing: Arc<tokio::sync::Mutex<()>>,
    layout: Arc<Layout>,
    progress: Mutex<Progress>,
    followed: tokio::sync::Mutex<mpsc::UnboundedReceiver<Followed>>,
    catching_up: tokio::sync::Mutex<()>,
}

struct Progress {
    replica: Replica,
    reload_just_given: bool,
    next_barrier: Instant,
    /// The revision that it leaves to another controller, and until when.
    giving_way: Option<(Revision, Instant)>,
    advanced: Arc<Notify>,
    /// What was last logged, so that a fleet's renewals do not each repeat it.
    damage_logged: Option<Damage>,
    followed: mpsc::UnboundedSender<Followed>,
}

impl Progress {
    /// Takes the write if it is the next.
    fn advance(&mut self, previous: Position, logged: &[u8], write: Arc<Write>) {
        if self.replica.advance(previous, previous.after(&write, logged)) {
            _ = self.followed.send(Followed::Write(write));
            self.advanced.notify_waiters();
        }
    }
}

impl Follower {
    pub(super) fn new(layout: Arc<Layout>, position: Position) -> Self {
        let (followed, receiver) = mpsc::unbounded_channel();
        let progress = Progress {
            replica: Replica::new(position),
            reload_just_given: false,
            next_barrier: Instant::now(),
            giving_way: None,
            advanced: Arc::default(),
            damage_logged: None,
            followed,
        };
        Self {
            name: killcord_net::random(),
            logged_bytes: Arc::default(),
            checkpointing: Arc::default(),
            layout,
            progress: progress.into(),
            followed: receiver.into(),
            catching_up: ().into(),
        }
    }

    fn tip(&self) -> Result<Position, StoreError> {
        self.progress.lock().replica.usable_tip().ok_or(StoreError::Reloading)
    }

    fn log_damage(&self, error: &StoreError) {
        let StoreError::Damaged(damage) = error else { return };
        let last = self.progress.lock().damage_logged.replace(damage.clone());
        if last.as_ref() != Some(damage) {
            tracing::error!("giving no leases, and writing nothing: {error}");
        }
    }

    /// Never completes.
    pub(super) async fn watch(&self) {
        let mut preferred = self.layout.cluster.preferred();
        loop {
            let member = *preferred.borrow_and_update();
            let watching = async {
                let mut changes = self
                    .layout
                    .cluster
                    .watch(member, self.layout.log_after(Revision(0)))
                    .await
                    .ok()?;
                // The first reply says that the watch has begun, so nothing falls between it and the read.
                let mut behind = true;
                while let Some(change) =
                    changes.message().await.ok()?.filter(|change| !change.canceled)
                {
                    for logged in change
                        .events
                        .iter()
                        .map(|event| &event.kv.value)
                        .filter(|value| !value.is_empty())
                    {
                        behind |= !self.take_if_next(logged);
                    }
                    if behind {
                        let caught_up = self.catch_up().await;
                        if let Err(error) = &caught_up {
                            self.log_damage(error);
                        }
                        behind = caught_up.is_err();
                    }
                }
                Some(())
            };
            tokio::select! {
                _ = watching => sleep(Duration::from_millis(200)).await,
                _ = preferred.changed() => {}
            }
        }
    }

    /// Returns whether the controller now has this write.
    fn take_if_next(&self, value: &[u8]) -> bool {
        let Ok(Logged { previous, body: Body::Write(write) }) = decode::<Logged>(value) else {
            return false;
        };
        let (mut progress, revision) = (self.progress.lock(), write.revision);
        progress.advance(previous, value, write.into());
        progress.replica.tip().revision >= revision
    }

    async fn catch_up(&self) -> Result<(), StoreError> {
        let _turn = self.catching_up.lock().await;
        let mut goal = None;
        loop {
            let mut position = self.progress.lock().replica.tip();
            if goal.is_some_and(|goal| position.revision >= goal) {
                return Ok(());
            }
            let (head, page) = self.layout.page(position.revision, 0).await?;
            let head = *goal.get_or_insert(head.ok_or_else(|| missing("the ledger"))?.revision);
            if page.is_empty() && head > position.revision {
                return self.reload(false).await;
            }
            for pair in page {
                let logged: Logged = decode(&pair.value)?;
                if let Next::Reload { rolled_back } = position.judge_next(logged.previous) {
                    return self.reload(rolled_back).await;
                }
                let write = self.layout.unstage(logged.body, 0).await?;
                if write.revision != position.revision.next() {
                    let why =
                        format!("the write after revision {} is misnumbered", position.revision);
                    return Err(Damage::NotUnderstood(why).into());
                }
                position = position.after(&write, &pair.value);
                self.progress.lock().advance(logged.previous, &pair.value, write.into());
            }
        }
    }

    /// The caller holds `catching_up`.
    async fn reload(&self, rolled_back: bool) -> Result<(), StoreError> {
        let (snapshot, position) =
            self.layout.load().await?.ok_or_else(|| missing("the ledger"))?;
        let loading = spawn_blocking(|| State::load(snapshot)).await;
        let state = loading.map_err(|error| StoreError::Unavailable(error.to_string()))??;
        let mut progress = self.progress.lock();
        if progress.replica.on_loaded(position, rolled_back) {
            tracing::warn!(rolled_back, "reloading the ledger from etcd");

            _ = progress.followed.send(Followed::Whole { state: state.into(), rolled_back });
        }
        Ok(())
    }

    async fn try_barrier(&self) -> Result<Revision, StoreError> {
        let begin_at = {
            let mut progress = self.progress.lock();
            let begin_at = progress.next_barrier.max(Instant::now());
            progress.next_barrier = begin_at + BETWEEN_BARRIERS;
            begin_at
        };
        sleep_until(begin_at).await;
        let (before, key) = (self.tip()?, self.layout.key("head"));
        // The Put is never made. It sends the read through Raft, where it cannot be stale, and makes
        // it fail when etcd is out of space, as a stop would.
        let txn = Txn {
            compare: vec![Compare::has_version(key.clone(), -1)],
            success: vec![put(key.clone(), vec![0])],
            failure: vec![get(key)],
        };
        let head = self.layout.cluster.txn(txn).await?.take_value(0);
        let head = decode_head(&head.ok_or_else(|| missing("the ledger"))?)?;
        if head.revision > self.tip()?.revision {
            self.catch_up().await?;
        }
        let seen = self.progress.lock().replica.judge_barrier(before, head);
        match seen {
            Seen::Revision(revision) => Ok(revision),
            Seen::Reloading => Err(StoreError::Reloading),
            Seen::RolledBack => {
                let _turn = self.catching_up.lock().await;
                // Another barrier may have dealt with it meanwhile.
                if self.progress.lock().replica.contains(before) {
                    self.reload(true).await?;
                }
                Err(StoreError::RolledBack)
            }
        }
    }
}

impl Store for Follower {
    fn write(&self, write: Arc<Write>) -> BoxFuture<'_, Written> {
        Box::pin(async {
            self.try_write(write).await.unwrap_or_else(|error| Written::Unknown(error.to_string()))
        })
    }

    fn barrier(&self) -> BoxFuture<'_, Result<Revision, StoreError>> {
        Box::pin(async {
            let seen = self.try_barrier().await;
            if let Err(error) = &seen {
                self.log_damage(error);
            }
            seen
        })
    }

    fn follow(&self) -> BoxFuture<'_, Followed> {
        Box::pin(async {
            let mut followed = self.followed.lock().await;
            {
                // Asking for the next shows that the last has been taken.
                let mut progress = self.progress.lock();
                if std::mem::take(&mut progress.reload_just_given) {
                    progress.replica.on_reload_taken();
                }
            }
            let next = followed.recv().await.expect("the follower holds the sender");
            self.progress.lock().reload_just_given = matches!(next, Followed::Whole { .. });
            next
        })
    }

    fn space(&self) -> Option<Space> {
        self.layout.cluster.space.fullest()
    }

    fn channel(&self) -> Option<&dyn Channel> {
        Some(&*self.layout)
    }

    fn maintain(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { _ = tokio::join!(self.watch(), self.layout.cluster.space.keep_looking()) })
    }
}
