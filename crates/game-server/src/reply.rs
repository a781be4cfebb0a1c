//! Turns a generation's events into OpenAI's bodies.

use axum::http::StatusCode;
use game_engine::{Event, FinishReason, Generation, Source, Span, Token};
use serde_json::Map;

use crate::metrics::Meter;
use crate::request::StreamUsage;
use crate::wire::{self, Body, ChatLogprob, Choice, Content, Logprobs, TokenLogprob, Usage};
use crate::{Api, ApiError, Endpoint};

/// OpenAI's stand-in for minus infinity, which JSON cannot hold.
const LOGPROB_FLOOR: f32 = -9999.0;

/// A request that has been accepted. Dropping it cancels the work.
pub struct Reply {
    pub(crate) api: Api,
    pub(crate) generation: Generation,
    pub(crate) endpoint: Endpoint,
    pub(crate) stream: Option<StreamUsage>,
    pub(crate) id: String,
    pub(crate) created: u64,
    pub(crate) n: usize,
    pub(crate) logprobs: bool,
    pub(crate) usage: Usage,
    /// Only a server has one.
    pub(crate) meter: Option<Meter>,
}

/// Some or all of one choice.
#[derive(Default)]
pub(crate) struct Part {
    choice: usize,
    text: String,
    tokens: Vec<Token>,
    chunks: Vec<wire::Chunk>,
    finish: Option<game_engine::Finish>,
}

impl Reply {
    /// The engine's next event. `None` once every choice has finished.
    pub async fn next_event(&mut self) -> Option<Result<Event, ApiError>> {
        tokio::select! {
            event = self.generation.next() => Some(event?.map_err(ApiError::from)),
            () = self.api.closed() => Some(Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server shut down before the answer was complete"))),
        }
    }

    /// How a choice's request lies outside what the profile was calibrated on.
    pub fn warnings(&self, choice: usize) -> &[String] {
        &self.generation.warnings[choice / self.n]
    }

    /// The plain reply, as JSON.
    pub async fn collect(mut self) -> Result<String, ApiError> {
        let mut choices: Vec<_> =
            (0..self.generation.choices).map(|choice| Part { choice, ..Part::default() }).collect();
        self.stream = None;
        while let Some(part) = self.next_part().await.transpose()? {
            let whole = &mut choices[part.choice];
            whole.text += &part.text;
            whole.tokens.extend(part.tokens);
            whole.chunks.extend(part.chunks);
            whole.finish = part.finish;
        }
        Ok(self.body(choices).to_json())
    }

    pub(crate) async fn next_part(&mut self) -> Option<Result<Part, ApiError>> {
        let event = self.next_event().await?;
        self.meter.iter_mut().for_each(|meter| meter.observe(&event));
        Some(event.map(|event| self.part(event)))
    }

    fn part(&mut self, event: Event) -> Part {
        let delta = match event {
            Event::Echo(echo) => {
                return Part { choice: echo.choice, text: echo.text, tokens: echo.tokens, ..Part::default() };
            }
            Event::Delta(delta) => delta,
        };
        self.usage.completion_tokens += delta.tokens.len();
        self.usage.total_tokens += delta.tokens.len();
        // A prompt counts once, so its first choice speaks for it.
        if let Some(finish) = delta.finish.filter(|_| delta.choice % self.n == 0) {
            self.usage.prompt_tokens_details.cached_tokens += finish.cached_tokens;
        }
        let chunk = delta.chunk.map(|chunk| wire::Chunk {
            choice: delta.choice,
            index: chunk.index,
            text: delta.text.clone(),
            token_ids: delta.tokens.iter().map(|token| token.id).collect(),
            score: chunk.score,
            flagged: chunk.flagged,
            attempts: chunk.attempts,
            tries: chunk.tries.map(|tries| {
                tries
                    .into_iter()
                    .map(|t| wire::Try { text: t.text, raw_score: t.raw_score, kept: t.kept })
                    .collect()
            }),
            sources: chunk.sources.map(|sources| sources.into_iter().map(source).collect()),
        });
        Part {
            choice: delta.choice,
            text: delta.text,
            tokens: delta.tokens,
            chunks: Vec::from_iter(chunk),
            finish: delta.finish,
        }
    }

    /// A frame, or the plain reply, that delivers `parts`.
    pub(crate) fn body(&self, mut parts: Vec<Part>) -> Body {
        let game = (self.generation.guarded && !parts.is_empty()).then(|| wire::Game {
            chunks: parts.iter_mut().flat_map(|part| std::mem::take(&mut part.chunks)).collect(),
            discarded_tokens: parts.iter().map(|part| Some(part.finish?.discarded_tokens)).sum(),
            answers: parts
                .iter()
                .filter_map(|part| Some(wire::Answer { choice: part.choice, score: part.finish?.score? }))
                .collect(),
            warnings: parts
                .iter()
                .filter(|part| part.finish.is_some())
                .flat_map(|part| self.warnings(part.choice).to_vec())
                .collect(),
        });
        Body {
            id: self.id.clone(),
            object: match (self.endpoint, self.stream) {
                (Endpoint::Completions, _) => "text_completion",
                (Endpoint::Score, _) => "score",
                (Endpoint::Chat, None) => "chat.completion",
                (Endpoint::Chat, Some(_)) => "chat.completion.chunk",
            },
            created: self.created,
            model: self.api.model_name().to_owned(),
            choices: (self.endpoint != Endpoint::Score)
                .then(|| parts.into_iter().map(|part| self.choice(part)).collect()),
            usage: match self.stream {
                None | Some(StreamUsage::Always) => Some(Some(self.usage)),
                Some(StreamUsage::AtEnd) => Some(None),
                Some(StreamUsage::Never) => None,
            },
            game,
        }
    }

    fn choice(&self, part: Part) -> Choice {
        Choice {
            index: part.choice,
            content: match (self.endpoint, self.stream) {
                (Endpoint::Completions | Endpoint::Score, _) => Content::Text(part.text),
                (Endpoint::Chat, None) => {
                    Content::Message { role: "assistant", content: part.text, refusal: () }
                }
                (Endpoint::Chat, Some(_)) => Content::Delta { role: None, content: part.text },
            },
            logprobs: self.logprobs.then(|| match self.endpoint {
                Endpoint::Completions | Endpoint::Score => self.completion_logprobs(&part.tokens),
                Endpoint::Chat => self.chat_logprobs(&part.tokens),
            }),
            finish_reason: part.finish.map(|finish| finish_reason(finish.reason)),
        }
    }

    /// OpenAI's spelling, under which tokens that are not whole characters stay distinct.
    fn token_text(&self, token: u32) -> String {
        let bytes = self.api.engine().token_bytes(token);
        str::from_utf8(bytes).map_or_else(
            |_| bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}")),
            str::to_owned,
        )
    }

