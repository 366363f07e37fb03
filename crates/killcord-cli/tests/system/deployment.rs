//! TLS, proxies, rotating tokens, and the shipped units.

use std::fs;

use crate::support::{LEASE, Lab, Run, eventually};

/// Runs a worker and stops it, both through `url`.
fn stop_through(lab: &Lab, url: &str) {
    let through = |mut command: std::process::Command| {
        command.env("KILLCORD_URL", url).env("KILLCORD_CA_FILE", "ca.pem").start()
    };
    let effects = lab.effects("a");
    let worker = through(lab.supervise("--scope prod --wait", &effects.busy()));
    effects.assert_growing();
    std::thread::sleep(LEASE);
    effects.assert_growing();
    through(lab.command("stop prod")).finish().exits(0);
    effects.assert_still();
    worker.finish().exits(77);
}

#[test]
fn a_controller_serves_tls_from_a_private_authority() {
    let lab = Lab::without_controller();
    lab.certificate("controller");
    let _controller =
        lab.controller_on(7117, "--data data --tls-cert controller.pem --tls-key controller.key");
    let url = format!("https://{}", lab.address);
    lab.command("status").env("KILLCORD_URL", &url).run().exits(1).complains("KILLCORD_CA_FILE");
    lab.kc("status").exits(1).complains("https://");
    stop_through(&lab, &url);
    lab.kc("serve --tls-cert controller.pem --tls-key ca.key")
        .exits(1)
        .complains("cannot use controller.pem with ca.key");
}

#[test]
fn the_shipped_haproxy_configuration_carries_workers_and_stops() {
    let lab = Lab::without_controller();
    lab.certificate("killcord");
    // The two are used on one host, so the key goes where the controller's unit expects it.
    let unit = include_str!("../../../../deploy/killcord.service");
    let key = unit
        .lines()
        .find_map(|it| it.strip_prefix("LoadCredential=killcord.key:/etc/killcord/"))
        .unwrap();
    fs::rename(lab.path("killcord.key"), lab.path(key)).unwrap();
    let _controller =
        lab.controller_on(7118, &format!("--data data --tls-cert killcord.pem --tls-key {key}"));
    let shipped = include_str!("../../../../deploy/haproxy.cfg").replace("/etc/killcord/", "");
    let bound = shipped.replace("bind :", &format!("bind {}:", lab.address.ip()));
    let here = (1..=3).fold(bound, |text, zone| {
        text.replace(&format!("killcord-{zone}.internal:7117"), &lab.at(7117 + zone).to_string())
    });
    fs::write(lab.path("haproxy.cfg"), here).unwrap();
    let _haproxy = lab.program("haproxy").args(["-db", "-f", "haproxy.cfg"]).start();
    stop_through(&lab, &format!("https://{}", lab.at(7117)));
    lab.command("status")
        .env("KILLCORD_URL", format!("https://{}", lab.at(7127)))
        .env("KILLCORD_CA_FILE", "ca.pem")
        .run()
        .exits(0);
}

#[test]
fn rotating_a_token_holds_nobody_and_ends_the_old_secret() {
    let lab = Lab::new();
    let old = lab.token("fleet", "--role worker");
    let guard = lab.guard("prod/unrotated").token(&old).connect_blocking().unwrap();
    fs::write(lab.path("token"), &old).unwrap();
    let effects = lab.effects("a");
    let _worker =
        lab.supervise("--scope prod", &effects.busy()).env("KILLCORD_TOKEN_FILE", "token").start();
    effects.assert_growing();

    let new = lab.kc("token rotate Fleet --overlap 4s").value();
    fs::write(lab.path("token"), &new).unwrap();
    lab.kc_as(&old, "ticket --scope prod").exits(0);
    lab.kc_as(&new, "ticket --scope prod").exits(0);
    let grant = guard.grant().unwrap();
    eventually("the old secret's end", || {
        effects.assert_growing();
        grant.check().is_err()
    });
    effects.assert_growing();
    lab.kc_as(&old, "ticket --scope prod").exits(1).complains("does not know this token");
    lab.kc_as(&new, "token rotate fleet").exits(1).complains("may not administer");
    assert_eq!(lab.status()["workers_total"], 2);
}

#[test]
fn systemd_accepts_the_shipped_units() {
    let lab = Lab::without_controller();
    for unit in ["killcord.service", "killcord-agent@.service"] {
        let shipped =
            fs::read_to_string(format!("{}/../../deploy/{unit}", env!("CARGO_MANIFEST_DIR")))
                .unwrap();
        fs::write(
            lab.path(unit),
            shipped.replace("/usr/local/bin/killcord", lab.executable.to_str().unwrap()),
        )
        .unwrap();
        assert_eq!(
            lab.program("systemd-analyze").arg("verify").arg(lab.path(unit)).run().exits(0).stderr,
            ""
        );
    }
}
