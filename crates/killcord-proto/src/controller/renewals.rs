//! The reply to a renewal that has passed its barrier.

use std::sync::Arc;

use super::admission::{self, Admission};
use super::barriers::Fresh;
use super::pushes::last_to_answer;
use super::roster_requests::RosterRequest;
use super::sessions::Subscription;
use super::workers::PendingRenewal;
use super::{Controller, Output};
use crate::base::ids::Epoch;
use crate::base::problem::{Code, Problem};
use crate::base::restriction::Restriction;
use crate::base::spec::Spec;
use crate::base::time::BootTime;
use crate::store::notices::Peer;
use crate::store::roster::Entry;
use crate::wire::{Renewal, ToWorker, Update};

/// What a renewal can be told of the records that its worker lacks.
enum Reply {
    Whole(Update),
    /// It ends before a restriction that the worker could not obey.
    UpTo(Update, Arc<Restriction>),
    /// Those after this epoch take a catch-up.
    TooLong(Epoch, Arc<Spec>),
}

impl Controller {
    /// The only place where a lease is given. `caught_up` is how far a catch-up has just got.
    pub(super) fn serve_renewal(
        &mut self,
        pending: Fresh<PendingRenewal>,
        caught_up: Option<Epoch>,
        now: BootTime,
    ) {
        let (connection, renewal) = (pending.connection, &pending.renewal);
        if self.sessions.get_mut(connection).is_none() {
            return;
        }
        match admission::renewal(&self.state, &self.config, &pending) {
            Admission::Lease(_) if let Some(problem) = self.unsaved() => {
                self.refuse_renewal(&pending, problem);
            }
            Admission::Lease(entry) => {
                self.contributors.entry_expiry.heard_from(entry, now);
                // When it arrived, this controller may not yet have had the records that it names.
                if let Some(answer) = &renewal.answer {
                    let judge = &mut self.contributors.judge;
                    judge.on_answer(&self.state, entry, answer, renewal.understands, now);
                }
                match self.subscribe(&pending, &entry.clone(), caught_up, now) {
                    Reply::Whole(update) => self.send_lease(&pending, update),
                    Reply::UpTo(update, beyond) => {
                        self.refuse_with_update(&pending, update, cannot_obey(&beyond));
                    }
                    Reply::TooLong(after, spec) => {
                        self.lease_after_catching_up(pending, spec, after)
                    }
                }
            }
            Admission::Reopen(_) | Admission::Join(..) => {
                self.contributors.roster_requests.push(RosterRequest::Renewal(pending));
            }
            Admission::Halt(head) => {
                self.unsaved_halt = Some(head);
                let why = "this worker has seen records that the store lacks";
                self.refuse_renewal(&pending, Code::Halted.because(why));
            }
            Admission::Refuse(problem) => self.refuse_renewal(&pending, problem),
            Admission::RefuseButPush(problem, entry) => {
                match self.subscribe(&pending, &entry.clone(), caught_up, now) {
                    Reply::Whole(update) | Reply::UpTo(update, _) => {
                        self.refuse_with_update(&pending, update, problem);
                    }
                    Reply::TooLong(after, spec) => {
                        self.refuse_renewal(&pending, problem);
                        if renewal.head.is_some() {
                            let frames = self.catch_up(connection, renewal.entry, spec, after);
                            self.outputs.extend(frames);
                        }
                    }
                }
            }
        }
    }

    fn send_lease(&mut self, pending: &PendingRenewal, update: Update) {
        let Renewal { entry, number, head, .. } = *pending.renewal;
        let lineage = head.is_none().then(|| self.state.identity.lineage.clone().into());
        let mode = self.state.roster.with_id(entry).map(|it| it.spec.mode).unwrap_or_default();
        let lease = ToWorker::Lease { entry, number, update, lineage, mode };
        self.finish_request(pending.connection, Some(lease));
    }

