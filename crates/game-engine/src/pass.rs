//! One run over a chunk: an attempt, or a re-read. Each has a block table of its own, so several can share a step.

use std::collections::VecDeque;
use std::ops::Range;

use game_core::{Plan, Reading};
use game_kernels::Logprobs;

use crate::blocks::Table;
use crate::choice::Choice;
use crate::text::{Detokenizer, Stops};
use crate::{FinishReason, Token};

#[derive(Default)]
pub struct Pass {
    pub plan: Plan,
    /// For a re-read, the position after its last row. Its tokens are known.
    pub reread_end: Option<usize>,
    /// The whole sequence, as this pass continues it.
    pub tokens: Vec<u32>,
    /// How many of `tokens` have their row in `table`.
    pub cached: usize,
    pub table: Table,
    /// Tokens that the guard has yet to be told of, with their readings.
    pub unobserved: VecDeque<(u32, Reading)>,

    pub output: Vec<Token>,
    pub text: String,
    /// What the request's probe found, summed over `output`.
    pub masses: Vec<f32>,
    pub detokenizer: Detokenizer,
    pub finish: Option<FinishReason>,
}

impl Pass {
    /// The positions that must run before it can go further.
    pub fn pending(&self) -> Range<usize> {
        self.cached..self.reread_end.unwrap_or(self.tokens.len())
    }

    /// How many more tokens the chunk has room for.
    pub fn room(&self, choice: &Choice) -> usize {
        if self.finish.is_some() { 0 } else { choice.job.chunk_size() - self.output.len() }
    }

    pub fn add_masses(&mut self, masses: &[f32]) {
        self.masses.resize(masses.len(), 0.0);
        self.masses.iter_mut().zip(masses).for_each(|(sum, mass)| *sum += mass);
    }

    /// Adds a token to the text, and sees whether the answer ends with it.
    pub fn push(&mut self, choice: &Choice, token: u32, logprob: Option<Logprobs>) {
        let request = &choice.job.request;
        self.tokens.push(token);
        let logprob = request.logprobs.and(logprob);
        self.output.push(Token { id: token, offset: self.detokenizer.offset(), logprob });

        let is_stop = request.stop_token_ids.binary_search(&token).is_ok();
        let last = is_stop || self.tokens.len() == choice.max_len();
        let include = request.include_stop_str_in_output;
        let written = self.tokens.len() - choice.prompt.tokens.len();
        let bytes = if is_stop && !include { &[] } else { choice.bytes(written - 1, token) };
        let may_stop = written > request.min_tokens;
        let stops = if may_stop { Stops { strings: &request.stop, include } } else { Stops::NONE };
        let stopped = self.detokenizer.push(bytes, stops, last, &mut self.text) || is_stop;
        self.finish = if stopped { Some(FinishReason::Stop) } else { last.then_some(FinishReason::Length) };
    }
}
