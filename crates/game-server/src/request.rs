//! Request bodies, and their conversion to the engine's [`Request`]. A null is an absent field.

use axum::http::StatusCode;
use game_engine::{Message, Overrides, Prompt, Request, Response, Sampling, Span};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::ApiError;
use crate::fields::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Completions,
    Chat,
    Score,
}

/// When a stream reports usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamUsage {
    Never,
    AtEnd,
    Always,
}

pub struct Parsed {
    pub request: Request,
    pub model: Option<String>,
    /// `None` for a plain reply.
    pub stream: Option<StreamUsage>,
}

/// Fields that would change the reply's meaning, each with the values that ask for nothing.
/// Any other field that is not known is ignored, as clients expect.
fn unsupported(endpoint: Endpoint) -> Value {
    let mut fields = json!({
        "tools": [[]], "tool_choice": ["none", "auto"], "functions": [[]], "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}], "modalities": [["text"]], "audio": [], "web_search_options": [], "moderation": [],
        "suffix": [""], "use_beam_search": [false], "truncate_prompt_tokens": [], "prompt_logprobs": [], "prompt_embeds": [],
        "structured_outputs": [], "guided_json": [], "guided_regex": [], "guided_choice": [], "guided_grammar": [], "grammar": [""], "json_schema": [],
        "bad_words": [[]], "allowed_token_ids": [], "chat_template": [], "add_generation_prompt": [true], "continue_final_message": [false],
    });
    let of_the_other_endpoint = match endpoint {
        Endpoint::Completions => [("messages", json!([])), ("top_logprobs", json!([0]))],
        Endpoint::Chat => [("prompt", json!([])), ("echo", json!([false]))],
        Endpoint::Score => [("stream", json!([false])), ("n", json!([1]))],
    };
    of_the_other_endpoint.into_iter().for_each(|(key, neutral)| fields[key] = neutral);
    fields
}

fn fields<'a, T: Deserialize<'a>>(body: &'a Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(body).map_err(|error| {
        ApiError::invalid(error.path().to_string(), format!("is not valid: {}", error.inner()))
    })
}

pub fn parse(endpoint: Endpoint, body: &Value) -> Result<Parsed, ApiError> {
    let object = body
        .as_object()
        .ok_or_else(|| ApiError::new(StatusCode::BAD_REQUEST, "the body must be a JSON object"))?;
    let unsupported = unsupported(endpoint);
    for (key, value) in object.iter().filter(|(_, value)| !value.is_null()) {
        if GAME_KEYS.contains(&key.as_str()) {
            return Err(ApiError::invalid(
                key,
                format!("belongs inside the game object, as in {{\"game\": {{\"{key}\": …}}}}"),
            ));
        }
        if unsupported[key].as_array().is_some_and(|neutral| !neutral.contains(value)) {
            return Err(ApiError::invalid(key, "is not supported by this endpoint"));
        }
    }

    let common: Common = fields(body)?;
    let mut request = match endpoint {
        Endpoint::Completions if !object.contains_key("prompt") => {
            return Err(ApiError::invalid("prompt", "is required"));
        }
        Endpoint::Completions => completions(fields(body)?),
        Endpoint::Chat => chat(fields(body)?)?,
        Endpoint::Score => score(fields(body)?)?,
    };
    let mut stream = None;
    if endpoint != Endpoint::Score {
        let writing: Writing = fields(body)?;
        stream = writing.stream()?;
        writing.apply(&mut request)?;
    }
    request.add_special_tokens = common.add_special_tokens;
    common.game.unwrap_or_default().apply(&mut request);
    Ok(Parsed { request, model: common.model, stream })
}

impl StreamOptions {
    fn usage(&self) -> StreamUsage {
        match (self.include_usage, self.continuous_usage_stats) {
            (Some(true), Some(true)) => StreamUsage::Always,
            (Some(true), _) => StreamUsage::AtEnd,
            _ => StreamUsage::Never,
        }
    }
}

impl Writing {
    fn stream(&self) -> Result<Option<StreamUsage>, ApiError> {
        match (self.stream, &self.stream_options) {
            (Some(true), options) => {
                Ok(Some(options.as_ref().map_or(StreamUsage::Never, StreamOptions::usage)))
            }
            (_, Some(_)) => Err(ApiError::invalid("stream_options", "needs stream to be true")),
            (_, None) => Ok(None),
        }
    }

    fn apply(self, request: &mut Request) -> Result<(), ApiError> {
        let defaults = Sampling::default();
        let bias = |(token, bias): (String, f32)| match token.parse() {
            Ok(token) => Ok((token, bias)),
            Err(_) => {
                Err(ApiError::invalid("logit_bias", format!("must have token ids as keys, not {token:?}")))
            }
        };
        request.sampling = Sampling {
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            top_k: match self.top_k {
                None | Some(-1) => defaults.top_k,
                Some(k) => k
                    .try_into()
                    .map_err(|_| ApiError::invalid("top_k", "must be positive, or 0 or -1 for no limit"))?,
            },
            min_p: self.min_p.unwrap_or(defaults.min_p),
            seed: self.seed,
            presence_penalty: self.presence_penalty.unwrap_or(defaults.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(defaults.frequency_penalty),
            repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            logit_bias: self.logit_bias.into_iter().flatten().map(bias).collect::<Result<_, _>>()?,
        };
        request.n = self.n.unwrap_or(request.n);
        if self.best_of.is_some_and(|best_of| best_of != request.n) {
            return Err(ApiError::invalid(
                "best_of",
                "is not supported, except equal to n; game.mode \"resample\" keeps the best of several draws",
            ));
        }
        request.max_tokens = self.max_completion_tokens.or(self.max_tokens).or(request.max_tokens);
        request.min_tokens = self.min_tokens.unwrap_or(request.min_tokens);
        request.stop = match self.stop {
            None => Vec::new(),
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Many(stops)) => stops,
        };
        request.stop_token_ids = self.stop_token_ids.unwrap_or_default();
        request.include_stop_str_in_output =
            self.include_stop_str_in_output.unwrap_or(request.include_stop_str_in_output);
        request.ignore_eos = self.ignore_eos.unwrap_or(request.ignore_eos);
        request.skip_special_tokens = self.skip_special_tokens.unwrap_or(request.skip_special_tokens);
        Ok(())
    }
}

