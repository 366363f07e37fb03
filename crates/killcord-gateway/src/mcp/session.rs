//! The calls that are running in each session, so that any of its streams can end them.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Method, Uri};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::call::{Call, Outbox};
use super::message::{self, Message};
use crate::refusals::Denial;
use crate::{Route, memory};

/// About what a queue spends on an event, beside the event's own bytes.
const QUEUED_EVENT_BYTES: usize = 256;

/// A session is here while a call or a stream refers to it.
static SESSIONS: LazyLock<Mutex<HashMap<Key, Weak<Session>>>> = LazyLock::new(Mutex::default);

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    server: HeaderValue,
    name: Vec<u8>,
    /// The older transport has no header. Each of its sessions has an address of its own.
    is_address: bool,
}

impl Key {
    /// A client resolves the address against its own URL, which changes the path's beginning only.
    fn older(route: &Route, path: &str, query: Option<&str>) -> Self {
        let last_segment = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        let name = query.unwrap_or(last_segment).into();
        Self { server: route.host.clone(), name, is_address: true }
    }
}

pub(crate) struct Session {
    key: Key,
    /// The one stream on which the older transport sends every response.
    outbox: Option<Outbox>,
    calls: Mutex<HashMap<String, Arc<Call>>>,
    /// How many streams are open that may carry a response, and when the last of them closed.
    listeners: Mutex<(usize, Instant)>,
}

impl Session {
    fn new(key: Key, outbox: Option<Outbox>) -> Arc<Self> {
        let listeners = Mutex::new((0, Instant::now()));
        Arc::new(Self { key, outbox, calls: Mutex::default(), listeners })
    }

    /// The session that a request's `Mcp-Session-Id` names.
    pub fn named(route: &Route, request: &Parts) -> Option<Arc<Self>> {
        let id = request.headers.get("mcp-session-id")?;
        if message::is_stateless_revision(&request.headers) {
            return None;
        }
        let key = Key { server: route.host.clone(), name: id.as_bytes().into(), is_address: false };
        let mut sessions = SESSIONS.lock();
        if let Some(known) = sessions.get(&key).and_then(Weak::upgrade) {
            return Some(known);
        }
        let session = Self::new(key.clone(), None);
        sessions.insert(key, Arc::downgrade(&session));
        Some(session)
    }

    /// Notes the address that a stream of the older transport has given for its messages.
    pub(super) fn announce(route: &Route, address: &str, outbox: Outbox) -> Arc<Self> {
        let key = match address.split_once('?') {
            Some((path, query)) => Key::older(route, path, Some(query)),
            None => Key::older(route, address, None),
        };
        let session = Self::new(key.clone(), Some(outbox));
        SESSIONS.lock().insert(key, Arc::downgrade(&session));
        session
    }

    /// The session of the older transport to which this is a message. Nothing else shows that it is MCP.
    pub fn announced(route: &Route, method: &Method, asked: &Uri) -> Option<Arc<Self>> {
        if method != Method::POST || route.mcp == Some(false) {
            return None;
        }
        let sessions = SESSIONS.lock();
        if sessions.is_empty() {
            return None;
        }
        sessions.get(&Key::older(route, asked.path(), asked.query()))?.upgrade()
    }

    pub(super) fn outbox(&self) -> Option<&Outbox> {
        self.outbox.as_ref()
    }

    /// The older transport's clients read an error only from their stream, and hang on any other.
    /// Returns whether it has been put there.
    pub fn deliver(&self, event: Bytes, agent: &Arc<str>) -> bool {
        let Some(outbox) = &self.outbox else { return false };
        let cost = event.len() + QUEUED_EVENT_BYTES;
        memory::charged(agent, event, cost).is_ok_and(|event| outbox.send(event).is_ok())
    }

    /// A server can cancel only the later of two calls with one id.
    pub fn check_unused(&self, id: &RawValue) -> Result<(), Denial> {
        check_unused(self.calls.lock().get(&message::plain_id(id)))
    }

    pub(super) fn add(&self, call: &Arc<Call>) -> Result<(), Denial> {
        let (mut calls, id) = (self.calls.lock(), message::plain_id(&call.id));
        check_unused(calls.get(&id))?;
        calls.insert(id, call.clone());
        Ok(())
    }

    pub(super) fn remove(&self, call: &Arc<Call>) {
        let (mut calls, id) = (self.calls.lock(), message::plain_id(&call.id));
        if calls.get(&id).is_some_and(|known| Arc::ptr_eq(known, call)) {
            calls.remove(&id);
        }
    }

    pub(super) fn call(&self, id: &RawValue) -> Option<Arc<Call>> {
        self.calls.lock().get(&message::plain_id(id)).cloned()
    }

    pub(super) fn calls(&self) -> Vec<Arc<Call>> {
        self.calls.lock().values().cloned().collect()
    }

    /// The call whose stream this request resumes.
    pub fn resumed_call(&self, request: &Parts) -> Option<Arc<Call>> {
        let event_id = request.headers.get("last-event-id")?.as_bytes();
        if request.method != Method::GET {
            return None;
        }
        self.calls.lock().values().find(|call| call.had_event(event_id)).cloned()
    }

    /// The server has taken this request, which may be the caller's own cancellation. The gateway
    /// then sends one too, since a caller could send one that is taken and has no effect.
    pub fn note_taken(&self, method: &Method, message: &Message) {
        if method == Method::DELETE {
            self.withdraw_all();
        } else if let Some(call) = message.cancels.as_ref().and_then(|id| self.call(id)) {
            call.withdraw();
        }
    }

    pub(super) fn withdraw_all(&self) {
        for call in self.calls() {
            call.withdraw();
        }
    }

    pub(super) fn add_listener(&self) {
        self.listeners.lock().0 += 1;
    }

    pub(super) fn remove_listener(&self) {
        let mut listeners = self.listeners.lock();
        *listeners = (listeners.0 - 1, Instant::now());
    }

    pub(super) fn had_listener_since(&self, then: Instant) -> bool {
        let (open, last_closed) = *self.listeners.lock();
        open > 0 || last_closed > then
    }
}

fn check_unused(earlier: Option<&Arc<Call>>) -> Result<(), Denial> {
    if earlier.is_some_and(|call| !call.state().is_over) {
        return Err(Denial::invalid("a call with this id is still running in this session"));
    }
    Ok(())
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut sessions = SESSIONS.lock();
        if sessions.get(&self.key).is_some_and(|known| known.strong_count() == 0) {
            sessions.remove(&self.key);
        }
    }
}
