//! Who is calling, under which scopes, and whether the request may begin.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderMap, StatusCode};
use killcord::{Action, Error, Grant, Refusal, Scope};
use killcord_guard::roles::{Call, GatewayGuard, Reserved, join_tickets};
use killcord_proto::base::budget::{Place, Spend};
use killcord_proto::base::ids::Digest;
use killcord_proto::base::limits;
use killcord_proto::wire::Agent;
use tokio::time::{Instant, timeout_at};

use crate::access::Access;
use crate::refusals::Denial;
use crate::{Route, keys};

const MOST_KEYS: usize = 8;

pub(crate) struct Caller {
    pub name: Arc<str>,
    pub key: String,
    credential: Digest,
    agent: Arc<Agent>,
}

impl Caller {
    pub fn scopes(&self) -> Vec<Scope> {
        self.agent.scopes.clone()
    }
}

/// Repeats `attempt` while it is held, for at most `wait`.
async fn retry_while_held<T>(
    guard: &GatewayGuard,
    wait: Duration,
    mut attempt: impl FnMut() -> Result<T, Error>,
) -> Result<T, Error> {
    let (mut news, mut deadline) = (None, None);
    loop {
        match (attempt(), news.take()) {
            (Err(Error::Refused(refusal)), listening) if refusal.is_held() => {
                let deadline = *deadline.get_or_insert_with(|| Instant::now() + wait);
                match listening {
                    None => {}
                    Some(listening) if refusal.is_brief() => listening.await,
                    Some(listening) => {
                        timeout_at(deadline, listening).await.map_err(|_| refusal)?
                    }
                }
                news = Some(guard.progress());
            }
            (outcome, _) => return outcome,
        }
    }
}

pub(crate) async fn identify(
    guard: &GatewayGuard,
    route: &Route,
    head: &Parts,
) -> Result<Caller, Denial> {
    if let Some(advice) = keys::advice(head) {
        return Err(Denial::new(StatusCode::UNAUTHORIZED, "killcord_unauthorized", advice));
    }
    let known = || {
        let mut refusal = Refusal::UnknownAgent;
        for (_, key) in keys::presented(head).take(MOST_KEYS) {
            let key = key.trim();
            let credential = Digest::of(key);
            match guard.agent(credential) {
                Ok(agent) => {
                    return Ok(Caller {
                        name: agent.name.clone(),
                        key: key.into(),
                        credential,
                        agent,
                    });
                }
                Err(other) => refusal = other,
            }
        }
        Err(refusal.into())
    };
    Ok(retry_while_held(guard, route.wait, known).await?)
}

/// Every value of a header that may be repeated, or hold a list.
fn listed<'a>(headers: &'a HeaderMap, name: &'static str) -> Result<Vec<&'a str>, Denial> {
    let mut values = Vec::new();
    for value in headers.get_all(name) {
        values.extend(
            value
                .to_str()
                .map_err(|_| Denial::invalid(format!("`{name}` must be ASCII")))?
                .split(','),
        );
    }
    if values.len() > limits::SCOPES_PER_LIST {
        return Err(Denial::invalid(format!(
            "`{name}` has more than {} values",
            limits::SCOPES_PER_LIST
        )));
    }
    Ok(values)
}

pub(crate) async fn grant(
    guard: &GatewayGuard,
    route: &Route,
    caller: &Caller,
    headers: &HeaderMap,
    tool: Option<Scope>,
    wait: Duration,
    mut access: Option<&mut Access>,
) -> Result<Grant, Denial> {
    let mut added: Vec<_> = route.scope.iter().cloned().chain(tool).collect();
    for typed in listed(headers, "killcord-scope")? {
        let scope = Scope::parse(typed).map_err(Denial::invalid)?;
        if !route.caller_scopes.iter().any(|root| root.covers(&scope)) {
            return Err(Denial::new(
                StatusCode::FORBIDDEN,
                "killcord_forbidden",
                format!("{scope} is not under this route's `caller_scopes`"),
            ));
        }
        added.push(scope);
    }
    access.iter_mut().for_each(|access| access.asked.extend_from_slice(&added));
    let mut redeemed = None;
    if let Some((first, more)) = listed(headers, "killcord-ticket")?.split_first() {
        let ticket =
            more.iter().try_fold(first.to_string(), |all, next| join_tickets(&all, next))?;
        // A ticket that is ahead of the view needs a renewal, even on a route that does not wait.
        let time_limit = wait.max(Duration::from_millis(500));
        let waited = Box::pin(tokio::time::timeout(time_limit, guard.redeem(&ticket))).await;
        redeemed = Some(waited.unwrap_or_else(|_| guard.redeem_now(&ticket))?);
    }
    // One grant for the whole wait, so that a stop which comes and goes meanwhile refuses it.
    let grant = guard.grant_for_agent(caller.credential, redeemed.as_ref(), &added)?;
    access.iter_mut().for_each(|access| access.grant = Some(grant.clone()));
    Ok(grant)
}

/// Without `spend` it is no call, and no budget counts it.
pub(crate) async fn begin(
    guard: &GatewayGuard,
    grant: &Grant,
    caller: &Caller,
    spend: Option<&[Spend]>,
    wait: Duration,
) -> Result<(Action, Reserved), Denial> {
    let call = Call {
        place: Place::Gateway,
        spend: spend.unwrap_or_default(),
        is_paid: spend.is_none(),
        ..Call::default()
    };
    let attempt = || Ok(call.reserve(grant, format!("a request by {}", caller.name).into())?);
    Ok(retry_while_held(guard, wait, attempt).await?)
}
