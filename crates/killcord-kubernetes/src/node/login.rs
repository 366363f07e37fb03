//! The agent's token, which the kubelet replaces from time to time.

use std::sync::Arc;
use std::time::Duration;

use killcord_client::Client;
use killcord_net::settings::{Secret, SettingError, Settings};
use killcord_proto::worker::Since;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::sleep;

const READ_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);

fn token() -> Result<Secret, SettingError> {
    let settings = Settings::new(None, None)?;
    settings.credential.secret(&settings.addresses[0])
}

/// A new token is used only once a controller has taken it, since it may be signed by a key that the
/// controllers have yet to learn.
pub fn follow() -> Result<watch::Receiver<Arc<Settings>>, SettingError> {
    let with = |token: &Secret| Settings::new(None, Some(token.expose()));
    let mut present = token()?;
    let (sender, receiver) = watch::channel(Arc::new(with(&present)?));
    tokio::spawn(async move {
        loop {
            sleep(READ_EVERY).await;
            if let Ok(next) = token()
                && next.hash() != present.hash()
                && let (Ok(trial), Ok(settings)) = (with(&next), with(&next))
                && Client::new(trial).whoami().await.is_ok()
            {
                present = next;
                sender.send_replace(Arc::new(settings));
            }
        }
    });
    Ok(receiver)
}

/// Goes on until a controller takes the token.
pub async fn read_the_present() -> Since {
    let mut said = String::new();
    loop {
        let why = match Settings::new(None, None).map(Client::new) {
            Ok(client) => match client.whoami().await {
                Ok(me) => return Since { ledger: me.ledger, epoch: me.epoch },
                Err(error) => error.to_string(),
            },
            Err(error) => error.to_string(),
        };
        if why != said {
            tracing::warn!("waiting for a controller to take this agent's token: {why}");
            said = why;
        }
        sleep(RETRY_AFTER).await;
    }
}

/// Sends the ledger's present epoch each time that it is `asked`.
pub fn present_when(asked: Arc<Notify>) -> mpsc::Receiver<Since> {
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            asked.notified().await;
            _ = sender.send(read_the_present().await).await;
        }
    });
    receiver
}
