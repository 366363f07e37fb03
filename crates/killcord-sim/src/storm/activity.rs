//! What workers do, at random.

use std::time::Duration;

use killcord_proto::base::format::Understands;
use killcord_proto::base::mode::Mode;
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::scope::Scope;
use killcord_proto::base::spec::Spec;

use killcord_proto::base::time::millis;
use killcord_proto::tree::pod::Stage;
use killcord_sim::event::Party;
use killcord_sim::oracle::Judged;
use killcord_sim::process::{Held, Place, Role, Start};
use killcord_sim::scope;
use killcord_sim::store::ADMIN;

use super::{OWN, Step, Storm, TOOLS, WORKERS_TOKEN, Weather, ZONES};

const GRANTS_KEPT: usize = 4;
const ACTIONS_AT_ONCE: usize = 2;
const GUARDS_PER_TREE: usize = 2;

impl Storm<'_> {
    pub(super) fn start_new_process(&mut self) -> Judged {
        let index = self.world.processes.len();
        let mut spec = Spec {
            name: format!("worker-{index}"),
            scopes: vec![scope(self.pick(&OWN))],
            lease_ms: millis(self.lease) * self.pick(&[1, 1, 1, 2]),
            ..Spec::default()
        };
        if self.random.usize(..4) > 0 {
            spec.scopes.push(scope(ZONES[index % ZONES.len()]));
        }
        let (mut role, mut understands) = (Role::Library, Understands::ALL);
        match self.random.usize(..15) {
            12.. => {
                // A node's pods share its agent, and so its clock and its token.
                let node = (0..index).rev().find_map(|other| self.world.agent_of(other));
                let node = node.filter(|_| self.random.usize(..4) > 0);
                role = Role::Pod(node.unwrap_or(index));
                if let Some(first) = node {
                    spec.lease_ms = self.world.processes[first].machine.spec().lease_ms;
                }
            }
            0..4 => {
                role = Role::Supervisor;
                spec.grace_ms = millis(self.lease) * self.pick(&[0, 2]);
            }
            4..6 => (spec.gateway, spec.watch) = (true, vec![Scope::root()]),
            6 if self.weather == Weather::Storm => {
                self.reach("role: a guard that does not understand pauses");
                understands = Understands::of(&[RestrictionKind::Stop]);
            }
            _ => {
                spec.watch =
                    self.pick(&[None, Some("tools"), Some("*")]).map(scope).into_iter().collect()
            }
        }
        if self.has_modes && understands == Understands::ALL {
            spec.mode = self.pick(&[
                Mode::Enforce,
                Mode::Enforce,
                Mode::FailOpen,
                Mode::FailOpen,
                Mode::Observe,
            ]);
        }
        if matches!(role, Role::Pod(_)) && spec.mode == Mode::FailOpen {
            spec.mode = Mode::Enforce;
        }
        let secret = self.secret_of(WORKERS_TOKEN).filter(|_| self.random.bool()).unwrap_or(*ADMIN);
        let clock = self.clock();
        self.start_process(Start { spec, role, clock, secret, understands })
    }

    /// A process with the same name and scopes, as after a restart.
    pub(super) fn start_process_like(&mut self, index: usize) -> Judged {
        let (clock, like) = (self.clock(), &self.world.processes[index]);
        if matches!(like.role, Role::Nested(_) | Role::Pod(_)) {
            return Ok(());
        }
        let (spec, role) = (like.machine.spec().clone(), like.role);
        self.start_process(Start {
            spec,
            role,
            clock,
            secret: like.secret,
            understands: like.understands,
        })
    }

    fn start_process(&mut self, start: Start) -> Judged {
        let index = self.world.processes.len();
        self.note(|| format!("worker {index} starts: {start:?}"));
        self.world.start_process(start)?;
        self.dispatch([Party::Process(index)]);
        self.after(Duration::ZERO, Step::Work(index));
        if self.has_budgets {
            self.after(Duration::ZERO, Step::Spend(index));
        }
        Ok(())
    }

    pub(super) fn work(&mut self, index: usize) -> Judged {
        let process = &self.world.processes[index];
        let (role, is_frozen) = (process.role, process.frozen);
        if !process.alive {
            return Ok(());
        }
        if self.is_stormy() || is_frozen {
            let pause = self.up_to(self.lease / 3);
            self.after(pause, Step::Work(index));
        }
        match role {
            _ if is_frozen => {}
            _ if !self.is_stormy() => self.wind_down(index)?,
            Role::Supervisor => self.work_in_tree(index)?,
            Role::Pod(_) => self.work_in_pod(index),
            Role::Library | Role::Nested(_) => self.work_under_guard(index)?,
        }
        self.world.run_process(index)
    }

    /// Once the faults are over, all work ends and every worker has a token that is good.
    fn wind_down(&mut self, index: usize) -> Judged {
        while !self.world.processes[index].actions.is_empty() {
            self.world.end_action(index, 0);
        }
        if self.suspended.remove(&index) {
            self.world.suspend_tree(index, false)?;
        }
        if self.weather == Weather::Storm
            && !matches!(self.world.processes[index].role, Role::Nested(_))
        {
            self.world.change_secret(index, *ADMIN)?;
        }
        Ok(())
    }

    fn work_in_pod(&mut self, index: usize) {
        let Some(pod) = &self.world.processes[index].pod else { return };
        let has_been_stopped = self.dead_pods.contains(&index);
        match pod.control.standing().stage {
            Stage::Dead => _ = self.dead_pods.insert(index),
            Stage::Alive(_) => self.reach_if(has_been_stopped, "work: pod lives again"),
            Stage::Gated | Stage::Doomed => {}
        }
        match self.random.usize(..60) {
            0 => {
                self.reach("work: pod ends");
                self.note(|| format!("pod {index} ends"));
                self.world.end_pod(index);
            }
            1 => {
                self.note(|| format!("pod {index} is unlabelled"));
                self.world.unlabel_pod(index);
            }
            // An upgrade, which must hold nobody.
            2 if self.weather == Weather::Calm => self.restart_agent(index),
            _ => {}
        }
    }

    pub(super) fn restart_agent(&mut self, pod: usize) {
        let agent = self.world.agent_of(pod).expect("it is a pod");
        self.reach("fault: a node's agent restarted");
        self.note(|| format!("the agent of pod {pod} restarts"));
        self.world.restart_agent(agent);
        self.dispatch([Party::Process(agent)]);
    }

    fn work_in_tree(&mut self, index: usize) -> Judged {
        let process = &self.world.processes[index];
        let is_acting = process.tree.as_ref().is_some_and(|tree| tree.is_acting());
        let has_room = self.world.guards_in(index).len() < GUARDS_PER_TREE;
        match self.random.usize(..12) {
            0..3 if is_acting && has_room => {
                self.reach("role: a guard inside a tree");
                let (name, watch) = (format!("guard-in-{index}"), vec![scope("tools")]);
                let spec = Spec { name, watch, lease_ms: millis(self.lease), ..Spec::default() };
                self.start_process(Start { role: Role::Nested(index), ..spec.into() })
            }
            3 if is_acting && self.suspended.insert(index) => {
                self.reach("work: tree suspended");
                self.note(|| format!("tree {index} is suspended"));
                self.world.suspend_tree(index, true)
            }
            _ if self.suspended.remove(&index) => self.world.suspend_tree(index, false),
            _ => Ok(()),
        }
    }

    fn work_under_guard(&mut self, index: usize) -> Judged {
        self.world.move_actions(index)?;
        let process = &self.world.processes[index];
        let (running, grants) = (process.actions.len(), process.grants.len());
        let (is_gateway, is_nested) =
            (process.machine.spec().gateway, process.role != Role::Library);
        let obeys = process.mode().obeys();
        let places: Vec<_> = process.actions.iter().map(|action| action.place).collect();
        let held = self.random.choice(&process.grants).cloned();
        self.reach_if(places.contains(&Place::Elsewhere), "work: handed elsewhere");
        self.reach_if(places.contains(&Place::Frozen), "work: stream held by a gateway");

        let mut gained = None;
        match (self.random.usize(..22), held) {
            (0..5, _) if is_gateway => gained = self.serve_agent(index)?,
            (0..3, _) | (_, None) => gained = self.world.take_grant(index)?,
            (3..5, Some(parent)) => {
                let added = scope(self.pick(&TOOLS));
                gained = self.world.derive(index, &parent, added)?;
            }
            // An agent's secret does not travel in a ticket, and an observer takes grants under a stop.
            (5..7, Some(held)) if !is_gateway && obeys => self.queue.push((self.world.now, held)),
            (7..9, _) => gained = self.redeem(index)?,
            (9..12, _) if running > 0 => {
                self.note(|| format!("worker {index} ends an action"));
                self.world.end_action(index, self.random.usize(..running));
            }
            (12, _) if self.random.usize(..4) == 0 => {
                self.note(|| format!("worker {index} leaves"));
                self.reach("work: goodbye");
                self.world.processes[index].machine.leave();
            }
            (13..16, _) if running > 0 && !is_gateway => {
                self.note(|| format!("worker {index} declares work elsewhere"));
                self.world.declare_external_work(index, self.random.usize(..running));
            }
            // Dropping a good connection is no help while a controller is failing.
            (16, _) if !is_nested && self.weather != Weather::OneControllerFails => {
                let secret = self.secret_of(WORKERS_TOKEN).unwrap_or(*ADMIN);
                self.world.change_secret(index, secret)?;
            }
            _ if running < ACTIONS_AT_ONCE => {
                let which = self.random.usize(..grants);
                if self.world.begin_action(index, which)?.is_ok() {
                    self.note(|| {
                        format!("worker {index} begins an action under its grant {which}")
                    });
                }
            }
            _ => {}
        }
        if let Some(gained) = gained {
            let place = self.random.usize(..=grants.min(GRANTS_KEPT - 1));
            self.note(|| format!("worker {index} takes {:?} as its grant {place}", gained.grant));
            let grants = &mut self.world.processes[index].grants;
            grants.insert(place, gained);
            grants.truncate(GRANTS_KEPT);
        }
        Ok(())
    }

    /// With any secret that an agent has ever been offered.
    fn serve_agent(&mut self, index: usize) -> Result<Option<Held>, String> {
        let Some((secret, scope)) = self.random.choice(&self.agents).cloned() else {
            return Ok(None);
        };
        let grant = self.world.take_agents_grant(index, secret, &[scope])?;
        self.reach_if(grant.is_some(), "role: a gateway acts for an agent");
        Ok(grant)
    }

    /// Tickets stay in the queue, so each may be delivered many times, and very late.
    fn redeem(&mut self, index: usize) -> Result<Option<Held>, String> {
        let Some((queued, held)) = self.random.choice(&self.queue).cloned() else {
            return Ok(None);
        };
        let redeemed = self.world.redeem(index, &held)?;
        let is_old = self.world.now > queued + Duration::from_secs(60);
        self.reach_if(redeemed.is_some() && is_old, "work: ticket redeemed after a minute");
        Ok(redeemed)
    }
}
