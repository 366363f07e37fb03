//! The tokens that OpenAI, Anthropic, Gemini and Bedrock report, in a reply or along a stream.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// Each token is in one of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Usage {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub cache_write_1h: u64,
    pub output: u64,
}

impl Usage {
    pub fn all_input(&self) -> u64 {
        [self.cache_read, self.cache_write, self.cache_write_1h]
            .into_iter()
            .fold(self.input, u64::saturating_add)
    }

    pub fn tokens(&self) -> u64 {
        self.all_input().saturating_add(self.output)
    }

    /// No two of the services use one name for different things, so one reading serves them all.
    fn of(reported: &Map<String, Value>) -> Self {
        // `Value::pointer` would allocate for each step of each of these paths.
        let figure = |path: &&str| match path.bytes().position(|byte| byte == b'/') {
            Some(slash) => reported.get(&path[..slash])?.get(&path[slash + 1..])?.as_u64(),
            None => reported.get(*path)?.as_u64(),
        };
        let sum = |paths: &[&str]| paths.iter().filter_map(figure).fold(0, u64::saturating_add);
        let either = |paths: [&str; 2]| sum(&paths[..1]).max(sum(&paths[1..]));
        // OpenAI and Gemini count cached tokens inside the input, and Anthropic beside it.
        let read_inside =
            either(["prompt_tokens_details/cached_tokens", "input_tokens_details/cached_tokens"])
                .max(either(["cachedContentTokenCount", "total_cached_tokens"]));
        let written_inside = either([
            "prompt_tokens_details/cache_write_tokens",
            "input_tokens_details/cache_write_tokens",
        ]);
        let input = either(["prompt_tokens", "input_tokens"])
            .max(sum(&["promptTokenCount", "toolUsePromptTokenCount"]))
            .max(sum(&["total_input_tokens", "total_tool_use_tokens"]))
            .max(either(["inputTokens", "inputTokenCount"]));
        let cache_write_1h = sum(&["cache_creation/ephemeral_1h_input_tokens"]);
        // Some services that speak OpenAI's language leave reasoning out of all but the total.
        let beyond_prompt =
            if input > 0 { sum(&["total_tokens"]).saturating_sub(input) } else { 0 };
        Self {
            input: input.saturating_sub(read_inside).saturating_sub(written_inside),
            cache_read: read_inside
                .max(either(["cache_read_input_tokens", "cacheReadInputTokens"])),
            cache_write: written_inside.max(
                either(["cache_creation_input_tokens", "cacheWriteInputTokens"])
                    .saturating_sub(cache_write_1h),
            ),
            cache_write_1h,
            output: either(["completion_tokens", "output_tokens"])
                .max(sum(&["candidatesTokenCount", "thoughtsTokenCount"]))
                .max(either(["outputTokens", "outputTokenCount"]))
                .max(sum(&["total_output_tokens", "total_thought_tokens"]))
                .max(beyond_prompt),
        }
    }
}

/// A whole reply, or one event.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Piece<'a> {
    #[serde(borrow, alias = "modelVersion")]
    model: Option<&'a str>,
    #[serde(alias = "usageMetadata")]
    usage: Option<Map<String, Value>>,
    #[serde(rename = "amazon-bedrock-invocationMetrics")]
    metrics: Option<Map<String, Value>>,
    #[serde(alias = "event_type")]
    r#type: Option<&'a str>,
    /// Anthropic's first event, OpenAI's Responses and Gemini's Interactions wrap a reply in one of these.
    message: Option<&'a RawValue>,
    #[serde(alias = "interaction")]
    response: Option<&'a RawValue>,
    error: Option<IgnoredAny>,
    delta: Option<Value>,
    choices: Option<Vec<Choice>>,
    candidates: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    #[serde(alias = "text")]
    delta: Option<Value>,
}

