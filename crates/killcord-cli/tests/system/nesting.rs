//! Guards inside a supervised tree.

use nix::sys::signal::{Signal, kill};
use serde_json::json;

use crate::support::{Effects, Lab, Process, Run, eventually};

/// A supervisor whose tree holds a worker that links the guard, with the scopes `prod/inner` and `zone`.
fn tree_with_a_guard(lab: &Lab, token: &str, zone: &str) -> (Process, Effects) {
    let effects = lab.effects("inner");
    let script = format!(
        "killcord demo-part guarded inner prod/inner {zone} {}; echo inner exited $?; sleep 60",
        effects.0.display()
    );
    (
        lab.supervise("--scope prod/outer --name outer", &script)
            .env("KILLCORD_TOKEN", token)
            .start(),
        effects,
    )
}

fn fleet_token(lab: &Lab) -> String {
    lab.token("fleet", "--role worker --scope prod --scope zone")
}

#[test]
fn an_inner_guard_needs_no_token_inherits_the_scopes_and_leaves_no_entry_when_the_tree_is_killed() {
    let lab = Lab::new();
    let (supervisor, effects) = tree_with_a_guard(&lab, &fleet_token(&lab), "zone/1");
    effects.assert_growing();
    assert_eq!(lab.status()["workers"][0]["scopes"], json!(["prod/inner", "prod/outer", "zone/1"]));

    // Frozen, it cannot answer for itself: neither the pause, nor the stop that kills it.
    let pause = lab.kc("pause prod/outer --json").exits(0).json();
    let stop = lab.kc("stop prod/outer --json").exits(0).json();
    assert_eq!([&pause["counts"]["stopped"], &stop["counts"]["stopped"]], [2, 2]);
    supervisor.finish().exits(77);
    assert_eq!(lab.status()["workers"], json!([]));
}

#[test]
fn a_supervisor_does_not_answer_for_a_pause_that_does_not_keep_its_tree_frozen() {
    let lab = Lab::new();
    let (_supervisor, effects) = tree_with_a_guard(&lab, &fleet_token(&lab), "zone/1");
    effects.assert_growing();
    lab.kc("pause prod/outer").exits(0);
    lab.kc("pause zone/1 --timeout 500ms").exits(4).prints("waiting  inner");
}

#[test]
fn an_inner_guard_may_add_only_what_the_outer_token_allows() {
    let lab = Lab::new();
    let (supervisor, effects) = tree_with_a_guard(&lab, &fleet_token(&lab), "elsewhere");
    eventually("the refusal", || supervisor.stdout().contains("inner exited 1"));
    assert!(supervisor.stderr().contains("does not cover elsewhere"));
    assert_eq!(effects.count(), 0);
}

#[test]
fn the_supervisor_says_goodbye_for_a_guard_that_dies_in_a_living_tree() {
    let lab = Lab::new();
    let (mut supervisor, effects) = tree_with_a_guard(&lab, &fleet_token(&lab), "zone/1");
    effects.assert_growing();
    kill(supervisor.helper("killcord"), Signal::SIGKILL).unwrap();
    eventually("the goodbye", || lab.status()["workers_total"] == 1);
    assert!(supervisor.is_running());
}

#[test]
fn a_guard_outside_the_tree_is_not_answered_for_even_with_the_trees_environment() {
    let lab = Lab::new();
    let supervisor = lab
        .supervise(
            "--scope prod/outer",
            "env | grep ^KILLCORD_ > env.new; mv env.new env; sleep 60",
        )
        .start();
    eventually("the environment", || lab.path("env").exists());
    let (leaked, effects) =
        (std::fs::read_to_string(lab.path("env")).unwrap(), lab.effects("outside"));
    let mut outsider = lab
        .command(&format!("demo-part guarded outside prod/outside zone/1 {}", effects.0.display()));
    let outsider = outsider.envs(leaked.lines().filter_map(|line| line.split_once('='))).start();
    effects.assert_growing();
    outsider.signal(Signal::SIGSTOP);
    lab.kc("stop prod/outer").exits(3).prints("lapsed  outside");
    supervisor.finish().exits(77);
}

#[test]
fn a_run_inside_a_tree_is_a_usage_error() {
    let lab = Lab::new();
    lab.supervise("--scope a", "killcord run --scope b -- true")
        .run()
        .exits(2)
        .complains("already under `killcord run`");
}
