//! Typos, unset variables, broken set-ups and malformed requests.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;

use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use crate::support::{ADMIN, Lab, Run};

#[test]
fn scopes_work_as_people_type_them() {
    let lab = Lab::new();
    let (worker, _) = lab.worker("a", "--scope PROD/billing/Agent-7");
    let stop = lab.command("stop --json").arg(" Prod/Billing \r\n").run().exits(0).json();
    assert_eq!(stop["scope"], "prod/billing");
    worker.finish().exits(77);
}

#[test]
fn an_empty_variable_or_a_glob_stops_nothing() {
    let lab = Lab::new();
    let cases = [
        ("", "is a variable unset?"),
        ("/", "is a variable unset?"),
        ("customers/", "all of `customers`"),
        ("customers//7", "all of `customers/7`"),
        ("prod/*", "write `prod`"),
        ("*", "--all"),
        ("prod/a b", "holds ' '"),
        ("prod/é", "holds 'é'"),
    ];
    for (typed, message) in cases {
        lab.command("stop").arg(typed).run().exits(2).complains(message);
        let (status, reply) =
            lab.http(ADMIN, "POST /v1/stops", &json!({"scope": typed}).to_string());
        assert!(
            status == 400 && reply["error"]["message"].as_str().unwrap().contains(message),
            "{typed}: {reply}"
        );
    }
    for body in [
        "{}",
        r#"{"scope": null}"#,
        r#"{"all": false}"#,
        r#"{"scope": "a", "all": true}"#,
        r#"{"scope": "a", "dry": true}"#,
        r#"{"scope": "a", "id": ""}"#,
    ] {
        assert_eq!(lab.http(ADMIN, "POST /v1/stops", body).0, 400, "{body}");
    }
    lab.kc("stop").exits(2);
    for variable in ["KILLCORD_URL", "KILLCORD_TOKEN"] {
        lab.command("stop prod")
            .env(variable, "")
            .run()
            .exits(1)
            .complains(&format!("{variable} is set but empty"));
    }
    lab.supervise("--scope a", "true")
        .env("KILLCORD_TICKET", "")
        .run()
        .exits(1)
        .complains("KILLCORD_TICKET");
    assert_eq!(lab.status()["stops"], json!([]));
}

#[test]
fn a_typo_is_told_apart_from_a_success() {
    let lab = Lab::new();
    let _guards = ["prod/billing/a", "prod/search/b"]
        .map(|scope| lab.guard(scope).name("agent-7").connect_blocking().unwrap());
    lab.kc("stop prod/biling")
        .exits(6)
        .complains(&lab.url())
        .complains("nearest known scopes are prod/billing");
    lab.kc("stop billing").exits(6).complains("nearest known scopes are prod/billing");
    lab.kc("stop Agent-7").exits(6).complains("it has prod/billing/a, prod/search/b");
    assert_eq!(lab.kc("stop nothing --allow-unmatched --json").exits(0).json()["matched"], false);
    lab.token("bot", "--role agent --scope bots/1");
    lab.kc("stop bots").exits(0);
}

#[test]
fn with_no_controller_each_command_names_the_cause_and_the_next_step() {
    let lab = Lab::without_controller();
    let failed = lab.command("stop prod --reason").arg("it's bad").run().exits(1);
    failed
        .complains("not known to be committed")
        .complains("killcord stop prod --id ")
        .complains(r"--reason 'it'\''s bad'");
    let unreachable = |mut command: std::process::Command, status| {
        command
            .run()
            .exits(status)
            .complains(&lab.url())
            .complains("Connection refused")
            .complains("Look at those controllers");
    };
    unreachable(lab.command("status"), 1);
    unreachable(lab.command("check --scope a"), 75);
    unreachable(lab.supervise("--scope a", "true"), 75);
}

#[test]
fn a_wrong_token_is_named() {
    let lab = Lab::new();
    for command in ["stop prod", "status", "run --scope a -- true"] {
        let ran = lab
            .kc_as("hunter2", command)
            .exits(1)
            .complains("does not know this token")
            .complains("KILLCORD_TOKEN");
        assert!(!ran.stderr.contains("hunter2"));
    }
}

#[test]
fn serve_refuses_a_busy_folder_a_busy_port_and_a_folder_that_it_cannot_write() {
    let mut lab = Lab::new();
    lab.share_executable();
    lab.kc("serve --data data --listen 127.0.0.1:0")
        .exits(1)
        .complains("another `killcord serve` is using data");
    lab.kc(&format!("serve --data other --listen {}", lab.address))
        .exits(1)
        .complains("in use")
        .complains("--listen");
    lab.command("serve --data data/inner --listen 127.0.0.1:0")
        .uid(65534)
        .run()
        .exits(1)
        .complains("Permission denied")
        .complains("--data");
    lab.kc("serve --data other --listen 0.0.0.0:0").exits(2).complains("--insecure-plaintext");
    lab.kc("status").exits(0);
}

