//! What operators ask for, and what each request adds to the ledger.

mod budgets;
mod history;
mod issuers;
mod people;
mod restrictions;
mod resumes;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

pub use self::restrictions::{Target, Terms};
pub(super) use self::resumes::prepare_to_lift;
pub(super) use self::tokens::revoke_token;
use super::draft::Draft;
use crate::api::Resumed;
use crate::base::budget::Budget;
use crate::base::format::Format;
use crate::base::ids::{Digest, Epoch, LedgerId, Serial};
use crate::base::problem::{Code, Problem};
use crate::base::restriction::RestrictionKind;
use crate::base::role::{Privilege, Role};
use crate::base::scope::Scope;
use crate::store::issuers::{Issuer, Rule};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Command {
    Restrict { kind: RestrictionKind, target: Target, id: Arc<str>, terms: Terms },
    Resume { epochs: Vec<Epoch> },
    Override { epochs: Vec<Epoch> },
    Drill { scope: Scope },
    CreateToken { token: NewToken, secret_hash: Digest },
    RotateToken { name: String, secret_hash: Digest, overlap: Duration },
    RevokeToken { name: String },
    Forget { serials: Vec<Serial> },
    Recover { retire: LedgerId, successor: LedgerId, force: bool, never_fail_open: bool },
    Upgrade { to: Format },
    SetBudget { budget: Arc<Budget> },
    ResetBudget { name: Arc<str>, only: Option<Scope> },
    RemoveBudget { name: Arc<str> },
    SetIssuer { issuer: Arc<Issuer> },
    RemoveIssuer { name: Arc<str> },
    SignIn { claims: serde_json::Value, secret_hash: Digest },
    SetRule { scope: Scope },
    RemoveRule { scope: Scope },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NewToken {
    pub name: String,
    pub role: Role,
    pub scopes: Vec<Scope>,
    pub allow: Vec<Privilege>,
    pub rule: Option<Rule>,
    pub lifetime: Option<Duration>,
}

impl Command {
    /// The oldest format of ledger on which it may be given.
    pub(super) fn format(&self) -> Format {
        match self {
            Self::Restrict { terms, .. } if terms.lock || terms.lasts.is_some() => Format::PEOPLE,
            Self::CreateToken { token, .. } if token.lifetime.is_some() => Format::PEOPLE,
            Self::SignIn { .. } | Self::SetRule { .. } | Self::RemoveRule { .. } => Format::PEOPLE,
            Self::Restrict { target: Target::Worker(_), .. } => Format::MODES,
            Self::SetBudget { .. } | Self::ResetBudget { .. } | Self::RemoveBudget { .. } => {
                Format::BUDGETS
            }
            Self::SetIssuer { .. } | Self::RemoveIssuer { .. } => Format::ISSUERS,
            Self::CreateToken { token, .. } if token.rule.is_some() => Format::ISSUERS,
            Self::CreateToken { token, .. } if !token.allow.is_empty() => Format::MODES,
            Self::Restrict { .. }
            | Self::Resume { .. }
            | Self::Override { .. }
            | Self::Drill { .. }
            | Self::CreateToken { .. }
            | Self::RotateToken { .. }
            | Self::RevokeToken { .. }
            | Self::Forget { .. }
            | Self::Recover { .. }
            | Self::Upgrade { .. } => Format(1),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    /// The hash of the caller's secret.
    pub credential: Digest,
    pub from: String,
    pub reason: String,
    pub command: Command,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// The record that the command made.
    Recorded(Epoch),
    /// The record that an earlier command with the same id made.
    Repeated(Epoch),
    Resumed(Resumed),
    /// A resume has lifted nothing, and waits for a second person. It says so in words.
    Waiting(String),
    /// There was nothing to write, and the state holds all that was committed before the request.
    Current,
}

impl Outcome {
    /// Those whose verdicts the command may have begun or ended.
    pub(super) fn epochs(&self) -> &[Epoch] {
        match self {
            Self::Recorded(epoch) => std::slice::from_ref(epoch),
            Self::Resumed(resumed) => &resumed.lifted,
            Self::Repeated(_) | Self::Waiting(_) | Self::Current => &[],
        }
    }
}

pub(super) enum Decision {
    /// True once the draft is committed.
    Drafted(Outcome),
    /// True of the draft's state, with nothing to write.
    AlreadySo(Outcome),
    /// Depends on something else in the draft.
    NextWrite,
}

pub(super) fn decide(draft: &mut Draft, request: &Request) -> Result<Decision, Problem> {
    let (state, command) = (draft.state, &request.command);
    let caller = state.caller(request.credential)?;
    let author = caller.author(&request.from, &request.reason);
    let shares_a_write = matches!(
        command,
        Command::Restrict { .. } | Command::Resume { .. } | Command::Drill { .. }
    );
    if draft.sealed || !(shares_a_write || (draft.is_empty() && draft.may_seal)) {
        return Ok(Decision::NextWrite);
    }
    if let Some(halted) = state.halted()
        && !matches!(command, Command::Recover { .. })
    {
        return Err(halted);
    }
    state.require_format(command.format())?;
    let decision = match command {
        Command::Restrict { kind, target, id, terms } => {
            restrictions::restrict(draft, caller, *kind, target, id, *terms, author)
        }
        Command::Resume { epochs } => resumes::resume(draft, caller, epochs, false, author),
        Command::Override { epochs } => resumes::resume(draft, caller, epochs, true, author),
        Command::Drill { scope } => restrictions::drill(draft, caller, scope, author),
        Command::CreateToken { token, secret_hash } => {
            tokens::create(draft, caller, token.clone(), *secret_hash, author)
        }
        Command::RotateToken { name, secret_hash, overlap } => {
            tokens::rotate(draft, caller, name, *secret_hash, *overlap, author)
        }
        Command::RevokeToken { name } => tokens::revoke(draft, caller, name, author),
        Command::Forget { serials } => history::forget(draft, caller, serials, author),
        Command::Recover { retire, successor, force, never_fail_open } => {
            history::recover(draft, caller, *retire, *successor, *force, *never_fail_open, author)
        }
        Command::SetBudget { budget } => budgets::set(draft, caller, budget, author),
        Command::ResetBudget { name, only } => {
            budgets::reset(draft, caller, name, only.as_ref(), author)
        }
        Command::RemoveBudget { name } => budgets::remove(draft, caller, name, author),
        Command::SetIssuer { issuer } => issuers::set(draft, caller, issuer, author),
        Command::RemoveIssuer { name } => issuers::remove(draft, caller, name, author),
        Command::SignIn { claims, secret_hash } => {
            people::sign_in(draft, caller, claims, *secret_hash, author)
        }
        Command::SetRule { scope } => people::set_rule(draft, caller, scope, author),
        Command::RemoveRule { scope } => people::remove_rule(draft, caller, scope, author),
        Command::Upgrade { to } => history::upgrade(draft, caller, *to, author),
    }?;
    draft.sealed = !shares_a_write && matches!(decision, Decision::Drafted(_));
    Ok(decision)
}

fn require_count(what: &str, count: usize, most: usize) -> Result<(), Problem> {
    if (1..=most).contains(&count) {
        return Ok(());
    }
    Err(Code::Invalid.because(format!("name from 1 to {most} {what}, not {count}")))
}
