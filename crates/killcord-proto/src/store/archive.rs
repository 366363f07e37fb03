//! A run of old records and their settled verdicts, compressed into one row that never changes.
//!
//! It takes the place of their own rows, in the store and in memory.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::head::Tip;
use crate::base::ids::{Digest, Epoch};
use crate::base::is_default;
use crate::base::scope::Scope;
use crate::base::set::{Epochs, Serials};
use crate::base::time::WallTime;
use crate::store::damage::Damage;
use crate::store::record::{Author, Event, Record};
use crate::store::verdict::StoredVerdict;

/// An archive ends once it has this much text, so that reading one of its records stays quick.
const FULL_BYTES: usize = 256 * 1024;
/// Above that, and the largest record and verdict.
const MOST_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Archive {
    pub first: Epoch,
    /// The hash of the record before.
    pub previous: Digest,
    /// Those of its records, whose epochs are consecutive.
    #[serde(with = "as_base64")]
    hashes: Box<[u8]>,
    /// A [`Line`] for each record.
    #[serde(with = "as_base64")]
    records: Box<[u8]>,
    /// A line for each record too: its verdict without the epoch and the lapsed, or `null`.
    #[serde(with = "as_base64")]
    verdicts: Box<[u8]>,
    /// Dead workers are lapsed in stop after stop, so each set of them is kept once.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lapsed: Vec<(Serials, Epochs)>,
    /// Its verdicts that have observers, and so will never be `stopped`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub observed: Epochs,
}

/// A record without its place in the chain, and the scope of each epoch that it lifts.
type Line = (WallTime, Author, Event, Vec<Scope>);

/// What an archive is made from.
pub(crate) type Content = (Arc<Record>, Vec<Scope>, Option<Arc<StoredVerdict>>);

fn add_line(text: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(&mut *text, value).expect("rows are plain data");
    text.push(b'\n');
}

impl Archive {
    /// Takes as many of the records as are consecutive and fit. There must be one.
    pub(crate) fn pack(contents: impl Iterator<Item = Content>) -> Self {
        let mut contents = contents.peekable();
        let (start, ..) = contents.peek().expect("an archive has a record");
        let (first, previous) = (start.epoch, start.previous);
        let (mut hashes, mut records, mut verdicts) = (Vec::new(), Vec::new(), Vec::new());
        let mut lapsed: Vec<(Serials, Epochs)> = Vec::new();
        let (mut lapsed_bytes, mut observed) = (0, Epochs::default());
        for ((record, lifted, verdict), epoch) in contents.zip((first.0..).map(Epoch)) {
            if record.epoch != epoch || records.len() + verdicts.len() + lapsed_bytes > FULL_BYTES {
                break;
            }
            hashes.extend(record.hash.0);
            add_line(&mut records, &(record.at, &record.author, &record.event, lifted));
            let mut verdict = verdict.map(|it| StoredVerdict { epoch: Epoch(0), ..(*it).clone() });
            if let Some(verdict) = verdict.as_mut().filter(|verdict| verdict.is_open()) {
                let workers = std::mem::take(&mut verdict.lapsed);
                match lapsed.iter_mut().find(|(known, _)| *known == workers) {
                    Some((_, epochs)) => _ = epochs.insert(epoch),
                    None => {
                        lapsed_bytes += workers.len();
                        lapsed.push((workers, Epochs::from_iter([epoch])));
                    }
                }
            }
            if verdict.as_ref().is_some_and(|verdict| !verdict.observers.is_empty()) {
                observed.insert(epoch);
            }
            add_line(&mut verdicts, &verdict);
        }
        // Copies, since shrinking the compressor's buffers would leave holes in the heap.
        let [records, verdicts] = [records, verdicts]
            .map(|text| lz4_flex::block::compress_prepend_size(&text).as_slice().into());
        Self { first, previous, hashes: hashes.into(), records, verdicts, lapsed, observed }
    }

