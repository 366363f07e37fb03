//! The backup file: one JSON document that holds every row, and their hash.

use std::iter::once;

use killcord_proto::base::format::Format;
use killcord_proto::base::ids::{Digest, Revision};
use killcord_proto::store::damage::{self, Damage};
use killcord_proto::store::rows::Snapshot;
use killcord_proto::store::state::State;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest as _, Sha256};

const CHUNK_BYTES: usize = 64 * 1024;

#[derive(Deserialize)]
struct Backup<'a> {
    /// The ledger's own, so that an older release can restore whatever it could have served.
    killcord_backup: Format,
    /// Of the store's JSON with sorted keys and no white space, so that reformatting does no harm.
    sha256: Digest,
    #[serde(borrow)]
    store: &'a RawValue,
}

/// A [`Snapshot`] whose rows are parsed one at a time.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored<'a> {
    revision: Revision,
    #[serde(borrow)]
    rows: Vec<&'a RawValue>,
}

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("it is not UTF-8 text; if it was saved as UTF-16, save it again as UTF-8")]
    NotText,
    #[error("it is not a whole backup: {0}")]
    NotWhole(serde_json::Error),
    #[error("it does not match its own checksum, so it was damaged or edited")]
    Checksum,
    #[error(transparent)]
    Damaged(#[from] Damage),
}

/// The store's JSON with sorted keys and no white space, in pieces.
fn canonical(
    revision: Revision,
    rows: impl Iterator<Item = Value>,
) -> impl Iterator<Item = String> {
    let rows = rows.enumerate().map(|(number, mut row)| {
        row.sort_all_objects();
        format!("{}{row}", if number == 0 { "" } else { "," })
    });
    once(format!(r#"{{"revision":{revision},"rows":["#)).chain(rows).chain(once("]}".into()))
}

/// The file, in chunks. The checksum comes last, since it is known only then.
pub fn encode(state: &State) -> impl Iterator<Item = String> {
    let rows = state.rows().map(|row| serde_json::to_value(row).expect("rows are plain data"));
    let (mut pieces, mut hasher) = (canonical(state.revision, rows), Some(Sha256::new()));
    let store = std::iter::from_fn(move || {
        let mut chunk = String::new();
        while chunk.len() < CHUNK_BYTES
            && let Some(piece) = pieces.next()
        {
            chunk += &piece;
        }
        if chunk.is_empty() {
            return Some(format!(r#","sha256":"{}"}}"#, Digest(hasher.take()?.finalize().into())));
        }
        hasher.as_mut()?.update(&chunk);
        Some(chunk)
    });
    once(format!(r#"{{"killcord_backup":{},"store":"#, state.identity.format)).chain(store)
}

pub fn decode(bytes: &[u8]) -> Result<State, BackupError> {
    // Some editors begin a file with a byte order mark.
    let text =
        str::from_utf8(bytes).map_err(|_| BackupError::NotText)?.trim_start_matches('\u{feff}');
    let backup: Backup = serde_json::from_str(text).map_err(BackupError::NotWhole)?;
    damage::require_known(backup.killcord_backup)?;
    let Stored { revision, rows } =
        serde_json::from_str(backup.store.get()).map_err(Damage::from)?;
    let values = rows.iter().map(|row| serde_json::from_str(row.get()).unwrap_or_default());
    let hasher = canonical(revision, values).fold(Sha256::new(), Sha256::chain_update);
    if Digest(hasher.finalize().into()) != backup.sha256 {
        return Err(BackupError::Checksum);
    }
    let rows = rows.iter().map(|row| serde_json::from_str(row.get())).collect::<Result<_, _>>();
    let state = State::load(Snapshot { revision, rows: rows.map_err(Damage::from)? })?;
    damage::require_whole_archives(&state)?;
    Ok(state)
}
