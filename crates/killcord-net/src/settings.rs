//! The environment: where the controllers are, and the caller's credential and ticket.

use std::collections::BTreeMap;
use std::env::{self, VarError};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use http::HeaderValue;
use killcord_proto::base::grant::Grant;
use killcord_proto::base::ids::Digest;
use killcord_proto::base::mode::Mode;
use killcord_proto::base::problem::{Code, Problem};
use killcord_proto::base::text::Plain;
use killcord_proto::base::ticket;
use tokio_rustls::TlsConnector;

use super::address::Address;
use super::trust;

pub const URL: &str = "KILLCORD_URL";
pub const TOKEN: &str = "KILLCORD_TOKEN";
pub const TOKEN_FILE: &str = "KILLCORD_TOKEN_FILE";
pub const CA_FILE: &str = "KILLCORD_CA_FILE";
pub const TLS_NAME: &str = "KILLCORD_TLS_NAME";
pub const ADMIN_TOKEN: &str = "KILLCORD_ADMIN_TOKEN";
pub const TICKET: &str = "KILLCORD_TICKET";
pub const MODE: &str = "KILLCORD_MODE";
pub const WITNESS: &str = "KILLCORD_WITNESS";
/// Set by `killcord run` for its tree: the name of the socket on which it meets guards.
pub const SUPERVISOR: &str = "KILLCORD_SUPERVISOR";

pub const DEFAULT_URL: &str = "http://127.0.0.1:7117";
const SECRET_BYTES: usize = 4096;

/// An option or a variable that cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", Plain(.0))]
pub struct SettingError(pub String);

/// An empty variable is a failed substitution more often than a wish for the default, and the
/// default could be another fleet or a stronger token.
pub fn variable(name: &str) -> Result<Option<String>, SettingError> {
    match env::var(name) {
        Ok(value) if value.trim().is_empty() => {
            Err(SettingError(format!("{name} is set but empty; give it a value or unset it")))
        }
        Ok(value) => Ok(Some(value)),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(SettingError(format!("{name} is not valid UTF-8"))),
    }
}

/// The working directory. A relative path is joined to it once, since the program may move on.
pub fn here() -> PathBuf {
    env::current_dir().unwrap_or_default()
}

/// Links are left in the path, since a mounted secret is replaced by changing one.
pub fn file_named_by(name: &str, here: &Path) -> Result<Option<PathBuf>, SettingError> {
    Ok(variable(name)?.map(|path| here.join(path.trim())))
}

pub fn mode() -> Result<Mode, SettingError> {
    let mode = variable(MODE)?.map_or(Ok(Mode::default()), |typed| typed.parse());
    mode.map_err(|why| SettingError(format!("{MODE}: {why}")))
}

/// Whether others on this host may take the end of this process for the end of its workers.
pub fn allows_witnesses() -> Result<bool, SettingError> {
    match variable(WITNESS)?.map(|typed| typed.trim().to_ascii_lowercase()).as_deref() {
        None | Some("on" | "1" | "true") => Ok(true),
        Some("off" | "0" | "false") => Ok(false),
        Some(_) => Err(SettingError(format!("{WITNESS} must be on or off"))),
    }
}

pub fn inherited_ticket() -> Result<Option<Grant>, SettingError> {
    let decode = |text: String| {
        ticket::decode(&text).map_err(|error| SettingError(format!("{TICKET}: {error}")))
    };
    variable(TICKET)?.map(decode).transpose()
}

/// Where this user's `serve` keeps its ledger by default, and saves its admin token.
pub fn user_folder() -> Option<PathBuf> {
    let data_home =
        env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(data_home.or_else(|| Some(env::home_dir()?.join(".local/share")))?.join("killcord"))
}

/// Where the token of the controller on `port` is saved, and then that of the last one started.
pub fn saved_token_paths(port: u16) -> Option<[PathBuf; 2]> {
    let folder = user_folder()?.join("tokens");
    Some([folder.join(port.to_string()), folder.join("latest")])
}

