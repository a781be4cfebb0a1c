//! Choosing a token from a row of logits, without sorting the vocabulary.

use std::cell::RefCell;

use super::math;
use super::memory::grown;
use super::simd::{Isa, Kernel, Simd};
use crate::{Draw, Logprobs, Pick, Picked, Target};

/// Tokens summed at a time while looking for the one that was drawn.
const STRIDE: usize = 256;

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

pub fn pick(isa: Isa, logits: &[f32], pick: &Pick) -> Picked {
    SCRATCH.with_borrow_mut(|scratch| isa.run(Picker { logits, pick, scratch: grown(scratch, logits.len()) }))
}

struct Picker<'a> {
    logits: &'a [f32],
    pick: &'a Pick,
    scratch: &'a mut [f32],
}

impl Kernel for Picker<'_> {
    type Output = Picked;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Picked {
        let Self { logits, pick, scratch } = self;
        if !math::sum(logits).is_finite() {
            return Picked { token: None, logprobs: None };
        }
        let token = match &pick.target {
            Target::Given(token) => *token,
            Target::Draw(settings) => {
                scratch.copy_from_slice(logits);
                draw(simd, scratch, settings)
            }
        };
        let mut logprobs = None;
        if let Some(count) = pick.logprobs {
            scratch.copy_from_slice(logits);
            let highest = math::max(logits);
            let log_total = math::exponentiate(simd, scratch, highest, 1.0).ln();
            let logprob = |token: u32| logits[token as usize] - highest - log_total;
            let top = likeliest(logits, f32::NEG_INFINITY, count)
                .into_iter()
                .map(|(token, _)| (token, logprob(token)));
            logprobs = Some(Logprobs { chosen: logprob(token), top: top.collect() });
        }
        Picked { token: Some(token), logprobs }
    }
}

/// Up to `count` tokens whose value is over `floor`, highest first. The lower id wins a tie.
#[inline(always)]
fn likeliest(values: &[f32], mut floor: f32, count: usize) -> Vec<(u32, f32)> {
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut found = Vec::new();
    for (run, values) in values.chunks(STRIDE).enumerate() {
        if count == 0 || math::max(values) <= floor {
            continue;
        }
        found.extend(
            ((run * STRIDE) as u32..).zip(values.iter().copied()).filter(|&(_, value)| value > floor),
        );
        if found.len() / 2 >= count {
            floor = found.select_nth_unstable_by(count - 1, order).1.1;
            found.truncate(count);
        }
    }
    found.sort_unstable_by(order);
    found.truncate(count);
    found
}

#[inline(always)]
fn draw<S: Simd>(simd: S, logits: &mut [f32], draw: &Draw) -> u32 {
    for &token in &draw.repeated {
        let logit = &mut logits[token as usize];
        *logit =
            if *logit > 0.0 { *logit / draw.repetition_penalty } else { *logit * draw.repetition_penalty };
    }
    for &(token, bias) in &draw.bias {
        logits[token as usize] += bias;
    }
    let highest = math::max(logits);
    let best = logits.iter().position(|&logit| logit == highest).unwrap_or(0) as u32;
    if !draw.temperature.recip().is_finite() {
        return best;
    }

    // The best token now weighs 1.
    let mut total = math::exponentiate(simd, logits, highest, draw.temperature.recip());
    let weights = logits;
    if draw.min_p > 0.0 {
        weights.iter_mut().for_each(|weight| *weight = if *weight < draw.min_p { 0.0 } else { *weight });
        total = math::sum(weights);
    }
    if draw.top_k == 0 && draw.top_p >= 1.0 {
        let mut left = draw.uniform * f64::from(total);
        for (run, weights) in weights.chunks(STRIDE).enumerate() {
            let mass = f64::from(math::sum(weights));
            if left < mass {
                return walk(((run * STRIDE) as u32..).zip(weights.iter().copied()), left).unwrap_or(best);
            }
            left -= mass;
        }
        return best;
    }

    let mut kept = if draw.top_k > 0 {
        let kept = likeliest(weights, 0.0, draw.top_k);
        total = kept.iter().map(|(_, weight)| weight).sum();
        kept
    } else {
        // Tokens this light cannot together weigh what top_p leaves out, so none of them is in the nucleus.
        likeliest(weights, 0.99 * (1.0 - draw.top_p) * total / weights.len() as f32, usize::MAX)
    };
    let mut mass = 0.0;
    kept.retain(|&(_, weight)| {
        let inside = mass == 0.0 || mass < f64::from(draw.top_p * total);
        mass += if inside { f64::from(weight) } else { 0.0 };
        inside
    });
    walk(kept.into_iter(), draw.uniform * mass).unwrap_or(best)
}

/// The token at which the running sum of weights passes `left`.
#[inline(always)]
fn walk(mut weights: impl Iterator<Item = (u32, f32)>, mut left: f64) -> Option<u32> {
    weights.find_map(|(token, weight)| {
        left -= f64::from(weight);
        (left < 0.0).then_some(token)
    })
}
