//! What a worker holds of one count, and how much it asks for next.

use std::time::Duration;

use crate::base::amount::Amount;
use crate::base::budget::{AccountId, Shortage};
use crate::base::ids::Window;
use crate::base::time::BootTime;
use crate::wire::budgets::{Given, Line, Waiting};

const FIRST_RETRY: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Denial {
    shortage: Shortage,
    amount: Amount,
    retry_at: BootTime,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Purse {
    window: Window,
    pub window_end: BootTime,
    /// The allowance, less the spending that has been reported.
    allowance: Amount,
    /// An allowance is a lease too. A controller that has waited it out may count it as lost.
    until: BootTime,
    spent: Amount,
    reserved: Amount,
    /// Set aside for callers that were told that they may begin, and have yet to.
    promised: Amount,
    /// Never below what is truly left of the limit.
    left: Amount,
    /// How much to keep in hand.
    size: Amount,
    has_been_used: bool,
    is_asked_back: bool,
    /// It was given for an action that has yet to take it.
    is_unclaimed: bool,
    waiting: Option<Waiting>,
    waiting_since: Option<BootTime>,
    denial: Option<Denial>,
    /// It has something to say in the next statement.
    pub is_due: bool,
}

impl Purse {
    pub fn new(limit: Amount, now: BootTime) -> Self {
        let (allowance, spent, reserved, promised, size) = Default::default();
        Self {
            window: Window(0),
            window_end: now,
            allowance,
            until: now,
            spent,
            reserved,
            promised,
            left: limit,
            size,
            has_been_used: false,
            is_asked_back: false,
            is_unclaimed: false,
            waiting: None,
            waiting_since: None,
            denial: None,
            is_due: false,
        }
    }

    fn in_hand(&self) -> Amount {
        self.allowance - self.spent - self.reserved
    }

    /// Anything less pressing waits for the next tick.
    fn should_report(&self) -> bool {
        self.is_asked_back || self.in_hand() <= self.size / 2
    }

    fn needs(&self, action: Waiting) -> Amount {
        action.needs(self.left - self.spent)
    }

    #[inline]
    pub fn covers(&self, action: Waiting, now: BootTime) -> bool {
        now < self.until && self.needs(action) <= self.in_hand()
    }

    /// A promise has to last until its caller begins.
    pub fn can_promise(&self, amount: Amount, now: BootTime) -> bool {
        now + FIRST_RETRY < self.until && self.promised + amount <= self.in_hand()
    }

    pub fn promise(&mut self, amount: Amount) {
        self.promised += amount;
    }

    /// Asks on behalf of an action, unless it is too soon after a denial. Returns the last denial, and
    /// whether the action will probably not have to wait for long.
    pub fn wait(
        &mut self,
        action: Waiting,
        lease: Duration,
        now: BootTime,
    ) -> (Option<Shortage>, bool) {
        let denial = self.denial.filter(|denial| denial.amount <= action.amount);
        let is_too_soon = denial.is_some_and(|denial| now < denial.retry_at);
        let shortage = denial.map(|denial| denial.shortage);
        if is_too_soon && shortage != Some(Shortage::TiedUp) {
            return (shortage, false);
        }
        let is_overdue = now.since(*self.waiting_since.get_or_insert(now)) >= lease / 2;
        if !is_too_soon && self.waiting.is_none_or(|other| action.amount < other.amount) {
            (self.waiting, self.is_due) = (Some(Waiting { is_overdue, ..action }), true);
        }
        (shortage, !is_overdue)
    }

    /// Returns what was reserved.
    #[inline]
    pub fn take(&mut self, action: Waiting) -> Amount {
        let amount = self.needs(action);
        *if action.is_estimate { &mut self.reserved } else { &mut self.spent } += amount;
        self.promised -= amount;
        (self.waiting, self.waiting_since) = (None, None);
        (self.has_been_used, self.is_unclaimed) = (true, false);
        self.is_due |= self.should_report();
        amount
    }

    /// For a budget that limits nothing, and so needs no allowance.
    pub fn count(&mut self, amount: Amount) {
        self.spent += amount;
    }

    pub fn settle(&mut self, reserved: Amount, spent: Amount) {
        self.reserved -= reserved;
        self.spent += spent;
        self.is_due |= !reserved.is_zero() && self.should_report();
    }

    pub fn ask_back(&mut self) {
        self.is_asked_back = true;
        self.is_due |= !self.is_unclaimed;
    }

    /// Nothing more is spent from it, and the next action asks afresh.
    pub fn expire(&mut self, now: BootTime) {
        (self.until, self.denial) = (self.until.min(now), None);
        (self.waiting, self.promised) = (None, Amount::ZERO);
        self.is_due |= !(self.allowance + self.spent).is_zero();
    }

    pub fn on_new_limit(&mut self, limit: Amount) {
        self.left = limit;
    }

    /// The store has it under an entry that this worker no longer has.
    pub fn lose(&mut self, now: BootTime) {
        self.allowance = Amount::ZERO;
        self.expire(now);
    }

    /// Called five times in a lease. Returns whether the purse is worth keeping.
    pub fn tick(&mut self, lease: Duration, now: BootTime) -> bool {
        self.promised = Amount::ZERO;
        if self.spent < self.size / 8 {
            self.size = self.size / 2;
        }
        let is_held = !self.allowance.is_zero();
        let is_ending = self.until < now + lease / 4;
        self.is_due |= !self.spent.is_zero() || (is_held && (self.is_asked_back || is_ending));
        let is_waited_for = self.denial.is_some_and(|denial| now < denial.retry_at + lease);
        self.is_due || is_held || !self.reserved.is_zero() || is_waited_for || now < self.until
    }

    pub fn line(&mut self, account: AccountId, now: BootTime) -> Line {
        let waiting = self.waiting.take();
        let is_in_use = !(self.spent + self.reserved).is_zero() && now < self.until;
        let is_running_low = is_in_use && self.in_hand() <= self.size / 2;
        match waiting {
            Some(action) if self.has_been_used => self.size = self.size.max(self.needs(action)) * 2,
            None if is_running_low => self.size = self.size * 2,
            _ => {}
        }
        let goes_on = is_in_use && !self.is_asked_back && waiting.is_none();
        let unspent =
            if goes_on { (self.in_hand() - self.promised).min(self.size) } else { Amount::ZERO };
        let reserved = self.reserved + self.promised;
        let wish = if goes_on || waiting.is_some() { self.size } else { Amount::ZERO };
        let spent = std::mem::take(&mut self.spent);
        self.allowance = (self.allowance - spent).min(reserved + unspent);
        self.left -= spent;
        (self.is_due, self.is_asked_back, self.is_unclaimed) = (false, false, false);
        Line { account, window: self.window, spent, reserved, unspent, wish, waiting }
    }

    /// Its times count from when the statement was first sent, so a late reply can only shorten them.
    /// Returns when a waiting action should try again, if it was denied.
    pub fn on_reply(
        &mut self,
        line: &Line,
        given: &Given,
        sent_at: BootTime,
        lease: Duration,
        now: BootTime,
    ) -> Option<BootTime> {
        self.allowance = given.amount;
        // What was spent meanwhile came out of the old window's allowance.
        if std::mem::replace(&mut self.window, given.window) != given.window
            && line.window != Window(0)
        {
            self.allowance -= std::mem::take(&mut self.spent);
        }
        let window_left = Duration::from_millis(given.window_ends_ms);
        self.window_end = sent_at + window_left;
        self.until = self.window_end.min(sent_at + lease);
        self.left = given.left;
        self.size = self.size.min(given.amount - line.reserved);
        // Whoever is still waiting asks again. An old request must not trip the budget.
        self.waiting = None;
        let has_changed = !self.spent.is_zero() || self.reserved < line.reserved;
        self.is_due =
            self.is_asked_back || (has_changed && !given.amount.is_zero() && self.should_report());
        let asked = line.waiting?;
        self.is_unclaimed = given.shortage.is_none();
        self.denial = given.shortage.map(|shortage| {
            let waited = self.waiting_since.map_or(Duration::ZERO, |since| now.since(since));
            let pause = if shortage == Shortage::TiedUp { FIRST_RETRY + waited / 2 } else { lease };
            Denial {
                shortage,
                amount: asked.amount,
                retry_at: now + pause.min(lease / 5).min(window_left.max(FIRST_RETRY)),
            }
        });
        if given.shortage.is_some_and(|shortage| shortage != Shortage::TiedUp) {
            self.waiting_since = None;
        }
        self.denial.map(|denial| denial.retry_at)
    }
}
