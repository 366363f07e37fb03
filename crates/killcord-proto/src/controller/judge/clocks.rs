//! How long each open verdict has been known here, from which leases are waited out.

use std::time::Duration;

use imbl::OrdMap;

use crate::base::ids::Epoch;
use crate::base::set::Serials;
use crate::base::time::{BootTime, wait_out};
use crate::store::roster::Roster;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Clock {
    /// When this controller learned of the commit. Leases are waited out from here.
    learned: BootTime,
    /// How old the record was by then. Only for the times that a verdict shows.
    age: Duration,
}

/// A copy shares its contents, so a reader can take one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Clocks(OrdMap<Epoch, Clock>);

impl Clocks {
    /// Returns whether it is new.
    pub(super) fn start(&mut self, epoch: Epoch, age: Duration, now: BootTime) -> bool {
        let is_new = !self.0.contains_key(&epoch);
        if is_new {
            self.0.insert(epoch, Clock { learned: now, age });
        }
        is_new
    }

    pub(super) fn remove(&mut self, epoch: Epoch) {
        self.0.remove(&epoch);
    }

    pub fn age(&self, epoch: Epoch, now: BootTime) -> Option<Duration> {
        self.0.get(&epoch).map(|clock| clock.age + now.since(clock.learned))
    }

    /// Rule 5: when a worker with this lease plus grace can no longer hold a lease that lacks the
    /// record at `epoch`.
    pub fn lease_ends(&self, epoch: Epoch, authority: Duration) -> Option<BootTime> {
        Some(self.0.get(&epoch)?.learned + wait_out(authority))
    }

    /// The same for all these workers, in groups, the earliest first.
    pub fn leases_end(
        &self,
        epoch: Epoch,
        workers: &Serials,
        roster: &Roster,
    ) -> impl DoubleEndedIterator<Item = (BootTime, Serials)> {
        let groups = roster.by_authority().filter(|(_, group)| group.overlaps(workers));
        groups.filter_map(move |(authority, group)| {
            Some((self.lease_ends(epoch, authority)?, workers & group))
        })
    }
}
