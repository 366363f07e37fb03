//! The agent's one connection and its clock. The machines decide everything.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use killcord_net::link::{Event, Link};
use killcord_net::linux::{boot_time, readable};
use killcord_net::random;
use killcord_net::settings::Settings;
use killcord_net::socket::Socket;
use killcord_proto::base::time::BootTime;
use killcord_proto::tree::pod::Stage;
use killcord_proto::wire::{ToWorker, encode_bundle};
use killcord_proto::worker::Since;
use killcord_proto::worker::bundle::{Bundle, Output};
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::sleep;

use super::login;
use super::lookout::Lookout;
use super::pods::Pods;
use super::wishes::Wishes;
use crate::table;

/// Replies that have arrived together are dealt with in one save, but a flood must not delay a freeze.
const MESSAGES_AT_ONCE: usize = 2000;
const SAY_TROUBLE_EVERY: Duration = Duration::from_secs(5);
/// How long the running pods have to leave the roster before they are let go without that.
const RELEASE_TAKES: Duration = Duration::from_secs(3);

pub struct Agent {
    pods: Pods,
    cgroup_news: AsyncFd<OwnedFd>,
    bundle: Bundle,
    link: Link,
    address: usize,
    settings: watch::Receiver<Arc<Settings>>,
    lookout: Lookout,
    wishes: watch::Receiver<Wishes>,
    ask_for_present: Arc<Notify>,
    present: mpsc::Receiver<Since>,
    quiet_until: BootTime,
}

impl Agent {
    /// Goes on from the saved table, for which it needs no API server, and saves it as its own.
    pub fn take_over(
        lease: Duration,
        lookout: Lookout,
        wishes: watch::Receiver<Wishes>,
    ) -> anyhow::Result<Self> {
        let table = table::load().context("cannot read the last agent's table")?;
        let shortest = table.pods.iter().map(|row| row.spec.lease()).fold(lease, Duration::min);
        let [spread, address] = random();
        let mut bundle = Bundle::new(shortest, spread);
        table.goodbyes.into_iter().for_each(|entry| bundle.on_guard_ended(entry));
        let pods = Pods::inherit(table.pods, lookout.gates.clone(), boot_time())?;
        let ask_for_present = Arc::new(Notify::new());
        let mut agent = Self {
            cgroup_news: readable(pods.news.try_clone()?)?,
            pods,
            bundle,
            link: Link::Down,
            address: address.into(),
            settings: login::follow()?,
            lookout,
            wishes,
            present: login::present_when(ask_for_present.clone()),
            ask_for_present,
            quiet_until: BootTime::AT_ONCE,
        };
        agent.steer()?;
        Ok(agent)
    }

    /// Returns whether any pod has yet to pass a gate.
    pub async fn guard_until_released(&mut self) -> anyhow::Result<bool> {
        while !self.wishes.borrow().is_released {
            self.take_turn().await?;
        }
        let has_waiting_pods = self.pods.all.iter().any(|pod| {
            pod.worker.spec().mode.obeys() && !matches!(pod.standing().stage, Stage::Alive(_))
        });
        let give_up_at = boot_time() + RELEASE_TAKES;
        while !self.pods.all.is_empty() && boot_time() < give_up_at {
            for pod in &mut self.pods.all {
                pod.control.on_uninstall(&mut pod.worker);
            }
            self.take_turn().await?;
        }
        Ok(has_waiting_pods)
    }

    /// A table that cannot be saved ends the agent, and the keeper goes by the last one.
    fn steer(&mut self) -> anyhow::Result<bool> {
        self.pods
            .steer(self.bundle.owed_goodbyes(), boot_time())
            .context("cannot save the table in /run/killcord")
    }

    async fn take_turn(&mut self) -> anyhow::Result<()> {
        if self.steer()? {
            // One that has left may be wanted in another mode.
            self.reconcile(None);
            return Ok(());
        }
        while let Some(output) = self.bundle.poll(&mut self.pods.workers(), boot_time()) {
            self.obey(output).await;
        }
        let wake_at = self.pods.wake_at().min(self.bundle.wake_at());
        // The socket comes first, so that after a stall a reply is read before it is missed.
        tokio::select! {
            biased;
            event = self.link.next() => {
                self.report(event);
                for _ in 0..MESSAGES_AT_ONCE {
                    let Some(event) = self.link.next().now_or_never() else { break };
                    self.report(event);
                }
            }
            news = self.cgroup_news.readable() => {
                news?.clear_ready();
                self.pods.take_news();
            }
            Ok(()) = self.wishes.changed() => self.reconcile(None),
            Ok(()) = self.lookout.sights.changed() => self.reconcile(None),
            Some(present) = self.present.recv() => self.reconcile(Some(present)),
            Some(entries) = self.lookout.dead_guards.recv() => {
                entries.into_iter().for_each(|entry| self.bundle.on_guard_ended(entry));
                self.pods.save_at_once();
            }
            // A connection makes new entries only until its own token expires.
            Ok(()) = self.settings.changed() => self.disconnect(),
            () = sleep(wake_at.since(boot_time())) => {}
        }
        Ok(())
    }

    fn reconcile(&mut self, present: Option<Since>) {
        let (wishes, sights) = (self.wishes.borrow(), self.lookout.sights.borrow());
        if !wishes.is_released && self.pods.reconcile(&wishes, &sights, present, boot_time()) {
            self.ask_for_present.notify_one();
        }
    }

    async fn obey(&mut self, output: Output) {
        match output {
            Output::Dial => {
                let settings = self.settings.borrow().clone();
                self.address = (self.address + 1) % settings.addresses.len();
                let address = self.address;
                self.link = Link::Dialling(Box::pin(async move {
                    Socket::dial(&settings, &settings.addresses[address]).await
                }));
            }
            Output::HangUp => {
                self.link = Link::Down;
                if !self.pods.all.is_empty() {
                    self.say("no answer in time");
                }
            }
            Output::Send(messages) => {
                for frame in encode_bundle(&messages) {
                    if let Some(failure) = self.link.send(frame).await {
                        self.report(failure);
                    }
                }
            }
        }
    }

    fn report(&mut self, event: Event) {
        match event {
            Event::Connected(socket) => {
                self.link = Link::Up(socket);
                self.bundle.on_connected(&mut self.pods.workers(), boot_time());
            }
            Event::Received(message) => {
                if let ToWorker::Refused { error, .. } | ToWorker::Error { error } = &message {
                    self.say(&error.message);
                }
                self.bundle.on_message(&message);
                self.pods.on_message(message, boot_time());
            }
            Event::Failed(cause) => {
                self.say(&cause);
                self.disconnect();
            }
        }
    }

    fn disconnect(&mut self) {
        self.link = Link::Down;
        self.bundle.on_disconnected(&mut self.pods.workers(), boot_time());
    }

    fn say(&mut self, trouble: &str) {
        if boot_time() >= self.quiet_until {
            self.quiet_until = boot_time() + SAY_TROUBLE_EVERY;
            let settings = self.settings.borrow();
            tracing::warn!(
                "{}: {trouble}",
                settings.addresses[self.address % settings.addresses.len()]
            );
        }
    }
}
