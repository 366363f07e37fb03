//! The demo's controller and workers, and the effects that it counts for itself.

use std::ffi::OsStr;
use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use killcord_net::settings::{self, Secret};
use killcord_proto::base::time::millis;
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};
use serde::de::DeserializeOwned;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::LEASE;

const TEAMS: [&str; 4] = ["billing", "research", "sales", "support"];

pub struct Worker {
    pub zone: &'static str,
    pub process: Child,
    command: Command,
    effects: PathBuf,
}

impl Worker {
    pub fn effects(&self) -> u64 {
        std::fs::metadata(&self.effects).map_or(0, |file| file.len())
    }
}

pub struct Fleet {
    pub address: SocketAddr,
    pub workers: Vec<Worker>,
    mailers: Vec<Child>,
    controller: Option<Child>,
    pub token: Secret,
    folder: TempDir,
}

impl Fleet {
    pub fn new() -> anyhow::Result<Self> {
        // Supervisors' helpers then come to this process when orphaned, and it can wait for them.
        set_child_subreaper(Some(getpid()))?;
        let folder = TempDir::with_prefix("killcord-demo-")
            .context("cannot make a temporary folder; set TMPDIR")?;
        let address = ([127, 0, 0, 1], 0).into();
        Ok(Self {
            address,
            workers: Vec::new(),
            mailers: Vec::new(),
            controller: None,
            token: Secret::generate("kc"),
            folder,
        })
    }

    /// This executable, knowing of no Killcord but the demo's.
    fn killcord(&self, arguments: &[&dyn AsRef<OsStr>]) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["demo-part", "tied", &std::process::id().to_string(), "--"]).args(arguments);
        for inherited in [settings::TOKEN_FILE, settings::TICKET, settings::SUPERVISOR] {
            command.env_remove(inherited);
        }
        command.env(settings::URL, self.address.to_string());
        command
            .env(settings::TOKEN, self.token.expose())
            .env(settings::ADMIN_TOKEN, self.token.expose());
        let complaints = File::options().create(true).append(true).open(self.complaints_file())?;
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(complaints)
            .process_group(0)
            .kill_on_drop(true);
        Ok(command)
    }

    fn complaints_file(&self) -> PathBuf {
        self.folder.path().join("stderr")
    }

    /// The last thing that one of the demo's processes called an error.
    pub fn last_complaint(&self) -> Option<String> {
        let said = std::fs::read_to_string(self.complaints_file()).ok()?;
        said.lines().rev().find_map(|line| line.strip_prefix("error: ")).map(String::from)
    }

    /// The first time on a free port, and afterwards on the same one.
    pub async fn start_controller(&mut self) -> anyhow::Result<()> {
        let (data, listen) = (self.folder.path().join("data"), self.address.to_string());
        let mut serve =
            self.killcord(&[&"serve", &"--json", &"--data", &data, &"--listen", &listen])?;
        let controller = self.controller.insert(serve.stdout(Stdio::piped()).spawn()?);
        let line = BufReader::new(controller.stdout.take().expect("it is piped"))
            .lines()
            .next_line()
            .await?;
        let started: serde_json::Value =
            serde_json::from_str(&line.context("the controller did not start")?)?;
        self.address =
            started["url"].as_str().unwrap_or_default().trim_start_matches("http://").parse()?;
        Ok(())
    }

    pub async fn kill_controller(&mut self) -> anyhow::Result<()> {
        Ok(self.controller.take().context("no controller is running")?.kill().await?)
    }

    pub fn start_worker(
        &mut self,
        name: &str,
        zone: &'static str,
        supervised: bool,
        via: SocketAddr,
    ) -> anyhow::Result<()> {
        let effects = self.folder.path().join(name);
        File::create(&effects)?;
        let team = TEAMS[self.workers.len() % TEAMS.len()];
        let (scope, lease, program) = (
            format!("prod/{team}/{name}"),
            format!("{}ms", millis(LEASE)),
            std::env::current_exe()?,
        );
        let mut command = match supervised {
            true => self.killcord(&[
                &"run",
                &"--name",
                &name,
                &"--scope",
                &scope,
                &"--scope",
                &zone,
                &"--lease",
                &lease,
                &"--wait",
                &"--",
                &program,
                &"demo-part",
                &"unaware",
                &effects,
            ]),
            false => self.killcord(&[&"demo-part", &"guarded", &name, &scope, &zone, &effects]),
        }?;
        let process = command.env(settings::URL, via.to_string()).spawn()?;
        self.workers.push(Worker { zone, process, command, effects });
        Ok(())
    }

    /// They share one file of effects for each of their two tenants.
    pub fn start_mailers(&mut self, count: usize) -> anyhow::Result<()> {
        let [looper, other] = self.mail_files();
        for file in [&looper, &other] {
            File::create(file)?;
        }
        for name in (1..=count).map(|number| format!("mailer-{number}")) {
            let mailer =
                self.killcord(&[&"demo-part", &"mailer", &name, &looper, &other])?.spawn()?;
            self.mailers.push(mailer);
        }
        Ok(())
    }

    pub fn have_mailers_exited(&mut self) -> bool {
        self.mailers.iter_mut().all(|mailer| mailer.try_wait().is_ok_and(|exit| exit.is_some()))
    }

    fn mail_files(&self) -> [PathBuf; 2] {
        ["looper", "other"].map(|name| self.folder.path().join(name))
    }

    /// How many the looping tenant has sent, and how many the other.
    pub fn emails(&self) -> [u64; 2] {
        self.mail_files().map(|file| std::fs::metadata(file).map_or(0, |it| it.len()))
    }

    /// Starts again each worker that has exited, as an orchestrator would.
    pub fn restart_workers(&mut self) -> std::io::Result<()> {
        for worker in &mut self.workers {
            if worker.process.try_wait()?.is_some() {
                worker.process = worker.command.spawn()?;
            }
        }
        Ok(())
    }

    /// Runs an operator's command, and gives its exit status and its result.
    pub async fn operate<T: DeserializeOwned>(&self, line: &str) -> anyhow::Result<(i32, T)> {
        let ran = self
            .killcord(&[&"--json"])?
            .args(line.split(' '))
            .stdout(Stdio::piped())
            .spawn()?
            .wait_with_output()
            .await?;
        let result = serde_json::from_slice(&ran.stdout)
            .with_context(|| format!("`killcord {line}` ended with {}", ran.status))?;
        Ok((ran.status.code().unwrap_or(-1), result))
    }

    /// How many effects each worker has made so far.
    pub fn effects(&self) -> Vec<u64> {
        self.workers.iter().map(Worker::effects).collect()
    }

    pub async fn until(
        &mut self,
        what: &str,
        mut done: impl AsyncFnMut(&mut Self) -> bool,
    ) -> anyhow::Result<()> {
        let began = Instant::now();
        while !done(self).await {
            if began.elapsed() > Duration::from_secs(15) {
                bail!("gave up waiting for {what}");
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }
}

impl Drop for Fleet {
    /// The folder goes afterwards, once nothing can write to it.
    fn drop(&mut self) {
        self.workers.clear();
        self.mailers.clear();
        self.controller = None;
        while matches!(wait(WaitOptions::empty()), Ok(_) | Err(rustix::io::Errno::INTR)) {}
    }
}
