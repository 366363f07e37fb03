//! A stop is reported complete only on each worker's answer, its goodbye, or the end of its lease.

use killcord_proto::base::limits;

use crate::prelude::*;

#[test]
fn a_stop_is_committed_then_fenced_then_stopped() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    fleet.hold_back(is_push);
    let stop = fleet.stop("prod");
    assert_eq!(
        (fleet.verdict(stop), fleet.state_of("a", stop)),
        (VerdictState::Committed, WorkerState::Waiting)
    );
    fleet.pass(10 * MOMENT);
    fleet.release();
    assert_eq!(
        (fleet.verdict(stop), fleet.state_of("a", stop)),
        (VerdictState::Fenced, WorkerState::Draining)
    );
    assert_eq!(fleet.report(stop).unconfirmed[0].note.as_deref(), Some("action"));
    fleet.pass(20 * MOMENT);
    fleet.end("a");
    let verdict = fleet.report(stop);
    assert_eq!(verdict.state, VerdictState::Stopped);
    assert_eq!(
        [verdict.fenced_ms, verdict.stopped_ms, verdict.last_answer_ms],
        [10.0, 30.0, 30.0].map(Some)
    );
}

#[test]
pub fn a_stop_waits_for_the_last_covered_action_and_for_no_other() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.derive("a", "tools/email");
    fleet.begin("a").unwrap();
    fleet.begin("a").unwrap();
    fleet.take_grant("a");
    fleet.begin("a").unwrap();
    let stop = fleet.stop("tools/email");
    fleet.end("a");
    fleet.pass(LEASE);
    assert_eq!(fleet.verdict(stop), VerdictState::Fenced);
    fleet.end("a");
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
pub fn a_stop_goes_on_waiting_after_its_resume_but_not_for_work_begun_since() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    let stop = fleet.stop("prod");
    fleet.resume(stop);
    fleet.take_grant("a");
    fleet.begin("a").unwrap();
    fleet.pass(LEASE);
    assert_eq!(fleet.verdict(stop), VerdictState::Fenced);
    fleet.end("a");
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn a_silent_worker_is_waited_out_one_and_a_quarter_leases_and_is_then_only_lapsed() {
    let mut fleet = Fleet::running(&["a", "b"]);
    fleet.cut_off("a");
    let stop = fleet.stop("prod");
    fleet.pass(LEASE * 5 / 4 - MOMENT);
    assert_eq!(
        (fleet.verdict(stop), fleet.report(stop).leases_end_ms),
        (VerdictState::Committed, 1)
    );
    fleet.pass(MOMENT);
    assert_eq!(
        (fleet.verdict(stop), fleet.state_of("a", stop)),
        (VerdictState::Fenced, WorkerState::Lapsed)
    );
    fleet.pass(3 * Fleet::FORGET_AFTER);
    assert_eq!(fleet.verdict(stop), VerdictState::Fenced);
    assert_eq!(fleet.controller(0).state().unconfirmed_stops().len(), 1);

    fleet.reconnect("a");
    fleet.pass(LEASE);
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn the_slowest_clock_has_ended_its_lease_when_the_fastest_has_waited_it_out() {
    let mut fleet = Fleet::running(&[]);
    fleet.crash_controller(0);
    fleet.world.controllers[0].clock.percent = 110;
    fleet.start_controller(0);
    fleet.join(Start { clock: Clock { percent: 90, ..Clock::TRUE }, ..Fleet::spec("a").into() });
    fleet.cut_off("a");
    let stop = fleet.stop("prod");
    while fleet.verdict(stop) == VerdictState::Committed && fleet.world.now < 2 * LEASE {
        fleet.pass(10 * MOMENT);
    }
    assert!(fleet.verdict(stop) == VerdictState::Fenced && is_lapsed(fleet.check("a")));
}

#[test]
fn a_closed_connection_is_not_a_goodbye() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.crash("a");
    let stop = fleet.stop("prod");
    fleet.pass(4 * LEASE);
    assert_eq!(fleet.state_of("a", stop), WorkerState::Lapsed);
}

#[test]
fn a_goodbye_waits_for_the_last_action_and_then_counts_as_stopped() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    fleet.hold_back(is_push);
    let stop = fleet.stop("prod");
    fleet.act("a", Worker::leave);
    assert!(fleet.entry("a").is_some() && !fleet.worker("a").is_done());
    fleet.end("a");
    assert_eq!((fleet.verdict(stop), fleet.entry("a")), (VerdictState::Stopped, None));
    assert!(fleet.worker("a").has_left());
}

#[test]
fn a_process_that_exits_says_goodbye_for_its_actions_but_not_for_work_elsewhere() {
    let mut fleet = Fleet::running(&["here", "elsewhere"]);
    fleet.begin("here").unwrap();
    fleet.begin_elsewhere("elsewhere");
    assert!(
        fleet.act("here", Worker::leave_at_exit) && !fleet.act("elsewhere", Worker::leave_at_exit)
    );
    assert!(fleet.entry("here").is_none() && fleet.entry("elsewhere").is_some());
}

