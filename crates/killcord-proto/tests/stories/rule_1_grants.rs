//! No action starts under a grant older than a stop that covers it, once its worker knows of the stop.

use killcord_proto::base::grant::Grant;

use crate::prelude::*;

#[test]
pub fn a_stop_refuses_its_scope_and_all_beneath_it_and_nothing_beside_it() {
    let mut fleet = Fleet::running(&["billing", "billing/agent-7", "billing-eu"]);
    fleet.stop("prod/billing");
    assert!(is_stopped(fleet.begin("billing")) && is_stopped(fleet.begin("billing/agent-7")));
    assert_eq!(fleet.begin("billing-eu"), Ok(()));
    fleet.stop("*");
    assert!(is_stopped(fleet.begin("billing-eu")));
}

#[test]
pub fn a_resume_allows_new_grants_and_revives_no_old_one() {
    let mut fleet = Fleet::running(&["a"]);
    let stop = fleet.stop("prod");
    assert!(!fleet.take_grant("a"));
    fleet.resume(stop);
    assert!(is_stopped(fleet.check("a")));
    assert!(fleet.take_grant("a"));
    assert_eq!(fleet.check("a"), Ok(()));
}

#[test]
pub fn stops_stack_and_each_is_lifted_on_its_own() {
    let mut fleet = Fleet::running(&["a"]);
    let (first, second) = (fleet.stop("prod"), fleet.stop("prod"));
    fleet.resume(second);
    assert!(!fleet.take_grant("a"));
    fleet.resume(first);
    assert!(fleet.take_grant("a"));
}

#[test]
pub fn a_stop_on_a_tool_refuses_only_the_grants_that_added_it() {
    let mut fleet = Fleet::running(&["a"]);
    let whole = fleet.grant("a").grant;
    fleet.derive("a", "tools/email");
    fleet.stop("tools/email");
    assert!(is_stopped(fleet.check("a")));
    assert_eq!(fleet.worker("a").check_view(&whole), Ok(()));
}

#[test]
pub fn a_scope_that_the_worker_would_not_hear_of_is_an_error_and_never_a_pass() {
    let fleet = Fleet::running(&["a", "b"]);
    let (worker, unwatched) = (fleet.worker("a"), Err(GrantError::Unwatched(scope("prod/b"))));
    assert_eq!(worker.derive(&fleet.grant("a").grant, scope("prod/b")), unwatched);
    assert_eq!(worker.redeem(&fleet.grant("b").grant), unwatched);
}

#[test]
pub fn deriving_never_launders_a_grant() {
    let mut fleet = Fleet::running(&["a"]);
    let stop = fleet.stop("prod");
    fleet.resume(stop);
    assert!(!fleet.derive("a", "prod/a") && !fleet.derive("a", "tools/email"));
}

#[test]
pub fn a_ticket_that_was_queued_before_a_stop_is_void_for_a_worker_that_joins_after_the_resume() {
    let mut fleet = Fleet::running(&["a"]);
    let (ticket, stop) = (fleet.grant("a"), fleet.stop("prod/a"));
    fleet.resume(stop);
    fleet.join(Spec { watch: vec![scope("prod")], ..Fleet::spec("consumer") });
    assert!(!fleet.redeem("consumer", &ticket));
    fleet.take_grant("a");
    assert!(fleet.redeem("consumer", &fleet.grant("a")));
}

#[test]
pub fn a_ticket_ahead_of_the_view_is_refused_until_a_renewal_has_caught_up() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.stop("elsewhere");
    fleet.join(Spec { name: "later".into(), ..Fleet::spec("a") });
    let ticket = fleet.grant("later");
    assert!(matches!(
        fleet.worker("a").redeem(&ticket.grant),
        Err(GrantError::Refused(Refusal::Ahead { .. }))
    ));
    let renewal = fleet.act("a", Worker::renew_now);
    assert!(
        fleet.worker("a").has_been_served(renewal)
            && !fleet.worker("a").has_been_served(renewal + 1)
    );
    assert!(fleet.redeem("a", &ticket));
}

