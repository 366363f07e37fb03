//! Long ledgers and crowds, on both stores. How fast they are is for the benchmark to say.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{ADMIN, Etcd, Lab, Run, eventually};

/// One request places thousands of stops, on `jobs/N`.
fn cancel_jobs(lab: &Lab, jobs: Range<usize>) -> Value {
    let alert = |job| {
        let labels = json!({"killcord_scope": format!("jobs/{job}")});
        json!({"status": "firing", "labels": labels, "startsAt": "2020-01-01T00:00:00Z"})
    };
    let body = json!({"alerts": jobs.map(alert).collect::<Vec<_>>()});
    let (status, reply) = lab.http(ADMIN, "POST /v1/alerts", &body.to_string());
    assert_eq!(status, 200, "{reply}");
    reply["epochs"].clone()
}

fn a_long_ledger_serves_all_that_a_short_one_does(lab: &Lab, store: &str, jobs: usize) {
    let mut controller = lab.controller_on(7117, store);
    let (dead, _) = lab.worker("dead", "--scope jobs");
    dead.signal_group(Signal::SIGSTOP);
    lab.await_presence("dead", "lost");
    let first = cancel_jobs(lab, 0..1);
    (1..jobs).step_by(2000).for_each(|from| _ = cancel_jobs(lab, from..jobs.min(from + 2000)));
    drop(controller);
    controller = lab.controller_on(7117, store);

    let first_stop = json!({"epoch": first[0]});
    assert_eq!(lab.verdict(&first_stop)["unconfirmed"][0]["name"], "dead");
    assert_eq!((cancel_jobs(lab, 0..1), &lab.status()["stops_total"]), (first, &json!(jobs)));
    let consumer = lab.guard("consumer").watch("jobs").lease(Duration::from_secs(10));
    let grant =
        consumer.timeout(Duration::from_secs(30)).connect_blocking().unwrap().grant().unwrap();
    let is_stopped = |job: usize| grant.derive(&format!("jobs/{job}")).is_err();
    assert!((0..jobs).all(is_stopped) && !is_stopped(jobs));
    lab.kc("forget dead --yes").exits(0);
    assert_eq!(lab.verdict(&first_stop)["forgotten"], json!(["dead"]));

    lab.kc("backup saved").exits(0);
    drop(controller);
    lab.kc(&format!("restore saved --yes {store}")).exits(0);
    let _controller = lab.controller_on(7117, store);
    assert_eq!(lab.status()["stops_total"], jobs + 1);
    assert_eq!(lab.verdict(&first_stop)["state"], "stopped");
}

#[test]
fn a_long_ledger_in_a_folder_serves_all_that_a_short_one_does() {
    a_long_ledger_serves_all_that_a_short_one_does(&Lab::without_controller(), "--data data", 3000);
}

/// Long enough that some archives get a blob of their own.
#[test]
fn a_long_ledger_on_etcd_serves_all_that_a_short_one_does() {
    let lab = Lab::without_controller();
    let etcd = Etcd::start(&lab);
    a_long_ledger_serves_all_that_a_short_one_does(&lab, &etcd.option(), 17_000);
    etcd.ctl(&lab, "get --prefix --keys-only /killcord/archive/").prints("archive");
}

#[test]
fn no_handshake_is_spent_on_a_caller_that_has_given_up() {
    let lab = Lab::without_controller();
    lab.certificate("own");
    let controller = lab.controller_on(7117, "--data data --tls-cert own.pem --tls-key own.key");
    let recorder = TcpListener::bind(lab.at(7118)).unwrap();
    let mut status = lab.command("status");
    status
        .env("KILLCORD_URL", format!("https://{}", lab.at(7118)))
        .env("KILLCORD_CA_FILE", "ca.pem");
    let (_caller, mut hello) = (status.start(), vec![0; 5]);
    let (mut recorded, _) = recorder.accept().unwrap();
    recorded.read_exact(&mut hello).unwrap();
    let length = u16::from_be_bytes([hello[3], hello[4]]);
    recorded.take(length.into()).read_to_end(&mut hello).unwrap();

    controller.signal(Signal::SIGSTOP);
    eventually("the controller's pause", || {
        crate::support::state(controller.pid()).unwrap() == "T"
    });
    let [mut gone, mut waiting] = [(); 2].map(|()| TcpStream::connect(lab.address).unwrap());
    gone.write_all(&hello).and_then(|()| gone.shutdown(Shutdown::Write)).unwrap();
    waiting.write_all(&hello).unwrap();
    controller.signal(Signal::SIGCONT);
    assert_eq!([gone.read(&mut [0]).unwrap(), waiting.read(&mut [0]).unwrap()], [0, 1]);
}
