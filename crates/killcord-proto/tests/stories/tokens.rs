//! What a token may do, what it is not told, and what its end does.

use killcord_proto::base::ids::Serial;
use killcord_proto::base::role::Role;

use crate::prelude::*;

fn a_worker_with_a_token() -> Fleet {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token("workers", Role::Worker, &["prod", "tools"]);
    fleet.join(with_secret("workers", Fleet::spec("a")));
    fleet
}

#[test]
fn a_revoked_tokens_worker_is_held_within_a_lease_and_still_answers_stops() {
    let mut fleet = a_worker_with_a_token();
    fleet.join(Fleet::spec("other"));
    fleet.record(Command::RevokeToken { name: "workers".into() });
    assert_eq!(
        [presence(&fleet, "a"), presence(&fleet, "other")],
        [Presence::Closed, Presence::Open].map(Some)
    );
    fleet.pass(LEASE);
    assert!(is_lapsed(fleet.check("a")));
    let stop = fleet.stop("prod/a");
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
    fleet.act("a", Worker::leave);
    assert_eq!(fleet.entry("a"), None);
}

#[test]
fn a_revoked_tokens_worker_that_missed_a_push_is_sent_it_again() {
    let mut fleet = a_worker_with_a_token();
    fleet.record(Command::RevokeToken { name: "workers".into() });
    fleet.hold_back(is_push);
    let stop = fleet.stop("prod");
    fleet.take_held_back();
    fleet.renew("a");
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
    assert_eq!(count(&mut fleet, is_push, |fleet| fleet.renew("a")), 0);
}

#[test]
fn a_worker_changes_its_token_without_being_held() {
    let mut fleet = a_worker_with_a_token();
    let serial = fleet.entry("a").unwrap().serial;
    fleet.create_token("next", Role::Worker, &[]);
    fleet.change_secret("a", "next");
    fleet.pass(LEASE / 10);
    fleet.record(Command::RevokeToken { name: "workers".into() });
    assert_eq!(count(&mut fleet, is_write, |fleet| fleet.pass(2 * LEASE)), 0);
    assert_eq!((fleet.check("a"), fleet.entry("a").unwrap().serial), (Ok(()), serial));
}

#[test]
fn a_token_that_could_not_have_made_an_entry_cannot_answer_or_leave_for_it() {
    let mut fleet = a_worker_with_a_token();
    fleet.create_token("theirs", Role::Worker, &["tenants"]);
    fleet.hold_back(|event| matches!(event, Event::ToController(..)));
    let stop = fleet.stop("prod");
    let Some(Event::ToController(_, answer)) = fleet.take_held_back().pop() else { panic!() };
    fleet.change_secret("a", "theirs");
    fleet.pass(LEASE / 10);
    fleet.deliver(vec![Event::ToController(fleet.process("a").link.unwrap(), answer)]);
    assert_eq!(
        (refusal_of(&fleet, "a"), fleet.verdict(stop)),
        (Some(Code::Forbidden), VerdictState::Committed)
    );
    fleet.act("a", Worker::leave);
    assert!(fleet.entry("a").is_some());
}

#[test]
fn a_stopper_may_stop_its_own_scopes_and_may_not_resume() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token("stopper", Role::Stopper, &["prod/a"]);
    let [own, wider] = ["prod/a/1", "prod"].map(|on| fleet.restriction(RestrictionKind::Stop, on));
    let Ok(Outcome::Recorded(stop)) = fleet.command("stopper", own) else { panic!() };
    for command in
        [wider, Command::Resume { epochs: vec![stop] }, Command::Drill { scope: scope("prod/a") }]
    {
        assert_eq!(fleet.command("stopper", command).unwrap_err().code, Code::Forbidden);
    }
}

#[test]
fn the_last_admin_cannot_be_revoked() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token("limited", Role::Admin, &["prod"]);
    let refused = fleet.command("admin", Command::RevokeToken { name: "admin".into() });
    assert_eq!(refused.unwrap_err().code, Code::Conflict);
}

#[test]
fn no_error_names_a_scope_that_the_token_may_not_see() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token("ours", Role::Admin, &["tenants/ours"]);
    fleet.create_token("theirs", Role::Worker, &["tenants/acme"]);
    fleet.join(Spec { scopes: vec![scope("tenants/acme")], ..Fleet::spec("worker") });
    let kind = RestrictionKind::Stop;
    let stop_on = |on| Command::Restrict {
        kind,
        target: scope(on).into(),
        id: "a".into(),
        terms: Default::default(),
    };
    let stop = fleet.record(stop_on("tenants/acme"));

    let commands = [
        stop_on("tenants/ours"),
        Command::Resume { epochs: vec![stop] },
        Command::Forget { serials: vec![Serial(1)] },
        Command::RevokeToken { name: "theirs".into() },
    ];
    let mut errors = commands.map(|command| fleet.command("ours", command).unwrap_err()).to_vec();
    errors.push(fleet.read("ours", |reader| reader.receipt(stop)).unwrap_err());
    for error in errors {
        assert!(
            error.message.contains("another scope") && !error.message.contains("acme"),
            "{error}"
        );
    }
}

#[test]
fn an_agent_learns_nothing_from_a_controller() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token("agent", Role::Agent, &["prod"]);
    assert_eq!(
        fleet.read("agent", |reader| reader.whoami(None)).err().unwrap().code,
        Code::Forbidden
    );
}

#[test]
fn rotating_a_token_closes_none_of_its_entries() {
    let mut fleet = a_worker_with_a_token();
    let (name, secret_hash) = ("workers".into(), Digest::of("new"));
    fleet.record(Command::RotateToken { name, secret_hash, overlap: 10 * LEASE });
    assert_eq!(presence(&fleet, "a"), Some(Presence::Open));
}

#[test]
fn an_operator_may_forget_only_with_that_privilege_and_within_its_scopes() {
    use killcord_proto::base::role::{Privilege, Role};
    let mut fleet = Fleet::running(&["a"]);
    fleet.create_token("plain", Role::Operator, &[]);
    fleet.create_token_allowing("narrow", Role::Operator, &["test"], &[Privilege::Forget]);
    fleet.create_token_allowing("allowed", Role::Operator, &[], &[Privilege::Forget]);
    fleet.crash("a");
    fleet.pass(3 * LEASE);
    let forget = Command::Forget { serials: vec![fleet.entry("a").unwrap().serial] };
    let outcomes =
        ["plain", "narrow", "allowed"].map(|it| fleet.command(it, forget.clone()).is_ok());
    assert_eq!(outcomes, [false, false, true]);
}
