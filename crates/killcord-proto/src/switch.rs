//! The dead man's switch: when a supervised tree runs, freezes and dies.
//!
//! It lives in a process of its own, so it needs nothing from the supervisor but leases. In case
//! that process hangs too, [`Switch::kill_at`] is a deadline for the kernel to enforce.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::BootTime;

/// What the supervisor wants for the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Order {
    Run {
        until: BootTime,
    },
    Freeze,
    /// End it, after the declared grace if there is one.
    End,
    Kill,
}

/// What should be true of the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Goal {
    Frozen,
    Running,
    /// Asked to exit, and running until its grace is over.
    Terminating,
    Dead,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Switch {
    margin: Duration,
    grace: Duration,
    goal: Goal,
    /// When the tree's authority ends. Only a fresh lease or the start of a grace moves it.
    deadline: BootTime,
    seen_frozen: bool,
}

impl Switch {
    /// The tree starts out frozen: it has no lease.
    pub fn new(lease: Duration, grace: Duration) -> Self {
        let margin = (lease / 5).min(Duration::from_millis(500));
        Self { margin, grace, goal: Goal::Frozen, deadline: BootTime::default(), seen_frozen: true }
    }

    pub fn goal(&self) -> Goal {
        self.goal
    }

    /// How long before its deadline a tree is frozen.
    pub fn margin(&self) -> Duration {
        self.margin
    }

    pub fn order(&mut self, order: Order, now: BootTime) {
        match (order, self.goal) {
            (_, Goal::Dead) | (Order::Run { .. } | Order::End, Goal::Terminating) => {}
            (Order::Run { until }, _) if now < until.before(self.margin) => {
                self.goal = Goal::Running;
                self.deadline = until;
                self.seen_frozen = false;
            }
            (Order::Run { .. }, _) => {}
            (Order::Freeze, Goal::Running | Goal::Frozen) => self.goal = Goal::Frozen,
            (Order::End, Goal::Running) if !self.grace.is_zero() && now < self.wake_at() => {
                self.goal = Goal::Terminating;
                // No later than the old deadline plus the grace, since the freeze was not yet due.
                self.deadline = now + self.grace + self.margin;
            }
            // A tree that is frozen, or is to be, gets no grace.
            (Order::Freeze | Order::End | Order::Kill, _) => self.goal = Goal::Dead,
        }
        self.tick(now);
    }

    pub fn wake_at(&self) -> BootTime {
        match self.goal {
            Goal::Running | Goal::Terminating => self.deadline.before(self.margin),
            Goal::Frozen | Goal::Dead => BootTime::NEVER,
        }
    }

    pub fn tick(&mut self, now: BootTime) {
        if now >= self.wake_at() {
            // A lapse never kills.
            self.goal = if self.goal == Goal::Running { Goal::Frozen } else { Goal::Dead };
        }
    }

    /// No process of the tree can run again without a thaw.
    pub fn seen_unable_to_run(&mut self) {
        self.seen_frozen = matches!(self.goal, Goal::Frozen | Goal::Dead);
    }

    /// When the kernel must end the tree if nothing else has. Arm this before any thaw.
    pub fn kill_at(&self) -> Option<BootTime> {
        // Slightly early, since a kill takes time too.
        (!self.seen_frozen).then(|| self.deadline.before(self.margin / 10))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(ms: u64) -> BootTime {
        BootTime::default() + Duration::from_millis(ms)
    }

    fn running_until_5s(grace_ms: u64) -> Switch {
        let mut switch = Switch::new(Duration::from_secs(5), Duration::from_millis(grace_ms));
        switch.order(Order::Run { until: at(5000) }, at(0));
        switch
    }

    #[test]
    fn a_lapse_freezes_and_the_switch_stays_armed_until_that_is_seen() {
        let mut switch = running_until_5s(0);
        switch.tick(at(4499));
        assert_eq!(switch.goal(), Goal::Running);
        switch.tick(at(4500));
        assert_eq!((switch.goal(), switch.kill_at()), (Goal::Frozen, Some(at(4950))));
        switch.seen_unable_to_run();
        assert_eq!(switch.kill_at(), None);
        switch.order(Order::Run { until: at(65_000) }, at(60_000));
        assert_eq!((switch.goal(), switch.kill_at()), (Goal::Running, Some(at(64_950))));
    }

    #[test]
    fn a_lease_that_is_nearly_over_thaws_nothing() {
        let mut switch = running_until_5s(0);
        switch.tick(at(4600));
        switch.order(Order::Run { until: at(5000) }, at(4700));
        assert_eq!(switch.goal(), Goal::Frozen);
    }

    #[test]
    fn a_grace_is_given_once_and_ends_within_the_lease_plus_the_grace() {
        let mut switch = running_until_5s(30_000);
        switch.order(Order::End, at(4499));
        switch.order(Order::End, at(20_000));
        switch.order(Order::Run { until: at(90_000) }, at(21_000));
        assert_eq!((switch.goal(), switch.wake_at()), (Goal::Terminating, at(34_499)));
        assert!(switch.kill_at() <= Some(at(35_000)));
        switch.tick(at(34_499));
        assert_eq!(switch.goal(), Goal::Dead);
    }

    #[test]
    fn a_tree_that_is_frozen_or_overdue_gets_no_grace() {
        let mut frozen = running_until_5s(30_000);
        frozen.order(Order::Freeze, at(100));
        frozen.order(Order::End, at(200));
        let mut overdue = running_until_5s(30_000);
        overdue.order(Order::End, at(4600));
        assert_eq!((frozen.goal(), overdue.goal()), (Goal::Dead, Goal::Dead));
    }
}
