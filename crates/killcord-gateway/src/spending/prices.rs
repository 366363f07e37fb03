//! Models' prices, from a file in the format of pydantic's genai-prices.

use killcord_net::linux;
use killcord_proto::base::text;
use parking_lot::Mutex;
use regex_lite::Regex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::collections::HashMap;

use super::usage::Usage;

/// For a model that the file lacks. It is meant to be dear, so that the bound errs on the safe side.
const UNKNOWN_INPUT: f64 = 15.0;
const UNKNOWN_OUTPUT: f64 = 75.0;
const REMEMBERED_MODELS: usize = 1000;
const NAME_BYTES: usize = 200;

#[derive(Default)]
pub struct Prices {
    providers: Vec<Provider>,
    /// By upstream and model.
    found: Mutex<HashMap<(String, String), Option<Position>>>,
}

/// Of a provider, and of one of its models.
type Position = (usize, usize);

#[derive(Deserialize)]
struct Provider {
    id: String,
    api_pattern: Option<Pattern>,
    model_match: Option<Clause>,
    fallback_model_providers: Option<Vec<String>>,
    models: Vec<Model>,
}

#[derive(Deserialize)]
struct Model {
    r#match: Clause,
    prices: Schedule,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Clause {
    Equals(String),
    StartsWith(String),
    EndsWith(String),
    Contains(String),
    Regex(Pattern),
    Or(Vec<Clause>),
    And(Vec<Clause>),
}

/// One that needs look-around matches nothing.
#[derive(Deserialize)]
#[serde(from = "String")]
struct Pattern(Option<Regex>);

impl From<String> for Pattern {
    fn from(text: String) -> Self {
        Self(Regex::new(&text).ok())
    }
}

impl Clause {
    /// `name` is in lower case.
    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Equals(text) => name == text.trim().to_lowercase(),
            Self::StartsWith(text) => name.starts_with(&text.trim().to_lowercase()),
            Self::EndsWith(text) => name.ends_with(&text.trim().to_lowercase()),
            Self::Contains(text) => name.contains(&text.trim().to_lowercase()),
            Self::Regex(Pattern(regex)) => regex.as_ref().is_some_and(|it| it.is_match(name)),
            Self::Or(clauses) => clauses.iter().any(|it| it.matches(name)),
            Self::And(clauses) => clauses.iter().all(|it| it.matches(name)),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "prices of zero or more, or a list of them with constraints")]
enum Schedule {
    Changing(Vec<Conditional>),
    Fixed(Box<Rates>),
}

#[derive(Deserialize)]
struct Conditional {
    constraint: Option<Constraint>,
    prices: Rates,
}

/// In UTC, and written so that they compare as text.
#[derive(Deserialize)]
struct Constraint {
    start_date: Option<String>,
    start_time: Option<String>,
    end_time: Option<String>,
}

impl Schedule {
    /// `now` is in RFC 3339.
    fn at(&self, now: &str) -> Option<&Rates> {
        let time = &format!("{}Z", &now[11..19]);
        let holds = |Constraint { start_date, start_time, end_time }: &Constraint| {
            let hours = start_time.as_ref().zip(end_time.as_ref());
            start_date.as_deref().is_none_or(|start| start <= now)
                && hours.is_none_or(|(start, end)| {
                    if start <= end {
                        start <= time && time < end
                    } else {
                        start <= time || time < end
                    }
                })
        };
        match self {
            Self::Fixed(rates) => Some(rates),
            Self::Changing(all) => all
                .iter()
                .rfind(|it| it.constraint.as_ref().is_none_or(holds))
                .or(all.first())
                .map(|it| &it.prices),
        }
    }
}

/// In dollars for a million tokens, or for a thousand requests.
#[derive(Default, Deserialize)]
struct Rates {
    input_mtok: Option<Rate>,
    output_mtok: Option<Rate>,
    cache_read_mtok: Option<Rate>,
    cache_write_mtok: Option<Rate>,
    cache_write_1h_mtok: Option<Rate>,
    requests_kcount: Option<Rate>,
    /// For audio, images and tools, or else misspelt.
    #[serde(flatten)]
    others: HashMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Rate {
    Flat(Price),
    /// The tier that the whole input reaches applies to every token.
    Tiered {
        base: Price,
        tiers: Vec<Tier>,
    },
}

#[derive(Deserialize)]
struct Tier {
    start: u64,
    price: Price,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
struct Price(f64);

impl TryFrom<f64> for Price {
    type Error = &'static str;

