//! The conversation with workers: what arrives from them, and their goodbyes.

use super::admission::{self, Parting};
use super::barriers::Waiter;
use super::roster_requests::RosterRequest;
use super::{ConnectionId, Controller, Output};
use crate::base::ids::{Digest, WorkerId};
use crate::base::limits;
use crate::base::problem::{Code, Problem};
use crate::base::time::BootTime;
use crate::store::notices::Peer;
use crate::store::roster::Entry;
use crate::wire::{Answer, Renewal, ToController, ToWorker};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct PendingRenewal {
    pub connection: ConnectionId,
    pub credential: Digest,
    pub renewal: Box<Renewal>,
    /// Its token had expired when it arrived.
    pub is_expired: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct PendingGoodbye {
    connection: ConnectionId,
    pub credential: Digest,
    pub entry: WorkerId,
    pub leaving: Leaving,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Leaving {
    ByOwnWord,
    Witnessed,
    /// Its work goes on, unguarded.
    Released,
}

impl Controller {
    /// `credential` is the hash of the secret that the connection presented.
    pub fn on_connected(&mut self, connection: ConnectionId, credential: Digest, now: BootTime) {
        self.sessions.open(connection, credential, now);
    }

    /// For a token that expires. That counts only at joining, so its issuer's outage holds nobody.
    pub fn admit_joins_until(&mut self, connection: ConnectionId, until: BootTime) {
        if let Some(session) = self.sessions.get_mut(connection) {
            session.joins_until = until;
        }
    }

    /// This is not a goodbye: the worker may hold a lease yet, and be in mid-action.
    pub fn on_disconnected(&mut self, connection: ConnectionId) {
        self.sessions.remove(connection);
    }

    /// Messages for several entries. Each is admitted, leased and answered by itself.
    pub fn on_bundle(&mut self, whole: ConnectionId, messages: Vec<ToController>, now: BootTime) {
        let Some(session) = self.sessions.get_mut(whole) else { return };
        // One is enough for a stranger to show lost history, and strangers must not fill the queues.
        let (most, problem) = match self.state.caller(session.peer.credential) {
            Err(unknown) => (1, unknown),
            Ok(_) => {
                let most = limits::ENTRIES_PER_CONNECTION;
                (most, Code::Limit.because(format!("a connection carries at most {most} entries")))
            }
        };
        for message in messages {
            let connection = whole.of_bundled(message.entry());
            if self.sessions.open_bundled(connection, most, now) {
                self.on_message(connection, message, now);
            } else if let ToController::Renew(renewal) = message {
                let (entry, number, error) = (renewal.entry, renewal.number, problem.clone());
                let refusal = ToWorker::Refused { entry, number, error, lineage: None };
                self.outputs.push_back(Output::Send(connection, refusal));
            }
        }
    }

    pub fn on_message(&mut self, connection: ConnectionId, message: ToController, now: BootTime) {
        let Some(session) = self.sessions.heard_on(connection, now) else { return };
        if let ToController::Renew(renewal) = &message {
            session.peer.understands = renewal.understands;
        }
        let (peer @ Peer { credential, .. }, is_catching_up) =
            (session.peer, session.is_catching_up);
        let is_expired = now >= session.joins_until;
        match message {
            ToController::Answer { entry, answer } => {
                self.take_answer(peer, entry, &answer, now);
                self.push_what_was_held_back(connection, &answer);
            }
            ToController::Renew(renewal) => {
                if let Some(answer) = &renewal.answer {
                    self.take_answer(peer, renewal.entry, answer, now);
                }
                let pending = PendingRenewal { connection, credential, renewal, is_expired };
                match self.count_request(connection) {
                    Ok(()) => self.barriers.wait(Waiter::Renewal(pending)),
                    // Some guards ask again after each frame. `limit` would tell them to give up.
                    Err(_) if is_catching_up => self.finish_request(connection, None),
                    Err(problem) => self.refuse_renewal(&pending, problem),
                }
            }
            ToController::Statement { entry, statement } => {
                self.on_statement(connection, credential, entry, statement)
            }
            ToController::Goodbye { entry, witnessed } => {
                let leaving = if witnessed { Leaving::Witnessed } else { Leaving::ByOwnWord };
                self.on_goodbye(PendingGoodbye { connection, credential, entry, leaving });
            }
            ToController::Release { entry } => {
                let leaving = Leaving::Released;
                self.on_goodbye(PendingGoodbye { connection, credential, entry, leaving });
            }
        }
    }

    fn on_goodbye(&mut self, goodbye: PendingGoodbye) {
        match self.count_request(goodbye.connection) {
            Ok(()) => self.serve_goodbye(goodbye),
            Err(_) => self.drop_goodbye(goodbye),
        }
    }

    /// The entry that a message's report is about, if its sender may speak for that.
    pub fn reporter(&self, credential: Digest, message: &ToController) -> Option<&Entry> {
        let entry = self.state.roster.with_id(message.entry())?;
        self.state.caller(credential).ok()?.speaks_for(entry).then_some(entry)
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

    pub(super) fn finish_request(&mut self, connection: ConnectionId, reply: Option<ToWorker>) {
        let Some(session) = self.sessions.get_mut(connection) else { return };
        session.queued -= 1;
        if let Some(reply) = reply {
            self.outputs.push_back(Output::Send(connection, reply));
        }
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
