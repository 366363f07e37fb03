//! The ways of holding a tree. `docs/supervisor.md` says what each cannot withstand.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Cgroup,
    PidNamespace,
    /// Always there, beneath the other two.
    Subreaper,
}

impl Mechanism {
    pub const ALL: [Self; 3] = [Self::Cgroup, Self::PidNamespace, Self::Subreaper];
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["cgroup", "pid-namespace", "subreaper"][*self as usize])
    }
}

impl FromStr for Mechanism {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = |kind: &Self| kind.to_string().eq_ignore_ascii_case(text.trim());
        Self::ALL
            .into_iter()
            .find(named)
            .ok_or_else(|| "choose cgroup, pid-namespace or subreaper".into())
    }
}

/// A cgroup freezes best, and a PID namespace survives most, so both are used where both can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Containment {
    pub cgroup: bool,
    pub pid_namespace: bool,
}

impl Containment {
    pub const STRONGEST: Self = Self { cgroup: true, pid_namespace: true };

    pub fn only(mechanism: Mechanism) -> Self {
        Self {
            cgroup: mechanism == Mechanism::Cgroup,
            pid_namespace: mechanism == Mechanism::PidNamespace,
        }
    }

    pub fn has(self, mechanism: Mechanism) -> bool {
        match mechanism {
            Mechanism::Cgroup => self.cgroup,
            Mechanism::PidNamespace => self.pid_namespace,
            Mechanism::Subreaper => true,
        }
    }
}

impl fmt::Display for Containment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.cgroup, self.pid_namespace) {
            (true, true) => write!(f, "{}+{}", Mechanism::Cgroup, Mechanism::PidNamespace),
            (true, false) => Mechanism::Cgroup.fmt(f),
            (false, true) => Mechanism::PidNamespace.fmt(f),
            (false, false) => Mechanism::Subreaper.fmt(f),
        }
    }
}
