//! No more than the limit begin in a window, and a budget trips only when it is truly spent.

use killcord_proto::api::{BudgetQuery, BudgetStatus};
use killcord_proto::base::amount::Amount;
use killcord_proto::base::budget::{ACTIONS, Budget, Place, Shortage, Spend, Then};
use killcord_proto::base::format::Understands;
use killcord_proto::base::role::Role as TokenRole;
use killcord_proto::store::budgets::Warning;
use killcord_proto::store::record::Event as Recorded;
use killcord_proto::worker::{ActionId, Call, Reservation};

use crate::prelude::*;

const MINUTE: Duration = Duration::from_secs(60);

/// On `prod`, for a minute at a time.
pub fn terms(limit: u64, then: Then) -> Budget {
    Budget {
        name: "b".into(),
        scope: scope("prod"),
        each: None,
        limit: Amount::whole(limit),
        unit: ACTIONS.into(),
        per: "1m".parse().unwrap(),
        then,
        at: None,
    }
}

pub fn set(fleet: &mut Fleet, budget: Budget) -> Epoch {
    fleet.record(Command::SetBudget { budget: budget.into() })
}

fn under(limit: u64, then: Then, names: &[&str]) -> Fleet {
    let mut fleet = Fleet::running(names);
    set(&mut fleet, terms(limit, then));
    fleet
}

fn reset(fleet: &mut Fleet, only: Option<&str>) {
    fleet.record(Command::ResetBudget { name: "b".into(), only: only.map(scope) });
}

/// Begins and ends one action, waiting only for an allowance that is on its way.
fn spend_one(fleet: &mut Fleet, name: &str) -> Result<(), Refusal> {
    for _ in 0..100 {
        let begun = fleet.begin(name);
        fleet.act(name, |_| ());
        match begun {
            Ok(()) => {
                fleet.end(name);
                return Ok(());
            }
            Err(refusal) if refusal.is_brief() => fleet.pass(Duration::from_millis(5)),
            Err(refusal) => return Err(refusal),
        }
    }
    fleet.begin(name)
}

/// Returns how many of them began.
pub fn spend(fleet: &mut Fleet, name: &str, most: usize) -> usize {
    (0..most).take_while(|_| spend_one(fleet, name).is_ok()).count()
}

fn shortage(refused: Result<(), Refusal>) -> Option<Shortage> {
    if let Err(Refusal::Budget { shortage, .. }) = refused { shortage } else { None }
}

fn status(fleet: &Fleet) -> BudgetStatus {
    fleet.read("admin", |it| it.budgets(&BudgetQuery::default())).unwrap().remove(0)
}

fn trips(fleet: &Fleet) -> Vec<(Epoch, String)> {
    let by_budget = fleet.world.store.records().filter(|it| it.author.budgets_name().is_some());
    by_budget.filter_map(|it| Some((it.epoch, it.restriction()?.1.scope.to_string()))).collect()
}

fn warnings(fleet: &Fleet) -> Vec<Warning> {
    let warning = |event| {
        if let Recorded::BudgetWarning { warning, .. } = event { Some(warning) } else { None }
    };
    fleet.world.store.records().filter_map(|record| warning(record.event)).collect()
}

fn pass_until(fleet: &mut Fleet, time: Duration) {
    fleet.pass(time - fleet.world.now);
}

fn is_statement(event: &Event) -> bool {
    matches!(event, Event::ToController(_, ToController::Statement { .. }))
}

#[test]
fn exactly_the_limit_begin_since_an_idle_workers_allowance_is_asked_back() {
    let mut fleet = under(200, Then::Wait, &["a", "b"]);
    assert_eq!(spend(&mut fleet, "a", 30), 30);
    assert!(status(&fleet).counts[0].given_out > 1.0);
    assert_eq!(spend(&mut fleet, "b", 500), 170);
    assert_eq!(shortage(spend_one(&mut fleet, "a")), Some(Shortage::Spent));
    assert_eq!((fleet.check("a"), trips(&fleet)), (Ok(()), vec![]));
    assert_eq!(warnings(&fleet), [Warning::NearlySpent, Warning::Spent]);
    pass_until(&mut fleet, MINUTE);
    assert_eq!(spend(&mut fleet, "a", 500), 200);
}

