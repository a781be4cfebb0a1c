//! From labelled answers to detectors for chunks and for whole answers.

use anyhow::{Context, ensure};
use game_core::{Detector, Features, ModelId, sigmoid};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::answer::Answer;
use crate::label::Label;
use crate::regression::{Example, Regression, log_loss};
use crate::statistics::{Reservoir, Scored, auroc, mean};

const MAX_CHUNKS: usize = 45_000;
const MAX_ANSWERS: usize = 25_000;
/// Strongest first. The search ends once the held-out loss rises.
const PENALTIES: [f64; 7] = [3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003];
/// Two features would be lost among thousands under one penalty.
const LOGPROB_SCALE: f32 = 6.0;

/// One answer, as detectors see it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub chunks: Vec<Example>,
    pub answer: Option<Example>,
}

impl Sample {
    /// The answer's chunks must carry their features.
    pub fn new(answer: &Answer, label: &Label) -> Self {
        let (mut chunks, mut sums) = (Vec::new(), Vec::new());
        for (tokens, chunk) in &answer.chunks {
            let features = chunk.features.as_ref().expect("features were asked for");
            let share = tokens.len() as f32 / answer.tokens.len() as f32;
            sums.resize(features.len(), 0.0);
            sums.iter_mut().zip(features).for_each(|(sum, x)| *sum += share * x);
            chunks.extend(
                label.of(answer.code_points(tokens.clone())).map(|faithful| (features.clone(), faithful)),
            );
        }
        Self { chunks, answer: Some((sums, label.is_faithful())) }
    }
}

pub fn scored<'a>(detector: &Detector, examples: impl IntoIterator<Item = &'a Example>) -> Vec<Scored> {
    examples.into_iter().map(|(features, faithful)| (sigmoid(detector.logit(features)), *faithful)).collect()
}

/// Examples of one kind, in bounded memory. Some are held out, to choose the penalty.
struct Pool([Reservoir<Example>; 2]);

/// The held-out AUROC under each set of features.
pub type Ablation = Vec<(Features, f32)>;

impl Pool {
    fn new(capacity: usize) -> Self {
        Self([capacity * 4 / 5, capacity / 5].map(Reservoir::new))
    }

    fn check(&self) -> anyhow::Result<()> {
        let all = || self.0.iter().flat_map(|reservoir| &reservoir.items);
        let (wrong, count) = (all().filter(|example| !example.1).count(), all().count());
        ensure!(
            wrong > 0 && wrong < count,
            "{wrong} of its {count} examples are wrong, and it needs some of each kind"
        );
        Ok(())
    }

    /// The paper's is scikit-learn's default: raw ratios, and C = 1.
    fn fit_lookback(&self, model: &ModelId) -> anyhow::Result<Detector> {
        let (all, heads) = (self.0.iter().flat_map(|reservoir| &reservoir.items), model.all_heads());
        let examples: &Vec<_> =
            &all.map(|(features, faithful)| (features[..heads].to_vec(), *faithful)).collect();
        let (means, _) = standardize(examples, model, Features::Lookback);
        Regression {
            examples,
            means: &means,
            scales: &vec![1.0; heads],
            penalty: 0.5 / examples.len() as f64,
        }
        .fit()
    }

    fn fit(&self, model: &ModelId, features: Features) -> anyhow::Result<(Detector, Ablation)> {
        let (examples, fitted) = ([&self.0[0].items[..], &self.0[1].items].concat(), self.0[0].items.len());
        let (means, scales) = standardize(&examples, model, features);
        let fit = |examples, features, penalty| {
            Regression { examples, means: &means, scales: &scales[..model.feature_len(features)], penalty }
                .fit()
        };
        let (training, held_out) = examples.split_at(fitted);
        let mut best = (f64::INFINITY, PENALTIES[0]);
        for penalty in PENALTIES {
            let detector = fit(training, features, penalty)?;
            let loss = held_out
                .iter()
                .map(|(features, faithful)| log_loss(detector.logit(features), *faithful))
                .sum();
            if loss >= best.0 {
                break;
            }
            best = (loss, penalty);
        }
        let mut ablation = Vec::new();
        for &set in <Features as strum::VariantArray>::VARIANTS.iter().filter(|&&set| set <= features) {
            ablation.extend(auroc(&scored(&fit(training, set, best.1)?, held_out)).map(|auroc| (set, auroc)));
        }
        Ok((fit(&examples, features, best.1)?, ablation))
    }
}

