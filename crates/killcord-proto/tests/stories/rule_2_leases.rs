//! Cached authority runs out.

use killcord_proto::base::limits;

use crate::prelude::*;

fn is_barrier_reply(event: &Event) -> bool {
    matches!(event, Event::BarrierEnded(..))
}

#[test]
pub fn a_worker_that_hears_nothing_starts_nothing_after_its_lease() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.cut_off("a");
    fleet.pass(LEASE - MOMENT);
    assert_eq!(fleet.begin("a"), Ok(()));
    fleet.pass(MOMENT);
    assert!(is_lapsed(fleet.begin("a")));
}

#[test]
pub fn a_lapse_is_not_a_stop() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.cut_off("a");
    fleet.pass(4 * LEASE);
    fleet.reconnect("a");
    fleet.pass(LEASE);
    assert_eq!(fleet.check("a"), Ok(()));
}

#[test]
fn a_healthy_worker_is_never_held_and_costs_no_write() {
    let mut fleet = Fleet::running(&["a"]);
    let writes = count(&mut fleet, is_write, |fleet| {
        for _ in 0..100 {
            fleet.pass(LEASE / 10);
            assert_eq!(fleet.check("a"), Ok(()));
        }
    });
    assert_eq!(writes, 0);
}

#[test]
pub fn a_slow_reply_can_only_shorten_the_lease() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.pass(LEASE / 10);
    let (asked, slow) = (fleet.clock("a"), fleet.hold_next_reply("a"));
    fleet.cut_off("a");
    fleet.pass(LEASE / 2);
    fleet.deliver(slow);
    assert_eq!(fleet.worker("a").lease_end(), Some(asked + LEASE));
}

#[test]
pub fn a_late_lease_cannot_undo_a_stop() {
    let mut fleet = Fleet::running(&["a"]);
    let late = fleet.hold_next_reply("a");
    fleet.stop("prod");
    fleet.deliver(late);
    assert!(is_stopped(fleet.check("a")));
}

#[test]
fn a_late_lease_cannot_undo_a_goodbye() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.begin("a").unwrap();
    let late = fleet.hold_next_reply("a");
    fleet.act("a", Worker::leave);
    fleet.deliver(late);
    assert_eq!((fleet.has_lease("a"), fleet.begin("a")), (false, Err(Refusal::Closed)));
}

#[test]
pub fn a_push_never_extends_a_lease() {
    let mut fleet = Fleet::running(&["a"]);
    let before = fleet.worker("a").lease_end();
    fleet.pass(LEASE / 10);
    assert_eq!(count(&mut fleet, is_push, |fleet| _ = fleet.stop("tools")), 1);
    assert_eq!(fleet.worker("a").lease_end(), before);
}

#[test]
pub fn no_lease_is_taken_on_a_view_that_is_short_of_the_head() {
    let mut fleet = Fleet::on(Fleet::config(), genesis(Format::NEWEST, limits::NOTICES_PER_FRAME));
    fleet.stop("prod");
    fleet.hold_back(
        |event| matches!(event, Event::ToController(_, ToController::Renew(it)) if it.number > 1),
    );
    fleet.join(Fleet::spec("a"));
    assert!(!fleet.has_lease("a"));
    fleet.release();
    assert!(fleet.has_lease("a") && !fleet.take_grant("a"));
}

#[test]
fn a_barrier_that_began_before_a_renewal_arrived_does_not_serve_it() {
    let mut fleet = Fleet::running(&["a", "b"]);
    fleet.hold_back(is_barrier_reply);
    let (first, second) = (fleet.act("a", Worker::renew_now), fleet.act("b", Worker::renew_now));
    let earlier = fleet.take_held_back();
    fleet.hold_back(is_barrier);
    fleet.deliver(earlier);
    assert!(fleet.worker("a").has_been_served(first) && !fleet.worker("b").has_been_served(second));
    fleet.release();
    assert!(fleet.worker("b").has_been_served(second));
}

