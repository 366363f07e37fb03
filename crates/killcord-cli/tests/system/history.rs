//! Crashes, broken disks, lost history, and workers that never come back.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use killcord::Refusal;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use crate::support::{ADMIN, LEASE, Lab, Mode, Run, eventually};

/// Gives the stop's epoch, if the controller lived to acknowledge it.
fn send_stop(address: std::net::SocketAddr, id: &str) -> Option<u64> {
    let body = json!({"scope": format!("jobs/{id}"), "id": id}).to_string();
    let head = format!(
        "POST /v1/stops HTTP/1.1\r\nHost: k\r\nAuthorization: Bearer {ADMIN}\r\nConnection: close"
    );
    let (mut socket, mut reply) = (TcpStream::connect(address).ok()?, String::new());
    socket
        .write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .ok()?;
    socket.read_to_string(&mut reply).ok()?;
    serde_json::from_str::<Value>(reply.split_once("\r\n\r\n")?.1).ok()?["epoch"].as_u64()
}

#[test]
fn through_hundreds_of_kills_no_acknowledged_stop_is_lost_and_no_epoch_is_used_twice() {
    let (mut lab, mut random) = (Lab::new(), fastrand::Rng::with_seed(4));
    let (address, mut acknowledged) = (lab.address, BTreeMap::new());
    let guard = lab
        .guard("consumer")
        .watch("jobs")
        .lease(Duration::from_secs(60))
        .connect_blocking()
        .unwrap();
    for round in 0..200 {
        // Waited for, so that there is something to lose however slow the machine is.
        let first = format!("{round}-first");
        let epoch = send_stop(address, &first).unwrap();
        assert_eq!(acknowledged.insert(epoch, first), None, "epoch {epoch} was used twice");
        std::thread::scope(|threads| {
            let sender = |sender| {
                let ids = (0..4).map(move |number| format!("{round}-{sender}-{number}"));
                threads.spawn(move || {
                    ids.map_while(|id| Some((send_stop(address, &id)?, id))).collect::<Vec<_>>()
                })
            };
            let senders = [0, 1, 2].map(sender);
            sleep(Duration::from_micros(random.u64(..12_000)));
            lab.kill_controller();
            for (epoch, id) in senders.into_iter().flat_map(|sender| sender.join().unwrap()) {
                assert_eq!(acknowledged.insert(epoch, id), None, "epoch {epoch} was used twice");
            }
        });
        lab.start_controller();
    }
    let log = lab.kc("log --json --limit 9999").exits(0).json();
    let stored: BTreeMap<_, _> = log["records"]
        .as_array()
        .unwrap()
        .iter()
        .map(|r| (r["epoch"].as_u64().unwrap(), &r["id"]))
        .collect();

    acknowledged.iter().for_each(|(epoch, id)| assert_eq!(stored.get(epoch), Some(&&json!(id))));
    // The guard has echoed signed heads throughout, and would have halted a controller that lost one.
    assert!(guard.close_blocking());
    assert_eq!(lab.status()["trouble"], Value::Null);
}

struct SmallDisk(PathBuf);

impl Drop for SmallDisk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).run();
    }
}

#[test]
fn a_full_disk_holds_the_fleet_and_the_stop_commits_when_it_has_room_again() {
    let mut lab = Lab::without_controller();
    let disk = SmallDisk(lab.path("data"));
    fs::create_dir(&disk.0).unwrap();
    Command::new("mount")
        .args(["-t", "tmpfs", "-o", "size=8m", "none"])
        .arg(&disk.0)
        .run()
        .exits(0);
    lab.start_controller();
    let ((covered, covered_effects), (_other, other_effects)) =
        (lab.worker("a", "--scope prod/a"), lab.worker("b", "--scope other"));
    assert!(fs::write(disk.0.join("filler"), vec![1; 9 << 20]).is_err());
    // The file has some free pages of its own, and these use them up.
    assert!((0..5000).any(|number| send_stop(lab.address, &format!("{number:0150}")).is_none()));

    lab.kc("stop prod --id inc")
        .exits(1)
        .complains("not known to be committed")
        .complains("No space left");
    sleep(LEASE);
    let held_at = covered_effects.assert_still();
    other_effects.assert_still();
    assert_eq!([lab.http("", "GET /healthz", "").0, lab.http("", "GET /readyz", "").0], [200, 503]);
    lab.kc("status").exits(0).prints("GIVING NO LEASES");

    fs::remove_file(disk.0.join("filler")).unwrap();
    covered.finish().exits(77);
    other_effects.assert_growing();
    assert_eq!(
        (covered_effects.count(), &lab.kc("status prod --json").json()["stops"][0]["id"]),
        (held_at, &json!("inc"))
    );
    assert_eq!(lab.http("", "GET /readyz", "").0, 200);
}

