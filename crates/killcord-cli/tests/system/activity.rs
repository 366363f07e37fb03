//! `killcord top`, and the activity in dry runs and receipts.

use killcord::Guard;
use serde_json::{Value, json};

use crate::support::{Etcd, Lab, Run, eventually};

fn work(guard: &Guard, tenant: &str, count: usize) {
    let grant = guard.grant().unwrap().derive(tenant).unwrap().derive("tools/email").unwrap();
    (0..count).for_each(|_| drop(grant.begin("work").unwrap()));
}

fn guard_at(lab: &Lab, name: &str, url: &str) -> Guard {
    let options = lab.guard(&format!("prod/{name}")).watch("tenants").watch("tools");
    options.name(name).url(url).connect_blocking().unwrap()
}

fn tenants(top: &Value) -> Value {
    let all = top["scopes"].as_array().unwrap().iter();
    let tenants = all.filter(|it| it["scope"].as_str().unwrap().starts_with("tenants/"));
    tenants.map(|it| json!([it["scope"], it["actions"], it["refused"], it["cut"]])).collect()
}

#[test]
fn top_finds_the_looper_and_a_dry_run_and_a_receipt_say_what_its_stop_does() {
    let lab = Lab::new();
    let (guard, short) = (guard_at(&lab, "a", &lab.url()), guard_at(&lab, "short", &lab.url()));
    work(&guard, "tenants/looper", 119);
    work(&short, "tenants/calm", 2);
    short.close_blocking();
    let running = guard.grant().unwrap().derive("tenants/looper").unwrap().begin("slow").unwrap();
    let shows = |expected: Value| {
        eventually("the counts", || tenants(&lab.kc("top --json").exits(0).json()) == expected);
    };
    shows(json!([["tenants/looper", 120, 0, 0], ["tenants/calm", 2, 0, 0]]));
    lab.kc("top tenants/calm").exits(0).prints("tools/email").prints("short #");
    lab.kc("stop tenants/looper --dry-run").prints("1 running; 120 begun in the last minute");
    assert_eq!(
        lab.kc("stop --worker a --dry-run --json").json()["activity"]["total"]["actions"],
        120
    );

    let stop = lab.kc("stop tenants/looper --json --timeout 0s").json();
    running.cancelled_blocking(None);
    (0..3).for_each(|_| assert!(guard.grant().unwrap().derive("tenants/looper").is_err()));
    shows(json!([["tenants/looper", 120, 3, 1], ["tenants/calm", 2, 0, 0]]));
    let receipt = format!("receipt --epoch {}", stop["epoch"]);
    lab.kc(&receipt).prints("1 cut and 3 refused since");
    std::fs::write(lab.path("receipt"), lab.kc(&format!("{receipt} --json")).stdout).unwrap();
    lab.kc("verify receipt").exits(0);
}

#[test]
fn any_controller_shows_the_whole_fleet_once_and_etcd_is_written_only_when_somebody_asks() {
    let lab = Lab::without_controller();
    let etcd = Etcd::start(&lab);
    let [_first, second] = [7117, 7118].map(|port| lab.controller_on(port, &etcd.option()));
    let [here, there, spare] = [7117, 7118, 7119].map(|port| lab.at(port).to_string());
    let (a, b) = (guard_at(&lab, "a", &here), guard_at(&lab, "b", &format!("{there},{spare}")));
    let _third = lab.controller_on(7119, &etcd.option());
    let is_written = || !etcd.ctl(&lab, "get --keys-only /killcord/activity").stdout.is_empty();
    work(&a, "tenants/x", 100);
    work(&b, "tenants/x", 20);
    std::thread::sleep(crate::support::LEASE);
    assert!(!is_written());

    let is_whole_at = |url: &String| {
        let top = lab.command("top --json").env("KILLCORD_URL", url).run().exits(0).json();
        let is_exact = top["total"]["estimate"] == false;
        assert!(!is_exact || top["total"]["actions"].as_u64() <= Some(120), "{top}");
        is_exact && tenants(&top) == json!([["tenants/x", 120, 0, 0]])
    };
    eventually("the whole fleet", || [&here, &there, &spare].into_iter().all(is_whole_at));
    assert!(is_written());
    drop(second);
    eventually("the whole fleet again", || [&here, &spare].into_iter().all(is_whole_at));
}
