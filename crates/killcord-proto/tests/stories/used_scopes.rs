//! What only a worker knows: the scopes that its grants have used, and its own trouble.

use killcord_proto::api::StatusQuery;

use crate::prelude::*;

fn having_used(tool: &str) -> Fleet {
    let mut fleet = Fleet::running(&["a"]);
    fleet.derive("a", tool);
    let grant = fleet.grant("a").grant;
    fleet.act("a", |worker| {
        worker.track_grant(&grant);
        worker.untrack_grant(&grant);
    });
    fleet
}

#[test]
fn a_scope_counts_as_matched_for_ten_minutes_after_its_last_grant() {
    let mut fleet = having_used("tools/send_email");
    fleet.pass(Duration::from_secs(599));
    let soon = fleet.pause("tools/send_email");
    fleet.pass(Duration::from_secs(30));
    let late = fleet.pause("tools/send_email");
    assert_eq!([soon, late].map(|it| fleet.report(it).matched), [true, false]);
}

#[test]
fn such_a_scope_is_offered_for_a_stop_that_just_misses_it() {
    let mut fleet = having_used("tools/send_email");
    let stop = fleet.stop("tools/send_emial");
    let verdict = fleet.report(stop);
    assert!(verdict.matched_nothing());
    assert_eq!(verdict.near.unwrap().scopes[0], scope("tools/send_email"));
}

#[test]
fn a_worker_with_ever_new_scopes_keeps_the_latest_and_all_that_are_in_use() {
    let mut fleet = having_used("tools/old");
    fleet.pass(Duration::from_secs(30));
    let own = fleet.process("a").grants[0].grant.clone();
    fleet.act("a", |worker| {
        for number in 0..20_010 {
            let grant = worker.derive(&own, scope(&format!("tools/n/{number}"))).unwrap();
            worker.track_grant(&grant);
            if number > 0 {
                worker.untrack_grant(&grant);
            }
        }
    });
    let stops = ["tools/old", "tools/n/0", "tools/n/20009"].map(|it| fleet.stop(it));
    assert_eq!(stops.map(|it| fleet.report(it).matched), [false, true, true]);
}

#[test]
fn a_workers_trouble_shows_in_status_and_fails_drills_until_it_has_passed() {
    let mut fleet = Fleet::running(&["a"]);
    let now = fleet.clock("a");
    fleet.act("a", |worker| worker.report_trouble("tasks stay queued", now));
    let status = fleet.read("admin", |reader| reader.status(&StatusQuery::default())).unwrap();
    assert_eq!(status.workers[0].trouble.as_deref(), Some("tasks stay queued"));
    let failed = fleet.record(Command::Drill { scope: scope("prod") });
    assert_eq!(fleet.report(failed).troubles, ["a: tasks stay queued"]);
    fleet.pass(Duration::from_secs(32));
    let passed = fleet.record(Command::Drill { scope: scope("prod") });
    assert_eq!(
        [failed, passed].map(|it| fleet.verdict(it)),
        [VerdictState::Fenced, VerdictState::Stopped]
    );
}