#[test]
fn allowances_start_small_and_grow_so_that_most_actions_stay_local() {
    let mut fleet = under(1_000_000, Then::Wait, &["a"]);
    spend(&mut fleet, "a", 1);
    assert_eq!(status(&fleet).counts[0].given_out, 0.0);
    assert!(count(&mut fleet, is_statement, |fleet| _ = spend(fleet, "a", 2000)) < 20);
    fleet.pass(2 * LEASE);
    let count = &status(&fleet).counts[0];
    assert_eq!((count.spent, count.given_out, count.lost), (2001.0, 0.0, 0.0));
}

#[test]
fn a_trip_pauses_only_its_child_once_a_window_and_the_resume_grants_nothing() {
    let mut fleet = Fleet::running(&["a", "b"]);
    set(&mut fleet, Budget { each: Some(scope("prod")), ..terms(5, Then::Pause) });
    assert_eq!(spend(&mut fleet, "a", 5), 5);
    fleet.pass(LEASE);
    assert_eq!(trips(&fleet), [], "nothing further was asked for");
    assert!(matches!(spend_one(&mut fleet, "a"), Err(Refusal::Paused { .. })));
    assert_eq!(spend(&mut fleet, "b", 5), 5);
    let [(pause, on)] = &trips(&fleet)[..] else { panic!() };
    assert_eq!((on.as_str(), fleet.verdict(*pause)), ("prod/a", VerdictState::Stopped));

    let resumed = fleet.command("admin", Command::Resume { epochs: vec![*pause] });
    assert!(
        matches!(resumed, Ok(Outcome::Resumed(it)) if it.warnings[0].contains("grants nothing more"))
    );
    fleet.pass(LEASE);
    assert_eq!(shortage(spend_one(&mut fleet, "a")), Some(Shortage::Spent));
    assert_eq!(trips(&fleet).len(), 1);
    reset(&mut fleet, Some("prod/a"));
    assert_eq!(status(&fleet).counts.iter().map(|it| it.spent).collect::<Vec<_>>(), [5.0, 0.0]);
    assert_eq!((spend(&mut fleet, "a", 9), trips(&fleet).len()), (5, 2));
}

#[test]
fn a_dead_workers_allowance_is_not_given_again_and_trips_nothing() {
    let mut fleet = under(100, Then::Stop, &["a", "b"]);
    spend(&mut fleet, "a", 20);
    fleet.crash("a");
    fleet.pass(2 * LEASE);
    let count = status(&fleet).counts.remove(0);
    assert!(count.lost > 0.0 && count.spent + count.lost >= 20.0);
    assert_eq!(spend(&mut fleet, "b", 100) as f64, 100.0 - count.spent - count.lost);
    assert_eq!(shortage(spend_one(&mut fleet, "b")), Some(Shortage::TiedUp));
    assert!(trips(&fleet).is_empty() && warnings(&fleet).contains(&Warning::TiedUp));
    pass_until(&mut fleet, MINUTE);
    assert_eq!(spend(&mut fleet, "b", 100), 100);
}

#[test]
fn a_worker_that_returns_gives_back_what_was_counted_as_lost() {
    let mut fleet = under(100, Then::Wait, &["a", "b"]);
    spend(&mut fleet, "a", 20);
    fleet.cut_off("a");
    let spent = 20 + spend(&mut fleet, "a", 1);
    fleet.pass(3 * LEASE);
    fleet.reconnect("a");
    fleet.pass(LEASE);
    assert_eq!(spend(&mut fleet, "b", 100), 100 - spent);
}

#[test]
fn an_old_windows_allowance_counts_against_the_new_until_its_lease_is_waited_out() {
    let mut fleet = under(100, Then::Stop, &["a", "b"]);
    pass_until(&mut fleet, MINUTE - LEASE / 5);
    spend(&mut fleet, "a", 20);
    fleet.cut_off("a");
    let held = status(&fleet).counts[0].given_out as usize;
    pass_until(&mut fleet, MINUTE);
    assert!(held > 0 && fleet.has_lease("a") && fleet.begin("a").is_err());
    assert_eq!(spend(&mut fleet, "b", 100), 100 - held);
    fleet.pass(2 * LEASE);
    assert_eq!((spend(&mut fleet, "b", held), trips(&fleet)), (held, vec![]));
}

