//! Those whose signed tokens are trusted, and the rules that map a token's claims to a role and scopes.
//!
//! A rule is a stored token whose secret nobody has. Whoever shows matching claims acts as that token.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::ids::Digest;
use crate::base::limits;
use crate::store::tokens;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct Issuer {
    pub name: Arc<str>,
    /// What its tokens have as `iss`.
    pub url: String,
    pub audience: String,
    /// Its public keys, as a JSON Web Key Set. Empty for the provider that people sign in with, whose
    /// keys are fetched from `url`, and whose audience is Killcord's client id there.
    pub keys: String,
}

impl Issuer {
    pub fn id(name: &str) -> Digest {
        Digest::of(name)
    }

    pub fn is_sign_on(&self) -> bool {
        self.keys.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct Rule {
    pub issuer: Arc<str>,
    /// All must match. A `/` in a name leads into an object, and a `*` ends a value that is a prefix.
    pub claims: BTreeMap<String, String>,
}

/// Reads an issuer's name as people type it.
pub fn name(typed: &str) -> Result<String, String> {
    tokens::simple_name("issuer's name", typed)
}

/// Reads a claim's name or value, or an issuer's URL or audience, as people type it.
pub fn word(what: &str, typed: &str) -> Result<String, String> {
    let (word, most) = (typed.trim(), limits::CLAIM_BYTES);
    if !(1..=most).contains(&word.len()) || word.contains(char::is_control) {
        return Err(format!("{what} must be one line of 1 to {most} bytes"));
    }
    Ok(word.into())
}

impl Rule {
    pub fn new(issuer: &str, typed: &BTreeMap<String, String>) -> Result<Self, String> {
        let most = limits::CLAIMS_PER_RULE;
        if !(1..=most).contains(&typed.len()) {
            return Err(format!("a token with an issuer needs from 1 to {most} claims"));
        }
        let mut claims = BTreeMap::new();
        for (name, value) in typed {
            let value = word("a claim's value", value)?;
            if value.strip_suffix('*').unwrap_or(&value).contains('*') {
                return Err(format!("in {value:?}, a `*` can stand only at the end"));
            }
            claims.insert(word("a claim's name", name)?, value);
        }
        Ok(Self { issuer: issuer.into(), claims })
    }

    /// `claims` are those of a token that has been verified.
    pub fn matches(&self, issuer: &str, claims: &Value) -> bool {
        let has = |(name, wanted): (&String, &String)| {
            let nested = || name.split('/').try_fold(claims, |object, key| object.get(key));
            claims.get(name).or_else(nested).is_some_and(|claim| is_like(claim, wanted))
        };
        *self.issuer == *issuer && self.claims.iter().all(has)
    }
}

fn is_like(claim: &Value, wanted: &str) -> bool {
    match claim {
        Value::String(text) => {
            wanted.strip_suffix('*').map_or(text == wanted, |start| text.starts_with(start))
        }
        Value::Array(several) => several.iter().any(|one| is_like(one, wanted)),
        Value::Bool(_) | Value::Number(_) => wanted.parse().is_ok_and(|it: Value| it == *claim),
        Value::Null | Value::Object(_) => false,
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let claims = self.claims.iter().map(|(name, value)| format!("{name}={value}"));
        write!(f, "{} from {}", claims.collect::<Vec<_>>().join(" and "), self.issuer)
    }
}
