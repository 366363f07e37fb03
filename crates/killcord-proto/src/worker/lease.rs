//! Rule 2, at the worker: cached authority runs out.
//!
//! The worker numbers each renewal and notes when it asked. The reply to that number gives a lease
//! that counts from then, so a reply that is late or doubled buys no time.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::ids::Epoch;
use crate::base::refusal::Refusal;
use crate::base::time::{BootTime, millis};

/// Replies to older renewals than this are ignored; they would be past use.
const REMEMBERED_RENEWALS: usize = 16;

/// A renewal that has been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Asked {
    pub number: u64,
    at: BootTime,
    /// The newest epoch known when asking. No lease is taken from a lower one.
    pub seen: Epoch,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Lease {
    length: Duration,
    /// None before the first lease, and after one is dropped.
    end: Option<BootTime>,
    unanswered: BTreeMap<u64, Asked>,
    last_asked: u64,
    /// The highest number whose reply left the view complete.
    last_served: u64,
    /// For metrics: what was left of the old lease when the last one arrived.
    margin_ms: Option<u64>,
}

impl Lease {
    pub fn new(length: Duration) -> Self {
        let unanswered = BTreeMap::new();
        Self { length, end: None, unanswered, last_asked: 0, last_served: 0, margin_ms: None }
    }

    /// Returns the end of the lease, if that is still to come.
    pub fn check(&self, now: BootTime) -> Result<BootTime, Refusal> {
        match self.end {
            Some(end) if now < end => Ok(end),
            Some(end) => Err(Refusal::Lapsed { overdue: now.since(end) }),
            None => Err(Refusal::unconfirmed()),
        }
    }

    pub fn end(&self) -> Option<BootTime> {
        self.end
    }

    /// Zero without a live lease.
    pub fn left(&self, now: BootTime) -> Duration {
        self.end.map_or(Duration::ZERO, |end| end.since(now))
    }

    /// Notes a renewal that is about to be sent, and returns its number.
    pub fn ask(&mut self, seen: Epoch, now: BootTime) -> u64 {
        self.last_asked += 1;
        let number = self.last_asked;
        self.unanswered.insert(number, Asked { number, at: now, seen });
        if self.unanswered.len() > REMEMBERED_RENEWALS {
            self.unanswered.pop_first();
        }
        number
    }

    /// Rule 4: each number is good for one reply, so a doubled reply changes nothing.
    pub fn take_reply(&mut self, number: u64) -> Option<Asked> {
        self.unanswered.remove(&number)
    }

    /// Call it only once the view is complete through the reply's epoch.
    pub fn extend(&mut self, asked: Asked, now: BootTime) {
        self.margin_ms = self.end.map(|end| millis(end.since(now)));
        // Counts from when we asked, so a slow reply can only shorten the lease.
        self.end = self.end.max(Some(asked.at + self.length));
    }

    pub fn skip_to(&mut self, number: u64) {
        self.last_asked = self.last_asked.max(number);
    }

    pub fn give_up(&mut self) {
        self.end = None;
    }

    /// For a worker that joins under a new id, to which the old replies are not addressed.
    pub fn forget_renewals(&mut self) {
        self.unanswered.clear();
    }

    pub fn note_served(&mut self, number: u64) {
        self.last_served = self.last_served.max(number);
    }

    pub fn last_asked(&self) -> u64 {
        self.last_asked
    }

    pub fn awaits_last_reply(&self) -> bool {
        self.unanswered.contains_key(&self.last_asked)
    }

    pub fn last_served(&self) -> u64 {
        self.last_served
    }

    /// When the worker sent the first renewal after `number` that has had no reply.
    pub fn next_unanswered(&self, number: u64) -> Option<BootTime> {
        self.unanswered.range(number..).next().map(|(_, later)| later.at)
    }

    pub fn take_margin_ms(&mut self) -> Option<u64> {
        self.margin_ms.take()
    }
}
