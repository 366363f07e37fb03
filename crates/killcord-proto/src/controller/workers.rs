//! The conversation with workers: what arrives from them, and the replies.

use std::sync::Arc;

use super::admission::{self, Admission, Parting};
use super::barriers::{Fresh, Waiter};
use super::pushes::last_to_answer;
use super::roster_requests::RosterRequest;
use super::sessions::Subscription;
use super::{ConnectionId, Controller, Output};
use crate::base::ids::{Digest, Epoch, WorkerId};
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::restriction::Restriction;
use crate::base::spec::Spec;
use crate::base::time::BootTime;
use crate::store::notices::Peer;
use crate::store::roster::Entry;
use crate::wire::{Answer, Renewal, ToController, ToWorker, Update};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct PendingRenewal {
    connection: ConnectionId,
    pub credential: Digest,
    pub renewal: Box<Renewal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct PendingGoodbye {
    connection: ConnectionId,
    pub credential: Digest,
    pub entry: WorkerId,
    pub witnessed: bool,
}

/// What a renewal can be told of the records that its worker lacks.
enum Reply {
    Whole(Update),
    /// It ends before a restriction that the worker could not obey.
    UpTo(Update, Arc<Restriction>),
    /// Those after this epoch take a catch-up.
    TooLong(Epoch, Arc<Spec>),
}

impl Controller {
    /// `credential` is the hash of the secret that the connection presented.
    pub fn on_connected(&mut self, connection: ConnectionId, credential: Digest, now: BootTime) {
        self.sessions.open(connection, credential, now);
    }

    /// This is not a goodbye: the worker may hold a lease yet, and be in mid-action.
    pub fn on_disconnected(&mut self, connection: ConnectionId) {
        self.sessions.remove(connection);
    }

    pub fn on_message(&mut self, connection: ConnectionId, message: ToController, now: BootTime) {
        let Some(session) = self.sessions.heard_on(connection, now) else { return };
        if let ToController::Renew(renewal) = &message {
            session.peer.understands = renewal.understands;
        }
        let (peer @ Peer { credential, .. }, is_catching_up) =
            (session.peer, session.is_catching_up);
        match message {
            ToController::Answer { entry, answer } => {
                self.take_answer(peer, entry, &answer, now);
                self.push_what_was_held_back(connection, &answer);
            }
            ToController::Renew(renewal) => {
                if let Some(answer) = &renewal.answer {
                    self.take_answer(peer, renewal.entry, answer, now);
                }
                let pending = PendingRenewal { connection, credential, renewal };
                match self.count_request(connection) {
                    Ok(()) => self.barriers.wait(Waiter::Renewal(pending)),
                    // Some guards ask again after each frame. `limit` would tell them to give up.
                    Err(_) if is_catching_up => self.finish_request(connection, None),
                    Err(problem) => self.refuse_renewal(&pending, problem),
                }
            }
            ToController::Goodbye { entry, witnessed } => {
                let goodbye = PendingGoodbye { connection, credential, entry, witnessed };
                match self.count_request(connection) {
                    Ok(()) => self.serve_goodbye(goodbye),
                    Err(_) => self.drop_goodbye(goodbye),
                }
            }
        }
    }

    fn take_answer(&mut self, peer: Peer, id: WorkerId, answer: &Answer, now: BootTime) {
        let state = &self.state;
        if let Some(entry) = state.roster.with_id(id)
            && state.caller(peer.credential).is_ok_and(|caller| caller.speaks_for(entry))
        {
            self.contributors.judge.on_answer(state, entry, answer, peer.understands, now);
        }
    }

    fn push_what_was_held_back(&mut self, connection: ConnectionId, answer: &Answer) {
        if let Some((serial, subscription)) = self.sessions.subscription_on(connection)
            && answer.tip.epoch >= subscription.to_answer
        {
            self.pushes.on_answered(serial);
        }
    }

    /// Counts one more request on the connection, until [`Controller::finish_request`].
    fn count_request(&mut self, connection: ConnectionId) -> Result<(), Problem> {
        let in_all = self.barriers.len() + self.contributors.roster_requests.len();
        let session = self.sessions.get_mut(connection).expect("a frame has just arrived on it");
        session.queued += 1;
        if session.queued > limits::QUEUED_PER_CONNECTION || in_all > limits::QUEUED_FOR_WORKERS {
            return Err(Code::Limit.because("too many requests are waiting"));
        }
        Ok(())
    }

    fn finish_request(&mut self, connection: ConnectionId, reply: Option<ToWorker>) {
        let Some(session) = self.sessions.get_mut(connection) else { return };
        session.queued -= 1;
        if let Some(reply) = reply {
            self.outputs.push_back(Output::Send(connection, reply));
        }
    }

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
        let lease = ToWorker::Lease { entry, number, update, lineage };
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
        let PendingRenewal { connection, credential, ref renewal } = *pending;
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
            connection,
            entry: renewal.entry,
            renewal: renewal.number,
            had: have,
            sent_through: frame.as_ref().map_or(after, |frame| frame.through),
            to_answer: to_answer.unwrap_or_default(),
        };
        self.sessions.subscribe(entry.serial, subscription, spec.lease(), now);
        let Some(frame) = frame else { return Reply::TooLong(after, spec.clone()) };
        if self.sessions.subscription_on(connection).is_some() {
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

    pub(super) fn serve_goodbye(&mut self, goodbye: PendingGoodbye) {
        match admission::goodbye(&self.state, goodbye) {
            Parting::Remove(_) | Parting::Remember => {
                self.contributors.roster_requests.push(RosterRequest::Goodbye(goodbye));
            }
            Parting::Farewell => {
                let farewell = ToWorker::Farewell { entry: goodbye.entry };
                self.finish_request(goodbye.connection, Some(farewell));
            }
            Parting::Ignore => self.drop_goodbye(goodbye),
        }
    }

    /// There is no reply, so its sender says it again.
    pub(super) fn drop_goodbye(&mut self, goodbye: PendingGoodbye) {
        self.finish_request(goodbye.connection, None);
    }
}

fn cannot_obey(Restriction { kind, epoch, .. }: &Restriction) -> Problem {
    Code::Forbidden.because(format!(
        "the {kind} at epoch {epoch} concerns this worker, whose guard does not understand that kind \
         of record; it needs a newer guard"
    ))
}
