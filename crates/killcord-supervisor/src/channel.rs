//! What the supervisor and the keeper say to each other: one JSON value a line.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use killcord_proto::tree::switch::{Order, Quota};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::containment::Containment;
use crate::user::Account;

/// The first line. The command travels here rather than in the keeper's arguments, so that a
/// `pkill -f` aimed at it leaves the keeper alive to end the rest.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub command: Vec<OsString>,
    pub lease: Duration,
    pub grace: Duration,
    pub containment: Containment,
    pub user: Option<Account>,
    /// The command's, which need not be the keeper's.
    pub nice: i32,
    pub quota: Option<Quota>,
    /// A file to remove once the tree is empty. Until then no neighbour speaks for a dead supervisor.
    pub doubt: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToKeeper {
    /// For the child's environment. Comes before the first order to run.
    Ticket(String),
    Order {
        number: u64,
        order: Order,
    },
    Signal {
        signal: i32,
        whole_group: bool,
        /// What `sigqueue` sent with it.
        value: Option<u64>,
    },
    /// Undoes a suspension, but never a freeze.
    Continue,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The child exists, inside all of the plan's containment, and waits to be let go.
    Ready {
        child: i32,
        /// That of the PID namespace, which ends only after all the rest of the tree.
        init: Option<i32>,
        cgroup: Option<PathBuf>,
    },
    NoCgroup(String),
    NoPidNamespace(String),
    Failed(String),
    /// Nothing in the tree can run, as of that order.
    Frozen {
        order: u64,
    },
    /// The child was stopped by a signal that the keeper did not send.
    Suspended {
        signal: i32,
    },
    /// The tree is being killed for this reason, and not by an order.
    Killing(String),
    /// Names processes that have been killed and are still there.
    Stuck(String),
    /// The tree is empty. Holds the child's wait status.
    Ended(i32),
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("a message is plain data");
    line.push(b'\n');
    line
}

pub(crate) fn decode<T: DeserializeOwned>(line: &str) -> io::Result<T> {
    Ok(serde_json::from_str(line)?)
}
