//! Keeps the gain from coming out of length or copying.
//!
//! Longer answers match more often, shorter summaries err less, and copies are always entailed.
//! So each has a price in the objective, and feedback from greedy answers sets it.

use serde::{Deserialize, Serialize};

use super::Task;

/// The length to hold, relative to plain answers, for questions and for judged text. Plain summaries
/// often run on until they are cut off.
const LENGTHS: [f32; 2] = [1.09, 0.78];
/// The most by which the share of copied 4-grams may rise, for the same two. It is a mean over all
/// wordings, and one-sentence summaries rise by far more than the rest.
const MAX_COPYING: [f32; 2] = [0.08, 0.02];
/// Many prompts never end a summary early, so the length may stay over its mark. Pulling harder than
/// this only makes the others terse.
const MAX_STOPPING: f32 = 3.2;
/// About where the prices settle for summaries. From 0, they would take hundreds of rows to get there.
const JUDGED: Prices = Prices { length: 0.0, copying: 0.3, stopping: 2.0 };
/// Tokens per unit of length in a reward.
const TOKENS: f32 = 30.0;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Measures {
    pub right: bool,
    pub tokens: usize,
    pub copied: f32,
}

/// One prompt's answers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub task: Task,
    /// Both are greedy.
    pub plain: Measures,
    pub edited: Measures,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Prices {
    /// For questions.
    pub length: f32,
    /// Of each token that copies.
    pub copying: f32,
    /// What to add to the log-odds of ending after a sentence.
    pub stopping: f32,
}

impl Prices {
    pub fn of_length(&self, tokens: usize) -> f32 {
        self.length * tokens as f32 / TOKENS
    }
}

/// Sums over trials, in which old ones fade.
#[derive(Default)]
struct Sums {
    count: f32,
    gain: f32,
    plain_tokens: f32,
    edited_tokens: f32,
    copying: f32,
}

pub struct Restraint {
    task: Task,
    /// A step's prompts, in tens. Prices must move with the steps, however many trials each has.
    scale: f32,
    recent: Sums,
    /// Longer, as the gain is noisy.
    shown: Sums,
    accumulated: Prices,
}

impl Sums {
    fn add(&mut self, Trial { plain, edited, .. }: &Trial, memory: f32) {
        for (sum, x) in [
            (&mut self.count, 1.0),
            (&mut self.gain, f32::from(edited.right) - f32::from(plain.right)),
            (&mut self.plain_tokens, plain.tokens as f32),
            (&mut self.edited_tokens, edited.tokens as f32),
            (&mut self.copying, edited.copied - plain.copied),
        ] {
            *sum = *sum * (1.0 - memory.recip()) + x;
        }
    }
}

impl Restraint {
    pub fn new(task: Task, batch: usize) -> Self {
        let accumulated = if task == Task::Judged { JUDGED } else { Prices::default() };
        Self {
            task,
            scale: batch as f32 / 10.0,
            recent: Sums::default(),
            shown: Sums::default(),
            accumulated,
        }
    }

    /// How far length, as a log ratio, and copying are over their marks.
    fn excess(&self) -> [f32; 2] {
        let Some(length) = LENGTHS.get(self.task as usize) else { return [0.0; 2] };
        // As if a step of unchanged answers had come first, so that the first few move nothing much.
        let Sums { count, plain_tokens, edited_tokens, copying, .. } = self.recent;
        let unchanged = 10.0 * self.scale;
        let ratio = (edited_tokens + unchanged * TOKENS) / (plain_tokens + unchanged * TOKENS);
        [(ratio / length).ln(), copying / (count + unchanged) - MAX_COPYING[self.task as usize]]
    }

    pub fn observe(&mut self, trial: &Trial) {
        self.recent.add(trial, 40.0 * self.scale);
        self.shown.add(trial, 150.0 * self.scale);
        let [length, copying] = self.excess().map(|excess| excess / self.scale);
        self.accumulated.length = (self.accumulated.length + 0.003 * length).clamp(-0.6, 0.6);
        self.accumulated.stopping = (self.accumulated.stopping + 0.02 * length).clamp(-3.0, 3.0);
        self.accumulated.copying = (self.accumulated.copying + 0.01 * copying).clamp(0.0, 0.7);
    }

    pub fn prices(&self) -> Prices {
        let [length, copying] = self.excess();
        Prices {
            length: self.accumulated.length + 0.8 * length,
            stopping: (self.accumulated.stopping + 4.0 * length).min(MAX_STOPPING),
            copying: (self.accumulated.copying + 1.2 * copying).max(0.0),
        }
    }

    pub fn status(&self) -> Option<String> {
        let Sums { count, gain, plain_tokens, edited_tokens, copying } = self.shown;
        tracing::debug!(task = %self.task, excess = ?self.excess(), prices = ?self.prices());
        (count > 0.0).then(|| {
            let (gain, length, copying) =
                (100.0 * gain / count, edited_tokens / plain_tokens, 100.0 * copying / count);
            format!("{} {gain:+.0} points, length {length:.2}, copying {copying:+.0}", self.task)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prices(task: Task, edited: Measures) -> Prices {
        let (mut restraint, plain) =
            (Restraint::new(task, 10), Measures { right: true, tokens: 40, copied: 0.3 });
        (0..100).for_each(|_| restraint.observe(&Trial { task, plain, edited }));
        restraint.prices()
    }

    #[test]
    fn what_drifts_gets_a_price_that_pushes_it_back() {
        let longer = prices(Task::Questions, Measures { right: true, tokens: 55, copied: 0.3 });
        assert!(longer.length > 0.1 && longer.copying == 0.0, "{longer:?}");
        let terse_copies = prices(Task::Judged, Measures { right: true, tokens: 20, copied: 0.5 });
        assert!(
            terse_copies.stopping < JUDGED.stopping - 1.0 && terse_copies.copying > JUDGED.copying + 0.2,
            "{terse_copies:?}"
        );
    }
}
