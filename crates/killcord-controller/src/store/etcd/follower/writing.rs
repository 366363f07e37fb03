//! How one controller adds to the log, and takes its turn at that.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use killcord_proto::base::ids::Revision;
use killcord_proto::store::rows::{Write, Written};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::Follower;
use crate::store::etcd::checkpoint::{CHECKPOINT_EVERY, CHECKPOINT_EVERY_BYTES};
use crate::store::etcd::messages::{Compare, Txn, delete, get, put};
use crate::store::{StoreError, encode};

/// The least time that a controller leaves for another, which has lost a race to write.
const GIVE_WAY: Duration = Duration::from_millis(20);

impl Follower {
    /// Without this, a controller under a flood would win every race, since it is the first to learn
    /// of its own writes. No stop or answer from another controller would then be stored.
    async fn give_way(&self, revision: Revision) {
        let (until, advanced) = {
            let mut progress = self.progress.lock();
            let is_open = progress.replica.tip().revision < revision;
            match progress.giving_way.take() {
                Some((left, until)) if left == revision && is_open => {
                    (until, progress.advanced.clone().notified_owned())
                }
                _ => return,
            }
        };
        _ = timeout_at(until, advanced).await;
    }

    pub(super) async fn try_write(&self, write: Arc<Write>) -> Result<Written, StoreError> {
        self.give_way(write.revision).await;
        let (layout, previous) = (&self.layout, self.tip()?);
        if write.revision != previous.revision.next() {
            return Ok(Written::Conflict);
        }
        let began = Instant::now();
        let (logged, bytes) = layout.stage(previous, &write).await?;
        let (key, position) = (layout.log_key(write.revision), previous.after(&write, &logged));
        let waiting = || layout.key("waiting");
        let txn = Txn {
            compare: vec![Compare::holds(layout.key("head"), Some(encode(&previous)))],
            success: vec![
                get(waiting()),
                put(layout.key("head"), encode(&position)),
                put(key.clone(), logged.clone()),
                delete(waiting(), String::new()),
            ],
            failure: vec![get(key), put(waiting(), self.name.into())],
        };
        let mut done = layout.cluster.txn(txn).await?;
        if done.succeeded && done.take_value(0).is_some_and(|loser| loser != self.name) {
            let pause = (began.elapsed() * 2).clamp(GIVE_WAY, 5 * GIVE_WAY);
            self.progress.lock().giving_way = Some((write.revision.next(), Instant::now() + pause));
        }
        // An attempt that timed out, or was overtaken, may be the one that was committed.
        let winner = if done.succeeded { Some(logged.clone()) } else { done.take_value(0) };
        if winner.as_ref() != Some(&logged) {
            if !winner.as_ref().is_some_and(|winner| self.take_if_next(winner)) {
                self.try_barrier().await?;
            }
            return winner.map(|_| Written::Conflict).ok_or_else(|| {
                StoreError::Unavailable("this controller was far behind etcd".into())
            });
        }
        self.progress.lock().advance(previous, &logged, write);
        self.consider_checkpoint(position.revision, bytes);
        Ok(Written::Committed)
    }

    fn consider_checkpoint(&self, revision: Revision, bytes: usize) {
        let before = self.logged_bytes.fetch_add(bytes, Ordering::Relaxed);
        let is_time = revision.0.is_multiple_of(CHECKPOINT_EVERY)
            || (before + bytes) / CHECKPOINT_EVERY_BYTES > before / CHECKPOINT_EVERY_BYTES;
        let Some(Ok(turn)) = is_time.then(|| self.checkpointing.clone().try_lock_owned()) else {
            return;
        };
        let (layout, logged_bytes, known) =
            (self.layout.clone(), self.logged_bytes.clone(), before + bytes);
        // It parses the whole log, which must not keep a barrier's task waiting.
        spawn_blocking(move || {
            match Handle::current().block_on(layout.checkpoint_if_due(revision, known)) {
                Ok(true) => _ = logged_bytes.fetch_sub(known, Ordering::Relaxed),
                Ok(false) => {}
                Err(error) => tracing::warn!(%error, "no checkpoint was made"),
            }
            drop(turn);
        });
    }
}
