//! What is fixed about one choice of a request, and how its tokens are drawn.

use std::collections::BTreeMap;
use std::sync::Arc;

use game_core::Plan;
use game_kernels::{Draw, Pick, Target};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::Request;
use crate::job::Job;
use crate::sources::Sources;
use crate::text::{Detokenizer, Encoded};

pub struct Choice {
    pub job: Arc<Job>,
    pub prompt: Arc<Encoded>,
    pub sources: Option<Arc<Sources>>,
    pub index: usize,
    pub max_tokens: usize,
}

impl Choice {
    /// The most tokens that its sequence can reach.
    pub fn max_len(&self) -> usize {
        self.prompt.tokens.len() + self.max_tokens
    }

    pub fn detokenizer(&self) -> Detokenizer {
        let vocabulary = self.job.frontend.vocabulary();
        let starts_text = self.prompt.tokens.iter().all(|&token| vocabulary.output(token, true).is_empty());
        let offset = self.prompt.echo.as_ref().map_or(0, |(text, _)| text.chars().count());
        Detokenizer::new(vocabulary.strips_first_space && starts_text && self.pieces().is_none(), offset)
    }

    fn pieces(&self) -> Option<&[String]> {
        self.job.forced.as_ref()?.pieces.as_deref()
    }

    /// The text of the answer's token at `index`.
    pub fn bytes(&self, index: usize, token: u32) -> &[u8] {
        let decoded = || self.job.frontend.vocabulary().output(token, self.job.request.skip_special_tokens);
        self.pieces().map_or_else(decoded, |pieces| pieces[index].as_bytes())
    }

    /// How to choose the token after `tokens`.
    pub fn pick(&self, tokens: &[u32], plan: &Plan) -> Pick {
        let Request { sampling, min_tokens, stop_token_ids, n, .. } = &self.job.request;
        let output = &tokens[self.prompt.tokens.len()..];
        if let Some(forced) = &self.job.forced {
            return self.given(forced.tokens[output.len()]);
        }

        let mut bias = sampling.logit_bias.clone();
        if sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 {
            let mut counts = BTreeMap::<u32, f32>::new();
            output.iter().for_each(|&token| *counts.entry(token).or_default() += 1.0);
            bias.extend(counts.into_iter().map(|(token, count)| {
                (token, -sampling.presence_penalty - count * sampling.frequency_penalty)
            }));
        }
        if output.len() < *min_tokens {
            bias.extend(stop_token_ids.iter().map(|&token| (token, f32::NEG_INFINITY)));
        }
        let mut repeated = if sampling.repetition_penalty == 1.0 { Vec::new() } else { tokens.to_vec() };
        repeated.sort_unstable();
        repeated.dedup();

        // Keyed, not streamed: load, drafts and preemption cannot shift a draw, and a retry cannot repeat one.
        let key = [self.job.seed as u64, (self.index % n) as u64, output.len() as u64, plan.attempt as u64]
            .map(u64::to_le_bytes);
        let uniform =
            ChaCha8Rng::from_seed(key.as_flattened().try_into().expect("four words are 32 bytes")).random();
        let draw = Draw {
            repeated,
            repetition_penalty: sampling.repetition_penalty,
            bias,
            temperature: plan.temperature.unwrap_or(sampling.temperature),
            min_p: sampling.min_p,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            uniform,
        };
        Pick { target: Target::Draw(draw), logprobs: self.job.logprobs }
    }

    pub fn given(&self, token: u32) -> Pick {
        Pick { target: Target::Given(token), logprobs: self.job.logprobs }
    }
}
