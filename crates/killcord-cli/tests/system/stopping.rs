//! Stop, pause and resume, as an operator uses them.

use serde_json::{Value, json};

use crate::support::{ADMIN, Lab, Run, eventually};

#[test]
fn once_stop_exits_0_nothing_covered_acts_and_neighbours_go_on() {
    let lab = Lab::new();
    let covered = [
        lab.worker("a", "--scope prod/billing"),
        lab.worker("b", "--scope prod/billing/b --scope zone/1"),
    ];
    let spared = [
        lab.worker("c", "--scope prod/billing-eu"),
        lab.worker("d", "--scope prod --scope zone/1"),
    ];

    let stop = lab.kc("stop prod/billing --json --reason runaway").exits(0).json();
    let at_return = covered.each_ref().map(|(_, effects)| effects.count());

    assert_eq!(
        (&stop["state"], &stop["matched"], &stop["unconfirmed"]),
        (&json!("stopped"), &json!(true), &json!([]))
    );
    // The worker above the scope answers too: one of its grants might have added it.
    assert_eq!(stop["counts"], json!({"waiting": 0, "lapsed": 0, "draining": 0, "stopped": 3}));
    for ((worker, effects), count) in covered.into_iter().zip(at_return) {
        assert_eq!(effects.assert_still(), count);
        worker.finish().exits(77).complains("runaway");
    }
    spared.iter().for_each(|(_, effects)| effects.assert_growing());
}

#[test]
fn a_stop_on_any_one_scope_ends_a_worker_and_refuses_the_next() {
    let lab = Lab::new();
    let (worker, _) = lab.worker("a", "--scope prod/a --scope zone/1");
    lab.kc("stop zone/1").exits(0);
    worker.finish().exits(77);

    let effects = lab.effects("next");
    lab.supervise("--scope prod/b --scope zone/1", &effects.once())
        .run()
        .exits(77)
        .complains("not started");
    assert_eq!(effects.count(), 0);
    assert_eq!(lab.status()["workers"], json!([]));
}

#[test]
fn a_pause_freezes_and_its_resume_gives_the_same_work_back() {
    let lab = Lab::new();
    let (mut worker, effects) = lab.worker("a", "--scope prod/a");
    let ticket = lab.kc("ticket --scope prod/a").value();

    lab.kc("pause prod").exits(0);
    effects.assert_still();
    lab.kc(&format!("check --ticket {ticket}")).exits(75);
    lab.supervise("--scope prod/b", "true").run().exits(75);

    lab.kc("resume prod --yes").exits(0);
    effects.assert_growing();
    assert!(worker.is_running());
    lab.kc(&format!("check --ticket {ticket}")).exits(0);
}

#[test]
fn a_repeated_stop_is_the_same_record_even_after_its_resume() {
    let lab = Lab::new();
    let _worker = lab.worker("a", "--scope prod/a");
    let first = lab.kc("stop prod --id inc-1 --json").exits(0).json();
    assert_eq!(lab.kc("stop PROD --id inc-1 --json").exits(0).json(), first);
    lab.kc("stop staging --id inc-1").exits(1).complains("already names the stop on prod");
    lab.kc("pause prod --id inc-1").exits(1);
    lab.kc("stop prod --id inc-1 --now").exits(0).complains("use another id");
    assert_eq!(lab.status()["epoch"], first["epoch"]);

    lab.kc("resume prod --yes").exits(0);
    let (_worker, effects) = lab.worker("b", "--scope prod/b");
    let repeat = lab.kc("stop prod --id inc-1 --json").exits(5).json();
    assert_eq!((&repeat["epoch"], &repeat["lifted"]), (&first["epoch"], &json!(true)));
    effects.assert_growing();
}

#[test]
fn the_same_stop_sent_many_times_at_once_commits_once() {
    let lab = Lab::new();
    let senders: Vec<_> = (0..8)
        .map(|_| lab.command("stop prod --id once --json --allow-unmatched").start())
        .collect();
    senders.into_iter().for_each(|sender| assert_eq!(sender.finish().exits(0).json()["epoch"], 2));
    assert_eq!(lab.status()["epoch"], 2);
}

