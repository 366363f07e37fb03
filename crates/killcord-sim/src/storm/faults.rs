//! What goes wrong, and how each message fares.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use killcord_proto::base::ids::Revision;
use killcord_proto::controller::Command;
use killcord_proto::store::rows::Written;

use super::operator::SUCCESSOR;
use super::{Step, Storm, Weather};
use killcord_sim::event::{Event, Party};
use killcord_sim::oracle::Judged;

const LATENCY: Duration = Duration::from_millis(1);
/// The controller that fails under [`Weather::OneControllerFails`].
const UNLUCKY: usize = 1;

/// Each outage holds the true time at which it ends.
pub(super) struct Faults {
    /// The chance, for each message, of being lost, of being doubled, and of being delayed.
    lossiness: f64,
    store_flakiness: f64,
    paused: BTreeMap<Party, Duration>,
    /// One direction each.
    cut: BTreeMap<(Party, Party), Duration>,
    /// When the last thing written to each pipe arrives.
    pipes: BTreeMap<(Party, Party), Duration>,
    stuck_replicas: BTreeMap<usize, Duration>,
}

impl Faults {
    pub fn new(random: &mut Rng, weather: Weather) -> Self {
        let mut chance = || {
            if weather == Weather::Storm { [0.0, 0.01, 0.05, 0.15][random.usize(..4)] } else { 0.0 }
        };
        let (paused, cut, pipes, stuck_replicas) = Default::default();
        Self { lossiness: chance(), store_flakiness: chance(), paused, cut, pipes, stuck_replicas }
    }

    pub fn paused_until(&self, party: Party, now: Duration) -> Option<Duration> {
        self.paused.get(&party).copied().filter(|until| *until > now)
    }
}

