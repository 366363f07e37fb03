//! The servers that the benchmark starts, and what they use.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use tempfile::TempDir;

/// Killed when it is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> anyhow::Result<Self> {
        let child = command.stderr(Stdio::null()).spawn();
        Ok(Self(child.with_context(|| format!("cannot start {:?}", command.get_program()))?))
    }

    /// Also gives the first line that it prints.
    pub fn announced(command: &mut Command) -> anyhow::Result<(Self, String)> {
        let mut process = Self::start(command.stdout(Stdio::piped()))?;
        let line = BufReader::new(process.0.stdout.take().expect("it is piped")).lines().next();
        Ok((process, line.with_context(|| format!("{command:?} did not start"))??))
    }

    pub fn listening(command: &mut Command, address: SocketAddr) -> anyhow::Result<Self> {
        let process = Self::start(command.stdout(Stdio::null()))?;
        for _ in 0..1000 {
            if TcpStream::connect(address).is_ok() {
                return Ok(process);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        bail!("{command:?} did not listen")
    }

    pub fn kill(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }

    pub fn resident_mib(&self) -> anyhow::Result<f64> {
        Ok(proc_field(&format!("/proc/{}/status", self.0.id()), "VmRSS:")? / 1024.0)
    }

    pub fn most_resident_mib(&self) -> anyhow::Result<f64> {
        Ok(proc_field(&format!("/proc/{}/status", self.0.id()), "VmHWM:")? / 1024.0)
    }

    /// All that it has passed to `write`.
    pub fn written_mib(&self) -> anyhow::Result<f64> {
        Ok(proc_field(&format!("/proc/{}/io", self.0.id()), "wchar:")? / 1024.0 / 1024.0)
    }

    /// In the kernel and outside it, by all threads.
    pub fn cpu_seconds(&self) -> anyhow::Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let after_name = stat.rsplit(')').next().unwrap_or_default();
        let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / rustix::param::clock_ticks_per_second() as f64)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A number from a file such as `/proc/PID/status`, where its line begins with `key`.
pub fn proc_field(path: &str, key: &str) -> anyhow::Result<f64> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next());
    Ok(value.with_context(|| format!("{path} has no {key}"))?.parse()?)
}

pub fn beside_this_executable(name: &str) -> anyhow::Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

/// Not under /tmp, which may be in memory, where an fsync is free.
pub fn folder_on_disk() -> anyhow::Result<TempDir> {
    Ok(TempDir::new_in(beside_this_executable(".")?)?)
}

/// Outgoing connections take their ports on 127.0.0.1, so none takes this one meanwhile.
pub fn free_address() -> anyhow::Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.2:0")?.local_addr()?)
}
