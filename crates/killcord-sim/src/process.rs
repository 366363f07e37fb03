//! A worker's process: the shipped machine, its clock, and the work that it does.

use std::time::Duration;

use killcord_proto::base::format::Understands;
use killcord_proto::base::grant::Grant;
use killcord_proto::base::ids::{Digest, WorkerId};
use killcord_proto::base::mode::Mode;
use killcord_proto::base::spec::Spec;
use killcord_proto::base::time::BootTime;
use killcord_proto::tree::control::TreeControl;
use killcord_proto::tree::pod::{PodControl, Standing};
use killcord_proto::tree::switch::{Goal, Switch};
use killcord_proto::worker::bundle::Bundle;
use killcord_proto::worker::{ActionId, Place as EntryPlace, Worker};

use crate::event::{Event, Link};
use crate::oracle::Origin;
use crate::store::ADMIN;

/// A machine's boot clock, against true time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Clock {
    pub percent: u64,
    pub booted_ago: Duration,
}

impl Clock {
    pub const TRUE: Self = Self { percent: 100, booted_ago: Duration::from_secs(1) };
    pub fn read(self, true_time: Duration) -> BootTime {
        BootTime::default()
            + self.booted_ago
            + Duration::from_nanos(true_time.as_nanos() as u64 * self.percent / 100)
    }

    /// The true time at which it will first show `reading`.
    pub fn when(self, reading: BootTime) -> Option<Duration> {
        let since_start = reading.since(BootTime::default() + self.booted_ago).as_nanos();
        (reading != BootTime::NEVER)
            .then(|| Duration::from_nanos((since_start * 100).div_ceil(self.percent.into()) as u64))
    }
}

/// A grant, beside what the oracle knows of where it came from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Held {
    pub grant: Grant,
    pub origin: Origin,
    /// The generation at which it last passed, as the shipped guard remembers it.
    pub passed_at: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Action {
    pub id: ActionId,
    pub held: Held,
    pub place: Place,
}

/// Where an action's work is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Here,
    /// A gateway holds it still.
    Frozen,
    /// It may be handed over once that renewal has been served.
    Declared(u64),
    /// In another system, where it outlives its process.
    Elsewhere,
}

/// A supervised tree. It obeys its switch at once, and the supervisor hears of that later.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tree {
    pub action: ActionId,
    pub held: Held,
    /// None once the supervisor has heard that the tree is empty.
    pub control: Option<TreeControl>,
    pub switch: Switch,
    pub orders_taken: u64,
    pub reported: (Goal, u64),
}

impl Tree {
    pub fn is_acting(&self) -> bool {
        matches!(self.switch.goal(), Goal::Running | Goal::Terminating)
    }
}

/// A pod's cgroup, and its part of the agent. The cgroup obeys at once, and the agent hears of that later.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pod {
    pub control: PodControl,
    /// What the keeper and the next agent would find.
    pub saved: (Standing, EntryPlace),
    pub is_thawed: bool,
    /// Where its own processes came from, while it has any.
    pub work: Option<Origin>,
    pub is_gone: bool,
    /// Its namespace is no longer guarded.
    pub is_unlabelled: bool,
    pub restarts: u32,
    /// Only the node's first pod has it.
    pub bundle: Option<Bundle>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// A gateway is one too, whose spec says so.
    Library,
    Supervisor,
    /// A library inside the tree of that process.
    Nested(usize),
    /// A pod on the node whose first pod is that process. All of them use that one's connection.
    Pod(usize),
}

/// How to start a process.
#[derive(Clone, Debug)]
pub struct Start {
    pub spec: Spec,
    pub role: Role,
    pub clock: Clock,
    pub secret: Digest,
    pub understands: Understands,
}

impl From<Spec> for Start {
    fn from(spec: Spec) -> Self {
        let (role, understands) = (Role::Library, Understands::ALL);
        Self { spec, role, clock: Clock::TRUE, secret: *ADMIN, understands }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Process {
    pub machine: Worker,
    pub role: Role,
    pub clock: Clock,
    pub secret: Digest,
    /// What its renewals are made to say, since the shipped guard understands everything.
    pub understands: Understands,
    pub alive: bool,
    /// It is in a tree that is frozen, and what arrives for it waits in `unread`.
    pub frozen: bool,
    pub unread: Vec<Event>,
    pub link: Option<Link>,
    pub dials: u32,
    /// The ids under which it has made itself known to its supervisor.
    pub introduced: Vec<WorkerId>,
    pub grants: Vec<Held>,
    pub actions: Vec<Action>,
    pub tree: Option<Tree>,
    pub pod: Option<Pod>,
}

impl Process {
    pub fn mode(&self) -> Mode {
        self.machine.spec().mode
    }

    pub fn can_run(&self) -> bool {
        self.alive && !self.frozen
    }

    /// Where the work in this process and its tree came from. What is frozen is running too, though
    /// a pause asks no more of it.
    pub fn running_here(&self, frozen_too: bool) -> impl Iterator<Item = &Origin> {
        let action_counts = move |action: &&Action| {
            self.alive && (frozen_too || !(self.frozen || action.place == Place::Frozen))
        };
        let tree_counts = move |tree: &&Tree| {
            tree.is_acting() || (frozen_too && tree.switch.goal() == Goal::Frozen)
        };
        let actions = self.actions.iter().filter(action_counts).map(|action| &action.held.origin);
        let pods = self.pod.iter().filter(move |pod| frozen_too || pod.is_thawed);
        actions
            .chain(self.tree.iter().filter(tree_counts).map(|tree| &tree.held.origin))
            .chain(pods.flat_map(|pod| &pod.work))
    }

    pub fn running_elsewhere(&self) -> impl Iterator<Item = &Origin> {
        let elsewhere = self.actions.iter().filter(|action| action.place == Place::Elsewhere);
        elsewhere.map(|action| &action.held.origin)
    }
}
