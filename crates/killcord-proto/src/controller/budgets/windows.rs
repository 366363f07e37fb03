//! When a budget's window turns. It takes a write, so that all controllers agree.
//!
//! The first controller whose clock has passed the boundary turns it, and a clock that is behind turns
//! nothing back. If a wrong clock has opened a window in the future, the others time that window on
//! their boot clocks, and then return to their own calendar.

use std::collections::BTreeMap;
use std::time::Duration;

use super::accounts::Books;
use crate::base::ids::Epoch;
use crate::base::time::{BootTime, Now, WallTime};
use crate::controller::timers::Timers;
use crate::store::budgets::StoredBudget;
use crate::store::state::State;

/// A window and a quarter. So a controller that is ahead, and still running, always turns it first.
const MOST_EIGHTHS: u32 = 10;
/// How soon a wall clock that has been set is noticed.
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
const HOUR: u64 = 3600;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Windows {
    looks: Timers<Epoch>,
    /// Each budget's window and eighths as they are stored, and since when.
    seen: BTreeMap<Epoch, ((WallTime, u32), BootTime)>,
}

impl Windows {
    pub fn new(state: &State, now: Now) -> Self {
        let mut windows = Self { looks: Timers::default(), seen: BTreeMap::new() };
        state.budgets.all().for_each(|stored| windows.on_stored(stored, now));
        windows
    }

    pub fn on_stored(&mut self, stored: &StoredBudget, now: Now) {
        let progress = (stored.window_start, stored.eighths);
        if self.seen.get(&stored.id).is_none_or(|(seen, _)| *seen != progress) {
            self.seen.insert(stored.id, (progress, now.boot));
        }
        self.look_later(stored, now);
    }

    pub fn on_removed(&mut self, id: Epoch) {
        self.looks.remove(id);
        self.seen.remove(&id);
    }

    fn look_later(&mut self, stored: &StoredBudget, now: Now) {
        let at = now.boot + stored.window_end().since(now.wall).min(BETWEEN_LOOKS);
        let is_in_future = now.wall < stored.window_start;
        self.looks.set(stored.id, if is_in_future { at.min(self.next_eighth(stored)) } else { at });
    }

    fn next_eighth(&self, stored: &StoredBudget) -> BootTime {
        self.seen[&stored.id].1 + stored.budget.per.longest() / 8
    }

    pub fn due_at(&self) -> BootTime {
        self.looks.next_at()
    }

    pub fn turn(&mut self, books: &mut Books, now: Now) {
        for id in Vec::from_iter(self.looks.due(now.boot)) {
            let stored = books.state.budgets.get(id).expect("a timer goes with its budget");
            let has_aged = now.wall < stored.window_start && now.boot >= self.next_eighth(stored);
            if now.wall >= stored.window_end() || (has_aged && stored.eighths + 1 >= MOST_EIGHTHS) {
                let turned = books.change_budget(stored);
                turned.open_window(now.wall);
                let hour = |start: WallTime| start.since(WallTime::default()).as_secs() / HOUR;
                if hour(turned.window_start) != hour(stored.window_start) {
                    turned.warnings = 0;
                }
            } else if has_aged {
                books.change_budget(stored).eighths += 1;
            } else {
                self.look_later(stored, now);
            }
        }
    }
}
