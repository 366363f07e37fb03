//! The guard: it gives the worker's machine a thread, a connection and a clock.
//!
//! This crate is internal to Killcord. The `killcord` crate re-exports what programs may use, and
//! [`roles`] has what a supervisor, a gateway and a binding for another language each need besides.

mod action;
mod blanks;
mod builder;
mod driver;
mod error;
mod grant;
mod guard;
mod linux;
mod log;
mod nested;
mod published;
pub mod roles;
mod runtime;
mod shared;
mod signal;
mod witness;

use std::sync::atomic::AtomicU64;

pub use crate::action::Action;
pub use crate::builder::Builder;
pub use crate::error::Error;
pub use crate::grant::Grant;
pub use crate::guard::Guard;
