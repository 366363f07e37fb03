//! Sending a worker more records than fit in a frame, such as its first view of a long ledger.
//!
//! The frames are made from a copy of the state, by whoever runs the machine and as fast as the worker
//! reads them. They are pushes, so they give no lease. That comes with the last frame, from the machine.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{ConnectionId, Controller, Output};
use crate::base::head::{Head, Tip};
use crate::base::ids::{Epoch, WorkerId};
use crate::base::scope::Scope;
use crate::base::spec::Spec;
use crate::base::time::BootTime;
use crate::store::notices::Peer;
use crate::store::state::State;
use crate::wire::EncodedNotices;

/// About 200,000 stops.
const MOST_SHARED_BYTES: usize = 24 << 20;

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

/// All that decides the notices of a frame which runs to the end of an archive.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Content {
    after: Epoch,
    /// The hash of its last record, which names the history too.
    through: (Epoch, [u8; 32]),
    /// Those of the worker's scopes and roots that any record in between concerns.
    interests: Vec<Scope>,
    has_budgets: bool,
}

/// Frames that have been made for one worker, and will do for others. The workers of a deployment
/// mostly watch the same scopes and join together, so one of them pays for reading each archive.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct SharedFrames {
    frames: BTreeMap<Content, EncodedNotices>,
    oldest_first: VecDeque<Content>,
    bytes: usize,
}

impl SharedFrames {
    fn insert(&mut self, content: Content, notices: EncodedNotices) {
        const BYTES_BESIDES: usize = 512;
        self.bytes += notices.bytes() + BYTES_BESIDES;
        self.oldest_first.push_back(content.clone());
        self.frames.insert(content, notices);
        while self.bytes > MOST_SHARED_BYTES {
            let oldest = self.oldest_first.pop_front().and_then(|it| self.frames.remove(&it));
            self.bytes -= oldest.expect("each is listed once").bytes() + BYTES_BESIDES;
        }
    }
}

impl CatchUp {
    /// How many records the ledger has that the frames have yet to reach, whomever they concern.
    pub fn behind_by(&self) -> u64 {
        self.head.epoch.0.saturating_sub(self.through.0)
    }

    /// The next frame, as it goes on the wire.
    pub fn next_frame(&mut self, shared: &mut SharedFrames) -> Option<String> {
        let (after, content) = (self.through, self.next_content());
        let until = content.as_ref().map_or(self.head.epoch, |content| content.through.0);
        let notices = match content.as_ref().and_then(|content| shared.frames.get(content)) {
            Some(made) => {
                self.through = until;
                made.clone()
            }
            None => {
                let frame = self.state.frame_until(self.peer, &self.spec, after, until, self.slice);
                let content = content.filter(|_| frame.through == until);
                if !frame.is_full && content.is_none() {
                    return None;
                }
                let notices = EncodedNotices::of(&frame.notices);
                if let Some(content) = content {
                    shared.insert(content, notices.clone());
                }
                self.through = frame.through;
                notices
            }
        };
        Some(notices.push(self.entry, self.head, after, self.through))
    }

    /// What a gateway is told, or a guard that lacks some kind of record, depends on more than that.
    /// So does a record that goes by name.
    fn next_content(&self) -> Option<Content> {
        if self.spec.gateway || !self.peer.understands.every_restriction() {
            return None;
        }
        let ledger = &self.state.ledger;
        let first_for = |scope| ledger.overlapping(std::iter::once(scope), self.through).next();
        let archive = ledger.archive_of(self.spec.interests().filter_map(first_for).min()?)?;
        let Tip { epoch, hash } = archive.tip_at(*archive.span().end())?;
        if ledger.naming(&self.spec, self.through).next().is_some_and(|first| first <= epoch) {
            return None;
        }
        let concerned =
            self.spec.interests().filter(|it| first_for(it).is_some_and(|first| first <= epoch));
        Some(Content {
            after: self.through.max(archive.first.previous()),
            through: (epoch, hash.0),
            interests: concerned.cloned().collect(),
            has_budgets: self.peer.understands.budgets(),
        })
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
            (Some(pending), None) => self.serve_renewal(*pending, Some(through), now),
            (None, _) => {}
        }
    }
}
