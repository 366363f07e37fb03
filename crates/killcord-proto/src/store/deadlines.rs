//! Things that fall due: the end of a timed pause, of a request to resume, or of a token.
//!
//! They go by the *ledger's clock*, which is the time that controllers have seen pass on their boot
//! clocks. It is stored now and then, so it outlasts a restart, and nobody can set it. It stands still
//! while no controller runs, so a deadline can be late and never early.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::ids::{Epoch, TokenId};
use crate::base::time::{BootTime, WallTime};

/// It is due once both kinds of clock agree, or else once a fast boot clock cannot be the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deadline {
    pub at: WallTime,
    /// These two are on the ledger's clock.
    pub earliest: BootTime,
    pub latest: BootTime,
}

impl Deadline {
    pub(crate) fn after(span: Duration, clock: BootTime, wall: WallTime) -> Self {
        // A boot clock may run a tenth fast.
        Self { at: wall.after(span), earliest: clock + span, latest: clock + span + span / 10 }
    }

    /// Takes no wall clock's word, even as the second of two.
    pub(crate) fn whatever_the_time(self) -> Self {
        Self { at: self.at.after(self.latest.since(self.earliest)), earliest: self.latest, ..self }
    }

    /// When it is due on the ledger's clock, if the wall clock stays as it is set.
    pub(crate) fn due(&self, clock: BootTime, wall: WallTime) -> BootTime {
        (clock + self.at.since(wall)).clamp(self.earliest, self.latest)
    }
}

/// A stop or a pause that is on its way to being lifted.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lifting {
    pub epoch: Epoch,
    /// When a timed pause ends, or when the requests lapse.
    pub deadline: Deadline,
    /// A timed pause has none.
    pub requests: Vec<Asking>,
}

/// One person's request for a resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Asking {
    pub record: Epoch,
    /// The request ends with it, so revoking somebody takes their word back too.
    pub sign_in: TokenId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expiry {
    /// A rotation gives the token this long again.
    pub lifetime_ms: u64,
    pub deadline: Deadline,
    pub warned: bool,
}

impl Expiry {
    const LONGEST_WARNING: Duration = Duration::from_secs(30 * 24 * 3600);

    pub(crate) fn lifetime(&self) -> Duration {
        Duration::from_millis(self.lifetime_ms)
    }

    fn notice(&self) -> Duration {
        (self.lifetime() / 4).min(Self::LONGEST_WARNING)
    }

    pub(crate) fn warn_at(&self) -> BootTime {
        self.deadline.earliest.before(self.notice())
    }

    /// A warning that comes late, as from a host that was suspended, still leaves its whole notice.
    pub(crate) fn warned_at(self, clock: BootTime) -> Self {
        let earliest = self.deadline.earliest.max(clock + self.notice());
        let latest = self.deadline.latest.max(earliest);
        Self { deadline: Deadline { earliest, latest, ..self.deadline }, warned: true, ..self }
    }
}
