//! Controllers that share etcd. Whole zones fail in `killcord-chaos`.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::support::{ADMIN, Etcd, LEASE, Lab, Mode, Proxy, Run, eventually};

/// What `etcdctl` is told, to let the user `kc` in and keep others out.
const ENABLING_AUTH: [&str; 6] = [
    "user add root:r",
    "user add kc:hunter2",
    "role add kc",
    "role grant-permission kc --prefix readwrite /killcord/",
    "user grant-role kc kc",
    "auth enable",
];

fn on_etcd() -> (Etcd, Lab) {
    let mut lab = Lab::without_controller();
    let etcd = Etcd::start(&lab);
    lab.controller = Some(lab.controller_on(7117, &etcd.option()));
    (etcd, lab)
}

#[test]
fn any_controller_takes_a_stop_and_all_give_its_verdict() {
    let (etcd, lab) = on_etcd();
    let (_second, other) = (lab.controller_on(7118, &etcd.option()), lab.at(7118).to_string());
    let (here, effects_here) = lab.worker("here", "--scope prod/a");
    let (there, effects_there) = lab.worker_at(&other, "there", "--scope prod/b");
    let (_spared, spared) = lab.worker_at(&other, "spared", "--scope test");

    let stop = lab.kc("stop prod --json --id once").exits(0).json();
    effects_here.assert_still();
    effects_there.assert_still();
    spared.assert_growing();
    here.finish().exits(77);
    there.finish().exits(77);
    assert_eq!(
        lab.command("stop prod --json --id once").env("KILLCORD_URL", &other).run().exits(0).json(),
        stop
    );
    assert_eq!(stop["counts"]["stopped"], 2);

    let _stranger = lab.controller_on(7119, &format!("{} --etcd-prefix /other/", etcd.option()));
    lab.command("check --scope prod").env("KILLCORD_URL", lab.at(7119).to_string()).run().exits(0);
}

#[test]
fn an_idle_fleet_writes_nothing_and_its_renewals_share_barriers() {
    let (etcd, lab) = on_etcd();
    let joining = (0..100)
        .map(|number| lab.guard(&format!("idle/{number}")).lease(Duration::from_secs(5)).connect());
    let guards = tokio::runtime::Runtime::new()
        .unwrap()
        .block_on(futures_util::future::try_join_all(joining))
        .unwrap();
    let (began, before) = (Instant::now(), etcd.status(&lab));
    std::thread::sleep(Duration::from_secs(6));
    let after = etcd.status(&lab);
    assert_eq!(after["header"]["revision"], before["header"]["revision"]);
    let barriers = after["raftIndex"].as_u64().unwrap() - before["raftIndex"].as_u64().unwrap();
    assert!((1..=25 * began.elapsed().as_secs()).contains(&barriers), "{barriers}");
    guards.iter().for_each(|guard| guard.grant().unwrap().check().unwrap());
}

#[test]
fn a_stop_whose_write_timed_out_is_committed_once() {
    let (etcd, lab) = on_etcd();
    let (worker, effects) = lab.worker("a", "--scope prod");
    etcd.process.signal(Signal::SIGSTOP);
    lab.kc("stop prod --id late").exits(1).complains("not known to be committed");
    effects.assert_still();
    etcd.process.signal(Signal::SIGCONT);
    worker.finish().exits(77);
    lab.kc("stop prod --id late").exits(0);
    assert_eq!(lab.status()["stops_total"], 1);
}

#[test]
fn status_check_and_resume_move_on_from_a_controller_that_cannot_use_its_store() {
    let (_etcd, lab) = on_etcd();
    let cable = Proxy::to(lab.at(2379));
    let _stale = lab.controller_on(7118, &format!("--etcd {}", cable.url));
    cable.set(Mode::Close);
    lab.kc("pause prod").exits(6);

    let (stale, healthy) = (lab.at(7118).to_string(), lab.url());
    let at = |urls: &str, arguments: &str| lab.command(arguments).env("KILLCORD_URL", urls).run();
    at(&stale, "status").exits(0).prints("may be out of date").prints("in force: 0");
    at(&stale, "check --scope test").exits(75);
    // The first controller is chosen at random.
    let both = format!("{stale},{stale},{stale},{healthy}");
    for _ in 0..3 {
        at(&both, "status").exits(0).prints("in force: 1");
        at(&both, "check --scope test").exits(0);
    }
    at(&both, "check --scope prod").exits(75);
    at(&both, "resume prod --yes").exits(0);
}

