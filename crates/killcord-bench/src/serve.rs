//! The release `killcord serve`, in a process of its own, with fsync on.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use killcord::internal::client::{Call, Client};
use killcord::internal::settings::{self, Settings};
use killcord::{Builder, Guard};
use killcord_proto::api::{HoldRequest, Verdict, Wait};
use tempfile::TempDir;

const TOKEN: &str = "the-benchmarks-admin-token";

/// Builds the executable beside this one.
pub fn build() -> anyhow::Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--quiet", "--release", "-p", "killcord-cli"])
        .current_dir(env!("CARGO_MANIFEST_DIR"));
    ensure!(cargo.status()?.success(), "cannot build killcord");
    Ok(std::env::current_exe()?.with_file_name("killcord"))
}

pub struct Serve {
    pub process: Child,
    url: String,
    client: Client,
    executable: PathBuf,
    folder: TempDir,
}

impl Serve {
    pub fn start(executable: &Path) -> anyhow::Result<Self> {
        // Beside the executable, since /tmp may be in memory, where an fsync is free.
        let folder =
            TempDir::new_in(executable.parent().context("the executable is in a folder")?)?;
        let (process, url) = spawn(executable, folder.path())?;
        let client = Client::new(Settings::new(Some(&url), Some(TOKEN))?);
        Ok(Self { process, url, client, executable: executable.into(), folder })
    }

    pub fn restart(&mut self) -> anyhow::Result<()> {
        self.process.kill()?;
        self.process.wait()?;
        (self.process, self.url) = spawn(&self.executable, self.folder.path())?;
        self.client = Client::new(Settings::new(Some(&self.url), Some(TOKEN))?);
        Ok(())
    }

    pub fn guard(&self, scope: &str) -> Builder {
        Guard::builder(scope).url(&self.url).token(TOKEN)
    }

    pub fn killcord(&self) -> Command {
        let mut command = Command::new(&self.executable);
        command.env(settings::URL, &self.url).env(settings::TOKEN, TOKEN);
        command
    }

    pub async fn call<T: serde::de::DeserializeOwned>(
        &self,
        route: &str,
        body: &impl serde::Serialize,
    ) -> anyhow::Result<T> {
        Ok(self.client.call(&Call::post(route, body).waiting(Duration::from_secs(10))).await?)
    }

    /// Waits for the verdict.
    pub async fn stop(&self, scope: String) -> anyhow::Result<Verdict> {
        self.call(
            "/v1/stops",
            &HoldRequest {
                scope: Some(scope),
                wait: Some(Wait::Seconds(10.0)),
                ..Default::default()
            },
        )
        .await
    }
}

fn spawn(executable: &Path, folder: &Path) -> anyhow::Result<(Child, String)> {
    let mut serve = Command::new(executable);
    serve
        .args(["serve", "--json", "--listen", "127.0.0.1:0", "--data"])
        .arg(folder)
        .env(settings::ADMIN_TOKEN, TOKEN);
    let mut process = serve.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let line = BufReader::new(process.stdout.take().expect("it is piped"))
        .lines()
        .next()
        .context("serve did not start")??;
    let started: serde_json::Value = serde_json::from_str(&line)?;
    Ok((process, started["url"].as_str().context("serve gave no URL")?.into()))
}

impl Drop for Serve {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// A number from a file such as `/proc/PID/status`, where its line begins with `key`.
pub fn proc_field(path: &str, key: &str) -> anyhow::Result<f64> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    Ok(value.with_context(|| format!("{path} has no {key}"))?.parse()?)
}
