//! Three network namespaces on one bridge, each with an etcd member and a controller.

use std::ffi::OsStr;
use std::fs::File;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use killcord_proto::api::WhoAmI;
use rustix::process::{Pid, Signal, kill_process};

use crate::eventually;

pub const ZONES: [usize; 3] = [1, 2, 3];
pub const TOKEN: &str = "the-admin-token-of-a-fault-run";
const PEERS: &str =
    "--initial-cluster 1=http://10.0.0.1:2380,2=http://10.0.0.2:2380,3=http://10.0.0.3:2380";

#[derive(Clone, Copy)]
pub enum Server {
    Member,
    Controller,
}

pub struct Zones {
    running: [[Option<Child>; 2]; 3],
}

fn addresses(port: u16) -> String {
    ZONES.map(|zone| format!("http://10.0.0.{zone}:{port}")).join(",")
}

pub fn controller_url(zone: usize) -> String {
    format!("http://10.0.0.{zone}:7117")
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("HOME", "/run")
        .stdin(Stdio::null());
    command
        .env("KILLCORD_URL", addresses(7117))
        .env("KILLCORD_TOKEN", TOKEN)
        .env("KILLCORD_ADMIN_TOKEN", TOKEN);
    command.env("ETCDCTL_API", "3");
    command
}

fn executable() -> std::path::PathBuf {
    std::env::current_exe().unwrap_or_default().with_file_name("killcord")
}

/// The command line, run outside all the zones.
pub fn killcord(arguments: &str) -> Command {
    let mut killcord = command(executable());
    killcord.arg("--json").args(arguments.split(' '));
    killcord
}

/// Runs in a zone, with that zone's wall clock: ten seconds slow, right, or ten seconds fast.
pub fn inside(zone: usize, program: impl AsRef<OsStr>) -> anyhow::Result<Command> {
    let (mut ip, log) = (
        command("ip"),
        File::options().create(true).append(true).open(format!("zone-{zone}.log"))?,
    );
    ip.args(["netns", "exec", &format!("z{zone}")])
        .arg(program)
        .stdout(log.try_clone()?)
        .stderr(log);
    ip.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketime.so.1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    ip.env("FAKETIME", ["-10s", "+0s", "+10s"][zone - 1]);
    Ok(ip)
}

pub fn sh(script: &str) -> anyhow::Result<String> {
    let ran = command("sh").args(["-ec", script]).output()?;
    ensure!(ran.status.success(), "`{script}` failed: {}", String::from_utf8_lossy(&ran.stderr));
    Ok(String::from_utf8(ran.stdout)?)
}

pub fn etcdctl(arguments: &str) -> anyhow::Result<String> {
    sh(&format!("etcdctl --endpoints {} {arguments}", addresses(2379)))
}

pub fn is_ready(zone: usize) -> bool {
    sh(&format!("curl -fs -m 3 {}/readyz", controller_url(zone))).is_ok()
}

/// Drops the zone's packets that match one nftables rule on the way in, and another on the way out.
pub fn drop_packets(zone: usize, arriving: &str, leaving: &str) -> anyhow::Result<()> {
    let chain = |hook: &str, rule: &str| {
        format!("chain {hook} {{ type filter hook {hook} priority 0; {rule} drop; }};")
    };
    sh(&format!(
        "echo 'table inet cut {{ {} {} }}' | ip netns exec z{zone} nft -f -",
        chain("input", arriving),
        chain("output", leaving)
    ))
    .map(drop)
}

pub fn heal(zone: usize) -> anyhow::Result<()> {
    sh(&format!("ip netns exec z{zone} nft delete table inet cut")).map(drop)
}

impl Zones {
    pub fn build() -> anyhow::Result<Self> {
        ensure!(executable().exists(), "build killcord-cli first, in the same profile");
        sh("mount -t tmpfs none /run; mount -t tmpfs none /dev/shm; ip link set lo up
            ip link add hub type bridge; ip addr add 10.0.0.100/24 dev hub; ip link set hub up")?;
        let mut zones = Self { running: Default::default() };
        for zone in ZONES {
            sh(&format!("ip netns add z{zone}; ip link add v{zone} type veth peer name eth0 netns z{zone}; ip link set v{zone} master hub up
                ip -n z{zone} addr add 10.0.0.{zone}/24 dev eth0; ip -n z{zone} link set eth0 up; ip -n z{zone} link set lo up"))?;
            zones.start(zone, Server::Member)?;
        }
        eventually("etcd's start", || etcdctl("endpoint health").ok())?;
        for zone in ZONES {
            zones.start(zone, Server::Controller)?;
        }
        zones.await_health()?;

        let clock = |zone| -> anyhow::Result<_> {
            let reply = sh(&format!(
                "curl -fs -H 'Authorization: Bearer {TOKEN}' {}/v1/whoami",
                controller_url(zone)
            ))?;
            Ok(serde_json::from_str::<WhoAmI>(&reply)?.time)
        };
        let (slow, fast) = (clock(1)?, clock(3)?);
        ensure!(
            fast.since(slow) >= Duration::from_secs(20),
            "the wall clocks agree; is libfaketime installed?"
        );
        Ok(zones)
    }

    pub fn start(&mut self, zone: usize, server: Server) -> anyhow::Result<()> {
        let host = format!("10.0.0.{zone}");
        let (program, arguments) = match server {
            Server::Member => (
                "etcd".into(),
                format!(
                    "--name {zone} --data-dir etcd-{zone} {PEERS} --pre-vote --quota-backend-bytes 50000000 \
                 --listen-peer-urls http://{host}:2380 --initial-advertise-peer-urls http://{host}:2380 \
                 --listen-client-urls http://{host}:2379 --advertise-client-urls http://{host}:2379"
                ),
            ),
            Server::Controller => (
                executable(),
                format!(
                    "serve --etcd {} --listen {host}:7117 --insecure-plaintext --max-lease 6s",
                    addresses(2379)
                ),
            ),
        };
        let child = inside(zone, program)?.args(arguments.split(' ')).spawn()?;
        self.running[zone - 1][server as usize] = Some(child);
        Ok(())
    }

    pub fn signal(&self, zone: usize, server: Server, signal: Signal) -> anyhow::Result<()> {
        let child =
            self.running[zone - 1][server as usize].as_ref().context("it is not running")?;
        Ok(kill_process(Pid::from_child(child), signal)?)
    }

    pub fn end(&mut self, zone: usize, server: Server, signal: Signal) -> anyhow::Result<()> {
        self.signal(zone, server, signal)?;
        self.running[zone - 1][server as usize].take().map(|mut child| child.wait()).transpose()?;
        Ok(())
    }

    /// The member must not be running.
    pub fn restore_snapshot(&self, zone: usize) -> anyhow::Result<()> {
        let peer = format!("--initial-advertise-peer-urls http://10.0.0.{zone}:2380");
        sh(&format!("rm -r etcd-{zone}; etcdctl snapshot restore snapshot --name {zone} --data-dir etcd-{zone} {PEERS} {peer}")).map(drop)
    }

    pub fn leader(&self) -> anyhow::Result<usize> {
        let leads = |line: &str| line.split(", ").nth(4) == Some("true");
        eventually("a leader", || {
            Some(ZONES[etcdctl("endpoint status").ok()?.lines().position(leads)?])
        })
    }

    pub fn await_health(&self) -> anyhow::Result<()> {
        eventually("healthy members", || etcdctl("endpoint health").ok())?;
        eventually("ready controllers", || ZONES.into_iter().all(is_ready).then_some(()))
    }
}
