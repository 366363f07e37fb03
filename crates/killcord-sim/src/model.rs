//! Every schedule of a small world, within bounds.
//!
//! One worker with a slow clock, two controllers with fast ones, and a lease of one second. Left
//! alone, events arrive in order and time passes only when none is in flight. At any step, an
//! operator may stop the worker through either controller, and the worker may end its action or
//! leave. So may up to `faults` of the choices in [`Fault`].

use std::collections::VecDeque;
use std::time::Duration;

use killcord_proto::base::format::Format;
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::scope::Scope;
use killcord_proto::base::spec::Spec;
use killcord_proto::controller::{Command, Config};
use killcord_proto::store::rows::Written;
use killcord_proto::store::verdict::VerdictState;
use killcord_sim::process::Start;
use killcord_sim::store::{self, ADMIN};
use stateright::{Checker, Model, Property};

use killcord_sim::event::{Event, Party};
use killcord_sim::oracle::Judged;
use killcord_sim::process::Clock;
use killcord_sim::world::World;

const LEASE: Duration = Duration::from_secs(1);
/// Choices are made up to here: through the join and the renewal after it.
const CHOICES_END: Duration = Duration::from_millis(300);
/// Long enough for a lease from then to run out, and to be waited out.
const HORIZON: Duration = Duration::from_millis(1600);
const PARTIES: [Party; 3] = [Party::Process(0), Party::Controller(0), Party::Controller(1)];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// Keeps the next event back, to arrive at any later pause, or never.
    Delay,
    /// Delivers the next message, and keeps a copy back likewise.
    Double,
    /// The next write is reported as unknown, and is kept back likewise.
    UnknownWrite,
    /// From here on nothing passes to or from the worker.
    CutWorkerOff,
    Restart(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Choice {
    Proceed,
    Release(usize),
    Stop(usize),
    EndAction,
    Leave,
    Fault(Fault),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct State {
    world: World,
    in_flight: VecDeque<Event>,
    kept_back: Vec<Event>,
    faults_left: u8,
    cut_off: bool,
    stop_sent: bool,
    began: bool,
    violation: Option<String>,
}

impl State {
    fn next_wake(&self) -> Option<(Duration, Party)> {
        PARTIES
            .into_iter()
            .filter_map(|party| Some((self.world.wake_at(party)?, party)))
            .min()
            .filter(|(due, _)| *due <= HORIZON)
    }

    fn take(&mut self, choice: Choice) -> Judged {
        self.faults_left -= u8::from(matches!(choice, Choice::Fault(_)));
        match choice {
            Choice::Proceed => match self.in_flight.pop_front() {
                Some(event) => self.world.deliver(event)?,
                None => {
                    let (due, party) = self.next_wake().expect("it was offered");
                    self.world.now = self.world.now.max(due);
                    self.world.wake(party)?;
                }
            },
            Choice::Release(which) => self.world.deliver(self.kept_back.remove(which))?,
            Choice::Stop(controller) => {
                self.stop_sent = true;
                let stop = Command::Restrict {
                    kind: RestrictionKind::Stop,
                    target: Scope::root().into(),
                    id: "stop".into(),
                    terms: Default::default(),
                };
                self.world.deliver(Event::Command(controller, *ADMIN, stop))?;
            }
            Choice::EndAction => self.world.end_action(0, 0),
            Choice::Leave => self.world.processes[0].machine.leave(),
            Choice::Fault(Fault::Delay) => self.kept_back.extend(self.in_flight.pop_front()),
            Choice::Fault(Fault::Double) => self.kept_back.extend(self.in_flight.front().cloned()),
            Choice::Fault(Fault::UnknownWrite) => {
                let Some(Event::Write(Some(life), previous, write)) = self.in_flight.pop_front()
                else {
                    unreachable!("it was offered")
                };
                self.kept_back.push(Event::Write(None, previous, write));
                self.world.deliver(Event::Written(life, Written::Unknown("timed out".into())))?;
            }
            Choice::Fault(Fault::CutWorkerOff) => self.cut_off = true,
            Choice::Fault(Fault::Restart(controller)) => {
                self.world.crash_controller(controller)?;
                self.world.start_controller(controller)?;
            }
        }
        self.work(matches!(choice, Choice::EndAction | Choice::Leave))?;
        self.in_flight.extend(self.world.sent.drain(..));
        self.world.responses.clear();
        let touches_worker = |event: &Event| {
            matches!(event.route(), (Party::Process(_), _) | (_, Party::Process(_)))
        };
        self.in_flight.retain(|event| !(self.cut_off && touches_worker(event)));
        Ok(())
    }

    /// The worker takes one grant and begins one action, each as early as it can.
    fn work(&mut self, has_news: bool) -> Judged {
        let takes_grant = self.world.processes[0].grants.is_empty();
        if takes_grant {
            let grant = self.world.take_grant(0)?;
            self.world.processes[0].grants.extend(grant);
        }
        if !self.began && !self.world.processes[0].grants.is_empty() {
            self.began = self.world.begin_action(0, 0)?.is_ok();
        }
        if has_news || takes_grant { self.world.run_process(0) } else { Ok(()) }
    }

    fn has_reported(&self, proof: VerdictState) -> bool {
        self.world.oracle.placed.values().any(|placed| placed.reported == proof)
    }
}

struct SmallFleet {
    faults: u8,
}

impl Model for SmallFleet {
    type State = State;
    type Action = Choice;

    fn init_states(&self) -> Vec<State> {
        let mut world = World::new(
            Config { max_lease: LEASE, ..Config::default() },
            store::genesis(Format::NEWEST, 0),
        );
        let clock = |percent| Clock { percent, booted_ago: LEASE };
        for _ in 0..2 {
            world.add_controller(clock(110), Duration::ZERO).expect("nothing has happened");
            while !world.sent.is_empty() {
                let event = world.sent.remove(0);
                world.deliver(event).expect("nothing has happened");
            }
        }
        let scopes = vec![Scope::parse("prod").expect("it is a scope")];
        let spec = Spec { name: "worker".into(), scopes, lease_ms: 1000, ..Spec::default() };
        world
            .start_process(Start { clock: clock(90), ..spec.into() })
            .expect("nothing has happened");
        let in_flight = world.sent.drain(..).collect();
        let (kept_back, faults_left) = (Vec::new(), self.faults);
        vec![State {
            world,
            in_flight,
            kept_back,
            faults_left,
            cut_off: false,
            stop_sent: false,
            began: false,
            violation: None,
        }]
    }

    fn actions(&self, state: &State, choices: &mut Vec<Choice>) {
        if state.violation.is_some() {
            return;
        }
        let (process, next) = (&state.world.processes[0], state.in_flight.front());
        let mut offer = |possible: bool, choice: Choice| {
            if possible {
                choices.push(choice);
            }
        };
        offer(next.is_some() || state.next_wake().is_some(), Choice::Proceed);
        for which in 0..state.kept_back.len() {
            offer(next.is_none(), Choice::Release(which));
        }
        if state.world.now > CHOICES_END {
            return;
        }
        for controller in 0..2 {
            offer(!state.stop_sent, Choice::Stop(controller));
        }
        offer(!process.actions.is_empty(), Choice::EndAction);
        offer(
            state.began && process.actions.is_empty() && !process.machine.is_leaving(),
            Choice::Leave,
        );
        let mut offer = |possible: bool, fault: Fault| {
            offer(possible && state.faults_left > 0, Choice::Fault(fault))
        };
        offer(next.is_some(), Fault::Delay);
        offer(matches!(next, Some(Event::ToController(..) | Event::ToWorker(..))), Fault::Double);
        offer(matches!(next, Some(Event::Write(Some(_), ..))), Fault::UnknownWrite);
        offer(!state.cut_off, Fault::CutWorkerOff);
        for controller in 0..2 {
            offer(true, Fault::Restart(controller));
        }
    }

    fn next_state(&self, state: &State, choice: Choice) -> Option<State> {
        let mut next = state.clone();
        next.violation = next.take(choice).err();
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("the rules hold", |_, state: &State| state.violation.is_none()),
            Property::sometimes("a stop is fenced", |_, state: &State| {
                state.has_reported(VerdictState::Fenced)
            }),
            Property::sometimes("a stop ends work that had begun", |_, state: &State| {
                state.began && state.has_reported(VerdictState::Stopped)
            }),
        ]
    }
}

/// Gives the number of distinct states, or the steps to a violation.
pub fn check(faults: u8) -> Result<usize, String> {
    let checker =
        SmallFleet { faults }.checker().threads(crate::threads_available()).spawn_dfs().join();
    if let Some(path) = checker.discovery("the rules hold") {
        let violation = path.last_state().violation.clone().unwrap_or_default();
        let line = |(state, choice): (State, Option<Choice>)| {
            let what = match (choice?, state.in_flight.front()) {
                (Choice::Proceed, Some(event)) => event.to_string(),
                (Choice::Proceed, None) => return None,
                (Choice::Release(which), _) => format!("late: {}", state.kept_back[which]),
                (other, _) => format!("{other:?}"),
            };
            Some(format!("{:7.4}s  {what}\n", state.world.now.as_secs_f64()))
        };
        return Err(format!(
            "{}the model check fails: {violation}",
            path.into_vec().into_iter().filter_map(line).collect::<String>()
        ));
    }
    match checker.discoveries().len() {
        2 => Ok(checker.unique_state_count()),
        _ => {
            Err("the model check fails: it never reached a verdict, so it has shown nothing".into())
        }
    }
}
