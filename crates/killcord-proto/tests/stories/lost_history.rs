//! A store that has gone back, and the ledger that succeeds it.

use killcord_proto::api::GrantRequest;
use killcord_proto::base::head::{Head, Lineage, SecretKey};
use killcord_proto::base::ids::LedgerId;
use killcord_proto::controller::{Output, RequestId};
use killcord_proto::store::recovery::LOST_ROSTER;

use crate::prelude::*;

/// `a` has heard of a stop on a tool, which the store has then lost.
fn rolled_back() -> Fleet {
    let mut fleet = Fleet::running(&["a"]);
    let before = fleet.world.store.head.revision;
    fleet.stop("tools/email");
    fleet.world.roll_back(before);
    fleet
}

fn restart(fleet: &mut Fleet) {
    fleet.crash_controller(0);
    fleet.start_controller(0);
}

fn recovered(fleet: &mut Fleet, force: bool) -> Epoch {
    let Ok(Outcome::Recorded(stop)) = fleet.recover(force) else { panic!() };
    stop
}

#[test]
fn a_worker_that_saw_the_lost_records_halts_the_whole_fleet() {
    let mut fleet = rolled_back();
    restart(&mut fleet);
    fleet.join(Fleet::spec("new"));
    assert!(fleet.has_lease("new"));
    fleet.pass(2 * LEASE);
    assert!(fleet.world.store.is_halted() && !fleet.has_lease("a") && !fleet.has_lease("new"));

    restart(&mut fleet);
    fleet.pass(LEASE);
    assert_eq!(refusal_of(&fleet, "new"), Some(Code::Halted));
    let stop = fleet.restriction(RestrictionKind::Stop, "prod");
    assert_eq!(fleet.command("admin", stop).unwrap_err().code, Code::Halted);
}

#[test]
fn a_controller_that_saw_the_lost_writes_halts_it_too_even_if_they_held_no_record() {
    let mut fleet = Fleet::running(&["a"]);
    let before = fleet.world.store.head.revision;
    fleet.join(Fleet::spec("b"));
    fleet.world.roll_back(before);
    fleet.pass(LEASE);
    assert!(fleet.world.store.is_halted() && !fleet.has_lease("a"));
}

#[test]
fn a_rollback_is_noticed_after_other_writes_have_reached_or_passed_the_old_revision() {
    for writes in [2, 3] {
        let mut fleet = rolled_back();
        fleet.crash("a");
        fleet.add_controller(Clock::TRUE);
        for _ in 0..writes {
            let stop = fleet.restriction(RestrictionKind::Stop, "other");
            fleet.send(1, "admin", stop).unwrap().unwrap();
        }
        fleet.deliver(vec![Event::Ask(0, Epoch(0))]);
        assert!(fleet.world.store.is_halted(), "after {writes} writes");
    }
}

#[test]
fn a_halt_that_cannot_be_saved_still_gives_no_lease() {
    let mut fleet = rolled_back();
    restart(&mut fleet);
    fleet.join(Fleet::spec("new"));
    fleet.writes_fail = true;
    fleet.pass(LEASE + MOMENT);
    assert_eq!((fleet.has_lease("new"), refusal_of(&fleet, "new")), (false, Some(Code::Halted)));
}

#[test]
fn a_head_that_this_ledgers_key_did_not_sign_halts_nothing() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_renewal);
    fleet.renew("a");
    let Some(Event::ToController(link, ToController::Renew(mut renewal))) =
        fleet.take_held_back().pop()
    else {
        panic!()
    };
    let head = renewal.head.unwrap();
    renewal.head = Some(Head::sign(&SecretKey([7; 32]), LedgerId([7; 16]), head.tip()));
    fleet.deliver(vec![Event::ToController(link, ToController::Renew(renewal))]);
    assert_eq!(
        (refusal_of(&fleet, "a"), fleet.world.store.is_halted()),
        (Some(Code::OtherLedger), false)
    );
}

#[test]
fn a_worker_takes_no_lease_from_an_earlier_epoch_than_it_has_seen() {
    let mut fleet = Fleet::running(&["a"]);
    let Some(Event::ToWorker(_, ToWorker::Lease { update: old, .. })) =
        fleet.hold_next_reply("a").pop()
    else {
        panic!()
    };
    fleet.stop("tools");
    fleet.pass(LEASE / 10);
    let (before, mut reply) = (fleet.worker("a").lease_end(), fleet.hold_next_reply("a"));
    let Event::ToWorker(_, ToWorker::Lease { update, .. }) = &mut reply[0] else { panic!() };
    *update = old;
    fleet.deliver(reply);
    assert_eq!(
        (fleet.worker("a").lease_end(), refusal_of(&fleet, "a")),
        (before, Some(Code::OtherLedger))
    );
}

#[test]
fn a_recovery_voids_every_grant_and_starts_above_every_epoch_known() {
    let mut fleet = rolled_back();
    fleet.pass(LEASE);
    let stop = recovered(&mut fleet, false);
    assert_eq!(stop, Epoch(4));
    fleet.pass(LEASE);
    assert_eq!((fleet.has_lease("a"), fleet.check("a")), (true, Err(Refusal::OtherLedger)));
    assert!(!fleet.take_grant("a"));
    fleet.resume(stop);
    assert!(fleet.take_grant("a") && fleet.check("a").is_ok());
}

