//! Carries one worker's messages and keeps its time. The machine decides everything.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::ids::{Digest, LedgerId, WorkerId};
use killcord_proto::base::time::BootTime;
use killcord_proto::wire::{ToController, ToWorker};
use killcord_proto::worker::Output;
use tokio::time::{Instant, sleep};

use crate::log::Log;
use crate::nested::OuterLink;
use crate::shared::Shared;
use crate::witness::Witness;
use crate::witness::notes::Note;

use killcord_net::link::{Event as LinkEvent, Link};
use killcord_net::linux::boot_time;
use killcord_net::settings::{Credential, Secret, Settings};
use killcord_net::socket::{PROXY_ADVICE, Socket};

pub(crate) struct Driver {
    shared: Arc<Shared>,
    settings: Arc<Settings>,
    lease: Duration,
    link: Link,
    address: usize,
    /// The hash of the token that the connection was opened with.
    dialled_with: Option<Digest>,
    outer_link: OuterLink,
    log: Log,
    /// By which a neighbour can say goodbye for this worker.
    note: Option<Note>,
    /// By which this worker does so for its neighbours.
    witness: Option<Arc<Witness>>,
}

impl Driver {
    /// Workers start at different `first_address`es, which spreads them over the controllers.
    pub fn new(
        shared: Arc<Shared>,
        settings: Arc<Settings>,
        lease: Duration,
        first_address: usize,
        log: Log,
    ) -> Self {
        let outer_link = OuterLink::new(settings.supervisor.clone(), shared.outer_socket.clone());
        Self {
            shared,
            settings,
            lease,
            link: Link::Down,
            address: first_address,
            dialled_with: None,
            outer_link,
            log,
            note: None,
            witness: None,
        }
    }

    pub async fn run(mut self) {
        let shared = self.shared.clone();
        let mut has_work = pin!(shared.driver_has_work.notified());
        let mut stop_trying_at = BootTime::NEVER;
        let mut timer = pin!(sleep(Duration::ZERO));
        let mut timer_set_for = BootTime::default();
        loop {
            let mut now;
            let (wake_at, done, left) = loop {
                now = boot_time();
                let next = self
                    .shared
                    .drive(|w| w.poll(now).ok_or_else(|| (w.wake_at(), w.is_done(), w.has_left())));
                match next {
                    Ok(output) => self.obey(output).await,
                    Err(settled) => break settled,
                }
            };
            let (news, look_at) = shared.drive(|worker| {
                (
                    self.log.news(worker, now, || shared.link_failure()),
                    self.log.wake_at(worker, now),
                )
            });
            news.iter().for_each(|line| self.log.say(line));
            let wake_at = wake_at.min(look_at);
            // The process may exit as soon as it is told.
            if left {
                self.note.iter().for_each(Note::remove);
            }
            self.shared.progressed.fire();
            if left {
                return self.outer_link.withdraw();
            } else if now >= stop_trying_at {
                return;
            } else if done {
                stop_trying_at = stop_trying_at.min(now + self.lease);
            }
            if timer_set_for != wake_at || timer.is_elapsed() {
                timer_set_for = wake_at;
                timer.as_mut().reset(Instant::now() + wake_at.since(now));
            }
            // The socket comes first, so that after a stall a reply is read before it is missed.
            tokio::select! {
                biased;
                event = self.link.next() => self.report(event),
                () = &mut has_work => has_work.set(shared.driver_has_work.notified()),
                () = &mut timer => {}
            }
        }
    }

    async fn obey(&mut self, output: Output) {
        match output {
            Output::Dial => {
                self.address = (self.address + 1) % self.settings.addresses.len();
                self.dialled_with = self.token_hash();
                let (settings, address) = (self.settings.clone(), self.address);
                let background = self.shared.background.clone();
                self.link = Link::Dialling(Box::pin(async move {
                    let dialling = async {
                        Box::pin(Socket::dial(&settings, &settings.addresses[address])).await
                    };
                    background.in_turn(dialling).await
                }));
            }
            Output::HangUp if matches!(self.link, Link::Dialling(_)) => {
                self.drop_link(&format!(
                    "no WebSocket opened in time; if it is up, {PROXY_ADVICE}"
                ));
            }
            Output::HangUp => self.drop_link("no answer in time"),
            Output::Log(line) => self.log.say(&format!("observing: {line}")),
            Output::Send(message) => {
                if let ToController::Renew(renewal) = &message {
                    if self.token_hash().is_some_and(|hash| Some(hash) != self.dialled_with) {
                        return self.report(LinkEvent::Failed("the token has changed".into()));
                    }
                    self.outer_link.introduce(renewal.entry).await;
                    if self.note.as_ref().is_none_or(|note| note.entry != renewal.entry) {
                        self.leave_note(renewal.entry, renewal.head.map(|head| head.ledger));
                    }
                }
                if let (ToController::Goodbye { witnessed: false, .. }, Some(witness)) =
                    (&message, &self.witness)
                {
                    witness.first_look().await;
                }

                if !matches!(self.link, Link::Up(_)) {
                    return;
                }
                let report = self.shared.drive(|worker| worker.report_for(&message, boot_time()));
                if let Some(failure) = self.link.send(message.encode_with(report)).await {
                    self.report(failure);
                }
            }
        }
    }

    fn leave_note(&mut self, entry: WorkerId, ledger: Option<LedgerId>) {
        let Some(notes) = &self.shared.background.notes else { return };
        if let Some(former) = self.note.replace(notes.add_entry(entry, ledger)) {
            former.remove();
        }
        self.witness = ledger.map(|ledger| Witness::shared(notes, &self.settings, ledger));
    }

    /// A token file is read again at each renewal, so that a new token is in use before the old ends.
    fn token_hash(&self) -> Option<Digest> {
        match &self.settings.credential {
            Credential::File(path) | Credential::SignIn(path) => {
                Secret::read(path).ok().map(|secret| secret.hash())
            }
            Credential::Given(_) | Credential::Saved { .. } => None,
        }
    }

    fn report(&mut self, event: LinkEvent) {
        match event {
            LinkEvent::Connected(socket) => {
                self.link = Link::Up(socket);
                self.shared.drive(|worker| worker.on_connected(boot_time()));
            }
            LinkEvent::Received(message) => {
                if let (ToWorker::Lease { entry, update, .. }, Some(note)) = (&message, &self.note)
                    && note.entry == *entry
                    && note.ledger != Some(update.head.ledger)
                {
                    self.leave_note(*entry, Some(update.head.ledger));
                }
                self.shared.drive(|worker| worker.on_message(message, boot_time()))
            }
            LinkEvent::Failed(cause) => {
                self.drop_link(&cause);
                self.shared.drive(|worker| worker.on_disconnected(boot_time()));
            }
        }
    }

    fn drop_link(&mut self, cause: &str) {
        self.link = Link::Down;
        let failure = format!("{}: {cause}", self.settings.addresses[self.address]);
        self.shared.link_failures.lock().insert(self.address, failure);
    }
}
