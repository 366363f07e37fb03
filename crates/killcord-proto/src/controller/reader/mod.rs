//! What the API shows. All of it comes from committed writes, cut down to what the caller may see.

mod budgets;
mod census;
mod fleet;
mod grants;
mod log;
mod nearest;
mod search;
mod status;
mod top;
mod verdicts;

use std::time::Duration;

use super::judge::Clocks;
use crate::api::{May, TokenInfo, WhoAmI};
use crate::base::ids::{Digest, Epoch};
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::role::{Permission, Role};
use crate::base::scope::Scope;
use crate::base::set::Serials;
use crate::base::time::{BootTime, Now};
use crate::store::access::Caller;
use crate::store::issuers::Issuer;
use crate::store::state::State;
use crate::store::tokens::Token;

const DEFAULT_PAGE: usize = 100;

fn invalid(why: impl ToString) -> Problem {
    Code::Invalid.because(why)
}

fn page_size(asked: Option<usize>) -> Result<usize, Problem> {
    Some(asked.unwrap_or(DEFAULT_PAGE))
        .filter(|size| (1..=limits::PAGE).contains(size))
        .ok_or_else(|| invalid(format!("the limit must be from 1 to {}", limits::PAGE)))
}

fn optional_scope(typed: Option<&str>) -> Result<Option<Scope>, Problem> {
    typed.map(Scope::parse).transpose().map_err(invalid)
}

/// The first `size` items, and the key to go on from if there are more.
fn page<T, K>(
    items: impl Iterator<Item = T>,
    size: usize,
    key: impl Fn(&T) -> K,
) -> (Vec<T>, Option<K>) {
    let mut items: Vec<_> = items.take(size + 1).collect();
    let more = items.len() > size;
    items.truncate(size);
    let cursor = items.last().filter(|_| more).map(key);
    (items, cursor)
}

/// A controller as it was at one time. Queries read this, and so keep nobody waiting.
pub struct Moment {
    pub state: State,
    pub(super) clocks: Clocks,
    /// The reading of the ledger's clock.
    pub(super) clock: BootTime,
    /// The workers that this controller serves.
    pub(super) connected: Serials,
    /// Why no lease would be given even after a barrier.
    pub unavailable_reason: Option<Problem>,
    pub now: Now,
}

impl Moment {
    /// The queries, as the holder of the secret with this hash may ask them.
    pub fn reader(&self, credential: Digest) -> Result<Reader<'_>, Problem> {
        let Self { state, clocks, unavailable_reason, now, .. } = self;
        let (caller, unavailable_reason) = (state.caller(credential)?, unavailable_reason.clone());
        Ok(Reader { state, clocks, clock: self.clock, unavailable_reason, caller, now: *now })
    }

    /// How many stops in force are not yet `stopped`, and the age of the oldest.
    pub fn unconfirmed_stops(&self) -> (usize, Duration) {
        let stops = self.state.unconfirmed_stops();
        let age = stops.iter().next().and_then(|oldest| {
            let by_wall = || Some(self.now.wall.since(self.state.ledger.get(oldest)?.at));
            self.clocks.age(oldest, self.now.boot).or_else(by_wall)
        });
        (stops.len(), age.unwrap_or_default())
    }
}

/// One caller's look at the state. It changes nothing.
pub struct Reader<'a> {
    state: &'a State,
    clocks: &'a Clocks,
    clock: BootTime,
    unavailable_reason: Option<Problem>,
    caller: Caller<'a>,
    now: Now,
}

