//! Budgets, judged by the effects that racing workers make.

use std::thread;

use killcord::{Grant, Guard, Refusal};
use serde_json::Value;

use crate::support::{Effects, Lab, Run, eventually};

const EMAILS: &str = "budget set emails --scope tools/email --each tenants --per 1mo";

fn guard(lab: &Lab, name: &str) -> Guard {
    let options = lab.guard(&format!("prod/{name}")).watch("tenants").watch("tools");
    options.name(name).connect_blocking().unwrap()
}

fn email_for(guard: &Guard, tenant: &str) -> Grant {
    guard.grant().unwrap().derive(tenant).unwrap().derive("tools/email").unwrap()
}

fn send(grant: &Grant, effects: &Effects) -> Result<(), Refusal> {
    grant.allowed_blocking(None)?;
    grant.begin("send").map(|_action| effects.make())
}

fn counts(lab: &Lab) -> Value {
    lab.kc("budget list --json").exits(0).json()["budgets"][0]["counts"].clone()
}

#[test]
fn threads_that_ask_first_and_then_begin_make_exactly_the_limit() {
    let (lab, workers) = (Lab::new(), ["a", "b", "c"]);
    let (guards, effects) = (workers.map(|name| guard(&lab, name)), lab.effects("emails"));
    lab.kc(&format!("{EMAILS} --limit 300 --then stop"))
        .exits(0)
        .prints("3 of 3 workers confirmed");
    thread::scope(|threads| {
        for grant in guards
            .iter()
            .cycle()
            .take(9)
            .map(|guard| email_for(guard, "tenants/looper"))
            .collect::<Vec<_>>()
        {
            let effects = &effects;
            threads
                .spawn(move || while send(&grant, effects).err().is_none_or(|it| it.is_held()) {});
        }
    });
    assert_eq!(effects.count(), 300);
    send(&email_for(&guards[0], "tenants/calm"), &effects).unwrap();
    lab.kc("budget list").prints("300 of 300").prints("tripped at epoch");
    lab.kc("log").prints("stop tenants/looper, by (budget emails)");
    lab.kc("budget reset EMAILS tenants/looper").exits(0).complains("is still in force");
    lab.kc("resume tenants/looper --yes").exits(0);
    eventually("the news of the resume", || {
        guards[0].grant().unwrap().derive("tenants/looper").is_ok()
    });
    send(&email_for(&guards[0], "tenants/looper"), &effects).unwrap();
}

#[test]
fn a_programs_own_unit_is_counted_across_a_restart_and_held_after_a_restore() {
    let mut lab = Lab::new();
    let (guard, effects) = (guard(&lab, "a"), lab.effects("batches"));
    lab.kc(&format!("{EMAILS} --limit 100 --unit Emails --then pause")).exits(0);
    let batch = email_for(&guard, "tenants/a").spending(&[("emails", 30.0)]).unwrap();
    (0..2).for_each(|_| send(&batch, &effects).unwrap());
    lab.kc("backup saved").exits(0);
    lab.kill_controller();
    lab.start_controller();
    send(&batch, &effects).unwrap();
    eventually("the trip", || {
        batch.begin("send").is_err_and(|it| matches!(it, Refusal::Paused { .. }))
    });
    assert_eq!(counts(&lab)[0]["spent"], 90.0);
    lab.kc("resume tenants/a --yes").exits(0).complains("grants nothing more");

    lab.kill_controller();
    lab.kc("restore saved --data data --yes").exits(0);
    lab.start_controller();
    lab.kc("resume --all --yes").exits(0);
    lab.kc("budget list").complains("history was lost");
    eventually("the hold", || {
        let tried =
            guard.grant().and_then(|it| it.derive("tools/email")?.spending(&[("emails", 1.0)]));
        tried
            .is_ok_and(|it| it.begin("send").unwrap_err().to_string().contains("until it is reset"))
    });
    lab.kc("budget reset emails").exits(0);
    send(&email_for(&guard, "tenants/a").spending(&[("emails", 100.0)]).unwrap(), &effects)
        .unwrap();
}

#[test]
fn a_budget_that_cannot_be_meant_is_refused_with_its_cause() {
    let lab = Lab::new();
    for (options, cause) in [
        ("--limit 0 --per 1h --then wait", "above zero"),
        ("--limit 1,000 --per 1h --then wait", "no comma"),
        ("--limit -1 --per 1h --then wait", "from 0"),
        ("--limit 0.5 --per 1h --then wait", "whole number"),
        ("--limit 1 --per 7m --then wait", "divide a day"),
        ("--limit 1 --per 1h --then kill", "notify, wait, pause, stop"),
    ] {
        lab.kc(&format!("budget set b --scope tools {options}")).exits(2).complains(cause);
    }
    lab.kc("budget set B --scope Tool --limit 1 --per 1H --then WAIT")
        .exits(0)
        .complains("check the scope");
    lab.kc("budget reset b tenants/a").exits(1).complains("has one count");
    lab.kc("budget remove c").exits(1).complains("no budget is named");
    let viewer = lab.token("viewer", "--role viewer");
    lab.command("budget remove b")
        .env("KILLCORD_TOKEN", viewer)
        .run()
        .exits(1)
        .complains("may not change budgets");
}