    fn try_from(price: f64) -> Result<Self, Self::Error> {
        if price >= 0.0 { Ok(Self(price)) } else { Err("a price is below zero") }
    }
}

impl Rates {
    /// A price that is left out is zero, unless another key may have been meant for it.
    fn is_doubtful(&self) -> bool {
        !self.others.is_empty() && (self.input_mtok.is_none() || self.output_mtok.is_none())
    }

    fn cost(&self, usage: &Usage, is_doubtful: bool) -> f64 {
        let missing = |unknown: f64| if is_doubtful { unknown } else { 0.0 };
        let rate = |rate: &Option<Rate>| {
            rate.as_ref().map(|rate| match rate {
                Rate::Flat(price) => price.0,
                Rate::Tiered { base, tiers } => {
                    let reached = tiers.iter().filter(|tier| usage.all_input() > tier.start);
                    reached.max_by_key(|tier| tier.start).map_or(base.0, |tier| tier.price.0)
                }
            })
        };
        let input = rate(&self.input_mtok).unwrap_or(missing(UNKNOWN_INPUT));
        let write = rate(&self.cache_write_mtok).unwrap_or(input);
        let parts = [
            (usage.input, input),
            (usage.cache_read, rate(&self.cache_read_mtok).unwrap_or(input)),
            (usage.cache_write, write),
            (usage.cache_write_1h, rate(&self.cache_write_1h_mtok).unwrap_or(write)),
            (usage.output, rate(&self.output_mtok).unwrap_or(missing(UNKNOWN_OUTPUT))),
        ];
        let tokens: f64 = parts.into_iter().map(|(tokens, rate)| tokens as f64 * rate / 1e6).sum();
        tokens + rate(&self.requests_kcount).unwrap_or(0.0) / 1e3
    }
}

impl Prices {
    pub fn parse(text: &str) -> Result<Self, String> {
        let providers =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
                format!("it is not a list of providers, as genai-prices publishes: {error}")
            })?;
        Ok(Self { providers, found: Mutex::default() })
    }

    /// By the first of the model's `names` that the file has.
    pub(super) fn cost<'a>(
        &self,
        origin: &str,
        mut names: impl Iterator<Item = &'a str>,
        usage: &Usage,
    ) -> f64 {
        if usage.tokens() == 0 {
            return 0.0;
        }
        match names.find_map(|name| self.rates(self.find(origin, name)?)) {
            Some(rates) => rates.cost(usage, rates.is_doubtful()),
            None => Rates::default().cost(usage, true),
        }
    }

    fn rates(&self, (provider, model): Position) -> Option<&Rates> {
        self.providers[provider].models[model].prices.at(&linux::now().wall.to_string())
    }

    fn find(&self, origin: &str, name: &str) -> Option<Position> {
        let key = (origin.to_owned(), text::cut(name, NAME_BYTES).to_lowercase());
        if let Some(known) = self.found.lock().get(&key) {
            return *known;
        }
        let position = self.search(origin, &key.1);
        if position.and_then(|it| self.rates(it)).is_none_or(Rates::is_doubtful) {
            tracing::warn!(model = %text::Plain(&key.1), "--prices lacks input_mtok or output_mtok for this model; a budget in usd takes them to be $15 and $75");
        }
        let mut found = self.found.lock();
        if found.len() == REMEMBERED_MODELS {
            found.clear();
        }
        *found.entry(key).or_insert(position)
    }

    /// The upstream's own provider comes first, then those that it resells, then the model's maker,
    /// and then any.
    fn search(&self, origin: &str, name: &str) -> Option<Position> {
        let own = self.providers.iter().find(
            |it| matches!(&it.api_pattern, Some(Pattern(Some(regex))) if regex.is_match(origin)),
        );
        let rank = |provider: &Provider| {
            [
                own.is_some_and(|own| own.id == provider.id),
                own.is_some_and(|own| {
                    own.fallback_model_providers.iter().flatten().any(|id| *id == provider.id)
                }),
                provider.model_match.as_ref().is_some_and(|it| it.matches(name)),
            ]
        };
        let offers = self.providers.iter().enumerate().filter_map(|(place, provider)| {
            Some((
                rank(provider),
                (place, provider.models.iter().position(|it| it.r#match.matches(name))?),
            ))
        });
        offers.rev().max_by_key(|(rank, _)| *rank).map(|(_, position)| position)
    }
}