#[test]
fn stops_stack_and_each_is_lifted_on_its_own() {
    let lab = Lab::new();
    let place = |what: &str| {
        lab.kc(&format!("{what} --json --allow-unmatched")).exits(0).json()["epoch"].clone()
    };
    let [wide, first, _second, _pause] =
        ["stop --all", "stop prod/a", "stop prod/a", "pause prod/a/x"].map(place);

    lab.kc(&format!("resume --epoch {first} --yes")).exits(0);
    lab.kc("resume prod/a --yes")
        .exits(7)
        .complains(&format!("still covered by stop {wide} on everything"));
    lab.kc("check --scope prod/a").exits(77);
    lab.kc("resume --all --yes").exits(0);
    lab.kc("check --scope prod/a").exits(0);
    lab.kc("check --scope prod/a/x").exits(75);
}

#[test]
fn a_repeated_resume_changes_nothing_and_cannot_lift_a_newer_stop() {
    let lab = Lab::new();
    let old = lab.kc("stop prod --json").exits(6).json()["epoch"].clone();
    lab.kc("resume prod --yes").exits(0);
    lab.kc("resume prod --yes").exits(0).prints("nothing to lift");
    let newer = lab.kc("stop prod --json").exits(6).json()["epoch"].clone();

    let late = lab.http(ADMIN, "POST /v1/resumes", &json!({"epochs": [old]}).to_string());
    assert_eq!(late, (200, json!({"epoch": null, "lifted": []})));
    assert_eq!(lab.status()["epoch"], newer);
    lab.kc("check --scope prod").exits(77);
}

#[test]
fn resume_lifts_nothing_without_consent() {
    let lab = Lab::new();
    lab.kc("stop prod --reason leak").exits(6);
    lab.kc("resume prod").exits(2).complains("leak").complains("--yes");
    lab.kc("check --scope prod").exits(77);
}

#[test]
fn no_resume_revives_a_ticket() {
    let lab = Lab::new();
    let ticket = lab.kc("ticket --scope prod/job-1 --scope customers/7").value();
    let other = lab.kc("ticket --scope prod/job-2").value();
    lab.kc("stop customers/7").exits(6);
    lab.kc("ticket --scope customers/7").exits(77);
    lab.kc("resume customers/7 --yes").exits(0);

    lab.kc(&format!("check --ticket {ticket}")).exits(77);
    lab.kc(&format!("check --ticket {other}")).exits(0);
    let effects = lab.effects("retry");
    for options in ["--scope prod/job-1", "--scope elsewhere --wait"] {
        lab.supervise(options, &effects.once()).env("KILLCORD_TICKET", &ticket).run().exits(77);
    }
    assert_eq!(effects.count(), 0);
}

#[test]
fn no_child_launders_a_ticket() {
    let lab = Lab::new();
    let handed_on =
        lab.supervise("--scope prod/parent", "killcord ticket --scope queue/job").run().value();
    let stripped = "env -u KILLCORD_TICKET killcord ticket --scope queue/job";
    lab.supervise("--scope prod/parent", stripped)
        .run()
        .exits(1)
        .complains("must keep its scope prod/parent");
    lab.kc(&format!("check --ticket {handed_on}")).exits(0);

    lab.kc("stop prod/parent").exits(6);
    lab.kc("resume prod/parent --yes").exits(0);
    lab.kc(&format!("check --ticket {handed_on}")).exits(77);
    for laundering in ["ticket --scope fresh", "ticket --scope prod/parent", "check --scope fresh"]
    {
        lab.command(laundering).env("KILLCORD_TICKET", &handed_on).run().exits(77);
    }
}

#[test]
fn a_ticket_from_another_ledger_is_refused() {
    let (lab, other) = (Lab::new(), Lab::new());
    let foreign = other.kc("ticket --scope prod").value();
    lab.kc(&format!("check --ticket {foreign}")).exits(77).prints("another ledger");
    lab.supervise("--scope prod", "true").env("KILLCORD_TICKET", &foreign).run().exits(77);
}

