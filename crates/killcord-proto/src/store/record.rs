//! One record of the ledger: what happened, who did it, and its place in the hash chain.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::budgets::Warning;
use super::issuers::Rule;
use super::people::Person;
use crate::base::budget::Budget;
use crate::base::format::Format;
use crate::base::head::Tip;
use crate::base::ids::{Digest, Epoch, LedgerId, TokenId};
use crate::base::is_default;
use crate::base::named::Named;
use crate::base::restriction::{Restriction, RestrictionKind};
use crate::base::role::{Privilege, Role};
use crate::base::scope::{self, Scope};
use crate::base::text::{self, Plain};
use crate::base::time::{WallTime, format_duration};
use crate::store::verdict::VerdictKind;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub enum Event {
    Stop {
        scope: Scope,
        id: Arc<str>,
        /// Overrides the workers' grace periods.
        #[serde(rename = "now", default, skip_serializing_if = "is_default")]
        skip_grace: bool,
        #[serde(default, skip_serializing_if = "is_default")]
        worker: Option<Named>,
        /// It takes two people to lift it, with or without a rule.
        #[serde(default, skip_serializing_if = "is_default")]
        lock: bool,
    },
    Pause {
        scope: Scope,
        id: Arc<str>,
        #[serde(default, skip_serializing_if = "is_default")]
        worker: Option<Named>,
        #[serde(default, skip_serializing_if = "is_default")]
        lock: bool,
        /// It lifts itself after this long, unless it is locked.
        #[serde(default, skip_serializing_if = "is_default")]
        for_ms: Option<u64>,
    },
    Resume {
        lifts: Vec<Epoch>,
        /// The people whose requests its author approved.
        #[serde(default, skip_serializing_if = "is_default")]
        asked_by: Vec<Arc<str>>,
        /// An admin lifted alone what it takes two people to lift.
        #[serde(default, skip_serializing_if = "is_default")]
        overridden: bool,
    },
    /// The first of two people. It lifts nothing.
    ResumeAsked {
        lifts: Vec<Epoch>,
    },
    RuleSet {
        scope: Scope,
    },
    RuleRemoved {
        scope: Scope,
    },
    SignedIn {
        token: String,
        roles: String,
    },
    TokenExpiring {
        name: String,
        ends: WallTime,
    },
    TokenCreated {
        name: String,
        role: Role,
        scopes: Vec<Scope>,
        #[serde(default, skip_serializing_if = "is_default")]
        allow: Vec<Privilege>,
        #[serde(default, skip_serializing_if = "is_default")]
        rule: Option<Rule>,
        #[serde(default, skip_serializing_if = "is_default")]
        expires_ms: Option<u64>,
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
    BudgetSet {
        budget: Arc<Budget>,
        /// The scope of the budget that had this name, if that was another.
        #[serde(default, skip_serializing_if = "is_default")]
        former_scope: Option<Scope>,
    },
    BudgetReset {
        name: Arc<str>,
        scope: Scope,
        /// Without it, every count was reset.
        #[serde(default, skip_serializing_if = "is_default")]
        only: Option<Scope>,
    },
    BudgetRemoved {
        name: Arc<str>,
        scope: Scope,
    },
    /// It holds no work, and is there for people to be told of.
    BudgetWarning {
        name: Arc<str>,
        scope: Scope,
        warning: Warning,
    },
    IssuerSet {
        name: Arc<str>,
        url: String,
        audience: String,
        keys_hash: Digest,
    },
    IssuerRemoved {
        name: Arc<str>,
    },
    /// From here on, the ledger may hold what only that format has.
    Upgrade {
        format: Format,
    },
}

impl Event {
    /// The oldest format in which a ledger may hold this.
    pub fn format(&self) -> Format {
        match self {
            Self::Stop { lock: true, .. }
            | Self::Pause { lock: true, .. }
            | Self::Pause { for_ms: Some(_), .. }
            | Self::Resume { overridden: true, .. }
            | Self::ResumeAsked { .. }
            | Self::RuleSet { .. }
            | Self::RuleRemoved { .. }
            | Self::SignedIn { .. }
            | Self::TokenExpiring { .. }
            | Self::TokenCreated { expires_ms: Some(_), .. } => Format::PEOPLE,
            Self::Resume { asked_by, .. } if !asked_by.is_empty() => Format::PEOPLE,
            Self::Stop { worker: Some(_), .. } | Self::Pause { worker: Some(_), .. } => {
                Format::MODES
            }
            Self::TokenCreated { rule: Some(_), .. }
            | Self::IssuerSet { .. }
            | Self::IssuerRemoved { .. } => Format::ISSUERS,
            Self::TokenCreated { allow, .. } if !allow.is_empty() => Format::MODES,
            Self::Stop { .. }
            | Self::Pause { .. }
            | Self::Resume { .. }
            | Self::TokenCreated { .. }
            | Self::TokenRotated { .. }
            | Self::OldSecretEnded { .. }
            | Self::TokenRevoked { .. }
            | Self::Drill { .. }
            | Self::Forget { .. }
            | Self::Recover { .. } => Format(1),
            Self::BudgetSet { .. }
            | Self::BudgetReset { .. }
            | Self::BudgetRemoved { .. }
            | Self::BudgetWarning { .. } => Format::BUDGETS,
            Self::Upgrade { .. } => Format(2),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = |ms: &u64| format_duration(Duration::from_millis(*ms));
        f.write_str(&match self {
            Self::Stop { worker: Some(worker), .. } => format!("stop the worker {}", worker.name),
            Self::Pause { worker: Some(worker), .. } => format!("pause the worker {}", worker.name),
            Self::Stop { scope, skip_grace: true, .. } => format!("stop {scope} at once"),
            Self::Stop { scope, .. } => format!("stop {scope}"),
            Self::Pause { scope, .. } => format!("pause {scope}"),
            Self::Resume { lifts, .. } => {
                format!("resume, lifting {}", text::some_of(lifts.iter()))
            }
            Self::ResumeAsked { lifts } => {
                format!("ask for a second person to lift {}", text::some_of(lifts.iter()))
            }
            Self::RuleSet { scope } => format!("set the rule that two people resume {scope}"),
            Self::RuleRemoved { scope } => format!("remove the rule on {scope}"),
            Self::SignedIn { token, roles } => {
                format!("sign in as {roles}, with the token {token}")
            }
            Self::TokenExpiring { name, ends } => format!("the token {name} expires at {ends}"),
            Self::TokenCreated { name, role, scopes, allow, rule, .. } => {
                let on = if scopes.is_empty() {
                    String::new()
                } else {
                    format!(" on {}", scope::list(scopes))
                };
                let allowed: String = allow.iter().map(|it| format!(", allowing {it}")).collect();
                let whom = rule.as_ref().map(|rule| format!(" for {rule}")).unwrap_or_default();
                format!("create token {name} ({role}{on}{allowed}){whom}")
            }
            Self::IssuerSet { name, url, audience, keys_hash } if *keys_hash == Digest::of("") => {
                format!("set the issuer {name}: people sign in at {url}, as the client {audience}")
            }
            Self::IssuerSet { name, url, audience, keys_hash } => {
                format!("set the issuer {name}: {url}, for {audience}, with the keys {keys_hash:?}")
            }
            Self::IssuerRemoved { name } => format!("remove the issuer {name}"),
            Self::Drill { scope } => format!("drill {scope}"),
            Self::OldSecretEnded { name, .. } => format!("end an old secret of token {name}"),
            Self::TokenRotated { name, overlap_ms, .. } => {
                format!("rotate token {name}, with an overlap of {}", span(overlap_ms))
            }
            Self::TokenRevoked { name, .. } => format!("revoke token {name}"),
            Self::Forget { workers, .. } => format!("forget {}", text::some_of(workers.iter())),
            Self::Recover { retired, ledger } => {
                format!("recover: ledger {ledger} succeeds {retired}")
            }
            Self::BudgetSet { budget, .. } => format!("set the budget {}: {budget}", budget.name),
            Self::BudgetReset { name, only: None, .. } => format!("reset the budget {name}"),
            Self::BudgetReset { name, only: Some(only), .. } => {
                format!("reset the budget {name} for {only}")
            }
            Self::BudgetRemoved { name, .. } => format!("remove the budget {name}"),
            Self::BudgetWarning { name, scope, warning } => {
                format!("the budget {name} {warning} for {scope}")
            }
            Self::Upgrade { format } => format!("upgrade the ledger to format {format}"),
        })?;
        match self {
            Self::Stop { lock: true, .. } | Self::Pause { lock: true, .. } => write!(f, ", locked"),
            Self::Pause { for_ms: Some(ms), .. } => write!(f, " for {}", span(ms)),
            Self::TokenCreated { expires_ms: Some(ms), .. } => write!(f, ", to last {}", span(ms)),
            Self::Resume { overridden: true, .. } => {
                write!(f, ", overriding the need for two people")
            }
            Self::Resume { asked_by, .. } if !asked_by.is_empty() => {
                write!(f, ", as {} asked", text::some_of(asked_by.iter()))
            }
            _ => Ok(()),
        }
    }
}

/// Set when a record changes an agent's token, which gateways must then hear of.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct AgentToken {
    pub id: TokenId,
    pub scopes: Vec<Scope>,
}

/// Who did something, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Author {
    /// The name of the token, or of the person who was signed in.
    pub by: Arc<str>,
    /// Present when a provider has vouched for who it was.
    #[serde(default, skip_serializing_if = "is_default")]
    pub person: Option<Person>,
    /// The user and host, as the caller gave them. Unlike `by`, this is not checked.
    #[serde(default, skip_serializing_if = "str::is_empty")]
    pub from: Arc<str>,
    pub reason: Arc<str>,
}

