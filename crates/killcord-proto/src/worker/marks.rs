//! Marking the entry while work lives elsewhere, so that the worker's death is not taken for the
//! end of that work.

use super::Worker;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Marks {
    /// Marked from the join to the goodbye.
    always: bool,
    pub open: usize,
    pub changes: u64,
    /// The first renewal to carry the present mark.
    first_renewal: u64,
}

impl Marks {
    pub fn new(always: bool) -> Self {
        Self { always, open: 0, changes: 0, first_renewal: 0 }
    }

    pub fn is_marked(&self) -> bool {
        self.always || self.open > 0
    }
}

impl Worker {
    /// The work may be handed over once the number returned [`Worker::has_been_served`].
    pub fn mark(&mut self) -> u64 {
        if !self.marks.is_marked() {
            self.marks.changes += 1;
            self.marks.first_renewal = self.renew_now();
        }
        self.marks.open += 1;
        self.marks.first_renewal
    }

    /// The work is done or cancelled. The next renewal says so.
    pub fn unmark(&mut self) {
        self.marks.open -= 1;
        if !self.marks.is_marked() {
            self.marks.changes += 1;
            self.renew_now();
        }
        self.say_goodbye_if_idle();
    }

    /// Leaves without waiting for the running actions, since their process is ending. Work that
    /// lives elsewhere does not end with it, so then there is no goodbye. Returns whether there is.
    pub fn leave_at_exit(&mut self) -> bool {
        self.leave();
        if !self.marks.is_marked() {
            self.say_goodbye();
        }
        self.is_done()
    }
}
