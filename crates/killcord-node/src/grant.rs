//! Grants and tickets. JavaScript releases a grant's handle when it collects its object.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use killcord::{Error, Grant, Refusal, Scope};
use killcord_guard::roles::{self, HostedGuard};
use napi::Result;
use napi_derive::napi;

use crate::errors::{self, throw};
use crate::guard;
use crate::handles::Handles;

type Redeeming = Pin<Box<dyn Future<Output = std::result::Result<Grant, Error>>>>;

thread_local! {
    pub(crate) static GRANTS: Handles<Grant> = const { Handles::new() };
    static REDEMPTIONS: Handles<Redeeming> = const { Handles::new() };
}

#[inline]
pub(crate) fn with<R>(grant: u32, act: impl FnOnce(&mut Grant) -> R) -> Result<R> {
    GRANTS.with(|all| all.with(grant, act))
}

fn keep(made: std::result::Result<Grant, Error>) -> Result<u32> {
    made.map(|grant| GRANTS.with(|all| all.add(grant))).map_err(throw)
}

#[napi]
pub fn grant(guard: u32) -> Result<u32> {
    keep(guard::by_handle(guard)?.grant())
}

#[napi]
pub fn derive(grant: u32, scope: String) -> Result<u32> {
    keep(with(grant, |it| it.derive(&scope))?)
}

#[napi]
pub fn release(grant: u32) {
    GRANTS.with(|all| all.remove(grant));
}

/// Why the grant does not pass, if it does not.
#[napi]
pub fn refusal(grant: u32) -> Result<Option<String>> {
    with(grant, |it| it.check().err().as_ref().map(errors::describe))
}

#[napi]
pub fn ticket(guard: u32, grant: u32) -> Result<String> {
    let obeys = guard::by_handle(guard)?.mode().obeys();
    let ticket = with(grant, |it| (!obeys || !HostedGuard::is_blank(it)).then(|| it.ticket()))?;
    ticket.ok_or_else(|| throw(Refusal::unconfirmed()))
}

/// JavaScript polls it at each ring of the bell, and ends it.
#[napi]
pub fn begin_redeeming(guard: u32, ticket: String) -> Result<u32> {
    let guard = guard::by_handle(guard)?;
    Ok(REDEMPTIONS.with(|all| all.add(Box::pin(async move { guard.redeem(&ticket).await }))))
}

#[napi]
pub fn poll_redeeming(guard: u32, ticket: String, redemption: u32) -> Result<u32> {
    let poll = |it: &mut Redeeming| it.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    match REDEMPTIONS.with(|all| all.with(redemption, poll))? {
        Poll::Ready(redeemed) => keep(redeemed),
        Poll::Pending => keep(guard::by_handle(guard)?.redeem_now(&ticket)),
    }
}

#[napi]
pub fn end_redeeming(redemption: u32) {
    REDEMPTIONS.with(|all| all.remove(redemption));
}

#[napi]
pub fn segment(id: String) -> String {
    Scope::encode_segment(&id)
}

#[napi]
pub fn join_tickets(first: String, second: String) -> Result<String> {
    roles::join_tickets(&first, &second).map_err(throw)
}

#[napi]
pub fn rebase_ticket(derived: String, base: String, onto: String) -> Result<String> {
    roles::rebase_ticket(&derived, &base, &onto).map_err(throw)
}
