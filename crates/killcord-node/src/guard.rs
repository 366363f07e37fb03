//! Joining and leaving, and the bell that tells JavaScript when to look again.

use std::sync::Arc;
use std::time::Duration;

use killcord::{Builder, Observed};
use killcord_guard::roles::{self, HostedGuard, last_goodbye};
use napi::bindgen_prelude::Object;
use napi::threadsafe_function::ThreadsafeFunction;
use napi::threadsafe_function::ThreadsafeFunctionCallMode::NonBlocking;
use napi::{Env, Result, Status};
use napi_derive::napi;
use serde::Deserialize;

use crate::errors::{self, throw};
use crate::handles::Handles;
use crate::{exit, promise};

/// It keeps no process alive. Past `QUEUED` calls that the event loop has yet to run, it drops them.
type Callback<T, const QUEUED: usize> = ThreadsafeFunction<T, (), T, Status, false, true, QUEUED>;

thread_local! {
    static GUARDS: Handles<HostedGuard> = const { Handles::new() };
}

pub(crate) fn by_handle(guard: u32) -> Result<HostedGuard> {
    GUARDS.with(|all| all.with(guard, |it| it.clone()))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    scopes: Vec<String>,
    watch: Vec<String>,
    name: Option<String>,
    lease: Option<u64>,
    timeout: Option<u64>,
    url: Option<String>,
    token: Option<String>,
    ticket: Option<String>,
    mode: Option<String>,
    wait: Option<bool>,
}

impl Options {
    fn builder(&self) -> Result<Builder> {
        let (first, more) = self
            .scopes
            .split_first()
            .ok_or_else(|| errors::invalid("a worker needs at least one scope"))?;
        let mut builder = killcord::Guard::builder(first);
        builder = more.iter().map(String::as_str).fold(builder, Builder::scope);
        builder = self.watch.iter().map(String::as_str).fold(builder, Builder::watch);
        builder = self.name.as_deref().into_iter().fold(builder, Builder::name);
        builder = self.lease.map(Duration::from_millis).into_iter().fold(builder, Builder::lease);
        builder =
            self.timeout.map(Duration::from_millis).into_iter().fold(builder, Builder::timeout);
        builder = self.url.as_deref().into_iter().fold(builder, Builder::url);
        builder = self.token.as_deref().into_iter().fold(builder, Builder::token);
        builder = self.ticket.as_deref().into_iter().fold(builder, Builder::ticket);
        let mode = self.mode.as_deref().map(str::parse).transpose();
        Ok(mode
            .map_err(|why: String| errors::invalid(why))?
            .into_iter()
            .fold(builder, Builder::mode))
    }
}

#[napi]
pub fn connect(
    env: &Env,
    options: String,
    executable: String,
    bell: Callback<(), 1>,
    log: Callback<String, 100>,
) -> Result<Object<'_>> {
    let options: Options = serde_json::from_str(&options).map_err(errors::invalid)?;
    let sink = Arc::new(move |line: &str| _ = log.call(line.into(), NonBlocking));
    let builder = HostedGuard::logging_to(options.builder()?, sink);
    let joining = async move {
        let guard = match options.wait {
            Some(false) => HostedGuard::start(builder, None)?,
            _ => HostedGuard::connect(builder, None).await?,
        };
        Ok::<_, killcord::Error>(guard)
    };
    promise::spawn(env, joining, move |env, joined| {
        let guard = joined.map_err(throw)?;
        exit::leave_with(&env, &guard)?;
        last_goodbye::prepare(&guard, executable.into(), exit::FATAL_SIGNALS);
        roles::spawn(keep_ringing(guard.clone(), bell))?;
        Ok(GUARDS.with(|all| all.add(guard)))
    })
}

async fn keep_ringing(guard: HostedGuard, bell: Callback<(), 1>) {
    loop {
        let (progress, is_last) = (guard.progress(), guard.observe(|it| it.is_leaving()));
        if bell.call((), NonBlocking) == Status::Closing || is_last != Ok(false) {
            return;
        }
        progress.await;
    }
}

/// Gives whether a controller has stored the goodbye.
#[napi]
pub fn close(env: &Env, guard: u32, timeout_ms: u32) -> Result<Object<'_>> {
    let (guard, limit) = (by_handle(guard)?, Duration::from_millis(timeout_ms.into()));
    // So that nothing begins between this call and the task's first step.
    guard.begin_leaving();
    let closing = async move { tokio::time::timeout(limit, guard.close()).await };
    promise::spawn(env, closing, |_, stored| Ok(stored == Ok(true)))
}

#[napi]
pub fn mode(guard: u32) -> Result<&'static str> {
    Ok(by_handle(guard)?.mode().as_str())
}

#[napi]
pub fn observed(guard: u32) -> Result<[f64; 3]> {
    let Observed { refused, held, cancelled, .. } = by_handle(guard)?.observed();
    Ok([refused, held, cancelled].map(|count| count as f64))
}

#[napi]
pub fn report_trouble(guard: u32, what: String) -> Result<()> {
    by_handle(guard).map(|guard| guard.report_trouble(&what))
}

/// What has ended the ticket itself, whatever may have stopped the guard's own scopes.
#[napi]
pub fn ticket_refusal(guard: u32, ticket: String) -> Result<Option<String>> {
    Ok(by_handle(guard)?.ticket_refusal(&ticket).map_err(throw)?.as_ref().map(errors::describe))
}

#[napi]
pub fn unheard_scope(guard: u32, ticket: String) -> Result<Option<String>> {
    Ok(by_handle(guard)?.unheard_scope(&ticket).map_err(throw)?.map(|scope| scope.to_string()))
}

/// Call it whenever the program has removed a signal's last listener.
#[napi]
pub fn catch_fatal_signals() {
    last_goodbye::catch_signals();
}
