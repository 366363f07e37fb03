//! What `killcord run` adds to a command: time to start, memory, and wake-ups.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::figure::Figure;
use crate::serve::{Serve, proc_field};

const STARTS: usize = 100;
const IDLE: Duration = Duration::from_secs(10);

pub fn measure(serve: &Serve) -> anyhow::Result<Vec<Figure>> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "run this suite as root: a supervisor hides its memory from its own user"
    );
    let supervised = |options: &[&str], command: &[&str]| {
        let mut run = serve.killcord();
        run.args(["run", "--scope", "bench"]).args(options).arg("--").args(command);
        run
    };
    let mut figures = Vec::new();
    for (name, options) in [
        ("the strongest containment", &[][..]),
        ("a subreaper", &["--weaken-containment", "subreaper"]),
    ] {
        let added = (0..STARTS).map(|_| {
            Ok(until_first_output(&mut supervised(options, &["echo"]))?
                - until_first_output(&mut Command::new("echo"))?)
        });
        figures.push(Figure::new(
            format!("added to a command's start, with {name}"),
            "ms",
            added.collect::<anyhow::Result<Vec<_>>>()?,
        ));
    }

    let mut idle = supervised(&[], &["cat"]).stdin(Stdio::piped()).spawn()?;
    std::thread::sleep(Duration::from_millis(500));
    let helpers = helpers_of(idle.id())?;
    let proportional =
        helpers.iter().map(|pid| proc_field(&format!("/proc/{pid}/smaps_rollup"), "Pss:"));
    figures.push(Figure::new(
        "proportional memory of a supervisor and its helpers",
        "MiB",
        [proportional.sum::<anyhow::Result<f64>>()? / 1024.0],
    ));
    let before = wake_ups(&helpers)?;
    std::thread::sleep(IDLE);
    figures.push(Figure::new(
        "their threads' wake-ups for each renewal, at rest",
        "",
        [(wake_ups(&helpers)? - before) / IDLE.as_secs_f64()],
    ));
    drop(idle.stdin.take());
    idle.wait()?;
    Ok(figures)
}

fn until_first_output(command: &mut Command) -> anyhow::Result<f64> {
    let began = Instant::now();
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    child.stdout.take().expect("it is piped").read_exact(&mut [0])?;
    let elapsed = began.elapsed();
    ensure!(child.wait()?.success(), "{command:?} failed");
    Ok(elapsed.as_secs_f64() * 1e3)
}

/// The supervisor, and its descendants other than the command.
fn helpers_of(supervisor: u32) -> anyhow::Result<Vec<u32>> {
    let mut pids: Vec<u32> = std::fs::read_dir("/proc")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    pids.retain(|pid| {
        std::fs::read_to_string(format!("/proc/{pid}/comm"))
            .is_ok_and(|name| name.starts_with("kc-"))
    });
    let mut helpers = vec![supervisor];
    let is_child_of = |pid: &u32, parents: &[u32]| {
        proc_field(&format!("/proc/{pid}/status"), "PPid:")
            .is_ok_and(|parent| parents.contains(&(parent as u32)))
    };
    while let Some(next) = pids.iter().position(|pid| is_child_of(pid, &helpers)) {
        helpers.push(pids.swap_remove(next));
    }
    Ok(helpers)
}

fn wake_ups(pids: &[u32]) -> anyhow::Result<f64> {
    let mut total = 0.0;
    for pid in pids {
        for thread in std::fs::read_dir(format!("/proc/{pid}/task"))? {
            total += proc_field(
                &thread?.path().join("status").to_string_lossy(),
                "voluntary_ctxt_switches:",
            )?;
        }
    }
    Ok(total)
}
