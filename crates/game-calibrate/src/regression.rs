//! Logistic regression with a ridge penalty, by L-BFGS.

use std::cell::RefCell;

use argmin::core::{CostFunction, Executor, Gradient, State};
use argmin::solver::linesearch::MoreThuenteLineSearch;
use argmin::solver::quasinewton::LBFGS;
use game_core::{Detector, sigmoid};
use rayon::prelude::*;

/// Rows per task. It is fixed, so that sums do not depend on the number of threads.
const ROWS: usize = 256;

/// Features, and whether their text was faithful.
pub type Example = (Vec<f32>, bool);

/// The mean log loss, plus `penalty` times the squared weights.
pub struct Regression<'a> {
    pub examples: &'a [Example],
    /// The features' means. The intercept takes them up, so they only speed the fit.
    pub means: &'a [f32],
    /// A weight is penalized as if its feature were multiplied by this. Later features are not read.
    pub scales: &'a [f32],
    pub penalty: f64,
}

/// The line search asks for a point's cost and gradient apart, and one pass gives both.
struct Problem<'a>(&'a Regression<'a>, RefCell<(Vec<f64>, f64, Vec<f64>)>);

pub fn log_loss(logit: f32, faithful: bool) -> f64 {
    let margin = f64::from(if faithful { logit } else { -logit });
    (-margin.abs()).exp().ln_1p() + (-margin).max(0.0)
}

/// In lanes, so that it vectorizes.
fn centred_dot(weights: &[f32], features: &[f32], means: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for ((weights, features), means) in weights.chunks(16).zip(features.chunks(16)).zip(means.chunks(16)) {
        for (((lane, weight), x), mean) in lanes.iter_mut().zip(weights).zip(features).zip(means) {
            *lane += weight * (x - mean);
        }
    }
    lanes.iter().sum()
}

impl Regression<'_> {
    pub fn fit(&self) -> anyhow::Result<Detector> {
        let solver = LBFGS::new(MoreThuenteLineSearch::new(), 10)
            .with_tolerance_cost(1e-6)?
            .with_tolerance_grad(1e-5)?;
        let start = vec![0.0; self.scales.len() + 1];
        let result = Executor::new(Problem(self, RefCell::default()), solver)
            .configure(|state| state.param(start.clone()).max_iters(150))
            .run()?;
        let best = result.state().get_best_param().unwrap_or(&start);
        let weights = self.weights(best);
        let shift: f64 =
            weights.iter().zip(self.means).map(|(&weight, &mean)| f64::from(weight) * f64::from(mean)).sum();
        Ok(Detector { intercept: (best[weights.len()] - shift) as f32, weights, answer: None })
    }

    fn weights(&self, point: &[f64]) -> Vec<f32> {
        point.iter().zip(self.scales).map(|(&weight, scale)| weight as f32 * scale).collect()
    }

    fn evaluate(&self, point: &[f64]) -> (f64, Vec<f64>) {
        let (weights, len, count) = (self.weights(point), self.scales.len(), self.examples.len() as f64);
        let part = |examples: &[Example]| {
            let (mut loss, mut sums) = (0.0, vec![0.0; len + 1]);
            for (features, faithful) in examples {
                let logit = centred_dot(&weights, features, self.means) + point[len] as f32;
                let error = sigmoid(logit) - f32::from(*faithful);
                loss += log_loss(logit, *faithful);
                sums[..len]
                    .iter_mut()
                    .zip(features)
                    .zip(self.means)
                    .for_each(|((sum, x), mean)| *sum += error * (x - mean));
                sums[len] += error;
            }
            (loss, sums)
        };
        let mut cost = self.penalty * point[..len].iter().map(|weight| weight * weight).sum::<f64>();
        let mut gradient: Vec<_> =
            point[..len].iter().map(|weight| 2.0 * self.penalty * weight).chain([0.0]).collect();
        for (loss, sums) in self.examples.par_chunks(ROWS).map(part).collect::<Vec<_>>() {
            cost += loss / count;
            let scaled = sums.iter().zip(self.scales.iter().chain(&[1.0]));
            gradient
                .iter_mut()
                .zip(scaled)
                .for_each(|(total, (sum, scale))| *total += f64::from(sum * scale) / count);
        }
        (cost, gradient)
    }
}

impl Problem<'_> {
    fn at(&self, point: &[f64]) -> (f64, Vec<f64>) {
        let mut last = self.1.borrow_mut();
        if last.0 != point {
            let (cost, gradient) = self.0.evaluate(point);
            *last = (point.to_vec(), cost, gradient);
        }
        (last.1, last.2.clone())
    }
}

impl CostFunction for Problem<'_> {
    type Param = Vec<f64>;
    type Output = f64;

    fn cost(&self, point: &Vec<f64>) -> anyhow::Result<f64> {
        Ok(self.at(point).0)
    }
}

impl Gradient for Problem<'_> {
    type Param = Vec<f64>;
    type Gradient = Vec<f64>;

    fn gradient(&self, point: &Vec<f64>) -> anyhow::Result<Vec<f64>> {
        Ok(self.at(point).1)
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn it_recovers_the_weights_that_made_the_labels() {
        let rng = &mut rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let truth = Detector { weights: vec![2.0, -0.1, 0.0], intercept: -7.0, answer: None };
        let example = |_| {
            let features = vec![
                rng.random_range(3.0..5.0),
                rng.random_range(0.0..20.0),
                rng.random_range(-1.0..1.0),
                9.0,
            ];
            let faithful = rng.random::<f32>() < sigmoid(truth.logit(&features));
            (features, faithful)
        };
        let examples: Vec<_> = (0..20_000).map(example).collect();
        let fit = |penalty| {
            Regression { examples: &examples, means: &[4.0, 10.0, 0.0], scales: &[1.0, 0.1, 1.0], penalty }
                .fit()
                .unwrap()
        };
        let fitted = fit(1e-7);
        assert!(
            examples
                .iter()
                .all(|(features, _)| (fitted.logit(features) - truth.logit(features)).abs() < 0.15),
            "{fitted:?}"
        );
        assert!(fit(10.0).weights[0] < 0.02);
    }
}
