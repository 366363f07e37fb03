//! What a story's workers do.

use killcord_proto::base::ids::Digest;
use killcord_proto::base::refusal::Refusal;
use killcord_proto::base::ticket;
use killcord_proto::base::time::BootTime;
use killcord_proto::tree::switch::Goal;
use killcord_proto::worker::Worker;
use serde_json::{Value, json};

use super::{Fleet, judged};
use crate::process::{Held, Process};
use crate::scope;

impl Fleet {
    /// The newest process of that name.
    pub fn index(&self, name: &str) -> usize {
        let is_named = |process: &Process| process.machine.spec().name == name;
        self.world.processes.iter().rposition(is_named).expect("no worker has that name")
    }

    pub fn process(&self, name: &str) -> &Process {
        &self.world.processes[self.index(name)]
    }

    pub fn worker(&self, name: &str) -> &Worker {
        &self.process(name).machine
    }

    /// What that worker's own clock reads.
    pub fn clock(&self, name: &str) -> BootTime {
        self.process(name).clock.read(self.world.now)
    }

    /// Calls the worker's machine, as its host would.
    pub fn act<T>(&mut self, name: &str, act: impl FnOnce(&mut Worker) -> T) -> T {
        let index = self.index(name);
        let result = act(&mut self.world.processes[index].machine);
        self.run(index);
        result
    }

    fn run(&mut self, index: usize) {
        judged(self.world.run_process(index));
        self.settle();
    }

    pub fn renew(&mut self, name: &str) {
        self.act(name, Worker::renew_now);
    }

    pub fn has_lease(&self, name: &str) -> bool {
        self.worker(name).has_lease(self.clock(name))
    }

    /// The grant that it took last.
    pub fn grant(&self, name: &str) -> Held {
        self.process(name).grants.last().expect("that worker has no grant").clone()
    }

    pub fn check(&self, name: &str) -> Result<(), Refusal> {
        self.note_decisions(self.index(name));
        self.worker(name).check(&self.grant(name).grant, self.clock(name)).map(drop)
    }

    /// This and the three below return whether the worker got a grant.
    pub fn take_grant(&mut self, name: &str) -> bool {
        let taken = judged(self.world.take_grant(self.index(name)));
        self.keep(name, json!({"grant": true}), taken)
    }

    pub fn derive(&mut self, name: &str, added: &str) -> bool {
        let taken = judged(self.world.derive(self.index(name), &self.grant(name), scope(added)));
        let from = ticket::encode(&self.grant(name).grant);
        self.keep(name, json!({"derive": added, "from": from}), taken)
    }

    pub fn redeem(&mut self, name: &str, ticket: &Held) -> bool {
        let taken = judged(self.world.redeem(self.index(name), ticket));
        self.keep(name, json!({"redeem": ticket::encode(&ticket.grant)}), taken)
    }

    pub fn take_agents_grant(&mut self, gateway: &str, secret: &str, agents_scope: &str) -> bool {
        let (index, scopes) = (self.index(gateway), [scope(agents_scope)]);
        let taken = judged(self.world.take_agents_grant(index, Digest::of(secret), &scopes));
        self.keep(gateway, json!({"agent": secret}), taken)
    }

    fn keep(&mut self, name: &str, how: Value, taken: Option<Held>) -> bool {
        let index = self.index(name);
        self.note_taken(index, how, taken.as_ref());
        let Some(held) = taken else { return false };
        self.world.processes[index].grants.push(held);
        true
    }

    pub fn begin(&mut self, name: &str) -> Result<(), Refusal> {
        let newest = self.process(name).grants.len() - 1;
        self.note_decisions(self.index(name));
        judged(self.world.begin_action(self.index(name), newest))
    }

    /// Begins an action, which hands its work to another system as soon as it may.
    pub fn begin_elsewhere(&mut self, name: &str) {
        self.begin(name).expect("the action was refused");
        let (index, newest) = (self.index(name), self.process(name).actions.len() - 1);
        self.world.declare_external_work(index, newest);
        self.run(index);
        self.move_actions(name);
    }

    /// See [`crate::world::World::move_actions`].
    pub fn move_actions(&mut self, name: &str) {
        judged(self.world.move_actions(self.index(name)));
        self.run(self.index(name));
    }

    /// Ends its oldest action.
    pub fn end(&mut self, name: &str) {
        self.world.end_action(self.index(name), 0);
        self.run(self.index(name));
    }

    pub fn crash(&mut self, name: &str) {
        self.world.crash_process(self.index(name));
        self.settle();
    }

    pub fn change_secret(&mut self, name: &str, secret: &str) {
        judged(self.world.change_secret(self.index(name), Digest::of(secret)));
        self.settle();
    }

    pub fn suspend_tree(&mut self, name: &str, suspended: bool) {
        judged(self.world.suspend_tree(self.index(name), suspended));
        self.settle();
    }

    pub fn tree(&self, name: &str) -> Goal {
        self.process(name).tree.as_ref().expect("that worker has no tree").switch.goal()
    }
}
