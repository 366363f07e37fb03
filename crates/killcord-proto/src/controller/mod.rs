//! The controller's state machine.
//!
//! Tell it what happened through an `on_` method, then call [`Controller::poll`] until that returns
//! nothing, and again at [`Controller::wake_at`]. It keeps no state of its own that matters: all that
//! it reports comes from committed writes, so any number of controllers can share one store.
//!
//! A renewal goes through `workers`, `barriers`, `admission` and `renewals`. A stop goes through
//! `writer`, `commands`, `writing` and `pushes`, and its answers go to `judge`.
//!
//! No call does more than a slice of any work, so that renewals are never kept waiting. What takes
//! longer is done in several writes, or on a copy of the state: see [`Moment`] and [`CatchUp`].

pub mod activity;
mod admission;
mod archiver;
mod barriers;
mod budgets;
mod catch_up;
mod commands;
mod contributors;
mod deadlines;
mod departures;
mod draft;
mod entry_expiry;
mod judge;
mod lanes;
pub mod notifications;
mod pushes;
mod reader;
mod renewals;
mod roster_requests;
mod secret_expiry;
mod sessions;
mod shares;
mod timers;
mod workers;
mod writer;
mod writing;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use self::barriers::BarrierId;
use self::barriers::{Barriers, Released, Waiter};
pub use self::catch_up::{CatchUp, SharedFrames};
pub use self::commands::{Command, NewToken, Outcome, Request, Target, Terms};
use self::contributors::Contributors;
use self::pushes::Pushes;
pub use self::reader::{Moment, Reader};
pub use self::sessions::ConnectionId;
use self::sessions::Sessions;
use self::writer::{Origin, Writer};
use crate::base::head::Head;
use crate::base::ids::{Epoch, Revision};
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::time::{BootTime, Now};
use crate::store::damage::Damage;
use crate::store::record::Record;
use crate::store::rows::Write;
use crate::store::state::State;
use crate::wire::ToWorker;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// The most that a worker's lease and grace may add up to.
    pub max_lease: Duration,
    pub forget_after: Duration,
    pub entries_per_token: usize,
    /// How many commands go in a write, and how many records in a frame or an archive. Only tests
    /// change it, to reach those limits with a few records.
    pub slice: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_lease: Duration::from_secs(60),
            forget_after: Duration::from_secs(3600),
            entries_per_token: limits::DEFAULT_ENTRIES_PER_TOKEN,
            slice: limits::NOTICES_PER_FRAME,
        }
    }
}

/// Chosen by the caller, and never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Send(ConnectionId, ToWorker),
    Close(ConnectionId),
    /// Send its frames as the worker reads them, then call [`Controller::on_caught_up`].
    CatchUp(Box<CatchUp>),
    /// Make this write, then call [`Controller::on_write_ended`]. One is in flight at a time.
    Write(Arc<Write>),
    /// Begin a barrier now, then call [`Controller::on_barrier_ended`].
    Barrier(BarrierId),
    Respond(RequestId, Result<Outcome, Problem>),
    /// For those who follow the log.
    Appended(Arc<Record>),
    /// For those who wait on this verdict.
    VerdictChanged(Epoch),
    /// For those who wait on any: a late proof does not say which it raises.
    AnyVerdictChanged,
    /// For the log: why this controller has stopped serving.
    Damaged(Damage),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Controller {
    config: Config,
    /// Changed only by a committed write.
    state: State,
    /// Set by a committed write that could not be applied. Until a reload, the state is out of date
    /// for good, so no barrier passes and nothing is written.
    damage: Option<Damage>,
    /// Signed once for each epoch, and only if somebody is told of it.
    signed_head: Option<Head>,
    /// A signed head that the store lacks, until that fact is stored.
    unsaved_halt: Option<Head>,

    sessions: Sessions,
    pushes: Pushes,
    barriers: Barriers,
    writer: Writer,
    contributors: Contributors,
    outputs: VecDeque<Output>,
}

