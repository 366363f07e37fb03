//! A guard inside another language's runtime, which forks, exits and waits in ways of its own.

use std::ops::Deref;
use std::time::Duration;

use event_listener::EventListener;
use killcord_net::linux::boot_time;
use killcord_proto::base::refusal::Refusal;
use killcord_proto::base::scope::Scope;
use killcord_proto::base::ticket;
use killcord_proto::worker::Worker;

use crate::log::Sink;
use crate::runtime::block_on;
use crate::{Builder, Error, Grant, Guard, linux};

#[derive(Clone)]
pub struct HostedGuard(Guard);

impl HostedGuard {
    /// `parent` names the [`super::NestedGuardListener`] of the process that will see this one end.
    pub async fn connect(mut options: Builder, parent: Option<String>) -> Result<Self, Error> {
        options.role.parent = parent;
        Ok(Self(options.connect().await?))
    }

    /// Begins to join, and returns at once.
    pub fn start(mut options: Builder, parent: Option<String>) -> Result<Self, Error> {
        options.role.parent = parent;
        Ok(Self(options.start()?))
    }

    /// Sends the guard's warnings to the host's own log.
    pub fn logging_to(mut options: Builder, sink: Sink) -> Builder {
        options.role.log = Some(sink);
        options
    }

    /// Whether the grant still lacks its epochs, so that its ticket would outlive a stop and a resume.
    pub fn is_blank(grant: &Grant) -> bool {
        grant.inner().is_blank()
    }

    /// What another program needs in order to say this guard's goodbye, if any could.
    pub(crate) fn as_variables(&self) -> Option<Vec<(&'static str, String)>> {
        self.shared().background.notes.as_ref()?;
        Some(self.shared().settings.as_ref()?.as_variables())
    }

    pub fn is(&self, other: &Self) -> bool {
        std::sync::Arc::ptr_eq(&self.keep_open, &other.keep_open)
    }

    /// The first step of [`Guard::close`], after which no action begins.
    pub fn begin_leaving(&self) {
        _ = self.shared().with(Worker::leave);
    }

    /// A scope of the ticket on which this guard would hear of no stop.
    pub fn unheard_scope(&self, ticket: &str) -> Result<Option<Scope>, Error> {
        let ticket = ticket::decode(ticket)?;
        Ok(self.shared().with(|worker| worker.unheard_scope(&ticket).cloned())?)
    }

    /// See [`Worker::report_trouble`].
    pub fn report_trouble(&self, what: &str) {
        _ = self.shared().with(|worker| worker.report_trouble(what, boot_time()));
    }

    /// Whether it still has to hear from a controller for the first time.
    pub fn is_joining(&self) -> bool {
        self.shared().with(|worker| !worker.has_view() && !worker.is_leaving()) == Ok(true)
    }

    /// The same authority under this guard, from another of the same worker, such as the one that
    /// a fork left behind. It is held until this guard has a view.
    pub fn adopt(&self, grant: &Grant) -> Result<Grant, Error> {
        Grant::make(&self.keep_open, |worker| {
            if !worker.has_view() && self.mode().obeys() {
                return Err(Refusal::unconfirmed().into());
            }
            worker.redeem(grant.inner())
        })
    }

    /// The grant that this guard would have given when another process took the earliest of `tickets`.
    pub fn grant_as_of(&self, tickets: &[String]) -> Result<Grant, Error> {
        let tickets: Vec<_> =
            tickets.iter().map(|text| ticket::decode(text)).collect::<Result<_, _>>()?;
        Grant::make(&self.keep_open, |worker| worker.grant_as_of(&tickets))
    }

    /// The grant that would have been derived from `parent` when that was taken.
    pub fn derive_as_of(parent: &Grant, scope: &str) -> Result<Grant, Error> {
        let scope = Scope::parse(scope)?;
        Grant::make(parent.keep_open(), |worker| worker.derive_as_of(parent.inner(), scope))
    }

    /// Gives the refusal in place of any wait.
    pub fn redeem_now(&self, ticket: &str) -> Result<Grant, Error> {
        self.0.redeem_now(ticket)
    }

    /// What has ended the ticket itself, whatever may have stopped the guard's own scopes.
    pub fn ticket_refusal(&self, ticket: &str) -> Result<Option<Refusal>, Error> {
        let ticket = ticket::decode(ticket)?;
        Ok(self.shared().with(|worker| worker.stop_covering(&ticket))?)
    }

    /// Call it before an action starts a process. Whoever says goodbye for this guard will then wait
    /// for every process whose `KILLCORD_ACTIONS` has a mark that begins with the text returned.
    pub fn expect_action_children(&self) -> String {
        self.shared().outer_socket.lock().expect_children();
        linux::Identity::own().map(linux::Identity::family).unwrap_or_default()
    }

    /// The work may be handed over once [`HostedGuard::may_hand_over`] says so of the number returned.
    pub fn begin_external_work(&self) -> Result<u64, Refusal> {
        self.shared().with(Worker::begin_external_work)
    }

    pub fn may_hand_over(&self, renewal: u64) -> bool {
        self.shared().with(|worker| worker.may_hand_over(renewal)) == Ok(true)
    }

    pub fn end_external_work(&self) {
        _ = self.shared().with(Worker::end_external_work);
    }

    /// Completes after the guard's next reply or record.
    pub fn progress(&self) -> EventListener {
        self.shared().progressed.listen()
    }

    /// A look at the machine, for measuring it.
    pub fn observe<T>(&self, look: impl FnOnce(&Worker) -> T) -> Result<T, Refusal> {
        self.shared().with(|worker| look(worker))
    }

    /// Looks after each reply and each record, until `is_ready`.
    pub async fn observe_until(&self, is_ready: impl Fn(&Worker) -> bool) -> Result<(), Refusal> {
        let shared = self.shared();
        shared.until(&shared.progressed, |worker| is_ready(worker).then_some(())).await
    }

    /// For a process that is about to end with no goodbye, whose last actions would go uncounted.
    pub fn report_activity(&self, limit: Duration) {
        let shared = self.shared();
        if let Ok(Some(renewal)) = shared.with(|worker| worker.report_now(boot_time())) {
            let served = self.observe_until(|worker| {
                worker.has_been_served(renewal) && worker.has_reported_spending()
            });
            block_on(shared.background.within(Some(limit), served));
        }
    }

    /// Completes once the store has all that was spent, or no controller is in reach.
    /// See [`Worker::close_budgets`].
    pub async fn close_budgets(&self) {
        _ = self.shared().with(|worker| worker.close_budgets(boot_time()));
        _ = self.observe_until(|it| it.has_reported_spending() || !it.is_connected()).await;
    }

    /// For a process that is about to end. See [`Worker::leave_at_exit`].
    pub fn leave_at_exit(guards: &[Self], limit: Duration) {
        let mut farewells = Vec::new();
        for guard in guards {
            if guard.shared().with(Worker::leave_at_exit) == Ok(true) {
                farewells.push(guard.shared().farewell(limit));
            }
        }
        block_on(futures_util::future::join_all(farewells));
    }
}

impl Deref for HostedGuard {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.0
    }
}
