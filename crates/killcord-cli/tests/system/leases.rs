//! Workers that hear nothing, and controllers that go away.

use std::net::{TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use killcord::Refusal;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use crate::support::{ADMIN, LEASE, Lab, Mode, Run, eventually, sleep_until};

fn a_worker_that_hears_nothing(cut: Mode) {
    let lab = Lab::new();
    let proxy = lab.proxy();
    let (cut_off, effects) = lab.worker_at(&proxy.url, "b", "--scope prod/b");
    let _healthy = lab.worker("a", "--scope prod/a");

    proxy.set(cut);
    let lease_ends = Instant::now() + LEASE;
    let early = lab.kc("stop prod --id inc --json --timeout 200ms").exits(4).json();
    assert_eq!((&early["state"], &early["fenced_ms"]), (&json!("committed"), &json!(null)));
    sleep_until(lease_ends);
    let at_lease_end = effects.count();

    lab.kc("stop prod --id inc")
        .exits(3)
        .prints("fenced")
        .prints("lapsed  b")
        .complains("killcord forget");
    let stop = lab.verdict(&early);
    assert_eq!(stop["counts"], json!({"waiting": 0, "lapsed": 1, "draining": 0, "stopped": 1}));
    assert!(
        stop["fenced_ms"].as_f64().unwrap() >= 1.25 * 2000.0,
        "the lease was not waited out: {stop}"
    );

    lab.kc("resume prod --yes").exits(0);
    proxy.set(Mode::Open);
    cut_off.finish().exits(77);
    assert_eq!(lab.await_state(&stop, "stopped")["fenced_ms"], stop["fenced_ms"]);
    assert_eq!(effects.count(), at_lease_end);
}

#[test]
fn a_worker_whose_connection_hangs_falls_silent_is_named_and_is_ended_on_its_return() {
    a_worker_that_hears_nothing(Mode::Hang);
}

#[test]
fn a_worker_whose_connection_closes_falls_silent_is_named_and_is_ended_on_its_return() {
    a_worker_that_hears_nothing(Mode::Close);
}

#[test]
fn a_reply_that_arrives_late_buys_no_time() {
    let (lab, lease) = (Lab::new(), Duration::from_secs(4));
    let proxy = lab.proxy();
    let guard = lab.guard("prod/a").url(&proxy.url).lease(lease).connect_blocking().unwrap();
    let grant = guard.grant().unwrap();

    proxy.set(Mode::HoldReplies);
    eventually("a renewal's reply", || proxy.held_replies() > 0);
    // Every renewal that the controller will ever see has been sent by now.
    let asked_by = Instant::now();
    proxy.set(Mode::Hang);
    sleep(lease / 8);
    proxy.set(Mode::HoldRequests);

    sleep_until(asked_by + lease);
    assert!(matches!(grant.check(), Err(Refusal::Lapsed { .. })), "{:?}", grant.check());
}

#[test]
fn killing_the_controller_straight_after_a_stop_loses_nothing() {
    let mut lab = Lab::new();
    let ticket = lab.kc("ticket --scope prod/a").value();
    let _worker = lab.worker("a", "--scope prod/a");
    let stop = lab.kc("stop prod --json").exits(0).json();
    lab.kill_controller();
    lab.start_controller();

    assert_eq!(lab.status()["stops"], json!([stop]));
    lab.kc(&format!("check --ticket {ticket}")).exits(77);
    assert_eq!(
        lab.kc("stop other --json").exits(6).json()["epoch"],
        stop["epoch"].as_u64().unwrap() + 1
    );
}

#[test]
fn a_restart_does_not_take_a_cut_off_worker_for_stopped() {
    let mut lab = Lab::new();
    let proxy = lab.proxy();
    let _cut_off = lab.worker_at(&proxy.url, "b", "--scope prod/b");
    proxy.set(Mode::Close);
    lab.kill_controller();
    lab.start_controller();
    lab.kc("stop prod").exits(3).prints("lapsed  b");
}

#[test]
fn a_restart_that_takes_one_second_holds_no_worker() {
    let mut lab = Lab::new();
    let (supervised, effects) = lab.worker("a", "--scope prod/a --lease 5s");
    let guard = lab.guard("prod/b").lease(Duration::from_secs(5)).connect_blocking().unwrap();
    let action = guard.grant().unwrap().begin("long").unwrap();

    std::thread::scope(|threads| {
        let held = threads.spawn(|| action.interrupted_blocking(Some(Duration::from_secs(7))));
        sleep(Duration::from_millis(900));
        lab.kill_controller();
        sleep(Duration::from_secs(1));
        lab.start_controller();
        assert_eq!(held.join().unwrap(), None);
    });
    effects.assert_growing();
    assert_eq!(supervised.stderr(), "");
}

#[test]
fn a_long_outage_freezes_work_and_then_gives_it_back() {
    let mut lab = Lab::new();
    let (mut supervised, effects) = lab.worker("a", "--scope prod/a");
    let guard = lab.guard("prod/b").connect_blocking().unwrap();
    let grant = guard.grant().unwrap();
    let action = grant.begin("training").unwrap();

    lab.kill_controller();
    sleep(LEASE);
    let frozen_at = effects.count();
    assert!(matches!(grant.begin("more"), Err(Refusal::Lapsed { .. })));
    assert_eq!(action.cancelled_blocking(Some(LEASE * 2)), None);
    assert_eq!(effects.count(), frozen_at);

    lab.start_controller();
    effects.assert_growing();
    assert!(supervised.is_running());
    assert_eq!(grant.allowed_blocking(Some(Duration::from_secs(30))), Ok(()));
}

#[test]
fn a_worker_leaves_a_silent_address_for_another_without_being_held() {
    let lab = Lab::new();
    let proxies = [lab.proxy(), lab.proxy()];
    let urls = format!("{}, {}", proxies[0].url, proxies[1].url);
    let guard =
        lab.guard("prod/a").url(&urls).lease(Duration::from_secs(4)).connect_blocking().unwrap();
    let action = guard.grant().unwrap().begin("long").unwrap();
    for (silent, open) in [(0, 1), (1, 0)] {
        proxies[open].set(Mode::Open);
        proxies[silent].set(Mode::Hang);
        assert_eq!(action.interrupted_blocking(Some(Duration::from_millis(4500))), None);
    }
    drop(action);
    proxies[0].set(Mode::Open);
    lab.command("stop prod")
        .env("KILLCORD_URL", format!("{},{}", proxies[1].url, proxies[0].url))
        .run()
        .exits(0);
    assert_eq!(lab.status()["stops_total"], 1);
}

#[test]
fn the_controller_notices_silence_and_a_lost_worker_holds_up_no_later_stop() {
    let lab = Lab::new();
    let (hung, _) = lab.worker("a", "--scope prod/a --lease 1s");
    hung.signal(Signal::SIGSTOP);
    lab.await_presence("a", "lost");
    let stop = lab.kc("stop prod --json --timeout 0s").exits(3).json();
    assert_eq!(stop["unconfirmed"][0]["state"], "lapsed");
    hung.signal(Signal::SIGCONT);
    lab.await_state(&stop, "stopped");
}

#[test]
fn the_stream_passes_an_ordinary_load_balancer() {
    let lab = Lab::new();
    let front = TcpListener::bind((lab.address.ip(), 0)).unwrap().local_addr().unwrap();
    let timeouts = "timeout connect 1s\n timeout client 3s\n timeout server 3s";
    let config = format!(
        "defaults\n mode http\n {timeouts}\nlisten killcord\n bind {front}\n server one {}\n",
        lab.address
    );
    std::fs::write(lab.path("haproxy.cfg"), config).unwrap();
    let _haproxy = lab.program("haproxy").args(["-db", "-f", "haproxy.cfg"]).start();
    eventually("HAProxy's start", || TcpStream::connect(front).is_ok());

    let (worker, effects) = lab.worker_at(&format!("http://{front}"), "a", "--scope prod/a");
    sleep(LEASE * 2);
    assert_eq!(worker.stderr(), "");
    lab.command("stop prod").env("KILLCORD_URL", front.to_string()).run().exits(0);
    effects.assert_still();
}

#[test]
fn a_late_renewal_does_not_undo_a_newer_mark() {
    let lab = Lab::new();
    let (mut stream, entry) = (lab.stream(ADMIN), "ab".repeat(16));
    let mut ask = |frame: Value| {
        stream.send(Message::text(frame.to_string())).unwrap();
        stream.read().unwrap();
        lab.status()["workers"].as_array().unwrap().first().map(|worker| worker["marked"] == true)
    };
    let join = json!({"name": "x", "scopes": ["a"], "lease_ms": 60_000});
    let renewal = |number: u64, marks: u64| json!({"type": "renew", "entry": entry, "number": number, "have": 0, "join": join, "marks": marks});
    let witnessed = json!({"type": "goodbye", "entry": entry, "witnessed": true});

    assert_eq!(ask(renewal(1, 0)), Some(false));
    assert_eq!(ask(renewal(4, 3)), Some(true));
    assert_eq!(ask(renewal(3, 2)), Some(true));
    assert_eq!(ask(witnessed.clone()), Some(true));
    assert_eq!(ask(renewal(5, 4)), Some(false));
    assert_eq!(ask(renewal(2, 1)), Some(false));
    assert_eq!(ask(witnessed), None);
}

#[test]
fn a_lease_is_not_renewed_once_the_controller_allows_only_shorter_ones() {
    let mut lab = Lab::new();
    let (worker, effects) = lab.worker("a", "--scope prod");
    lab.kill_controller();
    let mut stricter = lab.serve();
    stricter.args(["--max-lease", "1s"]);
    lab.start_controller_by(stricter);
    eventually("the refusal", || worker.stderr().contains("--max-lease of 1s"));
    sleep(LEASE);
    effects.assert_still();
}