impl<'a> Reader<'a> {
    pub fn caller(&self) -> Caller<'a> {
        self.caller
    }

    fn allowed(&self, permission: Permission) -> Result<Caller<'a>, Problem> {
        self.caller.require(permission)?;
        Ok(self.caller)
    }
    /// Whether the caller may be shown the record at `epoch`, which is on `scope`.
    fn sees(&self, epoch: Epoch, scope: &Scope) -> bool {
        self.caller.token.scopes.is_empty()
            || self.state.ledger.audience(epoch, scope).iter().any(|it| self.caller.sees(it))
    }

    pub fn whoami(&self, stale: Option<Problem>) -> Result<WhoAmI, Problem> {
        let Caller { token, supervisor } = self.caller;
        if token.role == Role::Agent {
            return Err(Code::Forbidden.because("an agent's token is good only at a gateway"));
        }
        let role = supervisor.map_or(token.role, |_| Role::Worker);
        let (ledger, trouble) =
            (self.state.ledger_id(), stale.or_else(|| self.unavailable_reason.clone()));
        Ok(WhoAmI {
            token: TokenInfo { role, ..token.into() },
            may: self.may(),
            ledger,
            epoch: self.state.ledger.tip().epoch,
            time: self.now.wall,
            trouble,
            warnings: self.expiry_warnings(),
        })
    }

    fn may(&self) -> May {
        let scopes = |permission| match self.caller.token.limit_on(permission) {
            _ if self.caller.require(permission).is_err() => Vec::new(),
            limit if limit.is_empty() => vec![Scope::root()],
            limit => limit,
        };
        May {
            stop: scopes(Permission::Restrict),
            resume: scopes(Permission::Resume),
            overrides: scopes(Permission::Override),
            drill: scopes(Permission::Drill),
            budget: scopes(Permission::Budget),
            forget: scopes(Permission::Forget),
        }
    }

    /// Of the caller's own token, and of those that act on what it may view.
    fn expiry_warnings(&self) -> Vec<String> {
        let (tokens, caller) = (&self.state.tokens, self.caller);
        let may_view = caller.require(Permission::View).is_ok();
        let is_shown = |token: &&Token| {
            let is_near = token.scopes.is_empty() || token.scopes.iter().any(|it| caller.sees(it));
            token.id == caller.token.id || (may_view && is_near)
        };
        let warning = |token: &Token| {
            let (name, at) = (&token.name, token.expiry?.deadline.at);
            Some(if !tokens.has_unlimited_admin_besides(token.id) {
                format!(
                    "the token `{name}` is the last admin's, so it is kept beyond {at}; rotate it"
                )
            } else if token.rule.is_some() {
                format!("the token `{name}` expires at {at}; create another with its claims")
            } else {
                format!(
                    "the token `{name}` expires at {at}; `killcord token rotate {name}` renews it"
                )
            })
        };
        let shown = tokens.expiring().filter(is_shown).take(limits::NAMES_PER_LISTED_VERDICT);
        shown.filter_map(warning).collect()
    }

    /// The scopes on which it takes two people to resume.
    pub fn rules(&self) -> Result<Vec<Scope>, Problem> {
        let caller = self.allowed(Permission::View)?;
        let rules = self.state.resume_rules.values().filter(|rule| rule.removed_in.is_none());
        let mut scopes =
            Vec::from_iter(rules.map(|rule| rule.scope.clone()).filter(|it| caller.sees(it)));
        scopes.sort();
        Ok(scopes)
    }

    pub fn tokens(&self) -> Result<Vec<TokenInfo>, Problem> {
        let (own, root) = (self.allowed(Permission::Administer)?.token, Scope::root());
        let within = |token: &&Token| {
            let reaches = |scope| own.reaches_with(Permission::Administer, scope);
            reaches(&root) || (!token.scopes.is_empty() && token.scopes.iter().all(reaches))
        };
        let usable = self.state.tokens.valid().filter(|it| !self.state.tokens.has_lost_a_role(it));
        Ok(usable.filter(within).map(TokenInfo::from).collect())
    }

    pub fn issuers(&self) -> Result<Vec<Issuer>, Problem> {
        self.allowed(Permission::Administer)?;
        let mut all: Vec<_> = self.state.issuers.values().map(|it| (**it).clone()).collect();
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    /// Holds the signing key, so only an admin without a scope limit may have it.
    pub fn backup(&self) -> Result<State, Problem> {
        self.caller.require_on(Permission::Administer, [&Scope::root()])?;
        Ok(self.state.clone())
    }
}
