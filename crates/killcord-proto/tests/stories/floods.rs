//! What a flood of commands can and cannot take from everybody else.

use crate::prelude::*;

const WATCHERS: usize = 40;

fn crowd() -> Fleet {
    let names: Vec<_> = (0..WATCHERS).map(|number| number.to_string()).collect();
    Fleet::running(&names.iter().map(String::as_str).collect::<Vec<_>>())
}

/// Returns the responses that come at once.
fn queue_stops(fleet: &mut Fleet, count: usize) -> Vec<Result<Outcome, Code>> {
    let send = |number| {
        let stop = fleet.restriction(RestrictionKind::Stop, &format!("tools/{number}"));
        Some(fleet.send(0, "admin", stop)?.map_err(|problem| problem.code))
    };
    (0..count).filter_map(send).collect()
}

fn epoch_of(fleet: &Fleet, command: &Command) -> u64 {
    match fleet.world.responses.iter().find(|(sent, _)| sent == command) {
        Some((_, Ok(Outcome::Recorded(epoch)))) => epoch.0,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_broad_stop_and_one_elsewhere_pass_a_flood_of_narrow_ones() {
    let mut fleet = in_slices_of(4, Format::NEWEST, &["a"]);
    fleet.hold_back(is_write);
    queue_stops(&mut fleet, 50);
    let others = ["tools", "*", "prod/a"].map(|on| fleet.restriction(RestrictionKind::Stop, on));
    others.iter().for_each(|stop| _ = fleet.send(0, "admin", stop.clone()));
    fleet.release();
    assert!(others.iter().all(|stop| epoch_of(&fleet, stop) <= 6));
}

#[test]
fn a_flood_of_stops_lets_another_command_by_once_that_has_waited() {
    let mut fleet = in_slices_of(4, Format::NEWEST, &[]);
    fleet.hold_back(is_write);
    queue_stops(&mut fleet, 50);
    let drill = Command::Drill { scope: scope("prod") };
    fleet.send(0, "admin", drill.clone());
    fleet.pass(101 * MOMENT);
    fleet.release();
    assert_eq!(epoch_of(&fleet, &drill), 3);
}

#[test]
fn a_flood_of_commands_that_each_take_a_write_keeps_no_worker_from_joining() {
    let mut fleet = Fleet::running(&[]);
    fleet.hold_back(is_write);
    for name in (0..10).map(|number| number.to_string()) {
        let (role, secret_hash) = (killcord_proto::base::role::Role::Worker, Digest::of(&name));
        fleet.send(
            0,
            "admin",
            Command::CreateToken {
                token: NewToken {
                    name,
                    role,
                    scopes: vec![],
                    allow: vec![],
                    rule: None,
                    lifetime: None,
                },
                secret_hash,
            },
        );
    }
    fleet.join(Fleet::spec("a"));
    let written = writes(&mut fleet, Fleet::release);
    let joins = |write: &Arc<Write>| write.rows().any(|row| matches!(row, Row::Entry(_)));
    assert_eq!(written.iter().position(joins), Some(1));
}

#[test]
fn stops_that_come_faster_than_answers_share_their_pushes() {
    let mut fleet = crowd();
    fleet.hold_back(is_answer);
    let pushes = count(&mut fleet, is_push, |fleet| _ = stop_tools(fleet, 100));
    // Each gets its first, and half a second's worth go out early.
    assert_eq!(pushes, WATCHERS + 1001);
    assert_eq!(count(&mut fleet, is_push, Fleet::release), WATCHERS);
    fleet.pass(LEASE / 10);
    assert!(fleet.controller(0).state().unconfirmed_stops().is_empty());
}

#[test]
fn a_worker_that_does_not_answer_is_still_pushed_the_next_stop_at_once() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_answer);
    fleet.stop("tools/email");
    fleet.stop("prod");
    assert!(is_stopped(fleet.check("a")));
}

#[test]
fn resumes_do_not_hold_back_the_stop_that_follows_them() {
    let mut fleet = crowd();
    for stop in stop_tools(&mut fleet, 40) {
        fleet.resume(stop);
    }
    assert_eq!(count(&mut fleet, is_push, |fleet| _ = fleet.stop("prod")), WATCHERS);
}

#[test]
fn drills_are_taken_no_faster_than_the_fleet_can_be_told_and_a_stop_does_not_wait_for_them() {
    let mut fleet = crowd();
    (0..WATCHERS).for_each(|number| fleet.cut_off(&number.to_string()));
    fleet.hold_back(is_write);
    for _ in 0..1300 {
        fleet.send(0, "admin", Command::Drill { scope: scope("tools") });
    }
    fleet.release();
    // A quarter of a second's worth, at 5 µs for each worker.
    assert_eq!(fleet.world.responses.len(), 1251);
    fleet.stop("prod");
    fleet.pass(10 * MOMENT);
    assert_eq!(fleet.world.responses.len(), 1300);
}

#[test]
fn stops_that_cannot_yet_be_archived_are_slowed_and_then_refused_but_a_broad_one_is_taken() {
    let mut fleet = in_slices_of(1, Format::NEWEST, &["dead"]);
    fleet.crash("dead");
    let at_once = queue_stops(&mut fleet, 3000);
    let refused = at_once.iter().filter(|response| **response == Err(Code::Limit)).count();
    // 64 come before the limit, 251 are the burst, and 2,501 wait their turns.
    assert_eq!((at_once.len() - refused, refused), (315, 184));
    let broad = fleet.restriction(RestrictionKind::Stop, "*");
    fleet.send(0, "admin", broad.clone());
    fleet.pass(2 * MOMENT);
    assert!(epoch_of(&fleet, &broad) <= 318);
}

#[test]
fn a_resume_is_paced_by_how_many_stops_it_lifts() {
    let mut fleet = crowd();
    (0..WATCHERS).for_each(|number| fleet.cut_off(&number.to_string()));
    // They use up all but 2 ms of the burst.
    for _ in 0..1240 {
        fleet.record(Command::Drill { scope: scope("tools") });
    }
    let stops = stop_tools(&mut fleet, 503);
    let mut resume = |epochs: &[Epoch]| {
        fleet.send(0, "admin", Command::Resume { epochs: epochs.into() }).is_some()
    };
    let taken =
        [resume(&stops[..1]), resume(&stops[1..2]), resume(&stops[2..502]), resume(&stops[502..])];
    assert_eq!(taken, [true, true, true, false]);
}
