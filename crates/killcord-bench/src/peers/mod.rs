//! What a user would pick instead.

pub mod etcd;
pub mod redis;