#[test]
fn a_damaged_ledger_is_refused_and_never_replaced() {
    let mut lab = Lab::new();
    lab.kc("stop prod --reason remember-this").exits(6);
    lab.kc("stop other").exits(6);
    lab.kill_controller();
    let file = lab.path("data/ledger.redb");
    let whole = fs::read(&file).unwrap();
    let mut altered = whole.clone();
    (0..whole.len())
        .filter(|&at| whole[at..].starts_with(b"remember-this"))
        .for_each(|at| altered[at] = b'x');

    for damaged in [
        altered,
        whole[..whole.len() / 2].to_vec(),
        whole[..100].to_vec(),
        vec![],
        vec![0; whole.len()],
    ] {
        fs::write(&file, &damaged).unwrap();
        lab.serve()
            .run()
            .exits(1)
            .complains("cannot open the ledger")
            .complains("killcord restore");
        assert_eq!(fs::metadata(&file).unwrap().len(), damaged.len() as u64);
    }
    fs::remove_file(&file).unwrap();
    lab.serve().run().exits(1).complains("cannot open the ledger");
    fs::write(&file, whole).unwrap();
    lab.start_controller();
    lab.kc("check --scope prod").exits(77);
}

#[test]
fn a_rolled_back_store_halts_until_an_admin_recovers() {
    let mut lab = Lab::with("--max-lease 2s");
    let ticket = lab.kc("ticket --scope queue/job").value();
    let (supervised, effects) = lab.worker("a", "--scope prod/a");
    let guard = lab.guard("prod/b").connect_blocking().unwrap();
    let old_grant = guard.grant().unwrap();
    lab.kc("recover --yes").exits(1).complains("no lost history");
    lab.kill_controller();
    let old_file = fs::read(lab.path("data/ledger.redb")).unwrap();
    lab.start_controller();
    let lost = lab.kc("stop prod/b --json").exits(0).json();
    lab.kill_controller();
    fs::write(lab.path("data/ledger.redb"), old_file).unwrap();
    lab.start_controller();

    eventually("the halt", || lab.kc("status").stdout.contains("history was lost"));
    lab.kill_controller();
    guard.close_blocking();
    lab.start_controller();
    assert_eq!(lab.http("", "GET /readyz", "").0, 503);
    lab.kc("check --scope other").exits(75);
    lab.kc("stop other").exits(1).complains("killcord recover");
    sleep(LEASE);
    let held_at = effects.assert_still();

    lab.kc("recover").exits(2).complains("tokens revoked in them will be valid again");
    let stop = lab.kc("recover --yes --json --never-fail-open").exits(0).json();
    assert!(
        stop["epoch"].as_u64() > lost["epoch"].as_u64() && lab.status()["ledger"] != lost["ledger"]
    );
    lab.kc("forget workers-before-recovery --yes").exits(1).complains("may still hold a lease");
    supervised.finish().exits(77);
    assert!(effects.count() == held_at && old_grant.check().is_err());
    assert!(lab.await_state(&stop, "fenced")["fenced_ms"].as_f64() >= Some(2500.0));

    lab.await_presence("workers-before-recovery", "lost");
    assert_eq!(lab.verdict(&stop)["state"], "fenced");
    lab.kc("forget workers-before-recovery --yes").exits(0);
    assert_eq!(lab.verdict(&stop)["state"], "stopped");
    lab.kc("resume --all --yes").exits(0);
    lab.kc(&format!("check --ticket {ticket}")).exits(77);
    lab.supervise("--scope prod/a", "true").run().exits(0);
}

