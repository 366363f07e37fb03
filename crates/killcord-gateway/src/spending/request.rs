//! What a request says of its model, and of the most that it can cost.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header;
use http::request::Parts;
use killcord_proto::base::budget::Spend;
use memchr::memmem::{self, Finder};
use percent_encoding::percent_decode_str;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::usage::Usage;
use super::{Prices, in_both_units};
use crate::route::Route;

const GENERATING: [&str; 6] = [
    "/completions",
    "/interactions",
    "/responses",
    "/messages",
    ":generateContent",
    ":streamGenerateContent",
];
const BEDROCKS: [&str; 4] =
    ["converse", "converse-stream", "invoke", "invoke-with-response-stream"];
/// Reserved for the reply to a request that sets no limit of its own.
const DEFAULT_OUTPUT: u64 = 4096;
const BYTES_PER_TOKEN: usize = 3;
/// A longer run with no space is an image or a file, whose tokens do not follow from its size.
const LONGEST_WORD: usize = 4096;
/// Keeps a long body from being parsed into a tree.
const LONGEST_OPTION: usize = 64 << 10;

type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub(crate) struct ModelCall {
    model: Option<String>,
    /// It asks a model to write, and so costs something even if its reply does not say what.
    pub(super) generates: bool,
    pub(super) streams: bool,
    pub(super) most: Usage,
    /// The gateway has asked for a stream's usage, and the caller has not.
    pub(super) has_added_usage: bool,
    origin: String,
    prices: Arc<Prices>,
}

fn option(fields: &Fields, name: &str) -> Value {
    let text = fields.get(name).map(|raw| raw.get()).filter(|text| text.len() <= LONGEST_OPTION);
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl ModelCall {
    /// Gives none if the request is no call to a model. Also returns the body to send.
    pub fn read(
        head: &mut Parts,
        body: Bytes,
        route: &Route,
        prices: &Arc<Prices>,
    ) -> (Option<Self>, Bytes) {
        let (fields, path) =
            (serde_json::from_slice::<Fields>(&body).unwrap_or_default(), head.uri.path());
        // Gemini has it in the path.
        let in_path = || Some(path.rsplit_once("/models/")?.1.split_once(':')?.0.to_owned());
        let bedrocks = bedrocks_model(path);
        let generates = bedrocks.is_some()
            || GENERATING.iter().any(|end| path.trim_end_matches('/').ends_with(end));
        let model =
            option(&fields, "model").as_str().map(String::from).or_else(in_path).or(bedrocks);
        if model.is_none() && !generates {
            return (None, body);
        }
        let streams = option(&fields, "stream") == true || path.ends_with(":streamGenerateContent");
        let most =
            Usage { output: if generates { most_output(&fields) } else { 0 }, ..most_input(&body) };

        let with_usage = path.ends_with("/completions").then(|| asking_for_usage(fields)).flatten();
        let has_added_usage = with_usage.is_some();
        let body = with_usage.map_or(body.clone(), Bytes::from);
        head.headers.insert(header::CONTENT_LENGTH, body.len().into());
        let (origin, prices) = (route.origin(), prices.clone());
        (Some(Self { model, generates, streams, most, has_added_usage, origin, prices }), body)
    }

    pub fn estimates(&self) -> [Spend; 2] {
        in_both_units(self.most.tokens(), self.cost(None, &self.most), Spend::estimate)
    }

    /// The reply's own word for its model comes first, since a request's may be an alias.
    pub(super) fn cost(&self, replied_as: Option<&str>, usage: &Usage) -> f64 {
        self.prices.cost(&self.origin, replied_as.into_iter().chain(self.model.as_deref()), usage)
    }
}

fn bedrocks_model(path: &str) -> Option<String> {
    let (model, call) = path.split_once("/model/")?.1.rsplit_once('/')?;
    BEDROCKS.contains(&call).then(|| percent_decode_str(model).decode_utf8_lossy().into())
}

/// Input that may be written to a cache is reserved at that price, which is higher.
fn most_input(body: &[u8]) -> Usage {
    let words = body.split(|byte| matches!(byte, b' ' | b'"'));
    let bytes: usize = match body.len() {
        short @ ..=LONGEST_WORD => short + 1,
        _ => words.map(|word| word.len().min(LONGEST_WORD) + 1).sum(),
    };
    let (tokens, has) = (bytes.div_ceil(BYTES_PER_TOKEN) as u64, |text: &str| {
        memmem::find(body, text.as_bytes()).is_some()
    });
    // Most requests ask for no cache, and one search shows that.
    static CACHE: LazyLock<Finder> = LazyLock::new(|| Finder::new("\"cache"));
    match CACHE.find(body).is_some() && (has("\"cache_control\"") || has("\"cachePoint\"")) {
        true if has("\"1h\"") => Usage { cache_write_1h: tokens, ..Usage::default() },
        true => Usage { cache_write: tokens, ..Usage::default() },
        false => Usage { input: tokens, ..Usage::default() },
    }
}

fn most_output(fields: &Fields) -> u64 {
    let (gemini, bedrock) = (option(fields, "generationConfig"), option(fields, "inferenceConfig"));
    let limits = ["max_tokens", "max_completion_tokens", "max_output_tokens"]
        .map(|name| option(fields, name));
    let limit = limits
        .iter()
        .chain([&gemini["maxOutputTokens"], &bedrock["maxTokens"]])
        .filter_map(Value::as_u64)
        .max();
    let counts = [&option(fields, "n"), &option(fields, "best_of"), &gemini["candidateCount"]];
    let choices = counts.into_iter().filter_map(Value::as_u64).fold(1, u64::max);
    // A list of numbers is one prompt, in tokens.
    let prompts = fields
        .get("prompt")
        .filter(|raw| raw.get().contains('"') || raw.get().matches('[').count() > 1);
    let prompts = prompts.and_then(|raw| serde_json::from_str::<Vec<IgnoredAny>>(raw.get()).ok());
    let replies = choices.saturating_mul(prompts.map_or(1, |all| all.len() as u64));
    limit.unwrap_or(DEFAULT_OUTPUT).saturating_mul(replies)
}

/// OpenAI's chat streams report their usage only if they are asked to.
fn asking_for_usage(fields: Fields) -> Option<Vec<u8>> {
    let mut options: Map<_, _> =
        option(&fields, "stream_options").as_object().cloned().unwrap_or_default();
    if option(&fields, "stream") != true
        || options.insert("include_usage".into(), true.into()) == Some(true.into())
    {
        return None;
    }
    let options = serde_json::value::to_raw_value(&options).ok()?;
    let mut fields: Fields = fields;
    fields.insert("stream_options".into(), &options);
    serde_json::to_vec(&fields).ok()
}