#[test]
fn a_stop_passes_black_holes_and_slow_replies_and_is_committed_once() {
    let lab = Lab::new();
    let (_worker, effects) = lab.worker("a", "--scope prod");
    let (hole, slow) = (lab.proxy(), lab.proxy());
    hole.set(Mode::Hang);
    slow.set(Mode::HoldReplies);
    for round in 1..=6 {
        let urls = format!("{},{},{}", hole.url, slow.url, lab.url());
        lab.command("stop prod --allow-unmatched").env("KILLCORD_URL", urls).run().exits(0);
        assert_eq!(lab.status()["stops_total"], round);
    }
    effects.assert_still();
}

#[test]
fn a_controller_passes_over_a_silent_member_and_outlives_a_compaction() {
    let lab = Lab::without_controller();
    let (etcd, hole) = (Etcd::start(&lab), Proxy::to(lab.at(2379)));
    hole.set(Mode::Hang);
    let _controller = lab.controller_on(7117, &format!("--etcd {},{}", hole.url, etcd.url));
    let (worker, _) = lab.worker("a", "--scope prod");
    etcd.ctl(&lab, &format!("compact {}", etcd.status(&lab)["header"]["revision"])).exits(0);
    lab.kc("stop prod").exits(0);
    worker.finish().exits(77);
}

#[test]
fn etcd_is_reached_with_a_client_certificate() {
    let lab = Lab::without_controller();
    lab.certificate("member");
    lab.certificate("client");
    let etcd = Etcd::with(
        &lab,
        "https",
        "--cert-file member.pem --key-file member.key --client-cert-auth --trusted-ca-file ca.pem",
        "--cacert ca.pem --cert client.pem --key client.key",
    );
    let trusting = format!("{} --etcd-ca ca.pem", etcd.option());
    let refused = [etcd.option(), trusting.clone()]
        .map(|options| lab.command(&format!("serve --listen 127.0.0.1:0 {options}")).start());
    let _controller = lab
        .controller_on(7117, &format!("{trusting} --etcd-cert client.pem --etcd-key client.key"));
    lab.kc("stop prod --allow-unmatched").exits(0);
    let metrics = || lab.http(ADMIN, "GET /metrics", "").1.to_string();
    eventually("a look at etcd's size", || metrics().contains("store_used_ratio 0.0"));
    let [distrustful, anonymous] = refused.map(|serve| serve.finish().exits(1));
    distrustful.complains("certificate");
    anonymous.complains("Check --etcd and its options");
}

#[test]
fn a_login_to_etcd_is_made_again_when_its_token_expires() {
    let lab = Lab::without_controller();
    let etcd = Etcd::with(&lab, "http", "--auth-token-ttl 1 --bcrypt-cost 4", "");
    for line in ENABLING_AUTH {
        etcd.ctl(&lab, line).exits(0);
    }
    let options = format!("{} --etcd-user kc --etcd-password-file password", etcd.option());
    fs::write(lab.path("password"), "hunter3\n").unwrap();
    assert!(
        !lab.kc(&format!("serve --listen 127.0.0.1:0 {options}"))
            .exits(1)
            .complains("authentication failed")
            .stderr
            .contains("hunter")
    );

    fs::write(lab.path("password"), "hunter2\r\n").unwrap();
    let _controller = lab.controller_on(7117, &options);
    let logins = || {
        let metrics =
            lab.program("curl").args(["-s", &format!("{}/metrics", etcd.url)]).run().stdout;
        metrics
            .lines()
            .find(|line| line.starts_with("grpc_server_started_total{grpc_method=\"Authenticate\""))
            .unwrap()
            .to_owned()
    };
    let before = logins();
    std::thread::sleep(Duration::from_secs(4));
    lab.kc("stop prod --allow-unmatched").exits(0);
    assert_ne!(logins(), before);
}

