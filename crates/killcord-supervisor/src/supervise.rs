//! `killcord run`, from its options to its goodbye.

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use killcord::{Action, Builder, Grant, Mode, Refusal};
use killcord_guard::roles::{self, NestedGuardListener, Tree, TreeGuard, TreeOptions};
use killcord_net::settings::{self, Secret};

use crate::channel::{Plan, ToKeeper};
use crate::cleanup::Cleanup;
use crate::containment::{Containment, Mechanism};
use crate::launch::{self, Keeper};
use crate::signals::Signals;
use crate::terminal::Terminal;
use crate::tree::processes::Processes;
use crate::user::Account;
use crate::watch::Watch;
use crate::{notices, priority, quota};

/// Long enough for a controller to restart, and short enough for somebody at a keyboard.
const FIRST_LEASE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Options {
    /// The worker's scopes and name.
    pub worker: Builder,
    pub mode: Mode,
    /// Not empty.
    pub command: Vec<OsString>,
    pub lease: Duration,
    pub grace: Duration,
    pub wait: bool,
    pub cleanup: Option<String>,
    pub user: Option<String>,
    pub containment: Containment,
    pub required: Vec<Mechanism>,
}

pub enum Ending {
    /// As the child ended, or as a signal would have ended it.
    Status(ExitStatus),
    /// The command was not started, or a stop ended it.
    Refused { refusal: Refusal, started: bool },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Guard(#[from] killcord::Error),
    #[error("{0}")]
    Host(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Must be called before this process has started any thread, and at most once.
pub fn run(options: Options) -> Result<Ending, Error> {
    if env::var_os(settings::SUPERVISOR).is_some() {
        let why = "this is already under `killcord run`, which holds all that it starts; run the command directly";
        return Err(Error::Usage(why.into()));
    }
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let ending = runtime.block_on(prepare(options));
    runtime.shutdown_background();
    notices::flush();
    ending
}

/// Keeps every credential from a command, under whatever name it was exported.
pub(crate) fn withhold_tokens(command: &mut Command) {
    let names = [settings::TOKEN, settings::ADMIN_TOKEN, settings::TOKEN_FILE];
    let in_file =
        env::var_os(settings::TOKEN_FILE).and_then(|path| Secret::read(path.as_ref()).ok());
    let secrets = names
        .iter()
        .filter_map(|name| env::var(name).ok())
        .chain(in_file.map(|secret| secret.expose().into()));
    let secrets: Vec<String> = secrets
        .map(|secret| secret.trim().into())
        .filter(|secret: &String| !secret.is_empty())
        .collect();
    // Such as `Bearer TOKEN`. A short secret would be found in ordinary text.
    let holds_one = |value: &OsString| {
        let value = value.to_string_lossy();
        let is_in = |secret: &String| secret.len() >= 16 && value.contains(secret.as_str());
        secrets.iter().any(|secret| value.trim() == secret || is_in(secret))
    };
    let copies = env::vars_os().filter(|(_, value)| holds_one(value)).map(|(name, _)| name);
    for name in copies.chain(names.map(OsString::from)) {
        command.env_remove(name);
    }
}

async fn prepare(options: Options) -> Result<Ending, Error> {
    let signals = Signals::take_over()?;
    let (nice, quota) = (priority::current(), quota::shared());
    // Measured under a quota, a higher priority only made the keeper's longest waits longer.
    if quota.is_none() {
        priority::get_ahead();
    }
    let user = options.user.as_deref().map(Account::find).transpose().map_err(Error::Usage)?;
    let token_file =
        env::var_os(settings::TOKEN_FILE).and_then(|path| std::fs::metadata(path).ok());
    if user.is_some() && token_file.is_some_and(|file| file.permissions().mode() & 0o004 != 0) {
        notices::say(
            "warning: every user may read KILLCORD_TOKEN_FILE, the command's included; chmod 600 it",
        );
    }
    let is_subreaper = launch::become_subreaper();
    let nested_guards = NestedGuardListener::open()?;
    let descendants = Arc::new(Processes::descendants_of_this_process()?);
    let tree_secret = Secret::generate("kct");
    let mut cleanup = options.cleanup.map(|command| Cleanup::new(command, nice)).transpose()?;

    let (command, lease, grace) = (options.command, options.lease, options.grace);
    let plan = Plan {
        command,
        lease,
        grace,
        containment: options.containment,
        user: user.clone(),
        nice,
        quota,
        doubt: roles::notes().map(|notes| notes.doubt().hand_over()),
    };
    let launched = Keeper::launch(plan, &options.required, |keeper| {
        withhold_tokens(keeper);
        keeper
            .env(settings::TOKEN, tree_secret.expose())
            .env(settings::SUPERVISOR, &nested_guards.name);
        // A guard in the tree that enforced more, or less, would surprise.
        match options.mode {
            Mode::Enforce => keeper.env_remove(settings::MODE),
            mode => keeper.env(settings::MODE, mode.as_str()),
        };
        // A guard in the tree may start in another directory.
        if let Ok(Some(file)) = settings::file_named_by(settings::CA_FILE, &settings::here()) {
            keeper.env(settings::CA_FILE, file);
        }
        if let Some(Account { name, home, .. }) = &user {
            keeper.env("USER", name).env("LOGNAME", name).env("HOME", home);
        }
        Ok(cleanup.as_ref().map(Cleanup::start_pipe).transpose()?.flatten())
    });
    let mut keeper = match launched.await {
        Ok(keeper) => keeper,
        Err(why) => {
            cleanup.as_mut().map(Cleanup::dismiss_fallback);
            return Err(Error::Host(why));
        }
    };
    // Now not even this user's processes can read the token out of this one's memory or environment.
    _ = nix::sys::prctl::set_dumpable(false);

    let declared = TreeOptions {
        grace,
        containment: keeper.containment.to_string(),
        tree_secret_hash: tree_secret.hash(),
        has_external_work: cleanup.is_some(),
        waits_for_ever: options.wait,
        // An enforcing supervisor says more exactly when its tree is frozen and thawed.
        log: if options.mode == Mode::Enforce {
            Arc::new(|_| {})
        } else {
            Arc::new(|line| notices::say(line))
        },
    };
    let worker = options.worker.mode(options.mode).lease(lease).timeout(FIRST_LEASE_TIMEOUT);
    let mut job = Job {
        descendants,
        keeper: &mut keeper,
        cleanup,
        signals,
        is_subreaper,
        wait: options.wait,
    };
    let ending = job.join_and_run(worker, declared, nested_guards).await;
    job.cleanup.as_mut().map(Cleanup::dismiss_fallback);
    keeper.dismiss();
    ending
}

struct Job<'a> {
    descendants: Arc<Processes>,
    keeper: &'a mut Keeper,
    cleanup: Option<Cleanup>,
    signals: Signals,
    is_subreaper: bool,
    wait: bool,
}

/// What is counted while the command runs: the tree, and any work that it hands elsewhere.
struct Begun {
    grant: Grant,
    tree: Tree,
    elsewhere: Option<Action>,
}

impl Job<'_> {
    async fn join_and_run(
        &mut self,
        worker: Builder,
        declared: TreeOptions,
        nested_guards: NestedGuardListener,
    ) -> Result<Ending, Error> {
        let say_why_waiting = async {
            tokio::time::sleep(FIRST_LEASE_TIMEOUT + Duration::from_secs(1)).await;
            notices::say(
                "waiting for a controller to give a lease; `killcord doctor` says why none does",
            );
            std::future::pending().await
        };
        let guard = tokio::select! {
            guard = TreeGuard::connect(worker, declared) => guard?,
            status = self.signals.request_to_end() => return Ok(Ending::Status(status)),
            never = say_why_waiting => never,
        };
        let begun = tokio::select! {
            begun = self.begin(&guard) => begun.map_err(|refusal| Ending::Refused { refusal, started: false }),
            status = self.signals.request_to_end() => Err(Ending::Status(status)),
        };
        let (ending, grant) = match begun {
            Ok(begun) => {
                let grant = self.cleanup.is_none().then(|| begun.grant.clone());
                (self.run(&guard, begun, nested_guards).await?, grant)
            }
            Err(ending) => (ending, None),
        };
        if !guard.close().await && guard.mode().obeys() {
            notices::say(
                "no controller heard the goodbye, so stops will name this worker until it is forgotten",
            );
        }
        // A guard in the tree can hear a stop first, and exit over it. The stop was pushed here too,
        // ahead of the farewell.
        Ok(match grant.and_then(|grant| guard.stop_covering(&grant)) {
            Some(refusal) => Ending::Refused { refusal, started: true },
            None => ending,
        })
    }

    async fn begin(&self, guard: &TreeGuard) -> Result<Begun, Refusal> {
        let mut announced = false;
        loop {
            let changed = guard.next_change();
            let attempt = || {
                let grant = guard.grant().map_err(|error| match error {
                    killcord::Error::Refused(refusal) => refusal,
                    other => {
                        unreachable!("a worker's own scopes were checked when it joined: {other}")
                    }
                })?;
                let tree = Tree::begin(&grant)?;
                let elsewhere = self
                    .cleanup
                    .as_ref()
                    .map(|_| grant.begin("work that --cleanup ends"))
                    .transpose()?;
                Ok(Begun { grant, tree, elsewhere })
            };
            let refusal: Refusal = match attempt() {
                Err(refusal) if self.wait => refusal,
                outcome => return outcome,
            };
            // No resume revives the ticket that this job was given.
            if let Some(void) = guard.inherited_refusal() {
                return Err(void);
            }
            if !std::mem::replace(&mut announced, true) {
                notices::say(format!("waiting to start: {refusal}"));
            }
            changed.await?;
        }
    }

    async fn run(
        &mut self,
        guard: &TreeGuard,
        begun: Begun,
        nested_guards: NestedGuardListener,
    ) -> Result<Ending, Error> {
        let Begun { grant, mut tree, elsewhere } = begun;
        let terminal = Terminal::controlling(self.keeper.child);
        launch::release_standard_streams();
        self.cleanup.as_mut().map(Cleanup::command_is_starting);
        self.keeper.tell(ToKeeper::Ticket(grant.ticket())).await;
        // Only what is in the tree freezes and dies with it.
        let descendants = self.descendants.clone();
        let nested_guards = tokio::spawn(
            nested_guards.serve((**guard).clone(), move |pid| descendants.member(pid).is_some()),
        );
        let status = match Watch::new(guard, &mut tree, self.keeper, terminal)
            .until_ended(&self.signals)
            .await
        {
            Some(status) => status,
            None => match self.take_over().await {
                Ok(()) => ExitStatus::from_raw(libc::SIGKILL),
                Err(error) => return Err(self.abandon((tree, elsewhere), error)),
            },
        };
        nested_guards.abort();
        let stop = guard.stop_covering(&grant);
        tree.on_empty();

        if let (Some(cleanup), Some(action)) = (&self.cleanup, elsewhere) {
            tokio::select! {
                () = cleanup.run(&action) => {}
                _ = self.signals.request_to_end() => {
                    return Err(self.abandon(action, "the clean-up command has not succeeded".into()));
                }
            }
        }
        Ok(stop
            .map_or(Ending::Status(status), |refusal| Ending::Refused { refusal, started: true }))
    }

    async fn take_over(&mut self) -> Result<(), String> {
        notices::say("the keeper has died, so the command is being killed");
        if self.keeper.fuse.has_blown() {
            notices::say(
                "the dead man's switch fired, since the command was not frozen by the end of its \
                 lease. The keeper was stopped or short of CPU, or the host was suspended; a longer \
                 --lease allows more time",
            );
        }
        if !self.is_subreaper {
            self.keeper.abandoned_cgroup().map(|cgroup| cgroup.kill());
            return Err("the tree has not been seen empty".into());
        }
        // The fallback clean-up is a child too, and must not be taken for one of the orphans.
        self.cleanup.as_mut().map(Cleanup::dismiss_fallback);
        let ended = self.keeper.end_orphans().await;
        if let Some(cleanup) = &mut self.cleanup {
            _ = cleanup.start_fallback();
            cleanup.command_is_starting();
        }
        ended.map_err(|error| format!("the tree has not been seen empty: {error}"))
    }

    /// Leaves with work unconfirmed: the actions never end, so no goodbye is said, and the
    /// understudy stays to clean up.
    fn abandon(&mut self, actions: impl Sized, why: String) -> Error {
        std::mem::forget(actions);
        self.cleanup = None;
        Error::Host(format!("{why}, so this worker stays on the roster, and stops will name it"))
    }
}
