//! Old records move into archives, and serve all that they did before.

use killcord_proto::api::{GrantRequest, LogQuery, Passage, StatusQuery};
use killcord_proto::store::damage::{self, Damage};
use killcord_proto::store::rows::Change;
use killcord_proto::store::state::State;

use crate::prelude::*;

fn is_archived(fleet: &Fleet, epoch: Epoch) -> bool {
    !fleet.world.store.rows.contains_key(&Key::Record(epoch))
}

fn restart(fleet: &mut Fleet) {
    fleet.crash_controller(0);
    fleet.start_controller(0);
}

#[test]
fn only_the_newest_records_keep_rows_of_their_own_and_only_once_the_ledger_is_upgraded() {
    let mut fleet = in_slices_of(2, Format::FIRST, &["a"]);
    let stops = stop_tools(&mut fleet, 20);
    let before: Vec<_> = stops.iter().map(|&stop| fleet.report(stop)).collect();
    assert!(!is_archived(&fleet, stops[0]));
    fleet.record(Command::Upgrade { to: Format::NEWEST });
    restart(&mut fleet);
    let state = fleet.controller(0).state();
    assert!(state.ledger.recent().len() < 4 && state.verdicts.rows().count() < 4);
    assert_eq!(stops.iter().map(|&stop| fleet.report(stop)).collect::<Vec<_>>(), before);
}

#[test]
fn a_worker_whose_head_has_been_archived_halts_nothing_and_its_answer_counts() {
    let mut fleet = in_slices_of(2, Format::NEWEST, &["a"]);
    fleet.hold_back(is_answer);
    let first = fleet.stop("prod");
    let late_answer = fleet.take_held_back();
    fleet.cut_off("a");
    fleet.pass(LEASE * 3);
    stop_tools(&mut fleet, 10);
    assert!(is_archived(&fleet, first) && !late_answer.is_empty());
    fleet.reconnect("a");
    fleet.pass(LEASE * 2);
    assert!(fleet.has_lease("a") && !fleet.world.store.is_halted());
    assert_eq!(fleet.verdict(first), VerdictState::Stopped);
}

#[test]
fn an_archived_stop_keeps_its_id_refuses_work_and_can_be_lifted() {
    let mut fleet = in_slices_of(2, Format::NEWEST, &["a"]);
    let (old_grant, command) = (fleet.grant("a"), fleet.restriction(RestrictionKind::Stop, "prod"));
    let stop = fleet.record(command.clone());
    stop_tools(&mut fleet, 10);
    restart(&mut fleet);
    assert!(is_archived(&fleet, stop));
    assert_eq!(fleet.command("admin", command), Ok(Outcome::Repeated(stop)));
    let request = GrantRequest { scopes: vec!["prod/x".into()], tickets: vec![] };
    let check = |fleet: &Fleet| fleet.read("admin", |it| it.check(&request, None)).unwrap().state;
    fleet.join(Fleet::spec("b"));
    assert!(check(&fleet) == Passage::Stopped && !fleet.take_grant("b"));

    fleet.resume(stop);
    stop_tools(&mut fleet, 10);
    restart(&mut fleet);
    fleet.join(Fleet::spec("a"));
    assert!(check(&fleet) == Passage::Allowed && fleet.check("a").is_ok());
    assert!(!fleet.redeem("a", &old_grant));
}

#[test]
fn the_log_and_the_status_page_through_archives() {
    let mut fleet = in_slices_of(3, Format::NEWEST, &[]);
    stop_tools(&mut fleet, 10);
    let log = |query: LogQuery| {
        let page = fleet.read("admin", |it| it.log(&LogQuery { limit: Some(4), ..query })).unwrap();
        page.records.iter().map(|line| line.epoch.0).collect::<Vec<_>>()
    };
    assert_eq!(log(LogQuery { cursor: Some(Epoch(6)), ..LogQuery::default() }), [5, 4, 3, 2]);
    assert_eq!(log(LogQuery { after: Some(Epoch(7)), ..LogQuery::default() }), [8, 9, 10, 11]);
    assert_eq!(log(LogQuery { scope: Some("tools/1".into()), ..LogQuery::default() }), [3]);
    let query = StatusQuery { stops_cursor: Some(Epoch(4)), ..StatusQuery::default() };
    let status = fleet.read("admin", |it| it.status(&query)).unwrap();
    let listed: Vec<_> = status.stops.iter().map(|stop| stop.epoch.0).collect();
    assert_eq!((listed, status.stops_total), (vec![3, 2], 10));
}

#[test]
fn a_verdict_that_is_still_draining_rises_after_its_record_is_archived() {
    let mut fleet = in_slices_of(2, Format::NEWEST, &["a"]);
    fleet.begin("a").unwrap();
    let stop = fleet.stop("prod");
    stop_tools(&mut fleet, 10);
    restart(&mut fleet);
    fleet.pass(LEASE);
    assert!(is_archived(&fleet, stop));
    assert_eq!(fleet.state_of("a", stop), WorkerState::Draining);
    fleet.end("a");
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn a_write_that_drops_a_record_or_archives_other_records_is_refused() {
    let ledger = |on: &str| {
        let mut fleet = in_slices_of(2, Format::NEWEST, &[]);
        fleet.stop(on);
        fleet.stop(on);
        let archiving = writes(&mut fleet, |fleet| _ = fleet.stop(on)).pop().unwrap();
        let before = fleet.world.store.as_of((archiving.revision.0 - 1).into());
        (State::load(before.snapshot()).unwrap(), (*archiving).clone())
    };
    let ((state, own), (_, other)) = (ledger("prod"), ledger("test"));
    assert_eq!(state.clone().apply(&other), Err(Damage::BrokenChain(Epoch(2))));
    let dropping = Write { changes: vec![Change::Delete(Key::Record(Epoch(1)))], ..own.clone() };
    assert!(state.clone().apply(&dropping).is_err());
    let mut archived = state;
    archived.apply(&own).unwrap();
    assert_eq!(damage::require_whole_archives(&archived), Ok(()));
}
