//! People are told at least once, whichever controllers die.

use killcord_proto::base::budget::Then;
use killcord_proto::controller::notifications::{
    Courier, Errand, Notification, TAKE_OVER_AFTER, Topic,
};

use crate::budgets::{set, spend, terms};
use crate::prelude::*;

const PATIENCE: Duration = Duration::from_secs(30);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq)]
enum Recipient {
    Up,
    Down,
    /// It takes them, and their sender dies before it can store that.
    KillsItsSender,
}

struct Told {
    fleet: Fleet,
    couriers: Vec<Option<Courier>>,
    received: Vec<Notification>,
}

impl Told {
    fn by_two_controllers() -> Self {
        let mut fleet = Fleet::running(&["a"]);
        fleet.stop("before/anybody/listened");
        fleet.add_controller(Clock::TRUE);
        let courier = |index| {
            Some(Courier::new(
                "ops",
                Topic::ALL.into(),
                PATIENCE,
                index as u32,
                fleet.controller(index).state(),
            ))
        };
        Self { couriers: (0..2).map(courier).collect(), fleet, received: Vec::new() }
    }

    /// Returns the topics that arrived meanwhile.
    fn pass(&mut self, time: Duration, mut recipient: Recipient) -> Vec<Topic> {
        let (end, before) = (self.fleet.world.now + time, self.received.len());
        while self.fleet.world.now < end {
            for (index, slot) in self.couriers.iter_mut().enumerate() {
                let (Some(courier), now) = (&mut *slot, self.fleet.world.time_at(index)) else {
                    continue;
                };
                let controller = self.fleet.world.controllers[index].machine.as_mut().unwrap();
                match courier.next(controller.state(), now) {
                    Some(Errand::Store { expected, new }) => {
                        controller.store_delivery(expected, new)
                    }
                    Some(Errand::Send(_)) if recipient == Recipient::Down => {
                        courier.on_sent(0, true, now.boot)
                    }
                    Some(Errand::Send(all)) => {
                        courier.on_sent(all.len(), false, now.boot);
                        self.received.extend(all);
                        if std::mem::replace(&mut recipient, Recipient::Up)
                            == Recipient::KillsItsSender
                        {
                            *slot = None;
                        }
                    }
                    None => {}
                }
            }
            self.fleet.pass(BETWEEN_LOOKS);
        }
        self.received[before..].iter().map(|it| it.topic).collect()
    }
}

#[test]
fn while_all_is_well_each_is_sent_once_and_in_order() {
    let mut told = Told::by_two_controllers();
    set(&mut told.fleet, terms(5, Then::Pause));
    spend(&mut told.fleet, "a", 9);
    let stop = told.fleet.stop("tools");
    told.fleet.resume(stop);
    assert_eq!(
        told.pass(2 * PATIENCE, Recipient::Up),
        [Topic::Budget, Topic::Trip, Topic::Stop, Topic::Resume]
    );
    assert_eq!(told.received[3].incidents, [told.received[2].id.clone()]);
    assert_eq!(writes(&mut told.fleet, |fleet| fleet.pass(LEASE / 2)), []);
}

#[test]
fn another_controller_takes_over_from_one_that_dies_and_repeats_the_id() {
    let mut told = Told::by_two_controllers();
    told.fleet.stop("prod");
    assert_eq!(told.pass(TAKE_OVER_AFTER / 2, Recipient::KillsItsSender), [Topic::Stop]);
    assert_eq!(told.pass(2 * TAKE_OVER_AFTER, Recipient::Up), [Topic::Stop]);
    assert_eq!(told.received[0].id, told.received[1].id);
}

#[test]
fn a_recipient_that_was_down_misses_nothing() {
    let mut told = Told::by_two_controllers();
    stop_tools(&mut told.fleet, 300);
    assert_eq!(told.pass(PATIENCE, Recipient::Down), []);
    assert_eq!(told.pass(2 * PATIENCE, Recipient::Up), [Topic::Stop; 300]);
}

#[test]
fn a_stop_that_stays_unconfirmed_is_told_of_once_more() {
    let mut told = Told::by_two_controllers();
    told.fleet.cut_off("a");
    told.fleet.stop("prod");
    assert_eq!(told.pass(PATIENCE - LEASE, Recipient::Up), [Topic::Stop]);
    assert_eq!(told.pass(PATIENCE, Recipient::Up), [Topic::Unconfirmed]);
    assert!(told.received[1].summary.ends_with("only fenced after 30s; unconfirmed: a (lapsed)"));
}
