//! Creating, rotating and revoking tokens.

use std::time::Duration;

use super::{Decision, NewToken, Outcome, issuers};
use crate::base::ids::Digest;
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::role::{Permission, Role};
use crate::base::scope::Scope;
use crate::base::time::millis;
use crate::controller::draft::Draft;
use crate::store::access::Caller;
use crate::store::record::{Author, Event};
use crate::store::rows::{Change, Row};
use crate::store::state::State;
use crate::store::tokens::{Token, Tokens};

/// An admin limited to scopes handles only tokens limited to those scopes.
pub(super) fn reach_of(scopes: &[Scope]) -> Vec<Scope> {
    if scopes.is_empty() { vec![Scope::root()] } else { scopes.to_vec() }
}

pub(super) fn create(
    draft: &mut Draft,
    caller: Caller,
    NewToken { name, role, scopes, allow, rule, lifetime }: NewToken,
    secret_hash: Digest,
    author: Author,
) -> Result<Decision, Problem> {
    caller.require_on(Permission::Administer, &reach_of(&scopes))?;
    let expires_ms = lifetime.map(millis);
    // Rule 4. One that goes by claims has no secret to show again, so it can be kept as code.
    if let Some(same) = draft.state.tokens.valid_named(&name).filter(|it| {
        let terms = (it.role, &it.scopes, &it.allow, it.expiry.map(|it| it.lifetime_ms));
        rule.is_some() && it.rule == rule && terms == (role, &scopes, &allow, expires_ms)
    }) {
        return Ok(Decision::AlreadySo(Outcome::Repeated(same.id.0)));
    }
    if let Some(odd) = allow.iter().find(|it| role != it.role() && role != Role::Admin) {
        return Err(Code::Invalid
            .because(format!("`--allow {odd}` is for a token with the role `{}`", odd.role())));
    }
    if role == Role::Agent && scopes.is_empty() {
        return Err(Code::Invalid.because("an agent's token needs at least one --scope"));
    }
    if let Some(rule) = &rule {
        if role == Role::Agent {
            return Err(Code::Invalid.because("an agent's token cannot go by claims"));
        }
        issuers::require_room_for(draft.state, rule)?;
    }
    if scopes.len() > limits::SCOPES_PER_LIST {
        return Err(Code::Invalid
            .because(format!("a token has at most {} scopes", limits::SCOPES_PER_LIST)));
    }
    require_room(draft.state, &name)?;
    let epoch = draft.state.ledger.tip().epoch.next();
    let token = Token {
        allow: allow.clone(),
        rule: rule.clone(),
        expiry: lifetime.map(|lifetime| draft.expiry(lifetime)),
        ..Token::new(epoch, &name, role, scopes.clone(), secret_hash, draft.now.wall)
    };
    let event = Event::TokenCreated { name, role, scopes, allow, rule, expires_ms };
    Ok(store_token(draft, token, event, author))
}

pub(super) fn require_room(State { tokens, .. }: &State, name: &str) -> Result<(), Problem> {
    if tokens.valid_named(name).is_some() {
        let why = format!("a token named `{name}` exists; revoke it first, or choose another name");
        return Err(Code::Conflict.because(why));
    }
    if tokens.valid().len() >= limits::TOKENS {
        return Err(
            Code::Limit.because(format!("there are {} tokens, which is the limit", limits::TOKENS))
        );
    }
    Ok(())
}

/// A change to an agent's token has a verdict, from the gateways that act for it.
fn store_token(draft: &mut Draft, token: Token, event: Event, author: Author) -> Decision {
    let (roster, epoch) = (&draft.state.roster, draft.record(event, author));
    if token.role == Role::Agent {
        let gateways = &roster.concerned_by(&token.scopes[0]) & roster.gateways();
        let entries = gateways.iter().filter_map(|serial| roster.get(serial));
        let serving =
            entries.filter(|it| it.spec.serves_agent(&token.scopes) || it.stands_for_lost_roster());
        draft.await_answers(epoch, serving.map(|entry| entry.serial).collect(), true);
    }
    draft.change(Change::Put(Row::Token(token.into())));
    Decision::Drafted(Outcome::Recorded(epoch))
}

/// The valid token with this name, if the caller may manage it.
fn managed<'a>(tokens: &'a Tokens, caller: Caller, name: &str) -> Result<&'a Token, Problem> {
    caller.require(Permission::Administer)?;
    let token = tokens.valid_named(name).ok_or_else(|| {
        Code::NotFound
            .because(format!("no valid token is named `{name}`; `killcord token list` shows them"))
    })?;
    caller.require_on_stored(Permission::Administer, &reach_of(&token.scopes))?;
    Ok(token)
}

pub(super) fn rotate(
    draft: &mut Draft,
    caller: Caller,
    name: &str,
    secret_hash: Digest,
    overlap: Duration,
    author: Author,
) -> Result<Decision, Problem> {
    let mut token =
        managed(&draft.state.tokens, caller, name)?.rotated(secret_hash, overlap, draft.now.wall);
    if token.rule.is_some() {
        return Err(Code::Invalid.because(format!("`{name}` goes by claims, and has no secret")));
    }
    // Whoever was given the new secret would pass for that person.
    if token.sign_in.is_some() {
        return Err(
            Code::Invalid.because(format!("`{name}` is a sign-in, and can only be revoked"))
        );
    }
    if token.old_secrets.len() > limits::OLD_SECRETS_PER_TOKEN {
        let most = limits::OLD_SECRETS_PER_TOKEN;
        return Err(Code::Limit.because(format!(
            "`{name}` has {most} old secrets, which is the limit; `--overlap 0s` ends them"
        )));
    }
    token.expiry = token.expiry.map(|expiry| draft.expiry(expiry.lifetime()));
    let event = Event::TokenRotated {
        name: name.into(),
        overlap_ms: millis(overlap),
        agent: token.agent(),
    };
    Ok(store_token(draft, token, event, author))
}

pub(super) fn revoke(
    draft: &mut Draft,
    caller: Caller,
    name: &str,
    author: Author,
) -> Result<Decision, Problem> {
    let tokens = &draft.state.tokens;
    let signs_out = caller.token.sign_in.is_some() && *caller.token.name == *name;
    caller.require_valid()?;
    let token = if signs_out { caller.token } else { managed(tokens, caller, name)? };
    if !tokens.has_unlimited_admin_besides(token.id) {
        let why = format!(
            "`{name}` is the last admin token that has no scope limit; create another first"
        );
        return Err(Code::Conflict.because(why));
    }
    Ok(revoke_token(draft, token, author))
}

pub(in crate::controller) fn revoke_token(
    draft: &mut Draft,
    token: &Token,
    author: Author,
) -> Decision {
    let event = Event::TokenRevoked { name: token.name.to_string(), agent: token.agent() };
    store_token(draft, Token { revoked: true, ..token.clone() }, event, author)
}
