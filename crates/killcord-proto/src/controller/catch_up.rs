//! Sending a worker more records than fit in a frame, such as its first view of a long ledger.
//!
//! The frames are made from a copy of the state, by whoever runs the machine and as fast as the worker
//! reads them. They are pushes, so they give no lease. That comes with the last frame, from the machine.

use std::sync::Arc;

use super::{ConnectionId, Controller, Output};
use crate::base::head::Head;
use crate::base::ids::{Epoch, WorkerId};
use crate::base::spec::Spec;
use crate::base::time::BootTime;
use crate::store::notices::Peer;
use crate::store::state::State;
use crate::wire::{ToWorker, Update};

/// An iterator over the frames.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CatchUp {
    pub connection: ConnectionId,
    /// How far the frames so far have reached.
    pub through: Epoch,
    /// It is the worker's first view, so it has no lease to lose.
    pub is_joining: bool,
    entry: WorkerId,
    spec: Arc<Spec>,
    peer: Peer,
    head: Head,
    state: State,
    slice: usize,
}

impl Iterator for CatchUp {
    type Item = ToWorker;

    fn next(&mut self) -> Option<ToWorker> {
        let (head, after) = (self.head, self.through);
        let frame = self.state.frame(self.peer, &self.spec, after, self.slice);
        if !frame.is_full {
            return None;
        }
        self.through = frame.through;
        let update = Update { head, after, through: frame.through, records: frame.notices };
        Some(ToWorker::Push { entry: self.entry, update })
    }
}

impl Controller {
    /// Returns nothing if the connection is catching up already.
    pub(super) fn catch_up(
        &mut self,
        connection: ConnectionId,
        entry: WorkerId,
        spec: Arc<Spec>,
        after: Epoch,
    ) -> Option<Output> {
        let session = self.sessions.get_mut(connection).filter(|it| !it.is_catching_up)?;
        session.is_catching_up = true;
        let (peer, is_joining, head) = (session.peer, session.is_joining, self.head());
        let (state, slice) = (self.state.clone(), self.config.slice);
        let frames = CatchUp {
            connection,
            through: after,
            is_joining,
            entry,
            spec,
            peer,
            head,
            state,
            slice,
        };
        Some(Output::CatchUp(frames.into()))
    }

    /// Every frame of an [`Output::CatchUp`] has been sent, and they reached `through`.
    pub fn on_caught_up(&mut self, connection: ConnectionId, through: Epoch, now: BootTime) {
        let Some(session) = self.sessions.get_mut(connection) else { return };
        session.is_catching_up = false;
        let parked = session.parked.take();
        if let Some((serial, subscription)) = self.sessions.subscription_on(connection) {
            subscription.sent_through = through;
            self.pushes.push_now(serial);
        }
        match (parked, self.damaged()) {
            (Some(pending), Some(problem)) => self.refuse_renewal(&pending, problem),
            (Some(pending), None) => self.serve_renewal(pending, Some(through), now),
            (None, _) => {}
        }
    }
}
