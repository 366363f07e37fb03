//! Setting and removing issuers. Whoever can do so can be anybody, so it takes an unlimited admin.

use std::sync::Arc;

use super::{Decision, Outcome};
use crate::base::ids::Digest;
use crate::base::problem::{Code, Problem};
use crate::base::role::Permission;
use crate::base::scope::Scope;
use crate::base::{limits, text};
use crate::controller::draft::Draft;
use crate::store::access::Caller;
use crate::store::issuers::{Issuer, Rule};
use crate::store::record::{Author, Event};
use crate::store::rows::{Change, Key, Row};
use crate::store::state::State;

pub(super) fn set(
    draft: &mut Draft,
    caller: Caller,
    issuer: &Arc<Issuer>,
    author: Author,
) -> Result<Decision, Problem> {
    caller.require_on(Permission::Administer, [&Scope::root()])?;
    let (all, most) = (&draft.state.issuers, limits::ISSUERS);
    match all.get(&Issuer::id(&issuer.name)) {
        Some(present) if present == issuer => return Ok(Decision::AlreadySo(Outcome::Current)),
        None if all.len() >= most => {
            return Err(
                Code::Limit.because(format!("there are {most} issuers, which is the limit"))
            );
        }
        _ => {}
    }
    let other = draft.state.sign_on().filter(|it| issuer.is_sign_on() && it.name != issuer.name);
    if let Some(Issuer { name, .. }) = other {
        return Err(Code::Conflict
            .because(format!("people sign in with one issuer, and that is `{name}` already")));
    }
    let Issuer { name, url, audience, keys } = (**issuer).clone();
    let event = Event::IssuerSet { name, url, audience, keys_hash: Digest::of(keys) };
    let epoch = draft.record(event, author);
    draft.change(Change::Put(Row::Issuer(issuer.clone())));
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}

pub(super) fn remove(
    draft: &mut Draft,
    caller: Caller,
    name: &Arc<str>,
    author: Author,
) -> Result<Decision, Problem> {
    caller.require_on(Permission::Administer, [&Scope::root()])?;
    require_issuer(draft.state, name)?;
    let rules = draft.state.tokens.rules();
    let users = rules.filter(|token| token.rule.iter().any(|rule| rule.issuer == *name));
    let users: Vec<_> = users.map(|token| &token.name).collect();
    if !users.is_empty() {
        let users = text::some_of(users.iter());
        return Err(Code::Conflict.because(format!("first revoke the tokens that use it: {users}")));
    }
    let epoch = draft.record(Event::IssuerRemoved { name: name.clone() }, author);
    draft.change(Change::Delete(Key::Issuer(Issuer::id(name))));
    Ok(Decision::Drafted(Outcome::Recorded(epoch)))
}

pub(super) fn require_room_for(state: &State, rule: &Rule) -> Result<(), Problem> {
    let most = limits::RULES;
    if state.tokens.rules().len() >= most {
        return Err(Code::Limit.because(format!("{most} tokens go by claims, which is the limit")));
    }
    require_issuer(state, &rule.issuer)
}

fn require_issuer(state: &State, name: &str) -> Result<(), Problem> {
    if state.issuers.contains_key(&Issuer::id(name)) {
        return Ok(());
    }
    Err(Code::NotFound
        .because(format!("no issuer is named `{name}`; `killcord issuer list` shows them")))
}
