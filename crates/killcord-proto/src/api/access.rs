//! Tokens, issuers, sign-on, and the rules that ask for two people.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::ids::{Epoch, LedgerId};
use crate::base::is_default;
use crate::base::problem::Problem;
use crate::base::role::{Privilege, Role};
use crate::base::scope::Scope;
use crate::base::time::WallTime;
use crate::store::issuers::{Issuer, Rule};
use crate::store::tokens::Token;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    pub name: String,
    pub role: String,
    #[serde(default)]
    pub scopes: Vec<String>,
    /// Any of `observe`, `fail-open` and `forget`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow: Vec<String>,
    /// With this, the token has no secret, and stands for that issuer's tokens that have `claims`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub issuer: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub claims: BTreeMap<String, String>,
    /// How long it lasts, from now and from each rotation.
    #[serde(default, skip_serializing_if = "is_default")]
    pub expires: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IssuerRequest {
    pub name: String,
    /// What its tokens have as `iss`.
    pub url: String,
    pub audience: String,
    /// Its public keys, as a JSON Web Key Set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keys: serde_json::Value,
    /// In place of `keys`: people sign in with it, and `audience` is Killcord's client id there.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sign_on: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Changed {
    /// The record, unless things were already just so.
    pub epoch: Option<Epoch>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct IssuerList {
    pub issuers: Vec<Issuer>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RotateRequest {
    /// How long the present secret stays valid.
    pub overlap: String,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct TokenInfo {
    pub name: Arc<str>,
    pub role: Role,
    pub scopes: Vec<Scope>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub allow: Vec<Privilege>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub rule: Option<Rule>,
    /// For a sign-in: whose it is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub person: Option<Arc<str>>,
    /// For a sign-in: each of its roles with its scopes, in words. `role` is the strongest of them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub roles: Option<String>,
    pub created_at: WallTime,
    #[serde(default, skip_serializing_if = "is_default")]
    pub expires_at: Option<WallTime>,
    /// When the last of its earlier secrets ends, while one is still valid.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overlap_until: Option<WallTime>,
    /// The secret. Present once, when the token is created or rotated.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl From<&Token> for TokenInfo {
    fn from(token: &Token) -> Self {
        let Token { name, role, scopes, allow, rule, created_at, .. } = token.clone();
        let overlap_until = token.old_secrets.iter().map(|old| old.until).max();
        let person = token.sign_in.as_ref().map(|sign_in| sign_in.name.clone());
        let expires_at = token.expiry.map(|expiry| expiry.deadline.at);
        Self {
            name,
            role,
            scopes,
            allow,
            rule,
            person,
            roles: token.sign_in.as_ref().map(|sign_in| sign_in.describe_roles()),
            created_at,
            expires_at,
            overlap_until,
            token: None,
        }
    }
}

/// What any valid token may learn: of itself, and of the controller that it has reached.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Introduction")]
pub struct WhoAmI {
    pub token: TokenInfo,
    #[serde(default)]
    pub may: May,
    pub ledger: LedgerId,
    #[serde(default)]
    pub epoch: Epoch,
    pub time: WallTime,
    pub trouble: Option<Problem>,
    /// What will become trouble if nobody acts: that the store is filling up, say.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct TokenList {
    pub tokens: Vec<TokenInfo>,
}

/// Where the caller may do each thing: nowhere if its list is empty, and anywhere if that has `*`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct May {
    pub stop: Vec<Scope>,
    pub resume: Vec<Scope>,
    #[serde(rename = "override")]
    pub overrides: Vec<Scope>,
    pub drill: Vec<Scope>,
    pub budget: Vec<Scope>,
    pub forget: Vec<Scope>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RuleRequest {
    pub scope: Option<String>,
    pub all: bool,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RuleList {
    pub scopes: Vec<Scope>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SignOn {
    /// The URL of the provider that people sign in with, if there is one.
    pub provider: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SignOnStart {
    /// Where a browser is to be sent back to. Without it, the device flow begins.
    pub redirect_uri: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct SignOnStarted {
    /// Where the person must go.
    pub url: String,
    /// The PKCE verifier, or the device code. It is for the caller alone.
    pub secret: String,
    /// What the browser must come back with as `state`, or what the person must see as their code.
    pub check: String,
    /// For the device flow: how long to wait between attempts to finish.
    pub interval_ms: u64,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignOnFinish {
    pub secret: String,
    /// What a browser came back with, and where to.
    pub code: Option<String>,
    pub redirect_uri: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct SignOnFinished {
    /// With its secret. Absent while the person has yet to answer the provider.
    pub token: Option<TokenInfo>,
    /// The provider wants five seconds more between attempts.
    pub slow_down: bool,
}
