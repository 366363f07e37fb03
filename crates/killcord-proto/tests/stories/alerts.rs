//! Rule 4, for stops that alerts place: one firing makes one record.

use killcord_proto::base::time::WallTime;
use killcord_proto::store::firing::Firing;

use crate::prelude::*;

fn fire(fleet: &mut Fleet, labels: &str, started: u64) -> Outcome {
    let firing = Firing::new(Digest::of(labels), WallTime::from_unix(Duration::from_secs(started)));
    let (kind, id) = (RestrictionKind::Stop, firing.to_string().into());
    fleet
        .command(
            "admin",
            Command::Restrict { kind, target: scope("prod").into(), id, terms: Default::default() },
        )
        .unwrap()
}

#[test]
fn a_firing_whose_start_moves_back_does_not_undo_a_resume_and_a_later_firing_stops_again() {
    let mut fleet = in_slices_of(1, Format::NEWEST, &[]);
    fleet.pass(Duration::from_secs(100));
    assert_eq!(fire(&mut fleet, "runaway", 90), Outcome::Recorded(Epoch(2)));
    fleet.resume(Epoch(2));
    for started in [90, 89, 0] {
        assert_eq!(fire(&mut fleet, "runaway", started), Outcome::Repeated(Epoch(2)));
    }
    assert_eq!(fire(&mut fleet, "another alert", 80), Outcome::Recorded(Epoch(4)));
    assert_eq!(fire(&mut fleet, "runaway", 91), Outcome::Recorded(Epoch(5)));
    assert_eq!(fire(&mut fleet, "runaway", 90), Outcome::Repeated(Epoch(2)));
}

#[test]
fn a_firing_from_a_clock_that_is_ahead_swallows_no_later_one() {
    let mut fleet = Fleet::running(&[]);
    assert_eq!(fire(&mut fleet, "runaway", 9000), Outcome::Recorded(Epoch(2)));
    assert_eq!(fire(&mut fleet, "runaway", 9000), Outcome::Repeated(Epoch(2)));
    fleet.pass(Duration::from_secs(100));
    assert_eq!(fire(&mut fleet, "runaway", 100), Outcome::Recorded(Epoch(3)));
}
