//! What silence, a goodbye and an operator's word do to an entry.

use crate::prelude::*;

/// From the last renewal until the entry is lost.
const UNTIL_LOST: Duration = Duration::from_millis(5000 + 6250);

#[test]
fn a_silent_entry_is_closed_then_lost_then_forgotten() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.crash("a");
    for (time, before, after) in [
        (LEASE, Presence::Open, Some(Presence::Closed)),
        (LEASE * 5 / 4, Presence::Closed, Some(Presence::Lost)),
        (Fleet::FORGET_AFTER, Presence::Lost, None),
    ] {
        fleet.pass(time - MOMENT);
        assert_eq!(presence(&fleet, "a"), Some(before));
        fleet.pass(MOMENT);
        assert_eq!(presence(&fleet, "a"), after);
    }
    assert!(fleet.world.store.records().last().unwrap().summary().contains("forget a"));
}

#[test]
fn an_entry_that_was_reopened_starts_its_wait_again() {
    let mut fleet = Fleet::running(&["a"]);
    for _ in 0..2 {
        fleet.cut_off("a");
        fleet.pass(LEASE * 3 / 2);
        assert_eq!(presence(&fleet, "a"), Some(Presence::Closed));
        fleet.reconnect("a");
        fleet.pass(LEASE);
        assert_eq!(presence(&fleet, "a"), Some(Presence::Open));
    }
}

#[test]
fn a_controller_leaves_alone_the_entries_that_another_serves() {
    let mut fleet = Fleet::running(&[]);
    fleet.add_controller(Clock::TRUE);
    fleet.join(Fleet::spec("a"));
    assert_eq!(count(&mut fleet, is_write, |fleet| fleet.pass(4 * LEASE)), 0);
}

#[test]
fn a_lost_worker_is_lapsed_at_once_for_a_stop_old_or_new() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.crash("a");
    fleet.pass(UNTIL_LOST - LEASE / 5);
    let before = fleet.stop("prod");
    fleet.pass(LEASE / 5);
    let after = fleet.stop("prod");
    assert_eq!([before, after].map(|stop| fleet.state_of("a", stop)), [WorkerState::Lapsed; 2]);
}

#[test]
fn forgetting_by_time_spares_later_stops_and_raises_no_verdict() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.crash("a");
    let old = fleet.stop("prod");
    fleet.pass(3 * Fleet::FORGET_AFTER);
    let new = fleet.stop("prod");
    assert_eq!(
        (fleet.state_of("a", old), fleet.verdict(new)),
        (WorkerState::Lapsed, VerdictState::Stopped)
    );
    fleet.forget("a").unwrap();
    assert_eq!((fleet.verdict(old), fleet.entry("a")), (VerdictState::Stopped, None));
}

#[test]
fn an_entry_that_was_kept_for_a_verdict_goes_once_that_has_ended() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.crash("a");
    let pause = fleet.pause("prod");
    fleet.pass(2 * Fleet::FORGET_AFTER);
    fleet.resume(pause);
    assert!(fleet.entry("a").unwrap().kept_for_verdict);
    fleet.pass(Fleet::FORGET_AFTER);
    assert_eq!(fleet.entry("a"), None);
}

#[test]
fn a_worker_with_work_elsewhere_is_never_forgotten_by_time() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin_elsewhere("a");
    fleet.crash("a");
    fleet.pass(3 * Fleet::FORGET_AFTER);
    let stop = fleet.stop("prod");
    assert_eq!(fleet.state_of("a", stop), WorkerState::Lapsed);
}

#[test]
fn work_is_handed_elsewhere_only_once_the_entry_says_so() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_write);
    fleet.begin_elsewhere("a");
    fleet.begin_elsewhere("a");
    assert_eq!(fleet.process("a").running_elsewhere().count(), 0);
    fleet.release();
    fleet.move_actions("a");
    assert_eq!(fleet.process("a").running_elsewhere().count(), 2);
    fleet.end("a");
    assert!(fleet.entry("a").unwrap().has_external_work);
    fleet.end("a");
    fleet.begin_elsewhere("a");
    assert!(fleet.entry("a").unwrap().has_external_work);
}

#[test]
fn an_operators_word_is_not_taken_while_the_worker_may_hold_a_lease() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.cut_off("a");
    let stop = fleet.stop("prod");
    fleet.pass(UNTIL_LOST - MOMENT);
    assert_eq!(fleet.forget("a").unwrap_err().code, Code::Conflict);
    fleet.pass(MOMENT);
    fleet.forget("a").unwrap();
    assert_eq!(
        (fleet.verdict(stop), fleet.report(stop).forgotten),
        (VerdictState::Stopped, vec!["a".into()])
    );
}

