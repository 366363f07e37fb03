//! The commands that only look.

pub mod doctor;
pub mod log;
pub mod receipt;
pub mod status;
pub mod top;
