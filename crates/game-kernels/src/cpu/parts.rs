//! One query's edit and statistics.

use std::ops::Range;

use game_core::{HeadEdit, HeadStats};

use super::math;

/// `exp` of more would overflow, and this already leaves all of the context's mass on one key.
const MAX_SHARPEN: f32 = 40.0;

/// How a query's visible keys divide into sink, context and generated text.
pub struct Parts {
    first_key: usize,
    /// The context without the sink, as indices among the visible keys.
    context: Range<usize>,
}

impl Parts {
    #[inline(always)]
    pub fn new(visible: &Range<usize>, context_len: usize) -> Self {
        let end = context_len.clamp(visible.start, visible.end) - visible.start;
        Self { first_key: visible.start, context: usize::from(visible.start == 0 && end > 0)..end }
    }

    #[inline(always)]
    pub fn edit(&self, scores: &mut [f32], edit: &HeadEdit) {
        let context = &mut scores[self.context.clone()];
        if edit.sharpen != 0.0 {
            let (top, factor) = (math::max(context), edit.sharpen.min(MAX_SHARPEN).exp());
            context.iter_mut().for_each(|score| *score = top + factor * (*score - top));
        }
        context.iter_mut().for_each(|score| *score += edit.flat);
        scores[..self.context.start].iter_mut().for_each(|sink| *sink += edit.sink);
        if edit.decay != 0.0 {
            for (score, position) in scores.iter_mut().zip(self.first_key as i32 + 1..) {
                *score += edit.decay / position as f32;
            }
        }
    }

    /// Turns the gradient of the edited scores into that of the `raw` ones, and returns the edit's.
    #[inline(always)]
    pub fn unedit(&self, mut raw: Vec<f32>, edit: &HeadEdit, gradient: &mut [f32]) -> HeadEdit {
        let (flat, sink) =
            (math::sum(&gradient[self.context.clone()]), math::sum(&gradient[..self.context.start]));
        let (top, factor) = (math::max(&raw[self.context.clone()]), edit.sharpen.min(MAX_SHARPEN).exp());
        let top_key = self.context.clone().find(|&key| raw[key] == top);
        raw.iter_mut().zip(&*gradient).for_each(|(score, gradient)| *score = (*score - top) * gradient);
        let sharpen = factor * math::sum(&raw[self.context.clone()]);
        for ((term, gradient), position) in raw.iter_mut().zip(&*gradient).zip(self.first_key as i32 + 1..) {
            *term = gradient / position as f32;
        }
        gradient[self.context.clone()].iter_mut().for_each(|gradient| *gradient *= factor);
        top_key.into_iter().for_each(|key| gradient[key] += (1.0 - factor) * flat);
        HeadEdit { decay: math::sum(&raw), flat, sink, sharpen }
    }

    /// The sum of `weights` over the visible keys among those at `positions`.
    #[inline(always)]
    pub fn sum(&self, weights: &[f32], positions: Range<usize>) -> f32 {
        let index = |position: usize| position.saturating_sub(self.first_key).min(weights.len());
        math::sum(&weights[index(positions.start)..index(positions.end)])
    }

    /// `weights` sum to `total`.
    #[inline(always)]
    pub fn stats(&self, weights: &[f32], total: f32) -> HeadStats {
        let (context, generated) = (&weights[self.context.clone()], &weights[self.context.end..]);
        let (on_sink, on_context) =
            (weights[..self.context.start].first().copied().unwrap_or(0.0), math::sum(context));
        let c = (on_sink + on_context) / self.context.end.max(1) as f32;
        let g = math::sum(generated) / generated.len().max(1) as f32;
        HeadStats {
            sink: on_sink / total,
            context: on_context / total,
            peak: math::max_abs(context) / total,
            lookback: c / (c + g),
        }
    }
}
