//! The work that a process starts and ends, by the calls that the shipped guard makes.

use killcord_proto::base::amount::Amount;
use killcord_proto::base::budget::{ACTIONS, Spend};
use killcord_proto::base::grant::Grant;
use killcord_proto::base::ids::Digest;
use killcord_proto::base::refusal::{GrantError, Refusal};
use killcord_proto::base::scope::Scope;
use killcord_proto::base::ticket;
use killcord_proto::worker::Call;

use super::World;
use crate::oracle::{Judged, Origin, scope_of_name, scope_of_secret};
use crate::process::{Action, Held, Place, Role};

/// A grant unless it was refused, or else a violation.
type Taken = Result<Option<Held>, String>;

fn in_ticket(origin: &Origin) -> Origin {
    origin.iter().filter(|(scope, _)| !scope.starts_with(&*scope_of_name(""))).cloned().collect()
}

impl World {
    fn origin_now<'a>(&self, scopes: impl IntoIterator<Item = &'a Scope>) -> Origin {
        scopes.into_iter().map(|scope| (scope.as_str().into(), self.oracle.moment)).collect()
    }

    /// What all of a process's grants carry.
    pub(super) fn own_origin(&self, index: usize) -> Origin {
        let process = &self.processes[index];
        let mut origin = self.origin_now(&process.machine.spec().scopes);
        if let Role::Nested(supervisor) = process.role {
            let tree = self.processes[supervisor].tree.as_ref().expect("it started the guard");
            origin.extend(in_ticket(&tree.held.origin));
        }
        origin.push((scope_of_name(&process.machine.spec().name), self.oracle.moment));
        origin
    }

    pub fn take_grant(&mut self, index: usize) -> Taken {
        self.judge_grant(index, self.processes[index].machine.grant(), self.own_origin(index))
    }

    pub fn derive(&mut self, index: usize, parent: &Held, added: Scope) -> Taken {
        let origin = [parent.origin.clone(), self.origin_now([&added])].concat();
        self.judge_grant(index, self.processes[index].machine.derive(&parent.grant, added), origin)
    }

    pub fn redeem(&mut self, index: usize, ticket: &Held) -> Taken {
        let origin = [in_ticket(&ticket.origin), self.own_origin(index)].concat();
        let grant =
            ticket::decode(&ticket::encode(&ticket.grant)).map_err(|error| error.to_string())?;
        let process = &self.processes[index];
        let grant = process.machine.within_view(&grant, process.clock.read(self.now));
        self.judge_grant(index, process.machine.redeem(&grant), origin)
    }

    /// A gateway's grant for an agent whose token has these scopes.
    pub fn take_agents_grant(&mut self, index: usize, secret: Digest, scopes: &[Scope]) -> Taken {
        let process = &self.processes[index];
        let grant =
            process.machine.grant_for_agent(secret, None, &[], process.clock.read(self.now));
        let mut origin = [self.own_origin(index), self.origin_now(scopes)].concat();
        origin.push((scope_of_secret(secret), self.oracle.moment));
        self.judge_grant(index, grant, origin)
    }

    fn judge_grant(
        &mut self,
        index: usize,
        outcome: Result<Grant, GrantError>,
        origin: Origin,
    ) -> Taken {
        if let Err(GrantError::Refused(Refusal::Stopped { epoch, .. })) = outcome {
            self.oracle.refused(index, epoch, &origin)?;
        }
        Ok(outcome.ok().map(|grant| Held { grant, origin, passed_at: 0 }))
    }

    /// Begins an action under one of the grants that the process keeps.
    pub fn begin_action(
        &mut self,
        index: usize,
        grant: usize,
    ) -> Result<Result<(), Refusal>, String> {
        self.begin_spending(index, grant, 1)
    }

    /// The same, for one that a budget counts as several.
    pub fn begin_spending(
        &mut self,
        index: usize,
        grant: usize,
        actions: u64,
    ) -> Result<Result<(), Refusal>, String> {
        let amount = Amount::whole(actions);
        let spend = [Spend::exact(ACTIONS.into(), amount)];
        let call = Call { spend: if actions == 1 { &[] } else { &spend }, ..Call::default() };
        let process = &mut self.processes[index];
        let (held, now) = (&process.grants[grant], process.clock.read(self.now));
        let begun =
            process.machine.begin_call(&held.grant, held.passed_at, "action".into(), call, now);
        self.oracle.asked_to_spend(
            index,
            process,
            &process.grants[grant].origin,
            amount,
            begun.is_ok(),
            self.now,
        )?;
        let held = &mut process.grants[grant];
        match begun {
            Ok((id, _)) => {
                held.passed_at = process.machine.generation();
                process.actions.push(Action { id, held: held.clone(), place: Place::Here });
                self.oracle.acted(index, process, &process.grants[grant].origin, self.now)?;
                Ok(Ok(()))
            }
            Err(refusal) => {
                if let Refusal::Stopped { epoch, .. } | Refusal::Paused { epoch, .. } = refusal {
                    self.oracle.refused(index, epoch, &held.origin)?;
                }
                Ok(Err(refusal))
            }
        }
    }

    /// Its work elsewhere, if it has any, ends with it.
    pub fn end_action(&mut self, index: usize, which: usize) {
        let process = &mut self.processes[index];
        let Action { id, place, .. } = process.actions.remove(which);
        if matches!(place, Place::Declared(_) | Place::Elsewhere) {
            process.machine.end_external_work();
        }
        process.machine.end(id);
    }

    /// The action will hand its work to another system, once [`World::move_actions`] finds that it may.
    pub fn declare_external_work(&mut self, index: usize, which: usize) {
        let process = &mut self.processes[index];
        if process.actions[which].place == Place::Here {
            process.actions[which].place = Place::Declared(process.machine.begin_external_work());
        }
    }

    /// Hands over the work that was declared, and at a gateway freezes and thaws the streams.
    pub fn move_actions(&mut self, index: usize) -> Judged {
        for which in 0..self.processes[index].actions.len() {
            let process = &mut self.processes[index];
            let (machine, action) = (&mut process.machine, &mut process.actions[which]);
            let now = process.clock.read(self.now);
            let checked = machine.check(&action.held.grant, now);
            action.place = match action.place {
                Place::Declared(renewal) if machine.has_been_served(renewal) && checked.is_ok() => {
                    Place::Elsewhere
                }
                Place::Frozen if machine.thaw_stream(action.id, now).is_ok() => Place::Here,
                Place::Here if machine.spec().gateway && checked.is_err_and(|it| it.is_held()) => {
                    machine.freeze_stream(action.id);
                    action.place = Place::Frozen;
                    continue;
                }
                _ => continue,
            };
            self.oracle.acted(index, process, &process.actions[which].held.origin, self.now)?;
        }
        Ok(())
    }
}
