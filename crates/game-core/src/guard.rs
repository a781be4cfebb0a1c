//! The loop, as a state machine: told of each token's statistics, it says what to run next.

use std::sync::Arc;

use crate::{Edit, EditKey, HeadStats, Mode, Profile, Settings};

/// Past this attempt a greedy retry's edit is strong enough to wreck the text.
const GREEDY_ATTEMPTS: usize = 4;

/// What the caller must run after a token.
#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    /// The pass goes on.
    Continue,
    /// Roll back to the chunk's start and write it again, under [`Guard::edit`].
    Retry,
    /// Roll back and feed the best attempt's tokens with no edit, then discard those rows.
    Reread,
    /// Keep the best attempt. The guard is ready for the next chunk.
    Accept(Verdict),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// The probability that the kept attempt is faithful, free of its edit's bias.
    pub score: f32,
    pub flagged: bool,
    /// What the loop compared, one per attempt.
    pub raw_scores: Vec<f32>,
    /// Index of the kept attempt.
    pub kept: usize,
}

struct Attempt {
    raw_score: f32,
    tokens: usize,
    /// Whether the detector that scored it was fitted on attention like the attempt's.
    honest: bool,
}

/// Guards one choice, in any mode but [`Mode::Off`].
pub struct Guard {
    profile: Arc<Profile>,
    settings: Settings,
    greedy: bool,
    attempts: Vec<Attempt>,
    rereading: bool,
    edit: Option<(EditKey, Edit)>,
    lookback_sums: Vec<f32>,
    tokens: usize,
}

impl Guard {
    pub fn new(profile: Arc<Profile>, settings: Settings, greedy: bool) -> Self {
        let lookback_sums = vec![0.0; profile.detector.weights.len()];
        let mut guard = Self {
            profile,
            settings,
            greedy,
            attempts: Vec::new(),
            rereading: false,
            edit: None,
            lookback_sums,
            tokens: 0,
        };
        guard.restart();
        guard
    }

    /// Forgets the chunk in progress.
    pub fn restart(&mut self) {
        self.attempts.clear();
        self.begin_pass(false);
    }

    /// The edit that the current pass runs under.
    pub fn edit(&self) -> Option<&Edit> {
        self.edit.as_ref().map(|(_, edit)| edit)
    }

    /// The current attempt, counted from 0.
    pub fn attempt(&self) -> usize {
        self.attempts.len()
    }

    pub fn is_rereading(&self) -> bool {
        self.rereading
    }

    /// The temperature to use in place of a greedy request's, if the current attempt must sample.
    pub fn retry_temperature(&self) -> Option<f32> {
        let must_sample = match self.settings.mode {
            Mode::Resample => true,
            Mode::Steer => self.attempt() > 0,
            Mode::Off | Mode::Detect | Mode::Edit => false,
        };
        (self.greedy && must_sample).then_some(self.profile.retry_temperature)
    }

    /// The most tokens that the current pass can still take.
    pub fn remaining(&self) -> usize {
        let len = if self.rereading { self.attempts[self.best()].tokens } else { self.settings.chunk_size };
        len - self.tokens
    }

    /// Index of the finished attempt with the highest raw score; the earlier wins a tie.
    pub fn best(&self) -> usize {
        let better = |best: usize, i: usize| {
            if self.attempts[i].raw_score > self.attempts[best].raw_score { i } else { best }
        };
        (0..self.attempts.len()).fold(0, better)
    }

    /// Takes the statistics of the query that predicted a token. `last` says that the answer ends there.
    pub fn observe(&mut self, stats: &[HeadStats], last: bool) -> Next {
        for (sum, head) in self.lookback_sums.iter_mut().zip(stats) {
            *sum += head.lookback;
        }
        self.tokens += 1;
        if !last && self.remaining() > 0 {
            return Next::Continue;
        }
        let fitted = self.edit.as_ref().and_then(|(key, _)| self.profile.detector_under(*key));
        let features = self.lookback_sums.iter().map(|sum| sum / self.tokens as f32);
        let raw_score = fitted.unwrap_or(&self.profile.detector).score(features);
        if self.rereading {
            return self.accept(raw_score);
        }
        let honest = self.edit.is_none() || fitted.is_some();
        self.attempts.push(Attempt { raw_score, tokens: self.tokens, honest });
        if self.wants_retry(raw_score) {
            self.begin_pass(false);
            return Next::Retry;
        }
        let best = &self.attempts[self.best()];
        if best.honest {
            return self.accept(best.raw_score);
        }
        self.begin_pass(true);
        Next::Reread
    }

    /// Ends a re-read that would only repeat the first attempt: that one was unedited, and wrote
    /// the very tokens that are kept. Returns `None` if the first attempt was edited.
    pub fn reread_as_first(&mut self) -> Option<Verdict> {
        (self.settings.mode == Mode::Edit).then(|| self.verdict(self.attempts[0].raw_score))
    }

    fn wants_retry(&self, score: f32) -> bool {
        let Settings { mode, lambda, max_attempts, .. } = self.settings;
        let made = self.attempts.len();
        made < max_attempts
            && match mode {
                Mode::Off | Mode::Detect => false,
                Mode::Edit => score < lambda && !(self.greedy && made >= GREEDY_ATTEMPTS),
                Mode::Steer => score < lambda,
                Mode::Resample => true,
            }
    }

    fn begin_pass(&mut self, rereading: bool) {
        self.rereading = rereading;
        self.lookback_sums.fill(0.0);
        self.tokens = 0;
        let eta = self.settings.eta;
        let strength_and_score = match (self.settings.mode, self.attempts.first()) {
            _ if rereading => None,
            (Mode::Steer, _) => Some((eta, 0.5)),
            (Mode::Edit, Some(first)) => Some((eta * (self.attempt() + 1) as f32 / 2.0, first.raw_score)),
            _ => None,
        };
        self.edit = strength_and_score.and_then(|(strength, score)| {
            let key = self.settings.edit_key(strength);
            Some((key, self.profile.edit(key, score)?))
        });
    }

    fn accept(&mut self, score: f32) -> Next {
        Next::Accept(self.verdict(score))
    }

    fn verdict(&mut self, score: f32) -> Verdict {
        let verdict = Verdict {
            score,
            flagged: score < self.settings.flag_below,
            raw_scores: self.attempts.iter().map(|attempt| attempt.raw_score).collect(),
            kept: self.best(),
        };
        self.restart();
        verdict
    }
}
