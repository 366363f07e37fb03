//! Killcord's decisions. Nothing here reads a clock, a socket, a file or a random source: the
//! [`worker::Worker`], [`controller::Controller`] and [`switch::Switch`] machines take events and
//! the time, and say what to do and when to wake them.
//!
//! This crate is internal to Killcord. Programs depend on the `killcord` crate, which re-exports
//! the parts that are stable.

pub mod access;
pub mod api;
pub mod attest;
pub mod census;
pub mod controller;
pub mod grant;
pub mod head;
pub mod ids;
mod index;
pub mod ledger;
pub mod limits;
pub mod recovery;
pub mod refusal;
pub mod roster;
pub mod scope;
pub mod state;
pub mod store;
pub mod switch;
pub mod tally;
pub mod text;
pub mod ticket;
pub mod time;
pub mod view;
pub mod wire;
pub mod worker;

/// For `skip_serializing_if`: a field left out at its default can be added without changing old
/// records' hashes.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
