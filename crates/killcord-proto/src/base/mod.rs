//! The words that every other layer uses.

pub mod amount;
pub mod budget;
pub mod format;
pub mod grant;
pub mod head;
pub mod ids;
pub(crate) mod index;
pub mod limits;
pub mod mode;
pub mod named;
pub mod period;
pub mod problem;
pub mod refusal;
pub mod restriction;
pub mod role;
pub mod scope;
pub mod set;
pub mod spec;
pub(crate) mod table;
pub mod tally;
pub mod text;
pub mod ticket;
pub mod time;

/// For `skip_serializing_if`: a field left out at its default can be added without changing old
/// records' hashes.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
