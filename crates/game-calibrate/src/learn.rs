//! Learns the edit, online: each step draws answers under the edit so far, labels them, and
//! moves towards the better ones. A prompt is thus read once in a pass, and none is kept.

mod lesson;
mod objective;
mod restraint;

use candle_core::{Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer, ParamsAdamW};
use game_core::HeadEdit;

pub use self::lesson::{Lesson, Teacher};
use self::objective::Weights;
use self::restraint::Restraint;
use crate::case::{Case, Truth};

const RATE: f64 = 0.045;
/// Little momentum, so that the restraints act soon.
const ADAM: ParamsAdamW = ParamsAdamW { lr: RATE, beta1: 0.8, beta2: 0.99, eps: 1e-8, weight_decay: 0.02 };
/// The last share of the steps, over which the rate falls to 0. An edit that is refined cools from the start.
const COOLING: f64 = 0.6;
/// Whole answers differ mostly in wording, so the gradient that compares them is mostly noise. That of a
/// gold answer's few tokens points the same way, with five times the signal, so it leads at first.
const LEADING: Weights = Weights { gold: 4.0, anchor: 0.04, declines: [0.4, -0.06] };
/// It also makes answers terse and summaries copy, and would drown out the restraints, so it ends with the cooling's start.
const SETTLING: Weights = Weights { gold: 0.0, anchor: 0.025, declines: [0.2, -0.04] };
/// `[decay, flat, sink, sharpen]` per unit of parameter. `decay` adds nothing to `sink`, and `sharpen` is potent.
const COLUMNS: [f32; 4] = [0.0, 1.0, 1.0, 0.3];
/// A prompt's gradient is cut to this many times the usual size, since a few are vast.
const CLIP: f32 = 1.5;

/// Each has its own habits of length and copying.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Task {
    Questions,
    Judged,
    Unanswerable,
}

impl Task {
    pub const ALL: [Self; 3] = [Self::Questions, Self::Judged, Self::Unanswerable];

    pub fn of(case: &Case) -> Self {
        match case.truth {
            Truth::Answers(_) => Self::Questions,
            Truth::Judged => Self::Judged,
            Truth::Absent => Self::Unanswerable,
        }
    }
}

pub struct Learner {
    parameters: Var,
    optimizer: AdamW,
    steps: usize,
    /// Whether it started from no edit.
    fresh: bool,
    done: usize,
    /// The optimizer's own steps.
    warmth: f64,
    /// The sum of gradients' norms, and their count, both fading.
    norms: (f32, f32),
    /// By [`Task`].
    restraints: [Restraint; 3],
}

impl Learner {
    /// `start` is layer-major. Its `decay` is dropped.
    pub fn new(start: &[HeadEdit], steps: usize, batch: usize) -> anyhow::Result<Self> {
        let columns = start.iter().flat_map(|&head| <[f32; 4]>::from(head)).zip(COLUMNS.iter().cycle());
        let values: Vec<_> = columns.map(|(x, &scale)| if scale == 0.0 { 0.0 } else { x / scale }).collect();
        let fresh = values.iter().all(|&x| x == 0.0);
        let parameters = Var::from_vec(values, (start.len(), 4), &Device::Cpu)?;
        let optimizer = AdamW::new(vec![parameters.clone()], ADAM)?;
        Ok(Self {
            parameters,
            optimizer,
            steps,
            fresh,
            done: 0,
            warmth: 0.0,
            norms: (0.0, 0.0),
            restraints: Task::ALL.map(|task| Restraint::new(task, batch)),
        })
    }

    /// Layer-major.
    pub fn edit(&self) -> anyhow::Result<Vec<HeadEdit>> {
        let heads = self.parameters.to_vec2::<f32>()?.into_iter();
        Ok(heads
            .map(|head| std::array::from_fn(|column| head[column] * COLUMNS[column] + 0.0).into())
            .collect())
    }

    /// 1 until the cooling starts, and then falling to 0.
    fn heat(&self) -> f64 {
        let cooling = if self.fresh { COOLING } else { 1.0 };
        ((1.0 - self.done as f64 / self.steps as f64) / cooling).min(1.0)
    }

    fn weights(&self) -> Weights {
        if self.fresh && self.heat() == 1.0 { LEADING } else { SETTLING }
    }

    pub fn step(&mut self, lesson: &Lesson) -> anyhow::Result<()> {
        let mut sum = vec![0.0; self.parameters.elem_count()];
        for gradient in &lesson.gradients {
            let gradient: Vec<_> = gradient
                .iter()
                .flat_map(|&head| <[f32; 4]>::from(head))
                .zip(COLUMNS.iter().cycle())
                .map(|(x, scale)| x * scale)
                .collect();
            let norm = gradient.iter().map(|x| x * x).sum::<f32>().sqrt();
            if norm.is_normal() {
                self.norms = (0.98 * self.norms.0 + norm, 0.98 * self.norms.1 + 1.0);
                let factor = (CLIP * self.norms.0 / self.norms.1 / norm).min(1.0);
                sum.iter_mut().zip(gradient).for_each(|(sum, x)| *sum -= factor * x);
            }
        }
        // Adam's first steps are full-sized, whatever the evidence.
        self.warmth += 1.0;
        self.optimizer.set_learning_rate(RATE * (self.warmth / 5.0).min(1.0) * self.heat());
        // A loss whose gradient is `sum`.
        let sum = Tensor::from_vec(sum, self.parameters.shape(), &Device::Cpu)?;
        self.optimizer.backward_step(&(self.parameters.as_tensor() * sum)?.sum_all()?)?;
        let weights = self.weights();
        self.done += 1;
        // Adam remembers how large gradients have been, and the next ones are smaller.
        if self.weights() != weights {
            (self.optimizer, self.warmth) = (AdamW::new(vec![self.parameters.clone()], ADAM)?, 0.0);
        }
        lesson.trials.iter().for_each(|trial| self.restraints[trial.task as usize].observe(trial));
        Ok(())
    }

    /// How greedy answers to the latest prompts compare with plain ones. After the first pass, it has seen them before.
    pub fn status(&self) -> String {
        self.restraints.iter().filter_map(Restraint::status).collect::<Vec<_>>().join("; ")
    }
}
