//! What people are told, and which controller tells them.
//!
//! Every notification follows from the ledger, and the store keeps how far each recipient has been
//! told. So one is sent at least once, whichever controllers die, and no stop waits for it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::Controller;
use super::contributors::{Commit, Contributor};
use super::draft::Draft;
use crate::base::format::Format;
use crate::base::ids::{Digest, Epoch};
use crate::base::restriction::RestrictionKind;
use crate::base::scope::Scope;
use crate::base::text::{self, Plain};
use crate::base::time::{BootTime, Now, WallTime, format_duration};
use crate::store::record::{Event, Record};
use crate::store::rows::{Change, Delivery, Row};
use crate::store::state::State;
use crate::store::verdict::{VerdictState, WorkerState};

/// How many records are read at a time. Progress past fewer, with nothing to say, is not worth a write.
const SLICE: usize = 256;
/// After this long with no progress, a sender is taken to be dead.
pub const TAKE_OVER_AFTER: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    Stop,
    Pause,
    Trip,
    Resume,
    Budget,
    Unconfirmed,
    Approval,
    Expiry,
    Test,
}

impl Topic {
    pub const ALL: [Self; 8] = [
        Self::Stop,
        Self::Pause,
        Self::Trip,
        Self::Resume,
        Self::Budget,
        Self::Unconfirmed,
        Self::Approval,
        Self::Expiry,
    ];
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            "stop",
            "pause",
            "trip",
            "resume",
            "budget",
            "unconfirmed",
            "approval",
            "expiry",
            "test",
        ];
        f.pad(names[*self as usize])
    }
}

impl FromStr for Topic {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        text::one_of("event", typed, &Self::ALL)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Notification {
    /// The same on every delivery, from every controller.
    pub id: String,
    #[serde(skip)]
    pub topic: Topic,
    #[serde(skip)]
    pub at: WallTime,
    /// One line, in which users' text cannot steer a terminal.
    pub summary: String,
    pub epoch: Option<Epoch>,
    pub scope: Option<Scope>,
    pub by: Arc<str>,
    pub reason: Arc<str>,
    pub budget: Option<String>,
    /// As it stood when this was sent.
    pub verdict: Option<VerdictState>,
    /// What it is about. A stop's notifications share one, as do a count's warnings, and a resume has
    /// those that it ends.
    pub incidents: Vec<String>,
    /// Where the console shows it, as what follows the `#` in an address.
    #[serde(skip)]
    pub view: String,
}

fn id_of(hash: Digest) -> String {
    format!("kc_{}", &hash.to_string()[..32])
}

impl Notification {
    /// `random` is never used again.
    pub fn test(by: Arc<str>, random: Digest, at: WallTime) -> Self {
        let (id, summary) = (id_of(random), format!("a test, by {by}; nothing has been stopped"));
        let (epoch, scope, reason, budget, verdict) = Default::default();
        Self {
            incidents: vec![id.clone()],
            id,
            topic: Topic::Test,
            view: "/activity".into(),
            at,
            summary,
            epoch,
            scope,
            by,
            reason,
            budget,
            verdict,
        }
    }

    fn of(state: &State, record: &Record) -> Option<Self> {
        let (author, mut incidents) = (&record.author, vec![id_of(record.hash)]);
        let mut summary = record.summary();
        let (topic, scope) = match &record.event {
            Event::Stop { scope, .. } | Event::Pause { scope, .. }
                if author.budgets_name().is_some() =>
            {
                (Topic::Trip, Some(scope.clone()))
            }
            Event::Stop { scope, .. } => (Topic::Stop, Some(scope.clone())),
            Event::Pause { scope, .. } => (Topic::Pause, Some(scope.clone())),
            Event::BudgetWarning { name, scope, .. } => {
                incidents = vec![id_of(Digest::of(format!("{name} {scope}")))];
                (Topic::Budget, Some(scope.clone()))
            }
            Event::TokenExpiring { .. } => (Topic::Expiry, None),
            Event::Resume { lifts, .. } | Event::ResumeAsked { lifts } => {
                let is_asked = matches!(record.event, Event::ResumeAsked { .. });
                let mut cursor = state.ledger.cursor();
                let lifted = Vec::from_iter(lifts.iter().filter_map(|epoch| cursor.get(*epoch)));
                incidents = lifted.iter().map(|it| id_of(it.record.hash)).collect();
                let scopes = Vec::from_iter(lifted.iter().filter_map(|it| it.scopes().next()));
                summary += &format!("; on {}", text::some_of(scopes.iter()));
                (
                    if is_asked { Topic::Approval } else { Topic::Resume },
                    scopes
                        .first()
                        .filter(|first| scopes.iter().all(|it| it == *first))
                        .map(|it| (*it).clone()),
                )
            }
            _ => return None,
        };
        let view = match (topic, record.lifts()) {
            (Topic::Budget, _) => "/budgets".into(),
            (Topic::Expiry, _) => "/log?find=token".into(),
            (_, []) => format!("/stops/{}", record.epoch),
            (_, [only]) => format!("/stops/{only}"),
            _ => "/stops".into(),
        };
        Some(Self {
            id: id_of(record.hash),
            view,
            topic,
            at: record.at,
            summary,
            epoch: Some(record.epoch),
            scope,
            by: author.by.clone(),
            reason: author.reason.clone(),
            budget: author.budgets_name().map(String::from),
            verdict: state.verdict(record.epoch).map(|it| it.reported_state()),
            incidents,
        })
    }

