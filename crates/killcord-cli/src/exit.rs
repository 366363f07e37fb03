//! Exit statuses. Scripts depend on these numbers.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    Fenced = 3,
    Committed = 4,
    Lifted = 5,
    Unmatched = 6,
    StillCovered = 7,
    Locked = 8,
    Held = 75,
    Stopped = 77,
}

pub type Outcome = anyhow::Result<Exit>;

/// An error with a status other than [`Exit::Failed`].
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct Failure(pub Exit, pub String);

impl Exit {
    pub fn because(self, why: impl ToString) -> anyhow::Error {
        Failure(self, why.to_string()).into()
    }
}
