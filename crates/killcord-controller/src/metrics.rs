//! What one controller measures. No label grows with the fleet.
//!
//! Verdicts and closings are counted by the controller that wrote them, so they add up across several.

use std::sync::Arc;

use killcord_proto::base::mode::Mode;
use killcord_proto::controller::Moment;
use killcord_proto::store::roster::Presence;
use killcord_proto::store::rows::{Change, Row, Write};
use killcord_proto::store::state::State;
use killcord_proto::store::verdicts::Sought;
use killcord_proto::wire::ToController;
use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry,
    TextEncoder,
};

use crate::store::Space;

const SECONDS: &[f64] =
    &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 100.0];
const SHARES: &[f64] = &[0.0, 0.1, 0.25, 0.5, 0.7, 0.9];

pub(crate) struct Metrics {
    registry: Registry,
    workers: IntGaugeVec,
    modes: IntGaugeVec,
    epoch: Gauge,
    in_force: Gauge,
    unconfirmed: Gauge,
    oldest_unconfirmed: Gauge,
    ready: Gauge,
    store_used: Gauge,
    lapses: IntCounterVec,
    margin: Histogram,
    pub commit: Histogram,
    fenced: Histogram,
    stopped: Histogram,
    pub refused: IntCounter,
    pub truncated_alerts: IntCounter,
    pub failed_notifications: IntCounter,
}

