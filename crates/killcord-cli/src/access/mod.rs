//! Tokens, tickets and checks.

pub mod grants;
pub mod issuer;
pub mod reset_admin;
pub mod token;
