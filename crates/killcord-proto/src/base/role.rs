//! The roles of tokens, and what each may do.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::base::text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Admin,
    Operator,
    Stopper,
    Viewer,
    Worker,
    Agent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    View,
    /// Ask whether work would pass. A worker could learn that by joining.
    Check,
    Restrict,
    Resume,
    /// Lift alone what it takes two people to lift.
    Override,
    Drill,
    Budget,
    Work,
    Forget,
    Administer,
}

impl Role {
    /// Among those that people have, each may do all that the next may.
    pub const ALL: [Self; 6] =
        [Self::Admin, Self::Operator, Self::Stopper, Self::Viewer, Self::Worker, Self::Agent];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::Operator => "operator",
            Self::Stopper => "stopper",
            Self::Viewer => "viewer",
            Self::Worker => "worker",
            Self::Agent => "agent",
        }
    }

    pub(crate) fn may(self, permission: Permission) -> bool {
        use Permission::{Budget, Check, Drill, Restrict, Resume, View, Work};
        match self {
            Self::Admin => true,
            Self::Operator => {
                matches!(permission, View | Check | Restrict | Resume | Drill | Budget)
            }
            Self::Stopper => matches!(permission, View | Check | Restrict),
            Self::Viewer => matches!(permission, View | Check),
            Self::Worker => matches!(permission, Work | Check),
            Self::Agent => false,
        }
    }

    pub(crate) fn may_with(self, allow: &[Privilege], permission: Permission) -> bool {
        self.may(permission)
            || (permission == Permission::Forget && allow.contains(&Privilege::Forget))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text::one_of("role", text, &Self::ALL)
    }
}

/// What a token may do beyond its role. An admin's may do all of it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Privilege {
    Observe,
    FailOpen,
    Forget,
}

impl Privilege {
    /// The one role that it can be added to.
    pub(crate) fn role(self) -> Role {
        match self {
            Self::Observe | Self::FailOpen => Role::Worker,
            Self::Forget => Role::Operator,
        }
    }
}

impl fmt::Display for Privilege {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["observe", "fail-open", "forget"][*self as usize])
    }
}

impl FromStr for Privilege {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text::one_of("privilege", text, &[Self::Observe, Self::FailOpen, Self::Forget])
    }
}

impl Permission {
    pub(crate) fn words(self) -> &'static str {
        match self {
            Self::View => "view",
            Self::Check => "check",
            Self::Restrict => "stop or pause",
            Self::Resume => "resume",
            Self::Override => "override a lock",
            Self::Drill => "drill",
            Self::Budget => "change budgets",
            Self::Work => "join or take tickets",
            Self::Forget => "forget",
            Self::Administer => "administer",
        }
    }
}
