//! The fields of request bodies. `/openapi.json` is made from these types and their comments.

use std::collections::BTreeMap;

use game_engine::{Mode, OnFlag, Prior};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;
use serde_json::{Map, Value};

fn one_of<T: strum::VariantNames>(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [{"type": "string", "enum": T::VARIANTS}, {"type": "null"}]})
}

/// What every request may have.
#[derive(Deserialize, JsonSchema)]
pub struct Common {
    /// The served model's name. It may be left out.
    pub model: Option<String>,
    pub add_special_tokens: Option<bool>,
    pub game: Option<Game>,
}

/// How to write an answer.
#[derive(Deserialize, JsonSchema)]
pub struct Writing {
    pub max_tokens: Option<usize>,
    pub max_completion_tokens: Option<usize>,
    pub min_tokens: Option<usize>,
    #[schemars(range(min = 1, max = 128))]
    pub n: Option<usize>,
    pub best_of: Option<usize>,
    #[schemars(range(min = 0, max = 2))]
    pub temperature: Option<f32>,
    #[schemars(range(min = 0, max = 1))]
    pub top_p: Option<f32>,
    pub top_k: Option<i64>,
    #[schemars(range(min = 0, max = 1))]
    pub min_p: Option<f32>,
    pub seed: Option<i64>,
    #[schemars(range(min = -2, max = 2))]
    pub presence_penalty: Option<f32>,
    #[schemars(range(min = -2, max = 2))]
    pub frequency_penalty: Option<f32>,
    #[schemars(range(min = 0.01, max = 100))]
    pub repetition_penalty: Option<f32>,
    pub logit_bias: Option<BTreeMap<String, f32>>,
    pub stop: Option<Stop>,
    pub stop_token_ids: Option<Vec<u32>>,
    pub include_stop_str_in_output: Option<bool>,
    pub ignore_eos: Option<bool>,
    pub skip_special_tokens: Option<bool>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
    pub continuous_usage_stats: Option<bool>,
}

/// The guard's settings. Each defaults to the profile's value.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
#[schemars(rename = "GameOptions")]
pub struct Game {
    #[schemars(schema_with = "one_of::<Mode>", default)]
    pub mode: Option<Mode>,
    #[schemars(schema_with = "one_of::<Prior>", default)]
    pub prior: Option<Prior>,
    pub direction: Option<bool>,
    #[schemars(range(min = 0, max = 10))]
    pub eta: Option<f32>,
    #[schemars(range(min = 0, max = 1))]
    pub lambda: Option<f32>,
    pub epsilon: Option<f32>,
    #[schemars(range(min = 1, max = 256))]
    pub chunk_size: Option<usize>,
    #[schemars(range(min = 1, max = 16))]
    pub max_attempts: Option<usize>,
    pub cue: Option<String>,
    #[schemars(range(min = 0, max = 1))]
    pub flag_below: Option<f32>,
    #[schemars(schema_with = "one_of::<OnFlag>", default)]
    pub on_flag: Option<OnFlag>,
    pub trace: Option<bool>,
    pub sources: Option<bool>,
    /// The only ranges in which sources may lie.
    pub documents: Option<Vec<Document>>,
}

/// A range of the prompt, or of a message's content, in Unicode code points.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "an object with start and end")]
pub struct Document {
    /// For chat, the message's index.
    pub message: Option<usize>,
    pub start: usize,
    pub end: usize,
}

pub const GAME_KEYS: [&str; 14] = [
    "mode",
    "prior",
    "direction",
    "eta",
    "lambda",
    "epsilon",
    "chunk_size",
    "max_attempts",
    "cue",
    "flag_below",
    "on_flag",
    "trace",
    "sources",
    "documents",
];

#[derive(Deserialize, JsonSchema)]
pub struct Completions {
    #[schemars(required)]
    pub prompt: Option<Prompts>,
    pub echo: Option<bool>,
    pub logprobs: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a string, a list of strings, a list of token ids, or a list of such lists"
)]
pub enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Deserialize, JsonSchema)]
pub struct Chat {
    #[schemars(required)]
    pub messages: Option<Vec<ChatMessage>>,
    pub logprobs: Option<bool>,
    pub top_logprobs: Option<usize>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a role and content")]
pub struct ChatMessage {
    #[schemars(extend("enum" = ["system", "developer", "user", "assistant", "tool", "function"]))]
    pub role: String,
    pub content: Option<Content>,
    pub refusal: Option<String>,
    pub name: Option<String>,
    pub tool_calls: Option<Vec<Value>>,
    pub function_call: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or a list of parts")]
#[schemars(rename = "MessageContent")]
pub enum Content {
    Text(String),
    Parts(Vec<Value>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or a list of token ids")]
pub enum OnePrompt {
    Text(String),
    Tokens(Vec<u32>),
}

/// A response that was written elsewhere, after either `prompt` or `messages`.
#[derive(Deserialize, JsonSchema)]
pub struct Score {
    pub prompt: Option<OnePrompt>,
    pub messages: Option<Vec<ChatMessage>>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
    #[schemars(required)]
    pub response: Option<String>,
}