    fn completion_logprobs(&self, tokens: &[Token]) -> Logprobs {
        let top = |token: &Token| {
            let (logprobs, mut top) = (token.logprob.as_ref()?, Map::new());
            for &(id, logprob) in logprobs.top.iter().chain([&(token.id, logprobs.chosen)]) {
                top.entry(self.token_text(id)).or_insert(floored(logprob).into());
            }
            Some(top)
        };
        Logprobs::Completions {
            tokens: tokens.iter().map(|token| self.token_text(token.id)).collect(),
            token_logprobs: tokens
                .iter()
                .map(|token| Some(floored(token.logprob.as_ref()?.chosen)))
                .collect(),
            top_logprobs: tokens.iter().map(top).collect(),
            text_offset: tokens.iter().map(|token| token.offset).collect(),
        }
    }

    fn chat_logprobs(&self, tokens: &[Token]) -> Logprobs {
        let entry = |&(id, logprob): &(u32, f32)| TokenLogprob {
            token: self.token_text(id),
            logprob: floored(logprob),
            bytes: self.api.engine().token_bytes(id).to_vec(),
        };
        let content = tokens.iter().filter_map(|token| {
            let logprobs = token.logprob.as_ref()?;
            Some(ChatLogprob {
                chosen: entry(&(token.id, logprobs.chosen)),
                top_logprobs: logprobs.top.iter().map(entry).collect(),
            })
        });
        Logprobs::Chat { content: content.collect(), refusal: () }
    }
}

pub(crate) fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Stop => "stop",
        FinishReason::Length => "length",
        FinishReason::ContentFilter => "content_filter",
    }
}

fn source(Source { span: Span { message, start, end }, weight, .. }: Source) -> wire::Source {
    wire::Source { message, start, end, weight }
}

/// Always f64, so that a token's value prints the same in every field. lm-eval compares them for equality.
fn floored(logprob: f32) -> f64 {
    logprob.max(LOGPROB_FLOOR).into()
}
