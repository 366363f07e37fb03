//! Tokens that go by claims. A signature is checked outside the machine, which is told only its expiry.

use killcord_proto::base::role;
use killcord_proto::base::time::BootTime;
use killcord_proto::controller::ConnectionId;
use killcord_proto::store::issuers::{Issuer, Rule};
use serde_json::{Value, json};

use crate::prelude::*;

fn set_issuer(keys: &str) -> Command {
    let [url, audience, keys] = ["https://cluster", "killcord", keys].map(String::from);
    Command::SetIssuer { issuer: Issuer { name: "main".into(), url, audience, keys }.into() }
}

fn rule(name: &str, role: role::Role, claim: &str, value: &str) -> Command {
    let rule = Rule::new("main", &[(claim.into(), value.into())].into()).unwrap();
    let token = NewToken {
        name: name.into(),
        role,
        scopes: vec![],
        allow: vec![],
        rule: Some(rule),
        lifetime: None,
    };
    Command::CreateToken { token, secret_hash: Digest::of(name) }
}

fn with_an_issuer() -> Fleet {
    let mut fleet = Fleet::running(&[]);
    fleet.record(set_issuer("{}"));
    fleet
}

fn taken_for(fleet: &Fleet, issuer: &str, claims: Value) -> Option<String> {
    Some(fleet.controller(0).state().tokens.matching(issuer, &claims)?.name.to_string())
}

#[test]
fn expiry_counts_only_at_joining() {
    let mut fleet = Fleet::running(&["old"]);
    let expire = |fleet: &mut Fleet, name| {
        let link = fleet.process(name).link.unwrap();
        let connection = ConnectionId::new((link.process as u64) << 32 | u64::from(link.number));
        let controller = fleet.world.controllers[0].machine.as_mut().unwrap();
        controller.admit_joins_until(connection, BootTime::AT_ONCE);
    };
    fleet.hold_back(is_renewal);
    fleet.join(Fleet::spec("new"));
    ["old", "new"].into_iter().for_each(|name| expire(&mut fleet, name));
    fleet.release();
    assert_eq!((refusal_of(&fleet, "new"), fleet.entry("new")), (Some(Code::Forbidden), None));
    fleet.pass(3 * LEASE);
    assert!(fleet.has_lease("old"));
}

#[test]
fn the_oldest_valid_rule_that_matches_is_taken() {
    let mut fleet = with_an_issuer();
    fleet.record(rule("billing", role::Role::Worker, "kubernetes.io/namespace", "billing"));
    fleet.record(rule("any", role::Role::Worker, "sub", "system:*"));
    let claims = |namespace| json!({"sub": "system:x", "kubernetes.io": {"namespace": namespace}});
    assert_eq!(taken_for(&fleet, "main", claims("billing")).unwrap(), "billing");
    assert_eq!(taken_for(&fleet, "main", claims("billing-eu")).unwrap(), "any");
    assert_eq!(taken_for(&fleet, "other", claims("billing")), None);
    assert_eq!(taken_for(&fleet, "main", json!({"sub": "a system:x"})), None);
    fleet.record(Command::RevokeToken { name: "billing".into() });
    assert_eq!(taken_for(&fleet, "main", claims("billing")).unwrap(), "any");
}

#[test]
fn the_same_keys_again_make_no_record() {
    let mut fleet = with_an_issuer();
    assert!(writes(&mut fleet, |fleet| _ = fleet.command("admin", set_issuer("{}"))).is_empty());
    assert_eq!(writes(&mut fleet, |fleet| _ = fleet.record(set_issuer("[]"))).len(), 1);
}

#[test]
fn only_an_admin_without_scopes_sets_an_issuer() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token("team", role::Role::Admin, &["prod"]);
    assert_eq!(fleet.command("team", set_issuer("{}")).unwrap_err().code, Code::Forbidden);
}

#[test]
fn an_issuer_that_is_in_use_stays_and_the_last_secret_admin_too() {
    let mut fleet = with_an_issuer();
    fleet.record(rule("people", role::Role::Admin, "groups", "on-call"));
    let remove = Command::RemoveIssuer { name: "main".into() };
    assert_eq!(fleet.command("admin", remove.clone()).unwrap_err().code, Code::Conflict);
    assert!(fleet.command("admin", Command::RevokeToken { name: "admin".into() }).is_err());
    fleet.record(Command::RevokeToken { name: "people".into() });
    fleet.record(remove);
}

#[test]
fn a_ledger_of_the_first_format_takes_no_issuer() {
    let mut fleet = Fleet::on(Fleet::config(), genesis(Format::FIRST, 0));
    assert!(fleet.command("admin", set_issuer("{}")).unwrap_err().message.contains("upgrade"));
}
