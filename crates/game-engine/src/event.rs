//! What a generation reports.

use game_kernels::Logprobs;

use crate::Span;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Sent first for each choice of a request with `echo`.
    Echo(Echo),
    Delta(Delta),
}

impl Event {
    pub(crate) fn tokens(&self) -> usize {
        let (Self::Echo(Echo { tokens, .. }) | Self::Delta(Delta { tokens, .. })) = self;
        tokens.len()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Echo {
    pub choice: usize,
    pub text: String,
    /// The first has no log-probability.
    pub tokens: Vec<Token>,
}

/// Accepted output: one chunk, or in mode `off` one token.
#[derive(Clone, Debug, PartialEq)]
pub struct Delta {
    /// `prompt index * n + sample index`
    pub choice: usize,
    pub text: String,
    pub tokens: Vec<Token>,
    /// `None` in mode `off`, and where a choice ends with nothing to deliver.
    pub chunk: Option<Chunk>,
    /// Set on a choice's last delta.
    pub finish: Option<Finish>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    /// Where it starts in the choice's text, any echo included, in Unicode code points.
    pub offset: usize,
    pub logprob: Option<Logprobs>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Chunk {
    pub index: usize,
    /// The probability that the chunk is faithful.
    pub score: f32,
    pub flagged: bool,
    pub attempts: usize,
    /// Every attempt, if the request has `trace`.
    pub tries: Option<Vec<Try>>,
    /// What the detector read, if the request has `features`.
    pub features: Option<Vec<f32>>,
    /// Best first, if the request has `sources`. With `features` too, every candidate is listed.
    pub sources: Option<Vec<Source>>,
}

/// A sentence of the prompt that a chunk drew on.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub span: Span,
    /// Its share of the attention that the profile's source heads paid to the context.
    pub weight: f32,
    /// Each of those heads' mass on it, summed over the chunk, if the request has `features`.
    pub heads: Option<Vec<f32>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Try {
    pub text: String,
    pub raw_score: f32,
    pub kept: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Finish {
    pub reason: FinishReason,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Tokens of rejected attempts, and of a withheld chunk.
    pub discarded_tokens: usize,
    /// The probability that all that was delivered is faithful, if the profile has detectors for that.
    pub score: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    Length,
    /// A flagged chunk was withheld.
    ContentFilter,
}