#[test]
fn a_backup_taken_while_serving_restores_as_a_successor_that_workers_join() {
    let mut lab = Lab::with("--max-lease 2s");
    let guard = lab.guard("prod/a").connect_blocking().unwrap();
    let old_grant = guard.grant().unwrap();
    lab.token("leaked", "--role operator");
    lab.kc("stop kept").exits(6);
    lab.kc("backup backup.json").exits(0);
    lab.kc("token revoke leaked").exits(0);
    let newest = lab.kc("stop lost --json").exits(6).json();

    let restore = "restore backup.json --data data --max-lease 2s";
    lab.kc(&format!("{restore} --yes")).exits(1).complains("another `killcord serve`");
    lab.kill_controller();
    lab.kc(restore).exits(2).complains("valid again: leaked");
    let stop = lab.kc(&format!("{restore} --yes --json --never-fail-open")).exits(0).json();
    assert!(stop["epoch"].as_u64() > newest["epoch"].as_u64());
    lab.start_controller();

    eventually("the old grant to be void", || old_grant.check() == Err(Refusal::OtherLedger));
    lab.kc("resume --all --yes").exits(0);
    eventually("a new grant", || guard.grant().is_ok_and(|grant| grant.check().is_ok()));
    assert_eq!(lab.status()["trouble"], Value::Null, "a retired ledger's head halts nothing");
    lab.kc("check --scope kept").exits(77);
    // Workers of the lost records may be anywhere, so no stop is `stopped` before the admin's word.
    lab.kc("stop prod").exits(3).prints("workers-before-recovery");
}

#[test]
fn a_backup_may_be_reformatted_but_not_cut_or_edited() {
    let lab = Lab::new();
    lab.kc("stop prod").exits(6);
    lab.kc("backup backup.json").exits(0);
    let whole = fs::read_to_string(lab.path("backup.json")).unwrap();
    let restore = |text: &str| {
        fs::write(lab.path("copy"), text).unwrap();
        lab.kc("restore copy --data restored --yes")
    };
    restore(&whole[..whole.len() - 9]).exits(1).complains("not a whole backup");
    restore(&whole.replace("\"prod\"", "\"prud\"")).exits(1).complains("checksum");
    assert!(!lab.path("restored/ledger.redb").exists());
    restore(&format!("{:#}", serde_json::from_str::<Value>(&whole).unwrap()).replace('\n', "\r\n"))
        .exits(0);
}

#[test]
fn a_forged_or_foreign_head_halts_nothing() {
    let (lab, foreign) = (Lab::new(), Lab::new());
    let renew = |lab: &Lab, head: &Value| {
        let join = json!({"name": "x", "scopes": ["a"], "lease_ms": 1000});
        let mut stream = lab.stream(ADMIN);
        let renewal = json!({"type": "renew", "entry": "ab".repeat(16), "number": 1, "have": 0, "join": join, "head": head});
        stream.send(Message::text(renewal.to_string())).unwrap();
        serde_json::from_str::<Value>(stream.read().unwrap().to_text().unwrap()).unwrap()
    };
    let [own, theirs] =
        [&lab, &foreign].map(|lab| renew(lab, &Value::Null)["update"]["head"].clone());
    let with = |head: &Value, field: &str, value: Value| {
        let mut head = head.clone();
        head[field] = value;
        head
    };
    for head in [
        with(&own, "epoch", json!(99)),
        with(&own, "hash", json!("00".repeat(32))),
        with(&theirs, "ledger", own["ledger"].clone()),
        theirs,
    ] {
        assert_eq!(renew(&lab, &head)["error"]["code"], "other_ledger");
    }
    assert_eq!(
        (renew(&lab, &own)["type"].as_str(), lab.http("", "GET /readyz", "").0),
        (Some("lease"), 200)
    );
}

#[test]
fn a_worker_takes_no_lease_from_an_emptied_controller() {
    let mut lab = Lab::new();
    let (_worker, effects) = lab.worker("a", "--scope prod/a");
    lab.kill_controller();
    fs::remove_dir_all(lab.path("data")).unwrap();
    lab.start_controller();
    sleep(LEASE);
    effects.assert_still();
    assert_eq!(
        (lab.http("", "GET /readyz", "").0, &lab.status()["workers_total"]),
        (200, &json!(0))
    );
}