#[test]
fn a_lease_and_grace_above_the_maximum_are_refused_and_never_shortened() {
    let lab = Lab::with("--max-lease 10s");
    let effects = lab.effects("a");
    lab.supervise("--scope a --lease 5s --grace 6s", &effects.once())
        .run()
        .exits(1)
        .complains("add up to 11s");
    assert_eq!(effects.count(), 0);
    lab.supervise("--scope a --lease 5S --grace 5000ms", &effects.once()).run().exits(0);
}

#[test]
fn a_malformed_request_or_frame_gets_an_error_and_disturbs_nobody() {
    let lab = Lab::new();
    let (worker, effects) = lab.worker("a", "--scope prod/a");

    for (request, body, status) in [
        ("POST /v1/stops", "{", 400),
        ("POST /v1/stops", r#"{"scope": 7}"#, 400),
        ("POST /v1/stops", r#"{"scope": "a", "wait": -1}"#, 400),
        ("POST /v1/resumes", r#"{"epochs": []}"#, 400),
        ("POST /v1/resumes", r#"{"epochs": [18446744073709551615]}"#, 404),
        ("GET /v1/stops/x", "", 400),
        ("GET /v1/status?limit=0", "", 400),
        ("GET /v1/log?since=never", "", 400),
        ("GET /v1/stream", "", 400),
        ("GET /v1/stops", "", 405),
        ("GET /v2/stops", "", 404),
    ] {
        let (got, reply) = lab.http(ADMIN, request, body);
        assert!(
            got == status && reply["error"]["message"].is_string(),
            "{request} {body}: {got} {reply}"
        );
    }
    let (mut raw, mut reply) = (TcpStream::connect(lab.address).unwrap(), String::new());
    raw.write_all(b"\x00\xffnot http\r\n\r\n").unwrap();
    raw.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 400"), "{reply}");

    let renew = |join: Value| {
        json!({"type": "renew", "entry": "ab".repeat(16), "number": 1, "have": u64::MAX, "join": join}).to_string()
    };
    for frame in [
        Message::text("{"),
        Message::text(r#"{"type": "shout"}"#),
        Message::binary(vec![0; 9]),
        Message::text(renew(json!({"name": "x", "scopes": ["a//b"], "lease_ms": 1000}))),
        Message::text(renew(json!({"name": "x", "scopes": [], "lease_ms": 1000}))),
        Message::text(renew(
            json!({"name": "x", "scopes": ["a"], "lease_ms": u64::MAX, "grace_ms": u64::MAX}),
        )),
    ] {
        let mut stream = lab.stream(ADMIN);
        stream.send(frame.clone()).unwrap();
        let reply: Value = serde_json::from_str(stream.read().unwrap().to_text().unwrap()).unwrap();
        assert_eq!(reply["error"]["code"], "invalid", "{frame}: {reply}");
    }

    effects.assert_growing();
    assert_eq!((worker.stderr(), &lab.status()["workers_total"]), (String::new(), &json!(1)));
}

#[test]
fn control_characters_in_a_reason_or_a_name_stay_text() {
    let lab = Lab::new();
    let hostile = "x\x1b[2J\r\nforged\u{9b}31m\x07";
    let guard = lab.guard("prod/a").name(hostile).connect_blocking().unwrap();
    let _action = guard.grant().unwrap().begin(hostile).unwrap();
    let (worker, _) = lab.worker("b", "--scope prod/b");
    let stop = lab
        .command("stop prod --timeout 1s --reason")
        .arg(hostile)
        .args(["--id", hostile])
        .run()
        .exits(3);
    assert_eq!(lab.status()["stops"][0]["reason"], hostile);

    let shown = [
        "status",
        "status --json",
        "status --epoch 2",
        "log",
        "check --scope prod",
        "resume prod",
        "forget #1",
    ];
    let runs = shown.map(|command| lab.kc(command)).into_iter().chain([stop, worker.finish()]);
    for text in
        runs.map(|ran| ran.stdout + &ran.stderr).chain([lab.controller.as_ref().unwrap().stderr()])
    {
        assert!(
            !text.contains(|c: char| c.is_control() && c != '\n') && !text.contains("\nforged"),
            "{text:?}"
        );
    }
}

#[test]
fn completions_cover_the_commands() {
    let lab = Lab::without_controller();
    let script = lab.kc("completions bash").exits(0).stdout;
    let complete = format!(
        "{script}\nCOMP_WORDS=(killcord sto); COMP_CWORD=1; _killcord killcord sto killcord; echo ${{COMPREPLY[*]}}"
    );
    assert_eq!(lab.program("bash").args(["-c", &complete]).run().value(), "stop");
    lab.kc("completions zsh").exits(0).prints("#compdef killcord");
}
