//! The commands that go on running: a controller, a gateway and a supervisor.

mod files;
pub mod gateway;
mod listening;
pub mod run;
pub mod serve;