impl Metrics {
    pub fn new() -> Self {
        fn add<M: Collector + Clone + 'static>(
            registry: &Registry,
            metric: prometheus::Result<M>,
        ) -> M {
            metric
                .and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric))
                .expect("the names are valid and distinct")
        }
        let registry =
            Registry::new_custom(Some("killcord".into()), None).expect("the prefix is valid");
        let gauge = |name: &str, help: &str| add(&registry, Gauge::new(name, help));
        let histogram = |name: &str, help: &str, buckets: &[f64]| {
            add(
                &registry,
                Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets.into())),
            )
        };
        let lapses = Opts::new(
            "lapses_total",
            "Lapses: entries closed for silence, and lapses that workers reported afterwards.",
        );
        let lapses = add(&registry, IntCounterVec::new(lapses, &["evidence"]));
        for evidence in ["silence", "report"] {
            lapses.with_label_values(&[evidence]).reset();
        }
        Self {
            workers: add(
                &registry,
                IntGaugeVec::new(Opts::new("workers", "Entries on the roster."), &["state"]),
            ),
            modes: add(
                &registry,
                IntGaugeVec::new(Opts::new("workers_by_mode", "Entries on the roster."), &["mode"]),
            ),
            epoch: gauge("epoch", "The ledger's last epoch."),
            in_force: gauge("holds_in_force", "Stops and pauses in force."),
            unconfirmed: gauge(
                "unconfirmed_stops",
                "Stops in force whose verdict is not yet stopped.",
            ),
            oldest_unconfirmed: gauge(
                "oldest_unconfirmed_stop_age_seconds",
                "The age of the oldest of those, or 0.",
            ),
            ready: gauge("ready", "1 if this controller can give a lease."),
            store_used: gauge(
                "store_used_ratio",
                "The share of its quota that the fullest etcd member has used, or 0.",
            ),
            truncated_alerts: add(
                &registry,
                IntCounter::new(
                    "truncated_alerts_total",
                    "Alerts that their sender left out of a notification.",
                ),
            ),
            failed_notifications: add(
                &registry,
                IntCounter::new("failed_notifications_total", "Attempts to notify that failed."),
            ),
            lapses,
            margin: histogram(
                "lease_margin_ratio",
                "The share of its old lease that a worker had left at a renewal.",
                SHARES,
            ),
            commit: histogram(
                "commit_seconds",
                "From a stop's, pause's or drill's arrival to its commit.",
                SECONDS,
            ),
            fenced: histogram(
                "fenced_seconds",
                "From a record's write to its verdict of fenced.",
                SECONDS,
            ),
            stopped: histogram(
                "stopped_seconds",
                "From a record's write to its verdict of stopped.",
                SECONDS,
            ),
            refused: add(
                &registry,
                IntCounter::new(
                    "refused_requests_total",
                    "API requests that were answered with an error.",
                ),
            ),
            registry,
        }
    }

    pub fn received(&self, state: &State, messages: &[ToController]) {
        let margin = |message: &ToController| {
            let ToController::Renew(renewal) = message else { return None };
            let (margin_ms, entry) = (renewal.margin_ms?, state.roster.with_id(renewal.entry)?);
            Some(margin_ms as f64 / entry.spec.lease_ms as f64)
        };
        // With no atomic between them, the processor fetches several of a bundle's entries at once.
        for margin in Vec::from_iter(messages.iter().filter_map(margin)) {
            self.margin.observe(margin.min(1.0));
            if margin == 0.0 {
                self.lapses.with_label_values(&["report"]).inc();
            }
        }
    }

    /// What to count if this write, decided from `state`, is committed.
    pub fn of_write(&self, state: &State, write: &Arc<Write>) -> impl FnOnce(&Self) + use<> {
        let (mut closed, mut fenced, mut stopped) = (0, Vec::new(), Vec::new());
        for change in &write.changes {
            match change {
                Change::Put(Row::Entry(entry)) => {
                    closed += u64::from(entry.presence == Presence::Closed)
                }
                // One that concerned nobody has no time to speak of.
                Change::Put(Row::Verdict(verdict))
                    if let Some(old) = state.verdicts.row(verdict.epoch)
                        && verdict.observers.is_empty() =>
                {
                    fenced.extend(verdict.fenced_us.filter(|_| old.fenced_us.is_none()));
                    stopped.extend(verdict.stopped_us.filter(|_| old.stopped_us.is_none()));
                }
                _ => {}
            }
        }
        let has_late_proofs = write.rows().any(|row| matches!(row, Row::LateProof(_)));
        let late = has_late_proofs.then(|| (state.clone(), write.clone()));
        move |metrics| {
            stopped
                .extend(late.into_iter().flat_map(|(state, write)| stopped_late(&state, &write)));
            metrics.lapses.with_label_values(&["silence"]).inc_by(closed);
            for micros in fenced {
                metrics.fenced.observe(micros as f64 / 1e6);
            }
            for micros in stopped {
                metrics.stopped.observe(micros as f64 / 1e6);
            }
        }
    }

    pub fn take_stock(&self, moment: &Moment, ready: bool, space: Option<Space>) {
        let (state, mut workers) = (&moment.state, [0; 3]);
        for entry in state.roster.entries().filter(|entry| !entry.kept_for_verdict) {
            workers[entry.presence as usize] += 1;
        }
        for (name, count) in ["open", "closed", "lost"].into_iter().zip(workers) {
            self.workers.with_label_values(&[name]).set(count);
        }
        for mode in [Mode::Enforce, Mode::FailOpen, Mode::Observe] {
            let entries =
                state.roster.entries().filter(|it| !it.kept_for_verdict && it.spec.mode == mode);
            self.modes.with_label_values(&[mode.as_str()]).set(entries.count() as i64);
        }
        self.epoch.set(state.ledger.tip().epoch.0 as f64);
        self.in_force.set(state.ledger.in_force().len() as f64);
        let (unconfirmed, oldest) = moment.unconfirmed_stops();
        self.unconfirmed.set(unconfirmed as f64);
        self.oldest_unconfirmed.set(oldest.as_secs_f64());
        self.store_used.set(space.map_or(0.0, Space::share_used));
        self.ready.set(f64::from(ready));
    }

    pub fn text(&self) -> String {
        TextEncoder::new()
            .encode_to_string(&self.registry.gather())
            .expect("a String takes any write")
    }
}

/// The times of the verdicts that this write's late proofs make `stopped`. There may be any number of
/// those, so only the newest are counted.
fn stopped_late(before: &State, write: &Write) -> Vec<u64> {
    const MOST: usize = 256;
    let mut after = before.clone();
    if after.apply(write).is_err() {
        return Vec::new();
    }
    let late = write
        .rows()
        .filter_map(|row| if let Row::LateProof(it) = row { Some(it.serial) } else { None });
    let sought = Sought { lapsed: late.collect(), ..Sought::default() };
    let rows = after.verdicts.listing(sought, after.ledger.tip().epoch).rev().take(MOST);
    let time = |state: &State, epoch| {
        state.verdict(epoch).filter(|it| it.observers.is_empty())?.stopped_us
    };
    rows.filter_map(|row| time(&after, row.epoch).filter(|_| time(before, row.epoch).is_none()))
        .collect()
}
