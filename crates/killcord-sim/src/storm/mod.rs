//! One seed's run: a random fleet, random work and random faults, and then a calm in which
//! everything must come right.

mod activity;
mod budgets;
mod coverage;
mod faults;
mod liveness;
mod operator;
mod people;

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::time::Duration;

use fastrand::Rng;
use killcord_proto::base::format::Format;
use killcord_proto::base::ids::Digest;
use killcord_proto::base::limits;
use killcord_proto::base::scope::Scope;
use killcord_proto::controller::{Command, Config};
use killcord_proto::store::rows::Snapshot;
use killcord_proto::store::verdict::VerdictState;
use killcord_sim::event::{Event, Party};
use killcord_sim::oracle::Judged;
use killcord_sim::process::{Clock, Held};
use killcord_sim::store;
use killcord_sim::world::World;

#[cfg(test)]
pub use self::coverage::MUST_REACH;
use self::faults::Faults;

/// `prod/a` must not cover `prod/a-b`, and `%` sorts before the root's `*`.
const OWN: [&str; 6] = ["prod/a/1", "prod/a/2", "prod/a", "prod/a-b", "prod/b/1", "%c3%a9/1"];
const ZONES: [&str; 3] = ["zone/1", "zone/2", "zone/3"];
const TOOLS: [&str; 3] = ["tools/email", "tools/email/send", "tools/shell"];
const WIDE: [&str; 4] = ["prod", "prod/a", "tools", "zone"];
const WORKERS_TOKEN: &str = "workers";

/// A new ledger, one that has yet to be upgraded, and one with a history.
static LEDGERS: LazyLock<[Snapshot; 3]> = LazyLock::new(|| {
    [(Format::NEWEST, 0), (Format::FIRST, 0), (Format::NEWEST, 12)]
        .map(|(format, old_drills)| store::genesis(format, old_drills))
});

/// How much goes wrong. Under the first two, no worker may ever be held by a lapse.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Weather {
    Calm,
    OneControllerFails,
    Storm,
}

#[expect(clippy::large_enum_variant, reason = "most steps are deliveries")]
enum Step {
    Deliver(Event),
    Wake(Party),
    Work(usize),
    Spend(usize),
    Operate,
    Fault,
    Restart(usize),
    LoseHistory,
    Recover,
}

struct Storm<'a> {
    world: World,
    random: Rng,
    weather: Weather,
    /// The lease that most workers have. Everything else is timed by it.
    lease: Duration,
    steps: BTreeMap<(Duration, u64), Step>,
    /// Whether some workers observe or fail open.
    has_modes: bool,
    has_budgets: bool,
    /// Whether there are sign-ins, locks and deadlines.
    has_people: bool,
    scheduled: u64,
    wakes: BTreeMap<Party, Duration>,
    faults: Faults,
    faults_end: Duration,
    /// Tickets, each with when it was queued.
    queue: Vec<(Duration, Held)>,
    /// Those that may be sent again.
    commands: Vec<Command>,
    /// Every secret that an agent has been offered, with that agent's scope.
    agents: Vec<(Digest, Scope)>,
    suspended: BTreeSet<usize>,
    dead_pods: BTreeSet<usize>,
    /// Workers that have been able to act. The others are still joining, and have no work to hold.
    started: BTreeSet<usize>,
    reached: BTreeSet<&'static str>,
    history: Option<&'a mut Vec<String>>,
}

/// Gives what the run reached, or the first violation.
pub fn run(seed: u64, history: Option<&mut Vec<String>>) -> Result<BTreeSet<&'static str>, String> {
    let mut random = Rng::with_seed(seed);
    let weather =
        [Weather::Calm, Weather::OneControllerFails, Weather::Storm][random.usize(..8).min(2)];
    let lease = Duration::from_secs([1, 5, 5, 20][random.usize(..4)]);
    let config = Config {
        max_lease: lease * 4,
        forget_after: lease * [2, 1000][random.usize(..2)],
        // A small slice makes a few records fill a frame, an archive or a write.
        slice: [1, 2, 4, limits::NOTICES_PER_FRAME][random.usize(..4)],
        ..Config::default()
    };
    let rows = LEDGERS[[0, 0, 0, 1, 1, 1, 1, 2][random.usize(..8)]].clone();
    let mut storm = Storm {
        has_modes: rows.format() >= Format::MODES && random.bool(),
        has_budgets: random.usize(..3) == 0,
        has_people: random.usize(..3) == 0,
        world: World::new(config, rows),
        faults: Faults::new(&mut random, weather),
        faults_end: lease * random.u32(4..10),
        random,
        weather,
        lease,
        steps: BTreeMap::new(),
        scheduled: 0,
        wakes: BTreeMap::new(),
        queue: Vec::new(),
        commands: Vec::new(),
        agents: Vec::new(),
        suspended: BTreeSet::new(),
        dead_pods: BTreeSet::new(),
        started: BTreeSet::new(),
        reached: BTreeSet::new(),
        history,
    };
    catch_unwind(AssertUnwindSafe(|| storm.run()))
        .unwrap_or_else(|_| Err("a machine panicked".into()))?;
    Ok(storm.reached)
}

