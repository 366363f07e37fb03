//! All the guarded pods of the node: which they are, and the order in which things are done to them.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::ids::WorkerId;
use killcord_proto::base::limits;
use killcord_proto::base::time::BootTime;
use killcord_proto::tree::pod::Standing;
use killcord_proto::wire::ToWorker;
use killcord_proto::worker::{Since, Worker};
use rustix::fs::inotify::{self, WatchFlags};

use super::changes;
use super::guarded::Guarded;
use super::lookout::{Gates, Sights};
use super::wishes::{Wish, Wishes};
use crate::table::{self, Header, Row, Table};

/// How often the table is saved at the least, and held pods are looked at without any news.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this long without a save, the keeper takes the agent for hung, although no pod is at stake.
const SILENT_AT_MOST: Duration = Duration::from_secs(10);

pub struct Pods {
    pub all: Vec<Guarded>,
    /// Of the pods' `cgroup.events`.
    pub news: OwnedFd,
    gates: Arc<Gates>,
    save_by: BootTime,
    look_by: BootTime,
}

impl Pods {
    pub fn inherit(rows: Vec<Row>, gates: Arc<Gates>, now: BootTime) -> io::Result<Self> {
        let mut pods =
            Self { all: Vec::new(), news: changes::open()?, gates, save_by: now, look_by: now };
        rows.into_iter().for_each(|row| pods.add(Guarded::inherit(row, now)));
        Ok(pods)
    }

    fn add(&mut self, mut pod: Guarded) {
        pod.watch = inotify::add_watch(
            &self.news,
            pod.cgroup.path.join("cgroup.events"),
            WatchFlags::MODIFY,
        )
        .ok();
        self.all.push(pod);
    }

    pub fn workers(&mut self) -> Vec<&mut Worker> {
        self.all.iter_mut().map(|pod| &mut pod.worker).collect()
    }

    pub fn on_message(&mut self, message: ToWorker, now: BootTime) {
        let entry = message.entry();
        if let Some(pod) = self.all.iter_mut().find(|pod| Some(pod.worker.entry()) == entry) {
            pod.control.on_message(&mut pod.worker, message, now);
        }
    }

    /// For a goodbye that is owed, of which the next agent would find no other trace.
    pub fn save_at_once(&mut self) {
        self.save_by = BootTime::AT_ONCE;
    }

    pub fn take_news(&mut self) {
        let news = changes::take(&self.news);
        for pod in self.all.iter_mut().filter(|pod| pod.watch.is_some_and(|it| news.contains(&it)))
        {
            pod.applied = None;
        }
    }

    /// Takes on the pods that are wished for. Returns whether some are running already, and so can be
    /// adopted only with a `present`.
    pub fn reconcile(
        &mut self,
        wishes: &Wishes,
        sights: &Sights,
        present: Option<Since>,
        now: BootTime,
    ) -> bool {
        for pod in &mut self.all {
            wishes.pods.get(&pod.uid).inspect(|wish| pod.on_wish(wish));
            if !sights.contains_key(&pod.cgroup) {
                pod.applied = None;
            }
        }
        let mut needs_present = false;
        for (cgroup, sight) in sights {
            let Some(wish) = wishes.pods.get(&sight.uid) else { continue };
            if self.all.iter().any(|pod| pod.cgroup == *cgroup) {
                continue;
            }
            let Wish::Guard { spec, is_before_gate, .. } = wish else {
                self.gates.open(cgroup);
                continue;
            };
            let standing = if !spec.mode.obeys() {
                self.gates.open(cgroup);
                Some(Standing::GATED)
            } else if *is_before_gate && !self.gates.is_open(cgroup) {
                // The API may be behind, so the kernel must show the gate too.
                sight.is_at_gate.then_some(Standing::GATED)
            } else {
                needs_present |= present.is_none();
                present.map(|since| Standing::adopted(since, spec.lease(), now))
            };
            let Some(standing) = standing else { continue };
            if self.all.len() >= limits::PODS_PER_NODE {
                tracing::error!(
                    pod = spec.name,
                    "not guarded, since a node has at most {} guarded pods",
                    limits::PODS_PER_NODE
                );
                continue;
            }
            let mut pod = Guarded::new(sight.uid.clone(), cgroup.clone(), spec.clone(), standing);
            pod.on_wish(wish);
            self.add(pod);
        }
        needs_present
    }

    /// Does the steps of [`killcord_proto::tree::pod`], up to the sending. Returns whether it has
    /// finished with any pod.
    pub fn steer(
        &mut self,
        goodbyes: impl Iterator<Item = WorkerId>,
        now: BootTime,
    ) -> io::Result<bool> {
        let looks = now >= self.look_by;
        if looks {
            self.look_by = now + HEARTBEAT;
        }
        let mut has_finished = false;
        self.all.retain_mut(|pod| {
            if pod.control.is_over(&pod.worker) {
                has_finished = true;
                pod.watch.inspect(|watch| _ = inotify::remove_watch(&self.news, *watch));
                return false;
            }
            if looks && pod.standing().runs_until.is_none() {
                pod.applied = None;
            }
            pod.restrain(now);
            true
        });
        let changed = self.all.iter_mut().map(Guarded::take_unsaved).filter(|it| *it).count();
        if changed > 0 || has_finished || now >= self.save_by {
            self.save(goodbyes.collect(), now)?;
        }
        for pod in &mut self.all {
            pod.thaw();
            if pod.control.may_pass_gate(&pod.worker) {
                self.gates.open(&pod.cgroup);
            }
            pod.log_changes();
        }
        Ok(has_finished)
    }

    fn save(&mut self, goodbyes: Vec<WorkerId>, now: BootTime) -> io::Result<()> {
        self.save_by = now + HEARTBEAT * 2;
        let due = self.all.iter().map(|pod| pod.standing().overdue_at(pod.worker.spec().lease()));
        let header = Header {
            agent: std::process::id(),
            due_at: due.fold(now + SILENT_AT_MOST, BootTime::min),
        };
        table::save(&header, &Table { pods: self.all.iter().map(Guarded::row).collect(), goodbyes })
    }

    pub fn wake_at(&self) -> BootTime {
        let each = |pod: &Guarded| {
            pod.worker.wake_at().min(pod.standing().freeze_at(pod.worker.spec().lease()))
        };
        self.all.iter().map(each).fold(self.look_by, BootTime::min)
    }
}