    /// The newest renewal waits for the last frame. Any other gets a reply that stops short of its
    /// head, which gives no lease but shows that the controller is there. So does a worker's first,
    /// since pushes are of no use to it until it has the lineage.
    fn lease_after_catching_up(
        &mut self,
        pending: Fresh<PendingRenewal>,
        spec: Arc<Spec>,
        after: Epoch,
    ) {
        let (connection, entry) = (pending.connection, pending.renewal.entry);
        let session = self.sessions.get_mut(connection).expect("its renewal is being served");
        let is_newest =
            session.parked.as_ref().is_none_or(|it| it.renewal.number < pending.renewal.number);
        let may_wait = is_newest && pending.renewal.head.is_some();
        let pending = Box::new(pending);
        if let Some(other) = if may_wait { session.parked.replace(pending) } else { Some(pending) }
        {
            let (head, none) = (self.head(), Epoch(0));
            self.send_lease(
                &other,
                Update { head, after: none, through: none, records: Vec::new() },
            );
        }
        let frames = self.catch_up(connection, entry, spec, after);
        self.outputs.extend(frames);
    }

    /// Subscribes the connection to its entry's records, and returns those that it asked for.
    fn subscribe(
        &mut self,
        pending: &PendingRenewal,
        entry: &Entry,
        caught_up: Option<Epoch>,
        now: BootTime,
    ) -> Reply {
        let PendingRenewal { connection, credential, ref renewal, .. } = *pending;
        let (peer, spec) = (Peer { credential, understands: renewal.understands }, &entry.spec);
        let (have, slice) = (renewal.have, self.config.slice);
        let former = self.sessions.subscription_on(connection).map(|(_, former)| *former);
        let mut after = caught_up.map_or(have, |through| through.max(have));
        // A worker that is getting on is still reading what it was sent. One that is not has a gap.
        if let Some(former) = former.filter(|it| it.entry == renewal.entry && it.had < have)
            && self.state.is_far_behind(spec, after, slice)
        {
            after = after.max(former.sent_through);
        }
        let session = self.sessions.get_mut(connection).expect("its renewal is being served");
        let is_long = session.is_catching_up
            || (caught_up.is_none() && self.state.is_far_behind(spec, after, slice));
        let frame = (!is_long).then(|| self.state.frame(peer, spec, after, slice));
        let frame = frame.filter(|frame| !frame.is_full);
        session.is_joining = frame.is_none() && (session.is_joining || have == Epoch(0));
        let to_answer = frame.as_ref().and_then(|frame| last_to_answer(&frame.notices));
        let subscription = Subscription {
            entry: renewal.entry,
            renewal: renewal.number,
            had: have,
            sent_through: frame.as_ref().map_or(after, |frame| frame.through),
            to_answer: to_answer.unwrap_or_default(),
        };
        let serves = (entry.serial, spec.lease());
        let is_subscribed = self.sessions.subscribe(connection, serves, subscription, now);
        let Some(frame) = frame else { return Reply::TooLong(after, spec.clone()) };
        if is_subscribed {
            self.pushes.on_sent_all(entry.serial);
        }
        let (head, through) = (self.head(), frame.through);
        let update = Update { head, after: after.min(through), through, records: frame.notices };
        match frame.not_understood {
            Some(restriction) => Reply::UpTo(update, restriction),
            None => Reply::Whole(update),
        }
    }

    fn refuse_with_update(&mut self, pending: &PendingRenewal, update: Update, problem: Problem) {
        let has_a_view = pending.renewal.head.is_some();
        if has_a_view && update.through > update.after {
            let push = ToWorker::Push { entry: pending.renewal.entry, update };
            self.outputs.push_back(Output::Send(pending.connection, push));
        }
        self.refuse_renewal(pending, problem);
    }

    pub(super) fn refuse_renewal(&mut self, pending: &PendingRenewal, error: Problem) {
        let Renewal { entry, number, .. } = *pending.renewal;
        let is_retired = error.code == Code::LedgerRetired;
        let lineage = is_retired.then(|| self.state.identity.lineage.clone().into());
        let refusal = ToWorker::Refused { entry, number, error, lineage };
        self.finish_request(pending.connection, Some(refusal));
    }
}

fn cannot_obey(Restriction { kind, epoch, .. }: &Restriction) -> Problem {
    Code::Forbidden.because(format!(
        "the {kind} at epoch {epoch} concerns this worker, whose guard does not understand that kind \
         of record; it needs a newer guard"
    ))
}
