//! What must come right. A guard that always refused would pass every other check.

use killcord_proto::base::format::Understands;
use killcord_proto::base::role;
use killcord_proto::store::rows::{Key, Row};
use killcord_proto::store::verdict::VerdictState;
use killcord_proto::tree::switch::Goal;
use killcord_sim::event::Party;
use killcord_sim::oracle::{History, Judged, Kind};
use killcord_sim::process::Role;
use killcord_sim::require;

use super::{Storm, Weather};

impl Storm<'_> {
    pub(super) fn note_if_started(&mut self, party: Party) {
        let Party::Process(index) = party else { return };
        let process = &self.world.processes[index];
        // A guard in a tree lapses whenever a pause freezes it for long enough.
        let is_nested = matches!(process.role, Role::Nested(_));
        if !is_nested && process.machine.has_lease(process.clock.read(self.world.now)) {
            self.started.insert(index);
        }
    }

    /// Called before each of a party's steps, so a lapse is seen before the reply that ends it.
    pub(super) fn require_not_held(&mut self, party: Party) -> Judged {
        let (Party::Process(index) | Party::Keeper(index)) = party else { return Ok(()) };
        let pods = self.world.agent_of(index).map(|agent| self.world.pods_of(agent));
        for process in pods.into_iter().flatten().map(|pod| &self.world.processes[pod]) {
            let (lease, now) = (process.machine.spec().lease(), process.clock.read(self.world.now));
            let is_held =
                process.pod.iter().any(|it| it.control.standing().freeze_at(lease) <= now);
            require!(
                self.weather == Weather::Storm || !is_held,
                "a healthy pod of {index} was held"
            );
        }
        if !self.started.contains(&index) {
            return Ok(());
        }
        let process = &self.world.processes[index];
        let now = process.clock.read(self.world.now);
        let lapsed = process.alive && process.machine.lease_end().is_some_and(|end| end <= now);
        let tree =
            process.tree.as_ref().map(|tree| (tree.switch.goal(), tree.switch.wake_at() <= now));
        let is_held = lapsed || tree == Some((Goal::Running, true));
        require!(self.weather == Weather::Storm || !is_held, "healthy worker {index} was held");
        let goes_on = lapsed && process.machine.is_failing_open(now);
        self.reach_if(goes_on, "work: goes on without a lease");
        self.reach_if(lapsed, "work: worker lapsed");
        self.reach_if(matches!(tree, Some((Goal::Terminating, _))), "work: tree given a grace");
        Ok(())
    }

    /// Every verdict that has not ended has reached `least`, and names no worker that could answer.
    pub(super) fn require_settled(&mut self, least: VerdictState) -> Judged {
        require!(self.world.oracle.history != History::Lost, "the ledger was never recovered");
        for controller in 0..self.world.controllers.len() {
            self.world.report_all(controller, false)?;
        }
        let world = &self.world;
        for verdict in world.store.verdicts() {
            let (epoch, Some(placed)) = (verdict.epoch, world.oracle.placed.get(&verdict.epoch))
            else {
                continue;
            };
            let (least, has_ended) = match placed.kind {
                Kind::Pause if placed.lifted.is_some() => continue,
                Kind::Drill => (VerdictState::Fenced, true),
                _ if !verdict.observers.is_empty() => (VerdictState::Committed, false),
                // Only an operator's word settles one that waits for a dead worker which failed open.
                _ if least == VerdictState::Fenced && !verdict.failing_open.is_empty() => {
                    (VerdictState::Committed, false)
                }
                _ => (least, false),
            };
            require!(
                placed.reported >= least,
                "long after the faults, {epoch} is still {}",
                placed.reported
            );
            for (serial, state) in verdict.unconfirmed().filter(|_| !has_ended) {
                let Some(Row::Entry(entry)) = world.store.rows.get(&Key::Entry(serial)) else {
                    return Err("a verdict names no entry".into());
                };
                let could_answer = world.oracle.owner(entry.id).is_some_and(|index| {
                    let process = &world.processes[index];
                    let is_current =
                        process.machine.entry() == entry.id && !process.machine.has_left();
                    process.can_run() && is_current && process.understands == Understands::ALL
                });
                require!(
                    !could_answer,
                    "long after the faults, a live worker is still {state} in {epoch}"
                );
            }
        }
        Ok(())
    }

    pub(super) fn require_working(&mut self) -> Judged {
        for index in 0..self.world.processes.len() {
            let process = &self.world.processes[index];
            if !process.alive || process.machine.has_left() {
                continue;
            }
            require!(
                !process.machine.is_leaving(),
                "long after the faults, worker {index} has not had its farewell"
            );
            let is_acting = process.tree.as_ref().is_none_or(|tree| tree.is_acting());
            require!(is_acting, "tree {index} was never thawed");
            if let Some(pod) = &process.pod {
                let runs = pod.is_thawed || !process.mode().obeys();
                require!(runs && !pod.is_unlabelled, "pod {index} was never thawed or released");
                continue;
            }
            if process.machine.spec().gateway {
                self.require_serves_agents(index)?;
            }
            let grant = self.world.take_grant(index)?;
            self.world.processes[index].grants = grant.into_iter().collect();
            let has_grant = !self.world.processes[index].grants.is_empty();
            let works = has_grant && self.world.begin_action(index, 0)?.is_ok();
            require!(works, "after the faults and the resumes, worker {index} cannot work");
        }
        Ok(())
    }

    fn require_serves_agents(&mut self, index: usize) -> Judged {
        let agents = self.world.store.valid_tokens().filter(|it| it.role == role::Role::Agent);
        for agent in agents.cloned().collect::<Vec<_>>() {
            let grant = self.world.take_agents_grant(index, agent.secret_hash, &agent.scopes)?;
            require!(grant.is_some(), "after the faults, gateway {index} refuses {}", agent.name);
        }
        Ok(())
    }
}
