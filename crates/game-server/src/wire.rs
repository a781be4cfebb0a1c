//! Reply bodies. A stream's frames and a plain reply share one shape.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Map, Value};

#[derive(Serialize)]
pub struct Body {
    pub id: String,
    pub object: &'static str,
    pub created: u64,
    pub model: String,
    pub choices: Vec<Choice>,
    /// A stream that ends with usage has a null here until then. Other streams leave it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Option<Usage>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub game: Option<Game>,
}

#[derive(Serialize)]
pub struct Choice {
    pub index: usize,
    #[serde(flatten)]
    pub content: Content,
    pub logprobs: Option<Logprobs>,
    pub finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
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

#[derive(Serialize)]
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

#[derive(Serialize)]
pub struct ChatLogprob {
    #[serde(flatten)]
    pub chosen: TokenLogprob,
    pub top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize)]
pub struct TokenLogprob {
    pub token: String,
    pub logprob: f64,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
    pub prompt_tokens_details: PromptTokensDetails,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct PromptTokensDetails {
    pub cached_tokens: usize,
}

#[derive(Serialize)]
pub struct Game {
    pub chunks: Vec<Chunk>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub discarded_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub answers: Vec<Answer>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub warnings: BTreeSet<String>,
}

#[derive(Serialize)]
pub struct Answer {
    pub choice: usize,
    pub score: f32,
}

#[derive(Serialize)]
pub struct Chunk {
    pub choice: usize,
    pub index: usize,
    pub text: String,
    pub token_ids: Vec<u32>,
    pub score: f32,
    pub flagged: bool,
    pub attempts: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tries: Option<Vec<Try>>,
}

#[derive(Serialize)]
pub struct Try {
    pub text: String,
    pub raw_score: f32,
    pub kept: bool,
}

impl Body {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a body has only string keys")
    }
}
