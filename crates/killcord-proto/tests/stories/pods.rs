//! A node's pods, which share one connection and outlive their agent.

use killcord_proto::base::role;
use killcord_proto::tree::pod::{Goal, PodControl, Stage, Standing};
use killcord_proto::worker::Since;
use killcord_sim::process::Pod;

use crate::prelude::*;

fn start_pod(fleet: &mut Fleet, name: &str, secret: &str) {
    let start = with_secret(secret, Spec { watch: vec![], ..Fleet::spec(name) });
    fleet.world.start_process(Start { role: Role::Pod(0), ..start }).unwrap();
    fleet.settle();
}

/// Cutting off `a` cuts off the node.
fn a_node() -> Fleet {
    let mut fleet = Fleet::running(&[]);
    ["a", "b"].into_iter().for_each(|name| start_pod(&mut fleet, name, "admin"));
    assert!(acts(&fleet, "a") && acts(&fleet, "b"));
    fleet
}

fn pod<'a>(fleet: &'a Fleet, name: &str) -> &'a Pod {
    fleet.process(name).pod.as_ref().unwrap()
}

fn acts(fleet: &Fleet, name: &str) -> bool {
    pod(fleet, name).is_thawed && pod(fleet, name).work.is_some()
}

fn stage(fleet: &Fleet, name: &str) -> Stage {
    pod(fleet, name).control.standing().stage
}

fn is_from_the_kernel(event: &Event) -> bool {
    matches!(event, Event::CgroupChanged(_))
}

fn is_bundle(event: &Event) -> bool {
    matches!(event, Event::Bundle(..))
}

#[test]
fn a_nodes_pods_renew_in_one_frame() {
    let mut fleet = a_node();
    fleet.pass(LEASE);
    assert_eq!(count(&mut fleet, is_bundle, |fleet| fleet.pass(LEASE)), 5);
    assert_eq!(fleet.delivered.iter().filter(|it| matches!(it, Event::Dial(..))).count(), 1);
}

#[test]
fn a_refusal_holds_only_its_own_pod() {
    let mut fleet = Fleet::running(&[]);
    fleet.create_token("node", role::Role::Worker, &["prod/a"]);
    ["a", "b"].into_iter().for_each(|name| start_pod(&mut fleet, name, "node"));
    fleet.pass(3 * LEASE);
    assert_eq!(
        (refusal_of(&fleet, "b"), stage(&fleet, "b")),
        (Some(Code::Forbidden), Stage::Gated)
    );
    assert!(acts(&fleet, "a"));
}

#[test]
fn a_pod_that_falls_silent_while_its_renewal_waits_can_speak_again() {
    let mut fleet = a_node();
    fleet.hold_back(is_bundle);
    fleet.pass(LEASE / 4);
    let Some(Event::Bundle(link, both)) = fleet.take_held_back().pop() else { panic!("no frame") };
    let frame_of = |pods: usize| vec![Event::Bundle(link, both[..pods].to_vec())];
    fleet.cut_off("a");
    fleet.hold_back(is_barrier);
    fleet.deliver(frame_of(2));
    for _ in 0..8 {
        fleet.pass(LEASE / 2);
        fleet.deliver(frame_of(1));
    }
    fleet.deliver(frame_of(2));
    fleet.release();
    fleet.reconnect("a");
    fleet.pass(2 * LEASE);
    assert!(acts(&fleet, "a") && acts(&fleet, "b"));
}

#[test]
fn a_pod_is_waiting_until_the_kernel_shows_it_empty_or_frozen() {
    for kind in [RestrictionKind::Stop, RestrictionKind::Pause] {
        let mut fleet = a_node();
        fleet.hold_back(is_from_the_kernel);
        let command = fleet.restriction(kind, "prod/a");
        let epoch = fleet.record(command);
        fleet.pass(LEASE);
        assert_eq!(fleet.state_of("a", epoch), WorkerState::Waiting);
        fleet.release();
        assert_eq!(fleet.verdict(epoch), VerdictState::Stopped);
        assert!(!acts(&fleet, "a") && acts(&fleet, "b"));
        fleet.resume(epoch);
        assert!(acts(&fleet, "a"));
    }
}

#[test]
fn a_pod_that_starts_under_a_stop_waits_at_its_gate_and_is_not_killed() {
    let mut fleet = a_node();
    let stop = fleet.stop("prod");
    start_pod(&mut fleet, "new", "admin");
    fleet.pass(LEASE);
    assert_eq!(pod(&fleet, "new").control.standing().goal(), Goal::LeaveAlone);
    fleet.resume(stop);
    assert!(acts(&fleet, "new"));
}

