//! What a story's operator does and sees, through the first controller.

use killcord_proto::api::Verdict;
use killcord_proto::base::ids::{Digest, Epoch, LedgerId};
use killcord_proto::base::problem::Problem;
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::role::{Privilege, Role};
use killcord_proto::controller::{Command, NewToken, Outcome, Reader, Terms};
use killcord_proto::store::roster::Entry;
use killcord_proto::store::verdict::{VerdictState, WorkerState};

use super::Fleet;
use crate::event::Event;
use crate::scope;

impl Fleet {
    /// Sends it to that controller, and returns the response if there is one at once.
    pub fn send(
        &mut self,
        controller: usize,
        secret: &str,
        command: Command,
    ) -> Option<Result<Outcome, Problem>> {
        self.world.sent.push(Event::Command(controller, Digest::of(secret), command.clone()));
        self.settle();
        let position = self.world.responses.iter().rposition(|(sent, _)| *sent == command)?;
        Some(self.world.responses.remove(position).1)
    }

    #[track_caller]
    pub fn command(&mut self, secret: &str, command: Command) -> Result<Outcome, Problem> {
        self.send(0, secret, command).expect("the command has had no response")
    }

    /// For an admin's command that makes a record.
    #[track_caller]
    pub fn record(&mut self, command: Command) -> Epoch {
        match self.command("admin", command) {
            Ok(Outcome::Recorded(epoch)) => epoch,
            other => panic!("the command made no record: {other:?}"),
        }
    }

    /// The command for a stop or a pause, with an id of its own.
    pub fn restriction(&mut self, kind: RestrictionKind, on: &str) -> Command {
        self.restriction_on_terms(kind, on, Terms::default())
    }

    pub fn restriction_on_terms(
        &mut self,
        kind: RestrictionKind,
        on: &str,
        terms: Terms,
    ) -> Command {
        self.commands += 1;
        let id = self.commands.to_string().into();
        Command::Restrict { kind, target: scope(on).into(), id, terms }
    }

    #[track_caller]
    pub fn stop(&mut self, on: &str) -> Epoch {
        let stop = self.restriction(RestrictionKind::Stop, on);
        self.record(stop)
    }

    #[track_caller]
    pub fn pause(&mut self, on: &str) -> Epoch {
        let pause = self.restriction(RestrictionKind::Pause, on);
        self.record(pause)
    }

    #[track_caller]
    pub fn resume(&mut self, epoch: Epoch) {
        self.command("admin", Command::Resume { epochs: vec![epoch] })
            .expect("the resume was refused");
    }

    #[track_caller]
    pub fn create_token(&mut self, name: &str, role: Role, scopes: &[&str]) -> Epoch {
        self.create_token_allowing(name, role, scopes, &[])
    }

    #[track_caller]
    pub fn create_token_allowing(
        &mut self,
        name: &str,
        role: Role,
        scopes: &[&str],
        allow: &[Privilege],
    ) -> Epoch {
        let scopes = scopes.iter().copied().map(scope).collect();
        let token = NewToken {
            name: name.into(),
            role,
            scopes,
            allow: allow.into(),
            rule: None,
            lifetime: None,
        };
        self.record(Command::CreateToken { token, secret_hash: Digest::of(name) })
    }

    #[track_caller]
    pub fn forget(&mut self, name: &str) -> Result<Outcome, Problem> {
        let serial = self.entry(name).expect("that worker is not on the roster").serial;
        self.command("admin", Command::Forget { serials: vec![serial] })
    }

    /// Its outcome names the stop on everything.
    #[track_caller]
    pub fn recover(&mut self, force: bool) -> Result<Outcome, Problem> {
        let retire = self.world.store.identity().lineage.ledger;
        let successor = LedgerId(retire.0.map(|byte| byte.wrapping_add(1)));
        let never_fail_open = !self.world.has_had_fail_open();
        self.command("admin", Command::Recover { retire, successor, force, never_fail_open })
    }

    #[track_caller]
    pub fn read<T>(&self, secret: &str, query: impl FnOnce(Reader) -> T) -> T {
        let moment = self.controller(0).moment(self.world.time_at(0));
        query(moment.reader(Digest::of(secret)).expect("no such token"))
    }

    #[track_caller]
    pub fn report(&self, epoch: Epoch) -> Verdict {
        self.read("admin", |reader| reader.verdict(epoch)).expect("that record has no verdict")
    }

    #[track_caller]
    pub fn verdict(&self, epoch: Epoch) -> VerdictState {
        self.report(epoch).state
    }

    /// What that verdict says of the worker.
    #[track_caller]
    pub fn state_of(&self, name: &str, epoch: Epoch) -> WorkerState {
        let named = self.report(epoch).unconfirmed.into_iter().find(|worker| worker.name == name);
        named.map_or(WorkerState::Stopped, |worker| worker.state)
    }

    /// The newest stored entry of that name.
    pub fn entry(&self, name: &str) -> Option<&Entry> {
        self.world.store.entries().filter(|entry| entry.spec.name == name).last()
    }
}
