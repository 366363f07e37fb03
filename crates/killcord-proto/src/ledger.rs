//! The append-only, hash-chained list of records.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::access::{Role, Tokens};
use crate::api::Kind;
use crate::head::Tip;
use crate::ids::{Digest, Epoch, LedgerId};
use crate::index::ScopeIndex;
use crate::is_default;
use crate::limits;
use crate::roster::Spec;
use crate::scope::{self, Scope};
use crate::text::{self, Plain};
use crate::time::{WallTime, brief};
use crate::wire::{Hold, Notice};

/// The two records that hold work back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HoldKind {
    Stop,
    Pause,
}

impl fmt::Display for HoldKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Stop => "stop",
            Self::Pause => "pause",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Event {
    Stop {
        scope: Scope,
        id: Arc<str>,
        /// Overrides the workers' grace periods.
        #[serde(default, skip_serializing_if = "is_default")]
        now: bool,
    },
    Pause {
        scope: Scope,
        id: Arc<str>,
    },
    Resume {
        lifts: Vec<Epoch>,
    },
    TokenCreated {
        name: String,
        role: Role,
        scopes: Vec<Scope>,
    },
    TokenRotated {
        name: String,
        overlap_ms: u64,
        #[serde(default, skip_serializing_if = "is_default")]
        agent: Option<AgentToken>,
    },
    /// The end of a rotation's overlap.
    OldSecretEnded {
        name: String,
        #[serde(default, skip_serializing_if = "is_default")]
        agent: Option<AgentToken>,
    },
    TokenRevoked {
        name: String,
        #[serde(default, skip_serializing_if = "is_default")]
        agent: Option<AgentToken>,
    },
    /// Takes a stop's path, and holds no work.
    Drill {
        scope: Scope,
    },
    /// Workers taken off the roster: on somebody's word, or after `--forget-after`.
    Forget {
        workers: Vec<String>,
        automatic: bool,
    },
    /// The first record of a ledger that succeeds `retired`.
    Recover {
        retired: LedgerId,
        ledger: LedgerId,
    },
    /// Lets an older client read a newer controller's log. Never stored.
    #[serde(other)]
    Unknown,
}

/// Set when a record changes an agent's token, which gateways must then hear of.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct AgentToken {
    pub id: Epoch,
    pub scopes: Vec<Scope>,
}

/// Who did something, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Author {
    /// The name of the token.
    pub by: Arc<str>,
    /// The user and host, as the caller gave them. Unlike `by`, this is not checked.
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub from: Arc<str>,
    pub reason: Arc<str>,
}

impl Author {
    /// For what a controller does by itself. No token can have this name.
    pub fn controller(reason: &str) -> Self {
        Self { by: "(controller)".into(), from: "".into(), reason: reason.into() }
    }
}

impl fmt::Display for Author {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {}", Plain(&self.by))?;
        if !self.from.is_empty() {
            write!(f, " ({})", Plain(&self.from))?;
        }
        if self.reason.is_empty() { Ok(()) } else { write!(f, ": \"{}\"", Plain(&self.reason)) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    pub epoch: Epoch,
    pub at: WallTime,
    #[serde(flatten)]
    pub event: Event,
    #[serde(flatten)]
    pub author: Author,
    pub previous: Digest,
    pub hash: Digest,
}

impl Record {
    pub fn new(epoch: Epoch, previous: Digest, at: WallTime, event: Event, author: Author) -> Self {
        let mut record = Self { epoch, at, event, author, previous, hash: Digest::ZERO };
        record.hash = record.content_hash();
        record
    }

    /// The hash of the record's JSON without its `hash`: keys sorted, and no white space.
    pub fn content_hash(&self) -> Digest {
        let mut json = serde_json::to_value(self).expect("a record is plain data");
        json.as_object_mut().expect("a record is an object").remove("hash");
        json.sort_all_objects();
        Digest::of(json.to_string())
    }

    pub fn tip(&self) -> Tip {
        Tip { epoch: self.epoch, hash: self.hash }
    }

    /// The id and effect of a stop or a pause.
    pub fn hold(&self) -> Option<(&Arc<str>, Hold)> {
        let (kind, scope, id, now) = match &self.event {
            Event::Stop { scope, id, now } => (HoldKind::Stop, scope, id, *now),
            Event::Pause { scope, id } => (HoldKind::Pause, scope, id, false),
            _ => return None,
        };
        let reason = self.author.reason.clone();
        Some((id, Hold { epoch: self.epoch, kind, scope: scope.clone(), reason, now }))
    }

