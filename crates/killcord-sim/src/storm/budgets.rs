//! Budgets, and workers that race to spend them, at random.

use killcord_proto::base::amount::Amount;
use killcord_proto::base::budget::{ACTIONS, Budget, Then};
use killcord_proto::base::period::Period;
use killcord_proto::controller::Command;
use killcord_proto::store::rows::Row;
use killcord_sim::oracle::Judged;
use killcord_sim::process::Role;
use killcord_sim::store::ADMIN;
use killcord_sim::{require, scope};

use super::{Step, Storm};

impl Storm<'_> {
    pub(super) fn set_a_budget(&mut self) {
        let (name, on, each) = self.pick(&[
            ("all", "prod", None),
            ("zones", "prod", Some("zone")),
            ("tools", "tools", Some("prod")),
        ]);
        let seconds = self.lease.as_secs() * self.pick(&[1, 3, 3, 180]);
        let budget = Budget {
            name: name.into(),
            scope: scope(on),
            each: each.map(scope),
            limit: Amount::whole(self.pick(&[3, 10, 10, 40, 100])),
            unit: ACTIONS.into(),
            per: Period::Seconds(seconds),
            then: self.pick(&[
                Then::Notify,
                Then::Wait,
                Then::Wait,
                Then::Pause,
                Then::Pause,
                Then::Stop,
            ]),
            at: None,
        };
        self.repeatable(Command::SetBudget { budget: budget.into() });
    }

    pub(super) fn change_a_budget(&mut self) {
        let all = Vec::from_iter(self.world.store.budgets().map(|stored| stored.budget.clone()));
        let Some(budget) = self.random.choice(all) else { return self.set_a_budget() };
        let (name, limit) = (budget.name.clone(), Amount::whole(self.pick(&[3, 10, 40])));
        let child = budget
            .each
            .as_ref()
            .map(|each| scope(if each.as_str() == "zone" { "zone/1" } else { "prod/a" }));
        let command = match self.random.usize(..8) {
            0 | 1 => Command::ResetBudget { name, only: None },
            2 => Command::ResetBudget { name, only: child },
            3 => Command::RemoveBudget { name },
            4 => Command::SetBudget { budget: Budget { limit, ..(*budget).clone() }.into() },
            _ => return self.set_a_budget(),
        };
        self.repeatable(command);
    }

    /// A few actions that end at once, as a loop makes them.
    pub(super) fn spend(&mut self, index: usize) -> Judged {
        let process = &self.world.processes[index];
        if !self.is_stormy() || !process.alive || process.role == Role::Supervisor {
            return Ok(());
        }
        let (can_run, grants) = (process.can_run(), process.grants.len());
        let longest = self.lease / self.pick(&[2, 20, 20, 100]);
        let pause = self.up_to(longest);
        self.after(pause, Step::Spend(index));
        if !can_run || grants == 0 {
            return Ok(());
        }
        let (grant, size) = (self.random.usize(..grants), self.pick(&[1, 1, 1, 1, 3]));
        for _ in 0..self.random.usize(1..5) {
            if self.world.begin_spending(index, grant, size)?.is_ok() {
                self.note(|| format!("worker {index} spends {size} under its grant {grant}"));
                self.world.end_action(index, self.world.processes[index].actions.len() - 1);
            }
        }
        self.world.run_process(index)
    }

    /// Long after the last action, nothing is tied up but what the silent have lost.
    pub(super) fn require_allowances_settled(&self) -> Judged {
        let left = self.world.store.allowances().find(|allowance| !allowance.lost);
        require!(left.is_none(), "long after the faults, {left:?} is still given out");
        let window_has_passed = |row: &Row| match row {
            Row::Budget(it) => (0..self.world.controllers.len())
                .any(|index| self.world.time_at(index).wall > it.window_end().after(self.lease)),
            _ => false,
        };
        require!(!self.world.store.rows.values().any(window_has_passed), "a window has not turned");
        Ok(())
    }

    pub(super) fn remove_budgets(&mut self) {
        for name in Vec::from_iter(self.world.store.budgets().map(|it| it.budget.name.clone())) {
            self.send_command(*ADMIN, Command::RemoveBudget { name });
        }
    }
}