    /// For a stop in force that some worker has yet to confirm. Observers never do, and are left out.
    fn if_unconfirmed(state: &State, record: &Record, after: Duration) -> Option<Self> {
        let epoch = record.epoch;
        let is_open_stop = state.ledger.kind(epoch) == Some(RestrictionKind::Stop)
            && state.ledger.in_force().contains(epoch);
        let verdict = is_open_stop.then(|| state.verdict(epoch))?.filter(|it| it.is_open())?;
        let named = |(serial, standing): (_, WorkerState)| {
            format!(
                "{} ({standing})",
                Plain(state.roster.get(serial).map_or("?", |it| &it.spec.name))
            )
        };
        let names = text::some_of(Vec::from_iter(verdict.unconfirmed()).into_iter().map(named));
        let stop = Self::of(state, record)?;
        let (scope, after, proved) =
            (stop.scope.clone()?, format_duration(after), verdict.reported_state());
        let summary = format!(
            "stop {epoch} on {scope} is still only {proved} after {after}; unconfirmed: {names}"
        );
        Some(Self {
            id: format!("{}_unconfirmed", stop.id),
            topic: Topic::Unconfirmed,
            summary,
            ..stop
        })
    }
}

/// What a [`Courier`] wants done.
#[derive(Debug, PartialEq, Eq)]
pub enum Errand {
    /// Give it to [`Controller::store_delivery`].
    Store { expected: Option<Delivery>, new: Delivery },
    /// Send these in order, then call [`Courier::on_sent`].
    Send(Vec<Notification>),
}

/// One controller's part in telling one recipient. It reads copies of the state, off the lock.
pub struct Courier {
    topics: Vec<Topic>,
    unconfirmed_after: Duration,
    /// How far the recipient is known to have been told, with this controller as the sender.
    own: Delivery,
    /// What `own` becomes after each of the notifications that are being sent.
    sending: Vec<Delivery>,
    /// It has had its turn, and gives up its claim before it sends more.
    is_done: bool,
    /// The stored row, and since when it has been so.
    seen: Option<(Delivery, BootTime)>,
    failures: u32,
    not_before: BootTime,
}

impl Courier {
    /// A new recipient is told of what follows `state`. `sender` is random.
    pub fn new(
        name: &str,
        topics: Vec<Topic>,
        unconfirmed_after: Duration,
        sender: u32,
        state: &State,
    ) -> Self {
        let (recipient, tip) = (Digest::of(name), state.ledger.tip().epoch);
        let new = Delivery { recipient, told: tip, checked: tip, sender: None };
        let own = Delivery {
            sender: Some(sender),
            ..state.deliveries.get(&recipient).copied().unwrap_or(new)
        };
        Self {
            topics,
            unconfirmed_after,
            own,
            sending: Vec::new(),
            is_done: false,
            seen: None,
            failures: 0,
            not_before: BootTime::AT_ONCE,
        }
    }

