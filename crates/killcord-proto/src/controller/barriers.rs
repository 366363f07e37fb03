//! Rule 2, at the controller: a renewal waits for a barrier that began after it arrived, and then
//! for the state to catch up with what that barrier saw.

use std::collections::VecDeque;
use std::ops::Deref;
use std::time::Duration;

use super::RequestId;
use super::workers::PendingRenewal;
use super::writer::Queued;
use crate::base::ids::Revision;
use crate::base::time::BootTime;

/// A barrier sent to a paused leader can hang for seconds, while a later one gets through.
const OVERLAP_AFTER: Duration = Duration::from_millis(300);

/// Barriers are numbered in the order in which they begin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BarrierId(u64);

/// The controller's state holds all that was committed before this arrived. Only
/// [`Barriers::release`] can make one, and no lease is given without one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fresh<T>(T);

impl<T> Deref for Fresh<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Waiter {
    Renewal(PendingRenewal),
    /// Its answer needs no write, so nothing else shows that the state was current.
    Command(Box<Queued>),
    Reader(RequestId),
}

pub(super) enum Released {
    Renewal(Fresh<PendingRenewal>),
    Command(Box<Queued>),
    Reader(RequestId),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Barriers {
    newest: BarrierId,
    newest_in_flight_since: Option<BootTime>,
    /// Each with the first barrier that may release it.
    waiting: VecDeque<(BarrierId, Waiter)>,
    /// Each with the revision that its barrier saw.
    passed: VecDeque<(Revision, Waiter)>,
}

impl Barriers {
    pub fn wait(&mut self, waiter: Waiter) {
        // A barrier already under way may have read the store before this arrived.
        self.waiting.push_back((BarrierId(self.newest.0 + 1), waiter));
    }

    pub fn wake_at(&self) -> BootTime {
        if self.waiting.is_empty() {
            return BootTime::NEVER;
        }
        self.newest_in_flight_since.map_or(BootTime::AT_ONCE, |began| began + OVERLAP_AFTER)
    }

    pub fn begin_if_due(&mut self, now: BootTime) -> Option<BarrierId> {
        if now < self.wake_at() {
            return None;
        }
        self.newest.0 += 1;
        self.newest_in_flight_since = Some(now);
        Some(self.newest)
    }

    /// Removes the waiters whom this barrier could serve.
    pub fn ended(&mut self, barrier: BarrierId) -> Vec<Waiter> {
        if barrier == self.newest {
            self.newest_in_flight_since = None;
        }
        let served = self.waiting.partition_point(|(first, _)| *first <= barrier);
        self.waiting.drain(..served).map(|(_, waiter)| waiter).collect()
    }

    pub fn succeeded(&mut self, barrier: BarrierId, seen: Revision) {
        for waiter in self.ended(barrier) {
            self.passed.push_back((seen, waiter));
        }
    }

    /// Removes every waiter. Barriers under way then serve nobody.
    pub fn abandon(&mut self) -> Vec<Waiter> {
        let passed = self.passed.drain(..).map(|(_, waiter)| waiter);
        passed.chain(self.waiting.drain(..).map(|(_, waiter)| waiter)).collect()
    }

    /// The next waiter whose barrier saw nothing that a state at this revision lacks.
    pub fn release(&mut self, state: Revision) -> Option<Released> {
        let (_, waiter) = self.passed.pop_front_if(|(seen, _)| *seen <= state)?;
        Some(match waiter {
            Waiter::Renewal(renewal) => Released::Renewal(Fresh(renewal)),
            Waiter::Command(queued) => Released::Command(queued),
            Waiter::Reader(id) => Released::Reader(id),
        })
    }

    pub fn len(&self) -> usize {
        self.waiting.len() + self.passed.len()
    }
}