    /// The id and scopes of the agent's token that this creates or changes.
    pub(crate) fn agent_token(&self) -> Option<(Epoch, &[Scope])> {
        match &self.event {
            Event::TokenCreated { role: Role::Agent, scopes, .. } => Some((self.epoch, scopes)),
            Event::TokenRotated { agent, .. }
            | Event::OldSecretEnded { agent, .. }
            | Event::TokenRevoked { agent, .. } => {
                agent.as_ref().map(|agent| (agent.id, agent.scopes.as_slice()))
            }
            _ => None,
        }
    }

    pub fn kind(&self) -> Option<Kind> {
        self.subject().map(|(kind, ..)| kind)
    }

    /// The kind, id and scope that its verdict shows, if it is a kind that has one.
    pub(crate) fn subject(&self) -> Option<(Kind, Arc<str>, &Scope)> {
        match &self.event {
            Event::Stop { scope, id, .. } => Some((Kind::Stop, id.clone(), scope)),
            Event::Pause { scope, id } => Some((Kind::Pause, id.clone(), scope)),
            Event::Drill { scope } => Some((Kind::Drill, format!("{:?}", self.hash).into(), scope)),
            Event::TokenCreated { name, .. }
            | Event::TokenRotated { name, .. }
            | Event::TokenRevoked { name, .. } => {
                Some((Kind::Token, name.as_str().into(), self.agent_token()?.1.first()?))
            }
            _ => None,
        }
    }

    /// One line that says what, who and why, safe for a terminal or a log.
    pub fn summary(&self) -> String {
        let what = match &self.event {
            Event::Stop { scope, now: true, .. } => format!("stop {scope} at once"),
            Event::Stop { scope, .. } => format!("stop {scope}"),
            Event::Pause { scope, .. } => format!("pause {scope}"),
            Event::Resume { lifts } => format!("resume, lifting {}", text::some_of(lifts.iter())),
            Event::TokenCreated { name, role, scopes } if scopes.is_empty() => {
                format!("create token {name} ({role})")
            }
            Event::TokenCreated { name, role, scopes } => {
                format!("create token {name} ({role} on {})", scope::list(scopes))
            }
            Event::Drill { scope } => format!("drill {scope}"),
            Event::OldSecretEnded { name, .. } => format!("end an old secret of token {name}"),
            Event::TokenRotated { name, overlap_ms, .. } => format!(
                "rotate token {name}, with an overlap of {}",
                brief(Duration::from_millis(*overlap_ms))
            ),
            Event::TokenRevoked { name, .. } => format!("revoke token {name}"),
            Event::Forget { workers, .. } => format!("forget {}", text::some_of(workers.iter())),
            Event::Recover { retired, ledger } => {
                format!("recover: ledger {ledger} succeeds {retired}")
            }
            Event::Unknown => "a record from a newer Killcord".into(),
        };
        format!("epoch {}: {}, {}", self.epoch, Plain(&what), self.author)
    }

