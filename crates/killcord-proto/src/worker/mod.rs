//! The worker's state machine.
//!
//! Tell it what happened through an `on_` method, then call [`Worker::poll`] until that returns
//! nothing, and again at [`Worker::wake_at`].
//!
//! Every guard needs `lease`, `membership`, `ledger_copy` and `actions`, which each own their state.
//! This file and `replies` hold the conversation with a controller, and `grants` and `work` are what
//! the host calls. Only some roles use `budgets`, `external_work`, `nested`, `gateway`, `modes`,
//! `observer`, `pods` and `bundle`.

mod actions;
mod activity;
mod budgets;
pub mod bundle;
mod external_work;
mod gateway;
mod grants;
mod lease;
mod ledger_copy;
mod link;
mod membership;
mod modes;
mod nested;
mod observer;
mod pods;
mod replies;
mod used_scopes;
mod work;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

pub use self::actions::ActionId;
pub(crate) use self::actions::ActionKind;
use self::actions::Actions;
use self::activity::Activity;
use self::budgets::Budgets;
pub use self::budgets::{Call, Reservation};
use self::external_work::ExternalWork;
use self::lease::Lease;
use self::ledger_copy::LedgerCopy;
use self::link::{Due, Link};
pub use self::membership::Place;
use self::membership::{Membership, Phase};
use self::nested::NestedGuards;
pub use self::observer::Observed;
use self::observer::Observer;
pub use self::pods::Since;
use self::used_scopes::UsedScopes;
use crate::base::format::Understands;
use crate::base::grant::Grant;
use crate::base::ids::{Epoch, LedgerId, WorkerId};
use crate::base::problem::Problem;
use crate::base::spec::Spec;
use crate::base::time::BootTime;
use crate::base::{limits, text};
use crate::wire::{Renewal, ToController};

const TROUBLE_LASTS: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    /// Connect to the next controller, then call `on_connected` or `on_disconnected`.
    Dial,
    /// Drop the connection, or the attempt at one.
    HangUp,
    Send(ToController),
    /// What an observer would have done.
    Log(String),
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub spec: Spec,
    /// Whether it has work elsewhere from its join to its goodbye.
    pub has_external_work: bool,
    /// A ticket given at joining: every grant derives from it.
    pub inherited: Option<Grant>,
    /// Random, and never used again. Entry ids are made from it.
    pub seed: [u8; 32],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Worker {
    spec: Arc<Spec>,
    inherited: Option<Grant>,

    lease: Lease,
    membership: Membership,
    ledger: LedgerCopy,
    actions: Actions,
    activity: Activity,
    budgets: Budgets,
    /// A goodbye waits for the last statement, but only until the second try.
    goodbye_tries: u8,
    used_scopes: UsedScopes,
    external_work: ExternalWork,
    nested: NestedGuards,
    observer: Observer,
    is_mode_confirmed: bool,
    link: Link,
    /// Why the last renewal was refused, until one is served.
    unavailable_reason: Option<Problem>,
    /// See [`Renewal::trouble`]. It is reported until then.
    trouble: Option<(Arc<str>, BootTime)>,
    /// Goodbyes are sent again once for each renewal, and not for each farewell.
    goodbyes_in_flight: BTreeSet<WorkerId>,
    /// Set when an answer may now claim more than the last one did.
    answer_due: bool,
    /// For a pod: the one generation of the view that it is known to obey.
    obeyed: Option<u64>,
    outputs: VecDeque<Output>,
}

