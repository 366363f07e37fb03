//! `killcord run` in other modes, by name, and after it has been killed.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::{LEASE, Lab, Mode, Run, eventually};

fn names(lab: &Lab) -> Vec<String> {
    let workers = lab.status()["workers"].as_array().unwrap().clone();
    workers.iter().rev().map(|it| it["name"].as_str().unwrap().into()).collect()
}

#[test]
fn an_observed_tree_starts_without_a_controller_and_runs_through_stops_and_outages() {
    let mut lab = Lab::without_controller();
    let (worker, effects) = lab.worker("observed", "--scope prod --mode observe");
    lab.start_controller();
    lab.await_presence("observed", "open");
    let (_enforced, ended) = lab.worker("enforced", "--scope prod");
    lab.kc("stop prod --dry-run").exits(0).prints("would only observe");
    lab.kc("stop prod").exits(4).prints("1 of 1 stopped; 1 observer goes on");
    ended.assert_still();
    let metrics = lab.http(crate::support::ADMIN, "GET /metrics", "").1;
    assert!(metrics.as_str().unwrap().contains("killcord_workers_by_mode{mode=\"observe\"} 1"));
    eventually("the log", || worker.stderr().contains("would have cancelled running work"));
    lab.kill_controller();
    std::thread::sleep(LEASE);
    effects.assert_growing();
    lab.supervise("--scope prod", "exit 9").env("KILLCORD_MODE", "Observe").run().exits(9);
    lab.supervise("--scope prod --mode off", "true").run().exits(2);
}

#[test]
fn a_tree_that_fails_open_runs_while_cut_off_and_no_verdict_says_otherwise() {
    let lab = Lab::new();
    let proxy = lab.proxy();
    let (worker, effects) = lab.worker_at(&proxy.url, "open", "--scope prod --mode fail-open");
    proxy.set(Mode::Close);
    let stop = lab.kc("stop prod --json").exits(4).complains("fails open").json();
    lab.await_presence("open", "lost");
    lab.kc("forget --lost --yes").exits(0).complains("skipped");
    effects.assert_growing();
    assert_eq!(lab.verdict(&stop)["state"], "committed");
    proxy.set(Mode::Open);
    worker.finish().exits(77);
    lab.await_state(&stop, "stopped");
    effects.assert_still();
}

#[test]
fn a_stop_by_name_ends_one_replica_and_its_restarts() {
    let lab = Lab::new();
    let [(bad, ended), (_good, spared)] = ["bad", "good"].map(|it| lab.worker(it, "--scope prod"));
    let ticket = lab.kc("ticket --scope prod").value();
    lab.kc("stop --worker bad --dry-run").exits(0).prints("1 worker").prints("no ticket");
    lab.kc("stop --worker Bad").exits(0).prints("on the worker Bad");
    bad.finish().exits(77);
    ended.assert_still();
    spared.assert_growing();
    let restart =
        || lab.supervise("--scope prod --name bad", "true").env("KILLCORD_TICKET", &ticket).run();
    restart().exits(77);
    lab.kc("status bad").prints("on the worker Bad");
    lab.kc("resume --worker bad --yes").exits(0);
    restart().exits(0);
    lab.kc("stop --worker nobody").exits(6);
}

#[test]
fn a_later_job_says_goodbye_for_a_killed_run_only_if_its_tree_is_certainly_gone() {
    let lab = Lab::new();
    let killed = |name: &str, options: &str, keeper_too: bool| {
        let (worker, effects) = lab.worker(name, &format!("--scope prod {options}"));
        if keeper_too {
            // Stopped first, so that it cannot end the tree in its keeper's place.
            worker.signal(Signal::SIGSTOP);
            nix::sys::signal::kill(worker.helper("kc-keeper"), Signal::SIGKILL).unwrap();
        }
        worker.signal(Signal::SIGKILL);
        worker.finish();
        effects
    };
    killed("keeper-ended-it", "--weaken-containment subreaper", false);
    killed("kernel-ended-it", "--weaken-containment pid-namespace", true);
    killed("unproved", "--weaken-containment subreaper", true);
    killed("elsewhere", "--cleanup true", false);
    eventually("the goodbyes", || {
        lab.supervise("--scope other", "true").run().exits(0);
        names(&lab) == ["unproved", "elsewhere"]
    });
}

#[test]
fn an_operator_who_is_allowed_forgets_several_or_all_the_lost_in_a_scope() {
    let lab = Lab::new();
    let workers =
        ["a prod/x", "b prod/x", "c prod/y", "d test", "e prod/y --cleanup true"].map(|it| {
            let (name, rest) = it.split_once(' ').unwrap();
            let effects = lab.effects(name);
            let mut run = lab.supervise(&format!("--name {name} --scope {rest}"), &effects.busy());
            let worker = run.env("KILLCORD_WITNESS", "off").start();
            effects.assert_growing();
            worker
        });
    drop(workers);
    ["a", "b", "c", "d", "e"].iter().for_each(|name| lab.await_presence(name, "lost"));
    let plain = lab.token("plain", "--role operator");
    lab.kc_as(&plain, "forget a b --yes").exits(1).complains("--allow forget");
    lab.kc("forget a,b --yes").exits(1).complains("put spaces between");
    let allowed = lab.token("allowed", "--role operator --allow forget");
    lab.kc_as(&allowed, "forget a b --yes").exits(0);
    lab.kc_as(&allowed, "forget --lost prod --yes").exits(0).complains("work elsewhere");
    assert_eq!(names(&lab), ["d", "e"]);
    lab.kc("token create odd --role viewer --allow forget").exits(1).complains("`operator`");
}

#[test]
fn a_restored_ledger_waits_for_workers_that_may_fail_open_until_they_are_forgotten() {
    let mut lab = Lab::with("--max-lease 2s");
    lab.kc("backup before").exits(0);
    let proxy = lab.proxy();
    let (_worker, effects) = lab.worker_at(&proxy.url, "open", "--scope prod --mode fail-open");
    proxy.set(Mode::Close);
    lab.kill_controller();
    fs::remove_dir_all(lab.path("data")).unwrap();
    let stop = lab.kc("restore before --data data --max-lease 2s --yes --json").exits(0).json();
    lab.start_controller();
    lab.await_presence("workers-before-recovery", "lost");
    effects.assert_growing();
    assert_eq!(lab.verdict(&stop)["state"], "committed");
}
