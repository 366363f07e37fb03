//! Workers that fail open or only observe, and grants that are taken before the first view.

use killcord_proto::base::ids::LedgerId;
use killcord_proto::base::role::{self, Privilege};

use crate::prelude::*;

fn in_mode(mode: Mode, name: &str) -> Spec {
    Spec { mode, ..Fleet::spec(name) }
}

fn with(mode: Mode) -> Fleet {
    let mut fleet = Fleet::running(&["a"]);
    fleet.join(in_mode(mode, "m"));
    fleet
}

/// Its first lease comes as from a controller that knows no modes, and no other reaches it.
fn unconfirmed(mode: Mode) -> Fleet {
    let mut fleet = Fleet::running(&[]);
    fleet.hold_back(|event| matches!(event, Event::ToWorker(_, ToWorker::Lease { .. })));
    fleet.join(in_mode(mode, "m"));
    let mut leases = fleet.take_held_back();
    let [Event::ToWorker(_, ToWorker::Lease { mode, .. })] = &mut leases[..] else { panic!() };
    *mode = Mode::Enforce;
    fleet.deliver(leases);
    fleet.take_grant("m");
    fleet
}

fn recover(fleet: &mut Fleet, never_fail_open: bool) -> Epoch {
    let (retire, successor) = (fleet.world.store.identity().lineage.ledger, LedgerId([9; 16]));
    fleet.record(Command::Recover { retire, successor, force: true, never_fail_open })
}

#[test]
fn a_worker_that_fails_open_works_through_a_lapse_and_time_proves_nothing_of_it() {
    let mut fleet = with(Mode::FailOpen);
    fleet.cut_off("m");
    let first = fleet.stop("prod");
    fleet.pass(3 * Fleet::FORGET_AFTER);
    let second = fleet.stop("prod/m");
    assert_eq!((fleet.check("m"), presence(&fleet, "m")), (Ok(()), Some(Presence::Lost)));
    assert_eq!([first, second].map(|it| fleet.verdict(it)), [VerdictState::Committed; 2]);
    fleet.reconnect("m");
    fleet.pass(2 * LEASE);
    assert!(is_stopped(fleet.check("m")));
    assert_eq!([first, second].map(|it| fleet.verdict(it)), [VerdictState::Stopped; 2]);
}

#[test]
fn a_worker_that_fails_open_stays_paused_through_a_lapse() {
    let mut fleet = with(Mode::FailOpen);
    fleet.pause("prod");
    fleet.cut_off("m");
    fleet.pass(3 * LEASE);
    assert!(matches!(fleet.check("m"), Err(Refusal::Paused { .. })));
}

#[test]
fn a_worker_enforces_until_a_controller_has_confirmed_that_it_fails_open() {
    let mut fleet = unconfirmed(Mode::FailOpen);
    fleet.cut_off("m");
    assert_eq!(fleet.check("m"), Ok(()));
    fleet.pass(LEASE);
    assert!(is_lapsed(fleet.check("m")));
}

#[test]
fn a_revoked_token_holds_a_worker_that_fails_open() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token_allowing("open", role::Role::Worker, &[], &[Privilege::FailOpen]);
    fleet.join(with_secret("open", in_mode(Mode::FailOpen, "m")));
    fleet.record(Command::RevokeToken { name: "open".into() });
    fleet.pass(LEASE);
    assert!(is_lapsed(fleet.check("m")));
}

#[test]
fn a_tree_that_fails_open_runs_through_a_lapse_and_is_killed_by_the_stop_that_it_then_hears() {
    use killcord_proto::tree::switch::Goal;
    let mut fleet = Fleet::running(&[]);
    fleet.join(Start { role: Role::Supervisor, ..in_mode(Mode::FailOpen, "m").into() });
    fleet.cut_off("m");
    let stop = fleet.stop("prod");
    fleet.pass(4 * LEASE);
    assert_eq!((fleet.tree("m"), fleet.verdict(stop)), (Goal::Running, VerdictState::Committed));
    fleet.reconnect("m");
    fleet.pass(2 * LEASE);
    assert_eq!((fleet.tree("m"), fleet.verdict(stop)), (Goal::Dead, VerdictState::Stopped));
}

