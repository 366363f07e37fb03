//! One guarded pod: its worker, and the cgroup that is made to obey it.

use std::borrow::Cow;
use std::io;

use killcord_net::linux::boot_time;
use killcord_net::random;
use killcord_proto::base::ids::Digest;
use killcord_proto::base::spec::Spec;
use killcord_proto::base::time::BootTime;
use killcord_proto::tree::pod::{Goal, PodControl, Stage, Standing};
use killcord_proto::worker::{Place, Setup, Worker};

use super::wishes::Wish;
use crate::cgroup::{self, Cgroup};
use crate::table::Row;

pub struct Guarded {
    pub uid: String,
    pub cgroup: Cgroup,
    pub worker: Worker,
    pub control: PodControl,
    /// On its `cgroup.events`.
    pub watch: Option<i32>,
    /// Unset when the cgroup may have changed since.
    pub applied: Option<Goal>,
    /// It is no longer to be guarded, or not in this mode.
    pub is_unwanted: bool,
    trouble: Option<String>,
    saved: Option<(Standing, Place)>,
    logged: &'static str,
}

impl Guarded {
    pub fn new(uid: String, cgroup: Cgroup, mut spec: Spec, standing: Standing) -> Self {
        // That marks it as work which calls no check.
        spec.tree_secret_hash.get_or_insert_with(|| Digest(random()));
        let mut worker =
            Worker::new(Setup { spec, has_external_work: false, inherited: None, seed: random() });
        let control = PodControl::new(standing, &mut worker);
        Self {
            uid,
            cgroup,
            worker,
            control,
            watch: None,
            applied: None,
            is_unwanted: false,
            trouble: None,
            saved: None,
            logged: "",
        }
    }

    pub fn inherit(row: Row, now: BootTime) -> Self {
        let mut pod =
            Self::new(row.uid.into(), row.cgroup.into_owned(), row.spec.into_owned(), row.standing);
        pod.worker.take_over(row.place, now);
        pod.control = PodControl::new(row.standing, &mut pod.worker);
        pod
    }

    pub fn standing(&self) -> Standing {
        self.control.standing()
    }

    pub fn on_wish(&mut self, wish: &Wish) {
        let Wish::Guard { spec, is_before_gate, trouble } = wish else {
            return self.is_unwanted = true;
        };
        let own = self.worker.spec();
        self.is_unwanted = spec.mode != own.mode;
        let missing = spec.scopes.iter().find(|scope| !own.scopes.contains(scope));
        let missing =
            missing.map(|scope| format!("it joined without the scope {scope}; replace the pod"));
        self.trouble = trouble.clone().or(missing);
        if !is_before_gate {
            self.control.on_started(&mut self.worker);
        }
    }

    /// The first step of [`killcord_proto::tree::pod`].
    pub fn restrain(&mut self, now: BootTime) {
        self.control.poll(&mut self.worker, now);
        let goal = self.standing().goal();
        if self.applied != Some(goal) {
            let applied = self.apply(goal);
            self.note(applied);
            self.control.poll(&mut self.worker, now);
        }
        if self.is_unwanted {
            self.control.ask_for_release(&mut self.worker);
        }
        if let Some(trouble) = &self.trouble {
            self.worker.report_trouble(trouble, now);
        }
    }

    fn apply(&mut self, goal: Goal) -> io::Result<()> {
        if goal == Goal::Run {
            return Ok(());
        }
        if goal != Goal::LeaveAlone {
            self.cgroup.set_frozen(true)?;
        }
        if goal == Goal::Kill {
            self.cgroup.kill()?;
        }
        let events = self.cgroup.events()?;
        self.control.on_seen(events.is_frozen, events.is_empty);
        self.applied = Some(goal);
        Ok(())
    }

    /// The third step. The clock is read again, since the keeper needs time to see what was saved.
    pub fn thaw(&mut self) {
        let standing = self.standing();
        let may_run = standing.goal() == Goal::Run
            && boot_time() < standing.freeze_at(self.worker.spec().lease());
        if may_run && self.applied != Some(Goal::Run) {
            let thawed = self.cgroup.set_frozen(false);
            self.applied = thawed.is_ok().then_some(Goal::Run);
            self.note(thawed);
        }
    }

    fn note(&mut self, outcome: io::Result<()>) {
        match outcome {
            Ok(()) => {}
            Err(error) if cgroup::is_gone(&error) => self.control.on_gone(&mut self.worker),
            Err(error) => self
                .worker
                .report_trouble(&format!("cannot control its cgroup: {error}"), boot_time()),
        }
    }

    /// Whether it differs from what was last saved, which the caller then saves.
    pub fn take_unsaved(&mut self) -> bool {
        let present = Some((self.standing(), self.worker.place()));
        std::mem::replace(&mut self.saved, present) != present
    }

    pub fn row(&self) -> Row<'_> {
        Row {
            uid: Cow::Borrowed(&self.uid),
            cgroup: Cow::Borrowed(&self.cgroup),
            spec: Cow::Borrowed(self.worker.spec()),
            place: self.worker.place(),
            standing: self.standing(),
        }
    }

    pub fn log_changes(&mut self) {
        let state = match (self.standing().stage, self.standing().goal()) {
            _ if self.worker.is_leaving() => "is leaving",
            _ if !self.worker.spec().mode.obeys() => "is observed",
            (Stage::Gated, _) => "waits at its gate",
            (_, Goal::Run) => "runs",
            (_, Goal::Kill) => "is killed",
            _ => "is frozen",
        };
        if self.logged != state {
            self.logged = state;
            let why = self.control.refusal().map(tracing::field::display);
            tracing::info!(pod = self.worker.spec().name, why, "the pod {state}");
        }
    }
}
