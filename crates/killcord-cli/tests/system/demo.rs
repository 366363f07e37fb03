//! `killcord demo`.

use std::fs;

use nix::sys::signal::Signal;

use crate::support::{Lab, Run, descendants, eventually, is_running};

#[test]
fn the_demo_shows_the_five_rules_and_leaves_nothing_behind() {
    let lab = Lab::without_controller();
    fs::create_dir(lab.path("tmp")).unwrap();
    let report = lab.command("demo --json").env("TMPDIR", lab.path("tmp")).run().exits(0).json();
    let held: Vec<_> =
        report["rules"].as_array().unwrap().iter().map(|rule| rule["held"].as_bool()).collect();
    assert_eq!(held, [Some(true); 5], "{report}");
    assert_eq!(report["budget"]["held"], true, "{report}");
    assert_eq!(fs::read_dir(lab.path("tmp")).unwrap().count(), 0);
}

#[test]
fn ctrl_c_ends_the_demo_and_leaves_nothing_behind() {
    let lab = Lab::without_controller();
    fs::create_dir(lab.path("tmp")).unwrap();
    let demo = lab.command("demo").env("TMPDIR", lab.path("tmp")).start();
    eventually("the fleet's start", || demo.stdout().contains("Stop one zone"));
    let fleet = descendants(demo.pid());
    assert!(fleet.len() > 30, "{fleet:?}");
    demo.signal_group(Signal::SIGINT);
    demo.finish().exits(1).complains("interrupted");
    assert_eq!(fleet.into_iter().filter(|&pid| is_running(pid)).count(), 0);
    assert_eq!(fs::read_dir(lab.path("tmp")).unwrap().count(), 0);
}
