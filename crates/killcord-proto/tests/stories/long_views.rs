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

#[test]
fn workers_that_share_the_frames_of_a_long_view_each_hear_all_that_concerns_them_and_no_more() {
    let mut fleet = in_slices_of(4, Format::NEWEST, &[]);
    stop_tools(&mut fleet, 5);
    let (on_a, on_tool) = (fleet.stop("prod/a"), fleet.stop("tools/lifted"));
    let on_b = fleet.stop("prod/b");
    fleet.stop("prod/c");
    fleet.command("admin", Command::Resume { epochs: vec![on_tool, on_b] }).unwrap();
    stop_tools(&mut fleet, 20);
    for name in ["a", "b", "c", "d", "e", "b"] {
        let before = fleet.delivered.len();
        fleet.join(Fleet::spec(name));
        let updates = fleet.delivered[before..].iter().filter_map(|event| match event {
            Event::ToWorker(_, message) => message.update(),
            _ => None,
        });
        let hears_of_a = updates.flat_map(|it| &it.records).any(|notice| notice.epoch() == on_a);
        let works = fleet.take_grant(name) && fleet.derive(name, "tools/lifted");
        assert_eq!((hears_of_a, works), (name == "a", name != "a" && name != "c"), "{name}");
    }
}

#[test]
fn a_worker_that_waits_for_a_long_view_says_so() {
    let mut fleet = in_slices_of(2, Format::NEWEST, &[]);
    stop_tools(&mut fleet, 10);
    fleet.hold_back(is_caught_up);
    fleet.join(Fleet::spec("a"));
    assert!(fleet.worker("a").unavailable_reason().unwrap().message.contains("still sending"));
    fleet.release();
    assert_eq!(refusal_of(&fleet, "a"), None);
}
