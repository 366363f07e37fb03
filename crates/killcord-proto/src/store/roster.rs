//! The durable list of workers that may hold a lease or be running an action.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use hashbrown::DefaultHashBuilder;
use imbl::shared_ptr::DefaultSharedPtr;
use imbl::{GenericHashMap, OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::base::ids::{Digest, Serial, TokenId, WorkerId};
use crate::base::is_default;
use crate::base::mode::Mode;
use crate::base::named::{self, Named};
use crate::base::scope::Scope;
use crate::base::set::Serials;
use crate::base::spec::Spec;
use crate::base::time::WallTime;
use crate::store::scope_index::ScopeIndex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    /// May be given leases.
    Open,
    /// Gets no lease until a write reopens it, but may still hold one.
    Closed,
    /// Has stayed closed for long enough that it holds no lease. It may be in mid-action.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub serial: Serial,
    pub id: WorkerId,
    pub token: TokenId,
    pub spec: Arc<Spec>,
    pub presence: Presence,
    pub joined_at: WallTime,
    /// It has handed work elsewhere, so nobody else may say goodbye for it.
    #[serde(rename = "marked", default, skip_serializing_if = "is_default")]
    pub has_external_work: bool,
    /// The highest [`crate::wire::Renewal::external_work_version`] stored, so that a late renewal undoes nothing.
    #[serde(rename = "marks", default, skip_serializing_if = "is_default")]
    pub external_work_version: u64,
    /// The `tree_secret_hash` of the supervisor whose tree it runs in.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inside: Option<Digest>,
    /// It is off the roster for new stops, and kept only while an older verdict names it.
    #[serde(rename = "spared", default, skip_serializing_if = "is_default")]
    pub kept_for_verdict: bool,
    /// See [`crate::wire::Renewal::trouble`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub trouble: Option<Arc<str>>,
    /// Its guard is new enough to count budgets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub counts_budgets: bool,
}

impl Entry {
    /// Whether this is the entry that stands for all the workers of a retired ledger. No token made it.
    pub fn stands_for_lost_roster(&self) -> bool {
        self.token == TokenId::NONE
    }

    /// Why no budget binds it, if none does.
    pub(crate) fn why_unbound(&self) -> Option<&'static str> {
        if self.spec.tree_secret_hash.is_some() {
            Some("it is a pod, or a tree under `killcord run`, which begins no actions")
        } else if !self.counts_budgets {
            Some("its guard is too old to count budgets")
        } else if !self.spec.mode.obeys() {
            Some("it only observes")
        } else {
            None
        }
    }

    pub fn fails_open(&self) -> bool {
        self.spec.mode == Mode::FailOpen
    }

    /// Whether it holds something that came with [`crate::base::format::Format::MODES`].
    pub(super) fn needs_modes(&self) -> bool {
        self.spec.mode != Mode::Enforce || self.trouble.is_some()
    }

    fn counts_against_token(&self) -> bool {
        self.presence != Presence::Lost && !self.kept_for_verdict
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    entries: OrdMap<Serial, Arc<Entry>>,
    /// Read for every frame, at random, and never in order.
    by_id: GenericHashMap<WorkerId, Arc<Entry>, DefaultHashBuilder, DefaultSharedPtr>,
    by_scope: ScopeIndex,
    /// Under [`Scope::of_worker`] of its whole name.
    by_name: OrdSet<(Scope, Serial)>,
    troubled: Serials,
    unbound: Serials,
    lost: Serials,
    failing_open: Serials,
    observers: Serials,
    gateways: Serials,
    by_tree_secret: OrdMap<Digest, Serial>,
    /// Those that count against each token.
    by_token: OrdMap<TokenId, Serials>,
    /// By lease plus grace, of which a fleet has few different lengths.
    by_authority: OrdMap<Duration, Serials>,
}

impl Hash for Roster {
    /// The rest follows from the entries.
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.entries.hash(hasher);
    }
}

impl Roster {
    pub(crate) fn put(&mut self, entry: Entry) {
        self.remove(entry.serial);
        let (serial, entry) = (entry.serial, Arc::new(entry));
        self.by_id.insert(entry.id, entry.clone());
        if entry.presence == Presence::Lost {
            self.lost.insert(serial);
        }
        match entry.spec.mode {
            Mode::FailOpen => _ = self.failing_open.insert(serial),
            Mode::Observe => _ = self.observers.insert(serial),
            Mode::Enforce | Mode::Off => {}
        }
        if entry.why_unbound().is_some() {
            self.unbound.insert(serial);
        }
        if entry.spec.gateway || entry.stands_for_lost_roster() {
            self.gateways.insert(serial);
        }
        if !entry.kept_for_verdict {
            self.by_scope.set(serial, &entry.spec, true);
            self.by_name.insert((Scope::of_worker(&entry.spec.name), serial));
            if entry.trouble.is_some() {
                self.troubled.insert(serial);
            }
            if let Some(hash) = entry.spec.tree_secret_hash {
                self.by_tree_secret.insert(hash, serial);
            }
        }
        if entry.counts_against_token() {
            self.by_token.entry(entry.token).or_default().insert(serial);
        }
        self.by_authority.entry(entry.spec.authority()).or_default().insert(serial);
        self.entries.insert(serial, entry);
    }

