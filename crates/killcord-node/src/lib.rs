//! The addon behind the `killcord` package for Node. It translates, and leaves the deciding to the
//! guard. `ts/native.ts` has its types.

pub mod action;
mod children;
pub mod client;
mod errors;
mod exit;
pub mod grant;
pub mod guard;
mod handles;
mod processes;
mod promise;
pub mod quick;
