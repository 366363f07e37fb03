//! What a store keeps: rows under keys, changed by writes that each name the revision they make.
//!
//! Every stored type refuses a field or a kind that it does not know. Skipping one could let work go
//! on that a newer controller has stopped, and writing the row back would lose it.

use std::fmt;
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::budgets::{Account, Allowance, LastStatement, StoredBudget};
use crate::base::format::Format;
use crate::base::head::{Head, Lineage, SecretKey};
use crate::base::ids::{AccountKey, Digest, Epoch, Revision, Serial, TokenId, WorkerId};
use crate::base::time::BootTime;
use crate::store::archive::Archive;
use crate::store::deadlines::Lifting;
use crate::store::issuers::Issuer;
use crate::store::locks::ResumeRule;
use crate::store::proof::LateProof;
use crate::store::record::Record;
use crate::store::roster::Entry;
use crate::store::tokens::Token;
use crate::store::verdict::StoredVerdict;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    pub format: Format,
    pub secret_key: SecretKey,
    #[serde(deserialize_with = "exactly")]
    pub lineage: Lineage,
}

/// What the roster must remember of workers that have gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Counters {
    pub last_serial: Serial,
    /// The longest lease plus grace that any controller has allowed.
    pub max_lease_ms: u64,
}

/// How far one recipient of notifications has been told of the ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Delivery {
    /// The hash of its name.
    pub recipient: Digest,
    pub told: Epoch,
    /// The stops up to here were confirmed in time, or it has been told that they were not.
    pub checked: Epoch,
    /// The controller that is sending to it, so that the others need not.
    pub sender: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Row {
    Identity(Arc<Identity>),
    Counters(Counters),
    /// A validly signed head that this store lacks. While it is here, no lease is given.
    Halt(#[serde(deserialize_with = "exactly")] Arc<Head>),
    Record(Arc<Record>),
    Token(Arc<Token>),
    Entry(Entry),
    /// A recent goodbye, which refuses a join that it overtook.
    Goodbye(WorkerId),
    #[serde(rename = "tally")]
    Verdict(Arc<StoredVerdict>),
    Archive(Arc<Archive>),
    LateProof(Arc<LateProof>),
    Budget(Arc<StoredBudget>),
    Account(Arc<Account>),
    Allowance(Arc<Allowance>),
    Statement(LastStatement),
    Delivery(Delivery),
    Issuer(Arc<Issuer>),
    /// The last stored reading of [the ledger's clock](super::deadlines).
    Clock(BootTime),
    Lifting(Lifting),
    ResumeRule(ResumeRule),
}

/// Sorts in the order in which rows must be loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Key {
    Identity,
    Counters,
    Halt,
    /// By its first epoch.
    Archive(Epoch),
    Record(Epoch),
    Token(TokenId),
    Entry(Serial),
    Goodbye(WorkerId),
    #[serde(rename = "tally")]
    Verdict(Epoch),
    LateProof(Serial, usize),
    Budget(Epoch),
    Account(AccountKey),
    Allowance(AccountKey, WorkerId),
    Statement(Serial),
    Delivery(Digest),
    Issuer(Digest),
    Clock,
    Lifting(Epoch),
    ResumeRule(Digest),
}

impl Row {
    fn format(&self) -> Option<Format> {
        if let Self::Identity(identity) = self { Some(identity.format) } else { None }
    }

    /// The oldest format in which a ledger may hold this.
    pub(super) fn needs_format(&self) -> Format {
        match self {
            Self::Record(record) => record.event.format(),
            Self::Archive(_) | Self::LateProof(_) => Format::COMPACT,
            Self::Budget(_)
            | Self::Account(_)
            | Self::Allowance(_)
            | Self::Statement(_)
            | Self::Delivery(_) => Format::BUDGETS,
            Self::Issuer(_) => Format::ISSUERS,
            Self::Clock(_) | Self::Lifting(_) | Self::ResumeRule(_) => Format::PEOPLE,
            Self::Token(token) if token.expiry.is_some() => Format::PEOPLE,
            Self::Token(token) if token.rule.is_some() => Format::ISSUERS,
            Self::Entry(entry) if entry.spec.hold_limit_ms.is_some() => Format::ISSUERS,
            Self::Entry(entry) if entry.counts_budgets => Format::BUDGETS,
            Self::Token(token) if !token.allow.is_empty() => Format::MODES,
            Self::Entry(entry) if entry.needs_modes() => Format::MODES,
            Self::Verdict(verdict) if verdict.needs_modes() => Format::MODES,
            Self::Identity(_)
            | Self::Counters(_)
            | Self::Halt(_)
            | Self::Token(_)
            | Self::Entry(_)
            | Self::Goodbye(_)
            | Self::Verdict(_) => Format::FIRST,
        }
    }

