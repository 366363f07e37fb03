//! What an operator is told when something is wrong.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::{Lab, Run, eventually};

#[test]
fn an_outage_names_each_address_and_never_advises_a_second_ledger() {
    let (lab, other) = (Lab::without_controller(), Lab::without_controller());
    let urls = format!("{},{}", lab.url(), other.url());
    for (command, status) in [("stop prod", 1), ("status", 1), ("run --scope prod -- true", 75)] {
        let ran = lab.command(command).env("KILLCORD_URL", &urls).run().exits(status);
        assert!(!ran.stderr.contains("killcord serve"), "{ran:?}");
        [lab.url(), other.url()]
            .iter()
            .fold(ran, |ran, url| ran.complains(&format!("{url}: Connection refused")));
    }
    lab.kc("stop prod").complains("go on when one returns").complains("--keep-trying");
}

#[test]
fn a_stop_that_keeps_trying_ends_a_held_worker_once_a_controller_returns() {
    let mut lab = Lab::new();
    let (worker, effects) = lab.worker("a", "--scope prod");
    lab.kill_controller();
    let stop = lab.command("stop prod --keep-trying --allow-unmatched").start();
    eventually("the warning", || stop.stderr().contains("still trying"));
    lab.start_controller();
    stop.finish().exits(0);
    worker.finish().exits(77);
    effects.assert_still();
}

#[test]
fn a_proxy_that_drops_websockets_is_named_by_workers_and_by_doctor() {
    let lab = Lab::new();
    let (near, far) = (lab.at(7200), lab.address);
    let rules = format!(
        "listen p\n mode http\n bind {near}\n http-request del-header upgrade\n server s {far}\n"
    );
    fs::write(lab.path("haproxy.cfg"), rules).unwrap();
    let _haproxy = lab.program("haproxy").args(["-db", "-f", "haproxy.cfg"]).start();
    let through = |command: &str| lab.command(command).env("KILLCORD_URL", near.to_string()).run();
    eventually("the proxy's start", || through("status").status.success());
    through("run --scope prod -- true").exits(75).complains("must pass WebSockets");
    through("doctor").exits(1).prints("must pass WebSockets");
}

#[test]
fn a_viewer_is_told_that_the_stop_was_refused_and_who_may() {
    let lab = Lab::new();
    let ran = lab.kc_as(&lab.token("v", "--role viewer"), "stop prod --keep-trying").exits(1);
    assert!(!ran.stderr.contains("repeat") && !ran.stderr.contains("not known"), "{ran:?}");
    ran.complains("was refused").complains("`operator` or `stopper`");
}

#[test]
fn every_command_has_the_same_word_for_a_dead_worker() {
    let lab = Lab::new();
    let (worker, _) = lab.worker("a", "--scope prod");
    worker.signal(Signal::SIGKILL);
    lab.await_presence("a", "lost");
    for command in ["status", "stop prod --dry-run", "drill --all", "stop prod"] {
        let ran = lab.kc(command).prints("lapsed");
        assert!(!ran.stdout.contains("lost") && !ran.stdout.contains("silent"), "{ran:?}");
    }
}

#[test]
fn a_mistyped_resume_shows_what_is_in_force_nearby() {
    let lab = Lab::new();
    lab.kc("stop prod/billing").exits(6);
    for typed in ["prod/biling", "2"] {
        lab.kc(&format!("resume {typed} --yes")).exits(0).complains("stop 2 on prod/billing");
    }
}

#[test]
fn a_backup_with_a_byte_order_mark_is_restored_and_one_in_utf_16_is_explained() {
    let lab = Lab::new();
    lab.kc("backup plain").exits(0);
    let text = format!("\u{feff}{}\r\n", fs::read_to_string(lab.path("plain")).unwrap());
    fs::write(lab.path("marked"), &text).unwrap();
    lab.kc("restore marked --data restored --yes").exits(0);
    let wide: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(lab.path("wide"), wide).unwrap();
    lab.kc("restore wide --data other --yes").exits(1).complains("UTF-16");
}
