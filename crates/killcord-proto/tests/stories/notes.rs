//! What a verdict tells the operator, besides what it proves.

use killcord_proto::base::limits;
use killcord_proto::store::verdict::{StoredVerdict, VerdictKind};

use crate::prelude::*;

#[test]
fn a_verdict_is_told_in_the_manuals_words() {
    use {VerdictState as V, WorkerState as W};
    let kinds = [VerdictKind::Stop, VerdictKind::Pause, VerdictKind::Drill];
    assert_eq!(kinds.map(|it| it.to_string()), ["stop", "pause", "drill"]);
    assert_eq!(
        [V::Committed, V::Fenced, V::Stopped].map(|it| it.to_string()),
        ["committed", "fenced", "stopped"]
    );
    assert_eq!(
        [W::Waiting, W::Lapsed, W::Draining].map(|it| it.to_string()),
        ["waiting", "lapsed", "draining"]
    );
}

#[test]
fn an_actions_new_label_is_sent_at_once_if_a_stop_waits_for_it_and_otherwise_not() {
    let mut fleet = Fleet::running(&["a"]);
    let (grant, now) = (fleet.grant("a").grant, fleet.clock("a"));
    let action = fleet.act("a", |worker| worker.begin(&grant, 0, "job".into(), now)).unwrap();
    let relabel = |fleet: &mut Fleet, label: &str| {
        count(fleet, is_answer, |fleet| {
            fleet.act("a", |worker| worker.relabel(action, label.into()))
        })
    };
    assert_eq!(relabel(&mut fleet, "working"), 0);
    let stop = fleet.stop("prod");
    assert_eq!(relabel(&mut fleet, "cleaning up"), 1);
    fleet.pass(LEASE / 10);
    assert_eq!(fleet.report(stop).unconfirmed[0].note.as_deref(), Some("cleaning up"));
}

#[test]
fn only_so_many_notes_are_stored_and_they_are_read_back_whole() {
    let mut fleet = Fleet::running(&[]);
    for name in (0..=limits::NAMES_PER_LISTED_VERDICT).map(|number| number.to_string()) {
        fleet.join(Fleet::spec(&name));
        fleet.begin(&name).unwrap();
    }
    let stop = fleet.stop("prod");
    let stored = &*fleet.controller(0).state().verdict(stop).unwrap();
    assert_eq!(stored.notes.len(), limits::NAMES_PER_LISTED_VERDICT);
    let text = serde_json::to_string(stored).unwrap();
    assert_eq!(&serde_json::from_str::<StoredVerdict>(&text).unwrap(), stored);
}

#[test]
fn a_stop_that_is_proved_no_longer_counts_as_unconfirmed() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    fleet.stop("prod");
    let unconfirmed = |fleet: &Fleet| fleet.controller(0).state().unconfirmed_stops().len();
    assert_eq!(unconfirmed(&fleet), 1);
    fleet.end("a");
    assert_eq!(unconfirmed(&fleet), 0);
}
