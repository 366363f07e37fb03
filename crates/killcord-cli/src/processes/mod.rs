//! The commands that go on running: a controller, a gateway, a supervisor and a node's agent.

#[cfg(feature = "kubernetes")]
pub mod cluster;
pub mod files;
pub mod gateway;
mod listening;
pub mod run;
pub mod serve;