#[test]
fn the_log_says_who_when_why_and_with_what_verdict() {
    let lab = Lab::new();
    let on_call = lab.token("on-call", "--role operator");
    let follower = lab.command("log --follow --json --scope prod").start();
    let guard = lab.guard("prod/a").connect_blocking().unwrap();
    let action = guard.grant().unwrap().begin("upload").unwrap();
    lab.kc_as(&on_call, "stop staging").exits(6);
    lab.kc_as(&on_call, "stop prod --reason overspend --timeout 1s").exits(3);

    let log = lab.kc("log --scope prod --since 1h").exits(0).stdout;
    assert_eq!(log.lines().count(), 1, "{log}");
    for part in [
        "Z  epoch 4: stop prod, by on-call (claims to be tester@",
        "\"overspend\"",
        "[fenced after",
        "1 draining]",
    ] {
        assert!(log.contains(part), "{log}");
    }

    let states = || -> Vec<Value> {
        let line = |line| {
            serde_json::from_str::<Value>(line).ok().map(|line| line["verdict"]["state"].clone())
        };
        follower.stdout().lines().filter_map(line).collect()
    };
    eventually("the follower to show `fenced`", || states().last() == Some(&json!("fenced")));
    drop(action);
    eventually("the follower to show `stopped`", || states().last() == Some(&json!("stopped")));
    assert!(!follower.stdout().contains("staging"));
}

#[test]
fn status_shows_a_scope_or_a_worker() {
    let lab = Lab::new();
    let _guards = [("prod/a", "Alpha One"), ("staging/b", "beta")]
        .map(|(scope, name)| lab.guard(scope).name(name).connect_blocking().unwrap());
    lab.kc("pause staging").exits(0);
    let shown = |about: &str| {
        let status = lab.command("status --json").arg(about).run().exits(0).json();
        (
            status["workers"][0]["name"].clone(),
            status["workers_total"].clone(),
            status["stops_total"].clone(),
        )
    };
    assert_eq!(shown(" Prod "), (json!("Alpha One"), json!(1), json!(0)));
    assert_eq!(shown("alpha one"), (json!("Alpha One"), json!(1), json!(0)));
    assert_eq!(shown("beta"), (json!("beta"), json!(1), json!(1)));
    lab.kc("status --epoch 99").exits(1).complains("no stop or pause at epoch 99");
}

#[test]
fn the_api_answers_200_only_for_stopped() {
    let lab = Lab::new();
    let guard = lab.guard("prod/a").connect_blocking().unwrap();
    let action = guard.grant().unwrap().begin("upload").unwrap();
    let (status, stop) = lab.http(
        ADMIN,
        "POST /v1/stops",
        r#"{"scope": "prod", "id": "k", "reason": "r", "wait": "1s"}"#,
    );
    assert_eq!(
        (status, &stop["state"], &stop["stopped_ms"]),
        (202, &json!("fenced"), &Value::Null)
    );
    drop(action);
    let (status, stop) =
        lab.http(ADMIN, "POST /v1/stops", r#"{"scope": "prod", "id": "k", "wait": 20}"#);
    assert_eq!((status, &stop["state"]), (200, &json!("stopped")));
    assert_eq!(lab.http(ADMIN, &format!("GET /v1/stops/{}", stop["epoch"]), ""), (200, stop));
    assert_eq!([lab.http("", "GET /healthz", "").0, lab.http("", "GET /readyz", "").0], [200, 200]);
}

#[test]
fn stop_all_reaches_a_scope_whatever_its_first_character() {
    let lab = Lab::new();
    let guards: Vec<_> = "-_.:@=+|~%0az"
        .chars()
        .map(|first| lab.guard(&format!("{first}41")).connect_blocking().unwrap())
        .collect();
    assert_eq!(lab.kc("stop --all --json").exits(0).json()["counts"]["stopped"], guards.len());
    assert!(guards.iter().all(|guard| guard.grant().is_err()));
}

#[test]
fn a_stop_reaches_the_workers_on_every_thread_of_a_large_machine() {
    let mut lab = Lab::without_controller();
    let mut serve = lab.serve();
    serve.env("TOKIO_WORKER_THREADS", "6");
    lab.start_controller_by(serve);
    // Enough for each of the three threads to let frames gather.
    let joining = (0..660).map(|number| {
        lab.guard(&format!("prod/{number}")).lease(std::time::Duration::from_secs(30)).connect()
    });
    killcord_controller::raise_file_limit();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let guards = runtime.block_on(futures_util::future::try_join_all(joining)).unwrap();
    let grants: Vec<_> = guards.iter().map(|guard| guard.grant().unwrap()).collect();

    let stop = lab.kc("stop prod --json --timeout 30s").exits(0).json();
    assert_eq!(stop["counts"]["stopped"], guards.len());
    let stopped =
        |grant: &killcord::Grant| matches!(grant.check(), Err(killcord::Refusal::Stopped { .. }));
    assert!(grants.iter().all(stopped));
    runtime.block_on(futures_util::future::join_all(guards.iter().map(killcord::Guard::close)));
}
