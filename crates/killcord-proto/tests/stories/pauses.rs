//! A pause is a deliberate lapse.

use crate::prelude::*;

#[test]
pub fn a_pause_holds_work_and_its_resume_lets_the_same_grants_pass() {
    let mut fleet = Fleet::running(&["a"]);
    let pause = fleet.pause("prod");
    assert!(matches!(fleet.begin("a"), Err(Refusal::Paused { .. })));
    assert!(fleet.derive("a", "tools/email"));
    fleet.resume(pause);
    assert_eq!(fleet.begin("a"), Ok(()));
}

#[test]
pub fn a_stop_outranks_a_pause_and_outlasts_its_resume() {
    let mut fleet = Fleet::running(&["a"]);
    let (stop, pause) = (fleet.stop("prod"), fleet.pause("prod"));
    fleet.resume(stop);
    assert!(is_stopped(fleet.check("a")));
    fleet.resume(pause);
    assert!(is_stopped(fleet.check("a")));
}

#[test]
pub fn pauses_stack_too() {
    let mut fleet = Fleet::running(&["a"]);
    let (first, _second) = (fleet.pause("prod"), fleet.pause("prod"));
    fleet.resume(first);
    assert!(matches!(fleet.check("a"), Err(Refusal::Paused { .. })));
}

#[test]
fn a_pause_waits_for_running_actions_and_its_verdict_ends_at_its_resume() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    let pause = fleet.pause("prod");
    assert_eq!(fleet.state_of("a", pause), WorkerState::Draining);
    fleet.resume(pause);
    fleet.end("a");
    fleet.act("a", Worker::leave);
    assert_eq!(
        (fleet.verdict(pause), fleet.state_of("a", pause)),
        (VerdictState::Fenced, WorkerState::Draining)
    );
}

#[test]
pub fn lifting_one_pause_leaves_an_action_draining_for_another() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    let (first, second) = (fleet.pause("prod"), fleet.pause("prod/a"));
    fleet.resume(first);
    fleet.pass(LEASE);
    assert_eq!(fleet.state_of("a", second), WorkerState::Draining);
}
