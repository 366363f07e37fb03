//! Guards that watch `jobs`, in a process of their own: so that it can be killed, be given another
//! environment, or have its memory measured.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use killcord::Guard;
use killcord_net::settings;

use crate::fleet::Fleet;
use crate::process::{Process, proc_field};
use crate::report::millis;
use crate::serve::Serve;

pub struct Crowd {
    process: Process,
    says: BufReader<ChildStdout>,
    pub joined_in_ms: f64,
    /// How much the process's own memory grew by joining.
    pub grown_kib: f64,
}

impl Crowd {
    pub fn join(serve: &Serve, guards: usize) -> anyhow::Result<Self> {
        let mut command = serve.client(std::env::current_exe()?);
        command.env(settings::URL, serve.urls());
        Self::join_by(command, guards)
    }

    /// `command` is this program, with a controller in its environment.
    pub fn join_by(mut command: Command, guards: usize) -> anyhow::Result<Self> {
        command.args(["--crowd", &guards.to_string()]).stdin(Stdio::piped()).stdout(Stdio::piped());
        // A crowd that is killed stands for a lost machine, where no neighbour is left to say goodbye.
        command.env(settings::WITNESS, "off");
        let mut process = Process(command.spawn()?);
        let mut says = BufReader::new(process.0.stdout.take().expect("it is piped"));
        let [joined_in_ms, grown_kib] = read(&mut says).context("the guards did not join")?;
        Ok(Self { process, says, joined_in_ms, grown_kib })
    }

    /// They say goodbye. Gives how many have lapsed, and the least lease in ms that any had left.
    pub fn end(&mut self) -> anyhow::Result<[f64; 2]> {
        writeln!(self.process.0.stdin.as_ref().expect("it is piped"))?;
        read(&mut self.says)
    }
}

fn read(says: &mut impl BufRead) -> anyhow::Result<[f64; 2]> {
    Ok(serde_json::from_str(&says.lines().next().context("it said nothing")??)?)
}

pub async fn play(guards: usize) -> anyhow::Result<()> {
    let memory = || proc_field("/proc/self/status", "RssAnon:");
    let (began, before) = (Instant::now(), memory()?);
    let guard = |scope: &str| Guard::builder(scope).watch("jobs").timeout(Duration::from_secs(60));
    let fleet = Fleet::join_with(guards, guard).await?;
    println!("{:?}", [millis(began.elapsed()), memory()? - before]);
    let leases = fleet.watch_leases();
    std::io::stdin().read_line(&mut String::new())?;
    let leases = leases.end();
    fleet.leave().await;
    println!("{:?}", [leases.lapsed as f64, millis(leases.least_margin)]);
    Ok(())
}
