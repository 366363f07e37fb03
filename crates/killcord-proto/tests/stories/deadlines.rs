//! Timed pauses and tokens that expire. They may end late, and never early.

use killcord_proto::base::role::Role;

use crate::prelude::*;

const HOUR: Duration = Duration::from_secs(3600);
const FAST: Clock = Clock { percent: 110, ..Clock::TRUE };

fn pause_for(fleet: &mut Fleet, lasts: Duration) -> Epoch {
    let terms = Terms { lasts: Some(lasts), ..Terms::default() };
    let pause = fleet.restriction_on_terms(RestrictionKind::Pause, "prod", terms);
    fleet.record(pause)
}

fn create_for_an_hour(fleet: &mut Fleet, name: &str, role: Role) {
    let (scopes, allow, lifetime) = (vec![], vec![], Some(HOUR));
    let token = NewToken { name: name.into(), role, scopes, allow, rule: None, lifetime };
    fleet.record(Command::CreateToken { token, secret_hash: Digest::of(name) });
}

fn is_valid(fleet: &Fleet, name: &str) -> bool {
    fleet.world.store.valid_tokens().any(|token| *token.name == *name)
}

fn warnings(fleet: &Fleet, secret: &str) -> Vec<String> {
    fleet.read(secret, |reader| reader.whoami(None)).unwrap().warnings
}

#[test]
fn a_timed_pause_lifts_itself_and_nothing_else() {
    let mut fleet = Fleet::running(&["a", "b"]);
    let pause = pause_for(&mut fleet, 10 * LEASE);
    fleet.pause("prod/b");
    fleet.pass(10 * LEASE);
    assert!(fleet.check("a").is_err());
    fleet.pass(LEASE + MOMENT);
    assert!(fleet.report(pause).lifted && fleet.check("a").is_ok() && fleet.check("b").is_err());
}

#[test]
fn no_clock_ends_a_pause_early() {
    let mut fleet = Fleet::running(&[]);
    fleet.add_controller(FAST);
    fleet.world.controllers[1].wall_ahead = 1000 * HOUR;
    // The fast one has counted an hour that the first knows nothing of.
    fleet.pass(HOUR);
    fleet.crash_controller(0);
    fleet.start_controller(0);
    let pause = pause_for(&mut fleet, HOUR);
    fleet.pass(HOUR - MOMENT);
    assert!(!fleet.report(pause).lifted);
    fleet.pass(2 * MOMENT);
    assert!(fleet.report(pause).lifted);
}

#[test]
fn restarts_do_not_keep_a_pause_from_ending() {
    let mut fleet = Fleet::running(&[]);
    let pause = pause_for(&mut fleet, HOUR);
    for _ in 0..8 {
        fleet.pass(HOUR / 6);
        fleet.crash_controller(0);
        fleet.start_controller(0);
    }
    assert!(fleet.report(pause).lifted);
}

#[test]
fn nothing_is_written_once_no_deadline_is_left() {
    let mut fleet = Fleet::running(&[]);
    let pause = pause_for(&mut fleet, HOUR);
    fleet.resume(pause);
    assert!(writes(&mut fleet, |fleet| fleet.pass(2 * HOUR)).is_empty());
}

#[test]
fn one_wrong_clock_neither_hastens_an_expiry_nor_prevents_it() {
    let wrong_clocks: [fn(&mut Fleet); 3] = [
        |fleet| fleet.world.controllers[0].wall_ahead += 1000 * HOUR,
        |fleet| fleet.world.controllers[0].wall_ahead = Duration::ZERO,
        |fleet| fleet.add_controller(FAST),
    ];
    for (number, go_wrong) in wrong_clocks.into_iter().enumerate() {
        let mut fleet = Fleet::running(&[]);
        fleet.world.controllers[0].wall_ahead = u32::from(number == 1) * 1000 * HOUR;
        create_for_an_hour(&mut fleet, "ci", Role::Stopper);
        go_wrong(&mut fleet);
        fleet.pass(HOUR - LEASE);
        assert!(is_valid(&fleet, "ci"), "{number}");
        fleet.pass(HOUR / 10 + 2 * LEASE);
        assert!(!is_valid(&fleet, "ci"), "{number}");
    }
}

#[test]
fn an_expiry_is_warned_of_and_a_rotation_puts_it_off() {
    let mut fleet = Fleet::running(&[]);
    create_for_an_hour(&mut fleet, "fleet", Role::Worker);
    fleet.pass(HOUR * 3 / 4 - LEASE);
    assert_eq!(warnings(&fleet, "admin"), [""; 0]);
    fleet.pass(2 * LEASE);
    assert!(
        ["admin", "fleet"].iter().all(|it| warnings(&fleet, it)[0].contains("`fleet` expires"))
    );
    let (name, secret_hash) = ("fleet".into(), Digest::of("new"));
    fleet.record(Command::RotateToken { name, secret_hash, overlap: HOUR });
    assert_eq!(warnings(&fleet, "admin"), [""; 0]);
    fleet.pass(HOUR - LEASE);
    assert!(is_valid(&fleet, "fleet"));
    // Its old secret ends at the same moment, and that must not bring it back.
    fleet.pass(LEASE + MOMENT);
    assert!(!is_valid(&fleet, "fleet"));
    let ends = fleet.world.store.records().filter(|it| it.summary().contains("has expired"));
    assert_eq!(ends.count(), 1);
}

#[test]
fn a_warning_that_is_late_still_gives_its_notice() {
    let mut fleet = Fleet::running(&[]);
    create_for_an_hour(&mut fleet, "fleet", Role::Worker);
    // The controller's host is suspended.
    fleet.world.now += 2 * HOUR;
    fleet.pass(HOUR / 4 - LEASE);
    assert!(is_valid(&fleet, "fleet") && !warnings(&fleet, "admin").is_empty());
    fleet.pass(2 * LEASE);
    assert!(!is_valid(&fleet, "fleet"));
}

#[test]
fn the_last_admin_token_never_expires() {
    let mut fleet = Fleet::running(&[]);
    ["one", "two"].into_iter().for_each(|name| create_for_an_hour(&mut fleet, name, Role::Admin));
    fleet.record(Command::RevokeToken { name: "admin".into() });
    fleet.pass(3 * HOUR);
    assert!(!is_valid(&fleet, "one") && is_valid(&fleet, "two"));
    assert!(warnings(&fleet, "two")[0].contains("last admin"));
}
