//! Follows one reply, for the metrics and for its line in the log.

use std::sync::Arc;
use std::time::Instant;

use game_engine::{Delta, Event, FinishReason};

use super::Metrics;
use crate::reply::finish_reason;
use crate::{ApiError, Endpoint, Reply};

#[derive(Clone, Default)]
struct Choice {
    /// When its first text came, and with how many tokens.
    first: Option<(Instant, usize)>,
    tokens: usize,
}

pub struct Meter {
    metrics: Arc<Metrics>,
    span: tracing::Span,
    tenant: u32,
    arrived: Instant,
    /// False for a score, whose chunks are another model's and would blur the figures for this one's.
    writes: bool,
    n: usize,
    prompt_tokens: usize,
    cached_tokens: usize,
    choices: Vec<Choice>,
    unfinished: usize,
    failed: bool,
}

impl Meter {
    pub fn new(metrics: Arc<Metrics>, reply: &Reply, tenant: u32, arrived: Instant) -> Self {
        let generation = &reply.generation;
        metrics.prompt_tokens.inc_by(generation.prompt_tokens as u64);
        metrics.request_prompt_tokens.observe(generation.prompt_tokens as f64);
        Self {
            metrics,
            span: tracing::Span::current(),
            tenant,
            arrived,
            writes: reply.endpoint != Endpoint::Score,
            n: reply.n,
            prompt_tokens: generation.prompt_tokens,
            cached_tokens: 0,
            choices: vec![Choice::default(); generation.choices],
            unfinished: generation.choices,
            failed: false,
        }
    }

    pub fn observe(&mut self, event: &Result<Event, ApiError>) {
        self.failed |= event.is_err();
        let Ok(Event::Delta(delta)) = event else { return };
        self.choices[delta.choice].tokens += delta.tokens.len();
        if self.writes {
            self.observe_written(delta);
        }
        if let Some(finish) = delta.finish {
            self.unfinished -= 1;
            // As in `usage`, a prompt's first choice speaks for it.
            self.cached_tokens += if delta.choice % self.n == 0 { finish.cached_tokens } else { 0 };
        }
    }

    fn observe_written(&mut self, delta: &Delta) {
        let (metrics, choice) = (&self.metrics, &mut self.choices[delta.choice]);
        let (first_at, first_tokens) = *choice.first.get_or_insert_with(|| {
            metrics.first_token.observe(self.arrived.elapsed().as_secs_f64());
            (Instant::now(), choice.tokens)
        });
        metrics.generation_tokens.inc_by(delta.tokens.len() as u64);
        if let Some(chunk) = &delta.chunk {
            metrics.scored.inc();
            metrics.flagged.inc_by(chunk.flagged.into());
            metrics.regenerated.inc_by((chunk.attempts > 1).into());
            metrics.scores.observe(chunk.score.into());
        }
        let Some(finish) = delta.finish else { return };
        // A withheld chunk was scored and flagged, and is in no delta.
        let withheld = u64::from(finish.reason == FinishReason::ContentFilter);
        metrics.scored.inc_by(withheld);
        metrics.flagged.inc_by(withheld);
        metrics.finished.with_label_values(&[finish_reason(finish.reason)]).inc();
        metrics.discarded_tokens.inc_by(finish.discarded_tokens as u64);
        metrics.request_generation_tokens.observe(choice.tokens as f64);
        metrics.latency.observe(self.arrived.elapsed().as_secs_f64());
        if choice.tokens > first_tokens {
            metrics
                .per_token
                .observe(first_at.elapsed().as_secs_f64() / (choice.tokens - first_tokens) as f64);
        }
    }
}

/// A reply may end by being dropped, when its client hangs up.
impl Drop for Meter {
    fn drop(&mut self) {
        let outcome = match self.unfinished {
            0 => "done",
            _ if self.failed => "error",
            _ => "abort",
        };
        if self.unfinished == 0 {
            self.metrics.cache_queries.inc_by(self.prompt_tokens as u64);
            self.metrics.cache_hits.inc_by(self.cached_tokens as u64);
        } else if self.writes {
            self.metrics.finished.with_label_values(&[outcome]).inc_by(self.unfinished as u64);
        }
        tracing::info!(
            parent: &self.span,
            %outcome,
            key = self.tenant,
            prompt_tokens = self.prompt_tokens,
            cached_tokens = self.cached_tokens,
            completion_tokens = self.choices.iter().map(|choice| choice.tokens).sum::<usize>(),
            milliseconds = self.arrived.elapsed().as_millis() as u64,
            "ended"
        );
    }
}
