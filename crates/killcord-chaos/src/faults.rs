//! Each fault, and what an operator must see during it. The workers' part is left to the judge.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::ValueEnum;
use fastrand::Rng;
use killcord_proto::api::Status;
use killcord_proto::store::recovery::LOST_ROSTER;
use rustix::process::Signal;

use crate::fleet::{self, Fleet, WORKERS};
use crate::flood::Flood;
use crate::judge::Outage;
use crate::operator::Operator;
use crate::zones::Server::{Controller, Member};
use crate::zones::{self, ZONES, Zones, controller_url, etcdctl, killcord};
use crate::{eventually, now};

/// Long enough that a worker which got no lease meanwhile would be held.
const FAULT_LASTS: Duration = Duration::from_millis(6500);
const COMMIT_WITHIN: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Fault {
    LeaderKilled,
    LeaderPaused,
    FollowerKilled,
    FollowerPaused,
    RollingRestart,
    ZoneCutOff,
    ControllerCutFromEtcd,
    QuorumLost,
    OutOfSpace,
    OldSnapshot,
    FloodOfStops,
}

impl Fault {
    pub fn all() -> Vec<Self> {
        Self::value_variants().into()
    }
}

pub struct Trial<'a> {
    pub zones: Zones,
    pub fleet: &'a Fleet,
    pub operator: &'a Operator,
    pub random: Rng,
    pub outages: Vec<Outage>,
    pub commits: Vec<Duration>,
}

impl Trial<'_> {
    pub fn inject(&mut self, fault: Fault) -> anyhow::Result<()> {
        let (leader, any) = (self.zones.leader()?, ZONES[self.random.usize(..3)]);
        let follower = (leader + self.random.usize(..2)) % 3 + 1;
        let (began, mut silence) = (now(), None);
        match fault {
            Fault::LeaderKilled => self.servers_down(leader, Signal::KILL)?,
            Fault::LeaderPaused => self.servers_down(leader, Signal::STOP)?,
            Fault::FollowerKilled => self.servers_down(follower, Signal::KILL)?,
            Fault::FollowerPaused => self.servers_down(follower, Signal::STOP)?,
            Fault::FloodOfStops => self.flood_of_stops(any)?,
            Fault::RollingRestart => self.rolling_restart()?,
            Fault::ZoneCutOff => silence = Some((Some(any), self.zone_cut_off(any)?)),
            Fault::ControllerCutFromEtcd => controller_cut_from_etcd(any)?,
            Fault::QuorumLost => silence = Some((None, self.quorum_lost(any)?)),
            Fault::OutOfSpace => silence = Some((None, out_of_space()?)),
            Fault::OldSnapshot => silence = Some((None, self.old_snapshot()?)),
        }
        self.zones.await_health()?;
        self.fleet.await_work()?;
        self.outages.extend(silence.map(|(zone, leaseless)| Outage {
            zone,
            may_hold: began..now(),
            leaseless,
        }));
        Ok(())
    }

    fn servers_down(&mut self, zone: usize, signal: Signal) -> anyhow::Result<()> {
        for server in [Member, Controller] {
            if signal == Signal::KILL {
                self.zones.end(zone, server, signal)
            } else {
                self.zones.signal(zone, server, signal)
            }?;
        }
        let (began, mut stop) = (
            Instant::now(),
            self.operator.draft(Some(&fleet::scopes(self.random.usize(..WORKERS))[0])),
        );
        let (status, said) = stop.send(" --timeout 1ms")?;
        let took = began.elapsed();
        ensure!(
            matches!(status, Some(0 | 3 | 4)) && took < COMMIT_WITHIN,
            "a stop exited {status:?} after {took:?}: {said}"
        );
        self.commits.push(took);
        self.operator.finish(stop, zone % 3 + 1)?;
        sleep(FAULT_LASTS.saturating_sub(began.elapsed()));
        for server in [Member, Controller] {
            if signal == Signal::KILL {
                self.zones.start(zone, server)?;
            } else {
                self.zones.signal(zone, server, Signal::CONT)?;
            }
        }
        Ok(())
    }

    /// Every worker watches the scopes of the flood, and none works in them.
    fn flood_of_stops(&mut self, zone: usize) -> anyhow::Result<()> {
        let mut flood = Flood::start(zone, FAULT_LASTS)?;
        sleep(FAULT_LASTS / 3);
        let (began, mut stop) = (Instant::now(), self.operator.draft(Some("half/1")));
        let (status, said) = stop.send(" --timeout 1ms")?;
        let took = began.elapsed();
        ensure!(
            matches!(status, Some(0 | 3 | 4)) && took < COMMIT_WITHIN,
            "a stop exited {status:?} after {took:?}: {said}"
        );
        self.operator.finish(stop, zone % 3 + 1)?;
        println!("{:>6} {} stops", "", flood.finish()?);
        Ok(())
    }

    fn rolling_restart(&mut self) -> anyhow::Result<()> {
        for (zone, server) in
            ZONES.into_iter().flat_map(|zone| [(zone, Controller), (zone, Member)])
        {
            self.zones.end(zone, server, Signal::TERM)?;
            self.zones.start(zone, server)?;
            self.zones.await_health()?;
        }
        Ok(())
    }

    fn zone_cut_off(&mut self, zone: usize) -> anyhow::Result<Span> {
        zones::drop_packets(zone, "iifname eth0", "oifname eth0")?;
        let (cut_at, mut stop) = (now(), self.operator.draft(Some("half/0")));
        let (status, said) = stop.send("")?;
        let mut cut_off: Vec<_> = (0..WORKERS)
            .step_by(2)
            .filter(|&worker| fleet::zone_of(worker) == zone)
            .map(fleet::name)
            .collect();
        let mut named = stop.unconfirmed();
        cut_off.sort();
        named.sort();
        ensure!(
            status == Some(3) && named == cut_off,
            "a stop exited {status:?}, naming {named:?}: {said}"
        );
        self.operator.finish(stop, zone % 3 + 1)?;
        let span = cut_at..now();
        zones::heal(zone).map(|()| span)
    }

    fn quorum_lost(&mut self, survivor: usize) -> anyhow::Result<Span> {
        let (killed, paused) = (survivor % 3 + 1, (survivor + 1) % 3 + 1);
        self.zones.end(killed, Member, Signal::KILL)?;
        self.zones.signal(paused, Member, Signal::STOP)?;
        let (lost_at, mut stop) = (now(), self.operator.draft(Some(&fleet::scopes(0)[0])));
        let (status, said) = stop.send("")?;
        ensure!(
            status == Some(1)
                && said.contains("not known to be committed")
                && said.contains("quorum"),
            "a stop exited {status:?}: {said}"
        );
        sleep((lost_at + FAULT_LASTS).saturating_sub(now()));
        let span = lost_at..now();
        self.zones.start(killed, Member)?;
        self.zones.signal(paused, Member, Signal::CONT)?;
        self.operator.finish(stop, survivor).map(|()| span)
    }

    fn old_snapshot(&mut self) -> anyhow::Result<Span> {
        let _no_other_stops = self.operator.turn.lock().expect("no holder panics");
        zones::sh("etcdctl --endpoints 10.0.0.1:2379 snapshot save snapshot")?;
        self.operator.finish(self.operator.draft(None), 1)?;
        self.fleet.await_work()?;
        // Controllers that restart too must learn of the loss from the workers.
        let servers = if self.random.bool() { &[Member, Controller][..] } else { &[Member] };
        let everywhere = || servers.iter().flat_map(|&server| ZONES.map(|zone| (zone, server)));
        for (zone, server) in everywhere() {
            self.zones.end(zone, server, Signal::KILL)?;
        }
        let lost_at = now();
        for zone in ZONES {
            self.zones.restore_snapshot(zone)?;
        }
        for (zone, server) in everywhere() {
            self.zones.start(zone, server)?;
        }
        await_trouble("history was lost")?;
        sleep((lost_at + FAULT_LASTS).saturating_sub(now()));

        let (span, mut recovery) = (lost_at..now(), self.operator.draft(None));
        for line in ["recover --yes", &format!("forget --yes {LOST_ROSTER}"), "resume --yes --all"]
        {
            recovery.lifted.0 = now();
            eventually(line, || killcord(line).output().ok().filter(|ran| ran.status.success()))?;
        }
        (recovery.fenced_at, recovery.stopped_at, recovery.lifted.1) =
            (Some(span.end), Some(span.end), now());
        self.operator.record(recovery);
        self.fleet.await_work().map(|()| span)
    }
}

