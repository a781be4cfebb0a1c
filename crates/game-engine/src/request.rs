//! What to generate. `docs/api.md` describes each field under its HTTP name.

use game_core::{Overrides, SettingError};
use serde_json::{Map, Value};

use crate::Error;

const MAX_CHOICES: usize = 2048;
const MAX_DOCUMENTS: usize = 4096;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Message {
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), name: None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    /// Control tokens in it are read as such.
    Text(String),
    /// Used as given.
    Tokens(Vec<u32>),
    /// Control tokens in the messages stay text.
    Chat { messages: Vec<Message>, template_kwargs: Map<String, Value> },
}

impl Prompt {
    pub fn chat(messages: Vec<Message>) -> Self {
        Self::Chat { messages, template_kwargs: Map::new() }
    }

    /// In bytes or tokens, which is enough to rank the prompts of one request.
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Tokens(tokens) => tokens.len(),
            Self::Chat { messages, .. } => messages.iter().map(|message| message.content.len()).sum(),
        }
    }

    pub(crate) fn param(&self) -> &'static str {
        if matches!(self, Self::Chat { .. }) { "messages" } else { "prompt" }
    }
}

/// Part of a prompt, or of a message's content, in Unicode code points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// For chat, the message's index.
    pub message: Option<usize>,
    pub start: usize,
    pub end: usize,
}

/// An answer to read, in place of writing one.
#[derive(Clone, Debug, PartialEq)]
pub enum Response {
    /// Control tokens in it stay text.
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    pub top_p: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub min_p: f32,
    pub seed: Option<i64>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub logit_bias: Vec<(u32, f32)>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            seed: None,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub prompts: Vec<Prompt>,
    /// Choices per prompt.
    pub n: usize,
    /// `None` is whatever room the context has left.
    pub max_tokens: Option<usize>,
    pub min_tokens: usize,
    pub sampling: Sampling,
    pub stop: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub include_stop_str_in_output: bool,
    pub ignore_eos: bool,
    pub skip_special_tokens: bool,
    /// `None` adds them to text, and not to chat, whose template has its own.
    pub add_special_tokens: Option<bool>,
    /// If set, tokens carry log-probabilities, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    pub echo: bool,
    pub game: Overrides,
    /// The end of a text or token prompt that counts as generated text.
    pub cue: Option<String>,
    pub trace: bool,
    /// Whether chunks carry their sources.
    pub sources: bool,
    /// Where sources may lie. `None` is all that the user wrote, but for assistant turns.
    pub documents: Option<Vec<Span>>,
    /// Whether chunks carry their features.
    pub features: bool,
    /// It is scored by the profile's detector for responses, in mode `detect`.
    pub response: Option<Response>,
    /// Requests share the prefix cache only with those of the same tenant.
    pub tenant: u32,
    /// With more tokens than this waiting to be read, the request gives up its place until they are.
    pub max_unread: Option<usize>,
}

impl Request {
    pub const MAX_LOGPROBS: usize = 20;

    /// One greedy answer, with the profile's settings.
    pub fn new(prompt: Prompt) -> Self {
        Self {
            prompts: vec![prompt],
            n: 1,
            max_tokens: None,
            min_tokens: 0,
            sampling: Sampling::default(),
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            include_stop_str_in_output: false,
            ignore_eos: false,
            skip_special_tokens: true,
            add_special_tokens: None,
            logprobs: None,
            echo: false,
            game: Overrides::default(),
            cue: None,
            trace: false,
            sources: false,
            documents: None,
            features: false,
            response: None,
            tenant: 0,
            max_unread: None,
        }
    }

    /// Checks all that does not depend on the prompts' tokens.
    pub(crate) fn check(&self, vocab_size: usize) -> Result<(), Error> {
        let sampling = &self.sampling;
        SettingError::check("n", self.n, 1..=128)?;
        SettingError::check("temperature", sampling.temperature, 0.0..=2.0)?;
        SettingError::check("top_p", sampling.top_p, 0.0..=1.0)?;
        SettingError::check("min_p", sampling.min_p, 0.0..=1.0)?;
        SettingError::check("presence_penalty", sampling.presence_penalty, -2.0..=2.0)?;
        SettingError::check("frequency_penalty", sampling.frequency_penalty, -2.0..=2.0)?;
        SettingError::check("repetition_penalty", sampling.repetition_penalty, 0.01..=100.0)?;
        SettingError::check("logprobs", self.logprobs.unwrap_or(0), 0..=Self::MAX_LOGPROBS)?;
        for &(_, bias) in &sampling.logit_bias {
            SettingError::check("logit_bias", bias, -100.0..=100.0)?;
        }
        if sampling.logit_bias.len() > vocab_size {
            return Err(Error::invalid(
                "logit_bias",
                format!("has more entries than the model's {vocab_size} tokens"),
            ));
        }
        check_tokens("logit_bias", sampling.logit_bias.iter().map(|(token, _)| token), vocab_size)?;
        check_tokens("stop_token_ids", &self.stop_token_ids, vocab_size)?;
        if self.prompts.is_empty() {
            return Err(Error::invalid("prompt", "must not be an empty list"));
        }
        let choices = self.prompts.len() * self.n;
        if choices > MAX_CHOICES {
            return Err(Error::invalid(
                "prompt",
                format!("count times n is {choices}, and the limit is {MAX_CHOICES}"),
            ));
        }
        let documents = self.documents.as_ref().map_or(0, Vec::len);
        if documents > 0 && !self.sources {
            return Err(Error::invalid("game.documents", "needs game.sources to be true"));
        }
        if documents > MAX_DOCUMENTS {
            return Err(Error::invalid("game.documents", format!("may hold at most {MAX_DOCUMENTS} ranges")));
        }
        if self.stop.len() > MAX_STOPS
            || self.stop.iter().any(|stop| stop.is_empty() || stop.len() > MAX_STOP_BYTES)
        {
            return Err(Error::invalid(
                "stop",
                format!("must hold at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_BYTES} bytes"),
            ));
        }
        Ok(())
    }
}

pub(crate) fn check_tokens<'a>(
    param: &str,
    tokens: impl IntoIterator<Item = &'a u32>,
    vocab_size: usize,
) -> Result<(), Error> {
    match tokens.into_iter().find(|&&token| token as usize >= vocab_size) {
        Some(token) => Err(Error::invalid(
            param,
            format!("has token id {token}, outside the model's vocabulary of {vocab_size}"),
        )),
        None => Ok(()),
    }
}