impl Storm<'_> {
    fn run(&mut self) -> Judged {
        let controllers = if self.weather == Weather::OneControllerFails {
            3
        } else {
            [1, 2, 3, 3][self.random.usize(..4)]
        };
        for _ in 0..controllers {
            let (clock, wall_ahead) =
                (self.clock(), Duration::from_secs([0, 10, 10, 20][self.random.usize(..4)]));
            self.reach_if(wall_ahead.as_secs() != 10, "fault: wall clock 10 s out");
            self.world.add_controller(clock, wall_ahead)?;
        }
        let workers = if self.random.usize(..50) == 0 {
            self.random.usize(20..=50)
        } else {
            self.random.usize(1..=5)
        };
        self.reach_if(workers >= 20, "fleet: 20 to 50 workers");
        self.reach_if(self.weather != Weather::Storm, "fleet: must never lapse");
        for _ in 0..workers {
            self.start_new_process()?;
        }
        self.create_tokens();
        if self.has_budgets {
            self.set_a_budget();
        }
        self.dispatch((0..controllers).map(Party::Controller));
        self.after(Duration::ZERO, Step::Operate);
        self.after(Duration::ZERO, Step::Fault);
        if self.weather == Weather::Storm && self.random.usize(..4) == 0 {
            let time = self.up_to(self.faults_end);
            self.at(time, Step::LoseHistory);
        }

        // Long enough for the last delayed message, and then for the longest lease and grace to be
        // waited out on the slowest clock.
        self.run_until(self.faults_end + self.lease * 9)?;
        self.require_settled(VerdictState::Fenced)?;
        self.require_allowances_settled()?;
        self.require_deadlines_met()?;
        for _ in 0..2 {
            self.tidy_up();
            self.run_until(self.world.now + self.lease)?;
        }
        self.require_settled(VerdictState::Stopped)?;
        self.require_working()
    }

    fn is_stormy(&self) -> bool {
        self.world.now < self.faults_end
    }

    fn run_until(&mut self, end: Duration) -> Judged {
        while let Some(next) = self.steps.first_entry().filter(|next| next.key().0 <= end) {
            let ((now, _), step) = next.remove_entry();
            self.world.now = now;
            let party = match &step {
                Step::Deliver(event) => event.route().1,
                Step::Wake(party) => *party,
                Step::Work(index) | Step::Spend(index) => Party::Process(*index),
                Step::Restart(index) => Party::Controller(*index),
                Step::Operate | Step::Fault | Step::LoseHistory | Step::Recover => Party::Operator,
            };
            let host = match party {
                Party::Process(index) => {
                    Party::Process(self.world.agent_of(index).unwrap_or(index))
                }
                other => other,
            };
            if let Some(until) = self.faults.paused_until(host, now) {
                self.at(until, step);
                continue;
            }
            self.require_not_held(party)?;
            match step {
                Step::Deliver(event) => {
                    self.note_delivery(&event);
                    self.world.deliver(event)?;
                }
                Step::Wake(_) if self.wakes.get(&party).is_some_and(|due| *due <= now) => {
                    self.wakes.remove(&party);
                    self.world.wake(party)?;
                }
                Step::Wake(_) => continue,
                Step::Work(index) => self.work(index)?,
                Step::Spend(index) => self.spend(index)?,
                Step::Operate => self.operate()?,
                Step::Fault => self.fault()?,
                Step::LoseHistory => self.lose_history()?,
                Step::Recover => self.recover(),
                Step::Restart(index) => {
                    self.note(|| format!("controller {index} starts"));
                    self.world.start_controller(index)?;
                }
            }
            self.note_if_started(party);
            self.world.responses.clear();
            // A keeper freezes and thaws the guards in its tree.
            let guards = if let Party::Keeper(index) = party {
                self.world.guards_in(index)
            } else {
                Vec::new()
            };
            self.dispatch(guards.into_iter().map(Party::Process).chain([party]));
        }
        self.world.now = end;
        Ok(())
    }

    /// Puts what was just sent on its way, and sets the timers of the parties that ran.
    fn dispatch(&mut self, parties: impl IntoIterator<Item = Party>) {
        for event in std::mem::take(&mut self.world.sent) {
            self.send(event);
        }
        // A node's agent and its pods' keeper act on all its pods.
        let with_its_node = |party| {
            let (Party::Process(index) | Party::Keeper(index)) = party else { return vec![party] };
            let Some(agent) = self.world.agent_of(index) else { return vec![party] };
            let keepers = self.world.pods_of(agent).into_iter().map(Party::Keeper);
            keepers.chain([Party::Process(agent)]).collect()
        };
        for party in parties.into_iter().flat_map(with_its_node).collect::<Vec<_>>() {
            if let Some(due) = self
                .world
                .wake_at(party)
                .filter(|due| self.wakes.get(&party).is_none_or(|set| due < set))
            {
                self.wakes.insert(party, due);
                self.at(due.max(self.world.now), Step::Wake(party));
            }
        }
    }

    fn at(&mut self, time: Duration, step: Step) {
        self.scheduled += 1;
        self.steps.insert((time, self.scheduled), step);
    }

    fn after(&mut self, delay: Duration, step: Step) {
        self.at(self.world.now + delay, step);
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        most.mul_f64(self.random.f64())
    }

    /// Mostly at an extreme, since that is where a missing margin shows.
    fn clock(&mut self) -> Clock {
        let percent = [90, 110, 90, 110, 100, self.random.u64(90..=110)][self.random.usize(..6)];
        self.reach_if(percent.abs_diff(100) == 10, "fault: boot clock 10% fast or slow");
        Clock { percent, booted_ago: Duration::from_secs(self.random.u64(1..100_000)) }
    }

    fn note(&mut self, line: impl FnOnce() -> String) {
        let now = self.world.now.as_secs_f64();
        if let Some(history) = &mut self.history {
            history.push(format!("{now:9.4}s  {}", line()));
        }
    }

    fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[self.random.usize(..from.len())]
    }
}
