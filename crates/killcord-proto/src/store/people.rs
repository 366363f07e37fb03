//! People whom a provider has vouched for. A sign-in is a token that names one, and soon expires.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::ids::TokenId;
use crate::base::role::{Permission, Privilege, Role};
use crate::base::scope::{self, Scope};
use crate::base::{limits, text};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct Person {
    /// The provider's URL.
    pub issuer: Arc<str>,
    /// The provider's lasting id for them.
    pub subject: Arc<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignIn {
    /// What the log calls them.
    pub name: Arc<str>,
    pub person: Person,
    /// Each holds only within its own scopes. The token has the strongest role, and all the scopes.
    pub roles: Vec<ScopedRole>,
}

/// What one token that goes by claims gives to whoever has those claims.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScopedRole {
    /// Revoking this ends the sign-in.
    pub from: TokenId,
    pub role: Role,
    /// The root, if it is not limited.
    pub scopes: Vec<Scope>,
    pub allow: Vec<Privilege>,
}

impl SignIn {
    /// Such as `viewer, and operator on prod/billing`.
    pub(crate) fn describe_roles(&self) -> String {
        let described = self.roles.iter().map(|it| match it.scopes.contains(&Scope::root()) {
            true => it.role.to_string(),
            false => format!("{} on {}", it.role, scope::list(&it.scopes)),
        });
        let all = Vec::from_iter(described).join(", and ");
        text::cut(&all, limits::REASON_BYTES).into()
    }

    pub(crate) fn scopes_for(&self, permission: Permission) -> impl Iterator<Item = &Scope> {
        let able = self.roles.iter().filter(move |it| it.role.may_with(&it.allow, permission));
        able.flat_map(|it| &it.scopes)
    }
}

/// The name in an ID token that people would know its subject by.
pub(crate) fn name_in(claims: &Value) -> Option<Arc<str>> {
    let is_unverified = claims["email_verified"] == false || claims["email_verified"] == "false";
    let claimed = ["email", "preferred_username", "sub"][usize::from(is_unverified)..].iter();
    // A name in brackets is one of Killcord's own authors.
    let is_usable = |name: &&str| !name.is_empty() && !name.starts_with('(');
    let name = claimed.filter_map(|claim| claims[claim].as_str()).map(str::trim).find(is_usable)?;
    Some(text::cut(name, limits::NAME_BYTES).into())
}