    pub(crate) fn remove(&mut self, serial: Serial) {
        let Some(entry) = self.entries.remove(&serial) else { return };
        self.by_id.remove(&entry.id);
        self.lost.remove(serial);
        self.failing_open.remove(serial);
        self.observers.remove(serial);
        self.gateways.remove(serial);
        self.by_scope.set(serial, &entry.spec, false);
        self.by_name.remove(&(Scope::of_worker(&entry.spec.name), serial));
        self.troubled.remove(serial);
        self.unbound.remove(serial);
        if let Some(hash) = entry.spec.tree_secret_hash
            && self.by_tree_secret.get(&hash) == Some(&serial)
        {
            self.by_tree_secret.remove(&hash);
        }
        remove_from(&mut self.by_token, entry.token, serial);
        remove_from(&mut self.by_authority, entry.spec.authority(), serial);
    }

    pub fn get(&self, serial: Serial) -> Option<&Entry> {
        self.entries.get(&serial).map(Arc::as_ref)
    }

    pub fn with_id(&self, id: WorkerId) -> Option<&Entry> {
        self.by_id.get(&id).map(Arc::as_ref)
    }

    pub fn supervisor_with(&self, tree_secret_hash: Digest) -> Option<&Entry> {
        self.get(*self.by_tree_secret.get(&tree_secret_hash)?)
    }

    /// Whether it runs in the tree of a supervisor that is still on the roster.
    pub(crate) fn is_supervised(&self, entry: &Entry) -> bool {
        entry.inside.is_some_and(|tree| self.by_tree_secret.contains_key(&tree))
    }

    /// Oldest first, with those kept only for a verdict.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.values().map(Arc::as_ref)
    }

    /// The entries that a stop on `scope` would have to hear from.
    pub fn concerned_by(&self, scope: &Scope) -> Serials {
        self.by_scope.overlapping(scope)
    }

    /// The workers whose stops by name are filed under `scope`.
    pub(crate) fn filed_under(&self, scope: &Scope) -> Serials {
        if !scope.is_of_a_worker() {
            return Serials::default();
        }
        let later = self.by_name.range((scope.clone(), Serial(0))..);
        let alike = later.take_while(|(name, _)| name.as_str().starts_with(scope.as_str()));
        let is_meant = |name: &Scope| named::names_of(name.as_str()).any(|it| it == scope.as_str());
        alike.filter(|(name, _)| is_meant(name)).map(|(_, serial)| *serial).collect()
    }

    /// The entries that a stop on `scope`, or else by name, would have to hear from.
    pub(crate) fn reached_by(&self, scope: &Scope, named: Option<&Named>) -> Serials {
        let Some(named) = named else { return self.concerned_by(scope) };
        let is_reached =
            |serial: &Serial| self.get(*serial).is_some_and(|it| named.reaches(&it.spec));
        // Nobody knows what the workers of lost records are called.
        let stands_in = |serial: &Serial| {
            self.get(*serial).is_some_and(|it| it.stands_for_lost_roster() && !it.kept_for_verdict)
        };
        let unknown = self.gateways.iter().filter(stands_in);
        self.filed_under(scope).iter().filter(is_reached).chain(unknown).collect()
    }

    /// See [`Entry::why_unbound`].
    pub(crate) fn unbound(&self) -> &Serials {
        &self.unbound
    }

    pub(crate) fn troubled(&self) -> &Serials {
        &self.troubled
    }

    /// How many workers have a scope of their own at or beneath `scope`.
    pub(crate) fn count_within(&self, scope: &Scope) -> usize {
        self.by_scope.count_within(scope)
    }

    pub(crate) fn lost(&self) -> &Serials {
        &self.lost
    }

    /// Those who are lost, and so can start nothing.
    pub(crate) fn held_by_time(&self) -> Serials {
        &self.lost - &self.failing_open
    }

    pub(crate) fn failing_open(&self) -> &Serials {
        &self.failing_open
    }

    pub(crate) fn observers(&self) -> &Serials {
        &self.observers
    }

    /// With the entry that stands for a lost roster, which may have had some.
    pub(crate) fn gateways(&self) -> &Serials {
        &self.gateways
    }

    /// The shortest first.
    pub(crate) fn by_authority(&self) -> impl DoubleEndedIterator<Item = (Duration, &Serials)> {
        self.by_authority.iter().map(|(authority, workers)| (*authority, workers))
    }

    /// See [`ScopeIndex::scopes`].
    pub(crate) fn known_scopes(&self) -> impl Iterator<Item = (&str, bool)> {
        self.by_scope.scopes()
    }

    /// Its workers that are not lost.
    pub(crate) fn workers_of(&self, token: TokenId) -> Serials {
        self.by_token.get(&token).cloned().unwrap_or_default()
    }
}

fn remove_from<K: Ord + Clone>(sets: &mut OrdMap<K, Serials>, key: K, serial: Serial) {
    if sets.get_mut(&key).is_some_and(|set| set.remove(serial) && set.is_empty()) {
        sets.remove(&key);
    }
}
