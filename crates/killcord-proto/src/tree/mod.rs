//! A supervised process tree, which calls no check and so is frozen and killed from outside.

pub mod control;
pub mod pod;
pub mod switch;