/// A token's text. It has no `Debug` or `Display`, so that it is not logged by accident.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    pub fn generate(prefix: &str) -> Self {
        Self(format!("{prefix}_{}", Digest(super::random())))
    }

    /// `source` names where the text came from, for the error.
    pub fn parse(text: &str, source: &str) -> Result<Self, SettingError> {
        // Some editors begin a file with a byte order mark.
        let text = text.trim_start_matches('\u{feff}').trim();
        if !(1..=SECRET_BYTES).contains(&text.len())
            || !text.bytes().all(|byte| byte.is_ascii_graphic())
        {
            return Err(SettingError(format!(
                "{source} does not hold a token: one word of 1 to {SECRET_BYTES} ASCII characters"
            )));
        }
        Ok(Self(text.into()))
    }

    pub fn read(path: &Path) -> Result<Self, SettingError> {
        let read = File::open(path)
            .and_then(|file| io::read_to_string(file.take(2 * SECRET_BYTES as u64)));
        let text = read.map_err(|error| {
            SettingError(format!("cannot read the token in {}: {error}", path.display()))
        })?;
        Self::parse(&text, &path.display().to_string())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn hash(&self) -> Digest {
        Digest::of(&self.0)
    }

    pub fn header(&self) -> HeaderValue {
        let mut header =
            HeaderValue::try_from(format!("Bearer {}", self.0)).expect("a secret is plain ASCII");
        header.set_sensitive(true);
        header
    }
}

pub enum Credential {
    Given(Secret),
    File(PathBuf),
    /// The file in which `killcord login` keeps a sign-in.
    SignIn(PathBuf),
    /// The one that a local `serve` saved for this user. A relative `HOME` starts from `here`.
    Saved {
        here: PathBuf,
    },
}

impl Credential {
    pub fn secret(&self, address: &Address) -> Result<Secret, SettingError> {
        match self {
            Self::Given(secret) => Ok(secret.clone()),
            Self::File(path) | Self::SignIn(path) => Secret::read(path),
            Self::Saved { here } => {
                // It is an admin's token, so it never leaves this machine.
                let saved = address.local_port().and_then(saved_token_paths);
                let mut saved = saved.into_iter().flatten().map(|path| here.join(path));
                match saved.find(|path| path.exists()) {
                    Some(path) => Secret::read(&path),
                    None => Err(SettingError(format!(
                        "no token for {address}. Set {TOKEN}, or as a person run `killcord login`; only a controller on this host saves one"
                    ))),
                }
            }
        }
    }
}

fn named(mut addresses: Vec<Address>, tls_name: Option<&String>) -> Vec<Address> {
    for address in &mut addresses {
        address.tls_name = tls_name.map(|name| name.trim().into());
    }
    addresses
}

pub struct Settings {
    pub addresses: Vec<Address>,
    /// Nobody has said where the controllers are, so there may be none yet.
    is_default_address: bool,
    pub credential: Credential,
    pub supervisor: Option<String>,
    pub tls: Option<TlsConnector>,
    ca_file: Option<PathBuf>,
}

impl Settings {
    /// The arguments override the environment.
    pub fn new(url: Option<&str>, token: Option<&str>) -> Result<Self, SettingError> {
        Self::starting_in(&here(), url, token)
    }

    /// Relative paths in the environment start from `here`.
    pub fn starting_in(
        here: &Path,
        url: Option<&str>,
        token: Option<&str>,
    ) -> Result<Self, SettingError> {
        let addresses = match url {
            Some(url) => {
                Address::parse_list(url).map_err(|why| format!("the controller's address: {why}"))
            }
            None => Address::parse_list(variable(URL)?.as_deref().unwrap_or(DEFAULT_URL))
                .map_err(|why| format!("{URL}: {why}")),
        };
        let supervisor = env::var(SUPERVISOR).ok();
        let credential = if let Some(token) = token {
            Credential::Given(Secret::parse(token, "the token given")?)
        } else if let Some(path) = file_named_by(TOKEN_FILE, here)? {
            Credential::File(path)
        } else if let Some(token) = variable(TOKEN)? {
            Credential::Given(Secret::parse(&token, TOKEN)?)
        } else if supervisor.is_some() {
            let why = format!(
                "{TOKEN} is unset, and a command under `killcord run` does not use the saved token"
            );
            return Err(SettingError(why));
        } else {
            Credential::Saved { here: here.into() }
        };
        let addresses = named(addresses.map_err(SettingError)?, variable(TLS_NAME)?.as_ref());
        let ca_file = file_named_by(CA_FILE, here)?;
        let tls = addresses
            .iter()
            .any(|address| address.secure)
            .then(|| trust::connector_in(here, ca_file.as_deref()));
        let is_default_address = url.is_none() && env::var_os(URL).is_none();
        let tls = tls.transpose().map_err(SettingError)?;
        Ok(Self { addresses, is_default_address, credential, supervisor, tls, ca_file })
    }

