//! Pages of the ledger, as a client reads them.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Verdict;
use crate::base::ids::{Digest, Epoch, LedgerId, PublicKey, Signature};
use crate::base::is_default;
use crate::base::scope::Scope;
use crate::base::time::WallTime;
use crate::store::record::{self, Author, Event, Record};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LogQuery {
    pub scope: Option<String>,
    pub since: Option<String>,
    pub limit: Option<usize>,
    /// Pages backwards: gives the records before this epoch, newest first.
    pub cursor: Option<Epoch>,
    /// Follows: gives the records after this epoch, oldest first.
    pub after: Option<Epoch>,
    /// With `after`: how long to wait for one.
    pub wait: Option<String>,
    /// Keeps the records that mention this text.
    #[serde(skip_serializing_if = "is_default")]
    pub find: Option<String>,
    /// Keeps only drills.
    #[serde(skip_serializing_if = "is_default")]
    pub drills: bool,
    /// Gives each resume its `targets`. They are no part of the record, and not under its hash.
    #[serde(skip_serializing_if = "is_default")]
    pub targets: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Log {
    pub ledger: LedgerId,
    pub epoch: Epoch,
    pub records: Vec<LogLine>,
    /// The next `cursor`, or with `after` the next `after`. Absent when there is no more for now.
    pub cursor: Option<Epoch>,
    /// One for each page whose records are here.
    #[serde(default)]
    pub seals: Vec<Seal>,
}

/// Signs one page of the log, with what it was an answer to.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Seal {
    pub killcord_log: u32,
    pub asked: LogQuery,
    /// Those of the token that asked. With any, the page holds only what that token may see.
    pub token_scopes: Vec<Scope>,
    pub issued_at: WallTime,
    pub ledger: LedgerId,
    pub epoch: Epoch,
    pub cursor: Option<Epoch>,
    /// How many of the records are this page's.
    pub count: usize,
    pub key: PublicKey,
    pub signature: Signature,
}

/// A record, with its verdict.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LogLine {
    pub epoch: Epoch,
    pub at: WallTime,
    #[serde(flatten)]
    pub author: Author,
    #[serde(flatten)]
    #[schemars(with = "Event")]
    pub event: LoggedEvent,
    pub previous: Digest,
    pub hash: Digest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
    /// If asked for: the first few stops and pauses that it lifts, such as `stop 12 on prod`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub targets: Vec<String>,
}

/// Unlike a controller, a client can pass over what it does not understand.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum LoggedEvent {
    Known(Event),
    Newer(Map<String, Value>),
}

impl LogLine {
    pub fn new(record: &Record, verdict: Option<Verdict>, targets: Vec<String>) -> Self {
        let Record { epoch, at, author, event, previous, hash } = record.clone();
        Self {
            epoch,
            at,
            author,
            event: LoggedEvent::Known(event),
            previous,
            hash,
            verdict,
            targets,
        }
    }

    /// See [`Record::summary`].
    pub fn summary(&self) -> String {
        record::summary(self.epoch, &self.event, &self.author)
    }
}

impl fmt::Display for LoggedEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(event) => event.fmt(f),
            Self::Newer(fields) => {
                write!(f, "a record from a newer Killcord, {}", Value::from(fields.clone()))
            }
        }
    }
}
