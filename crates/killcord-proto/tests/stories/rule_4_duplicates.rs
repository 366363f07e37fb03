//! Any message, repeated, late or out of order, leaves the same state.

use crate::prelude::*;

fn named(kind: RestrictionKind, on: &str) -> Command {
    Command::Restrict {
        kind,
        target: scope(on).into(),
        id: "incident".into(),
        terms: Default::default(),
    }
}

#[test]
fn the_same_id_gives_the_same_stop_even_after_its_resume() {
    let mut fleet = Fleet::running(&["a"]);
    let stop = fleet.record(named(RestrictionKind::Stop, "prod"));
    fleet.resume(stop);
    assert_eq!(
        fleet.command("admin", named(RestrictionKind::Stop, "prod")),
        Ok(Outcome::Repeated(stop))
    );
    assert!(fleet.report(stop).lifted && fleet.take_grant("a"));
}

#[test]
fn the_same_id_for_anything_else_is_a_conflict() {
    let mut fleet = Fleet::running(&[]);
    fleet.record(named(RestrictionKind::Stop, "prod"));
    for other in [named(RestrictionKind::Stop, "test"), named(RestrictionKind::Pause, "prod")] {
        assert_eq!(fleet.command("admin", other).unwrap_err().code, Code::Conflict);
    }
}

#[test]
fn commands_that_are_doubled_within_one_write_make_one_record_each() {
    let mut fleet = Fleet::running(&[]);
    let earlier = fleet.stop("earlier");
    fleet.hold_back(is_write);
    let (stop, resume) =
        (named(RestrictionKind::Stop, "prod"), Command::Resume { epochs: vec![earlier] });
    for command in
        [Command::Drill { scope: scope("a") }, stop.clone(), stop, resume.clone(), resume]
    {
        fleet.send(0, "admin", command);
    }
    fleet.release();
    assert_eq!(fleet.world.responses.iter().filter(|(_, outcome)| outcome.is_ok()).count(), 5);
    assert_eq!(fleet.controller(0).state().ledger.tip().epoch.0, earlier.0 + 3);
}

#[test]
fn a_late_resume_cannot_lift_a_newer_stop() {
    let mut fleet = Fleet::running(&["a"]);
    let first = fleet.stop("prod");
    fleet.resume(first);
    fleet.stop("prod");
    assert_eq!(count(&mut fleet, is_write, |fleet| fleet.resume(first)), 0);
    assert!(!fleet.take_grant("a"));
}

#[test]
fn a_controller_that_is_behind_does_not_answer_from_what_it_has() {
    let mut fleet = Fleet::running(&[]);
    fleet.add_controller(Clock::TRUE);
    fleet.hold_back(|event| matches!(event, Event::Follow(1, _)));
    let stop = fleet.stop("prod");
    assert_eq!(fleet.send(1, "admin", Command::Resume { epochs: vec![stop] }), None);
    fleet.release();
    assert!(fleet.report(stop).lifted);
}

#[test]
pub fn a_push_that_is_repeated_after_the_resume_restricts_nothing() {
    let mut fleet = Fleet::running(&["a"]);
    let pause = fleet.pause("prod");
    let push = fleet.delivered.iter().find(|event| is_push(event)).cloned().unwrap();
    fleet.resume(pause);
    fleet.deliver(vec![push]);
    assert_eq!(fleet.check("a"), Ok(()));
}

#[test]
fn a_whole_conversation_said_again_changes_nothing() {
    let mut fleet = Fleet::running(&["a", "b"]);
    fleet.begin("a").unwrap();
    let stop = fleet.stop("prod");
    fleet.end("a");
    fleet.act("b", Worker::leave);
    fleet.resume(stop);
    let (rows, lease) = (fleet.world.store.rows.clone(), fleet.worker("a").lease_end());

    let said = fleet
        .delivered
        .iter()
        .rev()
        .filter(|it| matches!(it, Event::ToController(..) | Event::ToWorker(..)));
    fleet.deliver(said.cloned().collect());
    assert_eq!((&fleet.world.store.rows, fleet.worker("a").lease_end()), (&rows, lease));
}

#[test]
fn a_goodbye_that_overtakes_its_join_refuses_that_join() {
    let mut fleet = Fleet::running(&[]);
    fleet.hold_back(is_renewal);
    fleet.join(Fleet::spec("a"));
    fleet.act("a", Worker::leave);
    assert!(fleet.worker("a").has_left());
    fleet.release();
    assert_eq!(fleet.entry("a"), None);
}

#[test]
fn a_late_renewal_does_not_withdraw_work_that_was_declared_since() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_renewal);
    fleet.renew("a");
    let late = fleet.take_held_back();
    fleet.begin_elsewhere("a");
    fleet.deliver(late);
    assert!(fleet.entry("a").unwrap().has_external_work);
    fleet.end("a");
    assert!(!fleet.entry("a").unwrap().has_external_work);
}

#[test]
fn a_late_renewal_on_an_abandoned_connection_does_not_draw_the_pushes_back_to_it() {
    let mut fleet = Fleet::running(&["a"]);
    let first = fleet.process("a").link.unwrap();
    fleet.hold_back(move |it| matches!(it, Event::ToController(on, _) | Event::WorkerHungUp(on) if *on == first));
    fleet.pass(LEASE / 2);
    let mut late = fleet.take_held_back();
    let hang_up = late.split_off(late.len() - 1);
    for events in [late, hang_up] {
        fleet.deliver(events);
        fleet.stop("tools");
        let push = fleet.delivered.iter().rfind(|event| is_push(event));
        assert!(matches!(push, Some(Event::ToWorker(on, ToWorker::Push { update, .. }))
            if *on != first && update.through == fleet.controller(0).state().ledger.tip().epoch));
    }
}