#[test]
fn what_is_reported_after_its_window_trips_nothing_in_the_next() {
    let mut fleet = under(100, Then::Stop, &["a"]);
    pass_until(&mut fleet, MINUTE - LEASE / 10);
    spend(&mut fleet, "a", 20);
    fleet.hold_back(is_statement);
    (0..3).for_each(|_| fleet.begin("a").unwrap());
    pass_until(&mut fleet, MINUTE + MOMENT);
    fleet.release();
    assert_eq!((spend(&mut fleet, "a", 100), trips(&fleet)), (100, vec![]));
}

#[test]
fn a_statement_takes_effect_once_whichever_controllers_it_reaches() {
    let mut fleet = under(50, Then::Wait, &["a"]);
    spend(&mut fleet, "a", 20);
    let sent = Vec::from_iter(fleet.delivered.iter().filter(|it| is_statement(it)).cloned());
    fleet.deliver(sent);
    fleet.hold_back(|it| matches!(it, Event::ToWorker(_, ToWorker::Allowances { .. })));
    fleet.pass(LEASE / 4);
    assert!(!fleet.take_held_back().is_empty());
    fleet.crash_controller(0);
    fleet.start_controller(0);
    fleet.pass(LEASE / 2);
    assert_eq!(spend(&mut fleet, "a", 50), 30);
}

fn is_reply_to_a(event: &Event) -> bool {
    matches!(event, Event::ToWorker(link, ToWorker::Allowances { .. }) if link.process == 0)
}

#[test]
fn what_is_given_back_is_gone_before_the_reply_says_so() {
    let mut fleet = under(100, Then::Wait, &["a", "b"]);
    spend(&mut fleet, "a", 20);
    fleet.hold_back(is_reply_to_a);
    assert_eq!(spend(&mut fleet, "b", 100), 80);
    assert!(fleet.begin("a").is_err());
}

#[test]
fn an_allowance_that_arrives_after_its_lease_cannot_be_spent() {
    let mut fleet = under(100, Then::Wait, &["a"]);
    fleet.hold_back(is_reply_to_a);
    assert!(spend_one(&mut fleet, "a").is_err());
    fleet.pass(LEASE);
    fleet.release();
    assert!(fleet.has_lease("a") && fleet.begin("a").is_err());
}

#[test]
fn nothing_is_given_before_it_is_stored() {
    let mut fleet = under(5, Then::Wait, &["a"]);
    fleet.hold_back(is_write);
    assert!(spend_one(&mut fleet, "a").is_err());
    fleet.release();
    assert_eq!(fleet.begin("a"), Ok(()));
}

#[test]
fn a_goodbye_gives_back_what_is_unspent() {
    let mut fleet = under(100, Then::Wait, &["a", "b"]);
    spend(&mut fleet, "a", 20);
    fleet.act("a", Worker::leave);
    assert!(fleet.worker("a").has_left());
    assert_eq!(spend(&mut fleet, "b", 100), 80);
    assert_eq!(
        fleet.world.store.rows.keys().filter(|it| matches!(it, Key::Statement(_))).count(),
        1
    );
}

#[test]
fn a_lower_limit_keeps_the_count_and_binds_from_its_verdict() {
    let mut fleet = under(1000, Then::Wait, &["a"]);
    spend(&mut fleet, "a", 40);
    let lowered = set(&mut fleet, terms(42, Then::Wait));
    assert_eq!((fleet.verdict(lowered), spend(&mut fleet, "a", 40)), (VerdictState::Stopped, 2));
    let again = Command::SetBudget { budget: terms(42, Then::Wait).into() };
    assert_eq!(fleet.command("admin", again), Ok(Outcome::Repeated(lowered)));
    fleet.record(Command::RemoveBudget { name: "b".into() });
    assert_eq!(spend(&mut fleet, "a", 40), 40);
    assert!(!fleet.world.store.rows.keys().any(|it| matches!(it, Key::Account(_))));
}

