//! The workers' connections, and the connection to which each entry's records are pushed.

use std::collections::BTreeMap;
use std::time::Duration;

use super::barriers::Fresh;
use super::timers::Timers;
use super::workers::PendingRenewal;
use crate::base::format::Understands;
use crate::base::ids::{Digest, Epoch, Serial, WorkerId};
use crate::base::set::Serials;
use crate::base::table::Table;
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
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Session {
    /// It understands nothing until its first renewal.
    pub peer: Peer,
    /// When its token expires, after which it can make no new entry.
    pub joins_until: BootTime,
    /// Its renewals and goodbyes that have yet to be dealt with.
    pub queued: usize,
    /// It came without a view, and has yet to be sent a whole one.
    pub is_joining: bool,
    /// Set from an [`super::Output::CatchUp`] until its end. Nothing else is pushed meanwhile.
    pub is_catching_up: bool,
    /// The newest renewal, which gets its lease at that end.
    pub parked: Option<Box<Fresh<PendingRenewal>>>,
    /// Set while the pushes for the entry that it serves go here.
    pub subscription: Option<Subscription>,
    /// The entry that it last renewed, and that entry's lease.
    serves: Option<(Serial, Duration)>,
    /// Its timer may be earlier, and is moved on only when it comes due: one in five renewals pays for that.
    silent_at: BootTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Subscription {
    pub entry: WorkerId,
    /// The number of the renewal that made it.
    pub renewal: u64,
    /// What that renewal said that the worker had.
    pub had: Epoch,
    pub sent_through: Epoch,
    /// The last record pushed that the worker will answer.
    pub to_answer: Epoch,
}

impl Session {
    fn new(credential: Digest, joins_until: BootTime, now: BootTime) -> Self {
        Self {
            peer: Peer { credential, understands: Understands::of(&[]) },
            joins_until,
            queued: 0,
            is_joining: false,
            is_catching_up: false,
            parked: None,
            subscription: None,
            serves: None,
            silent_at: now + FIRST_RENEWAL_TIMEOUT,
        }
    }
}

/// A large fleet's renewals mostly wait for memory, so all that a bundle touches is kept together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Stream {
    whole: Session,
    bundled: Table<WorkerId, Session>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Sessions {
    streams: Table<u64, Stream>,
    /// The sessions that have a subscription.
    subscribers: BTreeMap<Serial, ConnectionId>,
    subscribed: Serials,
    silences: Timers<ConnectionId>,
}

impl Sessions {
    pub fn open(&mut self, connection: ConnectionId, credential: Digest, now: BootTime) {
        let whole = Session::new(credential, BootTime::NEVER, now);
        self.silences.set(connection, whole.silent_at);
        self.streams.insert(connection.stream, Stream { whole, bundled: Table::default() });
    }

    /// Returns whether the entry has its session, of which a connection may have `most`.
    pub fn open_bundled(&mut self, connection: ConnectionId, most: usize, now: BootTime) -> bool {
        let found = self.streams.get_mut(&connection.stream).zip(connection.bundled);
        let Some((Stream { whole, bundled }, entry)) = found else { return false };
        if bundled.contains_key(&entry) {
            return true;
        }
        if bundled.len() >= most {
            return false;
        }
        let session = Session::new(whole.peer.credential, whole.joins_until, now);
        self.silences.set(connection, session.silent_at);
        bundled.insert(entry, session);
        true
    }

    pub fn remove(&mut self, connection: ConnectionId) {
        self.unsubscribe(connection);
        self.silences.remove(connection);
        let Some(stream) = self.streams.get_mut(&connection.stream) else { return };
        if let Some(entry) = connection.bundled {
            stream.bundled.swap_remove(&entry);
            return;
        }
        for entry in Vec::from_iter(stream.bundled.keys().rev().copied()) {
            self.remove(connection.of_bundled(entry));
        }
        self.streams.swap_remove(&connection.stream);
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.streams.keys().copied().map(ConnectionId::new)
    }

    pub fn get_mut(&mut self, connection: ConnectionId) -> Option<&mut Session> {
        let stream = self.streams.get_mut(&connection.stream)?;
        match connection.bundled {
            Some(entry) => stream.bundled.get_mut(&entry),
            None => Some(&mut stream.whole),
        }
    }

    /// Notes that a frame has arrived.
    pub fn heard_on(&mut self, connection: ConnectionId, now: BootTime) -> Option<&mut Session> {
        let session = self.get_mut(connection)?;
        if let Some((_, lease)) = session.serves {
            session.silent_at = now + lease;
        }
        Some(session)
    }

    /// Returns whether the entry's pushes now go to this connection.
    pub fn subscribe(
        &mut self,
        connection: ConnectionId,
        (serial, lease): (Serial, Duration),
        new: Subscription,
        now: BootTime,
    ) -> bool {
        let Some(session) = self.get_mut(connection) else { return false };
        let is_sooner = now + lease < std::mem::replace(&mut session.silent_at, now + lease);
        let is_usual = session.subscription.is_some() && session.serves == Some((serial, lease));
        if is_sooner {
            self.silences.set(connection, now + lease);
        }
        let is_subscribed = is_usual || self.draw_pushes(connection, serial, new.renewal);
        let session = self.get_mut(connection).expect("it was just found");
        session.serves = Some((serial, lease));
        session.subscription = is_subscribed.then_some(new);
        is_subscribed
    }

    /// A late renewal on an abandoned connection must not draw the pushes back to it.
    fn draw_pushes(&mut self, to: ConnectionId, serial: Serial, renewal: u64) -> bool {
        self.unsubscribe(to);
        if let Some((current, session)) = self.subscriber(serial) {
            if session.subscription.is_some_and(|it| it.renewal > renewal) {
                return false;
            }
            self.unsubscribe(current);
        }
        self.subscribers.insert(serial, to);
        self.subscribed.insert(serial);
        true
    }

    fn unsubscribe(&mut self, connection: ConnectionId) {
        if let Some(session) = self.get_mut(connection)
            && let Some((_, (serial, _))) = session.subscription.take().zip(session.serves)
        {
            self.subscribers.remove(&serial);
            self.subscribed.remove(serial);
        }
    }

    pub fn unsubscribe_all(&mut self) {
        std::mem::take(&mut self.subscribers).into_values().for_each(|it| self.unsubscribe(it));
    }

    pub fn subscribed(&self) -> &Serials {
        &self.subscribed
    }

    /// The connection to which the entry's pushes go.
    pub fn subscriber(&mut self, serial: Serial) -> Option<(ConnectionId, &mut Session)> {
        let connection = *self.subscribers.get(&serial)?;
        Some((connection, self.get_mut(connection).expect("a subscription ends with its session")))
    }

    /// The subscription whose pushes go to this connection.
    pub fn subscription_on(
        &mut self,
        connection: ConnectionId,
    ) -> Option<(Serial, &mut Subscription)> {
        let session = self.get_mut(connection)?;
        Some((session.serves?.0, session.subscription.as_mut()?))
    }

    pub fn silence_at(&self) -> BootTime {
        self.silences.next_at()
    }

    /// Its id comes back if the entry speaks again, so it stays until nothing is under way for it.
    fn end_bundled(&mut self, connection: ConnectionId, now: BootTime) {
        self.unsubscribe(connection);
        let session = self.get_mut(connection).expect("it has fallen silent");
        if session.queued == 0 && !session.is_catching_up {
            return self.remove(connection);
        }
        (session.serves, session.silent_at) = (None, now + FIRST_RENEWAL_TIMEOUT);
        self.silences.set(connection, now + FIRST_RENEWAL_TIMEOUT);
    }

    /// Returns a connection to close.
    pub fn remove_silent(&mut self, now: BootTime) -> Option<ConnectionId> {
        loop {
            let silent = self.silences.due(now).next()?;
            let silent_at = self.get_mut(silent).expect("a timer goes with its session").silent_at;
            if now < silent_at {
                self.silences.set(silent, silent_at);
            } else if silent.bundled.is_some() {
                self.end_bundled(silent, now);
            } else if self.streams[&silent.stream].bundled.values().any(|it| it.serves.is_some()) {
                self.silences.set(silent, now + FIRST_RENEWAL_TIMEOUT);
            } else {
                self.remove(silent);
                return Some(silent);
            }
        }
    }
}
