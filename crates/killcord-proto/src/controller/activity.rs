//! The workers' reports of their activity. They are kept beside the machine, and never stored.
//!
//! Each controller has a [`Board`] of its own workers' latest reports. When somebody asks, each makes
//! a [`Summary`] of it for the others, and a query reads them all.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::Moment;
use crate::base::ids::{LedgerId, Serial};
use crate::base::limits;
use crate::base::scope::Scope;
use crate::base::spec::Spec;
use crate::base::tally::{self, Effects, Key, Row, Table};
use crate::base::time::{BootTime, Now};
use crate::store::roster::{Entry, Presence};
use crate::store::state::State;
use crate::wire::{EncodedReport, ToController};

const ROWS: usize = 20_000;
const SUMMARY_BYTES: usize = 64 << 20;
/// What keeping a report takes, besides its text.
const OVERHEAD_BYTES: usize = 128;
const NEW_FOR: Duration = Duration::from_secs(3);
const SHOWN_FOR: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct Posted {
    spec: Arc<Spec>,
    report: EncodedReport,
    /// That of its renewal. A goodbye's is the highest.
    number: u64,
    at: BootTime,
    /// Since when its worker has been seen to have a lease, and no connection here.
    away_since: Option<BootTime>,
}

impl Posted {
    fn bytes(&self) -> usize {
        self.report.as_str().len() + OVERHEAD_BYTES
    }
}

/// A copy shares its contents, so the long work is done on one.
#[derive(Clone, Default)]
pub struct Board {
    ledger: Option<LedgerId>,
    posted: OrdMap<Serial, Posted>,
    bytes: usize,
    /// When a report was last turned away for want of room.
    full_at: Option<BootTime>,
    /// What stops did to workers that have since left the board.
    departed: Effects,
}

impl Board {
    pub fn post(
        &mut self,
        entry: &Entry,
        carrier: &ToController,
        report: EncodedReport,
        now: BootTime,
    ) {
        let number = match carrier {
            ToController::Renew(renewal) => renewal.number,
            ToController::Goodbye { witnessed: false, .. } => u64::MAX,
            _ => return,
        };
        let former = self.posted.get(&entry.serial);
        if former.is_some_and(|former| former.number >= number) {
            return;
        }
        let posted = Posted { spec: entry.spec.clone(), report, number, at: now, away_since: None };
        let bytes = self.bytes - former.map_or(0, Posted::bytes) + posted.bytes();
        if bytes > limits::ACTIVITY_BYTES_KEPT {
            self.full_at = Some(now);
        } else {
            self.bytes = bytes;
            self.posted.insert(entry.serial, posted);
        }
    }

    /// The reports that [`Board::review`] has to see.
    pub fn unconnected(&self, moment: &Moment) -> Vec<Serial> {
        self.posted.keys().copied().filter(|it| !moment.connected.contains(*it)).collect()
    }

    /// Drops those of workers that have moved to another controller, or left over a minute ago.
    pub fn review(&mut self, unconnected: &[Serial], moment: &Moment) {
        let (ledger, now) = (moment.state.ledger_id(), moment.now.boot);
        if self.ledger.replace(ledger).is_some_and(|former| former != ledger) {
            *self = Self::default();
        }
        for serial in unconnected {
            let Some(posted) = self.posted.get_mut(serial) else { continue };
            let is_over = match moment.state.roster.get(*serial) {
                // An entry that nobody renews is closed after a lease.
                Some(entry) if entry.presence == Presence::Open && !entry.kept_for_verdict => {
                    now.since(*posted.away_since.get_or_insert(now)) > 2 * entry.spec.lease()
                }
                // It may come back, and would then report the same stops again.
                Some(entry) if !entry.kept_for_verdict => {
                    posted.away_since = None;
                    false
                }
                _ if now.since(posted.at) > SHOWN_FOR => {
                    self.departed.add_all(&posted.report.read().stops);
                    true
                }
                _ => false,
            };
            if is_over && let Some(removed) = self.posted.remove(serial) {
                self.bytes -= removed.bytes();
            }
        }
    }

