//! Stopping never needs two people, and resuming can.

use killcord_proto::base::limits::{REQUEST_LASTS, SIGN_IN_LASTS};
use killcord_proto::base::role::Role;
use killcord_sim::fleet::people::{self, ON_CALL};

use crate::prelude::*;

/// The sign-in's secret is `secret`.
fn sign_in(fleet: &mut Fleet, secret: &str, name: &str, groups: &[&str]) {
    fleet.command(groups[0], people::sign_in(name, groups, Digest::of(secret))).unwrap();
}

fn ana_and_ben() -> Fleet {
    let mut fleet = Fleet::running(&[]);
    people::set_up().into_iter().for_each(|command| _ = fleet.record(command));
    ["ana", "ben"].into_iter().for_each(|name| sign_in(&mut fleet, name, name, &[ON_CALL]));
    fleet
}

fn locked_stop(fleet: &mut Fleet, on: &str) -> Epoch {
    let terms = Terms { lock: true, ..Terms::default() };
    let stop = fleet.restriction_on_terms(RestrictionKind::Stop, on, terms);
    fleet.record(stop)
}

fn lifts(fleet: &mut Fleet, secret: &str, epochs: &[Epoch]) -> bool {
    let outcome = fleet.command(secret, Command::Resume { epochs: epochs.into() });
    let is_done = matches!(outcome, Ok(Outcome::Resumed(_)));
    assert!(epochs.iter().all(|epoch| fleet.report(*epoch).lifted == is_done), "{outcome:?}");
    is_done
}

fn token_of(fleet: &Fleet, secret: &str) -> String {
    fleet.read(secret, |reader| reader.caller().token.name.to_string())
}

#[test]
fn a_lock_is_lifted_by_the_second_person_and_the_log_names_both() {
    let mut fleet = ana_and_ben();
    fleet.join(Fleet::spec("a"));
    let stop = locked_stop(&mut fleet, "prod");
    assert!(!lifts(&mut fleet, "ana", &[stop]) && is_stopped(fleet.check("a")));
    assert_eq!(&*fleet.report(stop).asked[0].by, "ana");
    assert!(lifts(&mut fleet, "ben", &[stop]));
    let said = fleet.world.store.records().last().unwrap().summary();
    assert!(said.contains("as ana asked, by ben, signed in"), "{said}");
}

#[test]
fn one_person_counts_once_whatever_tokens_they_hold() {
    let mut fleet = ana_and_ben();
    let stop = locked_stop(&mut fleet, "prod");
    sign_in(&mut fleet, "ana again", "ana", &[ON_CALL]);

    fleet.create_token("made-by-ana", Role::Admin, &[]);
    for secret in ["made-by-ana", "ana", "ana", "ana again", "made-by-ana", "admin"] {
        assert!(!lifts(&mut fleet, secret, &[stop]), "{secret}");
    }
    assert_eq!(fleet.report(stop).asked.len(), 1);
}

#[test]
fn a_sign_in_cannot_be_given_a_new_secret() {
    let mut fleet = ana_and_ben();
    let (name, secret_hash) = (token_of(&fleet, "ben"), Digest::of("stolen"));
    let rotate = Command::RotateToken { name, secret_hash, overlap: LEASE };
    assert_eq!(fleet.command("admin", rotate).unwrap_err().code, Code::Invalid);
}

#[test]
fn a_request_is_for_its_own_epochs_and_lapses() {
    let mut fleet = ana_and_ben();
    let (first, free) = (locked_stop(&mut fleet, "prod"), fleet.stop("prod"));
    assert!(!lifts(&mut fleet, "ana", &[first, free]));
    let second = locked_stop(&mut fleet, "prod");
    assert!(!lifts(&mut fleet, "ben", &[first, second]));
    fleet.pass(REQUEST_LASTS + LEASE);
    assert!(!lifts(&mut fleet, "ana", &[first, second, free]));
    assert!(lifts(&mut fleet, "ben", &[first, second, free]));
}

#[test]
fn a_request_ends_with_the_sign_in_that_made_it() {
    let mut fleet = ana_and_ben();
    let stop = locked_stop(&mut fleet, "prod");
    assert!(!lifts(&mut fleet, "ana", &[stop]));
    fleet.record(Command::RevokeToken { name: token_of(&fleet, "ana") });
    assert!(fleet.report(stop).asked.is_empty() && !lifts(&mut fleet, "ben", &[stop]));
    sign_in(&mut fleet, "cy", "cy", &[ON_CALL]);
    assert!(lifts(&mut fleet, "cy", &[stop]));
    assert!(fleet.report(stop).lifted_by.unwrap().contains("as ben asked, by cy"));
}

#[test]
fn an_admin_with_scopes_sets_no_rule() {
    let mut fleet = ana_and_ben();
    fleet.create_token("team", Role::Admin, &["prod"]);
    let refused = fleet.command("team", Command::SetRule { scope: scope("prod/a") });
    assert_eq!(refused.unwrap_err().code, Code::Forbidden);
}

