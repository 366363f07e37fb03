//! A world for telling stories in. Its network takes no time and loses nothing, unless the story says
//! otherwise, and the oracle judges every step.
//!
//! Workers are called by name, and a token's secret is its name.

mod operator;
pub mod people;
pub mod vectors;
mod workers;

use std::collections::VecDeque;
use std::time::Duration;

use killcord_proto::base::format::Format;
use killcord_proto::base::spec::Spec;
use killcord_proto::controller::{Config, Controller};
use killcord_proto::store::rows::{Snapshot, Written};

use crate::event::{Event, Party};
use crate::process::{Clock, Start};
use crate::world::World;
use crate::{scope, store};

type Filter = Box<dyn Fn(&Event) -> bool>;

/// Ends a story in which the machines go round in circles.
const MOST_STEPS: usize = 5000;

pub struct Fleet {
    pub world: World,
    /// Every event that has been delivered, in order.
    pub delivered: Vec<Event>,
    /// While this is set, each write is reported as of unknown outcome, and is lost.
    pub writes_fail: bool,
    holding_back: Vec<Filter>,
    held_back: Vec<Event>,
    cut_off: Vec<Party>,
    commands: u64,
}

/// A story ends at the first thing that the oracle objects to.
#[track_caller]
fn judged<T>(outcome: Result<T, String>) -> T {
    outcome.unwrap_or_else(|violation| panic!("{violation}"))
}

impl Fleet {
    pub const LEASE: Duration = Duration::from_secs(5);
    pub const MAX_LEASE: Duration = Duration::from_secs(20);
    pub const FORGET_AFTER: Duration = Duration::from_secs(60);

    /// One controller, and a worker of each name in `prod/NAME`.
    pub fn running(names: &[&str]) -> Self {
        let mut fleet = Self::on(Self::config(), store::genesis(Format::NEWEST, 0));
        for name in names {
            fleet.join(Self::spec(name));
        }
        fleet
    }

    /// One controller, on a store that holds these rows.
    pub fn on(config: Config, rows: Snapshot) -> Self {
        let mut fleet = Self {
            world: World::new(config, rows),
            delivered: Vec::new(),
            writes_fail: false,
            holding_back: Vec::new(),
            held_back: Vec::new(),
            cut_off: Vec::new(),
            commands: 0,
        };
        fleet.add_controller(Clock::TRUE);
        fleet
    }

    pub fn config() -> Config {
        Config { max_lease: Self::MAX_LEASE, forget_after: Self::FORGET_AFTER, ..Config::default() }
    }

    /// A worker in `prod/NAME`, which watches `tools`.
    pub fn spec(name: &str) -> Spec {
        Spec {
            name: name.into(),
            scopes: vec![scope(&format!("prod/{name}"))],
            watch: vec![scope("tools")],
            lease_ms: Self::LEASE.as_millis() as u64,
            ..Spec::default()
        }
    }

    pub fn add_controller(&mut self, clock: Clock) {
        judged(self.world.add_controller(clock, Duration::ZERO));
        self.settle();
    }

    pub fn controller(&self, index: usize) -> &Controller {
        self.world.controllers[index].machine.as_ref().expect("that controller is down")
    }

    pub fn crash_controller(&mut self, index: usize) {
        judged(self.world.crash_controller(index));
        self.settle();
    }

    pub fn start_controller(&mut self, index: usize) {
        judged(self.world.start_controller(index));
        self.settle();
    }

    /// The worker takes a grant as soon as it can, which [`Fleet::check`] and [`Fleet::begin`] use.
    pub fn join(&mut self, start: impl Into<Start>) {
        let start = start.into();
        let name = start.spec.name.clone();
        judged(self.world.start_process(start));
        self.settle();
        self.take_grant(&name);
    }

    /// Until [`Fleet::reconnect`], all that goes between it and a controller is lost.
    pub fn cut_off(&mut self, name: &str) {
        self.cut_off.push(Party::Process(self.index(name)));
    }

    pub fn reconnect(&mut self, name: &str) {
        let party = Party::Process(self.index(name));
        self.cut_off.retain(|other| *other != party);
    }

    /// Keeps such events from arriving, until [`Fleet::take_held_back`] or [`Fleet::release`].
    pub fn hold_back(&mut self, filter: impl Fn(&Event) -> bool + 'static) {
        self.holding_back.push(Box::new(filter));
    }

    pub fn take_held_back(&mut self) -> Vec<Event> {
        self.holding_back.clear();
        std::mem::take(&mut self.held_back)
    }

    pub fn release(&mut self) {
        let held_back = self.take_held_back();
        self.deliver(held_back);
    }

    /// The worker renews now, and what it is sent in reply is handed to the story.
    pub fn hold_next_reply(&mut self, name: &str) -> Vec<Event> {
        let worker = Party::Process(self.index(name));
        self.hold_back(move |event| event.route().1 == worker);
        self.renew(name);
        self.take_held_back()
    }

    /// They arrive even at a worker that is cut off.
    pub fn deliver(&mut self, events: Vec<Event>) {
        events.into_iter().for_each(|event| self.arrive(event));
        self.settle();
    }

    fn arrive(&mut self, event: Event) {
        judged(self.world.deliver(event.clone()));
        self.note_delivered(&event);
        self.delivered.push(event);
    }

    /// Delivers what has been sent, and all that follows from it, in no time.
    pub fn settle(&mut self) {
        let mut in_flight = VecDeque::new();
        for _ in 0..MOST_STEPS {
            self.world.sent.iter().for_each(|event| self.note_sent(event));
            in_flight.extend(self.world.sent.drain(..));
            let event = match in_flight.pop_front() {
                None => return,
                Some(event) if self.is_lost(&event) => continue,
                Some(event) if self.holding_back.iter().any(|filter| filter(&event)) => {
                    self.held_back.push(event);
                    continue;
                }
                Some(Event::Write(Some(life), ..)) if self.writes_fail => {
                    Event::Written(life, Written::Unknown("the disk is full".into()))
                }
                Some(event) => event,
            };
            self.arrive(event);
        }
        panic!("the messages never end");
    }

    fn is_lost(&self, event: &Event) -> bool {
        let (from, to) = event.route();
        let is_network = matches!(from, Party::Controller(_)) || matches!(to, Party::Controller(_));
        is_network && (self.cut_off.contains(&from) || self.cut_off.contains(&to))
    }

    /// Lets that much true time go by.
    pub fn pass(&mut self, time: Duration) {
        let end = self.world.now + time;
        self.settle();
        for _ in 0..MOST_STEPS {
            let Some((due, party)) = self.next_wake().filter(|(due, _)| *due <= end) else {
                return self.world.now = end;
            };
            self.world.now = self.world.now.max(due);
            judged(self.world.wake(party));
            self.settle();
        }
        panic!("the timers never end");
    }

    fn next_wake(&self) -> Option<(Duration, Party)> {
        let controllers = (0..self.world.controllers.len()).map(Party::Controller);
        let hosts = (0..self.world.processes.len())
            .flat_map(|index| [Party::Process(index), Party::Keeper(index)]);
        controllers.chain(hosts).filter_map(|party| Some((self.world.wake_at(party)?, party))).min()
    }
}
