//! Carries one worker's messages and keeps its time. The machine decides everything.

use std::future::{Future, pending};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use killcord_proto::ids::Digest;
use killcord_proto::limits;
use killcord_proto::time::BootTime;
use killcord_proto::wire::{STREAM_PATH, ToController, ToWorker};
use killcord_proto::worker::Output;
use tokio::time::{Instant, sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

use crate::internal::address::{Address, Transport};
use crate::internal::linux::boot_time;
use crate::internal::nesting::Introduction;
use crate::internal::settings::{Credential, Secret, Settings};
use crate::shared::Shared;

type Socket = WebSocketStream<Transport>;

enum Link {
    Down,
    Dialling(Pin<Box<dyn Future<Output = Result<Socket, String>> + Send>>),
    Up(Box<Socket>),
}

enum Happened {
    Connected(Box<Socket>),
    Received(ToWorker),
    Failed(String),
}

pub(crate) struct Driver {
    shared: Arc<Shared>,
    settings: Arc<Settings>,
    lease: Duration,
    link: Link,
    address: usize,
    /// The hash of the token that the connection was opened with.
    dialled_with: Option<Digest>,
    introduction: Introduction,
}

impl Driver {
    /// Workers start at different `first_address`es, which spreads them over the controllers.
    pub fn new(
        shared: Arc<Shared>,
        settings: Arc<Settings>,
        lease: Duration,
        first_address: usize,
    ) -> Self {
        let introduction = Introduction::new(settings.supervisor.clone());
        Self {
            shared,
            settings,
            lease,
            link: Link::Down,
            address: first_address,
            dialled_with: None,
            introduction,
        }
    }

    pub async fn run(mut self) {
        let mut stop_trying_at = BootTime::NEVER;
        let mut timer = Box::pin(sleep(Duration::ZERO));
        let mut timer_set_for = BootTime::default();
        loop {
            while let Some(output) = self.shared.drive(|worker| worker.poll(boot_time())) {
                self.obey(output).await;
            }
            self.shared.progressed.notify(usize::MAX);
            let (wake_at, done, left) =
                self.shared.drive(|w| (w.wake_at(), w.is_done(), w.has_left()));
            let now = boot_time();
            if left {
                return self.introduction.withdraw().await;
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
                happened = self.link.next() => self.report(happened),
                () = self.shared.driver_has_work.notified() => {}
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
                self.link = Link::Dialling(Box::pin(async move {
                    dial(&settings, &settings.addresses[address]).await
                }));
            }
            Output::HangUp => self.drop_link("no answer in time"),
            Output::Send(message) => {
                if let ToController::Renew(renewal) = &message {
                    if self.token_hash().is_some_and(|hash| Some(hash) != self.dialled_with) {
                        return self.report(Happened::Failed("the token has changed".into()));
                    }
                    self.introduction.introduce(renewal.entry).await;
                }
                let Link::Up(socket) = &mut self.link else { return };
                let frame = serde_json::to_string(&message).expect("a message is plain data");
                match timeout(self.lease / 4, socket.send(Message::text(frame))).await {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => self.report(Happened::Failed(error.to_string())),
                    Err(_) => self.report(Happened::Failed("it has stopped reading".into())),
                }
            }
        }
    }

    /// A token file is read again at each renewal, so that a new token is in use before the old ends.
    fn token_hash(&self) -> Option<Digest> {
        match &self.settings.credential {
            Credential::File(path) => Secret::read(path).ok().map(|secret| secret.hash()),
            Credential::Given(_) | Credential::Saved => None,
        }
    }

    fn report(&mut self, happened: Happened) {
        match happened {
            Happened::Connected(socket) => {
                self.link = Link::Up(socket);
                self.shared.drive(|worker| worker.connected(boot_time()));
            }
            Happened::Received(message) => {
                self.shared.drive(|worker| worker.receive(message, boot_time()))
            }
            Happened::Failed(cause) => {
                self.drop_link(&cause);
                self.shared.drive(|worker| worker.disconnected(boot_time()));
            }
        }
    }

    fn drop_link(&mut self, cause: &str) {
        self.link = Link::Down;
        *self.shared.link_failure.lock() =
            Some(format!("{}: {cause}", self.settings.addresses[self.address]));
    }
}

impl Link {
    /// Loses nothing if it is cancelled.
    async fn next(&mut self) -> Happened {
        match self {
            Self::Down => pending().await,
            Self::Dialling(dialling) => {
                dialling.await.map(Box::new).map_or_else(Happened::Failed, Happened::Connected)
            }
            Self::Up(socket) => loop {
                match socket.next().await {
                    Some(Ok(Message::Text(frame))) => {
                        let unreadable =
                            |error| Happened::Failed(format!("an unreadable frame: {error}"));
                        return serde_json::from_str(&frame)
                            .map_or_else(unreadable, Happened::Received);
                    }
                    Some(Ok(Message::Close(_))) | None => {
                        return Happened::Failed("the connection closed".into());
                    }
                    Some(Ok(_)) => {}
                    Some(Err(error)) => return Happened::Failed(error.to_string()),
                }
            },
        }
    }
}

async fn dial(settings: &Settings, address: &Address) -> Result<Socket, String> {
    let url = format!("ws://{}{}", address.authority(), address.path(STREAM_PATH));
    let mut request = url.into_client_request().map_err(|error| error.to_string())?;
    let secret = settings.credential.secret(address).map_err(|error| error.to_string())?;
    request.headers_mut().insert(http::header::AUTHORIZATION, secret.header());
    let transport =
        address.connect(settings.tls.as_ref()).await.map_err(|error| error.to_string())?;
    let config = WebSocketConfig::default()
        .read_buffer_size(2048)
        .max_message_size(Some(limits::CONTROLLER_FRAME_BYTES))
        .max_frame_size(Some(limits::CONTROLLER_FRAME_BYTES));
    let opened =
        tokio_tungstenite::client_async_with_config(request, transport, Some(config)).await;
    opened.map(|(socket, _)| socket).map_err(|error| error.to_string())
}
