//! A worker that lacks more records than fit in a frame.

use crate::prelude::*;

fn is_caught_up(event: &Event) -> bool {
    matches!(event, Event::CaughtUp(..))
}

#[test]
fn a_first_view_takes_as_many_barriers_however_long_it_is() {
    let barriers = [10, 100].map(|stops| {
        let mut fleet = in_slices_of(2, Format::NEWEST, &[]);
        stop_tools(&mut fleet, stops);
        let barriers = count(&mut fleet, is_barrier, |fleet| fleet.join(Fleet::spec("a")));
        assert!(fleet.has_lease("a") && !fleet.derive("a", &format!("tools/{}", stops - 1)));
        barriers
    });
    assert!(barriers[0] == barriers[1] && barriers[0] <= 3, "{barriers:?}");
}

#[test]
fn a_stop_that_is_committed_during_a_long_view_comes_before_the_lease() {
    let mut fleet = in_slices_of(2, Format::NEWEST, &["a"]);
    fleet.cut_off("a");
    fleet.pass(LEASE * 3);
    stop_tools(&mut fleet, 10);
    fleet.hold_back(is_caught_up);
    fleet.reconnect("a");
    fleet.pass(LEASE * 2);
    let stop = fleet.stop("prod");
    assert!(!fleet.has_lease("a") && fleet.worker("a").is_connected());
    fleet.release();
    assert!(fleet.has_lease("a") && is_stopped(fleet.check("a")));
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn a_frame_that_is_lost_from_a_long_view_is_sent_again() {
    let mut fleet = in_slices_of(2, Format::NEWEST, &[]);
    stop_tools(&mut fleet, 10);
    fleet.hold_back(|event| is_push(event) || is_caught_up(event));
    fleet.join(Fleet::spec("a"));
    let mut frames = fleet.take_held_back();
    frames.remove(2);
    fleet.deliver(frames);
    assert!(fleet.has_lease("a") && fleet.take_grant("a"));
    assert!((0..10).all(|number| !fleet.derive("a", &format!("tools/{number}"))));
}

#[test]
fn a_token_that_is_revoked_during_a_long_view_gets_no_lease_at_its_end() {
    let mut fleet = in_slices_of(2, Format::NEWEST, &[]);
    fleet.create_token("fleet", killcord_proto::base::role::Role::Worker, &[]);
    stop_tools(&mut fleet, 10);
    fleet.hold_back(is_caught_up);
    fleet.join(with_secret("fleet", Fleet::spec("a")));
    fleet.record(Command::RevokeToken { name: "fleet".into() });
    fleet.release();
    assert_eq!((fleet.has_lease("a"), refusal_of(&fleet, "a")), (false, Some(Code::Unauthorized)));
}
