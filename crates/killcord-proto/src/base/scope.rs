//! Scopes: the paths that workers carry and stops cover.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::base::limits;
use crate::base::text::Plain;

/// How the root is written in output, on the wire and in the store. Nobody can type it as a scope,
/// so no unset variable or stray glob stops everything.
const ROOT: &str = "*";
const WORKERS: &str = "@worker/";
const PUNCTUATION: &str = "-_.:@=+|~%";

/// A path such as `prod/billing/agent-7`, in lower case.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, schemars::JsonSchema)]
pub struct Scope(Arc<str>);

/// Why some text is not a scope.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ScopeError {
    #[error("the scope is empty; is a variable unset?")]
    Empty,
    #[error(
        "the scope `{}` has an empty segment; is a variable unset? To mean all of `{}`, write that",
        Plain(.typed), Plain(.tidied)
    )]
    EmptySegment { typed: String, tidied: String },
    #[error("a scope takes no `*`; write `{}`, which covers everything beneath it", Plain(.parent))]
    Wildcard { parent: String },
    #[error("`*` is not a scope; to mean everything, use `--all` (over HTTP, `\"all\": true`)")]
    Everything,
    #[error(
        "the scope `{}` holds {character:?}; a segment holds only ASCII letters, digits and {PUNCTUATION}{}",
        Plain(.typed),
        if *.character == ' ' { ". Write a space in a name as %20" } else { "" }
    )]
    Character { typed: String, character: char },
    #[error("the scope is {bytes} bytes long, and the limit is {}", limits::SCOPE_BYTES)]
    TooLong { bytes: usize },
    #[error("the scope has {depth} segments, and the limit is {}", limits::SCOPE_DEPTH)]
    TooDeep { depth: usize },
}

impl Scope {
    /// The scope that covers all others.
    pub fn root() -> Self {
        Self(ROOT.into())
    }

    /// Reads a scope as people type it. Never gives the root.
    pub fn parse(text: &str) -> Result<Self, ScopeError> {
        let typed = text.trim();
        if typed.len() > limits::SCOPE_BYTES {
            return Err(ScopeError::TooLong { bytes: typed.len() });
        }
        let segments = || typed.split('/');
        if segments().all(str::is_empty) {
            return Err(ScopeError::Empty);
        }
        if segments().any(str::is_empty) {
            let tidied = segments().filter(|s| !s.is_empty()).collect::<Vec<_>>().join("/");
            return Err(ScopeError::EmptySegment { typed: typed.into(), tidied });
        }
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '/' || PUNCTUATION.contains(c);
        if let Some(character) = typed.chars().find(|&c| !allowed(c)) {
            return Err(match typed.trim_end_matches(['*', '/']) {
                "" => ScopeError::Everything,
                parent if parent.chars().all(allowed) && typed[parent.len()..].starts_with('/') => {
                    ScopeError::Wildcard { parent: parent.into() }
                }
                _ => ScopeError::Character { typed: typed.into(), character },
            });
        }
        match segments().count() {
            depth if depth > limits::SCOPE_DEPTH => Err(ScopeError::TooDeep { depth }),
            _ => Ok(Self(typed.to_ascii_lowercase().into())),
        }
    }

    /// Percent-encodes any id so that it can be one segment of a scope.
    ///
    /// Letter case is folded, as in every scope: ids that differ only in case share a segment.
    pub fn encode_segment(id: &str) -> String {
        const ENCODED: &AsciiSet = &NON_ALPHANUMERIC
            .remove(b'-')
            .remove(b'_')
            .remove(b'.')
            .remove(b':')
            .remove(b'@')
            .remove(b'=')
            .remove(b'+')
            .remove(b'|')
            .remove(b'~');
        utf8_percent_encode(id, ENCODED).to_string().to_ascii_lowercase()
    }

    /// Where the stops and pauses on workers of this name are filed.
    #[doc(hidden)]
    pub fn of_worker(name: &str) -> Self {
        Self(format!("{WORKERS}{}", Self::encode_segment(name)).into())
    }

    pub(crate) fn is_of_a_worker(&self) -> bool {
        self.0.starts_with(WORKERS)
    }

    /// The path, or `*` for the root.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_root(&self) -> bool {
        self.as_str() == ROOT
    }

    /// For one of those that [`Scope::covering`] has given.
    pub(crate) fn known(text: &str) -> Self {
        Self(text.into())
    }

    /// [`Scope::parse`], but `*` is the root. For text that Killcord wrote, and for reading.
    pub(crate) fn parse_shown(text: &str) -> Result<Self, ScopeError> {
        if text == ROOT { Ok(Self::root()) } else { Self::parse(text) }
    }

    /// Whether `other` is this scope or lies beneath it.
    pub fn covers(&self, other: &Self) -> bool {
        let rest = other.0.strip_prefix(self.as_str());
        self.is_root() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    /// The child of this scope that `other` is, or lies beneath.
    pub(crate) fn child_toward<'a>(&self, other: &'a Self) -> Option<&'a str> {
        let rest = other.0.strip_prefix(self.as_str())?.strip_prefix('/')?;
        let beyond = rest.bytes().position(|byte| byte == b'/').map_or(0, |end| rest.len() - end);
        Some(&other.0[..other.0.len() - beyond])
    }

    /// Whether either of the two covers the other.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.covers(other) || other.covers(self)
    }

    /// Every scope that covers this one, from the root down to itself, without allocating.
    pub(crate) fn covering(&self) -> impl Iterator<Item = &str> {
        let parents = self.0.match_indices('/').map(|(end, _)| &self.0[..end]);
        (!self.is_root()).then_some(ROOT).into_iter().chain(parents).chain([self.as_str()])
    }
}

/// Reads a list of scopes as people type them, sorted and without repeats.
pub fn parse_list<T: AsRef<str>>(texts: &[T]) -> Result<Vec<Scope>, ScopeError> {
    let mut scopes =
        texts.iter().map(|text| Scope::parse(text.as_ref())).collect::<Result<Vec<_>, _>>()?;
    scopes.sort();
    scopes.dedup();
    Ok(scopes)
}

pub fn list(scopes: &[Scope]) -> String {
    scopes.iter().map(Scope::as_str).collect::<Vec<_>>().join(", ")
}

/// The few of `known` that are most like `typed`, the likest first.
pub(crate) fn nearest<'a>(typed: &Scope, known: impl Iterator<Item = &'a Scope>) -> Vec<Scope> {
    let mut ranked: Vec<_> = known
        .filter(|it| *it != typed)
        .map(|it| (distance(typed.as_str(), it.as_str()), it))
        .collect();
    ranked.sort();
    ranked.dedup();
    ranked.into_iter().take(limits::NEAR_SCOPES).map(|(_, scope)| scope.clone()).collect()
}

/// How much differs between the two ends that they share. It takes one pass, since it runs over
/// the whole fleet, and ranks a single slip as an edit distance would.
pub fn distance(typed: &str, known: &str) -> usize {
    if known.strip_suffix(typed).is_some_and(|parents| parents.ends_with('/')) {
        return 0;
    }
    let (a, b) = (typed.as_bytes(), known.as_bytes());
    let start = a.iter().zip(b).take_while(|(x, y)| x == y).count();
    let end =
        a[start..].iter().rev().zip(b[start..].iter().rev()).take_while(|(x, y)| x == y).count();
    a.len().max(b.len()) - start - end
}

impl Borrow<str> for Scope {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl FromStr for Scope {
    type Err = ScopeError;

    fn from_str(text: &str) -> Result<Self, ScopeError> {
        Self::parse(text)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for Scope {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for Scope {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::parse_shown(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