#[test]
fn a_dead_worker_that_failed_open_can_be_forgotten_although_its_controller_died_too() {
    let mut fleet = Fleet::running(&[]);
    fleet.add_controller(Clock::TRUE);
    fleet.join(Fleet::spec("a"));
    fleet.join(in_mode(Mode::FailOpen, "m"));
    fleet.crash("m");
    fleet.crash_controller(1);
    let stop = fleet.stop("prod");
    fleet.pass(4 * LEASE);
    fleet.forget("m").unwrap();
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn a_dead_worker_that_failed_open_keeps_no_record_out_of_the_archives() {
    let mut fleet = in_slices_of(2, Format::NEWEST, &[]);
    fleet.join(in_mode(Mode::FailOpen, "m"));
    fleet.crash("m");
    let stops = stop_tools(&mut fleet, 10);
    fleet.pass(4 * LEASE);
    assert!(fleet.controller(0).state().ledger.recent().len() < 4);
    assert_eq!(fleet.verdict(stops[0]), VerdictState::Committed);
    fleet.forget("m").unwrap();
    assert!(stops.iter().all(|stop| fleet.verdict(*stop) == VerdictState::Stopped));
}

#[test]
fn a_ticket_that_is_ahead_does_not_hold_a_worker_that_is_failing_open() {
    let mut fleet = with(Mode::FailOpen);
    fleet.join(Spec { name: "producer".into(), ..Fleet::spec("m") });
    fleet.cut_off("m");
    fleet.pause("elsewhere");
    fleet.pass(2 * LEASE);
    fleet.take_grant("producer");
    let (worker, ticket) = (fleet.worker("m"), fleet.grant("producer").grant);
    assert!(worker.redeem(&ticket).is_err());
    assert!(worker.redeem(&worker.within_view(&ticket, fleet.clock("m"))).is_ok());
}

#[test]
fn after_lost_history_time_fences_the_old_roster_only_on_an_admins_word() {
    for (word, expected) in [(false, VerdictState::Committed), (true, VerdictState::Fenced)] {
        let mut fleet = Fleet::running(&["a"]);
        let stop = recover(&mut fleet, word);
        fleet.pass(2 * Fleet::MAX_LEASE);
        assert_eq!(fleet.verdict(stop), expected);
        fleet.forget("workers-before-recovery").unwrap();
        assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
    }
}

#[test]
fn that_word_is_not_taken_against_a_roster_which_has_such_a_worker() {
    let mut fleet = with(Mode::FailOpen);
    fleet.cut_off("m");
    let stop = recover(&mut fleet, true);
    fleet.pass(2 * Fleet::MAX_LEASE);
    assert_eq!(fleet.verdict(stop), VerdictState::Committed);
}

#[test]
fn restoring_a_backup_from_before_modes_still_waits_for_a_worker_that_fails_open() {
    let mut fleet = Fleet::on(Fleet::config(), genesis(Format::FIRST, 0));
    let backup = fleet.world.store.head.revision;
    fleet.record(Command::Upgrade { to: Format::NEWEST });
    fleet.join(in_mode(Mode::FailOpen, "m"));
    fleet.cut_off("m");
    fleet.world.restore(backup, LedgerId([9; 16])).unwrap();
    fleet.pass(2 * Fleet::MAX_LEASE);
    let stop = fleet.stop("prod");
    assert_eq!((fleet.verdict(stop), fleet.check("m")), (VerdictState::Committed, Ok(())));
}

#[test]
fn an_observer_goes_on_and_counts_and_the_stop_stays_committed_after_it_has_gone() {
    let mut fleet = with(Mode::Observe);
    fleet.begin("m").unwrap();
    let stop = fleet.stop("prod");
    assert!(fleet.take_grant("m"));
    fleet.begin("m").unwrap();
    let (verdict, observed) = (fleet.report(stop), fleet.worker("m").observed());
    assert_eq!((observed.cancelled, observed.refused, observed.held), (1, 1, 0));
    assert!(verdict.is_settled() && verdict.fenced_ms.is_none() && verdict.stopped_ms.is_none());
    assert_eq!((verdict.counts.stopped, verdict.counts.waiting, verdict.observers), (1, 1, 1));
    fleet.cut_off("m");
    fleet.pass(3 * LEASE);
    assert_eq!((fleet.check("m"), presence(&fleet, "m")), (Ok(()), None));
    assert_eq!(fleet.verdict(stop), VerdictState::Committed);
    assert_eq!(fleet.controller(0).state().unconfirmed_stops().len(), 1);
    fleet.reconnect("m");
    fleet.pass(2 * LEASE);
    assert_eq!(presence(&fleet, "m"), Some(Presence::Open));
}

#[test]
fn an_observer_that_joins_after_a_stop_is_shown_beside_its_verdict() {
    let mut fleet = Fleet::running(&["a"]);
    let stop = fleet.stop("prod");
    fleet.join(in_mode(Mode::Observe, "m"));
    assert_eq!(fleet.report(stop).observers_since, 1);
}

#[test]
fn an_observer_answers_a_drill_but_never_a_controller_that_has_not_confirmed_its_mode() {
    let drill = || Command::Drill { scope: scope("prod") };
    let mut fleet = with(Mode::Observe);
    let epoch = fleet.record(drill());
    assert_eq!(fleet.report(epoch).counts.stopped, 2);
    let mut fleet = unconfirmed(Mode::Observe);
    assert_eq!(count(&mut fleet, is_answer, |fleet| _ = fleet.record(drill())), 0);
}

#[test]
fn a_mode_takes_a_token_that_allows_it_and_a_ledger_that_can_store_it() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token_allowing("w", role::Role::Worker, &[], &[Privilege::Observe]);
    fleet.join(with_secret("w", in_mode(Mode::Observe, "allowed")));
    fleet.join(with_secret("w", in_mode(Mode::FailOpen, "refused")));
    assert_eq!(
        ["allowed", "refused"].map(|it| refusal_of(&fleet, it)),
        [None, Some(Code::Forbidden)]
    );
    let mut fleet = Fleet::on(Fleet::config(), genesis(Format::FIRST, 0));
    fleet.join(in_mode(Mode::FailOpen, "m"));
    assert!(fleet.worker("m").unavailable_reason().unwrap().message.contains("killcord upgrade"));
}

#[test]
fn a_grant_from_before_the_first_view_is_held_and_a_stop_in_force_by_then_voids_it_for_good() {
    let mut fleet = Fleet::running(&[]);
    let lifted = fleet.stop("prod");
    fleet.resume(lifted);
    let stop = fleet.stop("tools/email");
    fleet.hold_back(is_renewal);
    fleet.join(Fleet::spec("a"));
    let own = fleet.worker("a").blank_grant().unwrap();
    let email = fleet.worker("a").derive(&own, scope("tools/email")).unwrap();
    assert!(is_lapsed(fleet.worker("a").check_view(&own)));
    fleet.release();
    let [own, email] = [own, email].map(|blank| fleet.worker("a").fill_in(&blank).unwrap());
    fleet.resume(stop);
    assert_eq!(fleet.worker("a").check_view(&own), Ok(()));
    assert!(is_stopped(fleet.worker("a").check_view(&email)));
}
