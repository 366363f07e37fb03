//! Stops and pauses that go by a worker's name.

use killcord_proto::api::{LogQuery, StatusQuery};
use killcord_proto::base::role;
use killcord_proto::store::recovery::LOST_ROSTER;

use crate::prelude::*;

fn replica(name: &str) -> Spec {
    Spec { name: name.into(), ..Fleet::spec("shared") }
}

fn replicas(slice: usize, names: &[&str]) -> Fleet {
    let mut fleet = in_slices_of(slice, Format::NEWEST, &[]);
    names.iter().for_each(|name| fleet.join(replica(name)));
    fleet
}

fn by_name(fleet: &mut Fleet, secret: &str, kind: RestrictionKind, name: &str) -> Epoch {
    let id = format!("{}", fleet.delivered.len()).into();
    let command = Command::Restrict {
        kind,
        target: Target::Worker(name.into()),
        id,
        terms: Default::default(),
    };
    let Ok(Outcome::Recorded(epoch)) = fleet.command(secret, command) else { panic!() };
    epoch
}

#[test]
fn a_stop_by_name_waits_for_that_workers_actions_and_spares_its_replicas() {
    let mut fleet = replicas(256, &["a", "ab", "b"]);
    fleet.begin("a").unwrap();
    fleet.begin("b").unwrap();
    let stop = by_name(&mut fleet, "admin", RestrictionKind::Stop, "a");
    assert_eq!((fleet.report(stop).counts.total(), fleet.verdict(stop)), (1, VerdictState::Fenced));
    assert!(is_stopped(fleet.check("a")) && fleet.check("ab").is_ok() && fleet.check("b").is_ok());
    fleet.end("a");
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn it_voids_that_workers_grants_for_good_and_none_of_its_tickets() {
    let mut fleet = replicas(256, &["a", "b"]);
    let ticket = fleet.grant("a");
    let stop = by_name(&mut fleet, "admin", RestrictionKind::Stop, "a");
    assert!(fleet.redeem("b", &ticket) && !fleet.redeem("a", &ticket));
    fleet.resume(stop);
    assert!(is_stopped(fleet.check("a")) && !fleet.derive("a", "tools/x"));
    assert!(fleet.redeem("a", &ticket) && fleet.check("a").is_ok());
}

#[test]
fn it_reaches_a_restart_even_from_an_archive_and_no_replica_that_joins_beside_it() {
    let mut fleet = replicas(2, &[]);
    stop_tools(&mut fleet, 3);
    by_name(&mut fleet, "admin", RestrictionKind::Stop, "a");
    stop_tools(&mut fleet, 8);
    for name in ["b", "a", "c"] {
        fleet.join(replica(name));
    }
    assert_eq!(["a", "b", "c"].map(|name| fleet.take_grant(name)), [false, true, true]);
}

#[test]
fn it_reaches_the_forks_of_that_name_in_any_letter_case() {
    let mut fleet = replicas(256, &[]);
    for name in ["Web:17", "web:spawned:3", "web:eu", "web2"] {
        fleet.join(replica(name));
    }
    let target = Target::Worker("WEB".into());
    let preview = fleet.read("admin", |reader| reader.preview(&target)).unwrap();
    let names: Vec<_> = preview.workers.iter().map(|hit| hit.name.as_str()).collect();
    assert_eq!(names, ["Web:17", "web:spawned:3"]);
}

#[test]
fn a_pause_by_name_holds_only_that_worker_until_its_resume() {
    let mut fleet = replicas(256, &["a", "b"]);
    let pause = by_name(&mut fleet, "admin", RestrictionKind::Pause, "a");
    assert!(matches!(fleet.check("a"), Err(Refusal::Paused { .. })) && fleet.check("b").is_ok());
    fleet.resume(pause);
    assert_eq!(fleet.check("a"), Ok(()));
}

#[test]
fn it_stays_within_its_senders_scopes_and_only_those_who_reach_them_see_or_lift_it() {
    let mut fleet = replicas(256, &["a"]);
    fleet.create_token("here", role::Role::Operator, &["prod"]);
    fleet.create_token("there", role::Role::Operator, &["test"]);
    let missed = by_name(&mut fleet, "there", RestrictionKind::Stop, "a");
    assert!(fleet.report(missed).matched_nothing() && fleet.check("a").is_ok());
    let stop = by_name(&mut fleet, "here", RestrictionKind::Stop, "a");
    let status = fleet.read("here", |reader| reader.status(&StatusQuery::default())).unwrap();
    assert_eq!(status.stops.iter().map(|it| it.epoch).collect::<Vec<_>>(), [stop]);
    let resume = || Command::Resume { epochs: vec![stop] };
    assert_eq!(fleet.command("there", resume()).unwrap_err().code, Code::Forbidden);
    fleet.command("here", resume()).unwrap();
    let log = fleet.read("here", |reader| reader.log(&LogQuery::default())).unwrap();
    assert_eq!(log.records.iter().filter(|line| line.epoch >= missed).count(), 2);
}

#[test]
fn after_a_recovery_it_waits_for_the_unknown_roster_which_may_hold_any_name() {
    let mut fleet = replicas(256, &[]);
    fleet.recover(true).unwrap();
    let stop = by_name(&mut fleet, "admin", RestrictionKind::Stop, "a");
    assert_eq!((fleet.verdict(stop), fleet.report(stop).matched), (VerdictState::Committed, false));
    fleet.pass(2 * Fleet::MAX_LEASE);
    fleet.forget(LOST_ROSTER).unwrap();
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}