#[test]
fn a_ticket_from_another_ledger_is_refused() {
    let fleet = Fleet::running(&["a"]);
    let other = "ab".repeat(16).parse().unwrap();
    let ticket = Grant::new(other, [(scope("prod/a"), Epoch(1))]).unwrap();
    assert_eq!(fleet.worker("a").redeem(&ticket), Err(Refusal::OtherLedger.into()));
}

#[test]
pub fn a_grant_that_passed_a_moment_ago_is_checked_again_after_a_stop() {
    let mut fleet = Fleet::running(&["a"]);
    assert_eq!((fleet.begin("a"), fleet.begin("a")), (Ok(()), Ok(())));
    fleet.stop("prod/a");
    assert!(is_stopped(fleet.begin("a")));
}

#[test]
pub fn a_grant_taken_in_a_lapse_is_void_if_a_stop_came_meanwhile() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.cut_off("a");
    fleet.pass(2 * LEASE);
    let stop = fleet.stop("prod");
    assert!(fleet.take_grant("a"));
    fleet.resume(stop);
    fleet.reconnect("a");
    fleet.pass(LEASE);
    assert!(fleet.has_lease("a") && is_stopped(fleet.check("a")));
}

#[test]
pub fn a_push_that_leaves_a_gap_is_not_applied_and_a_renewal_fills_it() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_push);
    fleet.stop("prod/a");
    fleet.take_held_back();
    let later = fleet.stop("tools");
    assert!(is_stopped(fleet.check("a")));
    assert_eq!(fleet.verdict(later), VerdictState::Stopped);
}

fn watching_jobs(own: &str) -> Spec {
    Spec { watch: vec![scope("jobs")], ..Fleet::spec(own) }
}

#[test]
fn a_child_that_repeats_its_parents_grant_inherits_the_stops_on_it() {
    let mut fleet = Fleet::running(&[]);
    fleet.join(watching_jobs("a"));
    let parents = [fleet.grant("a").grant];
    let on_job = fleet.stop("jobs/7");
    fleet.resume(on_job);
    fleet.join(Spec { name: "child".into(), ..watching_jobs("a") });

    let child = fleet.worker("child");
    let grant = child.grant_as_of(&parents).unwrap();
    let job = child.derive_as_of(&grant, scope("jobs/7")).unwrap();
    assert_eq!(child.check_view(&grant), Ok(()));
    assert!(is_stopped(child.check_view(&job)));

    let on_all = fleet.stop("prod");
    let void = fleet.worker("child").grant_as_of(&parents).unwrap();
    fleet.resume(on_all);
    let child = fleet.worker("child");
    assert!(is_stopped(child.check_view(&void)));
    assert_eq!(child.check_view(&child.grant().unwrap()), Ok(()));
}

#[test]
fn a_repeated_grant_that_would_come_alive_at_the_resume_is_refused() {
    let mut fleet = Fleet::running(&[]);
    fleet.stop("prod/child");
    fleet.join(Fleet::spec("parent"));
    fleet.join(Fleet::spec("child"));
    let taken = fleet.worker("child").grant_as_of(&[fleet.grant("parent").grant]);
    assert!(matches!(taken, Err(GrantError::Refused(Refusal::Stopped { .. }))));
}

#[test]
fn work_that_a_consumer_passes_on_has_the_jobs_scopes_and_not_the_consumers() {
    let mut fleet = Fleet::running(&[]);
    fleet.join(Spec { scopes: vec![scope("jobs/7")], ..Fleet::spec("publisher") });
    fleet.join(watching_jobs("consumer"));
    let (ticket, consumer) = (fleet.grant("publisher").grant, fleet.worker("consumer"));
    let running = consumer.redeem(&ticket).unwrap();
    let step = consumer.derive(&running, scope("jobs/8")).unwrap();

    let passed_on = step.rebased(&running, &ticket).unwrap();
    assert!(passed_on.scopes().eq(&[scope("jobs/7"), scope("jobs/8")]));
    let unrelated = consumer.grant().unwrap();
    assert_eq!(unrelated.rebased(&running, &ticket), Ok(unrelated));
}

#[test]
fn a_repeated_grant_that_is_only_paused_is_given() {
    let mut fleet = Fleet::running(&["a"]);
    let parents = [fleet.grant("a").grant];
    fleet.pause("prod");
    assert_eq!(fleet.worker("a").grant_as_of(&parents).as_ref(), Ok(&parents[0]));
}
