//! What `killcord run` adds to a command: time to start, memory, and wake-ups.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::ensure;

use crate::Effort;
use crate::process::{beside_this_executable, proc_field};
use crate::report::{Report, millis};
use crate::serve::Serve;

pub fn measure(report: &mut Report, effort: Effort) -> anyhow::Result<()> {
    let (serve, killcord) = (Serve::start(None)?, beside_this_executable("killcord")?);
    let (starts, rest) = (effort.pick(20, 100), Duration::from_secs(effort.pick(2, 10)));
    ensure!(
        rustix::process::geteuid().is_root(),
        "run this suite as root: a supervisor hides its memory from its own user"
    );
    let supervised = |options: &[&str], command: &[&str]| {
        let mut run = serve.client(&killcord);
        run.args(["run", "--scope", "bench"]).args(options).arg("--").args(command);
        run
    };
    report.group("What `killcord run` adds");
    for (name, options) in [
        ("the strongest containment", &[][..]),
        ("a subreaper", &["--weaken-containment", "subreaper"]),
    ] {
        let added = (0..starts).map(|_| {
            Ok(until_first_output(&mut supervised(options, &["echo"]))?
                - until_first_output(&mut Command::new("echo"))?)
        });
        let added = added.collect::<anyhow::Result<Vec<_>>>()?;
        let added = report.add(format!("to a command's start, with {name}"), "ms", added);
        report.target(format!("ms that `run` adds, with {name}"), added, 20.0);
    }

    let mut idle = supervised(&[], &["cat"]).stdin(Stdio::piped()).spawn()?;
    std::thread::sleep(Duration::from_millis(500));
    let helpers = helpers_of(idle.id())?;
    let proportional =
        helpers.iter().map(|pid| proc_field(&format!("/proc/{pid}/smaps_rollup"), "Pss:"));
    let memory = proportional.sum::<anyhow::Result<f64>>()? / 1024.0;
    report.add("proportional memory, helpers included", "MiB", [memory]);
    report.target("MiB that `run` adds", memory, 10.0);
    let before = wake_ups(&helpers)?;
    std::thread::sleep(rest);
    let each_renewal = (wake_ups(&helpers)? - before) / rest.as_secs_f64();
    report.add("all threads' wake-ups for each renewal, at rest", "", [each_renewal]);
    drop(idle.stdin.take());
    idle.wait()?;
    Ok(())
}

fn until_first_output(command: &mut Command) -> anyhow::Result<f64> {
    let began = Instant::now();
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    child.stdout.take().expect("it is piped").read_exact(&mut [0])?;
    let elapsed = began.elapsed();
    ensure!(child.wait()?.success(), "{command:?} failed");
    Ok(millis(elapsed))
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