/// The bytes of what the model wrote, without the labels around it.
fn written_bytes(delta: &Value) -> usize {
    const LABELS: [&str; 8] = [
        "type",
        "role",
        "id",
        "signature",
        "thoughtSignature",
        "stop_reason",
        "finishReason",
        "data",
    ];
    match delta {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(written_bytes).sum(),
        Value::Object(fields) => fields
            .iter()
            .filter(|(name, _)| !LABELS.contains(&name.as_str()))
            .map(|(_, it)| written_bytes(it))
            .sum(),
        _ => 0,
    }
}

/// What a reply has said so far.
#[derive(Default)]
pub(super) struct Reading {
    reported: Map<String, Value>,
    pub usage: Option<Usage>,
    /// A caller may hang up after the last event, and before the stream's end.
    pub is_final: bool,
    /// An event has reported an error.
    pub has_failed: bool,
    pub model: Option<String>,
    /// An estimate of the output that has passed.
    pub seen: u64,
}

impl Reading {
    /// Returns whether it was an event of OpenAI's that holds nothing but usage.
    pub fn take(&mut self, json: &[u8]) -> bool {
        const BYTES_PER_TOKEN: usize = 4;
        let Ok(piece) = serde_json::from_slice::<Piece>(json) else { return false };
        for inner in piece.message.into_iter().chain(piece.response) {
            let Piece { model, usage, .. } = serde_json::from_str(inner.get()).unwrap_or_default();
            self.note(model, usage);
        }
        let deltas = piece.choices.iter().flatten().flat_map(|choice| &choice.delta);
        let deltas = deltas.chain(&piece.delta).chain(&piece.candidates);
        self.seen +=
            deltas.map(|it| written_bytes(it).div_ceil(BYTES_PER_TOKEN) as u64).sum::<u64>();
        self.has_failed |=
            piece.error.is_some() || matches!(piece.r#type, Some("error" | "response.failed"));
        let is_only_usage = piece.usage.is_some() && piece.choices.is_some_and(|it| it.is_empty());
        self.is_final |= is_only_usage
            || matches!(
                piece.r#type,
                Some(
                    "message_delta"
                        | "response.completed"
                        | "response.incomplete"
                        | "interaction.completed"
                )
            );
        self.note(piece.model, piece.usage);
        self.note(None, piece.metrics);
        is_only_usage
    }

    /// Bedrock's `InvokeModel` wraps each of the model's own events in Base64.
    pub fn take_aws(&mut self, payload: &[u8]) {
        let outer: Value = serde_json::from_slice(payload).unwrap_or_default();
        let inner = outer["bytes"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok());
        self.take(inner.as_deref().unwrap_or(payload));
        self.is_final |= outer["usage"].is_object();
    }

    /// Where `InvokeModel` reports for a reply that is not streamed.
    pub fn take_headers(&mut self, headers: &HeaderMap) {
        const HEADERS: [(&str, &str); 2] = [
            ("x-amzn-bedrock-input-token-count", "inputTokens"),
            ("x-amzn-bedrock-output-token-count", "outputTokens"),
        ];
        let counts = Map::from_iter(HEADERS.into_iter().filter_map(|(header, name)| {
            Some((name.into(), headers.get(header)?.to_str().ok()?.parse::<u64>().ok()?.into()))
        }));
        self.note(None, Some(counts).filter(|counts| !counts.is_empty()));
    }

    /// Gemini streams a list, unless it is asked for events.
    pub fn take_whole(&mut self, json: &[u8]) {
        if !json.trim_ascii_start().starts_with(b"[") {
            self.take(json);
            return;
        }
        let pieces: Vec<&RawValue> = serde_json::from_slice(json).unwrap_or_default();
        pieces.iter().for_each(|piece| _ = self.take(piece.get().as_bytes()));
    }

    /// Figures are cumulative, so each takes the place of the last that had its name.
    fn note(&mut self, model: Option<&str>, usage: Option<Map<String, Value>>) {
        if self.model.is_none() {
            self.model = model.filter(|name| !name.is_empty()).map(String::from);
        }
        if let Some(usage) = usage {
            self.reported.extend(usage.into_iter().filter(|(_, figure)| !figure.is_null()));
            let usage = Usage::of(&self.reported);
            self.usage = Some(usage).filter(|usage| usage.tokens() > 0);
        }
    }
}
