//! Rule 5, for a worker that very many verdicts list as lapsed.

use crate::prelude::*;

/// A worker that has been cut off in mid-action, through more stops than fit in a write.
fn silent_through_many_stops(format: Format) -> (Fleet, Vec<Epoch>) {
    let mut fleet = in_slices_of(2, format, &["silent", "other"]);
    fleet.derive("silent", "tools/3");
    fleet.begin("silent").unwrap();
    fleet.cut_off("silent");
    fleet.pass(LEASE * 3);
    let stops = stop_tools(&mut fleet, 30);
    assert!(stops.iter().all(|&stop| fleet.state_of("silent", stop) == WorkerState::Lapsed));
    (fleet, stops)
}

fn verdicts_in(writes: &[Arc<Write>]) -> Vec<usize> {
    writes.iter().map(|write| write.verdicts().count()).collect()
}

#[test]
fn forgetting_a_worker_writes_no_verdict_and_raises_them_all() {
    let (mut fleet, stops) = silent_through_many_stops(Format::NEWEST);
    assert_eq!(fleet.controller(0).state().unconfirmed_stops().len(), stops.len());
    let written = writes(&mut fleet, |fleet| _ = fleet.forget("silent").unwrap());
    assert_eq!(verdicts_in(&written).iter().sum::<usize>(), 0);
    fleet.crash_controller(0);
    fleet.start_controller(0);
    for stop in stops {
        let verdict = fleet.report(stop);
        assert_eq!(
            (verdict.state, &verdict.forgotten[..]),
            (VerdictState::Stopped, &["silent".into()][..])
        );
    }
    assert!(
        fleet.entry("silent").is_none()
            && fleet.controller(0).state().unconfirmed_stops().is_empty()
    );
}

#[test]
fn before_the_upgrade_forgetting_takes_several_short_writes() {
    let (mut fleet, stops) = silent_through_many_stops(Format::FIRST);
    let written = writes(&mut fleet, |fleet| _ = fleet.forget("silent").unwrap());
    assert_eq!(verdicts_in(&written), [8, 8, 8, 6]);
    assert!(stops.iter().all(|&stop| fleet.report(stop).forgotten == ["silent"]));
    assert_eq!(fleet.entry("silent"), None);
}

#[test]
fn a_worker_that_returns_is_stopped_in_every_verdict_but_the_one_that_it_still_drains() {
    for format in [Format::FIRST, Format::NEWEST] {
        let (mut fleet, stops) = silent_through_many_stops(format);
        fleet.reconnect("silent");
        fleet.pass(LEASE * 2);
        let unproved = |fleet: &Fleet| {
            fleet.controller(0).state().unconfirmed_stops().iter().collect::<Vec<_>>()
        };
        assert_eq!(unproved(&fleet), [stops[3]]);
        assert_eq!(fleet.state_of("silent", stops[3]), WorkerState::Draining);
        assert_eq!(writes(&mut fleet, |fleet| fleet.pass(LEASE)), []);
        fleet.end("silent");
        fleet.pass(LEASE / 10);
        assert_eq!((fleet.verdict(stops[3]), unproved(&fleet)), (VerdictState::Stopped, vec![]));
    }
}

#[test]
fn a_late_proof_says_nothing_of_a_later_stop() {
    let (mut fleet, _) = silent_through_many_stops(Format::NEWEST);
    fleet.reconnect("silent");
    fleet.pass(LEASE * 2);
    fleet.cut_off("silent");
    fleet.pass(LEASE * 3);
    let later = fleet.stop("prod");
    stop_tools(&mut fleet, 6);
    assert_eq!(fleet.state_of("silent", later), WorkerState::Lapsed);
    assert!(fleet.controller(0).state().unconfirmed_stops().contains(later));
}

#[test]
fn an_entry_that_only_archives_name_is_kept_past_the_time_for_forgetting() {
    let (mut fleet, stops) = silent_through_many_stops(Format::NEWEST);
    (0..6).for_each(|_| _ = fleet.stop("elsewhere"));
    fleet.crash_controller(0);
    fleet.start_controller(0);
    fleet.pass(Fleet::FORGET_AFTER * 3);
    assert!(fleet.entry("silent").is_some_and(|entry| entry.kept_for_verdict));
    assert_eq!(fleet.state_of("silent", stops[0]), WorkerState::Lapsed);
}

/// A stop lists `lapsed` as such, and `busy` as draining, so that an answer from `busy` rewrites it.
/// Returns that stop, and the answer in which `lapsed` says that it is draining too.
fn with_a_late_answer_kept_back(fleet: &mut Fleet) -> (Epoch, Vec<Event>) {
    for name in ["lapsed", "busy"] {
        fleet.join(Fleet::spec(name));
        fleet.begin(name).unwrap();
    }
    let from_lapsed = Party::Process(fleet.index("lapsed"));
    fleet.hold_back(move |event| event.route().0 == from_lapsed);
    let stop = fleet.stop("prod");
    fleet.pass(LEASE * 3 / 2);
    let mut answers = fleet.take_held_back().into_iter().filter_map(|event| match event {
        Event::ToController(_, answer @ ToController::Answer { .. }) => Some(answer),
        _ => None,
    });
    assert_eq!(fleet.state_of("lapsed", stop), WorkerState::Lapsed);
    // Any connection with the same token can carry it.
    let from_busy = Party::Process(fleet.index("busy"));
    let Some(Event::ToController(link, _)) =
        fleet.delivered.iter().rfind(|it| it.route().0 == from_busy)
    else {
        panic!()
    };
    (stop, vec![Event::ToController(*link, answers.next().unwrap())])
}

#[test]
fn an_old_answer_takes_nothing_back_from_a_late_proof() {
    let mut fleet = Fleet::running(&[]);
    let (stop, old_answer) = with_a_late_answer_kept_back(&mut fleet);
    fleet.end("lapsed");
    fleet.pass(LEASE * 2);
    assert_eq!(fleet.state_of("lapsed", stop), WorkerState::Stopped);
    fleet.cut_off("lapsed");
    fleet.pass(LEASE / 10);
    fleet.deliver(old_answer);
    fleet.renew("busy");
    fleet.pass(LEASE / 10);
    assert_eq!(fleet.state_of("lapsed", stop), WorkerState::Stopped);
}