impl Storm<'_> {
    fn happens(&mut self, chance: f64, what: &'static str) -> bool {
        let happens = self.is_stormy() && self.random.f64() < chance;
        self.reach_if(happens, what);
        happens
    }

    pub(super) fn send(&mut self, event: Event) {
        let (now, route) = (self.world.now, event.route());
        let cut_until = self.faults.cut.get(&route).copied().filter(|until| *until > now);
        match route {
            // A pipe on one host: in order, and never lost, though its reader may be slow.
            (Party::Keeper(_), _) | (_, Party::Keeper(_)) => {
                let is_slow =
                    self.happens(self.faults.lossiness, "fault: a keeper's pipe read late");
                let delay = if is_slow { self.up_to(self.lease / 2) } else { LATENCY };
                let last = self.faults.pipes.entry(route).or_default();
                let arrival = (*last).max(now + delay);
                *last = arrival;
                self.at(arrival, Step::Deliver(event));
            }
            (Party::Store, _) | (_, Party::Store) => {
                self.send_by_store_client(event, cut_until.unwrap_or(now))
            }
            _ if cut_until.is_some()
                || self.happens(self.faults.lossiness, "fault: message lost") =>
            {
                self.note(|| format!("LOST  {event}"));
            }
            _ => {
                let repeatable = match &event {
                    // A controller makes a new secret for each request, so no two of these are the same.
                    Event::Command(
                        ..,
                        Command::CreateToken { .. } | Command::RotateToken { .. },
                    ) => false,
                    other => matches!(
                        other,
                        Event::ToController(..)
                            | Event::Bundle(..)
                            | Event::ToWorker(..)
                            | Event::Command(..)
                    ),
                };
                if repeatable && self.happens(self.faults.lossiness, "fault: message doubled") {
                    let delay = self.up_to(self.lease * 2);
                    self.after(delay, Step::Deliver(event.clone()));
                }
                let delay = self.delay(self.faults.lossiness);
                // Spread like a join's first round trips, so that the two meet in one write.
                let spread = if route.0 == Party::Operator {
                    self.up_to(LATENCY * 12)
                } else {
                    Duration::ZERO
                };
                self.after(delay + spread, Step::Deliver(event));
            }
        }
    }

    fn delay(&mut self, chance: f64) -> Duration {
        if self.happens(chance, "fault: message delayed and reordered") {
            return self.up_to(self.lease * 2).mul_f64(self.random.f64());
        }
        LATENCY + self.up_to(LATENCY)
    }

    /// A store's client loses nothing silently: it is slow, or it reports a failure.
    fn send_by_store_client(&mut self, event: Event, not_before: Duration) {
        let flakiness = self.faults.store_flakiness;
        let unknown = || Written::Unknown("timed out".into());
        let event = match event {
            Event::Write(Some(life), ..)
                if self.happens(flakiness, "fault: write of unknown outcome, lost") =>
            {
                Event::Written(life, unknown())
            }
            Event::Write(Some(life), previous, write)
                if self.happens(flakiness, "fault: write of unknown outcome, saved") =>
            {
                let delay = self.delay(0.5);
                self.after(delay, Step::Deliver(Event::Write(None, previous, write)));
                Event::Written(life, unknown())
            }
            Event::Barrier(life, id, _)
                if self.happens(flakiness / 2.0, "fault: barrier failed") =>
            {
                Event::BarrierEnded(life, id, Err("no leader".into()))
            }
            other => other,
        };
        let stuck_until = match event {
            Event::Follow(controller, _) => self.faults.stuck_replicas.get(&controller).copied(),
            _ => None,
        };
        let delay = self.delay(flakiness / 2.0);
        self.at(not_before.max(stuck_until.unwrap_or_default()) + delay, Step::Deliver(event));
    }

    /// The store goes back to some earlier revision, by an accident or by a restore.
    pub(super) fn lose_history(&mut self) -> Judged {
        let back = self.pick(&[1, 3, 10, 1000]);
        let to =
            Revision(self.world.store.head.revision.0.saturating_sub(self.random.u64(1..=back)));
        if self.random.usize(..3) == 0 {
            self.reach("fault: backup restored");
            self.note(|| format!("a backup of revision {to} is restored"));
            return self.world.restore(to, SUCCESSOR);
        }
        self.reach("fault: store rolled back");
        self.note(|| format!("the store is rolled back to revision {to}"));
        self.world.roll_back(to);
        let noticed_at = (self.world.now + self.up_to(self.lease * 3)).min(self.faults_end);
        self.at(noticed_at, Step::Recover);
        Ok(())
    }

    pub(super) fn fault(&mut self) -> Judged {
        if !self.is_stormy() || self.weather == Weather::Calm {
            return Ok(());
        }
        let (controllers, index) =
            (self.world.controllers.len(), self.random.usize(..self.world.processes.len()));
        let (controller, kind) = match self.weather {
            Weather::OneControllerFails => (UNLUCKY, self.random.usize(..5)),
            _ => (self.random.usize(..controllers), self.random.usize(..11)),
        };
        let (worker, node) = (
            Party::Process(self.world.agent_of(index).unwrap_or(index)),
            Party::Controller(controller),
        );
        let until = (self.world.now + self.up_to(self.lease * 5)).min(self.faults_end);
        let mut cut = |from: Party, to: Party, outward: bool| {
            _ = self.faults.cut.insert(if outward { (from, to) } else { (to, from) }, until)
        };
        let (what, whom) = match kind {
            0 if self.world.controllers[controller].machine.is_some() => {
                self.world.crash_controller(controller)?;
                let restart = if self.random.bool() { until } else { self.world.now + LATENCY };
                self.at(restart, Step::Restart(controller));
                ("fault: controller crashed", node)
            }
            0 | 1 => {
                self.faults.paused.insert(node, until);
                ("fault: controller paused", node)
            }
            2 => {
                cut(node, Party::Store, self.random.bool());
                ("fault: controller cut off from the store", node)
            }
            3 => {
                self.faults.stuck_replicas.insert(controller, until);
                ("fault: replica stuck on old data", node)
            }
            4 => {
                cut(worker, node, self.random.bool());
                ("fault: one-way partition", worker)
            }
            5..8 => {
                let outward = self.random.bool();
                for each in 0..controllers {
                    cut(worker, Party::Controller(each), outward);
                }
                ("fault: one-way partition", worker)
            }
            8 => {
                self.faults.paused.insert(worker, until);
                ("fault: worker paused", worker)
            }
            9.. if self.world.is_pod(index) => {
                self.restart_agent(index);
                if kind > 9 {
                    self.faults.paused.insert(worker, until);
                }
                ("fault: a node's agent restarted", worker)
            }
            9 => {
                self.world.crash_process(index);
                self.start_process_like(index)?;
                ("fault: worker crashed", worker)
            }
            _ => {
                self.faults.paused.insert(worker, until);
                self.start_process_like(index)?;
                ("fault: worker replaced while still running", worker)
            }
        };
        self.reach(what);
        self.note(|| format!("{what}: {whom}, until {:.4}s", until.as_secs_f64()));
        let pause = self.up_to(self.lease * 3 / 2);
        self.after(pause, Step::Fault);
        Ok(())
    }
}
