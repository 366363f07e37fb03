//! A worker's options, and joining with them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use killcord_proto::base::ids::Digest;
use killcord_proto::base::scope::{self, Scope};
use killcord_proto::base::spec::Spec;
use killcord_proto::base::time::{format_duration, millis};
use killcord_proto::base::{limits, text, ticket};
use killcord_proto::worker::{Setup, Worker};

use crate::driver::Driver;
use crate::error::{from_grant, from_setting};
use crate::runtime::{self, Background};
use crate::shared::{KeepOpen, Shared};
use crate::{Error, Guard};
use killcord_net::settings::{self, Settings};
use killcord_net::{linux, random};

/// Options for a [`Guard`]. What is not set here comes from the environment.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    scopes: Vec<String>,
    watch: Vec<String>,
    watch_all: bool,
    name: Option<String>,
    lease: Duration,
    timeout: Duration,
    url: Option<String>,
    token: Option<String>,
    ticket: Option<String>,
    /// Where relative paths start, even for a forked child that joins after a `chdir`.
    here: PathBuf,
    pub(crate) role: RoleOptions,
}

/// What the handles in [`crate::roles`] declare beyond an ordinary worker's options.
#[derive(Clone, Default)]
pub(crate) struct RoleOptions {
    pub grace: Duration,
    pub containment: Option<String>,
    pub tree_secret_hash: Option<Digest>,
    pub has_external_work: bool,
    pub gateway: bool,
    /// Where a forked child meets the parent that will see it end, if no supervisor will.
    pub parent: Option<String>,
    /// Waits for the first lease however long it takes.
    pub waits_for_ever: bool,
}

impl Builder {
    pub(crate) fn new(scopes: Vec<String>) -> Self {
        Self {
            scopes,
            watch: Vec::new(),
            watch_all: false,
            name: None,
            lease: Duration::from_secs(5),
            timeout: Duration::from_secs(10),
            url: None,
            token: None,
            ticket: None,
            here: settings::here(),
            role: RoleOptions::default(),
        }
    }

    /// Adds a scope that all the worker's grants carry.
    pub fn scope(mut self, scope: &str) -> Self {
        self.scopes.push(scope.into());
        self
    }

    /// Lets grants add scopes at or beneath `root`, by deriving or from a ticket.
    pub fn watch(mut self, root: &str) -> Self {
        self.watch.push(root.into());
        self
    }

    /// Watches every scope, so that every stop waits for this worker's answer.
    pub fn watch_all(mut self) -> Self {
        self.watch_all = true;
        self
    }

    /// What operators see. The default is the host and the process id.
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(name.into());
        self
    }

    /// How long the worker may go on without hearing from a controller. The default is 5 s.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// How long `connect` waits for the first lease. The default is 10 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Controllers, separated by commas, in place of `KILLCORD_URL`.
    pub fn url(mut self, urls: &str) -> Self {
        self.url = Some(urls.into());
        self
    }

    /// In place of `KILLCORD_TOKEN`.
    pub fn token(mut self, token: &str) -> Self {
        self.token = Some(token.into());
        self
    }

    /// A ticket from which all the worker's grants derive, as well as from `KILLCORD_TICKET`.
    pub fn ticket(mut self, ticket: &str) -> Self {
        self.ticket = Some(ticket.into());
        self
    }

    /// Begins to join. The guard has no lease yet.
    pub(crate) fn start(&self) -> Result<(Guard, Arc<Settings>), Error> {
        let seed = random();
        let worker = Worker::new(self.setup(seed)?);
        worker.spec().validate(limits::LONGEST_LEASE).map_err(Error::Invalid)?;
        let mut settings =
            Settings::starting_in(&self.here, self.url.as_deref(), self.token.as_deref())
                .map_err(from_setting)?;
        settings.supervisor = settings.supervisor.or_else(|| self.role.parent.clone());
        let settings = Arc::new(settings);
        if !self.role.waits_for_ever {
            settings.check_credential().map_err(from_setting)?;
        }
        let background = Background::get()
            .map_err(|error| Error::Invalid(format!("cannot start a thread: {error}")))?;
        let shared = Arc::new(Shared::new(worker, background.clone()));
        background
            .spawn(Driver::new(shared.clone(), settings.clone(), self.lease, seed[0].into()).run());
        Ok((Guard { keep_open: Arc::new(KeepOpen(shared)) }, settings))
    }

    /// Joins, and returns once the worker holds a lease, even under a stop.
    pub async fn connect(self) -> Result<Guard, Error> {
        let (guard, settings) = self.start()?;
        let (shared, background) = (guard.shared(), &guard.shared().background);

        let verdict =
            shared.until(&shared.progressed, |worker| match worker.unavailable_reason() {
                _ if worker.lease_end().is_some() => Some(Ok(())),
                Some(problem) if problem.code.denies_the_worker() => {
                    Some(Err(Error::Denied(settings.explain(problem))))
                }
                _ => None,
            });
        match background.within((!self.role.waits_for_ever).then_some(self.timeout), verdict).await
        {
            Some(verdict) => verdict?.map(|()| guard.clone()),
            None => {
                let refusal = shared.with(|worker| {
                    worker.unavailable_reason().map(|problem| problem.message.clone())
                })?;
                let cause = refusal.unwrap_or_else(|| {
                    let silent = || format!("{}: no answer", settings.addresses[0]);
                    let failure = shared.link_failure().unwrap_or_else(silent);
                    format!("{failure}. {}", settings.advice_without_a_controller())
                });
                Err(Error::Unreachable(format!(
                    "no lease within {}: {cause}",
                    format_duration(self.timeout)
                )))
            }
        }
    }

    /// [`Builder::connect`] for code without an async runtime.
    pub fn connect_blocking(self) -> Result<Guard, Error> {
        runtime::block_on(self.connect())
    }

    fn setup(&self, seed: [u8; 32]) -> Result<Setup, Error> {
        let name = self
            .name
            .clone()
            .unwrap_or_else(|| format!("{}:{}", linux::host_name(), std::process::id()));
        let mut watch = scope::parse_list(&self.watch)?;
        watch.extend(self.watch_all.then(Scope::root));
        let spec = Spec {
            name: text::name("worker's name", &name).map_err(Error::Invalid)?,
            scopes: scope::parse_list(&self.scopes)?,
            watch,
            lease_ms: millis(self.lease),
            grace_ms: millis(self.role.grace),
            containment: self.role.containment.clone(),
            tree_secret_hash: self.role.tree_secret_hash,
            gateway: self.role.gateway,
        };
        let given = self.ticket.as_deref().map(ticket::decode).transpose()?;
        let inherited = match (given, settings::inherited_ticket().map_err(from_setting)?) {
            (Some(given), Some(outer)) => Some(given.joined_with(&outer).map_err(from_grant)?),
            (given, outer) => given.or(outer),
        };
        Ok(Setup { spec, has_external_work: self.role.has_external_work, inherited, seed })
    }
}
