//! The shipped state machines, in a world that can be broken at will.
//!
//! [`world`] holds the machines and knows no schedule, and [`oracle`] judges all that they do. A
//! [`Fleet`] schedules them as a story tells it to. The executable schedules them at random from a
//! seed, or in every way within bounds. `docs/testing.md` says what is covered.

pub mod event;
pub mod fleet;
pub mod oracle;
pub mod process;
pub mod store;
pub mod world;

pub use crate::fleet::Fleet;
use killcord_proto::base::scope::Scope;

/// For text that the simulator or a story wrote. `*` is the root.
pub fn scope(text: &str) -> Scope {
    if text == "*" { Scope::root() } else { Scope::parse(text).expect("it is a scope") }
}
