//! What operators do, at random.

use std::time::Duration;

use killcord_proto::base::format::Format;
use killcord_proto::base::ids::{Digest, Epoch, LedgerId};
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::role::{Privilege, Role};
use killcord_proto::base::scope::Scope;
use killcord_proto::base::time::WallTime;
use killcord_proto::controller::{Command, NewToken, Target, Terms};
use killcord_proto::store::firing::Firing;
use killcord_proto::store::issuers::Issuer;
use killcord_proto::store::record::Event as Recorded;
use killcord_proto::store::roster::{Entry, Presence};
use killcord_sim::event::Event;
use killcord_sim::oracle::{History, Judged};
use killcord_sim::scope;
use killcord_sim::store::ADMIN;

use super::{OWN, Step, Storm, TOOLS, WIDE, WORKERS_TOKEN, Weather, ZONES};

const STOPPERS_TOKEN: &str = "stopper";
/// Each with its scope.
const AGENTS: [(&str, &str); 2] = [("agent-a", "prod/a/1"), ("agent-b", "prod/b")];
pub(super) const SUCCESSOR: LedgerId = LedgerId([9; 16]);

impl Storm<'_> {
    pub(super) fn create_tokens(&mut self) {
        self.create_token(WORKERS_TOKEN, Role::Worker, None);
        self.create_token(STOPPERS_TOKEN, Role::Stopper, Some("prod"));
        self.create_token(AGENTS[0].0, Role::Agent, Some(AGENTS[0].1));
    }

    pub(super) fn secret_of(&self, name: &str) -> Option<Digest> {
        Some(self.world.store.valid_tokens().find(|token| *token.name == *name)?.secret_hash)
    }

    pub(super) fn operate(&mut self) -> Judged {
        self.note_verdicts();
        if !self.is_stormy() {
            // A controller that nobody talks to has yet to find out what became of its store.
            let everyone = 0..self.world.controllers.len();
            self.world.sent.extend(everyone.map(|controller| Event::Ask(controller, Epoch(0))));
            return Ok(());
        }
        if self.has_budgets && self.random.usize(..6) == 0 {
            self.change_a_budget();
        }
        let any = self.random.choice(self.world.oracle.placed.keys().copied());
        let in_force = self.random.choice(self.in_force());
        if self.has_people {
            self.act_as_people(in_force);
        }
        match (self.random.usize(..30), any, in_force) {
            (0..8, _, Some(epoch)) => self.repeatable(Command::Resume { epochs: vec![epoch] }),
            (8..10, Some(epoch), _) => {
                let controller = self.random.usize(..self.world.controllers.len());
                self.world.sent.push(Event::Ask(controller, epoch));
            }
            (10..12, ..) if let Some(repeat) = self.random.choice(&self.commands).cloned() => {
                self.send_command(*ADMIN, repeat)
            }
            (12, ..) => self.forget_the_dead(),
            (13..15, ..) => self.forget_anybody(),
            (15, ..) => self.start_new_process()?,
            (16, ..) => {
                let scope = self.any_scope();
                self.repeatable(Command::Drill { scope });
            }
            (17, ..) if self.random.usize(..3) == 0 => self.change_an_issuer(),
            (17..20, ..) => self.change_a_token(),
            (20, ..) => self.repeatable(Command::Upgrade { to: Format::NEWEST }),
            (28.., ..) => (0..2).for_each(|_| self.alert()),
            (roll, ..) => {
                // A worker that joins just as a stop commits must be in its view or in its verdict.
                if roll > 25 {
                    self.start_new_process()?;
                }
                self.restrict();
            }
        }
        let pause = self.up_to(self.lease / 2);
        self.after(pause, Step::Operate);
        Ok(())
    }

    fn change_an_issuer(&mut self) {
        let (name, [url, audience, keys]) =
            ("cluster".into(), ["url", "killcord", "{}"].map(String::from));
        let command = if self.random.bool() {
            Command::SetIssuer { issuer: Issuer { name, url, audience, keys }.into() }
        } else {
            Command::RemoveIssuer { name }
        };
        self.repeatable(command);
    }

    fn any_lifetime(&mut self) -> Option<Duration> {
        (self.has_people && self.random.bool()).then(|| self.lease * self.random.u32(1..=2))
    }

    fn any_scope(&mut self) -> Scope {
        let names = self.pick(&[&OWN[..], &ZONES, &TOOLS, &WIDE, &WIDE, &["*"]]);
        scope(self.pick(names))
    }

    fn restrict(&mut self) {
        use RestrictionKind::{Pause, Stop};
        let (kind, skip_grace) = self.pick(&[
            (Stop, false),
            (Stop, false),
            (Stop, true),
            (Pause, false),
            (Pause, false),
        ]);
        let (scope, id) = (self.any_scope(), format!("id-{}", self.commands.len()).into());
        let sender =
            self.pick(&["admin", "admin", "admin", "admin", STOPPERS_TOKEN, WORKERS_TOKEN]);
        let mut target = Target::Scope(scope);
        if sender == "admin"
            && self.random.usize(..5) == 0
            && let Some(process) = self.random.choice(&self.world.processes)
        {
            target = Target::Worker(process.machine.spec().name.as_str().into());
        }
        let lock = self.has_people && self.random.usize(..3) == 0;
        let lasts = (kind == Pause && !lock).then(|| self.any_lifetime()).flatten();
        let command =
            Command::Restrict { kind, target, id, terms: Terms { skip_grace, lock, lasts } };
        self.commands.push(command.clone());
        self.send_command(self.secret_of(sender).unwrap_or(*ADMIN), command);
    }

    /// Its start lies anywhere in the past, so it may or may not be the firing that is recorded.
    fn alert(&mut self) {
        let started = WallTime::from_unix(self.up_to(self.world.now));
        let id = Firing::new(Digest::of("runaway"), started).to_string().into();
        let (kind, scope) = (RestrictionKind::Stop, scope(TOOLS[2]));
        self.reach("operator: an alert fires");
        self.repeatable(Command::Restrict {
            kind,
            target: scope.into(),
            id,
            terms: Default::default(),
        });
    }

    pub(super) fn repeatable(&mut self, command: Command) {
        self.commands.push(command.clone());
        self.send_command(*ADMIN, command);
    }

    pub(super) fn send_command(&mut self, secret: Digest, command: Command) {
        let controller = self.random.usize(..self.world.controllers.len());
        self.world.sent.push(Event::Command(controller, secret, command));
    }

    fn create_token(&mut self, name: &str, role: Role, on: Option<&str>) {
        let (secret_hash, scopes) = (self.new_secret(name), on.map(scope).into_iter().collect());
        let may_allow = role == Role::Worker && self.world.store.head.format >= Format::MODES;
        let allow =
            if may_allow { vec![Privilege::Observe, Privilege::FailOpen] } else { Vec::new() };
        let lifetime = (role == Role::Agent).then(|| self.any_lifetime()).flatten();
        let token = NewToken { name: name.into(), role, scopes, allow, rule: None, lifetime };
        self.send_command(*ADMIN, Command::CreateToken { token, secret_hash });
    }

    fn new_secret(&mut self, token: &str) -> Digest {
        let secret = Digest::of(self.random.u64(..).to_le_bytes());
        if let Some((_, on)) = AGENTS.iter().find(|(agent, _)| *agent == token) {
            self.agents.push((secret, scope(on)));
        }
        secret
    }

    fn change_a_token(&mut self) {
        let (agent, on) = self.pick(&AGENTS);
        let name = self.pick(&[agent, agent, WORKERS_TOKEN]);
        // To end the workers' secret is to hold them.
        let may_end = name != WORKERS_TOKEN || self.weather == Weather::Storm;
        let overlap = match self.random.usize(..4) {
            _ if name == agent && self.secret_of(agent).is_none() => {
                return self.create_token(agent, Role::Agent, Some(on));
            }
            0 | 1 if may_end && self.random.bool() => {
                return self.send_command(*ADMIN, Command::RevokeToken { name: name.into() });
            }
            0 | 1 if may_end => Duration::ZERO,
            2 if may_end => self.lease,
            _ => self.lease * 1000,
        };
        let secret_hash = self.new_secret(name);
        self.send_command(*ADMIN, Command::RotateToken { name: name.into(), secret_hash, overlap });
    }

    /// The operator's word may be mistaken.
    fn forget_anybody(&mut self) {
        let entries: Vec<_> = self.world.store.entries().collect();
        let silent: Vec<_> =
            entries.iter().copied().filter(|it| it.presence != Presence::Open).collect();
        let Some(entry) = self.random.choice(silent).or(self.random.choice(entries)) else {
            return;
        };
        let (serial, is_mistaken) = (entry.serial, !self.is_dead(entry));
        self.reach_if(
            is_mistaken && entry.presence == Presence::Lost,
            "operator: forgets a worker that is alive",
        );
        self.send_command(*ADMIN, Command::Forget { serials: vec![serial] });
    }

    /// The process has crashed, has left, or has moved to a new entry.
    fn is_dead(&self, entry: &Entry) -> bool {
        let Some(index) = self.world.oracle.owner(entry.id) else { return !self.is_stormy() };
        let process = &self.world.processes[index];
        let has_moved = process.machine.entry() != entry.id && !self.is_stormy();
        let has_ended = !process.alive || process.machine.has_left() || has_moved;
        has_ended && process.running_elsewhere().next().is_none()
    }

    fn forget_the_dead(&mut self) {
        let is_written_off =
            |entry: &&Entry| entry.presence == Presence::Lost || entry.kept_for_verdict;
        let dead = self.world.store.entries().filter(is_written_off).filter(|it| self.is_dead(it));
        let serials: Vec<_> = dead.map(|entry| entry.serial).collect();
        if !serials.is_empty() {
            self.send_command(*ADMIN, Command::Forget { serials });
        }
    }

    /// Keeps trying until the ledger has a successor.
    pub(super) fn recover(&mut self) {
        if self.world.oracle.history == History::Lost {
            let (retire, force) =
                (self.world.store.identity().lineage.ledger, !self.world.store.is_halted());
            let never_fail_open = !self.has_modes;
            self.send_command(
                *ADMIN,
                Command::Recover { retire, successor: SUCCESSOR, force, never_fail_open },
            );
            self.after(self.lease / 4, Step::Recover);
        }
    }

    pub(super) fn in_force(&self) -> Vec<Epoch> {
        let mut in_force = Vec::new();
        for record in self.world.store.records() {
            match &record.event {
                Recorded::Stop { .. } | Recorded::Pause { .. } => in_force.push(record.epoch),
                Recorded::Resume { lifts, .. } => in_force.retain(|epoch| !lifts.contains(epoch)),
                _ => {}
            }
        }
        in_force
    }

    /// Lifts everything, cancels what the dead had handed elsewhere, and forgets them.
    pub(super) fn tidy_up(&mut self) {
        self.note_verdicts();
        let epochs = self.in_force();
        if !epochs.is_empty() {
            self.send_command(*ADMIN, Command::Override { epochs });
        }
        self.remove_budgets();
        for process in self.world.processes.iter_mut().filter(|process| !process.alive) {
            process.actions.clear();
        }
        self.forget_the_dead();
        self.dispatch([]);
    }
}