#[test]
fn a_controller_with_a_login_serves_before_during_and_after_auth_enable() {
    let lab = Lab::without_controller();
    let etcd = Etcd::with(&lab, "http", "--bcrypt-cost 4", "");
    fs::write(lab.path("password"), "hunter2").unwrap();
    let options = format!("{} --etcd-user kc --etcd-password-file password", etcd.option());
    let _controller = lab.controller_on(7117, &options);
    let (_worker, effects) = lab.worker("a", "--scope prod");
    let afterwards =
        ["--user root:r role add another", "--user root:r auth disable", "auth enable"];
    for line in ENABLING_AUTH.into_iter().chain(afterwards) {
        etcd.ctl(&lab, line).exits(0);
        assert_eq!(lab.http(ADMIN, "POST /v1/stops", r#"{"scope": "test"}"#).0, 200, "{line}");
    }
    std::thread::sleep(LEASE);
    effects.assert_growing();
}

#[test]
fn a_member_that_says_too_many_requests_is_passed_over() {
    let lab = Lab::without_controller();
    let (etcd, busy) = (Etcd::start(&lab), lab.at(2381));
    let refusing = format!(
        "frontend busy\n mode http\n timeout client 30s\n bind {busy} proto h2\n http-request return \
         status 200 hdr grpc-status 8 hdr grpc-message \"etcdserver: too many requests\"\n"
    );
    fs::write(lab.path("busy.cfg"), refusing).unwrap();
    let _haproxy = lab.program("haproxy").args(["-db", "-f", "busy.cfg"]).start();
    eventually("HAProxy's start", || std::net::TcpStream::connect(busy).is_ok());
    lab.kc(&format!("serve --listen 127.0.0.1:0 --etcd {busy}"))
        .exits(1)
        .complains("too many requests");
    let _controller = lab.controller_on(7117, &format!("--etcd {busy},{}", etcd.url));
    let (worker, _) = lab.worker("a", "--scope prod");
    lab.kc("stop prod").exits(0);
    worker.finish().exits(77);
}

#[test]
fn status_doctor_and_the_metrics_warn_once_etcd_is_half_full() {
    let lab = Lab::without_controller();
    let etcd = Etcd::with(&lab, "http", "--quota-backend-bytes 4194304", "");
    let _controller = lab.controller_on(7117, &etcd.option());
    let share_used = || {
        let metrics = lab.http(ADMIN, "GET /metrics", "").1;
        let mut lines = metrics.as_str().unwrap().lines();
        lines
            .find_map(|it| it.strip_prefix("killcord_store_used_ratio ")?.parse::<f64>().ok())
            .unwrap()
    };
    eventually("a look at etcd's size", || share_used() > 0.0);
    assert!(lab.status()["warnings"].is_null());
    for key in 0..22 {
        etcd.ctl(&lab, &format!("put filler/{key} {}", "x".repeat(100_000))).exits(0);
    }
    eventually("another look", || share_used() > 0.5);
    lab.kc("status").exits(0).prints("WARNING: etcd has used").prints("of its quota of 4 MiB");
    lab.kc("doctor").prints("of its quota");
}

#[test]
fn a_ledger_moves_to_etcd_whole_and_no_worker_is_ended() {
    let mut lab = Lab::new();
    let (etcd, token) = (Etcd::start(&lab), lab.token("fleet", "--role worker"));
    let effects = lab.effects("a");
    let mut worker = lab
        .supervise("--name a --scope prod", &effects.busy())
        .env("KILLCORD_TOKEN", token)
        .start();
    effects.assert_growing();
    let stop = lab.kc("stop other --json --allow-unmatched").exits(0).json();
    let migrate = format!("migrate --data data {}", etcd.option());
    lab.kc(&migrate).exits(1).complains("another `killcord serve`");

    lab.kill_controller();
    lab.kc(&migrate).exits(0);
    // As if it had crashed after retiring the folder.
    etcd.ctl(&lab, "del --prefix /killcord/").exits(0);
    lab.serve().run().exits(1).complains("has moved to /killcord");
    lab.kc(&migrate).exits(0);
    lab.kc(&format!("{migrate} --etcd-prefix /twin")).exits(1).complains("two live copies");
    std::thread::sleep(LEASE);
    effects.assert_still();

    let _controller = lab.controller_on(7117, &etcd.option());
    effects.assert_growing();
    assert!(worker.is_running());
    assert_eq!(lab.verdict(&stop), stop);
    lab.kc("stop prod").exits(0);
    lab.kc(&migrate).exits(0);
    assert_eq!(lab.status()["stops_total"], 2);
}

#[test]
fn a_migration_leaves_another_ledger_alone() {
    let (etcd, lab) = on_etcd();
    drop(lab.controller_on(7118, "--data data"));
    lab.kc(&format!("migrate --data data {}", etcd.option()))
        .exits(1)
        .complains("holds another ledger");
    lab.controller_on(7118, "--data data");
}

#[test]
fn a_backup_is_restored_under_running_controllers() {
    let (etcd, lab) = on_etcd();
    let (worker, effects) = lab.worker("a", "--scope prod");
    lab.kc("backup saved").exits(0);
    let restored = lab.kc(&format!("restore saved --yes --json {}", etcd.option())).exits(0).json();
    worker.finish().exits(77);
    effects.assert_still();
    eventually("the new ledger", || {
        lab.status()["trouble"].is_null() && lab.status()["ledger"] == restored["ledger"]
    });
}

#[test]
fn whoever_reaches_the_store_can_replace_a_lost_admin_token() {
    let (etcd, lab) = on_etcd();
    let token = lab.kc_as("unknown", &format!("token reset-admin {}", etcd.option())).value();
    lab.kc_as(&token, "token list").exits(0);
    lab.kc_as(ADMIN, "token list").exits(1);

    let mut lab = Lab::new();
    lab.kill_controller();
    let token = lab.kc("token reset-admin --data data").value();
    lab.start_controller();
    lab.kc_as(&token, "log").exits(0).prints("rotate token admin");
    lab.kc_as(ADMIN, "log").exits(1);
}
