//! The commands that wait for a write, and the one write that is in flight.

use std::sync::Arc;
use std::time::Duration;

use super::commands::{Command, Outcome, Request};
use super::lanes::{Lane, Lanes};
use super::{Config, RequestId};
use crate::base::ids::Revision;
use crate::base::problem::Problem;
use crate::base::time::BootTime;
use crate::store::rows::Write;
use crate::store::state::State;

const RETRY_AFTER_FAILURE: Duration = Duration::from_millis(200);
/// Stops go first, but a flood of them lets another command by once it has waited this long.
const OTHERS_GIVE_WAY: Duration = Duration::from_millis(100);
/// A resume must not take effect long after its sender has given up. A stop may.
const OTHER_COMMANDS_EXPIRE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    /// Its sender is waiting for the outcome.
    Request(RequestId),
    /// A stop or a pause whose sender has been told that the outcome is unknown. It holds the fleet
    /// until it is saved.
    Unsaved,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Queued {
    pub origin: Origin,
    pub request: Request,
    pub lane: Lane,
    pub cost: Duration,
    arrived: BootTime,
    /// The state has been current since it arrived, so an answer that needs no write can be given.
    pub is_fresh: bool,
}

impl Queued {
    pub fn new(
        id: RequestId,
        request: Request,
        state: &State,
        config: &Config,
        now: BootTime,
    ) -> Self {
        let (lane, cost) = Lane::of(&request, state, config);
        Self { origin: Origin::Request(id), request, lane, cost, arrived: now, is_fresh: false }
    }

    fn is_restriction(&self) -> bool {
        matches!(self.request.command, Command::Restrict { .. })
    }

    pub fn has_expired(&self, now: BootTime) -> bool {
        !self.is_restriction() && now.since(self.arrived) > OTHER_COMMANDS_EXPIRE
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct InFlight {
    pub write: Arc<Write>,
    /// Each with what is true once the write is committed.
    pub commands: Vec<(Queued, Outcome)>,
    /// It was decided from a state that has since been replaced, so its outcome proves nothing.
    pub is_outdated: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Writer {
    /// Stops and pauses have a queue of their own, which goes first.
    restrictions: Lanes,
    others: Lanes,
    /// The last write was one that nothing else could share.
    pub was_sealed: bool,
    /// How many commands, queued or in flight, are [`Origin::Unsaved`].
    unsaved: usize,
    in_flight: Option<InFlight>,
    last_begun: Option<(Arc<Write>, BootTime)>,
    /// After a conflict: the write that won, which has to be seen before trying again.
    not_before_revision: Revision,
    /// After a failure: when to try again.
    not_before: BootTime,
}

impl Writer {
    pub fn has_unsaved_restriction(&self) -> bool {
        self.unsaved > 0
    }

    /// When a command may next be drafted.
    pub fn commands_at(&self) -> BootTime {
        self.restrictions_at().min(self.others.ready_at())
    }

    /// The fleet is held while a stop is unsaved, so that is no time for pacing.
    fn restrictions_at(&self) -> BootTime {
        let is_urgent = self.has_unsaved_restriction() && !self.restrictions.is_empty();
        if is_urgent { BootTime::AT_ONCE } else { self.restrictions.ready_at() }
    }

    /// When the next write may begin, given the revision of the controller's state.
    pub fn free_at(&self, state: Revision) -> BootTime {
        if self.in_flight.is_some() || state < self.not_before_revision {
            return BootTime::NEVER;
        }
        self.not_before
    }

    /// When this controller began that write, if it is its own.
    pub fn began(&self, write: &Write) -> Option<BootTime> {
        let (own, at) = self.last_begun.as_ref()?;
        (std::ptr::eq(&**own, write) || **own == *write).then_some(*at)
    }

    pub fn push(&mut self, queued: Queued) -> Result<(), Problem> {
        let queue = self.queue_for(&queued);
        queue.require_room(&queued)?;
        queue.push_back(queued);
        Ok(())
    }

    pub fn retry_fresh(&mut self, queued: Queued) {
        self.queue_for(&queued).push_back(Queued { is_fresh: true, ..queued });
    }

    pub fn pop(&mut self, is_first: bool, now: BootTime) -> Option<Queued> {
        let other = self.others.peek().filter(|_| self.others.ready_at() <= now);
        let has_given_way = other.is_some_and(|it| now.since(it.arrived) > OTHERS_GIVE_WAY);
        let goes_first = has_given_way && is_first && !self.was_sealed && self.unsaved == 0;
        if self.restrictions_at() <= now && !goes_first {
            return self.restrictions.pop();
        }
        other.is_some().then(|| self.others.pop())?
    }

    /// The command has made a record, of which the fleet will have to be told.
    pub fn charge(&mut self, queued: &Queued, further_cost: Duration, now: BootTime) {
        if queued.origin != Origin::Unsaved {
            self.queue_for(queued).pace.spend(queued.cost + further_cost, now);
        }
    }

    pub fn put_back(&mut self, commands: Vec<Queued>) {
        for queued in commands.into_iter().rev() {
            self.queue_for(&queued).push_front(queued);
        }
    }

    fn queue_for(&mut self, queued: &Queued) -> &mut Lanes {
        if queued.is_restriction() { &mut self.restrictions } else { &mut self.others }
    }

    /// The command has been committed or answered, and leaves the writer for good.
    pub fn finish(&mut self, queued: &Queued) {
        if queued.origin == Origin::Unsaved {
            self.unsaved -= 1;
        }
    }

    pub fn begin(&mut self, write: Arc<Write>, commands: Vec<(Queued, Outcome)>, now: BootTime) {
        self.last_begun = Some((write.clone(), now));
        self.in_flight = Some(InFlight { write, commands, is_outdated: false });
    }

    pub fn take_in_flight(&mut self) -> InFlight {
        self.in_flight.take().expect("a write is in flight")
    }

    pub fn on_conflict(&mut self, InFlight { write, commands, .. }: InFlight) {
        self.not_before_revision = write.revision;
        self.put_back(commands.into_iter().map(|(queued, _)| queued).collect());
    }

    /// Keeps the stops and pauses, and drops the write's other commands. Returns who must be told.
    pub fn on_unknown_outcome(&mut self, failed: InFlight, now: BootTime) -> Vec<Origin> {
        self.not_before = now + RETRY_AFTER_FAILURE;
        // Stops that were next in line have failed to be saved just as much.
        let in_line: Vec<_> = std::iter::from_fn(|| self.restrictions.pop()).collect();
        let mut senders = Vec::new();
        for queued in failed.commands.into_iter().map(|(queued, _)| queued).chain(in_line) {
            senders.push(queued.origin);
            if queued.is_restriction() {
                self.restrictions.push_back(Queued { origin: Origin::Unsaved, ..queued });
            }
        }
        self.unsaved = self.restrictions.len();
        senders
    }

    pub fn after_reload(mut self) -> Self {
        if let Some(in_flight) = &mut self.in_flight {
            in_flight.is_outdated = true;
        }
        Self { last_begun: None, not_before_revision: Revision(0), ..self }
    }
}
