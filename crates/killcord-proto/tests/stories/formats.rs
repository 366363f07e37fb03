//! Controllers and workers of different releases.

use killcord_proto::base::format::{Format, Understands};
use killcord_proto::base::ids::LedgerId;
use killcord_proto::base::role;
use killcord_proto::controller::{Controller, Output, Request, RequestId};
use killcord_proto::store::record::{self, Author, Record};
use killcord_proto::store::rows::{Change, Identity, Key, Row, Write};
use killcord_proto::store::verdict::StoredVerdict;

use crate::prelude::*;

const UPGRADE: Command = Command::Upgrade { to: Format::NEWEST };

fn at_first_format() -> Fleet {
    let mut fleet = Fleet::on(Fleet::config(), genesis(Format::FIRST, 0));
    fleet.join(Fleet::spec("a"));
    fleet
}

fn format(fleet: &Fleet) -> Format {
    fleet.world.store.head.format
}

fn understanding(kinds: &[RestrictionKind]) -> Start {
    Start { understands: Understands::of(kinds), ..Fleet::spec("old").into() }
}

#[test]
fn what_needs_a_newer_format_is_refused_with_advice_until_an_admin_upgrades() {
    let mut fleet = at_first_format();
    let refusal = fleet.controller(0).state().require_format(Format::NEWEST).unwrap_err();
    assert!(refusal.message.contains("`killcord upgrade`"));
    fleet.create_token("limited", role::Role::Admin, &["prod"]);
    assert_eq!(fleet.command("limited", UPGRADE).unwrap_err().code, Code::Forbidden);
    fleet.record(UPGRADE);
    assert_eq!(fleet.controller(0).state().require_format(Format::NEWEST), Ok(()));
}

#[test]
fn an_upgrade_holds_nobody_and_stops_are_still_pushed() {
    let mut fleet = at_first_format();
    fleet.record(UPGRADE);
    assert_eq!((format(&fleet), fleet.check("a")), (Format::NEWEST, Ok(())));
    let stop = fleet.stop("prod");
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
}

#[test]
fn an_upgrade_may_be_repeated_and_goes_neither_back_nor_past_the_newest() {
    let mut fleet = Fleet::running(&[]);
    assert_eq!(fleet.command("admin", UPGRADE), Ok(Outcome::Current));
    for to in [Format::FIRST, Format(Format::NEWEST.0 + 1)] {
        assert_eq!(
            fleet.command("admin", Command::Upgrade { to }).unwrap_err().code,
            Code::Invalid
        );
    }
}

#[test]
fn a_recovery_and_a_restore_keep_the_format() {
    let (mut recovered, mut restored) = (at_first_format(), at_first_format());
    recovered.recover(true).unwrap();
    let backup = restored.world.store.head.revision;
    restored.record(UPGRADE);
    restored.world.restore(backup, LedgerId([9; 16])).unwrap();
    assert_eq!([format(&recovered), format(&restored)], [Format::FIRST; 2]);
}

#[test]
fn a_controller_that_is_given_a_write_it_cannot_trust_gives_no_lease_writes_nothing_and_says_why() {
    let mut fleet = at_first_format();
    let stop = fleet.stop("tools");
    let (healthy, now) = (fleet.controller(0).clone(), fleet.world.time_at(0));
    let (state, tip) = (healthy.state(), healthy.state().ledger.tip());
    let record =
        |epoch, previous, event| Record::new(epoch, previous, now.wall, event, Author::default());
    let put = |record: Record| Change::Put(Row::Record(record.into()));
    let drill = || record::Event::Drill { scope: scope("prod") };
    let (next, newer) = (stop.next(), Format(Format::NEWEST.0 + 1));
    let verdict = |epoch, waiting: u64| {
        let waiting = (0..waiting).map(killcord_proto::base::ids::Serial).collect();
        Change::Put(Row::Verdict(StoredVerdict { epoch, waiting, ..Default::default() }.into()))
    };
    let edited = Record { author: Author::controller("edited"), ..record(next, tip.hash, drill()) };
    let too_new = record(next, tip.hash, record::Event::Upgrade { format: Format::NEWEST });
    let cases = [
        (put(edited), "hash chain"),
        (put(record(next, Digest::ZERO, drill())), "hash chain"),
        (put(record(stop, tip.hash, drill())), "hash chain"),
        (put(too_new), "not of format 1"),
        (
            Change::Put(Row::Identity(
                Identity { format: newer, ..(*state.identity).clone() }.into(),
            )),
            "has format 3",
        ),
        (Change::Delete(Key::Record(stop)), "deletes"),
        (verdict(stop, 1), "verdict"),
        (verdict(next, 0), "verdict"),
    ];
    for (change, why) in cases {
        let mut controller = healthy.clone();
        // The first change is sound, and must not be applied either.
        let changes = vec![Change::Put(Row::Goodbye(fleet.worker("a").entry())), change];
        controller.on_committed(&Write { revision: state.revision.next(), changes }, now);
        assert_eq!(controller.state(), state);
        assert!(controller.unavailable_reason().unwrap().message.contains(why), "{why}");
        assert!(matches!(controller.poll(now), Some(Output::Damaged(_))));
        serves_nobody(controller, &mut fleet);
    }
}