/// Each feature's mean, and the factor that gives it unit variance.
fn standardize(examples: &[Example], model: &ModelId, features: Features) -> (Vec<f32>, Vec<f32>) {
    let logprobs = model.feature_len(Features::Attention)..model.feature_len(Features::Logprobs);
    let feature = |index: usize| {
        let values = || examples.iter().map(|(features, _)| features[index]);
        let centre = mean(values()).unwrap_or(0.0);
        let deviation = mean(values().map(|x| (x - centre).powi(2))).unwrap_or(0.0).sqrt();
        // The floor keeps a feature that hardly varies from amplifying rounding.
        (centre, if logprobs.contains(&index) { LOGPROB_SCALE } else { 1.0 } / deviation.max(0.01))
    };
    (0..model.feature_len(features)).into_par_iter().map(feature).unzip()
}

/// What one detector is fitted on.
pub struct Samples {
    chunks: Pool,
    answers: Pool,
}

impl Samples {
    pub fn new() -> Self {
        Self { chunks: Pool::new(MAX_CHUNKS), answers: Pool::new(MAX_ANSWERS) }
    }

    pub fn push(&mut self, sample: Sample, held_out: bool) {
        sample.chunks.into_iter().for_each(|chunk| self.chunks.0[usize::from(held_out)].push(chunk));
        sample.answer.into_iter().for_each(|answer| self.answers.0[usize::from(held_out)].push(answer));
    }

    pub fn fit(&self, name: &str, model: &ModelId, features: Features) -> anyhow::Result<Fitted> {
        tracing::info!("fitting the detector for {name}, on features up to {features}");
        self.chunks
            .check()
            .and(self.answers.check())
            .with_context(|| format!("cannot fit the detector for {name}"))?;
        if features == Features::Lookback {
            let detector = both(self.chunks.fit_lookback(model)?, self.answers.fit_lookback(model)?);
            return Ok(Fitted { detector, ablations: Default::default() });
        }
        let ((chunk, by_chunk), (answer, by_answer)) =
            (self.chunks.fit(model, features)?, self.answers.fit(model, features)?);
        Ok(Fitted { detector: both(chunk, answer), ablations: [by_chunk, by_answer] })
    }
}

fn both(chunk: Detector, answer: Detector) -> Detector {
    Detector { answer: Some(Box::new(answer)), ..chunk }
}

pub struct Fitted {
    pub detector: Detector,
    /// For chunks, and for answers.
    pub ablations: [Ablation; 2],
}

/// Shifts a detector so that, on samples from the very attention that it will read, its mean score is
/// the share that is faithful. Returns the shift of a chunk's logit.
pub fn recentre(detector: &mut Detector, samples: &[&Sample]) -> f32 {
    fn shift<'a>(detector: &mut Detector, examples: impl Iterator<Item = &'a Example>) -> f32 {
        let logits: Vec<_> =
            examples.map(|(features, faithful)| (detector.logit(features), *faithful)).collect();
        // Newton's method, under a prior that keeps a few samples from moving it far.
        const PRIOR: f32 = 10.0;
        let mut shift = 0.0;
        for _ in 0..50 {
            let excess: f32 =
                logits.iter().map(|&(logit, faithful)| sigmoid(logit + shift) - f32::from(faithful)).sum();
            shift -= (excess + PRIOR * shift) / (logits.len() as f32 / 4.0 + PRIOR);
        }
        detector.intercept += shift;
        shift
    }
    if let Some(answer) = &mut detector.answer {
        shift(answer, samples.iter().flat_map(|sample| &sample.answer));
    }
    shift(detector, samples.iter().flat_map(|sample| &sample.chunks))
}
