//! A checked request, shared by its sequences.

use std::collections::BTreeMap;
use std::sync::Arc;

use game_core::{Guard, Profile, Settings};
use game_kernels::{Choice, Draw, Pick};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::text::Frontend;
use crate::{Error, Event, Request};

pub struct Job {
    /// Its prompts have been moved out, and its `stop_token_ids` are sorted and include the model's own.
    pub request: Request,
    /// `None` in mode `off`.
    pub guard: Option<(Arc<Profile>, Settings)>,
    pub seed: i64,
    pub frontend: Arc<Frontend>,
    /// Unbounded, so that the engine never waits for a client. `max_tokens` bounds what it can hold.
    pub event_tx: mpsc::UnboundedSender<Result<Event, Error>>,
    pub _place_in_queue: OwnedSemaphorePermit,
}

impl Job {
    pub fn send(&self, event: Result<Event, Error>) {
        // A closed channel is a cancellation, which the scheduler acts on before its next step.
        let _ = self.event_tx.send(event);
    }

    pub fn new_guard(&self) -> Option<Guard> {
        let greedy = self.request.sampling.temperature == 0.0;
        self.guard.as_ref().map(|(profile, settings)| Guard::new(profile.clone(), *settings, greedy))
    }

    pub fn chunk_size(&self) -> usize {
        self.guard.as_ref().map_or(1, |(_, settings)| settings.chunk_size)
    }

    /// How to choose the token after `tokens`, the first `prompt_len` of which are the prompt.
    pub fn pick(&self, tokens: &[u32], prompt_len: usize, sample: usize, guard: Option<&Guard>) -> Pick {
        let Request { sampling, min_tokens, stop_token_ids, logprobs, .. } = &self.request;
        let output = &tokens[prompt_len..];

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
        let key =
            [self.seed as u64, sample as u64, output.len() as u64, guard.map_or(0, Guard::attempt) as u64]
                .map(u64::to_le_bytes);
        let uniform =
            ChaCha8Rng::from_seed(key.as_flattened().try_into().expect("four words are 32 bytes")).random();
        let draw = Draw {
            repeated,
            repetition_penalty: sampling.repetition_penalty,
            bias,
            temperature: guard.and_then(Guard::retry_temperature).unwrap_or(sampling.temperature),
            min_p: sampling.min_p,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            uniform,
        };
        Pick { choice: Choice::Draw(draw), logprobs: *logprobs }
    }
}
