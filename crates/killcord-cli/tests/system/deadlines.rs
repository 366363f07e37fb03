//! How pauses and tokens end: by themselves under a wrong wall clock, or not at all.

use std::time::{Duration, Instant};

use crate::support::{ADMIN, Lab, eventually};

#[test]
fn a_restart_into_next_year_ends_nothing_early() {
    const LASTS: Duration = Duration::from_secs(5);
    let mut lab = Lab::new();
    let (_worker, effects) = lab.worker("a", "--scope prod/a");
    let began = Instant::now();
    let token = lab.token("ci", "--role viewer --expires 5s");
    lab.kc("pause prod --for 5S").exits(0).prints("it lifts itself at about");
    let paused_at = effects.count();

    lab.kill_controller();
    let mut serve = lab.serve();
    serve.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketime.so.1");
    serve.env("FAKETIME", "+400d").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    lab.start_controller_by(serve);
    let (mut has_expired, mut has_resumed) = (false, false);
    eventually("both ends", || {
        has_expired = !lab.kc_as(&token, "status").status.success();
        has_resumed = effects.count() > paused_at;
        assert!(!(has_expired || has_resumed) || began.elapsed() >= LASTS);
        has_expired && has_resumed
    });
    lab.kc("log").prints("the token ci expires at").prints("has expired").prints("time is over");
}

#[test]
fn terms_that_cannot_be_kept_are_refused_or_warned_of() {
    let lab = Lab::new();
    for wrong in
        ["pause a --for 0s", "pause a --for 30", "pause a --for 1h --lock", "stop a --for 1h"]
    {
        lab.kc(wrong).exits(2);
    }
    lab.kc("pause a --id same").exits(6);
    lab.kc("pause a --id same --lock").exits(6).complains("is not locked");
    lab.kc("pause a --id same --for 1h").exits(6).complains("has another end");
    lab.kc("pause c --for 1h").exits(6);
    lab.kc("rule set --all").exits(0).complains("--override").complains("on c will no longer lift");
    lab.kc("pause b --for 1h").exits(6).complains("will not lift itself");
    lab.kc("rule list").exits(0).prints("everything");
}

#[test]
fn a_worker_that_is_held_both_by_name_and_by_scope_is_shown_so() {
    let lab = Lab::new();
    let (_worker, effects) = lab.worker("w1", "--scope prod/web");
    lab.kc("pause --worker w1").exits(0);
    let (_, found) = lab.http(ADMIN, "GET /v1/status?find=prod/web", "");
    assert_eq!(found["stops"][0]["worker"], "w1");
    lab.kc("pause prod").exits(0);
    lab.kc("resume --worker w1 --yes").exits(7).complains("still covers that worker");
    effects.assert_still();
}
