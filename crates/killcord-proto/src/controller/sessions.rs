//! The workers' connections, and the connection to which each entry's records are pushed.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::barriers::Fresh;
use super::timers::Timers;
use super::workers::PendingRenewal;
use crate::base::format::Understands;
use crate::base::ids::{Digest, Epoch, Serial, WorkerId};
use crate::base::set::Serials;
use crate::base::time::BootTime;
use crate::store::notices::Peer;

/// How long a connection may stay without having shown an entry of its own.
const FIRST_RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);

/// Each entry of a bundle is served as if it had a connection to itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId {
    /// Chosen by the caller, and never used again.
    pub stream: u64,
    bundled: Option<WorkerId>,
}

impl ConnectionId {
    pub const fn new(stream: u64) -> Self {
        Self { stream, bundled: None }
    }

    pub(super) fn of_bundled(self, entry: WorkerId) -> Self {
        Self { bundled: Some(entry), ..self }
    }

    /// The real connection.
    pub fn whole(self) -> Self {
        Self::new(self.stream)
    }

    fn all_bundled(self) -> RangeInclusive<Self> {
        self.of_bundled(WorkerId([0; 16]))..=self.of_bundled(WorkerId([u8::MAX; 16]))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Session {
    /// It understands nothing until its first renewal.
    pub peer: Peer,
    /// When its token expires, after which it can make no new entry.
    pub joins_until: BootTime,
    /// How many entries of bundles it carries.
    pub bundled: usize,
    /// Its renewals and goodbyes that have yet to be dealt with.
    pub queued: usize,
    /// It came without a view, and has yet to be sent a whole one.
    pub is_joining: bool,
    /// Set from an [`super::Output::CatchUp`] until its end. Nothing else is pushed meanwhile.
    pub is_catching_up: bool,
    /// The newest renewal, which gets its lease at that end.
    pub parked: Option<Fresh<PendingRenewal>>,
    /// The entry that it last renewed, and that entry's lease.
    serves: Option<(Serial, Duration)>,
    /// Its timer may be earlier, and is moved on only when it comes due: one in five renewals pays for that.
    silent_at: BootTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Subscription {
    pub connection: ConnectionId,
    pub entry: WorkerId,
    /// The number of the renewal that made it.
    pub renewal: u64,
    /// What that renewal said that the worker had.
    pub had: Epoch,
    pub sent_through: Epoch,
    /// The last record pushed that the worker will answer.
    pub to_answer: Epoch,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Sessions {
    sessions: BTreeMap<ConnectionId, Session>,
    subscriptions: BTreeMap<Serial, Subscription>,
    subscribed: Serials,
    silences: Timers<ConnectionId>,
}

impl Sessions {
    pub fn open(&mut self, connection: ConnectionId, credential: Digest, now: BootTime) {
        let peer = Peer { credential, understands: Understands::of(&[]) };
        let session = Session {
            peer,
            joins_until: BootTime::NEVER,
            bundled: 0,
            queued: 0,
            is_joining: false,
            is_catching_up: false,
            parked: None,
            serves: None,
            silent_at: now + FIRST_RENEWAL_TIMEOUT,
        };
        self.sessions.insert(connection, session);
        self.silences.set(connection, now + FIRST_RENEWAL_TIMEOUT);
    }

    /// Returns whether the entry has its session, of which a connection may have `most`.
    pub fn open_bundled(&mut self, connection: ConnectionId, most: usize, now: BootTime) -> bool {
        if self.sessions.contains_key(&connection) {
            return true;
        }
        let whole = self.sessions.get_mut(&connection.whole());
        let Some(whole) = whole.filter(|it| it.bundled < most) else { return false };
        whole.bundled += 1;
        let (credential, joins_until) = (whole.peer.credential, whole.joins_until);
        self.open(connection, credential, now);
        self.sessions.entry(connection).and_modify(|it| it.joins_until = joins_until);
        true
    }

    pub fn remove(&mut self, connection: ConnectionId) {
        self.silences.remove(connection);
        let Some(session) = self.sessions.remove(&connection) else { return };
        if let Some((serial, _)) = session.serves {
            self.unsubscribe(serial, connection);
        }
        if let Some(whole) = self.sessions.get_mut(&connection.whole()) {
            whole.bundled -= 1;
        } else if session.bundled > 0 {
            let bundled = self.sessions.range(connection.all_bundled()).map(|(id, _)| *id);
            bundled.collect::<Vec<_>>().into_iter().for_each(|id| self.remove(id));
        }
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.sessions.keys().copied().filter(|id| id.bundled.is_none())
    }

    pub fn get_mut(&mut self, connection: ConnectionId) -> Option<&mut Session> {
        self.sessions.get_mut(&connection)
    }

    /// Notes that a frame has arrived.
    pub fn heard_on(&mut self, connection: ConnectionId, now: BootTime) -> Option<&mut Session> {
        let session = self.sessions.get_mut(&connection)?;
        if let Some((_, lease)) = session.serves {
            session.silent_at = now + lease;
        }
        Some(session)
    }

    pub fn subscribe(&mut self, serial: Serial, new: Subscription, lease: Duration, now: BootTime) {
        let Some(session) = self.sessions.get_mut(&new.connection) else { return };
        if now + lease < std::mem::replace(&mut session.silent_at, now + lease) {
            self.silences.set(new.connection, now + lease);
        }
        if let Some((former, _)) = session.serves.replace((serial, lease))
            && former != serial
        {
            self.unsubscribe(former, new.connection);
        }
        self.subscribed.insert(serial);
        let current = self.subscriptions.entry(serial).or_insert(new);
        // A late renewal on an abandoned connection must not draw the pushes back to it.
        if current.connection == new.connection || current.renewal <= new.renewal {
            *current = new;
        }
    }

    fn unsubscribe(&mut self, serial: Serial, from: ConnectionId) {
        if self.subscriptions.get(&serial).is_some_and(|current| current.connection == from) {
            self.subscriptions.remove(&serial);
            self.subscribed.remove(serial);
        }
    }

    pub fn unsubscribe_all(&mut self) {
        self.subscriptions.clear();
        self.subscribed = Serials::default();
    }

    pub fn subscribed(&self) -> &Serials {
        &self.subscribed
    }

    pub fn subscription(&mut self, serial: Serial) -> Option<(&mut Subscription, &Session)> {
        let subscription = self.subscriptions.get_mut(&serial)?;
        let session = &self.sessions[&subscription.connection];
        Some((subscription, session))
    }

    /// The subscription whose pushes go to this connection.
    pub fn subscription_on(
        &mut self,
        connection: ConnectionId,
    ) -> Option<(Serial, &mut Subscription)> {
        let (serial, _) = self.sessions.get(&connection)?.serves?;
        let subscription = self.subscriptions.get_mut(&serial)?;
        (subscription.connection == connection).then_some((serial, subscription))
    }

    pub fn silence_at(&self) -> BootTime {
        self.silences.next_at()
    }

    /// Its id comes back if the entry speaks again, so it stays until nothing is under way for it.
    fn end_bundled(&mut self, connection: ConnectionId, now: BootTime) {
        let session = self.sessions.get_mut(&connection).expect("it has fallen silent");
        if session.queued == 0 && !session.is_catching_up {
            return self.remove(connection);
        }
        session.silent_at = now + FIRST_RENEWAL_TIMEOUT;
        if let Some((serial, _)) = session.serves.take() {
            self.unsubscribe(serial, connection);
        }
        self.silences.set(connection, now + FIRST_RENEWAL_TIMEOUT);
    }

    /// Returns a connection to close.
    pub fn remove_silent(&mut self, now: BootTime) -> Option<ConnectionId> {
        loop {
            let silent = self.silences.due(now).next()?;
            let silent_at = self.sessions[&silent].silent_at;
            let mut bundled = self.sessions.range(silent.all_bundled());
            if now < silent_at {
                self.silences.set(silent, silent_at);
            } else if silent.bundled.is_some() {
                self.end_bundled(silent, now);
            } else if bundled.any(|(_, session)| session.serves.is_some()) {
                self.silences.set(silent, now + FIRST_RENEWAL_TIMEOUT);
            } else {
                self.remove(silent);
                return Some(silent);
            }
        }
    }
}
