//! When a pod runs, freezes and dies, and what may be answered for it.
//!
//! Unlike a supervised tree, a pod lives again after a resume, and outlives the agent that guards it.
//! So the agent saves a [`Standing`], from which a keeper freezes the pod if the agent fails, and from
//! which the next agent goes on. After each [`PodControl::poll`], the agent does these in order:
//!
//! 1. It freezes and kills what the goal says to.
//! 2. It saves the standing and the worker's place.
//! 3. It thaws what may run, and sends the worker's messages.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::switch::margin;
use crate::base::ids::WorkerId;
use crate::base::refusal::Refusal;
use crate::base::time::BootTime;
use crate::wire::ToWorker;
use crate::worker::{Since, Worker};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// It has run none of its own code, and will not until its gate is opened.
    Gated,
    /// Its processes have this grant. They may be frozen.
    Alive(Since),
    /// A stop has voided that grant, and no resume spares them.
    Doomed,
    /// It has been seen empty while frozen, so whatever starts in it gets nowhere.
    Dead,
}

/// What the agent makes true of the pod's cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Goal {
    /// Killing a pod at its gate would only use up its Job's retries.
    LeaveAlone,
    /// Thawed, with its gate open.
    Run,
    Freeze,
    /// Frozen, and killed whenever it has a process.
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Standing {
    pub stage: Stage,
    /// When its authority ends, while it may be thawed.
    pub runs_until: Option<BootTime>,
}

impl Standing {
    pub const GATED: Self = Self { stage: Stage::Gated, runs_until: None };

    /// For a pod that was running before it was guarded. `since` must have been read from a controller
    /// before the join, or a stop that waits for the entry could be taken for an older one.
    pub fn adopted(since: Since, lease: Duration, now: BootTime) -> Self {
        // Rule 2: the join may be stored although no reply comes, and then its lease is waited out.
        Self { stage: Stage::Alive(since), runs_until: Some(now + lease) }
    }

    pub fn goal(self) -> Goal {
        match self.stage {
            Stage::Gated => Goal::LeaveAlone,
            Stage::Alive(_) if self.runs_until.is_some() => Goal::Run,
            Stage::Alive(_) => Goal::Freeze,
            Stage::Doomed | Stage::Dead => Goal::Kill,
        }
    }

    /// When the agent freezes the pod, unless a lease has come.
    pub fn freeze_at(self, lease: Duration) -> BootTime {
        self.runs_until.map_or(BootTime::NEVER, |until| until.before(margin(lease)))
    }

