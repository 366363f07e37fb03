//! The JSON bodies of the HTTP API. `docs/api.md` describes the routes.
//!
//! Requests hold scopes as typed, so that their errors are the same as on the command line.

mod access;
pub mod attest;
mod budgets;

mod fleet;
mod log;
mod top;

use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::access::*;
pub use self::budgets::{
    AccountStatus, BudgetList, BudgetQuery, BudgetRequest, BudgetSet, BudgetStatus, ResetRequest,
    Unbound,
};
pub use self::fleet::{Branch, Fleet, FleetQuery, Hit, Preview, PreviewQuery};
pub use self::log::{Log, LogLine, LogQuery, LoggedEvent, Seal};
pub use self::top::{Busy, BusyScope, BusyWorker, Top, TopQuery};
use crate::base::format::Format;
use crate::base::mode::Mode;
use crate::base::problem::Problem;
use crate::base::restriction::RestrictionKind;
use crate::base::time::parse_duration;
use crate::store::verdict::VerdictKind;

use crate::base::ids::{Digest, Epoch, LedgerId, Serial};
use crate::base::is_default;
use crate::base::scope::Scope;
use crate::base::time::WallTime;
use crate::store::record::Author;
use crate::store::roster::Presence;
use crate::store::verdict::{VerdictState, WorkerState};

/// Carries the caller's user and host, for the log.
pub const FROM_HEADER: &str = "killcord-from";

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    pub error: Problem,
}

/// A duration in a request: `"500ms"`, or a number of seconds.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a duration such as \"5s\", or a number of seconds")]
pub enum Wait {
    Seconds(f64),
    Text(String),
}

impl Wait {
    pub fn duration(&self) -> Result<Duration, String> {
        match self {
            Self::Seconds(seconds) => {
                Duration::try_from_secs_f64(*seconds).map_err(|error| error.to_string())
            }
            Self::Text(text) => parse_duration(text),
        }
    }
}