fn serves_nobody(mut controller: Controller, fleet: &mut Fleet) {
    let mut now = fleet.world.time_at(0);
    let Some(Event::ToController(_, renewal)) =
        fleet.delivered.iter().find(|it| is_renewal(it)).cloned()
    else {
        panic!()
    };
    let (credential, connection) =
        (Digest::of("admin"), killcord_proto::controller::ConnectionId::new(99));
    let command = fleet.restriction(RestrictionKind::Stop, "prod");
    controller.on_connected(connection, credential, now.boot);
    controller.on_message(connection, renewal, now.boot);
    controller.on_command(
        RequestId(99),
        Request { credential, from: "".into(), reason: "".into(), command },
        now.boot,
    );
    let mut refusals = 0;
    for _ in 0..3 {
        while let Some(output) = controller.poll(now) {
            match output {
                Output::Barrier(id) => {
                    controller.on_barrier_ended(id, Ok(controller.state().revision), now)
                }
                Output::Send(_, ToWorker::Refused { .. }) | Output::Respond(_, Err(_)) => {
                    refusals += 1
                }
                Output::Close(_) => {}
                other => panic!("{other:?}"),
            }
        }
        now.boot = now.boot + LEASE;
    }
    assert_eq!(refusals, 2);
}

#[test]
fn a_worker_that_cannot_understand_a_pause_gets_no_lease_under_it_and_stays_unconfirmed() {
    let mut fleet = Fleet::running(&["a"]);
    fleet.join(understanding(&[RestrictionKind::Stop]));
    fleet.pause("elsewhere");
    fleet.pass(2 * LEASE);
    assert_eq!(fleet.check("old"), Ok(()));

    let pause = fleet.pause("prod");
    let renewals = count(&mut fleet, is_renewal, |fleet| fleet.pass(2 * LEASE));
    assert!(is_lapsed(fleet.check("old")) && renewals <= 20);
    assert!(fleet.worker("old").unavailable_reason().unwrap().message.contains("newer guard"));
    assert_eq!(
        ["a", "old"].map(|name| fleet.state_of(name, pause)),
        [WorkerState::Stopped, WorkerState::Lapsed]
    );

    fleet.resume(pause);
    fleet.pass(LEASE);
    assert_eq!(fleet.check("old"), Ok(()));
}

#[test]
fn a_worker_that_cannot_understand_a_stop_gets_no_lease_even_after_the_resume() {
    let mut fleet = Fleet::running(&[]);
    fleet.join(understanding(&[]));
    let stop = fleet.stop("prod");
    fleet.resume(stop);
    fleet.pass(2 * LEASE);
    assert_eq!((fleet.has_lease("old"), fleet.state_of("old", stop)), (false, WorkerState::Lapsed));
}

#[test]
fn an_answer_proves_only_what_its_worker_understands() {
    let mut fleet = Fleet::running(&[]);
    fleet.join(understanding(&[RestrictionKind::Stop]));
    let (stop, pause) = (fleet.stop("tools"), fleet.pause("prod"));
    let is_answer = |it: &&Event| matches!(it, Event::ToController(_, ToController::Answer { .. }));
    let mut boast = fleet.delivered.iter().find(is_answer).cloned().unwrap();
    let Event::ToController(_, ToController::Answer { answer, .. }) = &mut boast else { panic!() };
    (answer.tip, answer.applied) = (fleet.controller(0).state().ledger.tip(), pause);
    fleet.deliver(vec![boast]);
    assert_eq!(
        [stop, pause].map(|epoch| fleet.verdict(epoch)),
        [VerdictState::Stopped, VerdictState::Committed]
    );
}