#[test]
fn forget_counts_a_lost_worker_as_stopped_and_says_so() {
    let lab = Lab::new();
    // Without a note, as on another host: its successor would otherwise say its goodbye.
    let mut dead = lab.supervise("--name a --scope prod/a --lease 1s", &lab.effects("a").busy());
    let dead = dead.env("KILLCORD_WITNESS", "off").start();
    lab.effects("a").assert_growing();
    lab.kc("forget a --yes").exits(1).complains("may still hold a lease");
    drop(dead);
    lab.await_presence("a", "lost");
    let _successor = lab.guard("prod/a").name("a").connect_blocking().unwrap();
    let stop = lab.kc("stop prod --json").exits(3).json();

    lab.kc("forget A --yes --reason pod-deleted").exits(0);
    let verdict = lab.verdict(&stop);
    assert_eq!((&verdict["state"], &verdict["forgotten"]), (&json!("stopped"), &json!(["a"])));
    lab.kc("log")
        .prints("forget a, by admin")
        .prints("pod-deleted")
        .prints("1 only by being forgotten");
    assert_eq!(lab.status()["workers_total"], 1);
}

#[test]
fn forget_after_spares_later_stops_raises_no_verdict_and_skips_a_marked_worker() {
    let lab = Lab::with("--forget-after 2s");
    let proxy = lab.proxy();
    let guard = lab
        .guard("prod/a")
        .watch("tools")
        .name("away")
        .url(&proxy.url)
        .lease(LEASE / 2)
        .connect_blocking()
        .unwrap();
    let grant = guard.grant().unwrap();
    drop(lab.worker("marked", "--scope marked --lease 1s --cleanup true"));
    proxy.set(Mode::Close);
    let earlier = lab.kc("stop tools/x --json").exits(3).json();

    eventually("the worker to be forgotten", || {
        lab.kc("log").stdout.contains("forget away, by (controller)")
    });
    lab.kc("stop tools/y --allow-unmatched").exits(0);
    assert_eq!(lab.verdict(&earlier)["unconfirmed"][0]["name"], "away");
    lab.kc("stop marked").exits(3);

    proxy.set(Mode::Open);
    assert_eq!(grant.allowed_blocking(Some(Duration::from_secs(30))), Ok(()));
    assert_eq!(lab.await_state(&earlier, "stopped")["forgotten"], json!([]));
    assert!(grant.derive("tools/y").is_err());
}

#[test]
fn workers_that_come_and_go_by_the_thousand_leave_nothing_behind() {
    let lab = Lab::with("--max-lease 2s");
    let rows =
        || lab.http(ADMIN, "GET /v1/backup", "").1["store"]["rows"].as_array().unwrap().len();
    let before = rows();
    std::thread::scope(|threads| {
        for _ in 0..8 {
            threads.spawn(|| {
                (0..250).for_each(|_| {
                    assert!(lab.guard("prod/a").connect_blocking().unwrap().close_blocking())
                })
            });
        }
    });
    eventually("the goodbyes to expire", || rows() == before);
    assert_eq!(lab.kc("stop prod --json").exits(6).json()["counts"]["stopped"], 0);
    assert!(fs::metadata(lab.path("data/ledger.redb")).unwrap().len() < 4 << 20);
}

#[test]
fn a_recovery_waits_out_the_longest_lease_that_was_ever_allowed() {
    let mut lab = Lab::with("--max-lease 5m");
    let (hung, _) = lab.worker("a", "--scope prod/a --lease 4m");
    hung.signal(nix::sys::signal::SIGSTOP);
    lab.kc("stop prod --timeout 0s").exits(4);
    lab.kc("backup backup.json").exits(0);
    lab.kill_controller();
    lab.kc("restore backup.json --data data --yes").exits(0);
    lab.start_controller();
    assert_eq!(lab.status()["workers"][0]["lease_ms"], 300_000);
    lab.kc("forget #1 --yes").exits(1).complains("may still hold a lease");
}