impl Controller {
    /// Every wait starts afresh from `now`: how long an earlier controller waited is not known.
    pub fn new(config: Config, state: State, now: Now) -> Self {
        Self {
            contributors: Contributors::new(&state, &config, now),
            config,
            state,
            damage: None,
            signed_head: None,
            unsaved_halt: None,
            sessions: Sessions::default(),
            pushes: Pushes::default(),
            barriers: Barriers::default(),
            writer: Writer::default(),
            outputs: VecDeque::new(),
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// A copy of all that queries need. Taking it costs the same whatever the state holds.
    pub fn moment(&self, now: Now) -> Moment {
        let (state, clocks) = (self.state.clone(), self.contributors.judge.clocks.clone());
        let connected = self.sessions.subscribed().clone();
        let clock = self.contributors.deadlines.clock(now.boot);
        Moment {
            state,
            clocks,
            clock,
            connected,
            unavailable_reason: self.unavailable_reason(),
            now,
        }
    }

    /// Why no lease would be given even after a barrier.
    pub fn unavailable_reason(&self) -> Option<Problem> {
        self.damaged().or_else(|| self.state.halted()).or_else(|| self.unsaved())
    }

    fn damaged(&self) -> Option<Problem> {
        let damage = self.damage.as_ref()?;
        Some(Code::Unavailable.because(format!("the stored ledger cannot be used: {damage}")))
    }

    /// An unsaved stop still holds the fleet, and so does an unsaved halt.
    fn unsaved(&self) -> Option<Problem> {
        if self.unsaved_halt.is_some() {
            let why = "history was lost: the store lacks writes that have been seen";
            return Some(Code::Halted.because(why));
        }
        if self.writer.has_unsaved_restriction() {
            let why = "a stop could not be saved, so no lease is given until it is";
            return Some(Code::Unavailable.because(why));
        }
        None
    }

    /// Responds with [`Outcome::Current`] once the state is current, or with why it cannot be.
    pub fn refresh(&mut self, id: RequestId) {
        self.barriers.wait(Waiter::Reader(id));
    }

    /// `seen` is the store's revision as of the barrier, or why there is none.
    pub fn on_barrier_ended(
        &mut self,
        barrier: BarrierId,
        seen: Result<Revision, String>,
        now: Now,
    ) {
        let seen = match self.damaged() {
            Some(problem) => Err(problem),
            None => seen.map_err(|cause| {
                Code::Unavailable.because(format!("the store is unavailable: {cause}"))
            }),
        };
        match seen {
            Ok(revision) => self.barriers.succeeded(barrier, revision),
            Err(problem) => {
                for waiter in self.barriers.ended(barrier) {
                    self.refuse_waiter(waiter, &problem);
                }
            }
        }
        self.serve_released(now.boot);
    }

    fn serve_released(&mut self, now: BootTime) {
        while let Some(released) = self.barriers.release(self.state.revision) {
            match released {
                Released::Renewal(renewal) => self.serve_renewal(renewal, None, now),
                Released::Command(queued) => self.writer.retry_fresh(*queued),
                Released::Reader(id) => self.respond(Origin::Request(id), Ok(Outcome::Current)),
            }
        }
    }

    fn refuse_waiter(&mut self, waiter: Waiter, problem: &Problem) {
        match waiter {
            Waiter::Renewal(pending) => self.refuse_renewal(&pending, problem.clone()),
            Waiter::Command(queued) => self.respond(queued.origin, Err(problem.clone())),
            Waiter::Reader(id) => self.respond(Origin::Request(id), Err(problem.clone())),
        }
    }

    fn respond(&mut self, origin: Origin, result: Result<Outcome, Problem>) {
        if let Origin::Request(id) = origin {
            self.outputs.push_back(Output::Respond(id, result));
        }
    }

    /// Starts over from `state`, as after a restart, but keeps the stops that it has yet to save.
    /// `rolled_back` is whether the store is known to have lost writes that this controller saw.
    ///
    /// Returns the old state, which may take a while to free.
    pub fn on_reload(&mut self, state: State, rolled_back: bool, now: Now) -> State {
        let problem = Code::Unavailable.because("the controller has reloaded its state");
        for waiter in self.barriers.abandon() {
            self.refuse_waiter(waiter, &problem);
        }
        self.outputs.extend(self.sessions.connections().map(Output::Close));

        let head = self.head();
        let lost_history = rolled_back || !state.ledger.contains(head.tip());
        let must_halt = lost_history && !state.accounts_for_loss_of(&head);
        let old = std::mem::replace(self, Self::new(self.config.clone(), state, now));
        self.barriers = old.barriers;
        self.writer = old.writer.after_reload();
        self.outputs = old.outputs;
        self.unsaved_halt = must_halt.then_some(head);
        old.state
    }

    fn head(&mut self) -> Head {
        let (state, tip) = (&self.state, self.state.ledger.tip());
        match self.signed_head {
            Some(head) if head.tip() == tip => head,
            _ => {
                let head = Head::sign(&state.identity.secret_key, state.ledger_id(), tip);
                *self.signed_head.insert(head)
            }
        }
    }

    pub fn wake_at(&self) -> BootTime {
        let push_at = self.pushes.wake_at();
        self.barriers.wake_at().min(self.sessions.silence_at()).min(push_at).min(self.write_at())
    }

    pub fn poll(&mut self, now: Now) -> Option<Output> {
        self.reply_to_repeats(now);
        // Pushes go first: a stop's worker should hear of it before its sender does.
        if let Some(output) = self.next_push(now.boot).or_else(|| self.outputs.pop_front()) {
            return Some(output);
        }
        if now.boot < self.wake_at() {
            return None;
        }
        while let Some(connection) = self.sessions.remove_silent(now.boot) {
            self.outputs.push_back(Output::Close(connection));
        }
        if now.boot >= self.write_at() {
            self.begin_write(now);
        }
        if let Some(barrier) = self.barriers.begin_if_due(now.boot) {
            self.outputs.push_back(Output::Barrier(barrier));
        }
        self.outputs.pop_front()
    }
}
