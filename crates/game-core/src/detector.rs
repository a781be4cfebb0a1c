use serde::{Deserialize, Serialize};

/// A logistic regression on a chunk's [`Features`](crate::Features).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Detector {
    pub weights: Vec<f32>,
    pub intercept: f32,
    /// For the whole answer. Its logit is the mean of this over the chunks, weighted by their tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<Box<Detector>>,
}

pub fn sigmoid(logit: f32) -> f32 {
    (1.0 / (1.0 + (-f64::from(logit)).exp())) as f32
}

/// The inverse of [`sigmoid`]. A score that has rounded to 0 or 1 gives about ±16.
pub fn logit(score: f32) -> f32 {
    let score = score.clamp(f32::EPSILON, 1.0 - f32::EPSILON);
    (score / (1.0 - score)).ln()
}

impl Detector {
    /// The log-odds that a chunk is faithful. Features past the weights are not read.
    pub fn logit(&self, features: &[f32]) -> f32 {
        let terms = self.weights.iter().zip(features).map(|(&w, &x)| f64::from(w) * f64::from(x));
        (terms.sum::<f64>() + f64::from(self.intercept)) as f32
    }

    /// The paper's Δ: the sign of the score's gradient per feature, or 0 where it is under `epsilon`.
    pub fn direction(&self, score: f32, epsilon: f32) -> impl Iterator<Item = f32> {
        self.weights.iter().map(move |weight| {
            let gradient = score * (1.0 - score) * weight;
            if gradient == 0.0 || gradient.abs() < epsilon { 0.0 } else { gradient.signum() }
        })
    }
}
