//! An upstream's key, which may be replaced in its file while the gateway runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use killcord_net::settings::Secret;
use memchr::memmem::Finder;
use parking_lot::RwLock;

use crate::keys;

const BETWEEN_READS: Duration = Duration::from_secs(1);
/// A reply may quote the key that its request had, so earlier ones are still hidden.
const MOST_REMEMBERED: usize = 8;
/// A shorter key is a placeholder, and would match ordinary text.
const SHORTEST_REAL: usize = 8;

pub(crate) struct RealKey {
    /// The newest comes first.
    known: RwLock<Vec<(Secret, Finder<'static>)>>,
    file: Option<PathBuf>,
}

fn with_finder(key: Secret) -> (Secret, Finder<'static>) {
    let finder = Finder::new(key.expose()).into_owned();
    (key, finder)
}

impl RealKey {
    pub fn new(key: Secret, file: Option<PathBuf>) -> Self {
        Self { known: RwLock::new(vec![with_finder(key)]), file }
    }

    pub fn newest(&self) -> Secret {
        self.known.read()[0].0.clone()
    }

    /// The length and the start of each key in `data`.
    pub fn found_in(&self, data: &[u8]) -> Vec<(usize, usize)> {
        let known = self.known.read();
        let keys = known.iter().map(|(_, finder)| (finder.needle().len(), finder));
        let keys = keys.filter(|(length, _)| (SHORTEST_REAL..=data.len()).contains(length));
        keys.flat_map(|(length, key)| key.find_iter(data).map(move |at| (length, at))).collect()
    }

    /// For headers that are sent again, perhaps long after they were made.
    pub fn renew(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut().filter(|value| value.is_sensitive()) {
            let Some(&(_, at)) = self.found_in(value.as_bytes()).first() else { continue };
            let text = [&value.as_bytes()[..at], self.newest().expose().as_bytes()].concat();
            *value = text.try_into().expect("a secret is plain ASCII");
            value.set_sensitive(true);
        }
    }

    fn warn_of_quotes(&self, upstream: &str) {
        if keys::is_quoted(self.newest().expose()) {
            tracing::warn!(upstream, "the key has quotes around it, and is sent with them");
        }
    }

    /// A file that cannot be used leaves the last key in force, since it may be half written.
    pub async fn keep_fresh(self: Arc<Self>, upstream: String) {
        self.warn_of_quotes(&upstream);
        let mut has_failed = false;
        while let Some(file) = self.file.clone() {
            tokio::time::sleep(BETWEEN_READS).await;
            let Ok(read) = tokio::task::spawn_blocking(move || Secret::read(&file)).await else {
                return;
            };
            let had_failed = std::mem::replace(&mut has_failed, read.is_err());
            match read {
                Err(error) if !had_failed => {
                    tracing::warn!(upstream, %error, "the last key is kept")
                }
                Ok(key) if key.expose() != self.newest().expose() => {
                    self.known.write().insert(0, with_finder(key));
                    self.known.write().truncate(MOST_REMEMBERED);
                    tracing::info!(upstream, "a new key is in use");
                    self.warn_of_quotes(&upstream);
                }
                _ => {}
            }
        }
    }
}
