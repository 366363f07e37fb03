//! Tells the program's log when its guard is held and released, and what an observer would have done.

use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::mode::Mode;
use killcord_proto::base::refusal::Refusal;
use killcord_proto::base::text::Plain;
use killcord_proto::base::time::BootTime;
use killcord_proto::worker::{Observed, Worker};

/// A join takes a moment, and may begin with a controller that is down.
const QUIET_WHILE_JOINING: Duration = Duration::from_secs(1);
const BETWEEN_TOTALS: Duration = Duration::from_secs(60);

/// Takes one warning. It is called on the background thread, so it must not block.
pub type Sink = Arc<dyn Fn(&str) + Send + Sync>;

pub(crate) fn to_tracing() -> Sink {
    Arc::new(|line| tracing::warn!(target: "killcord", "{line}"))
}

pub(crate) struct Log {
    sink: Sink,
    quiet_until: BootTime,
    /// The view's generation and whether there was a lease, at the last look.
    looked_at: Option<(u64, bool)>,
    refusal: Option<Refusal>,
    said_unconfirmed: bool,
    totals: Observed,
    totals_at: BootTime,
}

impl Log {
    pub fn new(sink: Sink, now: BootTime) -> Self {
        let (looked_at, refusal, totals) = Default::default();
        let (quiet_until, totals_at) = (now + QUIET_WHILE_JOINING, now + BETWEEN_TOTALS);
        Self { sink, quiet_until, looked_at, refusal, said_unconfirmed: false, totals, totals_at }
    }

    pub fn say(&self, line: &str) {
        (self.sink)(&Plain(line).to_string());
    }

    /// When something may become worth a line by time alone.
    pub fn wake_at(&self, worker: &Worker, now: BootTime) -> BootTime {
        let at = if worker.has_view() { worker.lease_end() } else { Some(self.quiet_until) };
        at.filter(|at| *at > now).unwrap_or(BootTime::NEVER)
    }

    /// The lines that are due. The caller says them once it has let go of the worker.
    pub fn news(
        &mut self,
        worker: &Worker,
        now: BootTime,
        link_failure: impl FnOnce() -> Option<String>,
    ) -> Vec<String> {
        let mut lines = Vec::from_iter(self.totals(worker, now));
        let present = Some((worker.generation(), worker.has_lease(now)));
        let is_joining = !worker.has_view() && now < self.quiet_until;
        if worker.is_leaving() || is_joining || present == self.looked_at {
            return lines;
        }
        self.looked_at = present;
        let mode = worker.spec().mode;
        let is_unconfirmed = mode != Mode::Enforce
            && worker.has_lease(now)
            && worker.is_connected()
            && !worker.is_mode_confirmed();
        if is_unconfirmed && !std::mem::replace(&mut self.said_unconfirmed, true) {
            let result = if mode.obeys() {
                "enforces"
            } else {
                "answers nothing, and verdicts will call it lapsed"
            };
            lines.push(format!("the controller does not know the mode `{mode}`, so this worker {result}; upgrade the controller"));
        }
        let refusal = worker.own_refusal(now);
        if !is_same(&refusal, &self.refusal) {
            let cause =
                || worker.unavailable_reason().map(ToString::to_string).or_else(link_failure);
            lines.push(describe(worker, &refusal, now, cause));
            self.refusal = refusal;
        }
        lines
    }

    fn totals(&mut self, worker: &Worker, now: BootTime) -> Option<String> {
        if worker.observed() == self.totals || (now < self.totals_at && !worker.is_leaving()) {
            return None;
        }
        (self.totals, self.totals_at) = (worker.observed(), now + BETWEEN_TOTALS);
        let Observed { refused, held, cancelled, .. } = self.totals;
        Some(format!(
            "observing: so far it would have refused {refused} actions, held {held} and cancelled {cancelled}"
        ))
    }
}

fn is_same(one: &Option<Refusal>, other: &Option<Refusal>) -> bool {
    matches!((one, other), (Some(Refusal::Lapsed { .. }), Some(Refusal::Lapsed { .. })))
        || one == other
}

fn describe(
    worker: &Worker,
    refusal: &Option<Refusal>,
    now: BootTime,
    cause: impl FnOnce() -> Option<String>,
) -> String {
    let would = if worker.spec().mode.obeys() { "" } else { "observing: would be " };
    match refusal {
        None => format!("{would}released: it has a lease, and nothing in force covers it"),
        Some(Refusal::Lapsed { .. }) => {
            let cause = cause().unwrap_or_else(|| "no controller has answered".into());
            if would.is_empty() && worker.is_failing_open(now) {
                format!("failing open: it works on without a lease, and may miss a stop ({cause})")
            } else {
                format!("{would}held for want of a lease ({cause})")
            }
        }
        Some(refusal) if refusal.is_held() => format!("{would}held: {refusal}"),
        Some(refusal) => format!("{would}{refusal}"),
    }
}