impl Game {
    fn apply(self, request: &mut Request) {
        let Self {
            mode,
            prior,
            direction,
            eta,
            lambda,
            epsilon,
            chunk_size,
            max_attempts,
            flag_below,
            on_flag,
            ..
        } = self;
        request.game = Overrides {
            mode,
            prior,
            direction,
            eta,
            lambda,
            epsilon,
            chunk_size,
            max_attempts,
            flag_below,
            on_flag,
        };
        request.cue = self.cue;
        request.trace = self.trace.unwrap_or(request.trace);
        request.sources = self.sources.unwrap_or(request.sources);
        let span = |Document { message, start, end }| Span { message, start, end };
        request.documents = self.documents.map(|documents| documents.into_iter().map(span).collect());
    }
}

fn score(body: Score) -> Result<Request, ApiError> {
    let prompt = match (body.prompt, body.messages) {
        (Some(OnePrompt::Text(text)), None) => Prompt::Text(text),
        (Some(OnePrompt::Tokens(tokens)), None) => Prompt::Tokens(tokens),
        (None, Some(messages)) => conversation(messages, body.chat_template_kwargs)?,
        _ => return Err(ApiError::invalid("prompt", "or messages is required, but not both")),
    };
    let response = body.response.ok_or_else(|| ApiError::invalid("response", "is required"))?;
    // Some end tokens are ordinary text, and the whole response is to be read.
    Ok(Request { response: Some(Response::Text(response)), ignore_eos: true, ..Request::new(prompt) })
}

fn conversation(messages: Vec<ChatMessage>, kwargs: Option<Map<String, Value>>) -> Result<Prompt, ApiError> {
    let messages = messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?;
    Ok(Prompt::Chat { messages, template_kwargs: kwargs.unwrap_or_default() })
}

fn completions(body: Completions) -> Request {
    let prompts = match body.prompt.unwrap_or(Prompts::Text(String::new())) {
        Prompts::Text(text) => vec![Prompt::Text(text)],
        Prompts::Texts(texts) => texts.into_iter().map(Prompt::Text).collect(),
        Prompts::Tokens(tokens) => vec![Prompt::Tokens(tokens)],
        Prompts::TokenLists(lists) => lists.into_iter().map(Prompt::Tokens).collect(),
    };
    Request {
        prompts,
        max_tokens: Some(16),
        echo: body.echo.unwrap_or(false),
        logprobs: body.logprobs,
        ..Request::new(Prompt::Tokens(Vec::new()))
    }
}

fn chat(body: Chat) -> Result<Request, ApiError> {
    let messages = body.messages.ok_or_else(|| ApiError::invalid("messages", "is required"))?;
    let prompt = conversation(messages, body.chat_template_kwargs)?;
    let logprobs = match (body.logprobs, body.top_logprobs.unwrap_or(0)) {
        (Some(true), count @ 0..=Request::MAX_LOGPROBS) => Some(count),
        (Some(true), _) => {
            return Err(ApiError::invalid(
                "top_logprobs",
                format!("must be at most {}", Request::MAX_LOGPROBS),
            ));
        }
        (_, 0) => None,
        _ => return Err(ApiError::invalid("top_logprobs", "needs logprobs to be true")),
    };
    Ok(Request { logprobs, ..Request::new(prompt) })
}

fn message((index, message): (usize, ChatMessage)) -> Result<Message, ApiError> {
    let invalid =
        |field: &str, problem: &str| ApiError::invalid(format!("messages[{index}].{field}"), problem);
    let role = match message.role.as_str() {
        "developer" => "system",
        role @ ("system" | "user" | "assistant" | "tool" | "function") => role,
        _ => return Err(invalid("role", "must be system, developer, user, assistant, tool or function")),
    };
    for (field, present) in [
        ("tool_calls", message.tool_calls.is_some_and(|calls| !calls.is_empty())),
        ("function_call", message.function_call.is_some()),
    ] {
        if present {
            return Err(invalid(field, "is not supported"));
        }
    }
    let content = match message.content {
        Some(Content::Text(text)) => text,
        Some(Content::Parts(parts)) => {
            // A part's text is under the key that its type names.
            let texts = parts.iter().map(|part| {
                part["type"]
                    .as_str()
                    .filter(|kind| ["text", "refusal"].contains(kind))
                    .and_then(|kind| part[kind].as_str())
            });
            texts
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| {
                    invalid("content", "may hold only text parts, such as {\"type\": \"text\", \"text\": …}")
                })?
                .join("\n")
        }
        None if role == "assistant" => message.refusal.unwrap_or_default(),
        None => return Err(invalid("content", "is required")),
    };
    Ok(Message { role: role.to_owned(), content, name: message.name })
}
