//! Sign-on, for stories and seeds. An ID token is verified outside the machine, which is told its claims.

use killcord_proto::base::ids::Digest;
use killcord_proto::base::role::Role;
use killcord_proto::controller::{Command, NewToken};
use killcord_proto::store::issuers::{Issuer, Rule};
use serde_json::json;

use crate::scope;

/// A group whose people are operators.
pub const ON_CALL: &str = "on-call";

pub fn set_up() -> [Command; 2] {
    let [url, audience, keys] = ["https://people", "killcord", ""].map(String::from);
    let issuer = Issuer { name: "people".into(), url, audience, keys }.into();
    [Command::SetIssuer { issuer }, group(ON_CALL, Role::Operator, &[])]
}

/// Its token is named after it.
pub fn group(name: &str, role: Role, scopes: &[&str]) -> Command {
    let rule = Rule::new("people", &[("groups".into(), name.into())].into()).ok();
    let scopes = scopes.iter().copied().map(scope).collect();
    let token = NewToken { name: name.into(), role, scopes, allow: vec![], rule, lifetime: None };
    Command::CreateToken { token, secret_hash: Digest::of(name) }
}

/// It is sent with the token of one of those groups.
pub fn sign_in(name: &str, groups: &[&str], secret_hash: Digest) -> Command {
    let claims = json!({"sub": format!("id-{name}"), "email": name, "groups": groups});
    Command::SignIn { claims, secret_hash }
}