    /// Call it a few times a second.
    pub fn next(&mut self, state: &State, now: Now) -> Option<Errand> {
        state.require_format(Format::BUDGETS).ok()?;
        let expected = state.deliveries.get(&self.own.recipient).copied();
        let store = |new| Some(Errand::Store { expected, new });
        let Some(stored) = expected else { return store(Delivery { sender: None, ..self.own }) };
        if self.seen.is_none_or(|(seen, _)| seen != stored) {
            self.seen = Some((stored, now.boot));
        }
        // After a rollback, the epochs that it was told of may be used again.
        let tip = state.ledger.tip().epoch;
        self.own.told = self.own.told.max(stored.told).min(tip);
        self.own.checked = self.own.checked.max(stored.checked).min(tip);
        let has_claim = stored.sender == self.own.sender;
        self.is_done &= has_claim;
        if self.is_done || (self.own.told, self.own.checked) != (stored.told, stored.checked) {
            return store(Delivery { sender: stored.sender.filter(|_| !has_claim), ..self.own });
        }
        let is_anothers = stored.sender.is_some()
            && !has_claim
            && self.seen.is_some_and(|(_, since)| now.boot < since + TAKE_OVER_AFTER);
        if is_anothers || now.boot < self.not_before {
            return None;
        }
        let (news, reached) = self.news(state, now.wall);
        if news.is_empty() {
            self.failures = 0;
            let passed = (reached.told.0 - stored.told.0).max(reached.checked.0 - stored.checked.0);
            return store(Delivery { sender: None, ..reached })
                .filter(|_| has_claim || passed >= SLICE as u64);
        }
        if !has_claim {
            return store(self.own);
        }
        let (notifications, progress) = news.into_iter().unzip();
        self.sending = progress;
        Some(Errand::Send(notifications))
    }

    /// Whether nothing that failed is still owed. Another controller may have delivered it.
    pub fn is_up_to_date(&self) -> bool {
        self.failures == 0
    }

    /// The first `delivered` of them were taken.
    pub fn on_sent(&mut self, delivered: usize, has_failed: bool, now: BootTime) {
        self.own = self.sending.drain(..).take(delivered).next_back().unwrap_or(self.own);
        self.is_done = true;
        self.failures = if has_failed { self.failures.saturating_add(1) } else { 0 };
        if has_failed {
            self.not_before =
                now + Duration::from_millis(500 << self.failures.min(8)).min(LONGEST_PAUSE);
        }
    }

    /// What is still to be told, each with the progress that it makes, and how far the search got.
    fn news(&self, state: &State, now: WallTime) -> (Vec<(Notification, Delivery)>, Delivery) {
        let (mut news, mut reached, mut cursor) = (Vec::new(), self.own, state.ledger.cursor());
        let after = |epoch| state.ledger.epochs(epoch, Epoch(u64::MAX)).take(SLICE);
        for filed in after(reached.told).filter_map(|epoch| cursor.get(epoch)) {
            reached.told = filed.record.epoch;
            news.extend(Notification::of(state, &filed.record).map(|it| (it, reached)));
        }
        for filed in after(reached.checked).filter_map(|epoch| cursor.get(epoch)) {
            // A record that a wrong clock has put far in the future must not hold up the others.
            let (at, patience) = (filed.record.at, self.unconfirmed_after);
            if now.since(at) < patience && at.since(now) < patience {
                break;
            }
            reached.checked = filed.record.epoch;
            news.extend(
                Notification::if_unconfirmed(state, &filed.record, patience)
                    .map(|it| (it, reached)),
            );
        }
        news.retain(|(it, _)| self.topics.contains(&it.topic));
        (news, reached)
    }
}

/// The changes to deliveries that wait for a write. Their couriers ask again if they are dropped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Deliveries(BTreeMap<Digest, (Option<Delivery>, Delivery)>);

impl Contributor for Deliveries {
    fn on_committed(&mut self, _: &Commit) {}

    fn due_at(&self) -> BootTime {
        if self.0.is_empty() { BootTime::NEVER } else { BootTime::AT_ONCE }
    }

    fn contribute(&mut self, draft: &mut Draft) {
        for (recipient, (expected, new)) in std::mem::take(&mut self.0) {
            if draft.state.deliveries.get(&recipient) == expected.as_ref()
                && draft.state.identity.format >= Format::BUDGETS
            {
                draft.change(Change::Put(Row::Delivery(new)));
            }
        }
    }
}

impl Controller {
    /// Stores `new`, unless the row is no longer as `expected`.
    pub fn store_delivery(&mut self, expected: Option<Delivery>, new: Delivery) {
        self.contributors.deliveries.0.insert(new.recipient, (expected, new));
    }
}
