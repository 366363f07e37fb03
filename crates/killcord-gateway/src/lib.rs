//! A reverse proxy that is itself a worker: each request is an action, under its agent's token.
//!
//! This crate is internal to Killcord.

mod access;
mod admission;
mod aws_events;
mod bodies;
pub mod config;
mod egress;
mod events;
mod headers;
mod keys;
mod mcp;
mod memory;
mod metrics;
mod proxy;
mod real_key;
mod refusals;
mod reply;
mod route;
mod server;
mod spending;
mod upstream;
mod valve;
mod websocket;

pub use crate::route::Route;
pub use crate::server::Gateway;
pub use crate::spending::Prices;

type BoxError = Box<dyn std::error::Error + Send + Sync>;
