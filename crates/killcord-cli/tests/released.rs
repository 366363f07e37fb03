//! This tree beside the last release, whose executable `KILLCORD_RELEASED` names.

#[path = "system/support/mod.rs"]
#[allow(dead_code, unused_imports)]
mod support;

use std::fs;
use std::process::Command;

use killcord_client::Client;
use killcord_net::settings::Settings;
use killcord_proto::api::DrillRequest;
use support::{ADMIN, Effects, Etcd, Lab, Process, Run, eventually, listening};

#[derive(Clone, Copy, Debug)]
enum Version {
    Old,
    New,
}
use Version::{New, Old};

fn command(lab: &Lab, version: Version, arguments: &str) -> Command {
    let mut command = match version {
        Old => lab.program(std::env::var("KILLCORD_RELEASED").expect("scripts/released sets it")),
        New => lab.program(&lab.executable),
    };
    command.args(arguments.split_whitespace()).env("KILLCORD_ADMIN_TOKEN", ADMIN);
    command
}

fn serve(lab: &Lab, version: Version, port: u16, store: &str) -> Process {
    listening(command(lab, version, &format!("serve --listen {} {store}", lab.at(port))))
}

fn worker(lab: &Lab, version: Version, urls: &str, scope: &str) -> (Process, Effects) {
    let effects = lab.effects(scope);
    let mut run = command(lab, version, &format!("run --scope {scope} -- sh -c"));
    let forever = format!("for i in $(seq 9000); do {}; sleep 0.02; done", effects.once());
    let run = run.arg(forever).env("KILLCORD_URL", urls).start();
    effects.assert_growing();
    (run, effects)
}

/// Enough writes that the controller on that port folds them into a checkpoint.
fn make_a_checkpoint(lab: &Lab, etcd: &Etcd, port: u16) {
    let checkpoint = || etcd.ctl(lab, "get /killcord/checkpoint").exits(0).stdout;
    let before = checkpoint();
    let client = Client::new(Settings::new(Some(&lab.at(port).to_string()), Some(ADMIN)).unwrap());
    let drill = DrillRequest { scope: Some("nobody".into()), ..Default::default() };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for _ in 0..1000 {
        runtime.block_on(client.drill(&drill)).unwrap();
    }
    eventually("a checkpoint", || checkpoint() != before);
}

#[test]
fn a_rolling_upgrade_on_etcd_holds_nobody_and_can_be_rolled_back_until_the_ledger_is_upgraded() {
    let lab = Lab::without_controller();
    let etcd = Etcd::start(&lab);
    let (store, both) = (etcd.option(), format!("{},{}", lab.at(7117), lab.at(7118)));
    let mut controllers = [7117, 7118].map(|port| Some(serve(&lab, Old, port, &store)));
    let bystanders = [(Old, "old"), (New, "new")].map(|(it, name)| worker(&lab, it, &both, name));

    lab.kc("upgrade --yes").exits(1).complains("is older");

    let mut round = 0;
    for (which, version) in [(0, New), (1, New), (0, Old), (1, Old), (0, New)] {
        let port = 7117 + which as u16;
        controllers[which] = None;
        controllers[which] = Some(serve(&lab, version, port, &store));
        for (guard, cli) in [(Old, New), (New, Old)] {
            round += 1;
            // The worker is served by one controller, and the stop is sent to the other.
            let (run, effects) =
                worker(&lab, guard, &lab.at(7118).to_string(), &format!("job-{round}"));
            command(&lab, cli, &format!("stop job-{round}")).run().exits(0);
            effects.assert_still();
            run.finish().exits(77);
        }
        if which == 0 && round < 8 {
            make_a_checkpoint(&lab, &etcd, port);
        }
    }

    let upgrade =
        |options: &str| lab.command(&format!("upgrade {options}")).env("KILLCORD_URL", &both).run();
    upgrade("").exits(2).complains(&format!("{} is older", lab.at(7118)));
    upgrade("--yes").exits(0);
    let at_old = |arguments| {
        command(&lab, Old, arguments).env("KILLCORD_URL", lab.at(7118).to_string()).run()
    };
    // It may meet the first archive before it reads the ledger's format.
    let names_the_cause =
        |said: &str| said.contains("format 2") || said.contains("a newer Killcord:");
    assert!(names_the_cause(&at_old("status").exits(0).prints("GIVING NO LEASES").stdout));
    at_old("stop old").exits(1);
    let serve_old = format!("serve --listen {} {store}", lab.at(7119));
    assert!(names_the_cause(&command(&lab, Old, &serve_old).run().exits(1).stderr));

    std::thread::sleep(std::time::Duration::from_secs(7));
    for _ in 0..10 {
        lab.command("check --scope other").env("KILLCORD_URL", &both).run().exits(0);
    }
    for (run, effects) in &bystanders {
        effects.assert_growing();
        assert!(!run.stderr().contains("frozen"), "{}", run.stderr());
    }
    command(&lab, Old, "stop --all").env("KILLCORD_URL", &both).run().exits(0);
    for (run, _) in bystanders {
        run.finish().exits(77);
    }
}

