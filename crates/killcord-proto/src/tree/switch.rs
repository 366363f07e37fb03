//! The dead man's switch: when a supervised tree runs, freezes and dies.
//!
//! It lives in a process of its own, so it needs nothing from the supervisor but leases. In case
//! that process hangs too, [`Switch::kill_at`] is a deadline for the kernel to enforce.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::base::time::BootTime;

/// A freeze by signals lists the tree several times, and handles each process in between. A
/// rehearsal lists it once.
const REHEARSALS_PER_FREEZE: u32 = 24;
/// A keeper that had to wait for a CPU will have to again, between the steps of a freeze.
const WAITS_PER_FREEZE: u32 = 4;

/// How long before the end of its lease a tree is frozen, at the least.
pub fn margin(lease: Duration) -> Duration {
    (lease / 5).min(Duration::from_millis(500))
}

/// The CPU time that the keeper and the tree may use between them in each period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Quota {
    pub cpu: Duration,
    pub period: Duration,
}

impl Quota {
    /// How many times longer work takes than on a core of its own.
    pub fn slowdown(self) -> u32 {
        let times = self.period.as_micros().div_ceil(self.cpu.as_micros().max(1));
        u32::try_from(times).unwrap_or(u32::MAX)
    }
}

/// What the supervisor wants for the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Order {
    /// A tree that fails open or is only observed runs until `NEVER`.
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
    lease: Duration,
    quota: Option<Quota>,
    /// How long before its deadline a tree is frozen or killed, at the least.
    margin: Duration,
    /// When a rehearsal is due, if this lease has not had one.
    rehearse_at: BootTime,
    /// How long this lease's rehearsal says that a freeze may take.
    freeze_takes: Duration,
    grace: Duration,
    goal: Goal,
    /// When the tree's authority ends. Only a fresh lease or the start of a grace moves it.
    deadline: BootTime,
    seen_frozen: bool,
}

impl Switch {
    /// The tree starts out frozen: it has no lease.
    pub fn new(lease: Duration, grace: Duration) -> Self {
        Self {
            lease,
            quota: None,
            margin: margin(lease),
            rehearse_at: BootTime::NEVER,
            freeze_takes: Duration::ZERO,
            grace,
            goal: Goal::Frozen,
            deadline: BootTime::default(),
            seen_frozen: true,
        }
    }

    pub fn sharing(self, quota: Option<Quota>) -> Self {
        Self { quota, ..self }
    }

    pub fn goal(&self) -> Goal {
        self.goal
    }