impl Author {
    /// For what a controller does by itself. No token can have this name.
    pub fn controller(reason: &str) -> Self {
        Self { by: "(controller)".into(), reason: reason.into(), ..Self::default() }
    }

    /// For a trip or a warning. No token can have such a name either.
    pub(crate) fn budget(name: &str, reason: &str) -> Self {
        Self { by: format!("(budget {name})").into(), ..Self::controller(reason) }
    }

    /// Either sign is enough, since one person may come to have two names or two accounts.
    pub(crate) fn is_same_person(&self, other: &Self) -> bool {
        self.person == other.person || self.by.eq_ignore_ascii_case(&other.by)
    }

    pub fn budgets_name(&self) -> Option<&str> {
        self.by.strip_prefix("(budget ")?.strip_suffix(')')
    }
}

impl fmt::Display for Author {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "by {}", Plain(&self.by))?;
        if self.person.is_some() {
            write!(f, ", signed in")?;
        }
        if !self.from.is_empty() {
            write!(f, " (claims to be {})", Plain(&self.from))?;
        }
        if self.reason.is_empty() { Ok(()) } else { write!(f, ": \"{}\"", Plain(&self.reason)) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Record {
    pub epoch: Epoch,
    pub at: WallTime,
    #[serde(flatten)]
    pub author: Author,
    // It comes after `author`, so that it is given, and refuses, every field that is left.
    #[serde(flatten)]
    pub event: Event,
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
    pub fn restriction(&self) -> Option<(&Arc<str>, Restriction)> {
        let (kind, scope, id, skip_grace) = match &self.event {
            Event::Stop { scope, id, skip_grace, .. } => {
                (RestrictionKind::Stop, scope, id, *skip_grace)
            }
            Event::Pause { scope, id, .. } => (RestrictionKind::Pause, scope, id, false),
            _ => return None,
        };
        let reason = self.author.reason.clone();
        let worker = self.named().map(|named| named.name.clone());
        Some((
            id,
            Restriction {
                epoch: self.epoch,
                kind,
                scope: scope.clone(),
                reason,
                skip_grace,
                worker,
            },
        ))
    }

    /// Whom it is for, if it is a stop or a pause by name.
    pub(crate) fn named(&self) -> Option<&Named> {
        match &self.event {
            Event::Stop { worker, .. } | Event::Pause { worker, .. } => worker.as_ref(),
            _ => None,
        }
    }

    /// The epochs that it lifts, or asks to have lifted.
    pub(crate) fn lifts(&self) -> &[Epoch] {
        match &self.event {
            Event::Resume { lifts, .. } | Event::ResumeAsked { lifts } => lifts,
            _ => &[],
        }
    }

    /// The id and scopes of the agent's token that this creates or changes.
    pub(crate) fn agent_token(&self) -> Option<(TokenId, &[Scope])> {
        match &self.event {
            Event::TokenCreated { role: Role::Agent, scopes, .. } => {
                Some((TokenId(self.epoch), scopes))
            }
            Event::TokenRotated { agent, .. }
            | Event::OldSecretEnded { agent, .. }
            | Event::TokenRevoked { agent, .. } => {
                agent.as_ref().map(|agent| (agent.id, agent.scopes.as_slice()))
            }
            _ => None,
        }
    }

    /// The name of the budget that this changes, and the scopes of the workers that must hear of it.
    pub(crate) fn changed_budget(&self) -> Option<(&Arc<str>, impl Iterator<Item = &Scope>)> {
        let (name, scope, former) = match &self.event {
            Event::BudgetSet { budget, former_scope } => {
                (&budget.name, &budget.scope, former_scope.as_ref())
            }
            Event::BudgetReset { name, scope, .. } | Event::BudgetRemoved { name, scope } => {
                (name, scope, None)
            }
            _ => return None,
        };
        Some((name, [scope].into_iter().chain(former)))
    }

    /// The kind, id and scope that its verdict shows, if it is a kind that has one.
    pub(crate) fn subject(&self) -> Option<(VerdictKind, Arc<str>, &Scope)> {
        match &self.event {
            Event::Stop { scope, id, .. } => Some((VerdictKind::Stop, id.clone(), scope)),
            Event::Pause { scope, id, .. } => Some((VerdictKind::Pause, id.clone(), scope)),
            Event::BudgetSet { budget, .. } => {
                Some((VerdictKind::Budget, budget.name.clone(), &budget.scope))
            }
            Event::Drill { scope } => {
                Some((VerdictKind::Drill, format!("{:?}", self.hash).into(), scope))
            }
            Event::TokenCreated { name, .. }
            | Event::TokenRotated { name, .. }
            | Event::TokenRevoked { name, .. } => {
                Some((VerdictKind::Token, name.as_str().into(), self.agent_token()?.1.first()?))
            }
            _ => None,
        }
    }

    /// One line that says what, who and why, safe for a terminal or a log.
    pub fn summary(&self) -> String {
        summary(self.epoch, &self.event, &self.author)
    }

    pub(crate) fn restricted_scope(&self) -> Option<&Scope> {
        match &self.event {
            Event::Stop { scope, .. } | Event::Pause { scope, .. } => Some(scope),
            _ => None,
        }
    }
}

pub(crate) fn summary(epoch: Epoch, event: &dyn fmt::Display, author: &Author) -> String {
    format!("epoch {epoch}: {}, {author}", Plain(&event.to_string()))
}
