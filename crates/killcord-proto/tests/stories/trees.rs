//! A supervised tree, which calls no check, and the guards inside it.

use killcord_proto::tree::switch::{Goal, Order};

use crate::prelude::*;

const GRACE: Duration = Duration::from_secs(10);

fn a_tree(grace: Duration) -> Fleet {
    let mut fleet = Fleet::running(&[]);
    let spec = Spec { grace_ms: grace.as_millis() as u64, watch: vec![], ..Fleet::spec("run") };
    fleet.join(Start { role: Role::Supervisor, ..spec.into() });
    assert_eq!(fleet.tree("run"), Goal::Running);
    fleet
}

fn a_guard_in_a_tree() -> Fleet {
    let mut fleet = a_tree(Duration::ZERO);
    fleet.join(Start {
        role: Role::Nested(0),
        ..Spec { scopes: vec![], ..Fleet::spec("guard") }.into()
    });
    assert!(fleet.has_lease("guard"));
    fleet
}

fn is_report(event: &Event) -> bool {
    matches!(event, Event::Report(..))
}

#[test]
fn a_supervisor_is_waiting_until_its_tree_is_seen_empty() {
    let mut fleet = a_tree(Duration::ZERO);
    fleet.hold_back(is_report);
    let stop = fleet.stop("prod");
    fleet.pass(LEASE);
    assert_eq!(
        (fleet.tree("run"), fleet.state_of("run", stop)),
        (Goal::Dead, WorkerState::Waiting)
    );
    fleet.release();
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn a_pause_freezes_a_tree_and_the_resume_thaws_it() {
    let mut fleet = a_tree(Duration::ZERO);
    let pause = fleet.pause("prod");
    assert_eq!((fleet.tree("run"), fleet.verdict(pause)), (Goal::Frozen, VerdictState::Stopped));
    fleet.resume(pause);
    assert_eq!(fleet.tree("run"), Goal::Running);
}

#[test]
fn a_freeze_that_was_seen_before_the_last_thaw_proves_nothing() {
    let mut fleet = a_tree(Duration::ZERO);
    fleet.hold_back(is_report);
    let first = fleet.pause("prod");
    fleet.resume(first);
    let stale = fleet.take_held_back();
    fleet.hold_back(|event| matches!(event, Event::Order(..)));
    let second = fleet.pause("prod");
    fleet.deliver(stale);
    assert_eq!(fleet.verdict(second), VerdictState::Committed);
    fleet.release();
    assert_eq!(fleet.verdict(second), VerdictState::Stopped);
}

#[test]
fn a_lapse_freezes_a_tree_by_its_leases_end_and_never_kills_it() {
    let mut fleet = a_tree(Duration::ZERO);
    fleet.cut_off("run");
    fleet.pass(LEASE - MOMENT);
    assert_eq!(fleet.tree("run"), Goal::Frozen);
    fleet.pass(10 * LEASE);
    fleet.reconnect("run");
    fleet.pass(2 * LEASE);
    assert_eq!(fleet.tree("run"), Goal::Running);
}

#[test]
fn a_stop_allows_the_declared_grace_and_is_not_fenced_during_it() {
    let mut fleet = a_tree(GRACE);
    let stop = fleet.stop("prod");
    fleet.pass(GRACE - MOMENT);
    assert_eq!(
        (fleet.tree("run"), fleet.verdict(stop)),
        (Goal::Terminating, VerdictState::Committed)
    );
    fleet.pass(MOMENT);
    assert_eq!((fleet.tree("run"), fleet.verdict(stop)), (Goal::Dead, VerdictState::Stopped));
}

#[test]
fn a_stop_that_skips_grace_kills_at_once_but_not_the_trees_begun_after_its_resume() {
    let mut fleet = a_tree(GRACE);
    let (kind, scope) = (RestrictionKind::Stop, scope("prod"));
    let stop = fleet.record(Command::Restrict {
        kind,
        target: scope.into(),
        id: "now".into(),
        terms: Terms { skip_grace: true, ..Terms::default() },
    });
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
    fleet.resume(stop);
    fleet.join(Start { role: Role::Supervisor, ..fleet.worker("run").spec().clone().into() });
    fleet.stop("prod");
    assert_eq!(fleet.tree("run"), Goal::Terminating);
}

#[test]
fn a_suspended_tree_thaws_only_after_a_fresh_renewal() {
    let mut fleet = a_tree(Duration::ZERO);
    fleet.suspend_tree("run", true);
    fleet.pass(LEASE);
    assert_eq!(fleet.tree("run"), Goal::Frozen);
    fleet.hold_back(is_renewal);
    fleet.suspend_tree("run", false);
    assert_eq!(fleet.tree("run"), Goal::Frozen);
    fleet.release();
    assert_eq!(fleet.tree("run"), Goal::Running);
}

#[test]
fn a_supervisor_answers_a_pause_for_the_guards_that_it_has_frozen() {
    let mut fleet = a_guard_in_a_tree();
    fleet.begin("guard").unwrap();
    let pause = fleet.pause("prod");
    assert_eq!(
        (fleet.verdict(pause), fleet.report(pause).counts.stopped),
        (VerdictState::Stopped, 2)
    );
}

#[test]
fn a_supervisor_answers_for_no_work_that_a_frozen_guard_has_elsewhere() {
    let mut fleet = a_guard_in_a_tree();
    fleet.begin_elsewhere("guard");
    let pause = fleet.pause("prod");
    fleet.pass(2 * LEASE);
    assert_eq!(fleet.verdict(pause), VerdictState::Fenced);
}

#[test]
fn a_supervisor_answers_for_no_guard_outside_its_tree() {
    let mut fleet = a_tree(Duration::ZERO);
    fleet.join(Fleet::spec("outside"));
    fleet.cut_off("outside");
    let outside = fleet.worker("outside").entry();
    fleet.act("run", |run| run.add_nested_guard(outside));
    let pause = fleet.pause("prod");
    fleet.pass(LEASE);
    assert_eq!(fleet.state_of("outside", pause), WorkerState::Waiting);
}

#[test]
fn a_supervisor_says_goodbye_for_a_guard_that_it_has_seen_end() {
    let mut fleet = a_guard_in_a_tree();
    fleet.crash("guard");
    assert!(fleet.entry("guard").is_none() && fleet.entry("run").is_some());
}

#[test]
fn a_stop_on_a_tree_ends_its_guards_entries_before_the_supervisors_own() {
    let mut fleet = a_guard_in_a_tree();
    fleet.begin("guard").unwrap();
    fleet.hold_back(|event| matches!(event, Event::Exited(..)));
    let stop = fleet.stop("prod");
    assert_eq!(
        (fleet.verdict(stop), fleet.world.store.entries().count()),
        (VerdictState::Stopped, 0)
    );
}

#[test]
fn nobody_says_goodbye_for_a_worker_that_has_work_elsewhere() {
    let mut fleet = a_guard_in_a_tree();
    fleet.begin_elsewhere("guard");
    fleet.crash("guard");
    let stop = fleet.stop("prod");
    fleet.pass(2 * LEASE);
    assert_eq!((fleet.state_of("guard", stop), fleet.entry("run")), (WorkerState::Lapsed, None));
}

#[test]
fn a_guard_that_is_frozen_in_mid_action_is_never_forgotten() {
    let mut fleet = a_guard_in_a_tree();
    fleet.derive("guard", "tools/email");
    fleet.begin("guard").unwrap();
    let pause = fleet.pause("prod");
    fleet.pass(3 * Fleet::FORGET_AFTER);

    let stop = fleet.stop("tools/email");
    assert_eq!(fleet.verdict(stop), VerdictState::Fenced);
    fleet.resume(pause);
    fleet.pass(LEASE);
    assert_eq!(fleet.state_of("guard", stop), WorkerState::Draining);
    fleet.end("guard");
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn the_guards_of_a_dead_tree_are_forgotten_after_it() {
    let mut fleet = a_guard_in_a_tree();
    fleet.crash("run");
    fleet.pass(3 * Fleet::FORGET_AFTER);
    assert_eq!(fleet.world.store.entries().count(), 0);
}

#[test]
fn a_trees_token_is_good_for_nothing_while_its_supervisor_is_lost() {
    let mut fleet = a_guard_in_a_tree();
    fleet.cut_off("run");
    fleet.pass(4 * LEASE);
    fleet.join(with_secret("tree 0", Spec { name: "copy".into(), ..Fleet::spec("run") }));
    assert_eq!(refusal_of(&fleet, "copy"), Some(Code::Unauthorized));

    fleet.reconnect("run");
    fleet.pass(2 * LEASE);
    assert!(fleet.has_lease("guard"));
}

#[test]
fn a_trees_token_cannot_leave_its_scopes_stop_anything_or_start_a_tree() {
    let mut fleet = a_tree(Duration::ZERO);
    fleet.join(with_secret("tree 0", Fleet::spec("elsewhere")));
    let inner = Spec { name: "inner".into(), ..Fleet::spec("run") };
    fleet.join(Start { role: Role::Supervisor, ..with_secret("tree 0", inner) });
    fleet.join(Spec { name: "twin".into(), ..fleet.worker("run").spec().clone() });
    for name in ["elsewhere", "inner", "twin"] {
        assert_eq!(refusal_of(&fleet, name), Some(Code::Forbidden), "{name}");
    }
    let stop = fleet.restriction(RestrictionKind::Stop, "prod");
    assert_eq!(fleet.command("tree 0", stop).unwrap_err().code, Code::Forbidden);
}

#[test]
fn a_freeze_that_the_keeper_made_by_itself_counts_and_a_kill_is_the_next_order() {
    let fleet = a_tree(Duration::ZERO);
    let mut worker = fleet.worker("run").clone();
    let mut control = fleet.process("run").tree.as_ref().unwrap().control.clone().unwrap();
    assert!(matches!(control.last_order(), Some(Order::Run { .. })));
    assert!(control.on_frozen(&mut worker, 1));
    assert_eq!(control.kill(), (2, Order::Kill));
}

#[test]
fn a_supervisor_sends_no_answer_for_a_freeze_that_no_pause_asked_for() {
    let mut fleet = a_tree(Duration::ZERO);
    assert_eq!(count(&mut fleet, is_answer, |fleet| fleet.suspend_tree("run", true)), 0);
}

#[test]
fn a_supervisor_names_its_guards_only_while_a_pause_has_them_frozen() {
    let mut fleet = a_guard_in_a_tree();
    fleet.hold_back(is_renewal);
    fleet.renew("run");
    let Some(Event::ToController(_, ToController::Renew(renewal))) = fleet.take_held_back().pop()
    else {
        panic!()
    };
    assert_eq!(renewal.answer.unwrap().frozen, None);
}