    pub fn order(&mut self, order: Order, now: BootTime) {
        match (order, self.goal) {
            (_, Goal::Dead) | (Order::Run { .. } | Order::End, Goal::Terminating) => {}
            (Order::Run { until }, _) if now < until.before(self.margin) => {
                self.goal = Goal::Running;
                self.deadline = until;
                self.seen_frozen = false;
                // By then a renewal is a fifth of a lease overdue.
                self.rehearse_at = until.before(self.lease * 3 / 5).max(now);
                self.freeze_takes = Duration::ZERO;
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
            Goal::Running => self.deadline.before(self.margin.max(self.freeze_takes)),
            Goal::Terminating => self.deadline.before(self.margin),
            Goal::Frozen | Goal::Dead => BootTime::NEVER,
        }
    }

    /// When to go through the motions of a freeze. The margin is too short for a tree that is huge,
    /// or a keeper that is short of CPU, and it is better to freeze those early than to kill them.
    pub fn rehearse_at(&self) -> BootTime {
        if self.goal == Goal::Running { self.rehearse_at } else { BootTime::NEVER }
    }

    /// A rehearsal that lasts until then has shown that the freeze must begin at once.
    pub fn give_up_rehearsal_at(&self, began: BootTime) -> BootTime {
        began + self.deadline.since(began) / REHEARSALS_PER_FREEZE
    }

    pub fn rehearsed(&mut self, began: BootTime, now: BootTime) {
        let (mut waited, mut worked) = (began.since(self.rehearse_at), now.since(began));
        // A rehearsal may fit into what is left of one period, as a whole freeze will not.
        if let Some(quota) = self.quota {
            waited = waited.max(quota.period * 2);
            worked *= quota.slowdown();
        }
        self.freeze_takes = waited * WAITS_PER_FREEZE + worked * REHEARSALS_PER_FREEZE;
        self.rehearse_at = BootTime::NEVER;
        self.tick(now);
    }

    /// When to conclude that the tree is using up the keeper's share of a quota, and to slow it by
    /// other means. A keeper that is merely throttled is late by one period at most.
    pub fn brake_at(&self) -> Option<BootTime> {
        let quota = self
            .quota
            .filter(|_| self.goal == Goal::Running && self.deadline != BootTime::NEVER)?;
        Some(self.rehearse_at.min(self.wake_at()) + quota.period * 3 / 2)
    }

    /// Whether a freeze that began at `began` has no more time to be gentle.
    pub fn must_hurry(&self, began: BootTime, now: BootTime) -> bool {
        self.freeze_takes > self.margin
            || now > began.min(self.deadline.before(self.margin)) + self.margin / 4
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
        let is_armed = !self.seen_frozen && self.deadline != BootTime::NEVER;
        is_armed.then(|| self.deadline.before(self.margin / 10))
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
    fn a_tree_that_is_slow_to_freeze_is_frozen_early_and_killed_no_sooner_or_later() {
        let mut switch = running_until_5s(0);
        assert_eq!(switch.rehearse_at(), at(2000));
        switch.rehearsed(at(2000), at(2050));
        assert_eq!((switch.wake_at(), switch.rehearse_at()), (at(3800), BootTime::NEVER));
        switch.tick(at(3800));
        assert_eq!((switch.goal(), switch.kill_at()), (Goal::Frozen, Some(at(4950))));

        // The next lease thaws it, and is judged afresh.
        switch.order(Order::Run { until: at(9000) }, at(4000));
        assert_eq!((switch.goal(), switch.wake_at()), (Goal::Running, at(8500)));
        switch.rehearsed(at(6000), switch.give_up_rehearsal_at(at(6000)));
        assert_eq!((switch.goal(), switch.kill_at()), (Goal::Frozen, Some(at(8950))));
    }

    #[test]
    fn a_quick_rehearsal_changes_nothing_and_a_slow_one_shortens_no_grace() {
        let mut quick = running_until_5s(0);
        quick.rehearsed(at(2080), at(2085));
        assert_eq!(quick.wake_at(), at(4500));

        let mut slow = running_until_5s(30_000);
        slow.rehearsed(at(2300), at(2300));
        assert_eq!(slow.wake_at(), at(3800));
        slow.order(Order::End, at(3000));
        assert_eq!((slow.wake_at(), slow.rehearse_at()), (at(33_000), BootTime::NEVER));
    }

    #[test]
    fn under_a_quota_a_lucky_rehearsal_is_not_believed_and_a_late_keeper_gets_the_brake() {
        let quota = Quota { cpu: Duration::from_millis(25), period: Duration::from_millis(100) };
        let mut switch = running_until_5s(0).sharing(Some(quota));
        assert_eq!((switch.brake_at(), running_until_5s(0).brake_at()), (Some(at(2150)), None));
        switch.rehearsed(at(2000), at(2010));
        assert_eq!((switch.wake_at(), switch.brake_at()), (at(3240), Some(at(3390))));
        switch.tick(at(3240));
        switch.seen_unable_to_run();
        assert_eq!(switch.brake_at(), None);
    }

    #[test]
    fn a_freeze_that_begins_late_or_will_be_slow_hurries_from_the_start() {
        let mut switch = running_until_5s(0);
        assert!(!switch.must_hurry(at(1000), at(1125)) && switch.must_hurry(at(1000), at(1126)));
        assert!(switch.must_hurry(at(4700), at(4700)));
        switch.rehearsed(at(2000), at(2050));
        assert!(switch.must_hurry(at(3800), at(3800)));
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