#[test]
fn the_verdict_waits_for_those_who_can_be_bound_and_the_others_are_named() {
    let mut fleet = Fleet::running(&["a", "cut"]);
    fleet.join(Start { role: Role::Supervisor, ..Fleet::spec("tree").into() });
    fleet.join(Start { understands: Understands::default(), ..Fleet::spec("old").into() });
    fleet.join(Spec { mode: Mode::Observe, ..Fleet::spec("observer") });
    fleet.join(Spec { mode: Mode::FailOpen, ..Fleet::spec("open") });
    fleet.cut_off("cut");
    let epoch = set(&mut fleet, terms(1, Then::Wait));
    assert_eq!(
        (fleet.verdict(epoch), fleet.report(epoch).counts.total()),
        (VerdictState::Committed, 3)
    );
    let named = Vec::from_iter(status(&fleet).unbound.into_iter().map(|it| it.name));
    assert_eq!(named, ["tree", "old", "observer", "open"]);
    assert_eq!(
        ["old", "observer", "open", "a"].map(|name| spend(&mut fleet, name, 3)),
        [3, 3, 1, 0]
    );
    fleet.cut_off("open");
    fleet.pass(2 * LEASE);
    assert_eq!((fleet.verdict(epoch), spend(&mut fleet, "open", 3)), (VerdictState::Fenced, 3));
}

#[test]
fn a_budget_that_notifies_limits_nothing() {
    let mut fleet = under(10, Then::Notify, &["a"]);
    assert!((0..25).all(|_| fleet.begin("a").is_ok()));
    fleet.pass(LEASE);
    assert_eq!(
        (status(&fleet).counts[0].spent, warnings(&fleet)),
        (25.0, vec![Warning::NearlySpent, Warning::Spent])
    );
}

#[test]
fn only_an_operator_that_could_place_its_trips_may_change_a_budget() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token("stopper", TokenRole::Stopper, &[]);
    fleet.create_token("narrow", TokenRole::Operator, &["prod"]);
    let mut try_as = |secret, budget: Budget| {
        fleet
            .command(secret, Command::SetBudget { budget: budget.into() })
            .map_err(|it| it.code)
            .err()
    };
    let wide = Budget { each: Some(scope("tenants")), ..terms(1, Then::Stop) };
    assert_eq!(try_as("stopper", terms(1, Then::Stop)), Some(Code::Forbidden));
    assert_eq!(try_as("narrow", wide.clone()), Some(Code::Forbidden));
    assert_eq!(try_as("admin", wide), None);
    assert_eq!(
        try_as("narrow", terms(1, Then::Stop)),
        Some(Code::Forbidden),
        "it would replace that one"
    );
}

#[test]
fn after_a_recovery_a_budget_is_held_through_every_window_until_it_is_reset() {
    let mut fleet = under(5, Then::Stop, &["a"]);
    let Ok(Outcome::Recorded(stop)) = fleet.recover(true) else { panic!() };
    fleet.resume(stop);
    fleet.pass(MINUTE + LEASE);
    fleet.take_grant("a");
    assert_eq!(shortage(spend_one(&mut fleet, "a")), Some(Shortage::LostHistory));
    reset(&mut fleet, None);
    assert_eq!(spend(&mut fleet, "a", 5), 5);
}

#[test]
fn a_store_that_has_lost_only_spending_is_noticed_too() {
    let mut fleet = under(50, Then::Wait, &["a"]);
    let before = fleet.world.store.clone();
    spend(&mut fleet, "a", 20);
    fleet.crash_controller(0);
    fleet.world.store = before;
    fleet.world.oracle.history_lost(&fleet.world.store);
    fleet.start_controller(0);
    fleet.pass(2 * LEASE);
    assert_eq!(shortage(spend_one(&mut fleet, "a")), Some(Shortage::LostHistory));
    assert_eq!(warnings(&fleet), [Warning::LostHistory]);
}

