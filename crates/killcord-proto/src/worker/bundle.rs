//! One connection for many workers, which renew together.
//!
//! Each still believes that it has a connection to itself, and is leased and refused by itself. So a
//! worker that hangs up only rests for a while, and the real connection goes when it serves nobody.

use std::collections::BTreeMap;
use std::time::Duration;

use super::link::{Due, Link};
use super::{Output as Wish, Worker};
use crate::base::ids::WorkerId;
use crate::base::limits;
use crate::base::problem::Code;
use crate::base::time::BootTime;
use crate::wire::{ToController, ToWorker};

/// A controller gives no reply for an entry that the token does not speak for.
const TRIES_PER_GOODBYE: u32 = 600;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// Connect to the next controller, then call `on_connected` or `on_disconnected`.
    Dial,
    /// Drop the connection, or the attempt at one.
    HangUp,
    Send(Vec<ToController>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Bundle {
    link: Link,
    is_idle: bool,
    must_move: bool,
    /// The goodbyes that it owes for other processes, with how often each has been sent.
    goodbyes: BTreeMap<WorkerId, u32>,
}

impl Bundle {
    /// `spread` is random.
    pub fn new(lease: Duration, spread: u8) -> Self {
        let link = Link::new(lease, spread);
        Self { link, is_idle: true, must_move: false, goodbyes: BTreeMap::new() }
    }

    /// Says goodbye for a guard whose container has been seen to end.
    pub fn on_guard_ended(&mut self, entry: WorkerId) {
        if self.goodbyes.len() < limits::REMEMBERED_GOODBYES {
            self.goodbyes.insert(entry, 0);
            self.link.ask_now();
        }
    }

    pub fn owed_goodbyes(&self) -> impl Iterator<Item = WorkerId> {
        self.goodbyes.keys().copied()
    }

    pub fn on_connected(&mut self, workers: &mut [&mut Worker], now: BootTime) {
        self.link.up(0, now);
        workers.iter_mut().for_each(|worker| worker.on_connected(now));
    }

    pub fn on_disconnected(&mut self, workers: &mut [&mut Worker], now: BootTime) {
        self.must_move = false;
        self.link.down(now, least_left(workers, now));
        workers.iter_mut().for_each(|worker| worker.on_disconnected(now));
    }

    /// The caller then gives the message to the worker that it names.
    pub fn on_message(&mut self, message: &ToWorker) {
        match message {
            ToWorker::Lease { .. } => self.link.succeeded(),
            ToWorker::Farewell { entry } => _ = self.goodbyes.remove(entry),
            ToWorker::Refused { error, .. } => match error.code {
                Code::Unavailable => return self.must_move = true,
                // It may be about that worker alone. If it is not, nothing else counts as a reply.
                Code::OtherLedger | Code::Unknown => return,
                _ => {}
            },
            _ => return,
        }
        self.link.replied(None);
    }

    /// The workers have times of their own besides.
    pub fn wake_at(&self) -> BootTime {
        if self.is_idle { BootTime::NEVER } else { self.link.wake_at() }
    }

    pub fn poll(&mut self, workers: &mut [&mut Worker], now: BootTime) -> Option<Output> {
        let is_idle = self.goodbyes.is_empty() && workers.iter().all(|worker| worker.has_left());
        let was_idle = std::mem::replace(&mut self.is_idle, is_idle);
        if is_idle && was_idle {
            return None;
        }
        let mut messages = Vec::new();
        match if is_idle || self.must_move { Some(Due::GiveUp) } else { self.link.due(now) } {
            Some(Due::Dial) => {
                self.link.dialling(now, least_left(workers, now));
                return Some(Output::Dial);
            }
            Some(Due::GiveUp) => {
                self.on_disconnected(workers, now);
                return Some(Output::HangUp);
            }
            Some(Due::Ask) => {
                self.link.asked(now, !least_left(workers, now).is_zero());
                workers.iter_mut().for_each(|worker| _ = worker.renew_now());
                messages = self.next_goodbyes();
            }
            None => {}
        }
        for worker in workers {
            while let Some(wish) = worker.poll(now) {
                match wish {
                    Wish::Dial if self.link.is_up() => worker.on_connected(now),
                    Wish::Send(message) => messages.push(message),
                    Wish::Dial | Wish::HangUp | Wish::Log(_) => {}
                }
            }
        }
        (!messages.is_empty()).then_some(Output::Send(messages))
    }

    /// Those that have been tried least go first, so that none keeps another waiting.
    fn next_goodbyes(&mut self) -> Vec<ToController> {
        self.goodbyes.retain(|_, tries| *tries < TRIES_PER_GOODBYE);
        let mut owed: Vec<_> = self.goodbyes.iter_mut().collect();
        owed.sort_by_key(|(_, tries)| **tries);
        let mut goodbyes = Vec::new();
        for (&entry, tries) in owed.into_iter().take(limits::QUEUED_PER_CONNECTION) {
            *tries += 1;
            goodbyes.push(ToController::Goodbye { entry, witnessed: true });
        }
        goodbyes
    }
}

/// What is left of the live lease that ends first, or zero if there is none to save.
fn least_left(workers: &[&mut Worker], now: BootTime) -> Duration {
    let left = workers.iter().map(|worker| worker.lease.left(now));
    left.filter(|left| !left.is_zero()).min().unwrap_or_default()
}
