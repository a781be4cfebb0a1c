//! Rows that a sequence may turn out to need: drafts, and attempts that are not yet asked for.

use super::Sequence;
use crate::draft::{self, Guess};

/// One more row for a pass.
pub struct Extra {
    pub pass: usize,
    pub token: u32,
    /// That the row is used. It falls along each pass's rows.
    pub chance: f32,
}

impl Sequence {
    pub fn extras(&self) -> Vec<Extra> {
        let mut extras = Vec::new();
        if self.is_prefilling() || self.is_rereading() || self.choice.max_tokens == 0 {
            return extras;
        }
        let mut needed = 1.0;
        for index in self.active..self.guard.as_ref().map_or(1, |guard| guard.max_attempts()) {
            let (tokens, room) = match self.passes.get(index) {
                Some(pass) => (&pass.tokens[..], pass.room(&self.choice)),
                None => (&self.passes[0].tokens[..self.accepted], self.choice.job.chunk_size()),
            };
            if room > 0 {
                let first_row = tokens.last().filter(|_| index > self.active).map(|&token| (token, 1.0));
                let mut chance = needed;
                extras.extend(first_row.into_iter().chain(self.draft(index, tokens, room)).map(
                    |(token, next)| {
                        chance *= next;
                        Extra { pass: index, token, chance }
                    },
                ));
            }
            needed *= self.retry_rate();
        }
        extras
    }

    /// Guesses for attempt `index`, which has written `tokens` and has `room` left in the chunk.
    fn draft(&self, index: usize, tokens: &[u32], room: usize) -> Vec<Guess> {
        let agrees = |other: &&[u32]| other[self.accepted..].starts_with(&tokens[self.accepted..]);
        let furthest = self
            .passes
            .iter()
            .map(|pass| &pass.tokens[..])
            .filter(agrees)
            .max_by_key(|other| other.len())
            .unwrap_or(tokens);
        let greedy = self.guard.as_ref().is_none_or(|guard| !guard.samples(index));
        let mut guesses = draft::from_attempt(&furthest[tokens.len()..], greedy);
        guesses.extend(draft::from_context(furthest));
        guesses.truncate(self.choice.max_len() - tokens.len() - 1);
        // A first attempt that is accepted runs on as the next chunk's. A retry's draws and edit are its own.
        match guesses.get_mut(room - 1) {
            Some((_, chance)) if index == 0 => *chance *= 1.0 - self.retry_rate(),
            _ => guesses.truncate(room - 1),
        }
        guesses
    }

    /// The chance that an attempt is followed by another. Before any evidence, λ stands for it.
    fn retry_rate(&self) -> f32 {
        let guard = self.guard.as_ref().filter(|guard| guard.max_attempts() > 1);
        guard.map_or(0.0, |guard| {
            ((self.chunks_retried as f32 + guard.retry_below()) / (self.chunks + 1) as f32).min(1.0)
        })
    }
}
