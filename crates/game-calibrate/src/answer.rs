//! Whole answers, gathered from the engine's events.

use std::ops::Range;

use game_engine::{Chunk, Engine, Event, FinishReason, Generation, Request, Token};
use rayon::prelude::*;

use crate::overlap::contains_answer;

#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub text: String,
    pub tokens: Vec<Token>,
    /// Each with the indices of its tokens.
    pub chunks: Vec<(Range<usize>, Chunk)>,
    pub score: Option<f32>,
    pub discarded_tokens: usize,
    /// Whether it ran into `max_tokens`.
    pub cut_off: bool,
}

impl Answer {
    /// One for each choice.
    fn collect(mut generation: Generation) -> anyhow::Result<Vec<Self>> {
        let mut answers = vec![Self::default(); generation.choices];
        while let Some(event) = generation.blocking_next() {
            let Event::Delta(delta) = event? else { continue };
            let answer = &mut answers[delta.choice];
            let tokens = answer.tokens.len()..answer.tokens.len() + delta.tokens.len();
            answer.chunks.extend(delta.chunk.map(|chunk| (tokens, chunk)));
            answer.text += &delta.text;
            answer.tokens.extend(delta.tokens);
            if let Some(finish) = delta.finish {
                (answer.score, answer.discarded_tokens) = (finish.score, finish.discarded_tokens);
                answer.cut_off = finish.reason == FinishReason::Length;
            }
        }
        Ok(answers)
    }

    /// Every choice of every request, in order. They run together.
    pub fn to_all<'a>(
        requests: impl IntoIterator<Item = (&'a Engine, Request)>,
    ) -> anyhow::Result<Vec<Self>> {
        // A GPU answers faster than one thread tokenizes.
        let submitted =
            Vec::from_iter(requests).into_par_iter().map(|(engine, request)| engine.submit(request));
        let mut answers = Vec::new();
        for generation in submitted.collect::<Result<Vec<_>, _>>()? {
            answers.extend(Self::collect(generation)?);
        }
        Ok(answers)
    }

    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }

    /// The code points of some tokens. Those with no text, such as the end token, stand for the one before.
    pub fn code_points(&self, tokens: Range<usize>) -> Range<usize> {
        let len = self.text.trim_end().chars().count();
        let offset = |index: usize| self.tokens.get(index).map_or(len, |token| token.offset.min(len));
        let end = offset(tokens.end).max(1);
        offset(tokens.start).min(end - 1)..end
    }

    /// The text of some tokens.
    pub fn text_of(&self, tokens: Range<usize>) -> String {
        let range = self.code_points(tokens);
        self.text.chars().skip(range.start).take(range.len()).collect()
    }

    /// The first, shortest run of tokens that holds one of `answers`.
    pub fn gold_tokens(&self, answers: &[String]) -> Option<Range<usize>> {
        let holds = |tokens| contains_answer(&self.text_of(tokens), answers);
        let end = (1..=self.tokens.len()).find(|&end| holds(0..end))?;
        Some((0..end).rev().find(|&start| holds(start..end))?..end)
    }

    /// How many tokens start before a code point.
    pub fn tokens_before(&self, code_point: usize) -> usize {
        self.tokens.partition_point(|token| token.offset < code_point)
    }
}
