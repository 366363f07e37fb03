//! The memory that agents' traffic may take, and each agent's part of it.
//!
//! An agent may never hold more than it leaves free. So one alone gets half, and whatever a few
//! have taken, there is room for the next. Nothing waits for room, since the waiting would hold more.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use parking_lot::Mutex;

const BUDGET_BYTES: usize = 512 << 20;
const REQUESTS_PER_AGENT: usize = 10_000;
/// A head of up to this size fits in the buffer that every connection has anyway.
const ORDINARY_HEAD: usize = 8 << 10;

static BOOKS: Mutex<Books> = Mutex::new(Books { bytes: 0, agents: BTreeMap::new() });

struct Books {
    bytes: usize,
    /// Only those that hold something. Every request comes here, and a search costs less than a hash.
    agents: BTreeMap<Arc<str>, Amount>,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Amount {
    bytes: usize,
    requests: usize,
}

/// Why something was not given room.
#[derive(Debug)]
pub(crate) enum NoRoom {
    /// It is larger than this limit, so it would never fit.
    TooLarge(usize),
    Bytes,
    Requests,
}

impl std::fmt::Display for NoRoom {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::TooLarge(limit) => write!(f, "is over the limit of {limit} bytes"),
            Self::Bytes => {
                write!(f, "is over this agent's share of the gateway's {BUDGET_BYTES} bytes")
            }
            Self::Requests => {
                write!(f, "is over this agent's limit of {REQUESTS_PER_AGENT} at once")
            }
        }
    }
}

/// What has been taken in an agent's name. Dropping it gives it back.
pub(crate) struct Charge {
    agent: Arc<str>,
    amount: Amount,
}

impl Charge {
    fn nothing(agent: &Arc<str>) -> Self {
        Self { agent: agent.clone(), amount: Amount::default() }
    }

    /// The place of one open request.
    pub fn request(agent: &Arc<str>, head: &Parts) -> Result<Self, NoRoom> {
        let headers = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        let target = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
        // It is held once as it came, and once as it is sent on.
        let bytes = 2 * (target + headers.sum::<usize>()).saturating_sub(ORDINARY_HEAD);
        let mut charge = Self::nothing(agent);
        charge.add(Amount { bytes, requests: 1 })?;
        Ok(charge)
    }

    fn add(&mut self, more: Amount) -> Result<(), NoRoom> {
        let mut books = BOOKS.lock();
        let mut own = books.agents.get(&self.agent).copied().unwrap_or_default();
        own.bytes += more.bytes;
        own.requests += more.requests;
        if own.requests > REQUESTS_PER_AGENT {
            return Err(NoRoom::Requests);
        }
        if more.bytes > 0 && books.bytes + more.bytes + own.bytes > BUDGET_BYTES {
            return Err(NoRoom::Bytes);
        }
        books.bytes += more.bytes;
        books.agents.insert(self.agent.clone(), own);
        self.amount.bytes += more.bytes;
        self.amount.requests += more.requests;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.amount == Amount::default() {
            return;
        }
        let mut books = BOOKS.lock();
        books.bytes -= self.amount.bytes;
        let own = books.agents.get_mut(&self.agent).expect("it has been charged");
        own.bytes -= self.amount.bytes;
        own.requests -= self.amount.requests;
        if *own == Amount::default() {
            books.agents.remove(&self.agent);
        }
    }
}

/// The charge lasts until the last byte has been written out, however slowly the other end reads.
struct Charged {
    data: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

/// The same data, which costs the agent `bytes` for as long as it exists.
pub(crate) fn charged(agent: &Arc<str>, data: Bytes, bytes: usize) -> Result<Bytes, NoRoom> {
    let mut charge = Charge::nothing(agent);
    charge.add(Amount { bytes, requests: 0 })?;
    Ok(Bytes::from_owner(Charged { data, _charge: charge }))
}

/// Bytes that are being gathered, and are paid for before they are allocated.
pub(crate) struct Buffer {
    data: Vec<u8>,
    limit: usize,
    charge: Charge,
}

impl Buffer {
    pub fn new(agent: &Arc<str>, limit: usize) -> Self {
        Self { data: Vec::new(), limit, charge: Charge::nothing(agent) }
    }

    pub fn reserve(&mut self, more: usize) -> Result<(), NoRoom> {
        let (needed, paid) = (self.data.len().saturating_add(more), self.charge.amount.bytes);
        if needed > self.limit {
            return Err(NoRoom::TooLarge(self.limit));
        }
        if needed > paid {
            let capacity = (paid + paid / 4).clamp(needed, self.limit);
            self.charge.add(Amount { bytes: capacity - paid, requests: 0 })?;
            self.data.reserve_exact(capacity - self.data.len());
        }
        Ok(())
    }

    pub fn push(&mut self, more: &[u8]) -> Result<(), NoRoom> {
        self.reserve(more.len())?;
        self.data.extend_from_slice(more);
        Ok(())
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        &mut self.data
    }

    /// Leaves the buffer empty. The charge goes with the bytes.
    pub fn take(&mut self) -> Bytes {
        let Self { data, charge, .. } =
            std::mem::replace(self, Self::new(&self.charge.agent, self.limit));
        Bytes::from_owner(Charged { data: data.into(), _charge: charge })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_that_takes_all_it_can_leaves_as_much_for_the_next() {
        let take_all = |agent: &str| -> Vec<_> {
            let agent = agent.into();
            std::iter::from_fn(|| charged(&agent, Bytes::new(), 1 << 20).ok()).take(999).collect()
        };
        // Other tests hold a few bytes meanwhile.
        let (first, second) = (take_all("first"), take_all("second"));
        assert!(matches!((first.len(), second.len()), (255..=256, 127..=128)));
        drop((first, second));
        assert!(take_all("third").len() >= 255);
    }

    #[test]
    fn an_agents_open_requests_are_limited_and_no_others() {
        let (head, ()) = http::Request::new(()).into_parts();
        let open = |agent: &str| Charge::request(&agent.into(), &head);
        let mut requests: Vec<_> = (0..REQUESTS_PER_AGENT).map(|_| open("many").unwrap()).collect();
        assert!(open("many").is_err() && open("few").is_ok());
        requests.pop();
        assert!(open("many").is_ok());
    }
}