/// When no lease could be had.
type Span = std::ops::Range<Duration>;

fn controller_cut_from_etcd(zone: usize) -> anyhow::Result<()> {
    zones::drop_packets(zone, "tcp sport 2379", "tcp dport 2379")?;
    let began = Instant::now();
    let run =
        killcord("run --scope probe -- true").env("KILLCORD_URL", controller_url(zone)).output()?;
    ensure!(run.status.code() == Some(75), "the controller gave a lease: {run:?}");
    ensure!(
        !zones::is_ready(zone)
            && zones::sh(&format!("curl -fs {}/healthz", controller_url(zone))).is_ok(),
        "it is ready, or is not up"
    );
    sleep(FAULT_LASTS.saturating_sub(began.elapsed()));
    zones::heal(zone)
}

fn out_of_space() -> anyhow::Result<Span> {
    zones::sh("head -c 1000000 /dev/zero >filler")?;
    let refusal =
        (0..200).find_map(|number| etcdctl(&format!("put filler/{number} <filler")).err());
    ensure!(
        refusal.is_some_and(|error| error.to_string().contains("space exceeded")),
        "etcd never filled up"
    );
    await_trouble("space exceeded")?;
    let full_at = now();
    sleep(FAULT_LASTS);
    let span = full_at..now();
    let deleted: serde_json::Value =
        serde_json::from_str(&etcdctl("del --prefix filler/ -w json")?)?;
    for step in
        [&format!("compact --physical {}", deleted["header"]["revision"]), "defrag", "alarm disarm"]
    {
        etcdctl(step)?;
    }
    Ok(span)
}

fn await_trouble(cause: &str) -> anyhow::Result<()> {
    let names_it = |zone| {
        let ran = killcord("status").env("KILLCORD_URL", controller_url(zone)).output().ok()?;
        serde_json::from_slice::<Status>(&ran.stdout)
            .ok()?
            .trouble
            .filter(|trouble| trouble.message.contains(cause))
    };
    ZONES.into_iter().try_for_each(|zone| {
        eventually(&format!("`status` saying {cause:?}"), || names_it(zone)).map(drop)
    })
}
