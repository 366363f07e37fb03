//! What must happen without any timer, and in how few messages and writes.

use killcord_proto::base::limits;

use crate::prelude::*;

const WORKERS: usize = 30;

#[test]
fn a_stop_is_proved_at_once_with_one_write_from_each_controller() {
    for controllers in 1..=3 {
        let mut fleet = Fleet::running(&[]);
        for _ in 1..controllers {
            fleet.add_controller(Clock::TRUE);
        }
        for number in 0..WORKERS {
            fleet.join(Fleet::spec(&number.to_string()));
        }
        let before = fleet.world.store.head.revision;
        assert_eq!(count(&mut fleet, is_push, |fleet| _ = fleet.stop("*")), WORKERS);
        assert_eq!(fleet.verdict(Epoch(2)), VerdictState::Stopped);
        assert_eq!(fleet.world.store.head.revision.0 - before.0, 1 + controllers);
    }
}

#[test]
fn answers_that_prove_nothing_yet_are_stored_after_a_lull() {
    let mut fleet = Fleet::running(&["a", "silent"]);
    fleet.cut_off("silent");
    let stop = fleet.stop("prod");
    fleet.pass(49 * MOMENT);
    assert_eq!(fleet.state_of("a", stop), WorkerState::Waiting);
    fleet.pass(MOMENT);
    assert_eq!(fleet.state_of("a", stop), WorkerState::Stopped);
}

#[test]
fn a_stop_goes_ahead_of_the_commands_that_were_waiting() {
    let mut fleet = Fleet::running(&[]);
    fleet.hold_back(is_write);
    let (drill, stop) =
        (Command::Drill { scope: scope("prod") }, fleet.restriction(RestrictionKind::Stop, "prod"));
    for command in [drill.clone(), drill, stop.clone()] {
        fleet.send(0, "admin", command);
    }
    assert_eq!(count(&mut fleet, is_write, Fleet::release), 2);
    assert_eq!(fleet.world.responses[1], (stop, Ok(Outcome::Recorded(Epoch(3)))));
}

#[test]
fn many_actions_that_end_under_one_stop_cost_one_answer() {
    let mut fleet = Fleet::running(&["a"]);
    (0..10).for_each(|_| fleet.begin("a").unwrap());
    let stop = fleet.stop("prod");
    assert_eq!(count(&mut fleet, is_answer, |fleet| (0..10).for_each(|_| fleet.end("a"))), 1);
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn a_verdict_that_rises_is_written_at_once_although_a_worker_is_still_draining() {
    let mut fleet = Fleet::running(&["busy", "silent"]);
    fleet.begin("busy").unwrap();
    fleet.crash("silent");
    let stop = fleet.stop("prod");
    fleet.pass(LEASE * 5 / 4);
    assert_eq!(fleet.verdict(stop), VerdictState::Fenced);
    fleet.end("busy");
    assert!(fleet.report(stop).is_settled());
}

#[test]
fn the_last_action_that_a_stop_waits_for_is_answered_for_at_once_whatever_else_is_stopped() {
    let mut fleet = Fleet::running(&["a"]);
    for tool in ["tools/email", "tools/search"] {
        fleet.take_grant("a");
        fleet.derive("a", tool);
        fleet.begin("a").unwrap();
    }
    let (email, _search) = (fleet.stop("tools/email"), fleet.stop("tools/search"));
    fleet.end("a");
    assert_eq!(fleet.verdict(email), VerdictState::Stopped);
}

#[test]
fn a_resume_is_answered_only_by_workers_whose_actions_it_frees() {
    let mut fleet = Fleet::running(&["busy", "idle", "also-idle"]);
    fleet.begin("busy").unwrap();
    let pause = fleet.pause("prod");
    assert_eq!(count(&mut fleet, is_answer, |fleet| fleet.resume(pause)), 1);
    let Some(Event::ToController(_, ToController::Answer { answer, .. })) =
        fleet.delivered.iter().rfind(|it| is_answer(it))
    else {
        panic!()
    };
    assert_eq!((&answer.draining[..], &answer.note), (&[][..], &None));
}

#[test]
fn answers_to_more_stops_than_fit_in_one_write_are_all_stored() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_push);
    for _ in 0..limits::ROSTER_CHANGES_PER_WRITE + 2 {
        fleet.stop("prod");
    }
    let pushes = fleet.take_held_back();
    fleet.hold_back(is_write);
    fleet.deliver(pushes);
    fleet.release();
    assert_eq!(fleet.controller(0).state().verdicts.open_rows().count(), 0);
}
