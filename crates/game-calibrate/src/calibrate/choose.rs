//! Which of the settings that were tried becomes the default.

use game_core::{Mode, Settings};
use serde::{Deserialize, Serialize};

use crate::detectors::Sample;
use crate::learn::Task;
use crate::statistics::{self, mean, paired};

const MAX_ADDED_TIME: f32 = 0.1;
/// The range of an answer's mean length, relative to plain decoding's.
const LENGTHS: std::ops::RangeInclusive<f32> = 0.7..=1.15;
/// The most by which the share of copied 4-grams may rise.
const MAX_COPYING: f32 = 0.1;

/// One candidate's answer to one row.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub task: Task,
    /// Both are `None` where the verdict could not be read.
    pub right: Option<bool>,
    pub sample: Option<Sample>,
    pub tokens: usize,
    pub copied: Option<f32>,
    /// In written tokens.
    pub time: f32,
    pub chunks: Vec<statistics::Scored>,
}

pub fn name(settings: &Settings) -> String {
    match settings {
        Settings { mode: Mode::Detect, .. } => "plain".into(),
        Settings { mode, eta, max_attempts: 1, .. } => format!("{mode} at eta {eta}"),
        Settings { mode, eta, lambda, .. } => format!("{mode} at eta {eta}, retrying under {lambda}"),
    }
}

fn gain(ours: &[Outcome], theirs: &[Outcome], of: impl Fn(Task) -> bool) -> Option<(f32, f32)> {
    paired(
        ours.iter()
            .zip(theirs)
            .filter(|(ours, _)| of(ours.task))
            .map(|(ours, theirs)| (ours.right, theirs.right)),
    )
}

/// The index of the best candidate, where the first is plain decoding. One must beat the best before it
/// by a standard error, or noise would choose.
pub fn choose(
    candidates: &[Settings],
    outcomes: &[Vec<Outcome>],
    mut record: impl FnMut(String, f32),
) -> usize {
    let (plain, mut best) = (&outcomes[0], 0);
    for task in Task::ALL {
        let right = plain.iter().filter(|outcome| outcome.task == task).filter_map(|outcome| outcome.right);
        mean(right.map(f32::from))
            .into_iter()
            .for_each(|right| record(format!("plain: {task} right"), right));
    }
    for (index, (settings, ours)) in candidates.iter().zip(outcomes).enumerate().skip(1) {
        let mut record = |what: &str, value| record(format!("{}: {what}", name(settings)), value);
        let means = |of: &dyn Fn(&Outcome) -> Option<f32>| {
            mean(ours.iter().filter_map(of)).zip(mean(plain.iter().filter_map(of)))
        };
        let added_time = means(&|outcome| Some(outcome.time)).map_or(0.0, |(ours, plain)| ours / plain - 1.0);
        record("added time", added_time);
        let mut allowed = added_time <= MAX_ADDED_TIME;
        for task in Task::ALL {
            let Some((gain, error)) = gain(ours, plain, |other| other == task) else { continue };
            record(&format!("{task} gain"), gain);
            if task == Task::Unanswerable {
                allowed &= gain + error >= 0.0;
                continue;
            }
            if let Some((ours, plain)) = means(&|outcome| outcome.copied.filter(|_| outcome.task == task)) {
                record(&format!("{task} copying"), ours - plain);
                allowed &= ours - plain <= MAX_COPYING;
            }
            if let Some((ours, plain)) =
                means(&|outcome| (outcome.task == task).then_some(outcome.tokens as f32))
            {
                record(&format!("{task} length"), ours / plain);
                allowed &= LENGTHS.contains(&(ours / plain));
            }
        }
        if allowed && gain(ours, &outcomes[best], |_| true).is_some_and(|(gain, error)| gain > error) {
            best = index;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Forty questions, the first `right` of them answered, then ten with no answer, half of them declined.
    fn outcomes(right: usize, change: impl Fn(&mut Outcome)) -> Vec<Outcome> {
        let outcome = |row| {
            let (task, right) =
                if row < 40 { (Task::Questions, row < right) } else { (Task::Unanswerable, row < 45) };
            Outcome {
                task,
                right: Some(right),
                sample: None,
                tokens: 20,
                copied: Some(0.3),
                time: 1.0,
                chunks: Vec::new(),
            }
        };
        let mut outcomes: Vec<_> = (0..50).map(outcome).collect();
        outcomes.iter_mut().for_each(change);
        outcomes
    }

    #[test]
    fn a_gain_that_is_bought_with_time_length_copying_or_never_declining_is_passed_over() {
        let chosen = |right, change: fn(&mut Outcome)| {
            let all = [outcomes(10, |_| {}), outcomes(20, |_| {}), outcomes(right, change)];
            choose(&[Settings::PAPER; 3], &all, |_, _| {})
        };
        assert_eq!(chosen(40, |ours| (ours.time, ours.tokens, ours.copied) = (1.09, 22, Some(0.39))), 2);
        assert_eq!(chosen(20, |_| {}), 1);
        assert_eq!(chosen(40, |ours| ours.time = 1.11), 1);
        assert_eq!(chosen(40, |ours| ours.tokens = 24), 1);
        assert_eq!(chosen(40, |ours| ours.tokens = 13), 1);
        assert_eq!(chosen(40, |ours| ours.copied = Some(0.41)), 1);
        assert_eq!(chosen(40, |ours| ours.right = Some(ours.task == Task::Questions)), 1);
    }
}
