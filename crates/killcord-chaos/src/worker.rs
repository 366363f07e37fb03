//! One worker process. It writes down what it does, with the time, in a file of its own.

use std::fs::File;
use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use killcord::{Guard, Refusal};

use crate::{LEASE, fleet, now};

const BETWEEN_EFFECTS: Duration = Duration::from_millis(40);

pub fn work(number: usize) -> anyhow::Result<()> {
    let (name, [own, half]) = (fleet::name(number), fleet::scopes(number));
    let mut file = File::create(&name)?;
    let mut note = |line: String| file.write_all(format!("{line}\n").as_bytes());
    let guard = Guard::builder(&own)
        .scope(&half)
        .watch("jobs")
        .name(&name)
        .lease(LEASE)
        .timeout(LEASE * 10)
        .connect_blocking()?;
    loop {
        sleep(BETWEEN_EFFECTS);
        let Ok(grant) = guard.grant() else { continue };
        let granted = now().as_nanos();
        loop {
            let asked = now().as_nanos();
            match grant.begin("effect") {
                Ok(_action) => {
                    sleep(BETWEEN_EFFECTS / 4);
                    note(format!("effect {asked} {} {granted}", now().as_nanos()))?;
                }
                Err(Refusal::Lapsed { .. }) => note(format!("held {asked}"))?,
                Err(_) => break note(format!("ended {} {granted}", now().as_nanos()))?,
            }
            sleep(BETWEEN_EFFECTS);
        }
    }
}
