//! Gives each line to a controller as a worker's frame, and to a worker as a controller's. Neither
//! may panic, and the controller must always leave a store that loads.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use killcord_proto::base::format::Format;
use killcord_proto::base::head::SecretKey;
use killcord_proto::base::ids::{Digest, LedgerId};
use killcord_proto::base::restriction::RestrictionKind;
use killcord_proto::base::scope::Scope;
use killcord_proto::base::spec::Spec;
use killcord_proto::base::time::Now;
use killcord_proto::controller::{
    Command, Config, ConnectionId, Controller, Output, Request, RequestId,
};
use killcord_proto::store::recovery::genesis;
use killcord_proto::store::rows::Written;
use killcord_proto::store::state::State;
use killcord_proto::wire::Frame;
use killcord_proto::worker::{Setup, Worker};

const ADMIN: Digest = Digest([1; 32]);
static STATE: LazyLock<State> = LazyLock::new(|| {
    State::load(genesis(
        Format::NEWEST,
        LedgerId([0; 16]),
        SecretKey([2; 32]),
        ADMIN,
        Default::default(),
    ))
    .unwrap()
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut now, connection) = (Now::default(), ConnectionId::new(1));
    let mut controller = Controller::new(Config::default(), STATE.clone(), now);
    controller.on_connected(connection, ADMIN, now.boot);
    let spec = Spec {
        name: "a".into(),
        scopes: vec!["a".parse().unwrap()],
        lease_ms: 5000,
        ..Spec::default()
    };
    let mut worker =
        Worker::new(Setup { spec, has_external_work: false, inherited: None, seed: [0; 32] });
    worker.on_connected(now.boot);

    for (number, line) in (0..).zip(bytes.split(|byte| *byte == b'\n').take(20)) {
        now.boot = now.boot + Duration::from_millis(400);
        if line == b"stop" {
            let command = Command::Restrict {
                kind: RestrictionKind::Stop,
                target: Scope::root().into(),
                id: format!("{number}").into(),
                skip_grace: false,
            };
            controller.on_command(
                RequestId(number),
                Request { credential: ADMIN, from: String::new(), reason: String::new(), command },
                now.boot,
            );
        }
        match Frame::parse(&String::from_utf8_lossy(line)) {
            Ok(Frame::One(message, _)) => controller.on_message(connection, message, now.boot),
            Ok(Frame::Bundle(messages)) => controller.on_bundle(connection, messages, now.boot),
            Err(_) => {}
        }
        while let Some(output) = controller.poll(now) {
            match output {
                Output::Write(_) => controller.on_write_ended(Written::Committed, now),
                Output::Barrier(id) => {
                    controller.on_barrier_ended(id, Ok(controller.state().revision), now)
                }
                _ => {}
            }
        }
        while worker.poll(now.boot).is_some() {}
        let addressed =
            String::from_utf8_lossy(line).replace("WORKER", &worker.entry().to_string());
        if let Ok(message) = serde_json::from_str(&addressed) {
            worker.on_message(message, now.boot);
        }
        if let Ok(grant) = worker.grant() {
            _ = worker.begin(&grant, 0, "a".into(), now.boot);
        }
    }
    State::load(controller.state().snapshot()).unwrap();
});
