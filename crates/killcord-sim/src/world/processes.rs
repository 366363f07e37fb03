//! What a worker's process does with an event.

use killcord_proto::base::ids::Digest;
use killcord_proto::base::ticket;
use killcord_proto::tree::switch::Order;
use killcord_proto::wire::ToController;
use killcord_proto::worker::{Output, Setup, Worker};

use super::World;
use crate::event::{Event, Link};
use crate::oracle::Judged;
use crate::process::{Process, Role, Start};
use crate::require;

impl World {
    /// A nested guard takes its clock, its secret and its ticket from a tree that is running.
    pub fn start_process(&mut self, start: Start) -> Judged {
        let Start { mut spec, role, mut clock, mut secret, understands } = start;
        let (index, mut inherited) = (self.processes.len(), None);
        match role {
            Role::Library => {}
            Role::Supervisor | Role::Pod(_) => {
                spec.tree_secret_hash = Some(Digest::of(format!("tree {index}")))
            }
            Role::Nested(supervisor) => {
                let outer = &self.processes[supervisor];
                let tree = outer.tree.as_ref().filter(|tree| tree.is_acting());
                let grant = &tree.ok_or("only a running tree starts a guard")?.held.grant;
                inherited = ticket::decode(&ticket::encode(grant)).ok();
                secret = outer.machine.spec().tree_secret_hash.expect("it is a supervisor");
                clock = outer.clock;
                spec.mode = outer.mode();
            }
        }
        let seed = Digest::of(index.to_le_bytes()).0;
        self.processes.push(Process {
            machine: Worker::new(Setup { spec, has_external_work: false, inherited, seed }),
            role,
            clock,
            secret,
            understands,
            alive: true,
            frozen: false,
            unread: Vec::new(),
            link: None,
            dials: 0,
            introduced: Vec::new(),
            grants: Vec::new(),
            actions: Vec::new(),
            tree: None,
            pod: None,
        });
        if let Role::Pod(agent) = role {
            self.gate_pod(index, agent);
        }
        self.oracle.process_started(self.processes[index].mode().obeys());
        self.run_process(index)
    }

    /// A keeper kills its tree when the supervisor goes, and a supervisor sees a guard of its own go.
    pub fn crash_process(&mut self, index: usize) {
        assert!(!self.is_pod(index), "a pod ends, or its agent restarts");
        let process = &mut self.processes[index];
        if !std::mem::take(&mut process.alive) {
            return;
        }
        if let Some(link) = process.link.take() {
            self.sent.push(Event::WorkerHungUp(link));
        }
        if process.tree.is_some() {
            self.sent.push(Event::Order(index, u64::MAX, Order::Kill));
        }
        if let Role::Nested(supervisor) = process.role {
            for &entry in &process.introduced {
                self.sent.push(Event::Exited(supervisor, entry));
            }
        }
    }

    /// What the shipped guard does when its token's file changes.
    pub fn change_secret(&mut self, index: usize, secret: Digest) -> Judged {
        if let Some(agent) = self.agent_of(index) {
            return self.change_agents_secret(agent, secret);
        }
        let process = &mut self.processes[index];
        if std::mem::replace(&mut process.secret, secret) != secret
            && let Some(link) = process.link.take()
        {
            self.sent.push(Event::WorkerHungUp(link));
            process.machine.on_disconnected(process.clock.read(self.now));
        }
        self.run_process(index)
    }

    pub fn run_process(&mut self, index: usize) -> Judged {
        if let Some(agent) = self.agent_of(index) {
            return self.run_agent(agent);
        }
        let process = &mut self.processes[index];
        if !process.alive {
            process.unread.clear();
        }
        if !process.can_run() {
            return Ok(());
        }
        for event in std::mem::take(&mut process.unread) {
            self.read(index, event)?;
        }
        self.supervise(index)?;
        let now = self.processes[index].clock.read(self.now);
        while let Some(output) = self.processes[index].machine.poll(now) {
            self.obey(index, output)?;
        }
        self.oracle.inspect(index, &self.processes[index], self.now)
    }

    fn read(&mut self, index: usize, event: Event) -> Judged {
        let process = &mut self.processes[index];
        let (machine, now) = (&mut process.machine, process.clock.read(self.now));
        match event {
            Event::Accepted(link) if process.link == Some(link) => machine.on_connected(now),
            Event::ControllerHungUp(link) if process.link == Some(link) => {
                process.link = None;
                machine.on_disconnected(now);
            }
            // Even from an abandoned connection, which is more than TCP would do.
            Event::ToWorker(_, message) => {
                self.oracle.worker_received(index, &message);
                machine.on_message(message.clone(), now);
                let once = (machine.lease_end(), machine.generation(), machine.entry());
                machine.on_message(message, now);
                let twice = (machine.lease_end(), machine.generation(), machine.entry());
                require!(once == twice, "rule 4: a repeat changed worker {index}");
            }
            Event::Report(_, frozen) => self.hear_keeper(index, frozen),
            Event::Exited(_, entry) => machine.on_nested_guard_exited(entry),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn dial(&mut self, index: usize) {
        let process = &mut self.processes[index];
        let controller = (index + process.dials as usize) % self.controllers.len();
        process.dials += 1;
        let link = Link { process: index, controller, number: process.dials };
        process.link = Some(link);
        self.sent.push(Event::Dial(link, process.secret));
    }

    pub(super) fn hang_up(&mut self, index: usize) {
        self.sent.extend(self.processes[index].link.take().map(Event::WorkerHungUp));
    }

    fn obey(&mut self, index: usize, output: Output) -> Judged {
        let process = &mut self.processes[index];
        match output {
            Output::Dial => self.dial(index),
            Output::HangUp => self.hang_up(index),
            Output::Log(_) => {}
            Output::Send(mut message) => {
                let link = process.link.ok_or("a worker sent with no connection")?;
                if let ToController::Renew(renewal) = &mut message {
                    renewal.understands = process.understands;
                    self.introduce(index, renewal.entry);
                }
                let process = &self.processes[index];
                let at = process.clock.read(self.now);
                self.oracle.worker_sent(index, process, &message, &self.store, at);
                self.sent.push(Event::ToController(link, message));
            }
        }
        Ok(())
    }
}
