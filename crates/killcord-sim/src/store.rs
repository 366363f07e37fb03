//! A store that is right until it is rolled back. Its other faults are in the schedule of what goes
//! to and from it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};

use killcord_proto::base::format::Format;
use killcord_proto::base::head::SecretKey;
use killcord_proto::base::ids::{Digest, Epoch, LedgerId, Revision};
use killcord_proto::base::scope::Scope;
use killcord_proto::base::time::WallTime;
use killcord_proto::store::budgets::{Allowance, StoredBudget};
use killcord_proto::store::record::{Author, Event, Record};
use killcord_proto::store::recovery;
use killcord_proto::store::replica::Position;
use killcord_proto::store::roster::Entry;
use killcord_proto::store::rows::{Change, Identity, Key, Row, Snapshot, Write};
use killcord_proto::store::state::State;
use killcord_proto::store::tokens::Token;
use killcord_proto::store::verdict::StoredVerdict;

/// The hash of the first token's secret.
pub static ADMIN: LazyLock<Digest> = LazyLock::new(|| Digest::of("admin"));

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Logged {
    pub previous: Position,
    pub position: Position,
    pub write: Arc<Write>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Store {
    pub head: Position,
    pub rows: BTreeMap<Key, Row>,
    /// What the log follows.
    base: Arc<Snapshot>,
    log: Vec<Logged>,
}

/// The head's hash covers all the rest.
impl Hash for Store {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.head.hash(state);
    }
}

/// A new ledger. Each of its old drills concerns every worker, and so lengthens every first view.
pub fn genesis(format: Format, old_drills: usize) -> Snapshot {
    let at = WallTime::default();
    let mut snapshot = recovery::genesis(format, LedgerId([2; 16]), SecretKey([3; 32]), *ADMIN, at);
    let mut tip = Store::new(snapshot.clone()).records().last().expect("there is one").tip();
    for _ in 0..old_drills {
        let drill = Event::Drill { scope: Scope::root() };
        let record = Record::new(tip.epoch.next(), tip.hash, at, drill, Author::default());
        tip = record.tip();
        snapshot.rows.push(Row::Record(record.into()));
    }
    snapshot
}

impl Store {
    pub fn new(base: Snapshot) -> Self {
        let hash = Digest::of(base.revision.0.to_le_bytes());
        Self {
            head: Position { format: base.format(), revision: base.revision, hash },
            rows: base.rows.iter().map(|row| (row.key(), row.clone())).collect(),
            base: base.into(),
            log: Vec::new(),
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot { revision: self.head.revision, rows: self.rows.values().cloned().collect() }
    }

    pub fn commit(&mut self, write: Arc<Write>) {
        for change in &write.changes {
            match change {
                Change::Put(row) => self.rows.insert(row.key(), row.clone()),
                Change::Delete(key) => self.rows.remove(key),
            };
        }
        let (previous, mut hasher) = (self.head, DefaultHasher::new());
        (previous, &write).hash(&mut hasher);
        self.head = previous.after(&write, &hasher.finish().to_le_bytes());
        self.log.push(Logged { previous, position: self.head, write });
    }

    /// The store as it was at that revision.
    pub fn as_of(&self, revision: Revision) -> Self {
        let mut earlier = Self::new((*self.base).clone());
        for logged in self.log.iter().take_while(|logged| logged.write.revision <= revision) {
            earlier.commit(logged.write.clone());
        }
        earlier
    }

    pub fn logged_after(&self, revision: Revision) -> Option<&Logged> {
        self.log.get(self.log.partition_point(|logged| logged.write.revision <= revision))
    }

    pub fn has_been_at(&self, position: Position) -> bool {
        self.log.iter().any(|logged| logged.position == position)
    }

    pub fn identity(&self) -> &Identity {
        let Row::Identity(identity) = &self.rows[&Key::Identity] else { unreachable!() };
        identity
    }

    pub fn budgets(&self) -> impl Iterator<Item = &StoredBudget> {
        self.rows
            .values()
            .filter_map(|row| if let Row::Budget(it) = row { Some(&**it) } else { None })
    }

    pub fn allowances(&self) -> impl Iterator<Item = &Allowance> {
        self.rows
            .values()
            .filter_map(|row| if let Row::Allowance(it) = row { Some(&**it) } else { None })
    }

    pub fn is_halted(&self) -> bool {
        self.rows.contains_key(&Key::Halt)
    }

    /// In order, with those in archives.
    pub fn records(&self) -> impl Iterator<Item = Record> {
        self.rows.values().flat_map(|row| match row {
            Row::Record(record) => vec![(**record).clone()],
            Row::Archive(archive) => {
                let records = archive.open_records().expect("an archive opens");
                archive.epochs().map(|it| records.get(it).expect("it holds that").0).collect()
            }
            _ => Vec::new(),
        })
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.rows.values().filter_map(|row| if let Row::Entry(it) = row { Some(it) } else { None })
    }

    /// All of them as an operator would be shown them, with the archived and with late proofs.
    pub fn verdicts(&self) -> Vec<Arc<StoredVerdict>> {
        let state = State::load(self.snapshot()).expect("the store can be loaded");
        let epochs = state.ledger.epochs(Epoch(0), Epoch(u64::MAX));
        epochs.filter_map(|epoch| state.verdict(epoch)).collect()
    }

    pub fn valid_tokens(&self) -> impl Iterator<Item = &Token> {
        self.rows.values().filter_map(|row| match row {
            Row::Token(token) if !token.revoked => Some(&**token),
            _ => None,
        })
    }
}

pub fn describe(write: &Write) -> String {
    let describe = |change: &Change| match change {
        Change::Put(Row::Record(record)) => record.summary(),
        Change::Put(Row::Entry(entry)) => {
            format!("entry #{} {:?} {:?}", entry.serial, entry.id, entry.presence)
        }
        Change::Put(Row::Verdict(verdict)) => {
            format!(
                "verdict {} {} {:?}",
                verdict.epoch,
                verdict.state(),
                verdict.unconfirmed().collect::<Vec<_>>()
            )
        }
        Change::Put(row @ (Row::Budget(_) | Row::Account(_) | Row::Allowance(_))) => {
            format!("{row:?}")
        }
        Change::Put(row) => row.key().to_string(),
        Change::Delete(key) => format!("delete {key}"),
    };
    write.changes.iter().map(describe).collect::<Vec<_>>().join("; ")
}
