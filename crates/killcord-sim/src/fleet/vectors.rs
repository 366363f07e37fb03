//! Writes down what each worker of a story is told and what it then decides, so that a guard in
//! another language can be taken through the same. `docs/wire.md` describes the steps.

use std::cell::RefCell;
use std::collections::BTreeMap;

use killcord_proto::base::refusal::Refusal;
use killcord_proto::base::ticket;
use killcord_proto::wire::ToController;
use serde_json::{Value, json};

use super::Fleet;
use crate::event::{Event, Party};
use crate::process::Held;

thread_local! {
    /// By process. It is kept out of the world, which the model check copies and hashes.
    static STEPS: RefCell<Option<BTreeMap<usize, Vec<Value>>>> = const { RefCell::new(None) };
}

/// Gives the steps of each worker in the story.
pub fn record(story: fn()) -> Vec<Vec<Value>> {
    STEPS.set(Some(BTreeMap::new()));
    story();
    STEPS.take().into_iter().flat_map(BTreeMap::into_values).collect()
}

fn outcome(checked: Result<impl Sized, Refusal>) -> &'static str {
    match checked {
        Ok(_) => "passes",
        Err(refusal) if refusal.is_held() => "held",
        Err(_) => "refused",
    }
}

impl Fleet {
    fn note(&self, index: usize, step: impl FnOnce() -> Value) {
        STEPS.with_borrow_mut(|all| {
            let Some(all) = all else { return };
            let (process, mut step) = (&self.world.processes[index], step());
            let steps = all.entry(index).or_insert_with(|| {
                vec![json!({"join": process.machine.spec(), "entry": process.machine.entry()})]
            });
            step["at_ms"] = (self.world.now.as_millis() as u64).into();
            if steps.last() != Some(&step) {
                steps.push(step);
            }
        });
    }

    pub(super) fn note_sent(&self, event: &Event) {
        if let (Event::ToController(_, ToController::Renew(renewal)), Party::Process(index)) =
            (event, event.route().0)
        {
            self.note(index, || json!({"renew": renewal.number}));
        }
    }

    pub(super) fn note_delivered(&self, event: &Event) {
        if let (Event::ToWorker(_, frame), Party::Process(index)) = (event, event.route().1) {
            self.note(index, || json!({"receive": frame}));
            self.note_decisions(index);
        }
    }

    pub(super) fn note_taken(&self, index: usize, mut how: Value, taken: Option<&Held>) {
        how["gives"] = taken.map(|held| ticket::encode(&held.grant)).into();
        self.note(index, || how);
    }

    pub(super) fn note_decisions(&self, index: usize) {
        let process = &self.world.processes[index];
        let (worker, now) = (&process.machine, process.clock.read(self.world.now));
        if process.grants.is_empty() {
            return;
        }
        self.note(index, || {
            let checks = process.grants.iter().map(|Held { grant, .. }| {
                (ticket::encode(grant), outcome(worker.check(grant, now)))
            });
            let running = process.actions.iter().map(|it| ticket::encode(&it.held.grant));
            let answer =
                worker.answer().map(|it| json!({"applied": it.applied, "draining": it.draining}));
            json!({"check": BTreeMap::from_iter(checks), "running": Vec::from_iter(running), "answer": answer})
        });
    }
}
