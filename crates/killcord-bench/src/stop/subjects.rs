//! One round of stops under each system: start it, connect the listeners, measure, and end it.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures_util::StreamExt;
use killcord::Refusal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::audience::Audience;
use crate::fleet::Fleet;
use crate::peers::etcd::{self, Cluster};
use crate::peers::redis::{self, Redis};
use crate::process::Process;
use crate::report::millis;
use crate::serve::Serve;

#[derive(Clone, Copy)]
pub struct Round {
    pub workers: usize,
    pub stops: usize,
}

#[derive(Default)]
pub struct Samples {
    pub last_knows: Vec<f64>,
    pub confirmed: Vec<f64>,
    pub resident_mib: Vec<f64>,
}

impl Round {
    /// Lets the machine go as idle as it is before a real stop.
    async fn rest(self) -> Instant {
        tokio::time::sleep(Duration::from_micros(20_000 + 20 * self.workers as u64)).await;
        Instant::now()
    }

    /// Verdicts are timed apart from the last worker's knowing, since observing that has a cost.
    pub async fn killcord(self, serve: &Serve, samples: &mut Samples) -> anyhow::Result<()> {
        let fleet = Fleet::join(serve, self.workers).await?;
        for _ in 0..self.stops {
            let grants =
                fleet.0.iter().map(|guard| guard.grant()).collect::<Result<Vec<_>, _>>()?;
            let sent = self.rest().await;
            let verdict = serve.stop_all_of("fleet", self.workers).await?;
            samples.confirmed.push(millis(sent.elapsed()));
            let refused =
                |grant: &killcord::Grant| matches!(grant.check(), Err(Refusal::Stopped { .. }));
            ensure!(grants.iter().all(refused), "a guard was not stopped");
            serve.resume(&verdict).await?;
            for guard in &fleet.0 {
                guard.observe_until(|worker| worker.grant().is_ok()).await?;
            }
        }
        let mut audience = Audience::gather(self.workers, |number, ear| {
            let guard = fleet.0[number].clone();
            async move {
                loop {
                    let seen = guard.observe(|worker| worker.generation())?;
                    ear.heard();
                    guard.observe_until(|worker| worker.generation() != seen).await?;
                }
            }
        })
        .await?;
        for _ in 0..self.stops {
            let sent = self.rest().await;
            let verdict = serve.stop_all_of("fleet", self.workers).await?;
            samples.last_knows.push(millis(audience.last_heard().await? - sent));
            serve.resume(&verdict).await?;
            audience.last_heard().await?;
        }
        samples.resident_mib.push(serve.resident_mib()?);
        audience.dismiss().await;
        fleet.leave().await;
        Ok(())
    }

    pub async fn floor(self, writes: u8, samples: &mut Samples) -> anyhow::Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        let (server, address) =
            Process::announced(command.args(["--floor", &self.workers.to_string()]))?;
        let address: SocketAddr = address.parse()?;
        let connect = move || async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true).map(|()| stream)
        };
        let mut operator = connect().await?;
        let mut audience = Audience::gather(self.workers, |_, ear| async move {
            let mut stream = connect().await?;
            ear.heard();
            // A short read tells the runtime that the socket is empty, which spares a system call.
            while stream.read(&mut [0; 2]).await? > 0 {
                ear.heard();
                stream.write_u8(1).await?;
            }
            Ok(())
        })
        .await?;
        for _ in 0..self.stops {
            let sent = self.rest().await;
            operator.write_u8(writes).await?;
            operator.read_u8().await?;
            samples.confirmed.push(millis(sent.elapsed()));
            samples.last_knows.push(millis(audience.last_heard().await? - sent));
        }
        samples.resident_mib.push(server.resident_mib()?);
        audience.dismiss().await;
        Ok(())
    }

    pub async fn redis(self, samples: &mut Samples) -> anyhow::Result<()> {
        let server = Redis::start()?;
        let address = server.address;
        let mut operator = redis::client(address)?.get_multiplexed_async_connection().await?;
        let mut audience = Audience::gather(self.workers, |_, ear| async move {
            let mut messages = redis::subscribe(address).await?.into_on_message();
            ear.heard();
            while messages.next().await.is_some() {
                ear.heard();
            }
            Ok(())
        })
        .await?;
        for _ in 0..self.stops {
            let sent = self.rest().await;
            redis::set_and_publish(&mut operator).await?;
            samples.last_knows.push(millis(audience.last_heard().await? - sent));
        }
        samples.resident_mib.push(server.process.resident_mib()?);
        audience.dismiss().await;
        Ok(())
    }

    /// The watchers are spread over the members.
    pub async fn etcd(self, cluster: &Cluster, samples: &mut Samples) -> anyhow::Result<()> {
        let mut operator = etcd::Client::connect(&cluster.urls[0]).await?;
        let mut audience = Audience::gather(self.workers, |number, ear| {
            let url = cluster.urls[number % cluster.urls.len()].clone();
            async move {
                let mut client = etcd::Client::connect(&url).await?;
                let mut changes = client.watch().await?;
                ear.heard();
                while changes.message().await?.is_some() {
                    ear.heard();
                }
                Ok(())
            }
        })
        .await?;
        for _ in 0..self.stops {
            let sent = self.rest().await;
            operator.put().await?;
            samples.last_knows.push(millis(audience.last_heard().await? - sent));
        }
        let members = cluster.members.iter().map(Process::resident_mib);
        samples.resident_mib.push(members.sum::<anyhow::Result<_>>()?);
        audience.dismiss().await;
        Ok(())
    }
}