impl Worker {
    pub fn new(Setup { mut spec, has_external_work, inherited, seed }: Setup) -> Self {
        spec.scopes.extend(inherited.iter().flat_map(Grant::scopes).cloned());
        spec.scopes.sort();
        spec.scopes.dedup();
        let membership = Membership::new(seed);
        Self {
            lease: Lease::new(spec.lease()),
            link: Link::new(spec.lease(), membership.entry().0[0]),
            spec: Arc::new(spec),
            inherited,
            membership,
            ledger: LedgerCopy::new(),
            actions: Actions::default(),
            activity: Activity::new(),
            budgets: Budgets::default(),
            goodbye_tries: 0,
            used_scopes: UsedScopes::default(),
            external_work: ExternalWork::new(has_external_work),
            nested: NestedGuards::default(),
            observer: Observer::default(),
            is_mode_confirmed: false,
            unavailable_reason: None,
            trouble: None,
            goodbyes_in_flight: BTreeSet::new(),
            answer_due: false,
            obeyed: None,
            outputs: VecDeque::new(),
        }
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn entry(&self) -> WorkerId {
        self.membership.entry()
    }

    pub fn ledger_id(&self) -> Option<LedgerId> {
        Some(self.ledger.view()?.ledger())
    }

    pub fn lease_end(&self) -> Option<BootTime> {
        self.lease.end()
    }

    pub fn has_lease(&self, now: BootTime) -> bool {
        self.lease.check(now).is_ok()
    }

    /// Rises whenever something other than the lease may change a check's result. Never zero.
    pub fn generation(&self) -> u64 {
        self.ledger.generation()
    }

    /// Why the last renewal was refused, until one is served.
    pub fn unavailable_reason(&self) -> Option<&Problem> {
        self.unavailable_reason.as_ref()
    }

    pub fn is_connected(&self) -> bool {
        self.link.is_up()
    }

    pub fn is_leaving(&self) -> bool {
        self.membership.phase() > Phase::Working
    }

    /// Whether every action has ended since [`Worker::leave`].
    pub fn is_done(&self) -> bool {
        self.membership.phase() >= Phase::SayingGoodbye
    }

    pub fn has_left(&self) -> bool {
        self.membership.phase() == Phase::Left
    }

    /// Asks for a lease at once. Returns a number for [`Worker::has_been_served`].
    pub fn renew_now(&mut self) -> u64 {
        self.link.ask_now();
        self.lease.last_asked() + 1
    }

    /// Whether the view holds all that was committed before `renew_now` returned `number`.
    pub fn has_been_served(&self, number: u64) -> bool {
        self.lease.last_served() >= number
    }

    /// Shows it in `status`, and fails drills, until a while after the last call. Each change is a
    /// write, so the first text stays meanwhile.
    pub fn report_trouble(&mut self, what: &str, now: BootTime) {
        let present = self.trouble.take().filter(|(_, until)| now < *until).map(|(text, _)| text);
        if present.is_none() {
            self.link.ask_now();
        }
        let text = present.unwrap_or_else(|| text::cut(what, limits::NOTE_BYTES).into());
        self.trouble = Some((text, now + TROUBLE_LASTS));
    }

    /// Whether it has ever had a whole view.
    pub fn has_view(&self) -> bool {
        self.has_been_served(1)
    }

    /// Gives up the lease for good. The goodbye follows when the last action has ended.
    pub fn leave(&mut self) {
        if !self.is_leaving() {
            self.membership.advance_to(Phase::Leaving);
            self.lease.give_up();
            self.ledger.next_generation();
            self.budgets.give_back(BootTime::AT_ONCE);
            self.say_goodbye_if_idle();
        }
    }

    /// Leaves without waiting for the running actions, since their process is ending. Work that
    /// lives elsewhere does not end with it, so then there is no goodbye. Returns whether there is.
    pub fn leave_at_exit(&mut self) -> bool {
        self.leave();
        if !self.external_work.is_declared() {
            self.say_goodbye();
        }
        self.is_done()
    }

    fn say_goodbye_if_idle(&mut self) {
        if self.actions.is_empty() && !self.external_work.is_open() {
            self.say_goodbye();
        }
    }

    fn say_goodbye(&mut self) {
        if self.membership.phase() == Phase::Leaving {
            let never_asked_to_join = self.lease.last_asked() == 0;
            let next = if never_asked_to_join { Phase::Left } else { Phase::SayingGoodbye };
            self.membership.advance_to(next);
            self.link.ask_now();
        }
    }

    pub fn on_connected(&mut self, now: BootTime) {
        self.link.up(self.lease.last_asked() + 1, now);
        self.activity.start_over();
    }

    pub fn on_disconnected(&mut self, now: BootTime) {
        // The next controller may be an older one, so an observer waits for its word.
        self.is_mode_confirmed &= self.spec.mode.obeys();

        self.outputs.retain(|output| !matches!(output, Output::Send(_)));
        self.link.down(now, self.lease.left(now));
    }

    fn hang_up(&mut self, now: BootTime) {
        self.on_disconnected(now);
        self.outputs.push_back(Output::HangUp);
    }

    /// Whether [`Worker::poll`] may have something before the time that `wake_at` last gave.
    pub fn has_news(&self) -> bool {
        self.answer_due
            || !self.outputs.is_empty()
            || self.link.wake_at() == BootTime::AT_ONCE
            || (self.budgets.has_news() && self.link.is_up())
    }

    /// Whether the store has all that this worker has to say of budgets.
    pub fn has_reported_spending(&self) -> bool {
        self.budgets.is_quiet()
    }

    pub fn wake_at(&self) -> BootTime {
        if self.has_left() {
            BootTime::NEVER
        } else {
            self.link.wake_at().min(self.budgets.wake_at())
        }
    }

    pub fn poll(&mut self, now: BootTime) -> Option<Output> {
        if self.has_left() {
            return None;
        }
        self.used_scopes.sweep_if_due(now);
        if std::mem::take(&mut self.answer_due)
            && self.link.is_up()
            && let Some(answer) = self.answer()
        {
            self.send(ToController::Answer { entry: self.entry(), answer });
        }
        match self.link.due(now) {
            Some(Due::Dial) => {
                self.link.dialling(now, self.lease.left(now));
                self.outputs.push_back(Output::Dial);
            }
            Some(Due::GiveUp) => self.hang_up(now),
            Some(Due::Ask) => self.ask(now),
            None => {}
        }
        self.budgets.keep_time(self.spec.lease(), now);
        if self.link.is_up()
            && let Some(statement) = self.budgets.next_statement(now)
        {
            self.send(ToController::Statement { entry: self.entry(), statement });
        }
        if self.is_done() && self.has_budgets() {
            self.send_goodbyes();
        }
        self.outputs.pop_front()
    }

    fn send(&mut self, message: ToController) {
        self.outputs.push_back(Output::Send(message));
    }

    fn ask(&mut self, now: BootTime) {
        self.link.asked(now, self.has_lease(now));
        if let Some(statement) = self.budgets.open_statement() {
            self.send(ToController::Statement { entry: self.entry(), statement });
        }
        self.goodbye_tries = self.goodbye_tries.saturating_add(self.is_done().into());
        self.goodbyes_in_flight.clear();
        self.send_goodbyes();
        if self.is_done() {
            return;
        }
        let head = self.ledger.head();
        let renewal = Renewal {
            entry: self.entry(),
            number: self.lease.ask(head.map_or(Epoch(0), |head| head.epoch), now),
            have: self.ledger.epoch(),
            understands: Understands::ALL,
            head,
            external_work_version: self.external_work.version(),
            margin_ms: self.lease.take_margin_ms(),
            trouble: self.trouble.clone().filter(|(_, until)| now < *until).map(|(text, _)| text),
            join: self.membership.join(&self.spec, self.external_work.is_declared()),
            answer: self.answer(),
        };
        self.send(ToController::Renew(Box::new(renewal)));
    }

    /// The worker's own goodbye comes last, since it is the end of the conversation.
    fn send_goodbyes(&mut self) {
        if !self.link.is_up() {
            return;
        }
        let exited = self.nested.exited().iter().copied();
        let mut owed: Vec<_> = exited.take(limits::QUEUED_PER_CONNECTION / 2).collect();
        let may_go = self.budgets.is_quiet() || self.goodbye_tries > 1;
        if owed.is_empty() && self.membership.phase() == Phase::SayingGoodbye && may_go {
            owed.push(self.entry());
        }
        for entry in owed {
            if self.goodbyes_in_flight.insert(entry) {
                self.send(ToController::Goodbye { entry, witnessed: entry != self.entry() });
            }
        }
    }
}
