//! The loop, as a state machine: told of each token and what the model showed, it says what to run next.

use std::sync::Arc;

use crate::{Edit, EditKey, Features, Mode, Profile, Reading, Settings, sigmoid};

/// A greedy request's last attempt in mode `edit`, which is made at twice η.
const GREEDY_ATTEMPTS: usize = 4;

/// How to make one attempt. With the text before it, this decides every token, so an attempt may be
/// made before it is asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Counted from 0.
    pub attempt: usize,
    pub edit: Option<Edit>,
    /// Replaces a greedy request's, where the attempt must sample.
    pub temperature: Option<f32>,
}

/// What the caller must run after a token.
#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    /// The pass goes on.
    Continue,
    /// Write the chunk again from its start.
    Retry(Plan),
    /// Feed the best attempt's tokens from the chunk's start with no edit, then discard those rows.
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
    /// The chunk's term in the whole answer's logit, if its detector has one.
    pub answer_logit: Option<f32>,
    /// What `score` was read from.
    pub features: Vec<f32>,
}

/// A detector's view of one pass.
#[derive(Clone)]
struct Scored {
    score: f32,
    answer_logit: Option<f32>,
    features: Vec<f32>,
}

struct Attempt {
    raw: Scored,
    tokens: Vec<u32>,
    edited: bool,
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
    features: Features,
    /// Of the current pass.
    tokens: Vec<u32>,
    readings: Vec<Reading>,
}

impl Guard {
    pub fn new(profile: Arc<Profile>, settings: Settings, greedy: bool) -> Self {
        Self {
            features: profile.features(),
            profile,
            settings,
            greedy,
            attempts: Vec::new(),
            rereading: false,
            tokens: Vec::new(),
            readings: Vec::new(),
        }
    }

    /// Forgets the chunk in progress.
    pub fn restart(&mut self) {
        self.attempts.clear();
        self.rereading = false;
        self.tokens.clear();
        self.readings.clear();
    }

    /// How `attempt` is made. Until the first is scored, a later one's plan is a forecast.
    pub fn plan(&self, attempt: usize) -> Plan {
        let temperature = (self.greedy && self.samples(attempt)).then_some(self.profile.retry_temperature);
        Plan { attempt, edit: self.edit(attempt).map(|(_, edit)| edit), temperature }
    }

    /// Whether `attempt` is drawn at random.
    pub fn samples(&self, attempt: usize) -> bool {
        !self.greedy
            || self.settings.mode == Mode::Resample
            || (self.settings.mode == Mode::Steer && attempt > 0)
    }

    /// The most attempts that a chunk can take.
    pub fn max_attempts(&self) -> usize {
        let attempts = self.settings.attempts();
        if self.settings.mode == Mode::Edit && self.greedy { attempts.min(GREEDY_ATTEMPTS) } else { attempts }
    }

    /// The score under which an attempt is followed by another. No score reaches infinity.
    pub fn retry_below(&self) -> f32 {
        if self.settings.mode == Mode::Resample { f32::INFINITY } else { self.settings.lambda }
    }

    /// Index of the finished attempt with the highest raw score; the earlier wins a tie.
    pub fn best(&self) -> usize {
        let score = |index: usize| self.attempts[index].raw.score;
        (0..self.attempts.len()).fold(0, |best, index| if score(index) > score(best) { index } else { best })
    }

    /// Takes a token, and the reading of the query that predicted it. `last` says that the answer ends there.
    pub fn observe(&mut self, token: u32, reading: Reading, last: bool) -> Next {
        self.readings.push(reading);
        self.tokens.push(token);
        let len =
            if self.rereading { self.attempts[self.best()].tokens.len() } else { self.settings.chunk_size };
        if !last && self.tokens.len() < len {
            return Next::Continue;
        }

        let tokens = std::mem::take(&mut self.tokens);
        let key = self.edit(self.attempts.len()).filter(|_| !self.rereading).map(|(key, _)| key);
        let fitted = key.and_then(|key| self.profile.detector_under(key));
        let detector = fitted.unwrap_or(&self.profile.detector);
        let features = self.features.of(&std::mem::take(&mut self.readings));
        let raw_score = sigmoid(detector.logit(&features));
        let answer_logit = detector.answer.as_ref().map(|answer| answer.logit(&features));
        let raw = Scored { score: raw_score, answer_logit, features };
        if self.rereading {
            return self.accept(raw);
        }
        self.attempts.push(Attempt {
            raw,
            tokens,
            edited: key.is_some(),
            honest: key.is_none() || fitted.is_some(),
        });
        if raw_score < self.retry_below() && self.attempts.len() < self.max_attempts() {
            return Next::Retry(self.plan(self.attempts.len()));
        }

        let best = &self.attempts[self.best()];
        // An unedited attempt with the same tokens has already been the re-read.
        let plain_twin = || self.attempts.iter().find(|other| !other.edited && other.tokens == best.tokens);
        match if best.honest { Some(best) } else { plain_twin() } {
            Some(scored) => self.accept(scored.raw.clone()),
            None => {
                self.rereading = true;
                Next::Reread
            }
        }
    }

    fn edit(&self, attempt: usize) -> Option<(EditKey, Edit)> {
        let Settings { mode, eta, .. } = self.settings;
        let (strength, score) = match mode {
            Mode::Steer => (eta, 0.5),
            Mode::Edit if attempt > 0 => {
                (eta * (attempt + 1) as f32 / 2.0, self.attempts.first().map_or(0.5, |first| first.raw.score))
            }
            _ => return None,
        };
        let key = self.settings.edit_key(strength);
        Some((key, self.profile.edit(key, score)?))
    }

    fn accept(&mut self, Scored { score, answer_logit, features }: Scored) -> Next {
        let verdict = Verdict {
            score,
            flagged: score < self.settings.flag_below,
            raw_scores: self.attempts.iter().map(|attempt| attempt.raw.score).collect(),
            kept: self.best(),
            answer_logit,
            features,
        };
        self.restart();
        Next::Accept(verdict)
    }
}
