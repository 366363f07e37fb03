//! Judges the world by true time and by the order of the store's commits.
//!
//! It reads the product's messages and rows, and uses none of its logic: no view, no grant's
//! epochs, and its own idea of what covers what.

mod budgets;
mod commits;
mod messages;
mod people;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::head::Tip;
use killcord_proto::base::ids::{Digest, Epoch, LedgerId, WorkerId};
use killcord_proto::base::time::BootTime;
use killcord_proto::store::verdict::VerdictState;

pub use self::people::is_locked;
use crate::store::Store;

pub type Judged = Result<(), String>;

/// Counts the store's commits. Unlike a revision, it never goes back.
pub type Moment = u64;

/// A grant's scopes, each with the moment at which it was added.
pub type Origin = Vec<(Arc<str>, Moment)>;

#[macro_export]
macro_rules! require {
    ($holds:expr, $($violation:tt)+) => {
        if !$holds {
            return Err(format!($($violation)+));
        }
    };
}

fn covers(stopped: &str, scope: &str) -> bool {
    let mut segments = scope.split('/');
    stopped == "*" || stopped.split('/').all(|segment| segments.next() == Some(segment))
}

/// Work under an agent's secret has this as a scope, so that the secret's end is a stop on it.
pub fn scope_of_secret(secret: Digest) -> Arc<str> {
    format!("!{secret}").into()
}

/// All that a worker does has this as a scope, and a ticket does not.
pub fn scope_of_name(name: &str) -> Arc<str> {
    format!("?{name}").into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Stop,
    Pause,
    Drill,
    /// A change to an agent's token.
    Token,
}

/// On whose word a process is assumed dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Forgotten {
    /// Not dead, but a pod that had left the roster at its own wish before the record was placed.
    Released,
    /// Its work elsewhere must still be waited for.
    ByTime,
    ByOperator,
}

/// A record that workers must answer or obey.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placed {
    pub kind: Kind,
    pub has_verdict: bool,
    pub lifted: Option<Moment>,
    /// The most that any controller has reported.
    pub reported: VerdictState,
    /// What it forbids. A drill has none.
    scopes: Vec<Arc<str>>,
    id: Option<Arc<str>>,
    at: Duration,
    exempt: BTreeMap<usize, Forgotten>,
    /// For a drill: the processes that held a lease, and would have had to hear of a stop.
    must_hear: Vec<usize>,
    /// The observers that were on the roster, and that it concerned.
    rostered: Vec<usize>,
}

impl Placed {
    fn covers(&self, scope: &str) -> bool {
        self.scopes.iter().any(|own| covers(own, scope))
    }

    /// Whether a command with this id would be a repeat of it. An alert's id ends in its start, and
    /// the same alert with an earlier start is the same firing.
    fn answers_to(&self, id: &str) -> bool {
        fn firing(id: &str) -> Option<(&str, u64)> {
            let (alert, start) = id.strip_prefix("alert-")?.split_once('-')?;
            Some((alert, start.parse().ok()?))
        }
        let Some(own) = self.id.as_deref() else { return false };
        let both = firing(own).zip(firing(id));
        let placed_ms = self.at.as_millis() as u64;
        own == id
            || both.is_some_and(|(own, other)| own.0 == other.0 && other.1 <= own.1.min(placed_ms))
    }

    /// A stop ends all that was taken before its resume. A pause holds all while it is in force.
    fn forbids(&self, origin: &Origin) -> bool {
        let before_resume =
            |taken| self.lifted.is_none_or(|lifted| self.kind == Kind::Stop && taken < lifted);
        origin.iter().any(|(scope, taken)| before_resume(*taken) && self.covers(scope))
    }
}

/// How things stood when a renewal was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Asked {
    /// By its sender's clock.
    at: BootTime,
    last_epoch: Epoch,
    history: History,
    /// Why this ledger must give it no lease.
    barred: Option<(LedgerId, &'static str)>,
}

/// What one process has said and been told.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Conduct {
    asked: BTreeMap<u64, Asked>,
    /// When it sent the newest renewal for which a lease has reached it.
    heard_for: Option<BootTime>,
    /// The epoch through which it has shown that it knows the ledger.
    knows: Epoch,
    said_goodbye: bool,
    asked_for_release: bool,
    obeys: bool,
    /// A lease has reached it that names its mode.
    was_told_its_mode: bool,
    forgotten: Option<Forgotten>,
    /// It was started under a ledger that has been retired, and has not joined the successor.
    is_of_lost_roster: bool,
}

/// A run loses history once at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum History {
    Whole,
    /// Until the recovery, nothing is promised of verdicts.
    Lost,
    Recovered,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Oracle {
    pub placed: BTreeMap<Epoch, Placed>,
    pub history: History,
    pub moment: Moment,
    /// The hash of each record that the store holds.
    chain: BTreeMap<Epoch, Digest>,
    /// Those of the records that it has lost.
    lost: BTreeSet<Digest>,
    ended_secrets: BTreeSet<Digest>,
    /// When each token was made or last rotated.
    renewed: BTreeMap<String, Duration>,
    conduct: Vec<Conduct>,
    owners: BTreeMap<WorkerId, usize>,
    ever_stored: BTreeSet<WorkerId>,
    /// The entries that an operator has forgotten. Their removal may take further writes.
    given_up: BTreeSet<WorkerId>,
    /// The entries made since history was last whole, which are the ones that the rules protect.
    protected: BTreeSet<WorkerId>,
    budgets: BTreeMap<Epoch, budgets::Watched>,
}

impl Oracle {
    pub fn new(store: &Store) -> Self {
        Self {
            placed: BTreeMap::new(),
            history: History::Whole,
            moment: 0,
            chain: store.records().map(|record| (record.epoch, record.hash)).collect(),
            lost: BTreeSet::new(),
            ended_secrets: BTreeSet::new(),
            renewed: BTreeMap::new(),
            conduct: Vec::new(),
            owners: BTreeMap::new(),
            ever_stored: BTreeSet::new(),
            given_up: BTreeSet::new(),
            protected: BTreeSet::new(),
            budgets: BTreeMap::new(),
        }
    }

    /// A process cannot hold a lease from before its own start.
    pub fn process_started(&mut self, obeys: bool) {
        self.conduct.push(Conduct { knows: self.last_epoch(), obeys, ..Conduct::default() });
    }

    pub fn owner(&self, id: WorkerId) -> Option<usize> {
        self.owners.get(&id).copied()
    }

    fn last_epoch(&self) -> Epoch {
        *self.chain.keys().next_back().expect("a ledger has a record")
    }

    fn is_stored(&self, tip: Tip) -> bool {
        self.chain.get(&tip.epoch) == Some(&tip.hash)
    }
}