    fn hashes(&self) -> &[[u8; 32]] {
        self.hashes.as_chunks().0
    }

    pub fn epochs(&self) -> impl DoubleEndedIterator<Item = Epoch> + use<> {
        (self.first.0..self.first.0.saturating_add(self.hashes().len() as u64)).map(Epoch)
    }

    pub fn span(&self) -> RangeInclusive<Epoch> {
        self.first..=self.epochs().next_back().unwrap_or(self.first)
    }

    pub fn tip_at(&self, epoch: Epoch) -> Option<Tip> {
        let hash = self.hashes().get(epoch.0.checked_sub(self.first.0)? as usize)?;
        Some(Tip { epoch, hash: Digest(*hash) })
    }

    pub fn open_records(&self) -> Result<Records<'_>, Damage> {
        Lines::of(self, &self.records).map(Records)
    }

    pub fn open_verdicts(&self) -> Result<Verdicts<'_>, Damage> {
        Lines::of(self, &self.verdicts).map(Verdicts)
    }
}

/// An archive's records, uncompressed. Each is parsed when it is asked for.
pub struct Records<'a>(Lines<'a>);

impl Records<'_> {
    pub fn holds(&self, epoch: Epoch) -> bool {
        self.0.archive.tip_at(epoch).is_some()
    }

    /// With the scope of each epoch that it lifts.
    pub fn get(&self, epoch: Epoch) -> Result<(Record, Vec<Scope>), Damage> {
        let (archive, (at, author, event, lifted)) = (self.0.archive, self.0.parse::<Line>(epoch)?);
        let previous = archive.tip_at(epoch.previous()).map_or(archive.previous, |tip| tip.hash);
        let hash = archive.tip_at(epoch).expect("each line has a hash").hash;
        Ok((Record { epoch, at, author, event, previous, hash }, lifted))
    }
}

pub struct Verdicts<'a>(Lines<'a>);

impl Verdicts<'_> {
    pub fn get(&self, epoch: Epoch) -> Result<Option<StoredVerdict>, Damage> {
        let Some(mut verdict) = self.0.parse::<Option<StoredVerdict>>(epoch)? else {
            return Ok(None);
        };
        verdict.epoch = epoch;
        for (workers, _) in self.0.archive.lapsed.iter().filter(|(_, of)| of.contains(epoch)) {
            verdict.lapsed |= workers;
        }
        Ok(Some(verdict))
    }
}

struct Lines<'a> {
    archive: &'a Archive,
    text: String,
    /// Where each line ends.
    ends: Vec<usize>,
}

impl<'a> Lines<'a> {
    fn of(archive: &'a Archive, compressed: &[u8]) -> Result<Self, Damage> {
        let broken = || Damage::BrokenChain(archive.first);
        let sized = lz4_flex::block::uncompressed_size(compressed).ok();
        let (bytes, block) = sized.filter(|(bytes, _)| *bytes <= MOST_BYTES).ok_or_else(broken)?;
        let text = lz4_flex::block::decompress(block, bytes).map_err(|_| broken())?;
        let text = String::from_utf8(text).map_err(|_| broken())?;
        let ends: Vec<_> = text.match_indices('\n').map(|(end, _)| end).collect();
        if ends.is_empty() || ends.len() != archive.hashes().len() {
            return Err(broken());
        }
        Ok(Self { archive, text, ends })
    }

    /// The archive must hold that epoch.
    fn parse<T: DeserializeOwned>(&self, epoch: Epoch) -> Result<T, Damage> {
        let number = (epoch.0 - self.archive.first.0) as usize;
        let start = number.checked_sub(1).map_or(0, |before| self.ends[before]);
        Ok(serde_json::from_str(&self.text[start..self.ends[number]])?)
    }
}

mod as_base64 {
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Box<[u8]>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(from)?).map(Box::from).map_err(D::Error::custom)
    }
}
