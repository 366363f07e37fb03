//! The file of routes. Each value is checked as it is read, so that an error names its line.

use std::path::{Path, PathBuf};
use std::time::Duration;

use http::{HeaderName, Method, Uri};
use killcord::Scope;
use killcord_net::settings::{self, Secret};
use killcord_proto::base::text::at_line;
use killcord_proto::base::time::parse_duration;
use serde::Deserialize;
use toml::Spanned;

use crate::Route;

const MOST_ROUTES: usize = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    listen: Option<String>,
    #[serde(default)]
    route: Vec<Spanned<RouteOptions>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RouteOptions {
    #[serde(default)]
    pub(crate) path: Prefix,
    pub(crate) upstream: Upstream,
    pub(crate) key_env: Option<Key>,
    pub(crate) key_file: Option<KeyFile>,
    pub(crate) key_header: Option<Header>,
    pub(crate) scope: Option<TypedScope>,
    #[serde(default)]
    pub(crate) caller_scopes: Vec<TypedScope>,
    #[serde(default)]
    pub(crate) cleanup: Vec<Cleanup>,
    #[serde(default)]
    pub(crate) show_reason: bool,
    #[serde(default)]
    pub(crate) cut_when_held: bool,
    pub(crate) wait: Option<Span>,
    pub(crate) timeout: Option<Span>,
    pub(crate) mcp: Option<bool>,
    #[serde(default)]
    pub(crate) http2: bool,
    pub(crate) ca_file: Option<PathBuf>,
}

/// Declares a value that is written as a string, and how it is read.
macro_rules! from_text {
    ($(#[$doc:meta])* $name:ident($inner:ty), |$text:ident| $read:expr) => {
        $(#[$doc])*
        #[derive(Deserialize)]
        #[serde(try_from = "String")]
        pub(crate) struct $name(pub $inner);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(typed: String) -> Result<Self, String> {
                let $text = typed.trim();
                $read.map(Self)
            }
        }
    };
}

from_text!(TypedScope(Scope), |text| Scope::parse(text).map_err(|error| error.to_string()));
from_text!(Span(Duration), |text| parse_duration(text));
from_text!(Header(HeaderName), |text| text
    .parse()
    .map_err(|_| "this is not a header's name".into()));
from_text!(
    #[derive(Default)]
    Prefix(String),
    |text| path(text.trim_end_matches('/'))
);
from_text!(Upstream(Uri), |text| upstream(text));
from_text!(Key(Secret), |text| key(text));
from_text!(KeyFile((Secret, PathBuf)), |text| key_file(text));
from_text!(
    /// A method, and a path in which `*` stands for one segment, or for the part before its `:`.
    Cleanup((Method, String)), |text| cleanup(text)
);

fn path(text: &str) -> Result<String, String> {
    let plain = text.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#%".contains(&byte));
    if plain && (text.is_empty() || text.starts_with('/')) {
        Ok(text.into())
    } else {
        Err(format!("{text:?} is not a path such as /openai"))
    }
}

fn upstream(text: &str) -> Result<Uri, String> {
    if text.contains(['@', '?', '#']) {
        return Err(
            "an upstream's URL takes no user, password or query; a key goes in a variable".into()
        );
    }
    let usable = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.authority().is_some_and(|at| {
                !at.host().is_empty() && (at.port_u16().is_some() || at.as_str() == at.host())
            })
    };
    text.parse()
        .ok()
        .filter(usable)
        .ok_or_else(|| format!("{text:?} is not a URL such as https://api.openai.com"))
}

fn key(variable: &str) -> Result<Secret, String> {
    // It is not repeated unless it looks like a name, since it may be the key itself.
    if variable.is_empty()
        || !variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    {
        return Err(
            "give the name of the variable that holds the key, such as OPENAI_API_KEY".into()
        );
    }
    let shown = if variable.len() <= 24 || variable == variable.to_ascii_uppercase() {
        variable
    } else {
        "that name"
    };
    let value = settings::variable(variable)
        .map_err(|error| error.to_string())?
        .ok_or_else(|| format!("no variable is set under {shown}"))?;
    Secret::parse(&value, variable).map_err(|error| error.to_string())
}

fn key_file(path: &str) -> Result<(Secret, PathBuf), String> {
    // It is not repeated unless it is there, since it may be the key itself.
    if !Path::new(path).exists() {
        return Err(
            "the key's file is not there; give its path, such as /run/secrets/openai".into()
        );
    }
    Ok((Secret::read(path.as_ref()).map_err(|error| error.to_string())?, path.into()))
}

fn cleanup(text: &str) -> Result<(Method, String), String> {
    let wrong = || format!("{text:?} is not a call such as \"POST /v1/batches/*/cancel\"");
    let (method, pattern) = text.split_once(char::is_whitespace).ok_or_else(wrong)?;
    let whole_segments = pattern.split('/').all(|segment| {
        segment == "*" || !segment.strip_prefix("*:").unwrap_or(segment).contains('*')
    });
    method
        .to_ascii_uppercase()
        .parse()
        .ok()
        .zip(path(pattern.trim()).ok().filter(|_| whole_segments))
        .ok_or_else(wrong)
}

/// The one route that the command line's flags describe.
pub fn single(
    upstream: &str,
    key_env: Option<&str>,
    key_file: Option<&str>,
    mcp: bool,
) -> Result<Route, String> {
    let mut table = toml::Table::from_iter([("upstream".into(), upstream.into())]);
    table.extend(key_env.map(|variable| ("key_env".into(), variable.into())));
    table.extend(key_file.map(|path| ("key_file".into(), path.into())));
    table.extend(mcp.then(|| ("mcp".into(), true.into())));
    Route::new(table.try_into().map_err(|error: toml::de::Error| error.message().to_owned())?)
}

/// Gives the address to listen on, if the file has one, and the routes.
pub fn parse(text: &str) -> Result<(Option<String>, Vec<Route>), String> {
    // The parser's own report quotes the line, which may hold a key pasted by mistake.
    let at = |offset: usize, why: &str| at_line(text, offset, why);
    let file: File = toml::from_str(text)
        .map_err(|error| at(error.span().map_or(0, |span| span.start), error.message()))?;
    if !(1..=MOST_ROUTES).contains(&file.route.len()) {
        return Err(format!("it needs from 1 to {MOST_ROUTES} [[route]] tables"));
    }
    let mut routes: Vec<Route> = Vec::new();
    for options in file.route {
        let start = options.span().start;
        let route = Route::new(options.into_inner()).map_err(|why| at(start, &why))?;
        if routes.iter().any(|other| other.prefix == route.prefix) {
            return Err(at(start, "an earlier route has the same `path`"));
        }
        routes.push(route);
    }
    Ok((file.listen, routes))
}