#[test]
fn a_worker_that_was_forgotten_by_mistake_joins_again_and_keeps_its_grants() {
    let mut fleet = Fleet::running(&["a"]);
    let first = fleet.worker("a").entry();
    fleet.cut_off("a");
    fleet.pass(UNTIL_LOST);
    fleet.forget("a").unwrap();
    fleet.reconnect("a");
    fleet.pass(LEASE);
    assert_eq!(fleet.check("a"), Ok(()));
    assert_ne!(fleet.entry("a").unwrap().id, first);
}

#[test]
fn a_restarted_worker_does_not_answer_for_its_predecessor() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    fleet.cut_off("a");
    fleet.join(Fleet::spec("a"));
    let stop = fleet.stop("prod");
    fleet.pass(2 * LEASE);
    let counts = fleet.report(stop).counts;
    assert_eq!((counts.stopped, counts.lapsed), (1, 1));
}

#[test]
fn a_worker_that_leaves_as_a_stop_commits_is_not_waited_for() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_write);
    for on in ["first", "prod"] {
        let stop = fleet.restriction(RestrictionKind::Stop, on);
        fleet.send(0, "admin", stop);
    }
    fleet.act("a", Worker::leave);
    fleet.release();
    assert_eq!(fleet.verdict(Epoch(3)), VerdictState::Stopped);
}

#[test]
fn a_goodbye_is_remembered_for_the_longest_lease_and_then_leaves_nothing() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.act("a", Worker::leave);
    fleet.pass(Fleet::MAX_LEASE * 5 / 4);
    assert_eq!(fleet.controller(0).state().goodbyes.len(), 1);
    fleet.pass(Fleet::MAX_LEASE / 4);
    assert_eq!(fleet.controller(0).state().goodbyes.len(), 0);
}

#[test]
fn a_token_has_only_so_many_workers_that_are_not_lost() {
    let mut fleet =
        Fleet::on(Config { entries_per_token: 2, ..Fleet::config() }, genesis(Format::NEWEST, 0));
    fleet.hold_back(is_write);
    for name in ["a", "b", "c"] {
        fleet.join(Fleet::spec(name));
    }
    fleet.release();
    assert_eq!(
        (fleet.world.store.entries().count(), refusal_of(&fleet, "c")),
        (2, Some(Code::Limit))
    );
    fleet.cut_off("a");
    fleet.pass(UNTIL_LOST + LEASE);
    fleet.reconnect("a");
    fleet.pass(LEASE);
    assert!(fleet.has_lease("b") && fleet.has_lease("c"));
    assert_eq!(refusal_of(&fleet, "a"), Some(Code::Limit));
}

#[test]
fn a_worker_that_was_forgotten_by_time_is_waited_for_again_when_it_returns() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.cut_off("a");
    let old = fleet.stop("tools");
    fleet.pass(2 * Fleet::FORGET_AFTER);
    fleet.reconnect("a");
    fleet.pass(2 * LEASE);
    fleet.begin("a").unwrap();
    let new = fleet.stop("prod");
    assert_eq!(
        (fleet.verdict(old), fleet.state_of("a", new)),
        (VerdictState::Stopped, WorkerState::Draining)
    );
}

#[test]
fn an_entry_is_closed_a_lease_after_the_write_that_opened_it_even_if_no_lease_was_given() {
    let mut fleet = Fleet::running(&[]);
    fleet.hold_back(is_write);
    fleet.join(Fleet::spec("a"));
    fleet.crash("a");
    fleet.release();
    fleet.pass(LEASE);
    assert_eq!(presence(&fleet, "a"), Some(Presence::Closed));
}

#[test]
fn a_controller_that_restarts_closes_the_entries_that_nobody_renews() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.crash("a");
    fleet.crash_controller(0);
    fleet.start_controller(0);
    fleet.pass(LEASE);
    assert_eq!(presence(&fleet, "a"), Some(Presence::Closed));
}

#[test]
fn an_entry_of_a_retired_ledger_goes_without_a_record_once_no_verdict_names_it() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.crash("a");
    let pause = fleet.pause("prod");
    fleet.recover(true).unwrap();
    fleet.resume(pause);
    let records = fleet.world.store.records().count();
    fleet.pass(Fleet::FORGET_AFTER - MOMENT);
    assert!(fleet.entry("a").is_some());
    fleet.pass(LEASE);
    assert_eq!((fleet.entry("a"), fleet.world.store.records().count()), (None, records));
}

#[test]
fn a_controller_that_loses_a_race_to_a_join_does_not_close_that_entry_later() {
    let mut fleet = Fleet::running(&[]);
    fleet.add_controller(Clock::TRUE);
    fleet.hold_back(is_write);
    fleet.join(Fleet::spec("a"));
    let Some(Event::Accepted(link)) =
        fleet.delivered.iter().rfind(|it| matches!(it, Event::Accepted(_)))
    else {
        panic!()
    };
    fleet.send(1 - link.controller, "admin", Command::Drill { scope: scope("test") });
    fleet.release();
    assert_eq!(writes(&mut fleet, |fleet| fleet.pass(LEASE * 3)), []);
}