    fn held_scope(&self) -> Option<&Scope> {
        match &self.event {
            Event::Stop { scope, .. } | Event::Pause { scope, .. } => Some(scope),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ledger {
    /// In order of epoch. A recovery leaves a gap where records were lost.
    records: Vec<Arc<Record>>,
    by_id: BTreeMap<Arc<str>, Epoch>,
    by_scope: ScopeIndex<Epoch>,
    in_force: BTreeSet<Epoch>,
    /// By the epoch of the recovery.
    retired: BTreeMap<Epoch, LedgerId>,
}

impl Ledger {
    pub(crate) fn append(&mut self, record: Arc<Record>) {
        if let Some((id, _)) = record.hold() {
            self.by_id.insert(id.clone(), record.epoch);
            self.in_force.insert(record.epoch);
        }
        if let Event::Resume { lifts } = &record.event {
            lifts.iter().for_each(|epoch| _ = self.in_force.remove(epoch));
        }
        for scope in self.scopes_of(&record).cloned().collect::<Vec<_>>() {
            self.by_scope.insert(&scope, record.epoch);
        }
        if let Event::Recover { retired, .. } = record.event {
            self.retired.insert(record.epoch, retired);
        }
        self.records.push(record);
    }

    pub fn tip(&self) -> Tip {
        self.records.last().map_or(Tip { epoch: Epoch(0), hash: Digest::ZERO }, |last| last.tip())
    }

    pub fn get(&self, epoch: Epoch) -> Option<&Arc<Record>> {
        let found = self.records.binary_search_by_key(&epoch, |record| record.epoch);
        found.ok().map(|position| &self.records[position])
    }

    pub fn contains(&self, tip: Tip) -> bool {
        self.get(tip.epoch).is_some_and(|record| record.hash == tip.hash)
    }

    pub fn records(&self) -> &[Arc<Record>] {
        &self.records
    }

    pub fn after(&self, epoch: Epoch) -> &[Arc<Record>] {
        &self.records[self.records.partition_point(|record| record.epoch <= epoch)..]
    }

    pub fn hold(&self, epoch: Epoch) -> Option<Hold> {
        Some(self.get(epoch)?.hold()?.1)
    }

    /// The ledger that this record was made in, if a recovery has since retired it.
    pub(crate) fn id_at(&self, epoch: Epoch) -> Option<LedgerId> {
        self.retired.range(epoch.next()..).next().map(|(_, retired)| *retired)
    }

    pub fn hold_with_id(&self, id: &str) -> Option<Hold> {
        self.hold(*self.by_id.get(id)?)
    }

    pub fn in_force(&self) -> &BTreeSet<Epoch> {
        &self.in_force
    }

    /// Where the workers are that must hear of the record.
    pub fn scopes_of<'a>(&'a self, record: &'a Record) -> impl Iterator<Item = &'a Scope> {
        let lifts: &[Epoch] = if let Event::Resume { lifts } = &record.event { lifts } else { &[] };
        let lifted = lifts.iter().filter_map(|&epoch| self.get(epoch)?.held_scope());
        let drilled = if let Event::Drill { scope } = &record.event { Some(scope) } else { None };
        let agents = record.agent_token().into_iter().flat_map(|(_, scopes)| scopes);
        record.held_scope().into_iter().chain(lifted).chain(drilled).chain(agents)
    }

    /// The stops, pauses and resumes at, above or beneath `scope`, in no order.
    pub(crate) fn overlapping<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = Epoch> {
        self.by_scope.overlapping(scope).flatten().copied()
    }

    /// The stops, pauses and resumes at or above `scope`, in no order.
    pub(crate) fn covering<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = Epoch> {
        self.by_scope.covering(scope).flatten().copied()
    }

    /// What `record` means for a worker that hears the scopes for which `concerns` is true.
    pub(crate) fn notice(
        &self,
        record: &Record,
        concerns: impl Fn(&Scope) -> bool,
    ) -> Option<Notice> {
        if let Event::Resume { lifts } = &record.event {
            let heard = |&epoch: &Epoch| {
                self.get(epoch).and_then(|r| r.held_scope()).is_some_and(&concerns)
            };
            let lifts: Vec<_> = lifts.iter().copied().filter(heard).collect();
            return (!lifts.is_empty()).then_some(Notice::Resume { epoch: record.epoch, lifts });
        }
        if let Event::Drill { scope } = &record.event {
            return concerns(scope).then_some(Notice::Drill { epoch: record.epoch });
        }
        record.held_scope().filter(|scope| concerns(scope))?;
        Some(Notice::Hold(Arc::new(record.hold()?.1)))
    }

    /// One frame's worth of what concerns `spec` after `after`, and the epoch that it reaches.
    pub(crate) fn notices(
        &self,
        spec: &Spec,
        after: Epoch,
        tokens: &Tokens,
    ) -> (Vec<Notice>, Epoch) {
        // Reading on is quickest for a worker that is nearly current or hears most records. The
        // index is for the rest: a narrow worker joining a long ledger.
        const READ_AHEAD: usize = 16 * limits::NOTICES_PER_FRAME;
        let unseen = self.after(after);
        let (near, far) = unseen.split_at(unseen.len().min(READ_AHEAD));
        let indexed = far.first().into_iter().flat_map(|first| {
            let sets = spec.interests().flat_map(|scope| self.by_scope.overlapping(scope));
            let epochs: BTreeSet<_> = sets.flat_map(|set| set.range(first.epoch..)).collect();
            epochs.into_iter().filter_map(|&epoch| self.get(epoch))
        });
        let notices: Vec<_> = near
            .iter()
            .chain(indexed)
            .filter_map(|record| {
                self.notice(record, |scope| spec.is_concerned_by(scope))
                    .or_else(|| tokens.notice(record, spec))
            })
            .take(limits::NOTICES_PER_FRAME)
            .collect();
        let last_of_full_frame = notices.get(limits::NOTICES_PER_FRAME - 1);
        let through = last_of_full_frame.map_or(self.tip().epoch, Notice::epoch);
        (notices, through)
    }
}
