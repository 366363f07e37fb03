//! The stored tokens. Only their secrets' hashes are kept.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use crate::base::ids::{Digest, Epoch, TokenId};
use crate::base::role::{Permission, Privilege, Role};
use crate::base::scope::Scope;
use crate::base::text;
use crate::base::time::WallTime;
use crate::store::deadlines::Expiry;
use crate::store::issuers::Rule;
use crate::store::people::SignIn;
use crate::store::record::AgentToken;

/// Reads a token's name as people type it.
pub fn token_name(typed: &str) -> Result<String, String> {
    simple_name("token's name", typed)
}

pub(super) fn simple_name(what: &str, typed: &str) -> Result<String, String> {
    let name = text::name(what, typed)?.to_ascii_lowercase();
    match name.chars().find(|&c| !(c.is_ascii_alphanumeric() || "-_.@".contains(c))) {
        Some(c) => Err(format!("the {what} holds only ASCII letters, digits and -_.@, not {c:?}")),
        None => Ok(name),
    }
}

/// Scopes as a token holds them: none at all, if the root is among them.
pub(crate) fn as_limit<'a>(scopes: impl Iterator<Item = &'a Scope>) -> Vec<Scope> {
    let scopes = BTreeSet::from_iter(scopes.cloned());
    if scopes.contains(&Scope::root()) { Vec::new() } else { scopes.into_iter().collect() }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    pub id: TokenId,
    pub name: Arc<str>,
    pub role: Role,
    /// Empty for a token that is not limited.
    pub scopes: Vec<Scope>,
    pub secret_hash: Digest,
    pub created_at: WallTime,
    pub revoked: bool,
    /// Secrets from before a rotation that are still valid.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub old_secrets: Vec<OldSecret>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<Privilege>,
    /// With this, it goes by claims, and `secret_hash` is the hash of nothing that anybody has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<Rule>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sign_in: Option<Arc<SignIn>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expiry: Option<Expiry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OldSecret {
    pub hash: Digest,
    pub until: WallTime,
}

impl Token {
    pub fn new(
        created_in: Epoch,
        name: &str,
        role: Role,
        scopes: Vec<Scope>,
        secret_hash: Digest,
        created_at: WallTime,
    ) -> Self {
        Self {
            id: TokenId(created_in),
            name: name.into(),
            role,
            scopes,
            secret_hash,
            created_at,
            revoked: false,
            old_secrets: Vec::new(),
            allow: Vec::new(),
            rule: None,
            sign_in: None,
            expiry: None,
        }
    }

    /// With no overlap, every earlier secret ends at once.
    pub fn rotated(&self, secret_hash: Digest, overlap: Duration, now: WallTime) -> Self {
        let present = OldSecret { hash: self.secret_hash, until: now.after(overlap) };
        let old_secrets = self
            .old_secrets
            .iter()
            .copied()
            .chain([present])
            .filter(|_| !overlap.is_zero())
            .collect();
        Self { secret_hash, old_secrets, ..self.clone() }
    }

    pub(crate) fn hashes(&self) -> impl Iterator<Item = Digest> {
        self.old_secrets.iter().map(|old| old.hash).chain([self.secret_hash])
    }

    pub(crate) fn allows(&self, privilege: Privilege) -> bool {
        self.role == Role::Admin || self.allow.contains(&privilege)
    }

    pub fn reaches(&self, scope: &Scope) -> bool {
        self.scopes.is_empty() || self.scopes.iter().any(|own| own.covers(scope))
    }

    /// For a permission that it has. A person may have a stronger role in one place than in another.
    pub(crate) fn reaches_with(&self, permission: Permission, scope: &Scope) -> bool {
        match &self.sign_in {
            Some(sign_in) => sign_in.scopes_for(permission).any(|own| own.covers(scope)),
            None => self.reaches(scope),
        }
    }

    /// What [`Token::reaches_with`] goes by. It is empty if there is no limit.
    pub(crate) fn limit_on(&self, permission: Permission) -> Vec<Scope> {
        let of_person = self.sign_in.as_ref().map(|it| as_limit(it.scopes_for(permission)));
        of_person.unwrap_or_else(|| self.scopes.clone())
    }

    pub(crate) fn needs_warning(&self) -> bool {
        self.sign_in.is_none() && self.expiry.is_some_and(|expiry| !expiry.warned)
    }

    pub(crate) fn agent(&self) -> Option<AgentToken> {
        (self.role == Role::Agent).then(|| AgentToken { id: self.id, scopes: self.scopes.clone() })
    }

    /// Every scope that covers one of its own, if it is an agent's.
    fn above_agent(&self) -> impl Iterator<Item = &str> {
        self.scopes.iter().filter(|_| self.role == Role::Agent).flat_map(Scope::covering)
    }

