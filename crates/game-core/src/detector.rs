use serde::{Deserialize, Serialize};

/// A logistic regression on a chunk's mean lookback ratios.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Detector {
    /// One per layer and query head, layer-major.
    pub weights: Vec<f32>,
    pub intercept: f32,
}

impl Detector {
    /// The probability that a chunk with these features is faithful.
    pub fn score(&self, features: impl Iterator<Item = f32>) -> f32 {
        let terms = self.weights.iter().zip(features).map(|(&w, x)| f64::from(w) * f64::from(x));
        let logit = terms.sum::<f64>() + f64::from(self.intercept);
        (1.0 / (1.0 + (-logit).exp())) as f32
    }

    /// The paper's Δ: the sign of the score's gradient per head, or 0 where it is under `epsilon`.
    pub fn direction(&self, score: f32, epsilon: f32) -> impl Iterator<Item = f32> {
        self.weights.iter().map(move |weight| {
            let gradient = score * (1.0 - score) * weight;
            if gradient == 0.0 || gradient.abs() < epsilon { 0.0 } else { gradient.signum() }
        })
    }
}
