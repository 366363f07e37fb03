//! What a caller may do and see.

use std::sync::Arc;

use crate::base::mode::Mode;
use crate::base::problem::{Code, Problem};
use crate::base::role::{Permission, Privilege, Role};
use crate::base::scope::{self, Scope};
use crate::base::spec::Spec;
use crate::base::{limits, text};
use crate::store::record::Author;
use crate::store::roster::{Entry, Presence};
use crate::store::tokens::Token;

/// Somebody whose credential is known, though perhaps revoked.
#[derive(Clone, Copy, Debug)]
pub struct Caller<'a> {
    pub token: &'a Token,
    /// Set when the credential is the one that this supervisor gave its tree. It is then only ever
    /// a worker's, whatever the supervisor's own token may do.
    pub supervisor: Option<&'a Entry>,
}

impl Caller<'_> {
    pub fn require_valid(&self) -> Result<(), Problem> {
        let Token { revoked, name, .. } = self.token;
        if *revoked && self.token.sign_in.is_some() {
            return Err(Code::Unauthorized.because("this sign-in has ended"));
        }
        if *revoked && self.token.expiry.is_some_and(|expiry| expiry.warned) {
            let why = format!("the token `{name}` has expired, or been revoked");
            return Err(Code::Unauthorized.because(why));
        }
        if *revoked {
            return Err(Code::Unauthorized.because(format!("the token `{name}` has been revoked")));
        }
        // A tree runs only while its supervisor holds a lease, so this is a copy that got out.
        if self.supervisor.is_some_and(|supervisor| supervisor.presence == Presence::Lost) {
            return Err(
                Code::Unauthorized.because("the `killcord run` that gave this token is lost")
            );
        }
        Ok(())
    }

    pub fn require(&self, permission: Permission) -> Result<(), Problem> {
        self.require_valid()?;
        let (role, what) = (self.token.role, permission.words());
        if self.supervisor.is_some() && !Role::Worker.may(permission) {
            Err(Code::Forbidden.because(format!("a command under `killcord run` may not {what}")))
        } else if permission == Permission::Forget {
            self.require_privilege(Privilege::Forget)
        } else if !role.may(permission) {
            let able = Role::ALL.into_iter().filter(|role| role.may(permission));
            let able = able.map(|role| format!("`{role}`")).collect::<Vec<_>>().join(" or ");
            let who = self.who();
            let why =
                format!("{who} has the role `{role}`, which may not {what}; that takes {able}");
            Err(Code::Forbidden.because(why))
        } else {
            Ok(())
        }
    }

    fn who(&self) -> String {
        match &self.token.sign_in {
            Some(sign_in) => format!("the sign-in of {}", sign_in.name),
            None => format!("the token `{}`", self.token.name),
        }
    }

    /// That of the person, or else of the token.
    pub fn name(&self) -> &Arc<str> {
        self.token.sign_in.as_ref().map_or(&self.token.name, |sign_in| &sign_in.name)
    }

    /// Who is behind the records that this caller makes.
    pub(crate) fn author(&self, from: &str, reason: &str) -> Author {
        Author {
            by: self.name().clone(),
            person: self.token.sign_in.as_ref().map(|it| it.person.clone()),
            from: text::cut(from, limits::NAME_BYTES).into(),
            reason: text::cut(reason, limits::REASON_BYTES).into(),
        }
    }

    fn require_privilege(&self, privilege: Privilege) -> Result<(), Problem> {
        if self.token.allows(privilege) {
            return Ok(());
        }
        Err(Code::Forbidden.because(format!(
            "{} does not allow `{privilege}`; that takes an admin's, or one from \
         `killcord token create NAME --role {} --allow {privilege}`",
            self.who(),
            privilege.role()
        )))
    }

    fn require_mode(&self, mode: Mode) -> Result<(), Problem> {
        let privilege = match mode {
            Mode::Enforce => return Ok(()),
            Mode::FailOpen => Privilege::FailOpen,
            Mode::Observe => Privilege::Observe,
            Mode::Off => return Err(Code::Invalid.because("a worker that is off does not join")),
        };
        // Otherwise a tree could keep every stop on itself from being proved.
        if self.supervisor.is_some_and(|outer| outer.spec.mode != mode) {
            return Err(Code::Forbidden.because(format!(
                "a guard under `killcord run` can have the mode `{mode}` only if the `run` has"
            )));
        }
        self.require_privilege(privilege)
    }

    pub fn require_on<'s>(
        &self,
        permission: Permission,
        scopes: impl IntoIterator<Item = &'s Scope>,
    ) -> Result<(), Problem> {
        self.require_naming(permission, scopes, Scope::as_str)
    }

    /// [`Caller::require_on`], for scopes that come from the store and not from the caller.
    pub fn require_on_stored<'s>(
        &self,
        permission: Permission,
        scopes: impl IntoIterator<Item = &'s Scope>,
    ) -> Result<(), Problem> {
        self.require_naming(permission, scopes, |scope| self.name_of(scope))
    }

    fn require_naming<'s>(
        &self,
        permission: Permission,
        scopes: impl IntoIterator<Item = &'s Scope>,
        named: impl Fn(&'s Scope) -> &'s str,
    ) -> Result<(), Problem> {
        self.require(permission)?;
        let is_beyond = |scope: &&Scope| !self.token.reaches_with(permission, scope);
        let Some(beyond) = scopes.into_iter().find(is_beyond).map(named) else { return Ok(()) };
        let (who, own) = (self.who(), scope::list(&self.token.limit_on(permission)));
        let why = match self.token.sign_in {
            Some(_) => {
                format!("{who} may {} only within {own}, and not {beyond}", permission.words())
            }
            None => format!("{who} is limited to {own}, which does not cover {beyond}"),
        };
        Err(Code::Forbidden.because(why))
    }

    /// What a message to this caller may call a stored scope, which could be a customer's name.
    pub(crate) fn name_of<'s>(&self, scope: &'s Scope) -> &'s str {
        if self.sees(scope) { scope.as_str() } else { "another scope" }
    }

    /// Work inside a supervised tree carries the tree's scopes, or a stop on those would miss it.
    pub(crate) fn require_outer_scopes(
        &self,
        carries: impl Fn(&Scope) -> bool,
    ) -> Result<(), Problem> {
        match self.supervisor.and_then(|outer| outer.spec.scopes.iter().find(|s| !carries(s))) {
            Some(dropped) => Err(Code::Forbidden.because(format!(
                "work under `killcord run` must keep its scope {dropped}; leave KILLCORD_TICKET set"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn may_join(&self, spec: &Spec) -> Result<(), Problem> {
        if self.token.sign_in.is_some() {
            let why = "a worker needs a token, since it would be held when a sign-in ended";
            return Err(Code::Forbidden.because(why));
        }
        self.require_on(Permission::Work, spec.interests())?;
        self.require_mode(spec.mode)?;
        self.require_outer_scopes(|scope| spec.scopes.contains(scope))
    }

    /// Whether this caller, who knows the entry's id, may answer or say goodbye for it. A revoked
    /// token still may; so may any token that could have made the entry, which is how a worker
    /// changes tokens without being held.
    pub(crate) fn speaks_for(&self, entry: &Entry) -> bool {
        match self.supervisor {
            Some(outer) => entry.inside.is_some() && entry.inside == outer.spec.tree_secret_hash,
            None => entry.token == self.token.id || self.may_join(&entry.spec).is_ok(),
        }
    }

    /// A stop above a token's scopes still affects them, so it is shown.
    pub(crate) fn sees(&self, scope: &Scope) -> bool {
        self.token.scopes.is_empty() || self.token.scopes.iter().any(|own| own.overlaps(scope))
    }

    pub(crate) fn sees_worker(&self, entry: &Entry) -> bool {
        entry.spec.interests().any(|scope| self.sees(scope))
    }
}
