//! Reading all the rows from etcd, and folding the log into a new checkpoint.
//!
//! Archives never change, so a checkpoint names the blobs that hold them and does not copy them.

use std::collections::BTreeMap;

use killcord_proto::base::ids::{Digest, Revision};
use killcord_proto::store::replica::Position;
use killcord_proto::store::rows::{Change, Row, Snapshot};
use serde::{Deserialize, Serialize};

use super::layout::{Blob, Layout, Logged, Shelf, decode, decode_head, missing};
use super::messages::{Compare, KeyValue, Txn, delete, get, put};
use crate::store::{StoreError, encode};

/// A checkpoint is considered once in this many writes, or in this many bytes of them.
pub(super) const CHECKPOINT_EVERY: u64 = 1000;
pub(super) const CHECKPOINT_EVERY_BYTES: usize = 8 << 20;
/// Writes kept from before a checkpoint, so that a controller a little behind need not reload.
const KEPT_WRITES: u64 = 200;
/// About 2 MiB. Fewer wait among the other rows.
const ARCHIVES_PER_BLOB: usize = 64;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Checkpoint {
    position: Position,
    rows: Blob,
    /// Each holds a list of rows. A ledger of the first format has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    archives: Vec<Blob>,
}

/// The ledger as of one of etcd's revisions, without the archives that have blobs of their own.
struct Folded {
    at: i64,
    head: Position,
    rows: Vec<Row>,
    archives: Vec<Blob>,
    /// The value of the checkpoint that it began from.
    checkpoint: Vec<u8>,
}

impl Layout {
    /// Everything, read in pages that are all as of one moment. `None` if there is no ledger.
    pub async fn load(&self) -> Result<Option<(Snapshot, Position)>, StoreError> {
        let Some(Folded { at, head, mut rows, archives, .. }) = self.fold().await? else {
            return Ok(None);
        };
        for blob in archives {
            rows.extend(self.get_blob::<Vec<Row>>(Shelf::Lasting, blob, at).await?);
        }
        Ok(Some((Snapshot { revision: head.revision, rows }, head)))
    }

    async fn fold(&self) -> Result<Option<Folded>, StoreError> {
        let both = Txn::of([get(self.key("checkpoint")), get(self.key("head"))]);
        let mut read = self.cluster.txn(both).await?;
        let (at, checkpoint, head) = (read.header.revision, read.take_value(0), read.take_value(1));
        let (head, checkpoint) = match (head, checkpoint) {
            (None, None) if self.page(Revision(0), at).await?.1.is_empty() => return Ok(None),
            (Some(head), Some(checkpoint)) => (decode_head(&head)?, checkpoint),
            _ => return Err(missing("part of the ledger")),
        };
        let Checkpoint { mut position, rows, archives } = decode(&checkpoint)?;
        let snapshot: Snapshot = self.get_blob(Shelf::Passing, rows, at).await?;
        let mut rows: BTreeMap<_, _> =
            snapshot.rows.into_iter().map(|row| (row.key(), row)).collect();
        while position != head {
            let broken = missing(&format!("the write after revision {}", position.revision));
            let (_, page) = self.page(position.revision, at).await?;
            if page.is_empty() {
                return Err(broken);
            }
            for KeyValue { value, .. } in page {
                let logged: Logged = decode(&value)?;
                if logged.previous != position {
                    return Err(broken);
                }
                let write = self.unstage(logged.body, at).await?;
                position = position.after(&write, &value);
                for change in write.changes {
                    match change {
                        Change::Put(row) => rows.insert(row.key(), row),
                        Change::Delete(key) => rows.remove(&key),
                    };
                }
            }
        }
        Ok(Some(Folded { at, head, rows: rows.into_values().collect(), archives, checkpoint }))
    }