#[test]
fn a_clock_that_is_a_year_ahead_opens_no_window_twice_and_blocks_no_later_one() {
    let mut fleet = under(5, Then::Wait, &["a"]);
    let windows = |fleet: &Fleet| fleet.world.store.budgets().next().unwrap().window.0;
    fleet.add_controller(Clock::TRUE);
    fleet.world.controllers[1].wall_ahead = 365 * 24 * 60 * MINUTE + MINUTE / 2;
    (0..5).for_each(|_| fleet.pass(MINUTE));
    assert_eq!(windows(&fleet), 7, "one a minute, and one that the jump began early");
    fleet.crash_controller(1);
    // No controller lasts for a whole window.
    for _ in 0..10 {
        fleet.crash_controller(0);
        fleet.start_controller(0);
        fleet.pass(MINUTE / 2);
    }
    assert_eq!((windows(&fleet), spend(&mut fleet, "a", 9)), (13, 5));
}

fn call(fleet: &mut Fleet, call: Call) -> Result<(ActionId, Reservation), Refusal> {
    let (grant, now) = (fleet.grant("a").grant, fleet.clock("a"));
    let mut attempt =
        || fleet.act("a", |worker| worker.begin_call(&grant, 0, "call".into(), call, now));
    attempt().or_else(|_| attempt())
}

fn spent(fleet: &mut Fleet) -> f64 {
    fleet.pass(LEASE / 4);
    status(fleet).counts.first().map_or(0.0, |count| count.spent)
}

#[test]
fn layers_around_one_call_count_once_and_each_further_call_inside_counts() {
    let mut fleet = under(100, Then::Wait, &["a"]);
    let mut inside =
        |outer, layer| Some(call(&mut fleet, Call { outer, layer, ..Call::default() }).unwrap().0);
    let outer = inside(None, 1);
    for _try in 0..3 {
        let middle = inside(outer, 2);
        inside(middle, 3);
    }
    let mut recursing = None;
    for _try in 0..4 {
        let wrapper = inside(recursing, 1);
        recursing = inside(wrapper, 2);
    }
    assert_eq!(spent(&mut fleet), 3.0 + 4.0);
}

#[test]
fn a_call_is_counted_only_where_the_budget_says() {
    let mut fleet = Fleet::running(&["a"]);
    set(&mut fleet, Budget { at: Some(Place::Server), ..terms(100, Then::Wait) });
    for place in [Place::Caller, Place::Gateway, Place::Server] {
        assert!(call(&mut fleet, Call { place, ..Call::default() }).is_ok());
    }
    assert_eq!(spent(&mut fleet), 1.0);
}

#[test]
fn a_reservation_makes_others_wait_trips_nothing_and_is_settled_at_the_true_cost() {
    let mut fleet = Fleet::running(&["a"]);
    set(&mut fleet, Budget { unit: "tokens".into(), ..terms(1000, Then::Stop) });
    let estimate = [Spend::estimate("tokens".into(), Amount::whole(4096))];
    let model = Call { spend: &estimate, ..Call::default() };
    for cost in [600, 450] {
        let (_, reservation) = call(&mut fleet, model).unwrap();
        // A long stream keeps its reservation.
        fleet.pass(3 * LEASE);
        assert_eq!(shortage(call(&mut fleet, model).map(drop)), Some(Shortage::TiedUp));
        let (now, cost) = (fleet.clock("a"), [Spend::exact("tokens".into(), Amount::whole(cost))]);
        fleet.act("a", |worker| worker.settle(reservation, &cost, now));
        spent(&mut fleet);
        assert_eq!(trips(&fleet), []);
    }
    assert_eq!(spent(&mut fleet), 1050.0);
    assert!(is_stopped(call(&mut fleet, model).map(drop)));
}

#[test]
fn each_caller_that_is_allowed_can_begin() {
    let mut fleet = under(2, Then::Stop, &["a"]);
    let (grant, now) = (fleet.grant("a").grant, fleet.clock("a"));
    let allowed =
        (0..6).filter(|_| fleet.act("a", |it| it.allow(&grant, &[], now)).is_ok()).count();
    assert_eq!((allowed, trips(&fleet)), (2, vec![]));
    assert_eq!([fleet.begin("a"), fleet.begin("a")], [Ok(()), Ok(())]);
}
