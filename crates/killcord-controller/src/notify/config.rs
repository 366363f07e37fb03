//! The file of recipients. No error repeats a value from it, since most of them are secrets.

use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use killcord_net::settings::{self, Secret};
use killcord_net::trust;
use killcord_proto::base::budget::word;
use killcord_proto::base::text::at_line;
use killcord_proto::base::time::parse_duration;
use killcord_proto::controller::notifications::Topic;
use parking_lot::Mutex;
use serde::Deserialize;
use tokio_rustls::TlsConnector;
use toml::Spanned;

use crate::outbound::Url;

const MOST_RECIPIENTS: usize = 32;
const PAGERDUTY: &str = "https://events.pagerduty.com/v2/enqueue";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    unconfirmed_after: Option<Spanned<String>>,
    console_url: Option<Spanned<String>>,
    #[serde(default)]
    recipient: Vec<Spanned<Options>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    kind: String,
    name: Option<String>,
    url: Option<String>,
    url_env: Option<String>,
    key_env: Option<String>,
    events: Option<Vec<String>>,
    ca_file: Option<std::path::PathBuf>,
}

#[derive(Default)]
pub struct Recipients {
    pub(crate) all: Vec<Recipient>,
    pub(super) unconfirmed_after: Duration,
}

pub(crate) struct Recipient {
    pub name: String,
    pub(super) kind: Kind,
    pub(super) topics: Vec<Topic>,
    pub(super) url: Url,
    /// The address of the console, for links.
    pub(super) console: Option<String>,
    pub(super) tls: Option<TlsConnector>,
    /// Why the last attempt failed, while something is still owed.
    pub(super) failure: Mutex<Option<String>>,
}

pub(super) enum Kind {
    Slack,
    PagerDuty(Secret),
    Webhook(Box<hmac::Key>),
}

impl Recipients {
    pub fn parse(text: &str) -> Result<Self, String> {
        let at = |offset: usize, why: &str| at_line(text, offset, why);
        let file: File = toml::from_str(text).map_err(|error| {
            // A message about a value's type would quote the value.
            let why = if error.message().contains('"') {
                "this value has the wrong type"
            } else {
                error.message()
            };
            at(error.span().map_or(0, |span| span.start), why)
        })?;
        if !(1..=MOST_RECIPIENTS).contains(&file.recipient.len()) {
            return Err(format!("it needs from 1 to {MOST_RECIPIENTS} [[recipient]] tables"));
        }
        let unconfirmed_after = match file.unconfirmed_after {
            Some(typed) => {
                parse_duration(typed.get_ref()).map_err(|why| at(typed.span().start, &why))?
            }
            None => Duration::from_secs(60),
        };
        let console = file.console_url.map(|typed| {
            let url = typed.get_ref().trim().trim_end_matches('/');
            let is_plain = Url::parse(url).is_some() && !url.contains(['#', '?', '<', '>', '|']);
            let why = "the console's URL must be such as https://killcord.example.com";
            is_plain.then(|| url.to_owned()).ok_or_else(|| at(typed.span().start, why))
        });
        let console = console.transpose()?;
        let mut all: Vec<Recipient> = Vec::new();
        for options in file.recipient {
            let start = options.span().start;
            let recipient = Recipient::new(options.into_inner(), console.clone())
                .map_err(|why| at(start, &why))?;
            if all.iter().any(|other| other.name == recipient.name) {
                return Err(at(
                    start,
                    "an earlier recipient has the same name; give this one a `name`",
                ));
            }
            all.push(recipient);
        }
        Ok(Self { all, unconfirmed_after })
    }
}

impl Recipient {
    fn new(options: Options, console: Option<String>) -> Result<Self, String> {
        let typed_kind = options.kind.trim().to_ascii_lowercase();
        let key = options.key_env.as_deref().map(|name| variable("key_env", name)).transpose()?;
        let kind = match (typed_kind.as_str(), key) {
            ("slack", None) => Kind::Slack,
            ("pagerduty", Some(key)) => Kind::PagerDuty(
                Secret::parse(&key, "key_env's variable").map_err(|error| error.to_string())?,
            ),
            ("webhook", Some(key)) => Kind::Webhook(signing_key(&key)?.into()),
            ("slack", Some(_)) => {
                return Err("Slack takes no `key_env`; its URL is its secret".into());
            }
            ("pagerduty" | "webhook", None) => {
                return Err("this recipient needs a `key_env`".into());
            }
            _ => return Err("the kind must be slack, pagerduty or webhook".into()),
        };
        let url = match (options.url, options.url_env, &kind) {
            (Some(url), None, _) => url,
            (None, Some(name), _) => variable("url_env", &name)?,
            (None, None, Kind::PagerDuty(_)) => PAGERDUTY.into(),
            _ => return Err("give either `url` or `url_env`".into()),
        };
        let url = Url::parse(url.trim())
            .ok_or("the URL must be such as https://host/path, with no user or password")?;
        let topics = match options.events {
            Some(typed) if typed.is_empty() => {
                return Err("`events` is empty, so nothing would be sent".into());
            }
            Some(typed) => typed.iter().map(|event| event.parse()).collect::<Result<_, _>>()?,
            None => Topic::ALL.into(),
        };
        let tls =
            url.address.secure.then(|| trust::connector(options.ca_file.as_deref())).transpose()?;
        let name = word("name", &options.name.unwrap_or(typed_kind))?.to_string();
        Ok(Self { name, kind, topics, url, console, tls, failure: Mutex::default() })
    }
}

fn variable(option: &str, name: &str) -> Result<String, String> {
    let value = settings::variable(name.trim()).ok().flatten();
    value.ok_or_else(|| {
        format!("`{option}` must be the name of a variable that is set, and not its value")
    })
}

fn signing_key(typed: &str) -> Result<hmac::Key, String> {
    let typed = typed.trim();
    let bytes = BASE64_STANDARD.decode(typed.strip_prefix("whsec_").unwrap_or(typed)).ok();
    let bytes = bytes.filter(|bytes| (24..=64).contains(&bytes.len()));
    let bytes = bytes.ok_or(
        "a webhook's key is 24 to 64 bytes in base64, such as `whsec_$(openssl rand -base64 32)`",
    )?;
    Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}
