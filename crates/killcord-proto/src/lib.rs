//! Killcord's decisions. Nothing here reads a clock, a socket, a file or a random source: the
//! machines take events and the time, and say what to do and when to wake them.
//!
//! # The five rules
//!
//! | rule | decided in | stories in `tests/stories` |
//! | --- | --- | --- |
//! | 1. No action starts under a grant older than a stop. | [`view::View::check`] | `rule_1_grants.rs` |
//! | 2. Cached authority runs out. | `worker/lease.rs`, `controller/barriers.rs` | `rule_2_leases.rs` |
//! | 3. No restart lowers the epoch. | [`controller::Controller::on_write_ended`], [`store::replica`] | `rule_3_durability.rs`, `lost_history.rs` |
//! | 4. Duplicates change nothing. | `controller/commands/restrictions.rs`, `worker/ledger_copy.rs` | `rule_4_duplicates.rs` |
//! | 5. "Done" is proved. | `controller/judge/`, `worker/work.rs`, [`tree::control`], [`tree::pod`] | `rule_5_proof.rs`, `trees.rs`, `pods.rs` |
//!
//! A comment that begins with a rule's number marks each place that keeps it.
//!
//! # Layers
//!
//! Each uses only those before it in this table.
//!
//! | layer | what it holds |
//! | --- | --- |
//! | [`base`] | Scopes, ids, time, grants, restrictions and errors |
//! | [`wire`] | The messages between a worker and a controller |
//! | [`view`] | The ledger's effect on some scopes, and the check against it |
//! | [`worker`] | The worker's machine |
//! | [`tree`] | The supervisor's machine, its keeper's, and a pod's |
//! | [`store`] | The stored rows, the state built from them, and recovery |
//! | [`api`] | The bodies of the HTTP API, and signed receipts |
//! | [`controller`] | The controller's machine |
//!
//! This crate is internal to Killcord. Programs depend on the `killcord` crate, which re-exports
//! the parts that are stable.

pub mod api;
pub mod base;
pub mod controller;
pub mod store;
pub mod tree;
pub mod view;
pub mod wire;
pub mod worker;
