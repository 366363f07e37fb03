//! Each test is one promise of `docs/guarantees.md`, told as a sequence of events on the shipped
//! machines. The simulator's oracle judges every step besides.

mod activity;
mod alerts;
mod archives;
mod budgets;
mod connections;
mod deadlines;
mod floods;
mod formats;
mod gateways;
mod issuers;
mod late_proofs;
mod long_views;
mod lost_history;
mod modes;
mod names;
mod notes;
mod notifications;
mod pauses;
mod people;
mod pods;
mod promptness;
mod roster;
mod rule_1_grants;
mod rule_2_leases;
mod rule_3_durability;
mod rule_4_duplicates;
mod rule_5_proof;
mod tokens;
mod trees;
mod used_scopes;
mod vectors;

mod prelude {
    pub use std::sync::Arc;
    pub use std::time::Duration;

    pub use killcord_proto::base::format::Format;
    pub use killcord_proto::base::ids::{Digest, Epoch};
    pub use killcord_proto::base::mode::Mode;
    pub use killcord_proto::base::problem::Code;
    pub use killcord_proto::base::refusal::{GrantError, Refusal};
    pub use killcord_proto::base::restriction::RestrictionKind;
    pub use killcord_proto::base::spec::Spec;
    pub use killcord_proto::controller::{Command, Config, NewToken, Outcome, Target, Terms};
    pub use killcord_proto::store::roster::Presence;
    pub use killcord_proto::store::rows::{Key, Row, Write};
    pub use killcord_proto::store::verdict::{VerdictState, WorkerState};
    pub use killcord_proto::wire::{ToController, ToWorker};
    pub use killcord_proto::worker::Worker;
    pub use killcord_sim::event::{Event, Party};
    pub use killcord_sim::process::{Clock, Role, Start};
    pub use killcord_sim::store::genesis;
    pub use killcord_sim::{Fleet, scope};

    pub const LEASE: Duration = Fleet::LEASE;
    /// Far shorter than any timer that a story does not mean to run into.
    pub const MOMENT: Duration = Duration::from_millis(1);

    pub fn is_stopped(checked: Result<(), Refusal>) -> bool {
        matches!(checked, Err(Refusal::Stopped { .. }))
    }

    pub fn is_lapsed(checked: Result<(), Refusal>) -> bool {
        matches!(checked, Err(Refusal::Lapsed { .. }))
    }

    pub fn with_secret(secret: &str, spec: Spec) -> Start {
        Start { secret: Digest::of(secret), ..spec.into() }
    }

    /// Why the worker's last renewal was refused.
    pub fn refusal_of(fleet: &Fleet, name: &str) -> Option<Code> {
        fleet.worker(name).unavailable_reason().map(|problem| problem.code)
    }

    pub fn presence(fleet: &Fleet, name: &str) -> Option<Presence> {
        fleet.entry(name).map(|entry| entry.presence)
    }

    pub fn is_push(event: &Event) -> bool {
        matches!(event, Event::ToWorker(_, ToWorker::Push { .. }))
    }

    pub fn is_renewal(event: &Event) -> bool {
        matches!(event, Event::ToController(_, ToController::Renew(_)))
    }

    pub fn is_answer(event: &Event) -> bool {
        matches!(event, Event::ToController(_, ToController::Answer { .. }))
    }

    pub fn is_barrier(event: &Event) -> bool {
        matches!(event, Event::Barrier(..))
    }

    pub fn is_write(event: &Event) -> bool {
        matches!(event, Event::Write(..))
    }

    /// A ledger of that format, on which a few records fill a frame, an archive or a write.
    pub fn in_slices_of(slice: usize, format: Format, names: &[&str]) -> Fleet {
        let mut fleet = Fleet::on(Config { slice, ..Fleet::config() }, genesis(format, 0));
        names.iter().for_each(|name| fleet.join(Fleet::spec(name)));
        fleet
    }

    pub fn stop_tools(fleet: &mut Fleet, count: usize) -> Vec<Epoch> {
        (0..count).map(|number| fleet.stop(&format!("tools/{number}"))).collect()
    }

    /// The writes that are sent while `story` runs.
    pub fn writes(fleet: &mut Fleet, story: impl FnOnce(&mut Fleet)) -> Vec<Arc<Write>> {
        let before = fleet.delivered.len();
        story(fleet);
        let events = fleet.delivered[before..].iter();
        events
            .filter_map(
                |it| if let Event::Write(_, _, write) = it { Some(write.clone()) } else { None },
            )
            .collect()
    }

    /// How many such events are delivered while `story` runs.
    pub fn count(
        fleet: &mut Fleet,
        such: fn(&Event) -> bool,
        story: impl FnOnce(&mut Fleet),
    ) -> usize {
        let before = fleet.delivered.len();
        story(fleet);
        fleet.delivered[before..].iter().filter(|event| such(event)).count()
    }
}
