//! A worker's options, and joining with them.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::Once;
use std::time::Duration;

use killcord_proto::base::ids::Digest;
use killcord_proto::base::mode::Mode;
use killcord_proto::base::problem::Code;
use killcord_proto::base::scope::{self, Scope};
use killcord_proto::base::spec::Spec;
use killcord_proto::base::time::{format_duration, millis};
use killcord_proto::base::{limits, text, ticket};
use killcord_proto::worker::{Setup, Worker};

use crate::driver::Driver;
use crate::error::{from_grant, from_setting};
use crate::log::{self, Log, Sink};
use crate::runtime::{self, Background};
use crate::shared::{KeepOpen, Shared};
use crate::{Error, Guard};
use killcord_net::settings::{self, SettingError, Settings};
use killcord_net::{linux, random};

/// Long enough for a healthy controller to say whether the token allows observing.
const OBSERVERS_PATIENCE: Duration = Duration::from_secs(1);

/// Options for a [`Guard`]. What is not set here comes from the environment.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    scopes: Vec<String>,
    watch: Vec<String>,
    watch_all: bool,
    name: Option<String>,
    mode: Option<Mode>,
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
    /// In place of `tracing`.
    pub log: Option<Sink>,
}

impl Builder {
    pub(crate) fn new(scopes: Vec<String>) -> Self {
        Self {
            scopes,
            watch: Vec::new(),
            watch_all: false,
            name: None,
            mode: None,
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

    /// How far the worker obeys, in place of `KILLCORD_MODE`. The default is [`Mode::Enforce`].
    pub fn mode(mut self, mode: Mode) -> Self {
        self.mode = Some(mode);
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
    pub(crate) fn start(&self) -> Result<Guard, Error> {
        let seed = random();
        let worker = Worker::new(self.setup(seed)?);
        worker.spec().validate(limits::LONGEST_LEASE).map_err(Error::Invalid)?;
        let settings = self.settings(worker.spec().mode).map_err(from_setting)?;
        let background = Background::get()
            .map_err(|error| Error::Invalid(format!("cannot start a thread: {error}")))?;
        let shared = Arc::new(Shared::new(worker, settings.clone(), background.clone()));
        let log =
            Log::new(self.role.log.clone().unwrap_or_else(log::to_tracing), linux::boot_time());
        match settings {
            Some(settings) => drop(background.spawn(
                Driver::new(shared.clone(), settings, self.lease, seed[0].into(), log).run(),
            )),
            None => self.say_off(&log),
        }
        Ok(Guard { keep_open: Arc::new(KeepOpen(shared)) })
    }

    fn settings(&self, mode: Mode) -> Result<Option<Arc<Settings>>, SettingError> {
        if mode == Mode::Off {
            return Ok(None);
        }
        settings::allows_witnesses()?;
        let mut settings =
            Settings::starting_in(&self.here, self.url.as_deref(), self.token.as_deref())?;
        settings.supervisor = settings.supervisor.or_else(|| self.role.parent.clone());
        if !self.role.waits_for_ever && mode.obeys() {
            settings.check_credential()?;
        }
        Ok(Some(settings.into()))
    }

    /// A program that has set up no log must hear of this too.
    fn say_off(&self, log: &Log) {
        const OFF: &str =
            "the mode is `off`, so this program connects to nothing and no stop reaches it";
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            if self.role.log.is_some() || tracing::dispatcher::has_been_set() {
                log.say(OFF);
            } else {
                eprintln!("killcord: {OFF}");
            }
        });
    }

    /// Joins, and returns once the worker holds a lease, even under a stop.
    ///
    /// An observer needs no controller, and waits a second at most for one.
    pub async fn connect(self) -> Result<Guard, Error> {
        let guard = self.start()?;
        let Some(settings) = guard.shared().settings.clone() else { return Ok(guard) };
        let (shared, obeys) = (guard.shared(), guard.mode().obeys());
        let is_final =
            |code: Code| if obeys { code.denies_the_worker() } else { code == Code::Forbidden };
        let all_have_failed = || shared.link_failures.lock().len() == settings.addresses.len();
        let verdict =
            shared.until(&shared.progressed, |worker| match worker.unavailable_reason() {
                _ if worker.lease_end().is_some() => Some(Ok(())),
                Some(problem) if is_final(problem.code) => {
                    Some(Err(Error::Denied(settings.explain(problem))))
                }
                _ => (!obeys && all_have_failed()).then_some(Ok(())),
            });
        let patience = match obeys {
            true => (!self.role.waits_for_ever).then_some(self.timeout),
            false => Some(self.timeout.min(OBSERVERS_PATIENCE)),
        };
        match shared.background.within(patience, verdict).await {
            Some(verdict) => verdict?.map(|()| guard.clone()),
            None if !obeys => Ok(guard.clone()),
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
            mode: self.mode.map_or_else(settings::mode, Ok).map_err(from_setting)?,
            hold_limit_ms: None,
        };
        let given = self.ticket.as_deref().map(ticket::decode).transpose()?;
        let inherited = match (given, settings::inherited_ticket().map_err(from_setting)?) {
            (Some(given), Some(outer)) => Some(given.joined_with(&outer).map_err(from_grant)?),
            (given, outer) => given.or(outer),
        };
        Ok(Setup { spec, has_external_work: self.role.has_external_work, inherited, seed })
    }
}