#[test]
fn a_rule_locks_what_overlaps_it_and_removing_it_unlocks_nothing() {
    let mut fleet = ana_and_ben();
    let earlier = fleet.stop("prod/billing/a");
    fleet.record(Command::SetRule { scope: scope("prod/billing") });
    let [above, beside] = ["prod", "prod/billing-eu"].map(|on| fleet.pause(on));
    fleet.record(Command::RemoveRule { scope: scope("prod/billing") });
    let later = fleet.stop("prod/billing");
    for (epoch, is_free) in [(earlier, false), (above, false), (beside, true), (later, true)] {
        assert_eq!(lifts(&mut fleet, "ana", &[epoch]), is_free, "{epoch}");
    }
}

#[test]
fn a_timed_pause_is_no_way_round_a_rule() {
    let mut fleet = ana_and_ben();
    let terms = Terms { lasts: Some(LEASE), ..Terms::default() };
    let [before, under] =
        [(); 2].map(|()| fleet.restriction_on_terms(RestrictionKind::Pause, "prod", terms));
    let before = fleet.record(before);
    fleet.record(Command::SetRule { scope: scope("prod") });
    let under = fleet.record(under);
    fleet.record(Command::RemoveRule { scope: scope("prod") });
    assert_eq!(fleet.report(under).lifts_at, None);
    fleet.pass(10 * LEASE);
    assert!(!fleet.report(before).lifted && !fleet.report(under).lifted);
}

#[test]
fn only_an_admin_overrides_and_the_log_says_so() {
    let mut fleet = ana_and_ben();
    let stop = locked_stop(&mut fleet, "prod");
    let alone = Command::Override { epochs: vec![stop] };
    assert_eq!(fleet.command("ana", alone.clone()).unwrap_err().code, Code::Forbidden);
    fleet.command("admin", alone).unwrap();
    assert!(fleet.report(stop).lifted);
    assert!(fleet.world.store.records().last().unwrap().summary().contains("overriding"));
}

#[test]
fn each_of_a_persons_roles_holds_only_in_its_own_scopes() {
    let mut fleet = ana_and_ben();
    fleet.record(people::group("billing", Role::Operator, &["prod/billing"]));
    fleet.record(people::group("prod", Role::Stopper, &["prod"]));
    fleet.record(people::group("staff", Role::Viewer, &[]));
    sign_in(&mut fleet, "cy", "cy", &["staff", "billing", "prod"]);
    let shown = fleet.read("cy", |reader| reader.whoami(None)).unwrap().token.roles.unwrap();
    assert_eq!(shown, "operator on prod/billing, and stopper on prod, and viewer");
    for (on, may_stop, may_resume) in
        [("prod/billing", true, true), ("prod/search", true, false), ("dev", false, false)]
    {
        let stop = fleet.restriction(RestrictionKind::Stop, on);
        assert_eq!(fleet.command("cy", stop).is_ok(), may_stop, "{on}");
        let stop = fleet.stop(on);
        assert!(fleet.read("cy", |reader| reader.verdict(stop)).is_ok());
        assert_eq!(lifts(&mut fleet, "cy", &[stop]), may_resume, "{on}");
    }
    fleet.join(Spec { scopes: vec![scope("test/a")], ..Fleet::spec("a") });
    let (kind, target) = (RestrictionKind::Stop, Target::Worker("a".into()));
    let by_name = Command::Restrict { kind, target, id: "a".into(), terms: Terms::default() };
    fleet.command("cy", by_name).unwrap();
    assert_eq!(fleet.check("a"), Ok(()));
}

#[test]
fn a_sign_in_ends_with_its_time_its_role_or_its_holders_word() {
    let mut fleet = ana_and_ben();
    let may_stop = |fleet: &mut Fleet, secret| {
        let stop = fleet.restriction(RestrictionKind::Stop, "prod");
        fleet.command(secret, stop).is_ok()
    };
    fleet.record(people::group("other", Role::Operator, &[]));
    sign_in(&mut fleet, "cy", "cy", &["other"]);
    fleet.record(Command::RevokeToken { name: "other".into() });
    let listed = fleet.read("admin", |reader| reader.tokens()).unwrap();
    assert!(listed.iter().all(|token| token.person.as_deref() != Some("cy")));
    let bens = Command::RevokeToken { name: token_of(&fleet, "ben") };
    assert!(fleet.command("ana", bens.clone()).is_err() && fleet.command("ben", bens).is_ok());
    fleet.pass(SIGN_IN_LASTS - LEASE);
    assert_eq!(["ana", "ben", "cy"].map(|it| may_stop(&mut fleet, it)), [true, false, false]);
    fleet.pass(2 * LEASE);
    assert!(!may_stop(&mut fleet, "ana"));
}

#[test]
fn an_admins_sign_in_runs_no_worker_and_is_not_the_last_admin() {
    let mut fleet = ana_and_ben();
    fleet.record(people::group("admins", Role::Admin, &[]));
    sign_in(&mut fleet, "cy", "cy", &["admins"]);
    fleet.join(with_secret("cy", Fleet::spec("a")));
    assert_eq!(refusal_of(&fleet, "a"), Some(Code::Forbidden));
    assert!(fleet.command("cy", Command::RevokeToken { name: "admin".into() }).is_err());
}

#[test]
fn setting_up_again_writes_nothing() {
    let mut fleet = ana_and_ben();
    let rule = Command::SetRule { scope: scope("prod") };
    fleet.record(rule.clone());
    for command in people::set_up().into_iter().chain([rule]) {
        assert!(
            writes(&mut fleet, |fleet| _ = fleet.command("admin", command).unwrap()).is_empty()
        );
    }
}
