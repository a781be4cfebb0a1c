//! A checked request, shared by its sequences.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use game_core::{Detector, Guard, Profile, Settings};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::choice::Choice;
use crate::gradient::Gradient;
use crate::text::{Forced, Frontend};
use crate::{Error, Event, Request};

/// What the model's thread is sent.
pub enum Work {
    Choices(Vec<Choice>),
    Gradient(Box<Gradient>),
}

pub struct Job {
    /// Its prompts have been moved out, and its `stop_token_ids` are sorted and include the model's own.
    pub request: Request,
    /// `None` in mode `off`.
    pub guard: Option<(Arc<Profile>, Settings)>,
    pub forced: Option<Forced>,
    /// Scores a given response's chunks again, once all have been read.
    pub neighbours: Option<Detector>,
    /// What picks ask for: the request's log-probabilities, or those that a detector reads.
    pub logprobs: Option<usize>,
    pub seed: i64,
    pub short_rope_len: Option<usize>,
    pub frontend: Arc<Frontend>,
    /// Unbounded, so that the engine never waits for a client. `max_unread` bounds what it holds.
    pub event_tx: mpsc::UnboundedSender<Result<Event, Error>>,
    /// The tokens in that channel.
    pub unread: Arc<AtomicUsize>,
    pub _place_in_queue: OwnedSemaphorePermit,
}

impl Job {
    pub fn send(&self, event: Result<Event, Error>) {
        self.unread.fetch_add(event.as_ref().map_or(0, Event::tokens), Ordering::Relaxed);
        // A closed channel is a cancellation, which the scheduler acts on before its next step.
        let _ = self.event_tx.send(event);
    }

    /// The tokens that wait to be read, as a share of those that may.
    pub fn backlog(&self) -> f32 {
        self.request
            .max_unread
            .map_or(0.0, |most| self.unread.load(Ordering::Relaxed) as f32 / most.max(1) as f32)
    }

    pub fn new_guard(&self) -> Option<Guard> {
        let greedy = self.request.sampling.temperature == 0.0;
        self.guard.as_ref().map(|(profile, settings)| Guard::new(profile.clone(), *settings, greedy))
    }

    pub fn chunk_size(&self) -> usize {
        self.guard.as_ref().map_or(1, |(_, settings)| settings.chunk_size)
    }
}
