//! A queue of commands in which no flood can keep other commands waiting, or outrun the fleet.
//!
//! Like commands share a lane, and the lanes take turns. The queue as a whole is paced by how many
//! workers each command will have to be pushed to.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::Duration;

use super::Config;
use super::commands::{Command, Request, Target};
use super::shares::Pace;
use super::writer::Queued;
use crate::base::ids::Digest;
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::restriction::Restriction;
use crate::base::scope::Scope;
use crate::base::set::Serials;
use crate::base::time::BootTime;
use crate::store::roster::Roster;
use crate::store::state::State;

/// Twice what it costs to tell one worker of one record, among others in a frame. Without that margin,
/// workers that had once fallen behind a flood would never catch up with it.
const PER_NOTICE: Duration = Duration::from_micros(5);
/// A record counts once more for each of this many bytes in its scope and its reason.
const BYTES_PER_NOTICE: usize = 256;
/// And a resume for each of this many epochs that it lifts.
const LIFTS_PER_NOTICE: usize = 25;
/// A worker that has just died keeps its verdicts waiting, and so out of the archives, for a lease.
/// With more slices than this in memory, each command costs at least [`PER_RECORD_IN_MEMORY`].
const MOST_SLICES_IN_MEMORY: usize = 64;
const PER_RECORD_IN_MEMORY: Duration = Duration::from_millis(1);
/// A sender is told to retry, rather than left to time out with its command still queued.
const LONGEST_BACKLOG: Duration = Duration::from_millis(2500);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Lane {
    /// The number of digits in the count of workers that its scope covers.
    breadth: u32,
    depth: usize,
    first_segment: String,
    credential: Digest,
}

impl Lane {
    /// With the time that the command takes from the queue's pace.
    pub fn of(request: &Request, state: &State, config: &Config) -> (Self, Duration) {
        let roster = &state.roster;
        let (scope, told) = match &request.command {
            Command::Restrict { target: Target::Scope(scope), .. } | Command::Drill { scope } => {
                (scope.clone(), roster.concerned_by(scope))
            }
            Command::Restrict { target: Target::Worker(name), .. } => {
                let scope = Scope::of_worker(name);
                (scope.clone(), roster.filed_under(&scope))
            }
            _ => (Scope::root(), Serials::default()),
        };
        let notices = (&told - roster.lost()).len()
            * (1 + (scope.as_str().len() + request.reason.len()) / BYTES_PER_NOTICE);
        let lane = Self {
            breadth: roster.count_within(&scope).checked_ilog10().map_or(0, |log| log + 1),
            depth: scope.covering().count(),
            first_segment: scope.covering().nth(1).unwrap_or_default().into(),
            credential: request.credential,
        };
        let is_piling_up = state.is_compact()
            && state.ledger.recent().len() > MOST_SLICES_IN_MEMORY * config.slice;
        let least = if is_piling_up { PER_RECORD_IN_MEMORY } else { Duration::ZERO };
        (lane, least.max(PER_NOTICE * notices as u32))
    }
}

/// Whom a resume concerns is known only once the records that it lifts have been read.
pub(super) fn cost_of_resume(lifts: &[Arc<Restriction>], roster: &Roster) -> Duration {
    let mut told = Serials::default();
    lifts.iter().for_each(|lifted| told |= &roster.concerned_by(&lifted.scope));
    PER_NOTICE * ((&told - roster.lost()).len() * (1 + lifts.len() / LIFTS_PER_NOTICE)) as u32
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Lanes {
    /// None is empty.
    lanes: BTreeMap<Lane, VecDeque<Queued>>,
    last_served: Option<Lane>,
    len: usize,
    pub pace: Pace<250>,
}

impl Lanes {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// A full queue still takes the first command of a lane, as far as a second limit.
    pub fn require_room(&self, queued: &Queued) -> Result<(), Problem> {
        let in_lane = self.lanes.get(&queued.lane).map_or(0, VecDeque::len);
        let most = if in_lane == 0 { 2 * limits::QUEUED_COMMANDS } else { limits::QUEUED_COMMANDS };
        let waiting = if self.len >= most {
            self.len
        } else if queued.cost * in_lane as u32 > LONGEST_BACKLOG {
            in_lane
        } else {
            return Ok(());
        };
        Err(Code::Limit.because(format!(
            "{waiting} commands are already waiting for the store; this one was not taken, so send it again"
        )))
    }

    pub fn push_back(&mut self, queued: Queued) {
        self.len += 1;
        self.lanes.entry(queued.lane.clone()).or_default().push_back(queued);
    }

    pub fn push_front(&mut self, queued: Queued) {
        self.len += 1;
        self.lanes.entry(queued.lane.clone()).or_default().push_front(queued);
    }

    /// The command whose turn is next.
    pub fn peek(&self) -> Option<&Queued> {
        let after = self.last_served.as_ref().map_or(Unbounded, Excluded);
        let next = self.lanes.range((after, Unbounded)).next();
        next.or_else(|| self.lanes.first_key_value())?.1.front()
    }

    pub fn pop(&mut self) -> Option<Queued> {
        let key = self.peek()?.lane.clone();
        let lane = self.lanes.get_mut(&key)?;
        let queued = lane.pop_front();
        if lane.is_empty() {
            self.lanes.remove(&key);
        }
        self.len -= 1;
        self.last_served = (self.len > 0).then_some(key);
        queued
    }

    pub fn ready_at(&self) -> BootTime {
        if self.is_empty() { BootTime::NEVER } else { self.pace.free_at() }
    }
}
