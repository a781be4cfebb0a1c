//! Reply bodies. A stream's frames and a plain reply share one shape.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Completion")]
pub struct Body {
    pub id: String,
    pub object: &'static str,
    pub created: u64,
    pub model: String,
    /// A score has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub choices: Option<Vec<Choice>>,
    /// A stream that ends with usage has a null here until then. Other streams leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Option<Usage>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub game: Option<Game>,
}

#[derive(Serialize, JsonSchema)]
pub struct Choice {
    pub index: usize,
    #[serde(flatten)]
    pub content: Content,
    pub logprobs: Option<Logprobs>,
    pub finish_reason: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Content {
    Text(String),
    Message {
        role: &'static str,
        content: String,
        refusal: (),
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        content: String,
    },
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Logprobs {
    Completions {
        tokens: Vec<String>,
        token_logprobs: Vec<Option<f64>>,
        top_logprobs: Vec<Option<Map<String, Value>>>,
        text_offset: Vec<usize>,
    },
    Chat {
        content: Vec<ChatLogprob>,
        refusal: (),
    },
}

#[derive(Serialize, JsonSchema)]
pub struct ChatLogprob {
    #[serde(flatten)]
    pub chosen: TokenLogprob,
    pub top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, JsonSchema)]
pub struct TokenLogprob {
    pub token: String,
    pub logprob: f64,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
    pub prompt_tokens_details: PromptTokensDetails,
}

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
pub struct PromptTokensDetails {
    pub cached_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct Game {
    pub chunks: Vec<Chunk>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub discarded_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub answers: Vec<Answer>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub warnings: BTreeSet<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Answer {
    pub choice: usize,
    pub score: f32,
}

#[derive(Serialize, JsonSchema)]
pub struct Chunk {
    pub choice: usize,
    pub index: usize,
    pub text: String,
    pub token_ids: Vec<u32>,
    /// The probability that it is faithful.
    pub score: f32,
    pub flagged: bool,
    pub attempts: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tries: Option<Vec<Try>>,
    /// Best first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sources: Option<Vec<Source>>,
}

/// A sentence that a chunk drew on, in Unicode code points.
#[derive(Serialize, JsonSchema)]
pub struct Source {
    /// For chat, the index of the message that it is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<usize>,
    pub start: usize,
    pub end: usize,
    pub weight: f32,
}

#[derive(Serialize, JsonSchema)]
pub struct Try {
    pub text: String,
    pub raw_score: f32,
    pub kept: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Models {
    pub object: &'static str,
    pub data: Vec<Model>,
}

#[derive(Serialize, JsonSchema)]
pub struct Model {
    pub id: String,
    pub object: &'static str,
    pub created: u64,
    pub owned_by: &'static str,
    pub max_model_len: usize,
    /// The settings of a request that changes none.
    pub game: Map<String, Value>,
    /// Null where the server has no profile.
    pub game_profile: Option<Profile>,
}

#[derive(Serialize, JsonSchema)]
pub struct Profile {
    /// For each mode that scores, the settings of a request that names only that.
    pub modes: BTreeMap<String, Map<String, Value>>,
    /// Whether `game.sources` can be asked for.
    pub sources: bool,
    /// Whether `/v1/score` can be used.
    pub score: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct Health {
    pub status: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct Failure<'a> {
    pub error: Error<'a>,
}

#[derive(Serialize, JsonSchema)]
pub struct Error<'a> {
    pub message: &'a str,
    pub r#type: &'static str,
    pub param: Option<&'a str>,
    pub code: Option<&'static str>,
}

impl Body {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a body has only string keys")
    }
}
