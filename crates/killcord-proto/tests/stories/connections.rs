//! What each end of a connection does when the other is slow, silent, or sends what it should not.

use killcord_proto::base::ids::WorkerId;
use killcord_proto::base::limits;
use killcord_proto::base::role;
use killcord_proto::controller::{ConnectionId, Controller, Output, RequestId};

use crate::prelude::*;

#[test]
fn one_connection_cannot_pile_up_renewals() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_barrier);
    for _ in 0..limits::QUEUED_PER_CONNECTION {
        fleet.renew("a");
    }
    assert_eq!(refusal_of(&fleet, "a"), None);
    fleet.renew("a");
    assert_eq!(refusal_of(&fleet, "a"), Some(Code::Limit));
    fleet.release();
    fleet.renew("a");
    assert_eq!(refusal_of(&fleet, "a"), None);
}

#[test]
fn a_connection_that_is_silent_for_a_lease_is_closed() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.pass(LEASE);
    fleet.hold_back(|event| matches!(event.route(), (Party::Process(_), _)));
    let is_close = |event: &Event| matches!(event, Event::ControllerHungUp(_));
    assert_eq!(count(&mut fleet, is_close, |fleet| fleet.pass(LEASE - MOMENT)), 0);
    assert_eq!(count(&mut fleet, is_close, |fleet| fleet.pass(MOMENT)), 1);
}

#[test]
fn goodbyes_that_were_not_taken_use_up_no_room_on_their_connection() {
    let mut fleet = Fleet::running(&["other"]);
    fleet.create_token("narrow", role::Role::Worker, &["prod/a", "tools"]);
    fleet.join(with_secret("narrow", Fleet::spec("a")));
    let link = fleet.process("a").link.unwrap();
    let goodbye = ToController::Goodbye { entry: fleet.worker("other").entry(), witnessed: true };
    fleet.deliver(vec![Event::ToController(link, goodbye); limits::QUEUED_PER_CONNECTION]);
    fleet.renew("a");
    assert_eq!((refusal_of(&fleet, "a"), presence(&fleet, "other")), (None, Some(Presence::Open)));
}

#[test]
fn a_controller_keeps_only_so_many_requests_of_all_its_workers_together() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_renewal);
    fleet.renew("a");
    let Some(Event::ToController(_, renewal)) = fleet.take_held_back().pop() else { panic!() };
    let (mut controller, now) = (fleet.controller(0).clone(), fleet.world.time_at(0));
    let is_refused = |controller: &mut Controller| {
        let connection = ConnectionId::new(u64::MAX);
        controller.on_connected(connection, Digest::of("admin"), now.boot);
        controller.on_message(connection, renewal.clone(), now.boot);
        matches!(controller.poll(now), Some(Output::Send(_, ToWorker::Refused { .. })))
    };
    for id in 0..limits::QUEUED_FOR_WORKERS {
        controller.refresh(RequestId(id as u64));
    }
    // These go on waiting after their barrier, since it saw a write that this controller lacks.
    let Some(Output::Barrier(barrier)) = controller.poll(now) else { panic!() };
    controller.on_barrier_ended(barrier, Ok(controller.state().revision.next()), now);
    assert!(!is_refused(&mut controller));
    assert!(is_refused(&mut controller));
    controller.refresh(RequestId(u64::MAX));
    assert!(is_refused(&mut controller));
}

#[test]
fn a_worker_that_has_hung_up_is_sent_nothing() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.crash("a");
    assert_eq!(count(&mut fleet, is_push, |fleet| _ = fleet.stop("prod")), 0);
}

#[test]
fn a_join_that_cannot_be_stored_is_refused_at_once_so_that_another_controller_can_be_tried() {
    let mut fleet = Fleet::running(&[]);
    fleet.writes_fail = true;
    fleet.join(Fleet::spec("a"));
    assert_eq!(refusal_of(&fleet, "a"), Some(Code::Unavailable));
}

#[test]
fn a_token_that_may_not_work_cannot_fill_the_store_with_goodbyes() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token("viewer", role::Role::Viewer, &[]);
    fleet.join(with_secret("viewer", Fleet::spec("a")));
    assert_eq!(count(&mut fleet, is_write, |fleet| fleet.act("a", Worker::leave)), 0);
    assert!(fleet.worker("a").has_left());
}

