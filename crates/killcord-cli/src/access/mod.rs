//! Tokens, tickets and checks.

pub mod grants;
pub mod issuer;
pub mod login;
pub mod reset_admin;
pub mod rule;
pub mod token;
