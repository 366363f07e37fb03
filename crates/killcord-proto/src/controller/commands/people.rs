//! Signing in, and the rules that ask for two people.

use serde_json::Value;

use super::{Decision, Outcome, tokens};
use crate::base::ids::Digest;
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::role::{Permission, Role};
use crate::base::scope::Scope;
use crate::controller::draft::Draft;
use crate::store::access::Caller;
use crate::store::issuers::Issuer;
use crate::store::locks::ResumeRule;
use crate::store::people::{self, Person, ScopedRole, SignIn};
use crate::store::record::{Author, Event};
use crate::store::rows::{Change, Key, Row};
use crate::store::state::State;
use crate::store::tokens::Token;

/// `claims` are those of a verified ID token, and `caller` is a token that goes by them.
pub(super) fn sign_in(
    draft: &mut Draft,
    caller: Caller,
    claims: &Value,
    secret_hash: Digest,
    author: Author,
) -> Result<Decision, Problem> {
    let state = draft.state;
    caller.require(Permission::View)?;
    let is_callers = |it: &&Issuer| caller.token.rule.iter().any(|rule| rule.issuer == it.name);
    let provider = state.sign_on().filter(is_callers);
    let provider = provider.ok_or_else(|| Code::Conflict.because("sign-on has just changed"))?;
    let subject = claims["sub"].as_str().filter(|it| (1..=limits::CLAIM_BYTES).contains(&it.len()));
    let (subject, name) = subject
        .zip(people::name_in(claims))
        .ok_or_else(|| Code::Unauthorized.because("the provider's token names no subject"))?;
    let person = Person { issuer: provider.url.as_str().into(), subject: subject.into() };
    let token_name = format!("sign-in-{secret_hash:?}");
    require_room(state, &person)?;
    tokens::require_room(state, &token_name)?;

    let rules = Vec::from_iter(state.tokens.for_person(&provider.name, claims));
    if !(1..=limits::ROLES_PER_SIGN_IN).contains(&rules.len()) {
        return Err(Code::Limit.because(format!(
            "{} tokens go by the claims of {name}, and from 1 to {} may",
            rules.len(),
            limits::ROLES_PER_SIGN_IN
        )));
    }
    let role = Role::ALL.into_iter().find(|role| rules.iter().any(|it| it.role == *role));
    let role = role.expect("there is a rule");
    let roles = Vec::from_iter(rules.iter().map(|rule| ScopedRole {
        from: rule.id,
        role: rule.role,
        scopes: tokens::reach_of(&rule.scopes),
        allow: rule.allow.clone(),
    }));
    let mut allow = Vec::from_iter(rules.iter().flat_map(|it| it.allow.iter().copied()));
    allow.sort();
    allow.dedup();
    let sign_in = SignIn { name: name.clone(), person: person.clone(), roles };
    let scopes = crate::store::tokens::as_limit(sign_in.scopes_for(Permission::View));

    let event = Event::SignedIn { token: token_name.clone(), roles: sign_in.describe_roles() };
    let epoch = draft.record(event, Author { by: name, person: Some(person), ..author });
    let token = Token {
        allow,
        sign_in: Some(sign_in.into()),
        expiry: Some(draft.expiry(limits::SIGN_IN_LASTS)),
        ..Token::new(epoch, &token_name, role, scopes, secret_hash, draft.now.wall)
    };
    draft.change(Change::Put(Row::Token(token.into())));
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}

fn require_room(state: &State, person: &Person) -> Result<(), Problem> {
    let (all, most) = (state.tokens.sign_ins(), limits::SIGN_INS_PER_PERSON);
    if all.len() >= limits::SIGN_INS {
        let why = format!("there are {} sign-ins, which is the limit", limits::SIGN_INS);
        return Err(Code::Limit.because(why));
    }
    if all.filter(|it| it.person == *person).count() >= most {
        let why = format!("you are signed in {most} times, which is the limit; sign out of one");
        return Err(Code::Limit.because(why));
    }
    Ok(())
}

/// A rule also locks the stops above it, so an admin with scopes could reach beyond them.
pub(super) fn set_rule(
    draft: &mut Draft,
    caller: Caller,
    scope: &Scope,
    author: Author,
) -> Result<Decision, Problem> {
    caller.require_on(Permission::Administer, [&Scope::root()])?;
    let (rules, most) = (&draft.state.resume_rules, limits::RESUME_RULES);
    let oldest_in_force = draft.state.ledger.in_force().iter().next();
    let locks_nothing = |rule: &&ResumeRule| {
        rule.removed_in.is_some_and(|removed| oldest_in_force.is_none_or(|it| it > removed))
    };
    match rules.get(&ResumeRule::id(scope)) {
        Some(rule) if rule.removed_in.is_none() => {
            return Ok(Decision::AlreadySo(Outcome::Current));
        }
        None if rules.len() >= most => {
            let spent = rules.values().find(locks_nothing).ok_or_else(|| {
                Code::Limit.because(format!("there are {most} rules, which is the limit"))
            })?;
            draft.change(Change::Delete(Key::ResumeRule(ResumeRule::id(&spent.scope))));
        }
        _ => {}
    }
    let epoch = draft.record(Event::RuleSet { scope: scope.clone() }, author);
    let rule = ResumeRule { scope: scope.clone(), removed_in: None };
    draft.change(Change::Put(Row::ResumeRule(rule)));
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}

pub(super) fn remove_rule(
    draft: &mut Draft,
    caller: Caller,
    scope: &Scope,
    author: Author,
) -> Result<Decision, Problem> {
    caller.require_on(Permission::Administer, [&Scope::root()])?;
    let rule = draft.state.resume_rules.get(&ResumeRule::id(scope));
    if rule.is_none_or(|rule| rule.removed_in.is_some()) {
        return Err(Code::NotFound
            .because(format!("there is no rule on {scope}; `killcord rule list` shows them")));
    }
    let epoch = draft.record(Event::RuleRemoved { scope: scope.clone() }, author);
    let rule = ResumeRule { scope: scope.clone(), removed_in: Some(epoch) };
    draft.change(Change::Put(Row::ResumeRule(rule)));
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}