#[test]
fn a_stop_waits_only_for_the_workers_above_or_beneath_it() {
    let mut fleet = Fleet::running(&["a", "b"]);
    fleet.cut_off("b");
    let stop = fleet.stop("prod/a/job-7");
    assert_eq!(
        (fleet.verdict(stop), fleet.report(stop).counts.total()),
        (VerdictState::Stopped, 1)
    );
}

#[test]
fn a_worker_that_joins_as_a_stop_commits_has_it_in_its_first_view() {
    let mut fleet = Fleet::running(&[]);
    fleet.hold_back(is_write);
    for on in ["first", "prod"] {
        let stop = fleet.restriction(RestrictionKind::Stop, on);
        fleet.send(0, "admin", stop);
    }
    fleet.join(Fleet::spec("a"));
    fleet.release();
    assert!(fleet.has_lease("a") && !fleet.take_grant("a"));
    assert_eq!(fleet.verdict(Epoch(3)), VerdictState::Stopped);
}

#[test]
fn a_verdict_is_stored_before_it_is_shown_and_so_survives_a_restart() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_push);
    let stop = fleet.stop("prod");
    let push = fleet.take_held_back();
    fleet.hold_back(is_write);
    fleet.deliver(push);
    assert_eq!(fleet.verdict(stop), VerdictState::Committed);
    fleet.release();
    fleet.crash_controller(0);
    fleet.start_controller(0);
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn an_answer_whose_write_failed_is_written_again() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_push);
    let stop = fleet.stop("prod");
    fleet.writes_fail = true;
    fleet.release();
    fleet.crash("a");
    fleet.writes_fail = false;
    fleet.pass(LEASE / 10);
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn a_controller_that_restarts_waits_the_leases_out_afresh() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.cut_off("a");
    let stop = fleet.stop("prod");
    fleet.pass(LEASE / 2);
    fleet.crash_controller(0);
    fleet.start_controller(0);
    fleet.pass(LEASE * 5 / 4 - MOMENT);
    assert_eq!(fleet.verdict(stop), VerdictState::Committed);
    fleet.pass(MOMENT);
    assert_eq!(fleet.report(stop).fenced_ms, Some(8750.0));
}

#[test]
fn an_answer_from_a_history_that_the_controller_lacks_proves_nothing() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(|event| matches!(event, Event::ToController(..)));
    let stop = fleet.stop("prod");
    let Some(Event::ToController(link, ToController::Answer { entry, answer })) =
        fleet.take_held_back().pop()
    else {
        panic!()
    };
    let (mut other_history, mut past_its_tip) = (answer.clone(), answer);
    other_history.tip.hash = Digest::ZERO;
    past_its_tip.applied = stop.next();
    for answer in [other_history, past_its_tip] {
        fleet.deliver(vec![Event::ToController(link, ToController::Answer { entry, answer })]);
        assert_eq!(fleet.verdict(stop), VerdictState::Committed);
    }
}

#[test]
fn an_answer_claims_no_stop_whose_running_work_it_has_no_room_to_list() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    fleet.hold_back(|event| is_push(event) || is_write(event));
    for _ in 0..=limits::EPOCHS_PER_ANSWER {
        let stop = fleet.restriction(RestrictionKind::Stop, "prod");
        fleet.send(0, "admin", stop);
    }
    fleet.release();
    fleet.pass(LEASE / 10);
    let last = fleet.controller(0).state().ledger.tip().epoch;
    assert_eq!(
        [Epoch(last.0 - 1), last].map(|stop| fleet.state_of("a", stop)),
        [WorkerState::Draining, WorkerState::Waiting]
    );
}

#[test]
fn a_stop_matches_a_scope_that_a_grant_added_however_long_that_grant_lives() {
    let mut fleet = Fleet::running(&["a"]);
    let whole = fleet.grant("a").grant;
    assert!(!fleet.act("a", |worker| worker.track_grant(&whole)));
    fleet.derive("a", "tools/email");
    let email = fleet.grant("a").grant;
    fleet.act("a", |worker| assert!(worker.track_grant(&email) && worker.track_grant(&email)));
    for is_alive in [true, false] {
        fleet.act("a", |worker| worker.untrack_grant(&email));
        fleet.pass(Duration::from_secs(630));
        let (right, wrong) = (fleet.stop("tools/email"), fleet.stop("tools/mail"));
        assert_eq!((fleet.report(right).matched, fleet.report(wrong).matched), (is_alive, false));
    }
}

#[test]
fn a_drill_takes_a_stops_path_and_holds_no_work() {
    let mut fleet = Fleet::running(&["a", "silent"]);
    fleet.begin("a").unwrap();
    fleet.crash("silent");
    let drill = fleet.record(Command::Drill { scope: scope("prod") });
    fleet.pass(2 * LEASE);
    assert_eq!((fleet.state_of("a", drill), fleet.check("a")), (WorkerState::Stopped, Ok(())));

    // Its verdict has ended, so it keeps the name and not the entry.
    fleet.pass(2 * Fleet::FORGET_AFTER);
    assert_eq!(
        (fleet.state_of("silent", drill), fleet.entry("silent")),
        (WorkerState::Lapsed, None)
    );
}
