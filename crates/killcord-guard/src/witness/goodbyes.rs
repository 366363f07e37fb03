//! Sends goodbyes for other processes, on a connection that is no worker's.

use std::time::Duration;

use killcord_net::address::Address;
use killcord_net::settings::Settings;
use killcord_net::socket::Socket;
use killcord_proto::base::limits;
use killcord_proto::wire::{ToController, ToWorker};
use tokio::time::timeout;

use super::notes::Note;

/// A controller gives no reply for an entry that the token does not speak for.
const PATIENCE: Duration = Duration::from_millis(500);

/// Removes each note whose goodbye a controller has dealt with.
pub(super) async fn say(settings: &Settings, mut notes: Vec<Note>) {
    for address in &settings.addresses {
        notes.retain(Note::exists);
        if !notes.is_empty() {
            say_at(settings, address, &notes).await;
        }
    }
}

async fn say_at(settings: &Settings, address: &Address, notes: &[Note]) -> Option<()> {
    let mut socket =
        timeout(PATIENCE, Box::pin(Socket::dial(settings, address))).await.ok()?.ok()?;
    for batch in notes.chunks(limits::QUEUED_PER_CONNECTION) {
        for note in batch {
            // So the controller passes over an entry that has work elsewhere.
            let goodbye = ToController::Goodbye { entry: note.entry, witnessed: true };
            timeout(PATIENCE, socket.send_whole(goodbye.encode())).await.ok()?.ok()?;
        }
        for _ in batch {
            let Ok(frame) = timeout(PATIENCE, socket.receive()).await else { break };
            if let ToWorker::Farewell { entry } = serde_json::from_str(&frame.ok()?).ok()? {
                notes.iter().filter(|note| note.entry == entry).for_each(Note::remove);
            }
        }
    }
    Some(())
}