#[test]
fn a_worker_takes_nothing_that_is_addressed_to_another_entry() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.pass(LEASE / 10);
    let Some(Event::ToWorker(_, ToWorker::Lease { number, update, .. })) =
        fleet.hold_next_reply("a").pop()
    else {
        panic!()
    };
    fleet.hold_back(is_push);
    fleet.stop("prod");
    let Some(Event::ToWorker(_, ToWorker::Push { update: stop, .. })) =
        fleet.take_held_back().pop()
    else {
        panic!()
    };

    let (entry, error) = (WorkerId([7; 16]), Code::UnknownEntry.because("not you"));
    for message in [
        ToWorker::Lease { entry, number, update, lineage: None, mode: Mode::Enforce },
        ToWorker::Push { entry, update: stop },
        ToWorker::Refused { entry, number, error, lineage: None },
    ] {
        let mut worker = fleet.worker("a").clone();
        worker.on_message(message, fleet.clock("a"));
        assert_eq!(&worker, fleet.worker("a"));
    }
}

#[test]
fn a_worker_says_why_a_controller_did_not_understand_it() {
    let mut fleet = Fleet::running(&["a"]);
    let (link, error) = (fleet.process("a").link.unwrap(), Code::Invalid.because("bad frame"));
    fleet.deliver(vec![Event::ToWorker(link, ToWorker::Error { error })]);
    assert_eq!(refusal_of(&fleet, "a"), Some(Code::Invalid));
}

#[test]
fn a_refusal_that_a_later_lease_has_overtaken_is_ignored() {
    let mut fleet = Fleet::running(&["a"]);
    let Some(Event::ToWorker(link, ToWorker::Lease { entry, number, .. })) =
        fleet.hold_next_reply("a").pop()
    else {
        panic!()
    };
    fleet.renew("a");
    let error = Code::Unavailable.because("long ago");
    fleet.deliver(vec![Event::ToWorker(
        link,
        ToWorker::Refused { entry, number, error, lineage: None },
    )]);
    assert_eq!((refusal_of(&fleet, "a"), fleet.worker("a").is_connected()), (None, true));
}

#[test]
fn a_reply_on_an_abandoned_connection_does_not_keep_a_worker_at_a_silent_controller() {
    let mut fleet = Fleet::running(&["a"]);
    let late = fleet.hold_next_reply("a");
    fleet.hold_back(is_renewal);
    fleet.pass(LEASE * 3 / 10);
    let second = fleet.process("a").link.unwrap();
    fleet.deliver(late);
    fleet.pass(LEASE / 4);
    assert_ne!(fleet.process("a").link, Some(second));
}

#[test]
fn a_controller_that_answers_slowly_is_given_a_lease_for_each_renewal_and_no_longer() {
    let mut fleet = Fleet::running(&["a"]);
    let (link, first) = (fleet.process("a").link, fleet.hold_next_reply("a"));
    fleet.hold_next_reply("a");
    fleet.deliver(first);
    let mut worker = fleet.worker("a").clone();
    let hangs_up_at = fleet.clock("a") + LEASE;
    assert_eq!(fleet.process("a").link, link);
    assert_eq!(worker.poll(hangs_up_at), Some(killcord_proto::worker::Output::HangUp));
}

#[test]
fn a_worker_remembers_only_its_last_sixteen_renewals() {
    for (later, is_taken) in [(15, true), (16, false)] {
        let mut fleet = Fleet::running(&["a"]);
        fleet.pass(LEASE / 10);
        let (before, oldest) = (fleet.worker("a").lease_end(), fleet.hold_next_reply("a"));
        for _ in 0..later {
            fleet.hold_next_reply("a");
        }
        fleet.deliver(oldest);
        assert_eq!(fleet.worker("a").lease_end() > before, is_taken);
    }
}

#[test]
fn a_renewal_reports_once_what_was_left_of_the_lease() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.pass(LEASE / 5);
    fleet.hold_back(is_renewal);
    fleet.renew("a");
    fleet.renew("a");
    let margin = |event| match event {
        Event::ToController(_, ToController::Renew(renewal)) => renewal.margin_ms,
        _ => panic!(),
    };
    assert!(fleet.take_held_back().into_iter().map(margin).eq([Some(4000), None]));
}
