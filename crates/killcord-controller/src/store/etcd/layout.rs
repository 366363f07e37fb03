//! How the rows lie in etcd: a checkpoint of them all, and a log of the writes since.
//!
//! A key for each row would not do, because one write may change thousands of rows and etcd takes
//! 128 operations and 1.5 MiB in a transaction. Here every write is two operations.

use killcord_proto::base::format::Format;
use killcord_proto::base::ids::{Digest, Revision};
use killcord_proto::store::damage::{self, Damage};
use killcord_proto::store::replica::Position;
use killcord_proto::store::rows::Write;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::messages::{KeyValue, Range, Txn, get_range, put};
use crate::store::{StoreError, encode};

const PART_BYTES: usize = 512 * 1024;
const KEYS_PER_PAGE: i64 = 20;

#[derive(Clone, Copy)]
pub(super) enum Shelf {
    /// Large writes and checkpoints, which a later checkpoint deletes.
    Passing,
    /// Archives, which are written once and kept.
    Lasting,
}

/// JSON too large for one value, stored in parts before anything points to it.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Blob {
    pub revision: Revision,
    sha256: Digest,
    pub bytes: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Body<W> {
    Write(W),
    Blob(Blob),
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Logged<W = Write> {
    pub previous: Position,
    pub body: Body<W>,
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, StoreError> {
    Ok(serde_json::from_slice(bytes).map_err(Damage::from)?)
}

/// Reads `head`, the one key that every write bumps. A newer format may have given it other fields.
pub(super) fn decode_head(bytes: &[u8]) -> Result<Position, StoreError> {
    #[derive(Deserialize)]
    struct Versioned {
        format: Format,
    }
    damage::require_known(decode::<Versioned>(bytes)?.format)?;
    decode(bytes)
}

pub(super) fn missing(what: &str) -> StoreError {
    StoreError::Missing(format!("{what} is missing from etcd"))
}

pub(super) struct Layout {
    pub cluster: Cluster,
    pub prefix: String,
}

impl Layout {
    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    pub fn log_key(&self, revision: Revision) -> String {
        self.key(&format!("log/{revision:020}"))
    }

    /// `0` is the character after `/`.
    pub fn log_after(&self, revision: Revision) -> Range {
        Range {
            key: self.log_key(revision.next()),
            range_end: self.key("log0"),
            ..Range::default()
        }
    }

    /// It sorts after the blobs of earlier revisions, and before those of this one.
    pub fn shelf_key(&self, shelf: Shelf, revision: Revision) -> String {
        let name = match shelf {
            Shelf::Passing => "blob",
            Shelf::Lasting => "archive",
        };
        self.key(&format!("{name}/{revision:020}"))
    }

    fn part_key(&self, shelf: Shelf, blob: Blob, part: usize) -> String {
        format!("{}/{}/{part}", self.shelf_key(shelf, blob.revision), blob.sha256)
    }

    pub async fn put_blob(
        &self,
        shelf: Shelf,
        revision: Revision,
        json: &[u8],
    ) -> Result<Blob, StoreError> {
        let blob = Blob { revision, sha256: Digest::of(json), bytes: json.len() };
        for (part, bytes) in json.chunks(PART_BYTES).enumerate() {
            self.cluster
                .txn(Txn::of([put(self.part_key(shelf, blob, part), bytes.into())]))
                .await?;
        }
        Ok(blob)
    }

    /// `at` is one of etcd's own revisions, or zero for the newest.
    pub async fn get_blob<T: DeserializeOwned>(
        &self,
        shelf: Shelf,
        blob: Blob,
        at: i64,
    ) -> Result<T, StoreError> {
        let mut json = Vec::new();
        for part in 0..blob.bytes.div_ceil(PART_BYTES) {
            let range =
                Range { key: self.part_key(shelf, blob, part), revision: at, ..Range::default() };
            json.extend(
                self.cluster
                    .txn(Txn::of([get_range(range)]))
                    .await?
                    .take_value(0)
                    .ok_or_else(|| missing("a key"))?,
            );
        }
        if Digest::of(&json) == blob.sha256 {
            decode(&json)
        } else {
            Err(Damage::NotUnderstood("a value does not match its checksum".into()).into())
        }
    }

    /// The value to log for this write, and the size of the write.
    pub async fn stage(
        &self,
        previous: Position,
        write: &Write,
    ) -> Result<(Vec<u8>, usize), StoreError> {
        let logged = encode(&Logged { previous, body: Body::Write(write) });
        let bytes = logged.len();
        if bytes <= PART_BYTES {
            return Ok((logged, bytes));
        }
        let blob = self.put_blob(Shelf::Passing, write.revision, &encode(write)).await?;
        Ok((encode(&Logged::<()> { previous, body: Body::Blob(blob) }), bytes))
    }

    pub async fn unstage(&self, body: Body<Write>, at: i64) -> Result<Write, StoreError> {
        match body {
            Body::Write(write) => Ok(write),
            Body::Blob(blob) => self.get_blob(Shelf::Passing, blob, at).await,
        }
    }

    /// The head, and the first page of the log after `revision`, as of one moment.
    pub async fn page(
        &self,
        revision: Revision,
        at: i64,
    ) -> Result<(Option<Position>, Vec<KeyValue>), StoreError> {
        let head = get_range(Range { key: self.key("head"), revision: at, ..Range::default() });
        let log =
            get_range(Range { limit: KEYS_PER_PAGE, revision: at, ..self.log_after(revision) });
        let mut read = self.cluster.txn(Txn::of([head, log])).await?;
        Ok((read.take_value(0).as_deref().map(decode_head).transpose()?, read.take(1).kvs))
    }
}
