//! Messages to and from JSON, on the paths that run once for each worker.
//!
//! Serde reads a tagged enum by copying it whole first. So each is read as one struct with the fields
//! of all its variants, which is why a field keeps its shape in every message that has it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::budgets::{Counting, Given, Statement};
use super::{Agent, Answer, EncodedReport, Join, Notice, Renewal, ToController, ToWorker, Update};
use crate::base::budget::AccountId;
use crate::base::format::Understands;
use crate::base::head::{Head, Lineage};
use crate::base::ids::{Digest, Epoch, TokenId, WorkerId};
use crate::base::limits;
use crate::base::mode::Mode;
use crate::base::problem::Problem;
use crate::base::restriction::{Restriction, RestrictionKind};
use crate::base::scope::Scope;

/// Holds a renewal or a push without growing.
const USUAL_BYTES: usize = 640;

macro_rules! required {
    ($fields:ident.$name:ident) => {
        $fields.$name.ok_or(concat!("missing field `", stringify!($name), "`"))?
    };
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ToControllerType {
    Renew,
    Answer,
    Statement,
    Goodbye,
    Release,
}

#[derive(Deserialize)]
pub(super) struct ToControllerFields {
    r#type: ToControllerType,
    entry: WorkerId,
    number: Option<u64>,
    have: Option<Epoch>,
    #[serde(default)]
    understands: Understands,
    head: Option<Head>,
    #[serde(default)]
    marks: u64,
    margin_ms: Option<u64>,
    trouble: Option<Arc<str>>,
    join: Option<Join>,
    answer: Option<Answer>,
    statement: Option<Statement>,
    #[serde(default)]
    witnessed: bool,
    pub activity: Option<Box<RawValue>>,
}

impl TryFrom<ToControllerFields> for ToController {
    type Error = &'static str;

    fn try_from(fields: ToControllerFields) -> Result<Self, Self::Error> {
        let entry = fields.entry;
        Ok(match fields.r#type {
            ToControllerType::Renew => Self::Renew(Box::new(Renewal {
                entry,
                number: required!(fields.number),
                have: required!(fields.have),
                understands: fields.understands,
                head: fields.head,
                external_work_version: fields.marks,
                margin_ms: fields.margin_ms,
                trouble: fields.trouble,
                join: fields.join,
                answer: fields.answer,
            })),
            ToControllerType::Answer => Self::Answer { entry, answer: required!(fields.answer) },
            ToControllerType::Statement => {
                Self::Statement { entry, statement: required!(fields.statement) }
            }
            ToControllerType::Goodbye => Self::Goodbye { entry, witnessed: fields.witnessed },
            ToControllerType::Release => Self::Release { entry },
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum ToWorkerType {
    Lease,
    Push,
    Refused,
    Allowances,
    Recall,
    Farewell,
    Error,
    #[serde(other)]
    Unknown,
}

#[derive(Deserialize)]
pub(super) struct ToWorkerFields {
    r#type: ToWorkerType,
    entry: Option<WorkerId>,
    number: Option<u64>,
    update: Option<Update>,
    lineage: Option<Box<Lineage>>,
    #[serde(default)]
    mode: Mode,
    error: Option<Problem>,
    given: Option<Vec<Given>>,
    account: Option<AccountId>,
}

impl TryFrom<ToWorkerFields> for ToWorker {
    type Error = &'static str;

    fn try_from(fields: ToWorkerFields) -> Result<Self, &'static str> {
        Ok(match fields.r#type {
            ToWorkerType::Lease => Self::Lease {
                entry: required!(fields.entry),
                number: required!(fields.number),
                update: required!(fields.update),
                lineage: fields.lineage,
                mode: fields.mode,
            },
            ToWorkerType::Push => {
                Self::Push { entry: required!(fields.entry), update: required!(fields.update) }
            }
            ToWorkerType::Refused => Self::Refused {
                entry: required!(fields.entry),
                number: required!(fields.number),
                error: required!(fields.error),
                lineage: fields.lineage,
            },
            ToWorkerType::Allowances => Self::Allowances {
                entry: required!(fields.entry),
                number: required!(fields.number),
                given: required!(fields.given),
            },
            ToWorkerType::Recall => {
                Self::Recall { entry: required!(fields.entry), account: required!(fields.account) }
            }
            ToWorkerType::Farewell => Self::Farewell { entry: required!(fields.entry) },
            ToWorkerType::Error => Self::Error { error: required!(fields.error) },
            ToWorkerType::Unknown => Self::Unknown,
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum NoticeType {
    #[serde(rename = "hold")]
    Restriction,
    Resume,
    Drill,
    Agent,
    Budget,
}

#[derive(Deserialize)]
pub(super) struct NoticeFields {
    r#type: NoticeType,
    epoch: Epoch,
    kind: Option<RestrictionKind>,
    scope: Option<Scope>,
    reason: Option<Arc<str>>,
    #[serde(default)]
    now: bool,
    worker: Option<Arc<str>>,
    lifts: Option<Vec<Epoch>>,
    token: Option<TokenId>,
    name: Option<Arc<str>>,
    scopes: Option<Vec<Scope>>,
    hashes: Option<Vec<Digest>>,
    counting: Option<Counting>,
}

impl TryFrom<NoticeFields> for Notice {
    type Error = &'static str;

    fn try_from(fields: NoticeFields) -> Result<Self, Self::Error> {
        let epoch = fields.epoch;
        Ok(match fields.r#type {
            NoticeType::Restriction => Self::Restriction(Arc::new(Restriction {
                epoch,
                kind: required!(fields.kind),
                scope: required!(fields.scope),
                reason: required!(fields.reason),
                skip_grace: fields.now,
                worker: fields.worker,
            })),
            NoticeType::Resume => Self::Resume { epoch, lifts: required!(fields.lifts) },
            NoticeType::Drill => Self::Drill { epoch },
            NoticeType::Budget => {
                Self::Budget { epoch, name: required!(fields.name), counting: fields.counting }
            }
            NoticeType::Agent => Self::Agent(Arc::new(Agent {
                epoch,
                token: required!(fields.token),
                name: required!(fields.name),
                scopes: required!(fields.scopes),
                hashes: required!(fields.hashes),
            })),
        })
    }
}

fn to_json(message: &impl Serialize) -> String {
    let mut json = Vec::with_capacity(USUAL_BYTES);
    serde_json::to_writer(&mut json, message).expect("a message is plain data");
    String::from_utf8(json).expect("JSON is UTF-8")
}

impl ToController {
    pub fn encode(&self) -> String {
        to_json(self)
    }

    /// The report is left out if the frame would be refused for its size.
    pub fn encode_with(&self, report: Option<EncodedReport>) -> String {
        let frame = self.encode();
        let open = frame.strip_suffix('}').expect("a message is an object");
        let longer = report.map(|report| format!(r#"{open},"activity":{}}}"#, report.as_str()));
        longer.filter(|it| it.len() <= limits::WORKER_FRAME_BYTES).unwrap_or(frame)
    }
}

/// One frame from a worker.
pub enum Frame {
    One(ToController, Option<EncodedReport>),
    Bundle(Vec<ToController>),
}

impl Frame {
    pub fn parse(frame: &str) -> Result<Self, String> {
        if !frame.trim_start().starts_with('[') {
            let (message, report) = ToController::parse_with_report(frame)?;
            return Ok(Self::One(message, report));
        }
        let messages: Vec<ToController> =
            serde_json::from_str(frame).map_err(|why| why.to_string())?;
        messages.iter().try_for_each(ToController::require_within_limits)?;
        Ok(Self::Bundle(messages))
    }
}

/// One frame, unless that would be too long.
pub fn encode_bundle(messages: &[ToController]) -> Vec<String> {
    let frame = to_json(&messages);
    if frame.len() <= limits::WORKER_FRAME_BYTES || messages.len() == 1 {
        return vec![frame];
    }
    messages.chunks(messages.len().div_ceil(2)).flat_map(encode_bundle).collect()
}

/// Writes a controller's frames. Most workers are sent the same update, so that is encoded once.
#[derive(Default)]
pub struct Encoder {
    last: Option<(Update, Box<RawValue>)>,
}

/// The messages of [`ToWorker`] that go to a whole fleet, with their update already encoded.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum WithEncodedUpdate<'a> {
    Lease { entry: WorkerId, number: u64, update: &'a RawValue },
    Push { entry: WorkerId, update: &'a RawValue },
}

impl Encoder {
    pub fn encode(&mut self, message: &ToWorker) -> String {
        match *message {
            ToWorker::Push { entry, ref update } => {
                to_json(&WithEncodedUpdate::Push { entry, update: self.update(update) })
            }
            ToWorker::Lease { entry, number, ref update, lineage: None, mode: Mode::Enforce } => {
                to_json(&WithEncodedUpdate::Lease { entry, number, update: self.update(update) })
            }
            _ => to_json(message),
        }
    }

    fn update(&mut self, update: &Update) -> &RawValue {
        if self.last.as_ref().is_some_and(|(last, _)| last != update) {
            self.last = None;
        }
        let encode = || serde_json::value::to_raw_value(update).expect("an update is plain data");
        &self.last.get_or_insert_with(|| (update.clone(), encode())).1
    }
}

/// The `records` of an update, encoded once for several workers who are at different heads.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EncodedNotices(Arc<str>);

impl EncodedNotices {
    pub fn of(notices: &[Notice]) -> Self {
        Self(to_json(&notices).into())
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// A [`ToWorker::Push`] that holds them.
    pub fn push(&self, entry: WorkerId, head: Head, after: Epoch, through: Epoch) -> String {
        let (head, records) = (to_json(&head), &self.0);
        let start = format!(r#"{{"type":"push","entry":"{entry}","update":{{"head":{head}"#);
        format!(r#"{start},"after":{after},"through":{through},"records":{records}}}}}"#)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::head::{SecretKey, Tip};
    use crate::base::ids::LedgerId;

    #[test]
    fn a_message_has_the_same_limits_in_a_bundle() {
        let renewal = |bytes| {
            let (entry, trouble) = (WorkerId([1; 16]), "a".repeat(bytes));
            serde_json::json!({"type": "renew", "entry": entry, "number": 1, "have": 0, "trouble": trouble})
        };
        let (fits, too_long) = (renewal(limits::NOTE_BYTES), renewal(limits::NOTE_BYTES + 1));
        assert!(Frame::parse(&format!("[{fits},{fits}]")).is_ok());
        assert!(Frame::parse(&format!("[{fits},{too_long}]")).is_err());
    }

    #[test]
    fn the_encoder_writes_what_serde_would_and_it_reads_back() {
        let head = Head::sign(
            &SecretKey([1; 32]),
            LedgerId([2; 16]),
            Tip { epoch: Epoch(9), hash: Digest::ZERO },
        );
        let scope: Scope = "prod".parse().unwrap();
        let restriction = Restriction {
            epoch: Epoch(5),
            kind: RestrictionKind::Pause,
            scope: scope.clone(),
            reason: "\"\n".into(),
            skip_grace: true,
            worker: Some("a".into()),
        };
        let agent = Agent {
            epoch: Epoch(8),
            token: TokenId(Epoch(3)),
            name: "a".into(),
            scopes: vec![scope],
            hashes: vec![Digest::ZERO],
        };
        let records = [
            Notice::Restriction(restriction.into()),
            Notice::Resume { epoch: Epoch(6), lifts: vec![Epoch(5)] },
            Notice::Drill { epoch: Epoch(7) },
            Notice::Agent(agent.into()),
        ];
        let mut encoder = Encoder::default();
        for count in [4, 4, 0, 1, 4] {
            let (entry, records) = (WorkerId([count; 16]), records[..count.into()].to_vec());
            let update = Update { head, after: Epoch(4), through: Epoch(9), records };
            let lease = ToWorker::Lease {
                entry,
                number: 7,
                update: update.clone(),
                lineage: None,
                mode: Mode::Enforce,
            };
            for message in [lease, ToWorker::Push { entry, update }, ToWorker::Farewell { entry }] {
                let frame = encoder.encode(&message);
                assert_eq!(frame, serde_json::to_string(&message).unwrap());
                assert_eq!(serde_json::from_str::<ToWorker>(&frame).unwrap(), message);
            }
        }
    }
}