    pub fn key(&self) -> Key {
        match self {
            Self::Identity(_) => Key::Identity,
            Self::Counters(_) => Key::Counters,
            Self::Halt(_) => Key::Halt,
            Self::Record(record) => Key::Record(record.epoch),
            Self::Token(token) => Key::Token(token.id),
            Self::Entry(entry) => Key::Entry(entry.serial),
            Self::Goodbye(id) => Key::Goodbye(*id),
            Self::Verdict(verdict) => Key::Verdict(verdict.epoch),
            Self::Archive(archive) => Key::Archive(archive.first),
            Self::LateProof(late) => Key::LateProof(late.serial, late.number),
            Self::Budget(budget) => Key::Budget(budget.id),
            Self::Account(account) => Key::Account(account.id.key()),
            Self::Allowance(allowance) => Key::Allowance(allowance.account.key(), allowance.holder),
            Self::Statement(last) => Key::Statement(last.serial),
            Self::Delivery(delivery) => Key::Delivery(delivery.recipient),
            Self::Issuer(issuer) => Key::Issuer(Issuer::id(&issuer.name)),
            Self::Clock(_) => Key::Clock,
            Self::Lifting(lifting) => Key::Lifting(lifting.epoch),
            Self::ResumeRule(rule) => Key::ResumeRule(ResumeRule::id(&rule.scope)),
        }
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Identity => f.write_str("identity"),
            Self::Counters => f.write_str("counters"),
            Self::Halt => f.write_str("halt"),
            // A stop's record and verdict sit side by side, so that one page takes both.
            Self::Record(epoch) => write!(f, "ledger/{epoch:020}/record"),
            Self::Verdict(epoch) => write!(f, "ledger/{epoch:020}/tally"),
            Self::Token(TokenId(id)) => write!(f, "token/{id:020}"),
            Self::Entry(serial) => write!(f, "entry/{serial:020}"),
            Self::Goodbye(id) => write!(f, "goodbye/{id}"),
            Self::Archive(first) => write!(f, "archive/{first:020}"),
            Self::LateProof(serial, number) => write!(f, "late/{serial:020}/{number:010}"),
            Self::Budget(id) => write!(f, "budget/{id:020}"),
            Self::Account(key) => write!(f, "account/{key}"),
            Self::Allowance(key, holder) => write!(f, "allowance/{key}/{holder}"),
            Self::Statement(serial) => write!(f, "statement/{serial:020}"),
            Self::Delivery(recipient) => write!(f, "delivery/{recipient}"),
            Self::Issuer(id) => write!(f, "issuer/{id}"),
            Self::Clock => f.write_str("clock"),
            Self::Lifting(epoch) => write!(f, "lifting/{epoch:020}"),
            Self::ResumeRule(id) => write!(f, "rule/{id}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Put(Row),
    Delete(Key),
}

/// Takes effect whole, and only if the store is at the revision just before `revision`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Write {
    pub revision: Revision,
    pub changes: Vec<Change>,
}

impl Write {
    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.changes.iter().filter_map(|change| match change {
            Change::Put(row) => Some(row),
            Change::Delete(_) => None,
        })
    }

    /// The ledger's format after this write, if it sets one.
    pub fn format(&self) -> Option<Format> {
        self.rows().find_map(Row::format)
    }

    pub fn records(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.rows()
            .filter_map(|row| if let Row::Record(record) = row { Some(record) } else { None })
    }

    /// The epochs whose verdicts' rows it puts or deletes.
    pub fn changed_verdicts(&self) -> impl Iterator<Item = Epoch> {
        self.changes.iter().filter_map(|change| match change {
            Change::Put(Row::Verdict(verdict)) => Some(verdict.epoch),
            Change::Delete(Key::Verdict(epoch)) => Some(*epoch),
            _ => None,
        })
    }

    pub fn verdicts(&self) -> impl Iterator<Item = &Arc<StoredVerdict>> {
        self.rows()
            .filter_map(|row| if let Row::Verdict(verdict) = row { Some(verdict) } else { None })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Written {
    /// It is durable.
    Committed,
    /// It did not and will not take effect: another write made that revision.
    Conflict,
    /// It may or may not take effect. Holds the cause, for the operator.
    Unknown(String),
}

/// All the rows at one revision, in any order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    pub revision: Revision,
    pub rows: Vec<Row>,
}

impl Snapshot {
    pub fn format(&self) -> Format {
        self.rows.iter().find_map(Row::format).unwrap_or_default()
    }
}

impl From<Snapshot> for Write {
    /// The write that fills an empty store.
    fn from(Snapshot { revision, rows }: Snapshot) -> Self {
        Self { revision, changes: rows.into_iter().map(Change::Put).collect() }
    }
}

/// For a type that is also on the wire, where its unknown fields must be ignored.
fn exactly<'de, D: Deserializer<'de>, T: Serialize + DeserializeOwned>(
    from: D,
) -> Result<T, D::Error> {
    let stored = Value::deserialize(from)?;
    let read = T::deserialize(&stored).map_err(D::Error::custom)?;
    let kept = serde_json::to_value(&read).map_err(D::Error::custom)?;
    let mut fields = stored.as_object().into_iter().flat_map(|object| object.keys());
    match fields.find(|field| kept.get(field).is_none()) {
        Some(field) => Err(D::Error::custom(format!("unknown field `{field}`"))),
        None => Ok(read),
    }
}
