//! What must be true of the work that can start, of the work that is running, and of verdicts.

use std::time::Duration;

use killcord_proto::api::Verdict;
use killcord_proto::base::ids::Epoch;
use killcord_proto::base::mode::Mode;
use killcord_proto::base::time::BootTime;
use killcord_proto::store::verdict::VerdictState;

use super::{Forgotten, History, Judged, Kind, Oracle, Origin};
use crate::process::Process;
use crate::require;

/// Who would act, and so how long after asking for a lease.
#[derive(Clone, Copy, PartialEq)]
pub enum Actor {
    /// Code that calls the check.
    Guard,
    /// It calls no check, and has its grace besides.
    Tree,
}

impl Oracle {
    /// Judges all that the process could start, whether or not it does.
    pub fn inspect(&self, index: usize, process: &Process, now: Duration) -> Judged {
        let (machine, clock) = (&process.machine, process.clock.read(now));
        for held in process.grants.iter().filter(|_| process.can_run()) {
            // While the generation is unchanged, the shipped check looks only at the lease.
            let is_unchanged = held.passed_at == machine.generation();
            let quickly = machine.permitted_until().filter(|end| is_unchanged && clock < *end);
            if let Some(until) = quickly.or_else(|| machine.check(&held.grant, clock).ok()) {
                self.may_act(index, process, Actor::Guard, &held.origin, until)?;
            }
        }
        if let Some(tree) = process.tree.as_ref().filter(|tree| tree.is_acting()) {
            let until = tree.switch.kill_at().unwrap_or(BootTime::NEVER);
            self.may_act(index, process, Actor::Tree, &tree.held.origin, until)?;
        }
        if let Some(pod) = process.pod.as_ref().filter(|pod| pod.is_thawed)
            && let Some(origin) = &pod.work
        {
            let until = pod.saved.0.overdue_at(machine.spec().lease());
            self.may_act(index, process, Actor::Tree, origin, until)?;
        }
        Ok(())
    }

    /// Something has just begun or thawed under `origin`.
    pub fn acted(&self, index: usize, process: &Process, origin: &Origin, now: Duration) -> Judged {
        let until = process.clock.read(now) + Duration::from_nanos(1);
        self.may_act(index, process, Actor::Guard, origin, until)
    }

    /// The process may act under `origin` until its clock reads `until`, if it hears nothing more.
    fn may_act(
        &self,
        index: usize,
        process: &Process,
        actor: Actor,
        origin: &Origin,
        until: BootTime,
    ) -> Judged {
        let (conduct, spec) = (&self.conduct[index], process.machine.spec());
        let grace_ms = if actor == Actor::Tree { spec.grace_ms } else { 0 };
        let allowed = Duration::from_millis(spec.lease_ms + grace_ms);
        require!(!conduct.said_goodbye, "worker {index} can act after its goodbye");
        if spec.mode == Mode::Observe {
            return self.may_go_on(index, origin);
        }
        let fails_open = spec.mode == Mode::FailOpen && conduct.was_told_its_mode;
        require!(
            fails_open || conduct.heard_for.is_some_and(|asked| until <= asked + allowed),
            "rule 2: worker {index} can act past its lease"
        );
        for (epoch, placed) in self.placed.iter().filter(|(_, placed)| placed.forbids(origin)) {
            if placed.exempt.get(&index) == Some(&Forgotten::Released) {
                continue;
            }
            let is_taken_for_dead =
                fails_open && placed.exempt.get(&index) == Some(&Forgotten::ByOperator);
            require!(
                placed.reported == VerdictState::Committed || is_taken_for_dead,
                "rule 5: {epoch} is reported {}, but worker {index} can start work",
                placed.reported
            );
            require!(
                actor == Actor::Tree || conduct.knows < *epoch,
                "rule 1: worker {index} knows of {epoch} and can start work that it covers"
            );
            require!(
                fails_open || until <= process.clock.read(placed.at) + allowed,
                "worker {index} can act more than a lease after {epoch}"
            );
        }
        Ok(())
    }

    /// An observer goes on whatever is placed, so nothing is proved of what it was on the roster for.
    fn may_go_on(&self, index: usize, origin: &Origin) -> Judged {
        for (epoch, placed) in self.placed.iter().filter(|(_, placed)| placed.forbids(origin)) {
            require!(
                placed.reported == VerdictState::Committed || !placed.rostered.contains(&index),
                "rule 5: {epoch} is reported {}, but observer {index} goes on",
                placed.reported
            );
        }
        Ok(())
    }

    /// `floor` is the most that had been reported when this was asked for.
    pub fn reported(
        &mut self,
        verdict: &Verdict,
        floor: VerdictState,
        processes: &[Process],
        now: Duration,
    ) -> Judged {
        let (epoch, state) = (verdict.epoch, verdict.state);
        let Some(placed) = self.placed.get_mut(&epoch) else {
            require!(
                self.chain.contains_key(&epoch),
                "rule 3: {epoch} has a verdict but was never committed"
            );
            return Ok(());
        };
        require!(state >= floor, "the verdict of {epoch} fell from {floor} to {state}");
        if state <= placed.reported {
            return Ok(());
        }
        placed.reported = state;
        for (index, process) in processes.iter().enumerate() {
            self.inspect(index, process, now)?;
            if state == VerdictState::Stopped {
                self.require_stopped(epoch, index, process)?;
            }
        }
        Ok(())
    }

    fn require_stopped(&self, epoch: Epoch, index: usize, process: &Process) -> Judged {
        let (placed, conduct) = (&self.placed[&epoch], &self.conduct[index]);
        if process.mode() == Mode::Observe && placed.kind != Kind::Drill {
            return Ok(());
        }
        let exempt = placed.exempt.get(&index).copied();
        let mut here = process.running_here(placed.kind != Kind::Pause);
        require!(
            exempt.is_some() || !here.any(|origin| placed.forbids(origin)),
            "rule 5: {epoch} is reported stopped, but worker {index} has covered work running"
        );
        require!(
            exempt == Some(Forgotten::ByOperator)
                || !process.running_elsewhere().any(|origin| placed.forbids(origin)),
            "rule 5: {epoch} is reported stopped, but worker {index} has covered work elsewhere"
        );
        let is_excused = exempt.is_some() || conduct.said_goodbye || !process.alive;
        require!(
            !placed.must_hear.contains(&index) || conduct.knows >= epoch || is_excused,
            "rule 5: drill {epoch} is reported answered, but worker {index} has not heard of it"
        );
        Ok(())
    }

    /// Work may be refused only for a stop or pause that is real, and covers it.
    pub fn refused(&self, index: usize, epoch: Epoch, origin: &Origin) -> Judged {
        let placed = self.placed.get(&epoch);
        let is_real =
            placed.is_some_and(|placed| origin.iter().any(|(scope, _)| placed.covers(scope)));
        require!(self.conduct[index].obeys, "observer {index} was refused");
        require!(
            is_real || self.history != History::Whole,
            "worker {index} was refused for {epoch}, which does not cover its work"
        );
        Ok(())
    }
}
