//! What is stored: the rows, and the [`state::State`] that a controller builds from them.

pub mod access;
pub mod archive;
pub mod budgets;
pub mod damage;
pub mod deadlines;
pub mod firing;
pub mod issuers;
pub mod ledger;
pub mod locks;
pub mod notices;
pub mod people;
mod postings;
pub mod proof;
pub mod record;
pub mod recovery;
pub mod replica;
pub mod roster;
pub mod rows;

mod scope_index;
pub mod state;
pub mod tokens;
pub mod verdict;
pub mod verdicts;
