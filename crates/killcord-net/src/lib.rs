//! What both ends of a connection share: addresses, TLS, the stream's frames, the environment's
//! settings, and the clocks.
//!
//! This crate is internal to Killcord.

pub mod address;
pub mod link;
pub mod linux;
pub mod settings;
pub mod socket;
pub mod trust;

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}