    /// The variables that would give another program the same controllers and the same token.
    pub fn as_variables(&self) -> Vec<(&'static str, String)> {
        let urls: Vec<_> = self.addresses.iter().map(ToString::to_string).collect();
        let path = |name, path: &PathBuf| (name, path.to_string_lossy().into_owned());
        let token = match &self.credential {
            Credential::File(file) => Some(path(TOKEN_FILE, file)),
            other => self.addresses.iter().find_map(|it| Some((TOKEN, other.secret(it).ok()?.0))),
        };
        let ca_file = self.ca_file.as_ref().map(|file| path(CA_FILE, file));
        let tls_name = self.addresses[0].tls_name.clone().map(|name| (TLS_NAME, name));
        [(URL, urls.join(","))].into_iter().chain(token).chain(ca_file).chain(tls_name).collect()
    }

    /// The inverse of [`Settings::as_variables`].
    pub fn from_variables(variables: &BTreeMap<String, String>) -> Option<Self> {
        let addresses =
            named(Address::parse_list(variables.get(URL)?).ok()?, variables.get(TLS_NAME));
        let credential = match variables.get(TOKEN_FILE) {
            Some(file) => Credential::File(file.into()),
            None => Credential::Given(Secret::parse(variables.get(TOKEN)?, TOKEN).ok()?),
        };
        let ca_file = variables.get(CA_FILE).map(PathBuf::from);
        let tls = addresses
            .iter()
            .any(|it| it.secure)
            .then(|| trust::connector_in(&here(), ca_file.as_deref()));
        let tls = tls.transpose().ok()?;
        Some(Self {
            addresses,
            is_default_address: false,
            credential,
            supervisor: None,
            tls,
            ca_file,
        })
    }

    /// What to do when no controller answers. In an outage, starting one would make a second ledger.
    pub fn advice_without_a_controller(&self) -> &'static str {
        if self.is_default_address {
            "Start one with `killcord serve`, or point KILLCORD_URL at one"
        } else {
            "Look at those controllers, and at the network and any proxy on the way"
        }
    }

    /// Fails at once where every attempt to connect would fail for want of a token.
    pub fn check_credential(&self) -> Result<(), SettingError> {
        let first = self.credential.secret(&self.addresses[0]).map(drop);
        first.or_else(|error| {
            self.addresses
                .iter()
                .any(|a| self.credential.secret(a).is_ok())
                .then_some(())
                .ok_or(error)
        })
    }

    /// Adds where the token came from to a controller's refusal of it.
    pub fn explain(&self, problem: &Problem) -> String {
        let message = &problem.message;
        match (&self.credential, problem.code) {
            (Credential::Given(_), Code::Unauthorized) => {
                format!(
                    "{message}. Check {TOKEN}; an admin can make another with `killcord token create`"
                )
            }
            (Credential::File(path), Code::Unauthorized) => {
                format!("{message}. Check {}", path.display())
            }
            (Credential::SignIn(_), Code::Unauthorized) => {
                format!("{message}. Run `killcord login` again, or set {TOKEN}")
            }
            (Credential::Saved { .. }, Code::Unauthorized) => {
                format!(
                    "{message}. It is the one that `killcord serve` saved here; set {TOKEN} to use another"
                )
            }
            _ => message.clone(),
        }
    }
}