    pub fn summary(&self, moment: &Moment) -> Summary {
        let now = moment.now.boot;
        let (mut table, mut names) = (Table::new(ROWS), BTreeMap::new());
        let mut stops = self.departed.clone();
        for (&serial, posted) in &self.posted {
            let (is_here, is_last) = (moment.connected.contains(serial), posted.number == u64::MAX);
            let entry = moment.state.roster.get(serial).filter(|it| !it.kept_for_verdict);
            // It may be at another controller, which then has the same counts.
            if !is_here && !is_last && entry.is_some_and(|it| it.presence == Presence::Open) {
                continue;
            }
            let (report, spec) = (posted.report.read(), &posted.spec);
            let age = now.since(posted.at).saturating_add(Duration::from_millis(report.slot_ms));
            let worker = Scope::of_worker(&serial.to_string());
            for (mut key, mut figures) in report.rows {
                // A worker speaks only of the scopes that its token let it name.
                let is_its_own = |it: &Scope| spec.is_concerned_by(it) && !it.is_of_a_worker();
                key.scopes.retain(|it| is_its_own(it) && !it.is_root());
                key.rest.retain(is_its_own);
                if key.all().count() > 2 * limits::SCOPES_PER_LIST {
                    continue;
                }
                key.scopes.extend(spec.scopes.iter().chain([&worker]).cloned());
                figures.age(tally::slots_in(age));
                // A worker that has gone quiet may still be in mid-action.
                figures.running *= u64::from(entry.is_some() && !is_last);
                figures.unsure = !is_here && !is_last;
                table.add(key.tidied(), figures);
            }
            stops.add_all(&report.stops);
            names.insert(worker, spec.name.clone());
        }
        Summary {
            ledger: moment.state.ledger_id(),
            connected: moment.connected.len(),

            open: open(&moment.state).count(),
            is_partial: self.full_at.is_some_and(|at| now.since(at) < SHOWN_FOR),
            rows: table.rows().map(|(key, figures)| (key.clone(), *figures)).collect(),
            names,
            stops,
        }
    }
}

/// All that one controller knows. A worker is one more scope in a row's key, `@worker/SERIAL`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub(super) ledger: LedgerId,
    /// The workers that it serves, and those of the whole fleet.
    connected: usize,
    open: usize,
    pub(super) is_partial: bool,
    pub(super) rows: Vec<Row>,
    pub(super) names: BTreeMap<Scope, String>,
    pub(super) stops: Effects,
}

impl Summary {
    /// For other controllers. The quietest scopes are summed until it fits.
    pub fn encode_within(&self, bytes: usize) -> Option<Vec<u8>> {
        let mut table = Table::new(ROWS);
        self.rows.iter().for_each(|(key, figures)| table.add(key.clone(), *figures));
        table.encode_within(bytes, |rows| {
            let named = rows.iter().flat_map(|(key, _): &(Key, _)| &key.scopes);
            let names = named.filter_map(|it| Some((it.clone(), self.names.get(it)?.clone())));
            let (names, stops) = (names.collect(), self.stops.clone());
            let json = serde_json::to_vec(&Self { rows, names, stops, ..*self });
            lz4_flex::block::compress_prepend_size(&json.expect("a summary is plain data"))
        })
    }

    pub fn decode(encoded: &[u8]) -> Option<Self> {
        let (bytes, block) = lz4_flex::block::uncompressed_size(encoded).ok()?;
        let json = lz4_flex::block::decompress(block, bytes.min(SUMMARY_BYTES)).ok()?;
        serde_json::from_slice(&json).ok()
    }
}

fn open(state: &State) -> impl Iterator<Item = &Entry> {
    state.roster.entries().filter(|it| it.presence == Presence::Open && !it.kept_for_verdict)
}

/// Summaries are made at different times, so they cannot agree about workers that have just joined.
fn settled(state: &State, now: Now) -> impl Iterator<Item = &Entry> {
    open(state).filter(move |entry| now.wall.since(entry.joined_at) >= NEW_FOR)
}

fn served(state: &State, summaries: &[Arc<Summary>]) -> usize {
    let ours = summaries.iter().filter(|summary| summary.ledger == state.ledger_id());
    ours.map(|summary| summary.connected).fold(0, usize::saturating_add)
}

/// Whether some worker has a lease from a controller that made none of these.
pub fn leave_somebody_out(state: &State, now: Now, summaries: &[Arc<Summary>]) -> bool {
    served(state, summaries) < settled(state, now).count()
}

/// Whether two of them both have a worker that is moving between their controllers.
pub(super) fn overlap(state: &State, summaries: &[Arc<Summary>]) -> bool {
    summaries.iter().all(|summary| served(state, summaries) > summary.open)
}
