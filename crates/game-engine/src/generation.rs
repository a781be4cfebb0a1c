//! The caller's end of a request.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{Error, Event};

/// A request's events. Dropping it cancels the request.
pub struct Generation {
    pub(crate) event_rx: tokio::sync::mpsc::UnboundedReceiver<Result<Event, Error>>,
    pub(crate) unread: Arc<AtomicUsize>,
    pub(crate) unfinished: usize,
    pub choices: usize,
    /// Over all prompts, each counted once.
    pub prompt_tokens: usize,
    /// Whether its deltas carry scored chunks.
    pub guarded: bool,
    /// For each prompt, the ways in which the request lies outside what the profile was calibrated on.
    pub warnings: Vec<Vec<String>>,
}

impl Generation {
    /// `None` once every choice has finished, or after an error.
    pub async fn next(&mut self) -> Option<Result<Event, Error>> {
        if self.unfinished == 0 {
            return None;
        }
        let event = self.event_rx.recv().await;
        Some(self.count(event))
    }

    /// [`Self::next`], for code that is not async.
    pub fn blocking_next(&mut self) -> Option<Result<Event, Error>> {
        if self.unfinished == 0 {
            return None;
        }
        let event = self.event_rx.blocking_recv();
        Some(self.count(event))
    }

    fn count(&mut self, event: Option<Result<Event, Error>>) -> Result<Event, Error> {
        let event = event.unwrap_or(Err(Error::Stopped));
        self.unread.fetch_sub(event.as_ref().map_or(0, Event::tokens), Ordering::Relaxed);
        match &event {
            Ok(Event::Delta(delta)) if delta.finish.is_some() => self.unfinished -= 1,
            Ok(_) => {}
            Err(_) => {
                self.unfinished = 0;
                self.event_rx.close();
            }
        }
        event
    }
}
