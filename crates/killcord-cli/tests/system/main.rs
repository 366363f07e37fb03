//! Tests of the executable, with real processes. A stop is judged by the effects that workers make.
//!
//! They need root, to try each kind of containment both as root and as an ordinary user.

mod access;
mod activity;
mod budgets;
mod containment;
mod deadlines;
mod demo;
mod deployment;
mod doctor;
mod etcd;
mod formats;
mod freezing;
mod guard;
mod history;
mod input;
mod issuers;
mod leases;
mod limits;
mod load;
mod messages;
mod nesting;
mod paths;
mod rollout;
mod sandboxes;
mod signals;
mod stopping;
mod stores;
mod supervising;
mod support;
mod terminal;
