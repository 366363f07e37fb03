//! What a controller's process does with an event.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::ids::Digest;
use killcord_proto::base::ids::Epoch;
use killcord_proto::base::problem::Problem;
use killcord_proto::base::time::{Now, WallTime};
use killcord_proto::controller::{
    Command, ConnectionId, Controller, Outcome, Output, Request, RequestId, SharedFrames,
};
use killcord_proto::store::replica::{Position, Replica};
use killcord_proto::store::verdict::VerdictState;
use killcord_proto::wire::ToWorker;

use super::World;
use super::storage::Followed;
use crate::event::{Event, Life, Link, Party};
use crate::oracle::{History, Judged};
use crate::process::Clock;

use crate::store::ADMIN;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Pending {
    Command(Digest, Command),
    /// With the most that had been reported when it was asked.
    Ask(Epoch, Option<VerdictState>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub machine: Option<Controller>,
    pub clock: Clock,
    pub wall_ahead: Duration,
    pub(super) starts: u32,
    /// It is at the store's end of the network, and what it follows reaches the machine later.
    pub(super) replica: Replica,
    pub(super) followed: VecDeque<(u64, Followed)>,
    pub(super) last_followed: u64,
    /// Where it had got to, if the store has gone back from there.
    pub(super) lost_position: Option<Position>,
    /// The ids of the stops and pauses whose writes it has said were not confirmed.
    unsaved: BTreeSet<Arc<str>>,
    links: BTreeSet<Link>,
    shared_frames: SharedFrames,
    requests: u64,
    pending: BTreeMap<RequestId, Pending>,
}

fn connection(link: Link) -> ConnectionId {
    ConnectionId::new((link.process as u64) << 32 | u64::from(link.number))
}

fn link(controller: usize, id: ConnectionId) -> Link {
    Link { process: (id.stream >> 32) as usize, controller, number: id.stream as u32 }
}

impl World {
    pub fn add_controller(&mut self, clock: Clock, wall_ahead: Duration) -> Judged {
        self.controllers.push(Node {
            machine: None,
            clock,
            wall_ahead,
            starts: 0,
            replica: Replica::new(self.store.head),
            followed: VecDeque::new(),
            last_followed: 0,
            lost_position: None,
            unsaved: BTreeSet::new(),
            links: BTreeSet::new(),
            shared_frames: SharedFrames::default(),
            requests: 0,
            pending: BTreeMap::new(),
        });
        self.start_controller(self.controllers.len() - 1)
    }

    pub fn time_at(&self, controller: usize) -> Now {
        let node = &self.controllers[controller];
        Now {
            boot: node.clock.read(self.now),
            wall: WallTime::from_unix(self.now + node.wall_ahead),
        }
    }

    pub(super) fn life(&self, controller: usize) -> Life {
        Life { controller, starts: self.controllers[controller].starts }
    }

    pub(super) fn is_living(&self, life: Life) -> bool {
        self.life(life.controller) == life && self.controllers[life.controller].machine.is_some()
    }

    pub fn start_controller(&mut self, index: usize) -> Judged {
        let machine = Controller::new(self.config.clone(), self.load()?, self.time_at(index));
        let node = &mut self.controllers[index];
        (node.machine, node.starts) = (Some(machine), node.starts + 1);
        (node.replica, node.lost_position) = (Replica::new(self.store.head), None);
        self.report_all(index, true)?;
        self.run_controller(index)
    }

    /// An operator looks just before, so that anything reported and not stored shows as a fall.
    pub fn crash_controller(&mut self, index: usize) -> Judged {
        self.report_all(index, false)?;
        let node = &mut self.controllers[index];
        node.machine = None;
        node.pending.clear();
        node.unsaved.clear();
        node.followed.clear();
        self.sent.extend(std::mem::take(&mut node.links).into_iter().map(Event::ControllerHungUp));
        Ok(())
    }

    /// Judges every verdict as this controller shows it.
    pub fn report_all(&mut self, controller: usize, is_current: bool) -> Judged {
        let placed = self.oracle.placed.iter().filter(|(_, placed)| placed.has_verdict);
        let floors: Vec<_> = placed.map(|(epoch, placed)| (*epoch, placed.reported)).collect();
        for (epoch, floor) in floors {
            self.report(controller, epoch, is_current.then_some(floor))?;
        }
        Ok(())
    }

    /// With a `floor`, the controller is current, and so must know the verdict and say no less.
    fn report(&mut self, controller: usize, epoch: Epoch, floor: Option<VerdictState>) -> Judged {
        let Some(machine) = &self.controllers[controller].machine else { return Ok(()) };
        let is_retired = machine.state().ledger_id() != self.store.identity().lineage.ledger;
        if self.oracle.history == History::Lost || is_retired {
            return Ok(());
        }
        let moment = machine.moment(self.time_at(controller));
        match moment.reader(*ADMIN).and_then(|reader| reader.verdict(epoch)) {
            Ok(verdict) => {
                let floor = floor.unwrap_or(VerdictState::Committed);
                self.oracle.reported(&verdict, floor, &self.processes, self.now)
            }
            Err(_) if floor.is_none() => Ok(()),
            Err(problem) => Err(format!("rule 3: controller {controller} says that {problem}")),
        }
    }

    pub(super) fn deliver_to_controller(&mut self, index: usize, event: Event) {
        let (now, this_life) = (self.time_at(index), self.life(index));
        let node = &mut self.controllers[index];
        let Some(machine) = &mut node.machine else {
            if let Event::Dial(link, _) = event {
                self.sent.push(Event::ControllerHungUp(link));
            }
            return;
        };
        node.requests += u64::from(matches!(event, Event::Command(..) | Event::Ask(..)));
        let id = RequestId(node.requests);
        match event {
            Event::Dial(link, secret) => {
                node.links.insert(link);
                machine.on_connected(connection(link), secret, now.boot);
                self.sent.push(Event::Accepted(link));
            }
            Event::ToController(link, message) => {
                machine.on_message(connection(link), message, now.boot)
            }
            Event::Bundle(link, messages) => {
                machine.on_bundle(connection(link), messages, now.boot)
            }
            Event::WorkerHungUp(link) => {
                node.links.remove(&link);
                machine.on_disconnected(connection(link));
            }
            Event::Written(life, outcome) if life == this_life => {
                machine.on_write_ended(outcome, now)
            }
            Event::BarrierEnded(life, barrier, seen) if life == this_life => {
                machine.on_barrier_ended(barrier, seen, now);
            }
            Event::CaughtUp(life, id, through) if life == this_life => {
                machine.on_caught_up(id, through, now.boot);
            }
            Event::Follow(_, through) => {
                while let Some((_, followed)) = node.followed.pop_front_if(|(n, _)| *n <= through) {
                    match followed {
                        Followed::Write(write) => machine.on_committed(&write, now),
                        Followed::Whole { state, rolled_back } => {
                            machine.on_reload(*state, rolled_back, now);
                            node.replica.on_reload_taken();
                        }
                    }
                }
            }
            Event::Command(_, credential, command) => {
                node.pending.insert(id, Pending::Command(credential, command.clone()));
                let is_resume =
                    matches!(command, Command::Resume { .. } | Command::Override { .. });
                let (from, reason) = (String::new(), if is_resume { "mended" } else { "" }.into());
                machine.on_command(id, Request { credential, from, reason, command }, now.boot);
            }
            Event::Ask(_, epoch) => {
                let placed = self.oracle.placed.get(&epoch).filter(|placed| placed.has_verdict);
                let floor = placed.map(|placed| placed.reported);
                node.pending.insert(id, Pending::Ask(epoch, floor));
                machine.refresh(id);
            }
            _ => {}
        }
    }

    /// A controller does its work in slices, and one of those may leave nothing to show.
    pub(super) fn run_controller(&mut self, index: usize) -> Judged {
        for _ in 0..100 {
            self.carry_out_outputs(index)?;
            if self.wake_at(Party::Controller(index)).is_none_or(|due| due > self.now) {
                return Ok(());
            }
        }
        Err(format!("controller {index} is in a busy loop"))
    }

    fn carry_out_outputs(&mut self, index: usize) -> Judged {
        let now = self.time_at(index);
        while let Some(output) =
            self.controllers[index].machine.as_mut().and_then(|machine| machine.poll(now))
        {
            let node = &mut self.controllers[index];
            match output {
                Output::Send(id, message) => self.send_to_worker(index, id, message)?,
                Output::CatchUp(mut frames) => {
                    let id = frames.connection;
                    while let Some(frame) =
                        frames.next_frame(&mut self.controllers[index].shared_frames)
                    {
                        let message =
                            serde_json::from_str(&frame).map_err(|error| error.to_string())?;
                        self.send_to_worker(index, id, message)?;
                    }
                    self.sent.push(Event::CaughtUp(self.life(index), id, frames.through));
                }
                Output::Close(id) => {
                    if let Some(link) = node.links.take(&link(index, id)) {
                        self.sent.push(Event::ControllerHungUp(link));
                    }
                }
                Output::Write(write) => self.send_write(index, write),
                Output::Barrier(id) => self.send_barrier(index, id),
                Output::Respond(id, outcome) => self.respond(index, id, outcome)?,
                Output::VerdictChanged(epoch) => self.report(index, epoch, None)?,
                Output::AnyVerdictChanged => self.report_all(index, false)?,
                Output::Appended(_) => {}
                Output::Damaged(damage) => {
                    return Err(format!(
                        "controller {index} was given a write that it refuses: {damage}"
                    ));
                }
            }
        }
        Ok(())
    }

    fn send_to_worker(&mut self, index: usize, id: ConnectionId, message: ToWorker) -> Judged {
        let (link, node) = (link(index, id), &self.controllers[index]);
        let owner = self.recipient(link.process, &message);
        let process = &self.processes[owner];
        // Another controller may have made the very same writes again.
        let saw_lost_writes = node.lost_position.is_some_and(|it| !self.store.has_been_at(it));
        self.oracle.controller_sent(owner, process, &message, saw_lost_writes)?;
        self.oracle.require_saved(&node.unsaved, &message)?;
        self.sent.push(Event::ToWorker(link, message));
        Ok(())
    }

    fn respond(
        &mut self,
        index: usize,
        id: RequestId,
        outcome: Result<Outcome, Problem>,
    ) -> Judged {
        match self.controllers[index].pending.remove(&id).ok_or("a request was answered twice")? {
            Pending::Ask(epoch, floor)
                if outcome.is_ok() && self.oracle.history == History::Whole =>
            {
                self.report(index, epoch, floor)?
            }
            Pending::Ask(epoch, _) => self.report(index, epoch, None)?,
            Pending::Command(sender, command) => {
                if let Command::Restrict { id, .. } = &command {
                    match &outcome {
                        Ok(Outcome::Recorded(epoch) | Outcome::Repeated(epoch)) => {
                            self.oracle.acknowledged(id, *epoch)?
                        }
                        Err(problem)
                            if sender == *ADMIN
                                && problem.message.contains("was not confirmed") =>
                        {
                            self.controllers[index].unsaved.insert(id.clone());
                        }
                        _ => {}
                    }
                }
                self.responses.push((command, outcome));
            }
        }
        Ok(())
    }
}