    /// Returns the blobs of archives, and the one that holds all the other rows.
    async fn put_rows(
        &self,
        revision: Revision,
        rows: Vec<Row>,
    ) -> Result<(Vec<Blob>, Blob), StoreError> {
        let (archived, mut rows): (Vec<_>, _) =
            rows.into_iter().partition(|row| matches!(row, Row::Archive(_)));
        let (full, rest) = archived.as_chunks::<ARCHIVES_PER_BLOB>();
        let mut archives = Vec::new();
        for group in full {
            archives
                .push(self.put_blob(Shelf::Lasting, revision, &encode(&group.as_slice())).await?);
        }
        rows.extend_from_slice(rest);
        let others = encode(&Snapshot { revision, rows });
        Ok((archives, self.put_blob(Shelf::Passing, revision, &others).await?))
    }

    /// Makes `snapshot` all that the prefix holds, if its head is still `replacing`.
    pub async fn install(
        &self,
        snapshot: Snapshot,
        replacing: Option<Vec<u8>>,
    ) -> Result<bool, StoreError> {
        let (format, revision) = (snapshot.format(), snapshot.revision);
        let (archives, rows) = self.put_rows(revision, snapshot.rows).await?;
        let position = Position { format, revision, hash: Digest::of(encode(&rows)) };
        let txn = Txn {
            compare: vec![Compare::holds(self.key("head"), replacing)],
            success: vec![
                put(self.key("head"), encode(&position)),
                put(self.key("checkpoint"), encode(&Checkpoint { position, rows, archives })),
                delete(self.key("log/"), self.key("log0")),
                delete(self.key("archive/"), self.shelf_key(Shelf::Lasting, revision)),
            ],
            failure: vec![get(self.key("head"))],
        };
        let mut done = self.cluster.txn(txn).await?;
        Ok(done.succeeded || done.take_value(0) == Some(encode(&position)))
    }

    /// Folds the log into a new checkpoint once it is about as large as the old one, which keeps
    /// the cost for each write constant. `logged_bytes` is the least that the log is known to hold.
    /// Returns whether it was due.
    pub async fn checkpoint_if_due(
        &self,
        revision: Revision,
        logged_bytes: usize,
    ) -> Result<bool, StoreError> {
        const BYTES_PER_WRITE: usize = 500;
        let old = self.cluster.txn(Txn::of([get(self.key("checkpoint"))])).await?.take_value(0);
        let Checkpoint { rows, .. } = decode(old.as_deref().unwrap_or_default())?;
        let writes = revision.0.saturating_sub(rows.revision.0) as usize;
        let least = rows.bytes.max(CHECKPOINT_EVERY as usize / 2 * BYTES_PER_WRITE);
        if logged_bytes.max(writes * BYTES_PER_WRITE) < least {
            return Ok(false);
        }
        let Some(Folded { head, rows, mut archives, checkpoint, .. }) = self.fold().await? else {
            return Ok(false);
        };
        // Any blobs of archives from here on are those of a checkpoint that was never finished.
        let unnamed_from = archives.last().map_or(Revision(0), |last| last.revision.next());
        let (new_archives, rows) = self.put_rows(head.revision, rows).await?;
        archives.extend(new_archives);
        let kept_from = Revision(head.revision.0.saturating_sub(KEPT_WRITES));
        let lasting = |revision| self.shelf_key(Shelf::Lasting, revision);
        let txn = Txn {
            // The second test fails if etcd has been rolled back since the rows were read.
            compare: vec![
                Compare::holds(self.key("checkpoint"), Some(checkpoint)),
                Compare::has_version(self.log_key(head.revision), 1),
            ],
            success: vec![
                put(self.key("checkpoint"), encode(&Checkpoint { position: head, rows, archives })),
                delete(self.key("log/"), self.log_key(kept_from)),
                delete(self.key("blob/"), self.shelf_key(Shelf::Passing, kept_from)),
                delete(lasting(unnamed_from), lasting(head.revision.max(unnamed_from))),
            ],
            failure: vec![],
        };
        self.cluster.txn(txn).await.map(|_| true)
    }
}