#[test]
fn an_old_folder_goes_back_and_forth_with_its_backups_until_it_is_upgraded() {
    let lab = Lab::without_controller();
    for (round, version) in [Old, New, Old, New].into_iter().enumerate() {
        let _controller = serve(&lab, version, 7117, "--data data");
        lab.kc(&format!("stop round-{round}")).exits(6);
        assert_eq!(lab.status()["stops_total"], round + 1);
        command(&lab, Old, "backup old.json").run().exits(0);
    }
    command(&lab, Old, "restore old.json --data other --yes").run().exits(0);
    lab.kc("restore old.json --data restored --yes").exits(0);
    drop(serve(&lab, Old, 7117, "--data restored"));

    let controller = serve(&lab, New, 7117, "--data data");
    lab.kc("upgrade --yes").exits(0);
    drop(controller);
    command(&lab, Old, &format!("serve --listen {} --data data", lab.address))
        .run()
        .exits(1)
        .complains("format 2");
    let _controller = serve(&lab, New, 7117, "--data data");
    assert_eq!(lab.status()["stops_total"], 4);
}

#[test]
fn each_command_line_and_gateway_works_with_the_other_controller() {
    for (server, client) in [(New, Old), (Old, New)] {
        let lab = Lab::without_controller();
        let _controller = serve(&lab, server, 7117, "--data data");
        let kc = |arguments: &str| command(&lab, client, arguments).run();
        let gateway = format!("gateway --listen {} --upstream http://{}", lab.at(7118), lab.at(9));
        let _gateway = listening(command(&lab, client, &gateway));
        let (run, effects) = worker(&lab, client, &lab.url(), "prod");
        let ticket = kc("ticket --scope prod").value();

        kc("token create agent --role agent --scope prod").exits(0);
        kc("token rotate agent").exits(0);
        kc("drill --all").exits(0);
        kc("pause prod").exits(0);
        effects.assert_still();
        kc("resume prod --yes").exits(0);
        effects.assert_growing();
        kc("stop prod --dry-run").exits(0);
        let stop = kc("stop prod --json").exits(0).json();
        assert_eq!(stop["counts"]["stopped"], 2);
        run.finish().exits(77);
        kc(&format!("check --ticket {ticket}")).exits(77);
        kc("token revoke agent").exits(0);
        kc("status").exits(0).prints("stop");
        for signed in ["log --json".into(), format!("receipt --json --epoch {}", stop["epoch"])] {
            fs::write(lab.path("signed.json"), kc(&signed).exits(0).stdout).unwrap();
            for verifier in [Old, New] {
                command(&lab, verifier, "verify signed.json").run().exits(0);
            }
        }
    }
}

#[test]
fn an_old_controller_gets_no_answer_from_an_observer_and_holds_a_worker_that_would_fail_open() {
    let lab = Lab::without_controller();
    let controller = serve(&lab, Old, 7117, "--data data");
    let (observer, observed) = lab.worker("observer", "--scope observed --mode observe");
    let (_open, held) = lab.worker("open", "--scope open --mode fail-open");
    eventually("the warning", || observer.stderr().contains("does not know the mode"));
    lab.kc("stop observed").exits(3).prints("observer");
    drop(controller);
    std::thread::sleep(support::LEASE);
    held.assert_still();
    observed.assert_growing();
}

#[test]
fn an_old_guard_obeys_a_stop_by_name_and_its_replica_goes_on() {
    let lab = Lab::new();
    let [(bad, ended), (_good, spared)] = ["bad", "good"].map(|name| {
        let effects = lab.effects(name);
        let mut run = command(&lab, Old, &format!("run --scope prod --name {name} -- sh -c"));
        let run = run.arg(effects.busy()).start();
        effects.assert_growing();
        (run, effects)
    });
    lab.kc("stop --worker bad").exits(0);
    ended.assert_still();
    bad.finish().exits(77);
    spared.assert_growing();
    command(&lab, Old, "status").run().exits(0).prints("@worker/bad");
    command(&lab, Old, "log").run().exits(0);
}

#[test]
fn an_old_guard_is_named_beside_a_budget_and_still_obeys_a_stop() {
    let lab = Lab::new();
    let gateway =
        format!("gateway --name old --listen {} --upstream http://{}", lab.at(7118), lab.at(9));
    let _gateway = listening(command(&lab, Old, &gateway));
    lab.kc("budget set b --scope models --limit 1 --per 1h --then stop")
        .exits(0)
        .prints("too old to count budgets");
    lab.kc("stop models --allow-unmatched").exits(0).prints("1 of 1 worker confirmed");
    command(&lab, Old, "log").run().exits(0).prints("a record from a newer Killcord");
}
