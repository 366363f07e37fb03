//! The messages on the workers' stream. `docs/wire.md` describes them for other languages.

mod activity;
pub mod budgets;
mod frames;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::activity::EncodedReport;
pub(crate) use self::activity::Report;
use self::budgets::{Counting, Given, Statement};
pub(crate) use self::frames::EncodedNotices;
pub use self::frames::{Encoder, Frame, encode_bundle};
use crate::base::budget::AccountId;
use crate::base::format::Understands;
use crate::base::head::{Head, Lineage, Tip};
use crate::base::ids::{Digest, Epoch, TokenId, WorkerId};
use crate::base::mode::Mode;
use crate::base::problem::Problem;
use crate::base::restriction::Restriction;
use crate::base::scope::Scope;
use crate::base::spec::Spec;
use crate::base::{is_default, limits};

/// The path of the stream, which carries the wire's version.
pub const STREAM_PATH: &str = "/v1/stream";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", try_from = "frames::ToControllerFields")]
pub enum ToController {
    Renew(Box<Renewal>),
    Answer {
        entry: WorkerId,
        answer: Answer,
    },
    Statement {
        entry: WorkerId,
        statement: Statement,
    },
    Goodbye {
        entry: WorkerId,
        /// Said for another process, by a worker that saw it end.
        #[serde(default, skip_serializing_if = "is_default")]
        witnessed: bool,
    },
    /// Asks to leave the roster although its work goes on. A farewell grants it.
    Release {
        entry: WorkerId,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Renewal {
    pub entry: WorkerId,
    pub number: u64,
    /// The epoch through which the worker's view is complete.
    pub have: Epoch,
    /// In every renewal and not only the join, so that nothing of it has to be stored.
    #[serde(default, skip_serializing_if = "is_default")]
    pub understands: Understands,
    /// The newest head that the worker has seen.
    #[serde(default, skip_serializing_if = "is_default")]
    pub head: Option<Head>,
    /// Rises by one when work elsewhere begins and when it ends, so it is odd while there is some.
    /// No lease is given until it is stored.
    #[serde(rename = "marks", default, skip_serializing_if = "is_default")]
    pub external_work_version: u64,
    /// For metrics, sent once: what was left of the old lease when the last one arrived.
    #[serde(default, skip_serializing_if = "is_default")]
    pub margin_ms: Option<u64>,
    /// Something that keeps the worker from its work, and that an operator has to mend.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trouble: Option<Arc<str>>,
    /// Sent until the worker knows that its entry exists.
    #[serde(default, skip_serializing_if = "is_default")]
    pub join: Option<Join>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub answer: Option<Answer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Join {
    #[serde(flatten)]
    pub spec: Arc<Spec>,
    #[serde(rename = "marked", default, skip_serializing_if = "is_default")]
    pub has_external_work: bool,
    /// The id under which this same worker was forgotten, so that it can still raise old verdicts.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaces: Option<WorkerId>,
}

/// What a worker has proved. Once true it stays true, so it may be repeated, late or reordered.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Answer {
    /// Which history the epochs belong to.
    pub tip: Tip,
    /// No action can start that a stop or pause up to this epoch refuses.
    pub applied: Epoch,
    /// Those among them whose covered actions are still running.
    #[serde(default, skip_serializing_if = "is_default")]
    pub draining: Vec<Epoch>,
    /// Recent ones that covered a scope that a grant had lately added.
    #[serde(default, skip_serializing_if = "is_default")]
    pub matched: Vec<Epoch>,
    /// For the last one, if it covered none: the most alike of those scopes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub near: Option<Box<NearMiss>>,
    /// What is still running, for the operator.
    #[serde(default, skip_serializing_if = "is_default")]
    pub note: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub frozen: Option<Frozen>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NearMiss {
    pub epoch: Epoch,
    pub scopes: Vec<Scope>,
}

/// A supervisor's word for the guards inside its frozen tree, which cannot answer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frozen {
    /// The tree stays frozen at least until each of these is lifted.
    pub pauses: Vec<Epoch>,
    pub guards: Vec<WorkerId>,
}

impl ToController {
    /// Reads one frame from a worker.
    pub fn parse(frame: &str) -> Result<Self, String> {
        Self::parse_with_report(frame).map(|(message, _)| message)
    }

    /// The same, with the `activity` that rides on it. That is read later, and off this thread.
    pub fn parse_with_report(frame: &str) -> Result<(Self, Option<EncodedReport>), String> {
        let mut fields: frames::ToControllerFields =
            serde_json::from_str(frame).map_err(|error| error.to_string())?;
        let report = fields.activity.take().and_then(|raw| EncodedReport::within_limit(raw.get()));
        let message = Self::try_from(fields)?;
        message.require_within_limits()?;
        Ok((message, report))
    }

    fn require_within_limits(&self) -> Result<(), String> {
        let answer = match self {
            Self::Renew(renewal)
                if renewal.trouble.as_ref().is_some_and(|it| it.len() > limits::NOTE_BYTES) =>
            {
                return Err(format!("`trouble` is over {} bytes long", limits::NOTE_BYTES));
            }
            Self::Renew(renewal) => renewal.answer.as_ref(),
            Self::Answer { answer, .. } => Some(answer),
            Self::Statement { statement, .. }
                if statement.lines.len() > limits::LINES_PER_STATEMENT =>
            {
                return Err(format!(
                    "a statement has at most {} lines",
                    limits::LINES_PER_STATEMENT
                ));
            }
            Self::Statement { .. } | Self::Goodbye { .. } | Self::Release { .. } => None,
        };
        if answer.is_some_and(|answer| !answer.is_within_limits()) {
            return Err("the answer is past a limit on its lists or its note".into());
        }
        Ok(())
    }

    pub fn entry(&self) -> WorkerId {
        match self {
            Self::Renew(renewal) => renewal.entry,
            Self::Answer { entry, .. }
            | Self::Statement { entry, .. }
            | Self::Goodbye { entry, .. }
            | Self::Release { entry } => *entry,
        }
    }
}

impl Answer {
    fn is_within_limits(&self) -> bool {
        let (pauses, guards) = self
            .frozen
            .as_ref()
            .map_or((0, 0), |frozen| (frozen.pauses.len(), frozen.guards.len()));
        self.draining.len().max(self.matched.len()).max(pauses) <= limits::EPOCHS_PER_ANSWER
            && guards <= limits::GUARDS_PER_TREE
            && self.near.as_ref().is_none_or(|near| near.scopes.len() <= limits::NEAR_SCOPES)
            && self.note.as_ref().is_none_or(|note| note.len() <= limits::NOTE_BYTES)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", try_from = "frames::ToWorkerFields")]
pub enum ToWorker {
    Lease {
        entry: WorkerId,
        number: u64,
        update: Update,
        /// Sent when the renewal echoed no head.
        #[serde(default, skip_serializing_if = "is_default")]
        lineage: Option<Box<Lineage>>,
        /// As the roster has it. A controller that knows no modes leaves it out.
        #[serde(default, skip_serializing_if = "is_default")]
        mode: Mode,
    },
    Push {
        entry: WorkerId,
        update: Update,
    },
    Refused {
        entry: WorkerId,
        number: u64,
        error: Problem,
        /// Sent with `ledger_retired`.
        #[serde(default, skip_serializing_if = "is_default")]
        lineage: Option<Box<Lineage>>,
    },
    /// The reply to a statement, line for line.
    Allowances {
        entry: WorkerId,
        number: u64,
        given: Vec<Given>,
    },
    /// Another worker is waiting for what this one holds.
    Recall {
        entry: WorkerId,
        account: AccountId,
    },
    Farewell {
        entry: WorkerId,
    },
    /// The last frame was not understood. The connection closes next.
    Error {
        error: Problem,
    },
    /// A kind of message from a newer controller.
    Unknown,
}

impl ToWorker {
    pub fn entry(&self) -> Option<WorkerId> {
        match self {
            Self::Lease { entry, .. }
            | Self::Push { entry, .. }
            | Self::Refused { entry, .. }
            | Self::Allowances { entry, .. }
            | Self::Recall { entry, .. }
            | Self::Farewell { entry } => Some(*entry),
            Self::Error { .. } | Self::Unknown => None,
        }
    }

    pub fn update(&self) -> Option<&Update> {
        match self {
            Self::Lease { update, .. } | Self::Push { update, .. } => Some(update),
            _ => None,
        }
    }
}

/// Every record in `(after, through]` that concerns the worker.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Update {
    pub head: Head,
    pub after: Epoch,
    pub through: Epoch,
    #[serde(default, skip_serializing_if = "is_default")]
    pub records: Vec<Notice>,
}

/// A record, as much of it as a worker needs. An unknown kind fails the frame: a worker that
/// skipped it would claim to have applied it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", try_from = "frames::NoticeFields")]
pub enum Notice {
    #[serde(rename = "hold")]
    Restriction(Arc<Restriction>),
    Resume {
        epoch: Epoch,
        lifts: Vec<Epoch>,
    },
    Drill {
        epoch: Epoch,
    },
    /// Sent only to gateways.
    Agent(Arc<Agent>),
    /// Takes the place of what was known under that name. Sent only to guards that count budgets.
    Budget {
        epoch: Epoch,
        name: Arc<str>,
        counting: Option<Counting>,
    },
}

/// An agent's token. It takes the place of what was known of the same `token`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Agent {
    pub epoch: Epoch,
    pub token: TokenId,
    pub name: Arc<str>,
    pub scopes: Vec<Scope>,
    /// Of its valid secrets. A revoked token has none.
    pub hashes: Vec<Digest>,
}

impl Notice {
    pub fn epoch(&self) -> Epoch {
        match self {
            Self::Restriction(restriction) => restriction.epoch,
            Self::Resume { epoch, .. } | Self::Drill { epoch } | Self::Budget { epoch, .. } => {
                *epoch
            }
            Self::Agent(agent) => agent.epoch,
        }
    }
}
