//! The supervisor's side: which order the keeper gets, and what the keeper's reports prove.
//!
//! Once told to run, a tree calls no check. So by rule 5 the worker answers no stop or pause that
//! covers it until it has been seen frozen or empty.

use super::switch::Order;
use crate::base::refusal::Refusal;
use crate::base::time::BootTime;
use crate::worker::{ActionId, ActionKind, Worker};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TreeControl {
    /// Stands for the tree.
    action: ActionId,
    last_order: Option<Order>,
    /// Orders are numbered from 1, and a report names the last that the keeper had taken.
    orders_given: u64,
    /// The number of the last order to run. A freeze seen before it proves nothing.
    last_run: u64,
    /// The user has suspended the job, so the tree stays frozen although it may run.
    suspended: bool,
    /// The renewal to wait for after a suspension: a stop may have come meanwhile, and be unread.
    thaw_after: u64,
}

impl TreeControl {
    pub fn new(action: ActionId) -> Self {
        Self {
            action,
            last_order: None,
            orders_given: 0,
            last_run: 0,
            suspended: false,
            thaw_after: 0,
        }
    }

    pub fn last_order(&self) -> Option<Order> {
        self.last_order
    }

    /// The next order and its number, if it differs from the last.
    pub fn poll(&mut self, worker: &mut Worker, now: BootTime) -> Option<(u64, Order)> {
        let order = self.wanted(worker, now);
        if self.last_order == Some(order) {
            return None;
        }
        self.last_order = Some(order);
        self.orders_given += 1;
        if matches!(order, Order::Run { .. }) {
            self.last_run = self.orders_given;
            worker.set_action_kind(self.action, ActionKind::RunningTree);
        }
        Some((self.orders_given, order))
    }

    fn wanted(&self, worker: &Worker, now: BootTime) -> Order {
        let grant = worker.grant_of(self.action);
        let allows_grace = || worker.view().is_ok_and(|view| !view.skips_grace(grant));
        match worker.check(grant, now) {
            Ok(_) if self.suspended => Order::Freeze,
            Ok(until) if until != BootTime::NEVER && !worker.has_been_served(self.thaw_after) => {
                Order::Freeze
            }
            Ok(until) => Order::Run { until },
            Err(refusal) if refusal.is_held() => Order::Freeze,
            Err(Refusal::Stopped { .. }) if allows_grace() => Order::End,
            Err(_) => Order::Kill,
        }
    }

    /// An order to kill the tree, for its user's sake and whatever the ledger says.
    pub fn kill(&mut self) -> (u64, Order) {
        self.orders_given += 1;
        (self.orders_given, Order::Kill)
    }

    /// The keeper saw the tree frozen as of that order. Returns whether it is still known to be.
    pub fn on_frozen(&self, worker: &mut Worker, as_of_order: u64) -> bool {
        // Before any order, the tree has merely not been started.
        if as_of_order == 0 || as_of_order < self.last_run {
            return false;
        }
        worker.set_action_kind(self.action, ActionKind::Frozen);
        true
    }

    /// The tree has been seen empty, so its guards have ended too. The caller then ends the action.
    pub fn on_empty(self, worker: &mut Worker) {
        worker.on_all_nested_guards_exited();
    }

    pub fn on_suspended(&mut self) {
        self.suspended = true;
    }

    pub fn on_continued(&mut self, worker: &mut Worker) {
        self.suspended = false;
        self.thaw_after = worker.renew_now();
    }
}