#[test]
fn a_barrier_that_hangs_is_overtaken_by_another() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.hold_back(is_barrier);
    let renewal = fleet.act("a", Worker::renew_now);
    fleet.pass(Duration::from_millis(299));
    assert_eq!(fleet.take_held_back().len(), 1);
    fleet.pass(MOMENT);
    assert!(fleet.worker("a").has_been_served(renewal));
}

#[test]
fn a_controller_whose_watch_is_stuck_gives_no_lease_from_old_data() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.add_controller(Clock::TRUE);
    fleet.hold_back(|event| matches!(event, Event::Follow(0, _)));
    let stop = fleet.restriction(RestrictionKind::Stop, "prod");
    fleet.send(1, "admin", stop).unwrap().unwrap();
    let renewal = fleet.act("a", Worker::renew_now);
    assert!(!fleet.worker("a").has_been_served(renewal));
    fleet.release();
    assert!(fleet.worker("a").has_been_served(renewal) && is_stopped(fleet.check("a")));
}

#[test]
fn a_barrier_that_fails_sends_the_worker_to_another_controller() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.add_controller(Clock::TRUE);
    fleet.hold_back(is_barrier);
    fleet.renew("a");
    let [Event::Barrier(life, id, _)] = fleet.take_held_back()[..] else { panic!() };
    fleet.deliver(vec![Event::BarrierEnded(life, id, Err("no leader".into()))]);
    assert_eq!(refusal_of(&fleet, "a"), Some(Code::Unavailable));
    fleet.pass(LEASE / 10);
    assert_eq!((fleet.process("a").link.unwrap().controller, refusal_of(&fleet, "a")), (1, None));
}

#[test]
fn no_lease_is_given_before_the_entry_is_stored() {
    let mut fleet = Fleet::running(&[]);
    fleet.hold_back(is_write);
    fleet.join(Fleet::spec("a"));
    assert!(!fleet.has_lease("a"));
    fleet.release();
    assert!(fleet.has_lease("a"));
}

#[test]
fn a_restart_shorter_than_two_thirds_of_a_lease_holds_nobody() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.pass(LEASE / 5 - MOMENT);
    fleet.crash_controller(0);
    fleet.pass(LEASE * 2 / 3);
    fleet.start_controller(0);
    for _ in 0..100 {
        assert_eq!(fleet.check("a"), Ok(()));
        fleet.pass(LEASE / 100);
    }
}

#[test]
fn a_silent_controller_is_left_in_time_to_renew_at_another() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.add_controller(Clock::TRUE);
    fleet.hold_back(|event| event.route() == (Party::Process(0), Party::Controller(0)));
    for _ in 0..100 {
        fleet.pass(LEASE / 50);
        assert_eq!(fleet.check("a"), Ok(()));
    }
}

#[test]
fn a_first_lease_that_comes_too_late_to_use_starts_nothing_and_is_followed_by_another() {
    let mut fleet = Fleet::running(&[]);
    fleet.hold_back(|event| matches!(event, Event::ToWorker(..)));
    fleet.join(Start { role: Role::Supervisor, ..Fleet::spec("run").into() });
    fleet.pass(LEASE);
    let first = fleet.take_held_back().into_iter().take(1).collect();
    fleet.deliver(first);
    assert!(fleet.worker("run").lease_end().is_some() && fleet.process("run").tree.is_none());
    fleet.pass(LEASE / 5);
    assert!(fleet.process("run").tree.as_ref().unwrap().is_acting());
}

#[test]
fn a_lease_above_the_controllers_limit_is_refused() {
    let mut fleet = Fleet::running(&[]);
    fleet.join(Spec { lease_ms: 19_000, grace_ms: 1000, ..Fleet::spec("longest") });
    fleet.join(Spec { lease_ms: 19_000, grace_ms: 1001, ..Fleet::spec("longer") });
    assert!(fleet.has_lease("longest"));
    assert_eq!((refusal_of(&fleet, "longer"), fleet.entry("longer")), (Some(Code::Invalid), None));
}