    /// It has a secret of its own, and so depends on no issuer.
    pub fn is_unlimited_admin(&self) -> bool {
        let has_own_secret = self.rule.is_none() && self.sign_in.is_none();
        self.role == Role::Admin && self.scopes.is_empty() && has_own_secret
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tokens {
    by_id: OrdMap<TokenId, Arc<Token>>,
    by_hash: OrdMap<Digest, TokenId>,
    valid_by_name: OrdMap<Arc<str>, TokenId>,
    unlimited_admins: OrdSet<TokenId>,
    valid_rules: OrdSet<TokenId>,
    revoked_rules: OrdSet<TokenId>,
    valid_sign_ins: OrdSet<TokenId>,
    /// The valid ones whose expiry has been warned of.
    expiring: OrdSet<TokenId>,
    /// How many scopes of valid agents lie at or beneath each scope.
    agents_within: OrdMap<Arc<str>, usize>,
}

impl Tokens {
    pub(crate) fn put(&mut self, token: Arc<Token>) {
        if let Some(former) = self.by_id.insert(token.id, token.clone()) {
            self.unindex(&former);
        }
        self.by_hash.extend(token.hashes().map(|hash| (hash, token.id)));
        if token.rule.is_some() {
            let rules = if token.revoked { &mut self.revoked_rules } else { &mut self.valid_rules };
            rules.insert(token.id);
        }
        if token.revoked {
            return;
        }
        self.valid_by_name.insert(token.name.clone(), token.id);
        if token.sign_in.is_some() {
            self.valid_sign_ins.insert(token.id);
        }
        if token.expiry.is_some_and(|expiry| expiry.warned) {
            self.expiring.insert(token.id);
        }
        if token.is_unlimited_admin() {
            self.unlimited_admins.insert(token.id);
        }
        for above in token.above_agent() {
            *self.agents_within.entry(above.into()).or_default() += 1;
        }
    }

    fn unindex(&mut self, token: &Token) {
        for hash in token.hashes() {
            self.by_hash.remove(&hash);
        }
        if token.revoked {
            return;
        }
        self.valid_by_name.remove(&token.name);
        self.unlimited_admins.remove(&token.id);
        self.valid_rules.remove(&token.id);
        self.valid_sign_ins.remove(&token.id);
        self.expiring.remove(&token.id);
        for above in token.above_agent() {
            *self.agents_within.get_mut(above).expect("it was counted") -= 1;
        }
    }

    pub(crate) fn has_agent_within(&self, scope: &Scope) -> bool {
        self.agents_within.get(scope.as_str()).is_some_and(|count| *count > 0)
    }

    pub(crate) fn has_unlimited_admin_besides(&self, id: TokenId) -> bool {
        self.unlimited_admins.iter().any(|other| *other != id)
    }

    pub fn get(&self, id: TokenId) -> Option<&Token> {
        self.by_id.get(&id).map(Arc::as_ref)
    }

    pub fn with_hash(&self, hash: Digest) -> Option<&Token> {
        self.get(*self.by_hash.get(&hash)?)
    }

    pub fn valid_named(&self, name: &str) -> Option<&Token> {
        self.get(*self.valid_by_name.get(name)?)
    }

    pub fn valid(&self) -> impl ExactSizeIterator<Item = &Token> {
        self.valid_by_name.values().map(|id| &*self.by_id[id])
    }

    /// The valid tokens that go by claims, oldest first.
    pub fn rules(&self) -> impl ExactSizeIterator<Item = &Token> {
        self.valid_rules.iter().map(|id| &*self.by_id[id])
    }

    /// The oldest that matches, so that a new rule changes nothing for those who have joined. A revoked
    /// one comes last, and lets its workers go on answering.
    pub fn matching(&self, issuer: &str, claims: &serde_json::Value) -> Option<&Token> {
        let revoked = self.revoked_rules.iter().rev().map(|id| &*self.by_id[id]);
        let matches = |token: &&Token| token.rule.iter().any(|rule| rule.matches(issuer, claims));
        self.rules().chain(revoked).find(matches)
    }

    /// The valid ones that go by these claims, and have a role that a person can use.
    pub fn for_person<'a>(
        &'a self,
        issuer: &'a str,
        claims: &'a serde_json::Value,
    ) -> impl Iterator<Item = &'a Token> {
        let usable = self.rules().filter(|token| token.role.may(Permission::View));
        usable.filter(move |token| token.rule.iter().any(|rule| rule.matches(issuer, claims)))
    }

    pub(crate) fn sign_ins(&self) -> impl ExactSizeIterator<Item = &SignIn> {
        self.valid_sign_ins.iter().map(|id| self.by_id[id].sign_in.as_deref().expect("it is one"))
    }

    pub(crate) fn has_lost_a_role(&self, token: &Token) -> bool {
        let mut roles = token.sign_in.iter().flat_map(|sign_in| &sign_in.roles);
        roles.any(|role| !self.valid_rules.contains(&role.from))
    }

    pub(crate) fn expiring(&self) -> impl Iterator<Item = &Token> {
        self.expiring.iter().map(|id| &*self.by_id[id])
    }

    pub fn agents(&self) -> impl Iterator<Item = &Token> {
        self.valid().filter(|token| token.role == Role::Agent)
    }

    pub fn all(&self) -> impl Iterator<Item = &Token> {
        self.by_id.values().map(Arc::as_ref)
    }
}
