//! The store that a command's options name: a folder, or a prefix on etcd.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use killcord_controller::store::etcd::{self, Etcd};
use killcord_controller::store::{Folder, FolderError, Store, StoreError, write_private};
use killcord_net::settings::{self, Secret};
use killcord_net::{linux, random};
use killcord_proto::base::format::Format;
use killcord_proto::base::head::SecretKey;
use killcord_proto::base::ids::LedgerId;
use killcord_proto::store::damage::Damage;
use killcord_proto::store::recovery;
use killcord_proto::store::state::State;

use crate::args::{EtcdArgs, StoreArgs};

pub enum Storage {
    Folder(Folder),
    Etcd(Etcd),
}

/// A store that is ready to serve.
pub struct Opened {
    pub store: Arc<dyn Store>,
    pub state: State,
    /// Where this user's copy of the admin token is, if there is one.
    pub token_file: Option<PathBuf>,
}

impl Storage {
    pub fn named(args: &StoreArgs) -> anyhow::Result<Self> {
        if !args.etcd.etcd.is_empty() {
            return Ok(Self::Etcd(etcd(&args.etcd)?));
        }
        let folder = lock_folder(args.data.as_deref())?;
        match folder.moved_to()? {
            Some(place) => Err(anyhow!(
                "the ledger in {} has moved to {place}; use --etcd",
                folder.path().display()
            )),
            None => Ok(Self::Folder(folder)),
        }
    }

    pub fn token_file(&self, ledger: LedgerId) -> Option<PathBuf> {
        match self {
            Self::Folder(folder) => Some(folder.path().join("admin-token")),
            Self::Etcd(_) => Some(settings::user_folder()?.join("tokens").join(ledger.to_string())),
        }
    }

    /// What is there now, if it can be read. A damaged ledger may be replaced. A newer one may not,
    /// since its successor could not be made to retire it or to wait out its leases.
    pub async fn read(&self) -> anyhow::Result<Option<State>> {
        match self {
            Self::Folder(folder) => match folder.read() {
                Err(newer @ FolderError::Newer { .. }) => Err(newer.into()),
                read => Ok(read.ok()),
            },
            Self::Etcd(etcd) => match etcd.open().await {
                Err(newer @ StoreError::Damaged(Damage::Format(_))) => Err(newer.into()),
                opened => Ok(opened.ok().flatten().map(|(_, state)| state)),
            },
        }
    }

    /// Does nothing if there is a ledger, or another controller makes one first.
    pub async fn create_if_new(&self) -> anyhow::Result<()> {
        let is_new = match self {
            Self::Folder(folder) => folder.is_new(),
            Self::Etcd(etcd) => with_one_retry(async || etcd.is_new().await).await?,
        };
        if !is_new {
            return Ok(());
        }
        let ledger = LedgerId(random());
        let secret = match settings::variable(settings::ADMIN_TOKEN)? {
            Some(given) => Secret::parse(&given, settings::ADMIN_TOKEN)?,
            None => {
                // Saved before the ledger exists, so that a crash cannot leave one that nobody can open.
                let secret = Secret::generate("kc");
                let path = self
                    .token_file(ledger)
                    .context("this user has no home folder to save the admin token in")?;
                save_token(&path, &secret).map(|()| secret)?
            }
        };
        let state = State::load(recovery::genesis(
            Format::NEWEST,
            ledger,
            SecretKey(random()),
            secret.hash(),
            linux::now().wall,
        ))?;
        let created = match self {
            Self::Folder(folder) => folder.install(&state).map(|_| true)?,
            Self::Etcd(etcd) => etcd.create(&state).await?,
        };
        if created {
            tracing::info!("created ledger {ledger}");
        }
        Ok(())
    }

    pub async fn open(self) -> anyhow::Result<Opened> {
        match self {
            Self::Etcd(ref etcd) => {
                let (replica, state) = with_one_retry(async || etcd.open().await)
                    .await?
                    .context("that prefix on etcd holds no ledger")?;
                Ok(Opened {
                    store: Arc::new(replica),
                    token_file: self.token_file(state.ledger_id()),
                    state,
                })
            }
            Self::Folder(folder) => {
                let token_file = Some(folder.path().join("admin-token"));
                let (embedded, state) = folder.open()?;
                Ok(Opened { store: Arc::new(embedded), state, token_file })
            }
        }
    }
}

/// A controller often starts along with the cluster that it needs.
async fn with_one_retry<T>(call: impl AsyncFn() -> Result<T, StoreError>) -> anyhow::Result<T> {
    let outcome = match call().await {
        Err(StoreError::Unavailable(_)) => call().await,
        done => done,
    };
    outcome.map_err(|error| match error {
        StoreError::Unavailable(why) => {
            anyhow!("{why}. Check --etcd and its options, and `etcdctl endpoint health`")
        }
        StoreError::Damaged(Damage::Format(_)) => {
            anyhow!("{error}. Serve it with the newer Killcord that wrote it")
        }
        other => other.into(),
    })
}

pub fn etcd(args: &EtcdArgs) -> anyhow::Result<Etcd> {
    let read = |path: &Option<PathBuf>| {
        path.as_ref()
            .map(|path| {
                std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
            })
            .transpose()
    };
    let password = read(&args.etcd_password_file)?
        .map(String::from_utf8)
        .transpose()
        .context("the etcd password is not UTF-8")?;
    let options = etcd::Options {
        urls: args.etcd.clone(),
        prefix: args.etcd_prefix.clone(),
        ca: read(&args.etcd_ca)?,
        certificate_and_key: read(&args.etcd_cert)?.zip(read(&args.etcd_key)?),
        user_and_password: args
            .etcd_user
            .clone()
            .zip(password.map(|line| line.trim_end_matches(['\r', '\n']).into())),
    };
    Ok(Etcd::new(&options)?)
}

pub fn lock_folder(named: Option<&Path>) -> anyhow::Result<Folder> {
    let default = || settings::user_folder().map(|folder| folder.join("data"));
    let path = named
        .map(PathBuf::from)
        .or_else(default)
        .context("this user has no home folder; name one with --data")?;
    // A controller that has just been killed may hold the lock for a moment more.
    for _ in 0..20 {
        match Folder::lock(&path) {
            Err(FolderError::InUse(_)) => std::thread::sleep(Duration::from_millis(25)),
            locked => return Ok(locked?),
        }
    }
    Ok(Folder::lock(&path)?)
}

pub fn save_token(path: &Path, secret: &Secret) -> anyhow::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    let folder = std::fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path.parent().expect("it is in a folder"));
    let saved =
        folder.and_then(|()| write_private(path, format!("{}\n", secret.expose()).as_bytes()));
    saved.with_context(|| format!("cannot save the token in {}", path.display()))
}
