//! Workers, controllers and a store, and what each does with an event. It has no schedule: whatever
//! is sent lands in [`World::sent`], for the caller to deliver, delay, repeat or lose.

mod controllers;
mod pods;
mod processes;
mod storage;
mod trees;
mod work;

use std::time::Duration;

use killcord_proto::base::mode::Mode;
use killcord_proto::base::problem::Problem;
use killcord_proto::controller::{Command, Config, Outcome};
use killcord_proto::store::rows::Snapshot;

pub use self::controllers::Node;
use crate::event::{Event, Party};
use crate::oracle::{Judged, Oracle};
use crate::process::Process;
use crate::store::Store;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    pub now: Duration,
    pub store: Store,
    pub controllers: Vec<Node>,
    pub processes: Vec<Process>,
    pub oracle: Oracle,
    pub sent: Vec<Event>,
    /// What operators have been told, for the caller to take.
    pub responses: Vec<(Command, Result<Outcome, Problem>)>,
    config: Config,
}

impl World {
    pub fn new(config: Config, rows: Snapshot) -> Self {
        let store = Store::new(rows);
        Self {
            now: Duration::ZERO,
            oracle: Oracle::new(&store),
            store,
            controllers: Vec::new(),
            processes: Vec::new(),
            sent: Vec::new(),
            responses: Vec::new(),
            config,
        }
    }

    /// The true time at which a party next wants to run.
    pub fn wake_at(&self, party: Party) -> Option<Duration> {
        match party {
            Party::Process(index) if self.is_pod(index) => self.agent_wakes_at(index),
            Party::Keeper(index) if self.is_pod(index) => self.pods_keeper_wakes_at(index),
            Party::Process(index) => {
                let process = Some(&self.processes[index]).filter(|process| process.can_run())?;
                if !process.unread.is_empty() {
                    return Some(self.now);
                }
                process.clock.when(process.machine.wake_at())
            }
            Party::Keeper(index) => {
                let process = &self.processes[index];
                process.clock.when(process.tree.as_ref()?.switch.wake_at())
            }
            Party::Controller(index) => {
                let node = &self.controllers[index];
                node.clock.when(node.machine.as_ref()?.wake_at())
            }
            Party::Store | Party::Operator => None,
        }
    }

    /// What an honest admin says at a recovery.
    pub fn has_had_fail_open(&self) -> bool {
        self.processes.iter().any(|process| process.mode() == Mode::FailOpen)
    }

    pub fn wake(&mut self, party: Party) -> Judged {
        match party {
            Party::Process(index) => self.run_process(index),
            Party::Keeper(index) if self.is_pod(index) => self.run_pods_keeper(index),
            Party::Keeper(index) => self.run_keeper(index),
            Party::Controller(index) => self.run_controller(index),
            Party::Store | Party::Operator => Ok(()),
        }
    }

    pub fn deliver(&mut self, event: Event) -> Judged {
        let (_, to) = event.route();
        match to {
            Party::Process(index) => {
                let reader = self.agent_of(index).unwrap_or(index);
                self.processes[reader].unread.push(event);
            }
            Party::Keeper(index) => self.deliver_to_keeper(index, event),
            Party::Controller(index) => self.deliver_to_controller(index, event),
            Party::Store | Party::Operator => self.deliver_to_store(event)?,
        }
        self.wake(to)
    }
}
