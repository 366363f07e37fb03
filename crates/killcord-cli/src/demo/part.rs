//! The demo's own processes. They are this executable again, so that it needs nothing installed.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Subcommand;
use killcord::{Grant, Guard};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};

use super::LEASE;
use super::runaway::{EMAIL, LOOPER};
use crate::exit::{Exit, Outcome};

pub const BETWEEN_EFFECTS: Duration = Duration::from_millis(20);

#[derive(Subcommand)]
pub enum Part {
    /// Becomes another `killcord` command, which dies with the demo however that ends.
    Tied {
        demo: i32,
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// A worker that links the guard.
    Guarded { name: String, scope: String, zone: String, effects: PathBuf },
    /// A worker that sends email for two tenants, one of whose agents is in a loop.
    Mailer { name: String, looper: PathBuf, other: PathBuf },
    /// A program that knows nothing of Killcord.
    Unaware { effects: PathBuf },
}

pub fn play(part: Part) -> Outcome {
    match part {
        Part::Tied { demo, arguments } => {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            anyhow::ensure!(
                getppid().is_some_and(|parent| parent.as_raw_pid() == demo),
                "the demo has ended"
            );
            Err(std::process::Command::new(std::env::current_exe()?).args(arguments).exec().into())
        }
        Part::Guarded { name, scope, zone, effects } => {
            let worker = Guard::builder(&scope).scope(&zone).name(&name).lease(LEASE);
            let guard = worker.connect_blocking()?;
            // Started under a stop, it waits for the resume, as `run --wait` does.
            let grant = loop {
                match guard.grant() {
                    Ok(grant) => break grant,
                    Err(_) => std::thread::sleep(10 * BETWEEN_EFFECTS),
                }
            };
            keep_working(&grant, &effects, BETWEEN_EFFECTS)
        }
        Part::Mailer { name, looper, other } => {
            let worker = Guard::builder(&format!("mail/{name}")).watch("tenants").watch("tools");
            let email =
                worker.name(&name).lease(LEASE).connect_blocking()?.grant()?.derive(EMAIL)?;
            let (looping, steady) = (email.derive(LOOPER)?, email.derive("tenants/bakery")?);
            std::thread::scope(|threads| {
                threads.spawn(|| keep_working(&steady, &other, 10 * BETWEEN_EFFECTS));
                keep_working(&looping, &looper, BETWEEN_EFFECTS)
            })
        }
        Part::Unaware { effects } => loop {
            make_effect(&effects)?;
            std::thread::sleep(BETWEEN_EFFECTS);
        },
    }
}

fn keep_working(grant: &Grant, effects: &Path, pause: Duration) -> Outcome {
    while grant.allowed_blocking(None).is_ok() {
        if let Ok(_action) = grant.begin("effect") {
            make_effect(effects)?;
        }
        std::thread::sleep(pause);
    }
    Ok(Exit::Stopped)
}

/// One byte, so that a file's length counts them.
fn make_effect(effects: &Path) -> std::io::Result<()> {
    File::options().append(true).open(effects)?.write_all(b".")
}