#[test]
fn a_recovery_is_fenced_after_the_longest_lease_and_stopped_only_on_an_admins_word() {
    let mut fleet = Fleet::running(&["a"]);
    assert_eq!(fleet.recover(false).unwrap_err().code, Code::Conflict);
    let stop = recovered(&mut fleet, true);
    fleet.pass(Fleet::MAX_LEASE * 5 / 4 - MOMENT);
    assert_eq!(fleet.verdict(stop), VerdictState::Committed);
    assert_eq!(fleet.forget(LOST_ROSTER).unwrap_err().code, Code::Conflict);
    fleet.pass(3 * Fleet::FORGET_AFTER);
    assert_eq!(fleet.verdict(stop), VerdictState::Fenced);
    fleet.forget(LOST_ROSTER).unwrap();
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn a_worker_of_a_retired_ledger_cannot_be_forgotten_while_a_stop_still_waits_for_its_lease() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.cut_off("a");
    fleet.stop("prod");
    recovered(&mut fleet, true);
    assert_eq!(fleet.forget("a").unwrap_err().code, Code::Conflict);
    fleet.pass(LEASE * 5 / 4);
    fleet.forget("a").unwrap();
}

#[test]
fn an_action_left_from_a_retired_ledger_is_draining_for_every_stop() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    recovered(&mut fleet, true);
    fleet.pass(LEASE);
    let (stop, pause) = (fleet.stop("tools/email"), fleet.pause("tools/email"));
    fleet.pass(LEASE);
    assert_eq!(
        [stop, pause].map(|epoch| fleet.state_of("a", epoch)),
        [WorkerState::Draining, WorkerState::Stopped]
    );
}

#[test]
fn a_restore_under_running_controllers_retires_the_ledger_that_it_replaces() {
    let mut fleet = Fleet::running(&["a"]);
    let backup = fleet.world.store.head.revision;
    let lost = fleet.stop("tools/email");
    fleet.world.restore(backup, LedgerId([9; 16])).unwrap();
    fleet.pass(LEASE);
    assert!(!fleet.world.store.is_halted() && fleet.has_lease("a") && !fleet.take_grant("a"));
    assert_eq!(fleet.controller(0).state().ledger.tip().epoch.0, lost.0 + 2);
}

#[test]
fn a_worker_moves_only_to_a_successor_that_its_own_ledgers_key_has_signed() {
    let mut fleet = Fleet::running(&["a"]);
    let ours = fleet.controller(0).state().identity.clone();
    let (old, new) = (ours.lineage.ledger, LedgerId([7; 16]));
    for lineage in [
        Lineage::sign(&SecretKey([7; 32]), new, vec![old]),
        Lineage::sign(&ours.secret_key, new, vec![]),
    ] {
        let Some(Event::ToWorker(link, ToWorker::Lease { entry, number, .. })) =
            fleet.hold_next_reply("a").pop()
        else {
            panic!()
        };
        let (error, lineage) = (Code::LedgerRetired.because("so it says"), Some(lineage.into()));
        fleet.deliver(vec![Event::ToWorker(
            link,
            ToWorker::Refused { entry, number, error, lineage },
        )]);
        assert_eq!((fleet.check("a"), fleet.worker("a").entry()), (Ok(()), entry));
        fleet.pass(LEASE / 5);
    }
}

#[test]
fn a_worker_learns_its_ledger_from_a_lease_and_never_from_a_refusal() {
    let mut fleet = Fleet::running(&[]);
    fleet.hold_back(|event| matches!(event, Event::ToWorker(..)));
    fleet.join(Fleet::spec("a"));
    let Some(Event::ToWorker(link, ToWorker::Lease { entry, number, .. })) =
        fleet.take_held_back().pop()
    else {
        panic!()
    };
    let lineage = Some(Lineage::sign(&SecretKey([7; 32]), LedgerId([7; 16]), vec![]).into());
    let error = Code::LedgerRetired.because("so it says");
    fleet.deliver(vec![Event::ToWorker(link, ToWorker::Refused { entry, number, error, lineage })]);
    fleet.pass(LEASE / 5);
    assert!(fleet.has_lease("a"));
}

#[test]
fn after_a_recovery_a_controller_gives_tickets_of_the_new_ledger() {
    let mut fleet = Fleet::running(&[]);
    let stop = recovered(&mut fleet, true);
    fleet.resume(stop);
    let request = GrantRequest { scopes: vec!["prod".into()], tickets: vec![] };
    let ticket = fleet.read("admin", |reader| reader.ticket(&request)).unwrap();
    assert_eq!(ticket.ledger, fleet.world.store.identity().lineage.ledger);
}

#[test]
fn a_controller_that_reloads_refuses_whoever_was_waiting_for_a_barrier() {
    let fleet = Fleet::running(&[]);
    let (mut controller, now) = (fleet.controller(0).clone(), fleet.world.time_at(0));
    controller.refresh(RequestId(7));
    controller.on_reload(controller.state().clone(), false, now);
    assert!(matches!(controller.poll(now), Some(Output::Respond(RequestId(7), Err(_)))));
}

#[test]
fn a_worker_keeps_the_head_that_it_saw_first_at_an_epoch_since_that_is_the_evidence() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.stop("tools");
    let Some(Event::ToWorker(_, mut push)) =
        fleet.delivered.iter().rfind(|it| is_push(it)).cloned()
    else {
        panic!()
    };
    let ToWorker::Push { update, .. } = &mut push else { panic!() };
    update.head.hash = Digest::ZERO;
    let mut worker = fleet.worker("a").clone();
    worker.on_message(push, fleet.clock("a"));
    assert_eq!(&worker, fleet.worker("a"));
}