/// A misspelt field is refused: ignoring it could turn a rehearsal into a stop.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "HoldRequest")]
pub struct RestrictionRequest {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub all: bool,
    /// A worker's name, in place of a scope.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<String>,
    pub reason: Option<String>,
    pub id: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub now: bool,
    /// Makes it take two people to lift.
    #[serde(skip_serializing_if = "is_default")]
    pub lock: bool,
    /// For a pause: how long until it lifts itself.
    #[serde(rename = "for", skip_serializing_if = "Option::is_none")]
    pub lasts: Option<Wait>,
    pub wait: Option<Wait>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DrillRequest {
    pub scope: Option<String>,
    pub all: bool,
    pub reason: Option<String>,
    pub wait: Option<Wait>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct VerdictQuery {
    pub wait: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub waiting: usize,
    pub lapsed: usize,
    pub draining: usize,
    pub stopped: usize,
}

impl Counts {
    pub fn total(&self) -> usize {
        self.waiting + self.lapsed + self.draining + self.stopped
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Verdict {
    pub epoch: Epoch,
    pub id: Arc<str>,
    pub kind: VerdictKind,
    pub scope: Scope,
    /// The name, if it goes by a worker's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub worker: Option<Arc<str>>,
    /// With a name: the scopes of its sender's token, if that had any. Lifting it takes them all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub within: Vec<Scope>,
    pub lifted: bool,
    /// The resume's line in the log. A list of verdicts leaves it out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lifted_by: Option<String>,
    /// Whether it overrides grace periods.
    pub now: bool,
    /// It is in force, and it takes two people to lift it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub locked: bool,
    /// Those who have asked for that, and are waiting for a second.
    #[serde(default, skip_serializing_if = "is_default")]
    pub asked: Vec<Author>,
    /// For a timed pause: about when it will lift itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lifts_at: Option<WallTime>,
    pub ledger: LedgerId,
    pub matched: bool,
    pub state: VerdictState,
    pub fenced_ms: Option<f64>,
    pub stopped_ms: Option<f64>,
    /// When the latest worker to confirm did so.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_answer_ms: Option<f64>,
    pub counts: Counts,
    /// How many of the `waiting` only observe. With any, the state stays `committed` for good.
    #[serde(default, skip_serializing_if = "is_default")]
    pub observers: usize,
    /// How many of the `waiting` fail open, and so stay waiting until they answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failing_open: usize,
    /// While it is in force: the observers that it covers and that have joined since. They go on too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub observers_since: usize,
    /// The first of them, if there are very many; `counts` is always whole.
    pub unconfirmed: Vec<Unconfirmed>,
    pub forgotten: Vec<String>,
    /// For a drill, which they fail: the first workers that had reported trouble, and what each said.
    #[serde(default, skip_serializing_if = "is_default")]
    pub troubles: Vec<String>,
    pub at: WallTime,
    #[serde(flatten)]
    pub author: Author,
    /// How much longer the last `waiting` or `draining` worker's lease and grace may run.
    pub leases_end_ms: u64,
    /// For a stop that matched nothing: what may have been meant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub near: Option<Near>,
    /// What the sender of the stop should know: that its reason was cut, say.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Verdict {
    pub const MATCHED_NOTHING: &str = "it matched no worker, grant or agent; check the scope";

    /// Whether it is a stop or a pause that is known to have reached no work. An answer that is still
    /// to come may name a grant that it matches.
    pub fn matched_nothing(&self) -> bool {
        matches!(self.kind, VerdictKind::Stop | VerdictKind::Pause)
            && !self.matched
            && self.counts.waiting == 0
    }

    /// Whether waiting longer is no use.
    pub fn is_settled(&self) -> bool {
        self.counts.waiting + self.counts.draining == self.observers || self.is_final()
    }

    /// Whether it can never change again.
    pub fn is_final(&self) -> bool {
        match self.kind {
            VerdictKind::Pause if self.lifted => true,
            VerdictKind::Drill | VerdictKind::Budget => self.counts.waiting == 0,
            _ => self.counts.stopped + self.observers == self.counts.total(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Unconfirmed {
    pub serial: Serial,
    pub name: String,
    pub state: WorkerState,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Mode,
    /// How much longer its lease and grace may run.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lease_ends_ms: u64,
    /// The grace that this stop allows it, while it is `waiting`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub grace_ms: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Near {
    pub scopes: Vec<Scope>,
    /// The scopes of workers whose name is what was typed.
    pub scopes_of_named_workers: Vec<Scope>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResumeRequest {
    pub epochs: Vec<Epoch>,
    pub reason: Option<String>,
    /// An admin's way to lift alone what it takes two people to lift.
    #[serde(rename = "override", default, skip_serializing_if = "is_default")]
    pub overrides: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Resumed {
    /// The resume's own record, if anything was left to lift.
    pub epoch: Option<Epoch>,
    pub lifted: Vec<Epoch>,
    /// That a budget is still spent, say.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StatusQuery {
    /// Keeps what lies above or beneath this scope, and workers that have it as their name.
    pub about: Option<String>,
    /// Keeps only the stops placed on exactly this scope; `*` is the root.
    pub on: Option<String>,
    /// Keeps only the stops that cover this scope.
    pub covering: Option<String>,
    /// Keeps the stops and the workers that mention this text. `stops_total` still counts the others.
    pub find: Option<String>,
    /// Keeps only the workers in this mode.
    pub mode: Option<String>,
    pub limit: Option<usize>,
    pub stops_cursor: Option<Epoch>,
    pub workers_cursor: Option<Serial>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub ledger: LedgerId,
    pub epoch: Epoch,
    /// The format of the ledger.
    #[serde(default)]
    pub format: Format,
    /// The newest format that this controller knows.
    #[serde(default)]
    pub newest_format: Format,
    /// The fingerprint of the key that signs receipts.
    pub signer: Digest,
    /// Why this controller can give no lease. What it shows may then be out of date.
    pub trouble: Option<Problem>,
    /// What will become trouble if nobody acts: that the store is filling up, say.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    pub stops: Vec<Verdict>,
    pub stops_total: usize,
    pub stops_cursor: Option<Epoch>,
    pub workers: Vec<WorkerStatus>,
    pub workers_total: usize,
    pub workers_cursor: Option<Serial>,
    /// How many of `workers_total` only observe, how many fail open, and how many have gone silent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub observers: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub failing_open: usize,
    #[serde(default, skip_serializing_if = "is_default")]
    pub silent: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct WorkerStatus {
    pub serial: Serial,
    pub name: String,
    pub scopes: Vec<Scope>,
    pub watch: Vec<Scope>,
    pub presence: Presence,
    #[serde(default)]
    pub mode: Mode,
    /// The `killcord run` whose tree it is in, while that is on the roster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub supervisor: Option<Serial>,
    pub lease_ms: u64,
    pub grace_ms: u64,
    pub containment: Option<String>,
    pub marked: bool,
    /// About how long it can be held before something else, such as a probe, kills it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub hold_limit_ms: Option<u64>,
    /// What the worker says keeps it from its work.
    #[serde(default, skip_serializing_if = "is_default")]
    pub trouble: Option<Arc<str>>,
    pub joined_at: WallTime,
    /// With `find`: what is in force on its own scopes or its name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held_by: Option<RestrictionKind>,
}

/// Asks for a ticket, or whether one would pass.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GrantRequest {
    pub scopes: Vec<String>,
    /// Their scopes are kept, at their old epochs.
    pub tickets: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Ticket {
    pub ticket: String,
    pub ledger: LedgerId,
    pub epoch: Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Passage {
    Allowed,
    Held,
    Stopped,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Checked {
    pub state: Passage,
    pub why: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ForgetRequest {
    pub serials: Vec<Serial>,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RecoverRequest {
    /// The ledger to retire. Naming it makes a repeat harmless.
    pub ledger: LedgerId,
    /// Recovers although no controller has noticed lost history.
    #[serde(default)]
    pub force: bool,
    /// The caller's word that no worker has ever failed open, so that time can fence the old roster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub never_fail_open: bool,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpgradeRequest {
    /// The format to move to. Naming it makes a repeat harmless.
    pub format: Format,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Upgraded {
    pub format: Format,
    /// The upgrade's own record, unless the ledger had that format already.
    pub epoch: Option<Epoch>,
}

/// The record that a command made.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Recorded {
    pub epoch: Epoch,
    /// The gateways' answers so far, when an agent's token is revoked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verdict: Option<Verdict>,
}

impl From<Epoch> for Recorded {
    fn from(epoch: Epoch) -> Self {
        Self { epoch, verdict: None }
    }
}

/// What became of a test notification.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Tested {
    pub recipients: Vec<TestedRecipient>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TestedRecipient {
    pub name: String,
    pub error: Option<String>,
}
