//! A reverse proxy that is itself a worker: each request is an action, under its agent's token.
//!
//! This crate is internal to Killcord.

mod access;
mod admission;
mod bodies;
mod budget;
pub mod config;
mod events;
mod headers;
mod mcp;
mod metrics;
mod proxy;
mod refusals;
mod reply;
mod route;
mod server;
mod upstream;
mod valve;

pub use crate::route::Route;
pub use crate::server::Gateway;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
