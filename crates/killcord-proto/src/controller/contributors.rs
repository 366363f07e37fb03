//! The parts of a controller that add to its writes without being commanded to.

use super::Config;
use super::archiver::Archiver;
use super::budgets::Bookkeeper;
use super::deadlines::Deadlines;
use super::departures::Forgetting;
use super::draft::Draft;
use super::entry_expiry::EntryExpiry;
use super::judge::Judge;
use super::notifications::Deliveries;
use super::roster_requests::RosterRequests;
use super::secret_expiry::SecretExpiry;
use super::sessions::Sessions;
use crate::base::time::{BootTime, Now};
use crate::store::rows::Change;
use crate::store::state::State;

pub(super) trait Contributor {
    /// Called with every committed write, whoever made it.
    fn on_committed(&mut self, commit: &Commit);

    /// When it next has something to write.
    fn due_at(&self) -> BootTime;

    /// Adds what is due. The write may fail, so nothing is forgotten until it is seen committed.
    fn contribute(&mut self, draft: &mut Draft);
}

pub(super) struct Commit<'a> {
    pub changes: &'a [Change],
    /// With the changes applied.
    pub state: &'a State,
    pub config: &'a Config,
    pub sessions: &'a Sessions,
    /// When this controller began the write, if it is its own.
    pub began_here: Option<BootTime>,
    pub now: Now,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Contributors {
    pub judge: Judge,
    pub bookkeeper: Bookkeeper,
    pub deadlines: Deadlines,
    pub deliveries: Deliveries,
    pub roster_requests: RosterRequests,
    pub entry_expiry: EntryExpiry,
    secret_expiry: SecretExpiry,
    forgetting: Forgetting,
    archiver: Archiver,
}

/// The one list of them, in the order in which they add to a write. An answer comes before its
/// worker's goodbye, so that it is timed. A worker that returns comes before its entry's expiry.
/// A trip or a token's expiry, like any stop, comes before changes to the roster. The archiver looks
/// at which verdicts the others have changed.
macro_rules! in_order {
    ($contributors:expr, $each:ty) => {{
        let Contributors {
            judge,
            bookkeeper,
            deadlines,
            deliveries,
            roster_requests,
            forgetting,
            entry_expiry,
            secret_expiry,
            archiver,
        } = $contributors;
        [
            judge as $each,
            bookkeeper,
            deadlines,
            deliveries,
            roster_requests,
            forgetting,
            entry_expiry,
            secret_expiry,
            archiver,
        ]
    }};
}

impl Contributors {
    pub fn new(state: &State, config: &Config, now: Now) -> Self {
        Self {
            judge: Judge::new(state, now),
            bookkeeper: Bookkeeper::new(state, config, now),
            deadlines: Deadlines::new(state, now.boot),
            deliveries: Deliveries::default(),
            roster_requests: RosterRequests::default(),
            entry_expiry: EntryExpiry::new(state, config, now.boot),
            secret_expiry: SecretExpiry::new(state, now),
            forgetting: Forgetting::default(),
            archiver: Archiver::new(state, config),
        }
    }
}

impl Contributor for Contributors {
    fn on_committed(&mut self, commit: &Commit) {
        for contributor in in_order!(self, &mut dyn Contributor) {
            contributor.on_committed(commit);
        }
    }

    fn due_at(&self) -> BootTime {
        let each = in_order!(self, &dyn Contributor).map(Contributor::due_at);
        each.into_iter().fold(BootTime::NEVER, BootTime::min)
    }

    fn contribute(&mut self, draft: &mut Draft) {
        for contributor in in_order!(self, &mut dyn Contributor) {
            contributor.contribute(draft);
        }
    }
}