    /// When the keeper does, since the agent has not.
    pub fn overdue_at(self, lease: Duration) -> BootTime {
        self.runs_until.map_or(BootTime::NEVER, |until| until.before(margin(lease) / 2))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodControl {
    standing: Standing,
    /// The entry whose lease the first standing's deadline is.
    first_entry: WorkerId,
    /// What the view says of the pod, and the generation at which it said so.
    checked: (u64, Result<(), Refusal>),
    /// Since it was last let run.
    seen_frozen: bool,
    /// The lease under which it last asked to be released.
    asked_under: Option<BootTime>,
    is_released: bool,
}

impl PodControl {
    /// An observer's pod stays as if gated, and so is left alone.
    pub fn new(standing: Standing, worker: &mut Worker) -> Self {
        if worker.spec().mode.obeys() {
            worker.set_obeying(false);
        }
        Self {
            standing,
            first_entry: worker.entry(),
            checked: (0, Ok(())),
            seen_frozen: false,
            asked_under: None,
            is_released: false,
        }
    }

    pub fn standing(&self) -> Standing {
        self.standing
    }

    /// What refuses the pod, apart from a lapse.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.checked.1.as_ref().err()
    }

    /// Call it after every message and report, and at [`Standing::freeze_at`].
    pub fn poll(&mut self, worker: &mut Worker, now: BootTime) {
        if worker.is_leaving() || !worker.spec().mode.obeys() {
            return;
        }
        let is_inherited = !worker.has_view() && worker.entry() == self.first_entry;
        let until = if is_inherited { self.standing.runs_until } else { worker.lease_end() };
        let until = until.filter(|until| now < until.before(margin(worker.spec().lease())));
        let Some(present) = worker.present().filter(|_| worker.has_view()) else {
            return self.standing.runs_until = until;
        };
        if self.checked.0 != worker.generation() {
            let since = if let Stage::Alive(since) = self.standing.stage { since } else { present };
            self.checked = (worker.generation(), worker.check_since(since));
        }
        let until = until.filter(|_| self.refusal().is_none());
        let stage = match self.standing.stage {
            Stage::Gated | Stage::Dead if until.is_some() => Stage::Alive(present),
            // Rule 1.
            Stage::Alive(_) if self.refusal().is_some_and(|it| !it.is_held()) => Stage::Doomed,
            same => same,
        };
        let runs_until = until.filter(|_| matches!(stage, Stage::Alive(_)));
        self.standing = Standing { stage, runs_until };
        self.seen_frozen &= runs_until.is_none();
        // Rule 5: only the kernel's word proves a freeze or a kill.
        worker.set_obeying(match stage {
            Stage::Gated | Stage::Dead => true,
            Stage::Alive(_) => self.refusal().is_none() || self.seen_frozen,
            Stage::Doomed => false,
        });
    }

    /// What the kernel said of the cgroup after the present goal had been applied.
    pub fn on_seen(&mut self, is_frozen: bool, is_empty: bool) {
        self.seen_frozen |= is_frozen && self.standing.goal() == Goal::Freeze;
        if is_empty && self.standing.stage == Stage::Doomed {
            self.standing.stage = Stage::Dead;
            // That was about the old grant, and the stop may have been lifted already.
            self.checked.0 = 0;
        }
    }

    /// Whether its gate may be opened. One that was adopted has yet to hear of any stop.
    pub fn may_pass_gate(&self, worker: &Worker) -> bool {
        self.standing.goal() == Goal::Run && worker.has_view()
    }

    /// The kubelet reports that the pod's own code has started. If it has never been let run, then
    /// somebody has tampered with its gate, and nothing that was answered for it holds.
    pub fn on_started(&mut self, worker: &mut Worker) {
        if self.standing.stage == Stage::Gated && worker.spec().mode.obeys() {
            self.standing.stage = Stage::Doomed;
            worker.set_obeying(false);
        }
    }

    /// The cgroup has been removed, which the kernel allows only when it is empty.
    pub fn on_gone(&mut self, worker: &mut Worker) {
        self.standing = Standing { stage: Stage::Dead, runs_until: None };
        worker.leave();
    }

    /// Asks, once for each lease, for the pod to go on unguarded. One that is held or stopped stays so.
    pub fn ask_for_release(&mut self, worker: &mut Worker) {
        if !worker.spec().mode.obeys() {
            worker.leave();
        } else if self.standing.goal() == Goal::Run && self.asked_under != worker.lease_end() {
            self.asked_under = worker.lease_end();
            worker.ask_for_release();
        }
    }

    /// A pod with no work leaves, as any worker may. A frozen one keeps its entry, which will lapse.
    pub fn on_uninstall(&mut self, worker: &mut Worker) {
        match self.standing.stage {
            Stage::Gated | Stage::Dead => worker.leave(),
            Stage::Alive(_) | Stage::Doomed => self.ask_for_release(worker),
        }
    }

    /// In place of [`Worker::on_message`].
    pub fn on_message(&mut self, worker: &mut Worker, message: ToWorker, now: BootTime) {
        if message == (ToWorker::Farewell { entry: worker.entry() }) {
            self.poll(worker, now);
            // Rule 5: if it has answered a pause since it asked, it stays frozen and joins again.
            self.is_released |= self.standing.goal() == Goal::Run;
        }
        worker.on_message(message, now);
    }

    /// Whether the agent has no more to do with the pod.
    pub fn is_over(&self, worker: &Worker) -> bool {
        self.is_released || worker.has_left()
    }
}
