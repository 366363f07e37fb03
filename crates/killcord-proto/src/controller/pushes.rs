//! Who is pushed what, and when.
//!
//! A worker has one unanswered push at a time, and what is committed meanwhile goes in one frame after
//! its answer. So a flood of stops makes the frames longer, and not more frequent.

use std::collections::VecDeque;
use std::time::Duration;

use super::shares::Pace;
use super::{Controller, Output};
use crate::base::ids::{Epoch, Serial};
use crate::base::set::Serials;
use crate::base::time::BootTime;
use crate::store::record::Event;
use crate::wire::{Notice, ToWorker, Update};

/// Those who are held back are still pushed to, one in this time, so that outside a flood nobody
/// waits for an answer's round trip.
const PER_EARLY_PUSH: Duration = Duration::from_micros(500);

/// Lets each worker have one push, and holds back its next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Gate {
    busy: Serials,
    held_back: Serials,
}

impl Gate {
    /// Returns those who may be pushed to now.
    fn admit(&mut self, owed: &Serials) -> Serials {
        let free = owed - &self.busy;
        self.held_back |= &(owed - &free);
        self.busy |= &free;
        free
    }

    /// Returns whether the worker may now be pushed what was held back.
    fn release(&mut self, serial: Serial) -> bool {
        let is_owed = self.held_back.remove(serial);
        if !is_owed {
            self.busy.remove(serial);
        }
        is_owed
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Pushes {
    ready: VecDeque<Serial>,
    answered: Gate,
    /// A resume gets no answer, so it must not hold back the stop that follows it.
    resumes: Gate,
    early: Pace<500>,
}

impl Pushes {
    /// The worker has answered all that it was pushed.
    pub fn on_answered(&mut self, serial: Serial) {
        if self.answered.release(serial) | self.resumes.release(serial) {
            self.ready.push_back(serial);
        }
    }

    /// The worker has been sent all that it is owed, and need not answer before it is sent more.
    pub fn on_sent_all(&mut self, serial: Serial) {
        for gate in [&mut self.answered, &mut self.resumes] {
            gate.held_back.remove(serial);
            gate.busy.remove(serial);
        }
    }

    pub fn push_now(&mut self, serial: Serial) {
        self.ready.push_back(serial);
    }

    pub fn wake_at(&self) -> BootTime {
        let is_idle = self.answered.held_back.is_empty() && self.resumes.held_back.is_empty();
        if is_idle { BootTime::NEVER } else { self.early.free_at() }
    }

    fn next(&mut self, now: BootTime) -> Option<Serial> {
        if !self.ready.is_empty() || now < self.wake_at() {
            return self.ready.pop_front();
        }
        let serial = self.answered.held_back.iter().chain(self.resumes.held_back.iter()).next()?;
        self.answered.held_back.remove(serial);
        self.resumes.held_back.remove(serial);
        self.early.spend(PER_EARLY_PUSH, now);
        Some(serial)
    }
}

/// The last of them that its worker will answer.
pub(super) fn last_to_answer(notices: &[Notice]) -> Option<Epoch> {
    notices.iter().rfind(|notice| !matches!(notice, Notice::Resume { .. })).map(Notice::epoch)
}

impl Controller {
    /// For the records that have just been committed.
    pub(super) fn queue_pushes(&mut self, after: Epoch) {
        let (mut to_answer, mut resumed) = (Serials::default(), Serials::default());
        for filed in self.state.ledger.recent_after(after) {
            let is_resume = matches!(filed.record.event, Event::Resume { .. });
            let owed = if is_resume { &mut resumed } else { &mut to_answer };
            for scope in filed.scopes() {
                *owed |= &self.state.roster.concerned_by(scope);
                *owed |= &self.state.roster.filed_under(scope);
            }
        }
        let (pushes, here) = (&mut self.pushes, self.sessions.subscribed());
        let free = &pushes.answered.admit(&(&to_answer & here))
            | &pushes.resumes.admit(&(&resumed & here));
        pushes.ready.extend(free.iter());
    }

    /// Each push is made only when it is polled, so that the first of thousands is on its way before
    /// the last has been worked out.
    pub(super) fn next_push(&mut self, now: BootTime) -> Option<Output> {
        loop {
            let serial = self.pushes.next(now)?;
            let found = self.sessions.subscriber(serial).zip(self.state.roster.get(serial));
            let Some(((connection, session), entry)) = found else {
                self.pushes.on_sent_all(serial);
                continue;
            };
            if session.is_catching_up {
                continue;
            }
            let subscription = session.subscription.as_mut().expect("it is the subscriber");
            let after = subscription.sent_through;
            let frame = self.state.frame(session.peer, &entry.spec, after, self.config.slice);
            if frame.is_full {
                let (id, spec) = (subscription.entry, entry.spec.clone());
                return self.catch_up(connection, id, spec, after);
            }
            // It has been told already, or the record is not one that it may be told.
            if frame.notices.is_empty() {
                self.pushes.on_sent_all(serial);
                continue;
            }
            subscription.sent_through = frame.through;
            subscription.to_answer =
                last_to_answer(&frame.notices).unwrap_or(subscription.to_answer);
            let entry = subscription.entry;
            let update =
                Update { head: self.head(), after, through: frame.through, records: frame.notices };
            return Some(Output::Send(connection, ToWorker::Push { entry, update }));
        }
    }
}
