//! Everything that can be in flight between two parts of the world.

use std::fmt;
use std::sync::Arc;

use killcord_proto::base::ids::{Digest, Epoch, Revision, WorkerId};
use killcord_proto::controller::{BarrierId, Command, ConnectionId};
use killcord_proto::store::replica::Position;
use killcord_proto::store::rows::{Write, Written};
use killcord_proto::tree::switch::Order;
use killcord_proto::wire::{Notice, ToController, ToWorker, Update};

/// One connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Link {
    pub process: usize,
    pub controller: usize,
    pub number: u32,
}

/// One run of a controller, from a start to a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Life {
    pub controller: usize,
    pub starts: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    /// With the hash of the secret that it presents.
    Dial(Link, Digest),
    Accepted(Link),
    ToController(Link, ToController),
    /// From a node's agent, for its pods.
    Bundle(Link, Vec<ToController>),
    ToWorker(Link, ToWorker),
    WorkerHungUp(Link),
    ControllerHungUp(Link),
    /// Without a sender, it is one whose outcome was reported as unknown.
    Write(Option<Life>, Position, Arc<Write>),
    Written(Life, Written),
    /// With where the controller was when it began.
    Barrier(Life, BarrierId, Position),
    BarrierEnded(Life, BarrierId, Result<Revision, String>),
    /// The frames of a long view have all been handed to the network, and reached this epoch.
    CaughtUp(Life, ConnectionId, Epoch),
    /// The controller's watch delivers all that it has followed, up to this count.
    Follow(usize, u64),
    Command(usize, Digest, Command),
    /// An operator asks a controller for this verdict.
    Ask(usize, Epoch),
    Order(usize, u64, Order),
    /// A keeper's word to its supervisor: frozen as of that order, or else empty.
    Report(usize, Option<u64>),
    /// The kernel tells an agent to look at this pod's cgroup.
    CgroupChanged(usize),
    /// The kernel's word to a supervisor: the guard with this id has ended.
    Exited(usize, WorkerId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Party {
    Process(usize),
    Keeper(usize),
    Controller(usize),
    Store,
    Operator,
}

impl Event {
    /// Who sent it, and who it is for.
    pub fn route(&self) -> (Party, Party) {
        use Party::{Controller, Keeper, Operator, Process, Store};
        match *self {
            Self::Dial(link, _)
            | Self::ToController(link, _)
            | Self::Bundle(link, _)
            | Self::WorkerHungUp(link) => (Process(link.process), Controller(link.controller)),
            Self::Accepted(link) | Self::ToWorker(link, _) | Self::ControllerHungUp(link) => {
                (Controller(link.controller), Process(link.process))
            }
            Self::Write(None, ..) => (Store, Store),
            Self::Write(Some(life), ..) | Self::Barrier(life, ..) => {
                (Controller(life.controller), Store)
            }
            Self::Written(life, _) | Self::BarrierEnded(life, ..) | Self::CaughtUp(life, ..) => {
                (Store, Controller(life.controller))
            }
            Self::Follow(controller, _) => (Store, Controller(controller)),
            Self::Command(controller, ..) | Self::Ask(controller, _) => {
                (Operator, Controller(controller))
            }
            Self::Order(process, ..) => (Process(process), Keeper(process)),
            Self::Report(process, _) | Self::Exited(process, _) | Self::CgroupChanged(process) => {
                (Keeper(process), Process(process))
            }
        }
    }
}

impl fmt::Display for Party {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process(index) => write!(f, "worker {index}"),
            Self::Keeper(index) => write!(f, "keeper {index}"),
            Self::Controller(index) => write!(f, "controller {index}"),
            Self::Store => f.write_str("store"),
            Self::Operator => f.write_str("operator"),
        }
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (from, to) = self.route();
        let span = |update: &Update| {
            let records: Vec<_> =
                update.records.iter().map(Notice::epoch).map(|epoch| epoch.0).collect();
            format!("epochs {}..{} holding {records:?}", update.after, update.through)
        };
        let what = match self {
            Self::Dial(..) => "dial".into(),
            Self::Accepted(_) => "accepted".into(),
            Self::WorkerHungUp(_) | Self::ControllerHungUp(_) => "hung up".into(),
            Self::ToController(_, ToController::Renew(renewal)) => {
                let verb = if renewal.join.is_some() { "join" } else { "renew" };
                format!(
                    "{verb} {:?} number {}, at epoch {}",
                    renewal.entry, renewal.number, renewal.have
                )
            }
            Self::ToController(_, ToController::Answer { answer, .. }) => {
                format!("applied {}, draining {:?}", answer.applied, answer.draining)
            }
            Self::ToController(_, ToController::Statement { statement, .. }) => {
                format!("{statement:?}")
            }
            Self::ToController(_, goodbye) => format!("{goodbye:?}"),
            Self::Bundle(link, messages) => {
                let each =
                    messages.iter().map(|it| Self::ToController(*link, it.clone()).to_string());
                format!("a bundle of [{}]", each.collect::<Vec<_>>().join("; "))
            }
            Self::CgroupChanged(_) => "its cgroup has changed".into(),
            Self::ToWorker(_, ToWorker::Lease { number, update, .. }) => {
                format!("lease {number}, {}", span(update))
            }
            Self::ToWorker(_, ToWorker::Push { update, .. }) => format!("push {}", span(update)),
            Self::ToWorker(_, ToWorker::Refused { number, error, .. }) => {
                format!("refused {number}: {error}")
            }
            Self::ToWorker(_, other) => format!("{other:?}"),
            Self::Write(_, _, write) => {
                format!("write {}: {}", write.revision, crate::store::describe(write))
            }
            Self::Written(_, outcome) => format!("{outcome:?}"),
            Self::Barrier(_, id, _) => format!("{id:?}"),
            Self::BarrierEnded(_, id, seen) => format!("{id:?} saw {seen:?}"),
            Self::CaughtUp(_, id, through) => format!("{id:?} was sent all through {through}"),
            Self::Follow(_, count) => format!("followed {count}"),
            Self::Exited(_, entry) => format!("{entry:?} has exited"),
            Self::Command(_, _, command) => format!("{command:?}"),
            Self::Ask(_, epoch) => format!("what is the verdict of {epoch}?"),
            Self::Order(_, _, order) => format!("{order:?}"),
            Self::Report(_, frozen) => frozen.map_or("empty", |_| "frozen").into(),
        };
        write!(f, "{from} -> {to}: {what}")
    }
}