#[test]
fn a_pod_that_gets_past_its_gate_is_killed() {
    let mut fleet = a_node();
    fleet.pause("prod");
    start_pod(&mut fleet, "new", "admin");
    let (mut control, mut worker) =
        (pod(&fleet, "new").control.clone(), fleet.worker("new").clone());
    control.on_started(&mut worker);
    assert_eq!(control.standing().goal(), Goal::Kill);
}

#[test]
fn an_adopted_pod_runs_for_one_lease_and_passes_no_gate_until_it_has_a_view() {
    let mut fleet = a_node();
    fleet.cut_off("a");
    start_pod(&mut fleet, "old", "admin");
    let (mut worker, now) = (fleet.worker("old").clone(), fleet.clock("old"));
    let since = Since { ledger: fleet.worker("a").ledger_id().unwrap(), epoch: Epoch(1) };
    let mut control = PodControl::new(Standing::adopted(since, LEASE, now), &mut worker);
    control.poll(&mut worker, now + LEASE / 2);
    assert_eq!((control.standing().goal(), control.may_pass_gate(&worker)), (Goal::Run, false));
    control.poll(&mut worker, now + LEASE);
    assert_eq!(control.standing().goal(), Goal::Freeze);
}

#[test]
fn a_node_that_is_cut_off_is_fenced_and_then_stopped_when_it_heals() {
    let mut fleet = a_node();
    fleet.cut_off("a");
    let stop = fleet.stop("prod/a");
    fleet.pass(2 * LEASE);
    assert_eq!(fleet.verdict(stop), VerdictState::Fenced);
    assert!(!acts(&fleet, "a") && !acts(&fleet, "b"));
    fleet.reconnect("a");
    fleet.pass(2 * LEASE);
    assert_eq!(fleet.verdict(stop), VerdictState::Stopped);
    assert!(!acts(&fleet, "a") && acts(&fleet, "b"));
}

#[test]
fn a_stop_that_was_lifted_before_the_node_heard_of_it_still_kills() {
    let mut fleet = a_node();
    let first_life = stage(&fleet, "a");
    fleet.cut_off("a");
    let stop = fleet.stop("prod/a");
    fleet.resume(stop);
    fleet.world.restart_agent(0);
    fleet.reconnect("a");
    fleet.pass(LEASE);
    assert!(acts(&fleet, "a") && stage(&fleet, "a") != first_life);
    assert_eq!((stage(&fleet, "b"), fleet.verdict(stop)), (first_life, VerdictState::Stopped));
}

#[test]
fn a_new_agent_goes_on_with_the_same_entries_and_the_same_lease() {
    let mut fleet = a_node();
    let entry = fleet.entry("b").unwrap().id;
    fleet.cut_off("a");
    fleet.world.restart_agent(0);
    fleet.pass(LEASE / 2);
    assert!(acts(&fleet, "b"));
    fleet.pass(LEASE / 2);
    assert!(!acts(&fleet, "b"));
    fleet.reconnect("a");
    fleet.pass(2 * LEASE);
    assert!(acts(&fleet, "b") && fleet.entry("b").unwrap().id == entry);
}

#[test]
fn a_pod_leaves_when_its_cgroup_has_gone() {
    let mut fleet = a_node();
    fleet.world.end_pod(fleet.index("b"));
    fleet.pass(LEASE);
    assert!(fleet.entry("b").is_none() && acts(&fleet, "a"));
}

#[test]
fn a_pod_that_is_let_go_alive_proves_no_stop() {
    let mut fleet = a_node();
    fleet.hold_back(|event| matches!(event, Event::ToWorker(..)));
    let stop = fleet.stop("prod/b");
    fleet.world.unlabel_pod(fleet.index("b"));
    fleet.act("a", |_| ());
    assert_eq!(fleet.state_of("b", stop), WorkerState::Waiting);
    fleet.release();
    fleet.pass(LEASE);
    assert_eq!(stage(&fleet, "b"), Stage::Dead);
    fleet.resume(stop);
    fleet.pass(LEASE);
    assert!(fleet.entry("b").is_none() && pod(&fleet, "b").is_thawed);
}

#[test]
fn an_uninstall_says_goodbye_only_for_a_pod_that_has_no_work() {
    let mut fleet = a_node();
    fleet.stop("prod/a");
    fleet.pause("prod/b");
    for (name, leaves) in [("a", true), ("b", false)] {
        let (mut control, mut worker) =
            (pod(&fleet, name).control.clone(), fleet.worker(name).clone());
        control.on_uninstall(&mut worker);
        assert_eq!(worker.is_leaving(), leaves);
    }
}
