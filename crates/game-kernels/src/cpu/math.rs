//! Element-wise arithmetic, written so that the compiler vectorizes it.

use super::simd::{LANES, Simd};

/// Adding this leaves a small float's nearest integer in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// The smallest scale, which keeps a row of zeros from dividing by zero.
pub const TINY: f32 = 1e-15;

/// Below this, `exp` gives 0, so that no product of its result is a slow subnormal.
const EXP_FLOOR: f32 = -60.0;

/// `std::array::from_fn`, but always inlined, so that it gets its caller's instruction set.
#[inline(always)]
pub fn each<T: Copy, const N: usize>(item: impl Fn(usize) -> T) -> [T; N] {
    let mut items = [item(0); N];
    for (index, slot) in items.iter_mut().enumerate() {
        *slot = item(index);
    }
    items
}

/// The nearest integer to `x`, which must be under 2²². `as` would saturate, which does not vectorize.
#[inline(always)]
pub fn round(x: f32) -> i32 {
    (x + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// Unlike `f32::max`, this is one instruction. A NaN in `x` is passed over.
#[inline(always)]
pub fn larger(top: f32, x: f32) -> f32 {
    if x > top { x } else { top }
}

/// Folds `x` in sixteen independent lanes. The order depends on nothing but the length.
#[inline(always)]
fn fold(x: &[f32], start: f32, step: impl Fn(f32, f32) -> f32, merge: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, tail) = x.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for i in 0..LANES {
            lanes[i] = step(lanes[i], chunk[i]);
        }
    }
    // Opaque, or the compiler shapes the loop above after this scalar merge.
    let lanes = std::hint::black_box(lanes);
    let quarters: [f32; 4] =
        each(|i| merge(merge(lanes[i], lanes[i + 8]), merge(lanes[i + 4], lanes[i + 12])));
    let folded = merge(merge(quarters[0], quarters[2]), merge(quarters[1], quarters[3]));
    tail.iter().fold(folded, |folded, &x| step(folded, x))
}

#[inline(always)]
pub fn sum(x: &[f32]) -> f32 {
    fold(x, 0.0, |sum, x| sum + x, |a, b| a + b)
}

#[inline(always)]
pub fn sum_of_squares(x: &[f32]) -> f32 {
    fold(x, 0.0, |sum, x| sum + x * x, |a, b| a + b)
}

/// Minus infinity if `x` is empty.
#[inline(always)]
pub fn max(x: &[f32]) -> f32 {
    fold(x, f32::NEG_INFINITY, larger, larger)
}

#[inline(always)]
pub fn max_abs(x: &[f32]) -> f32 {
    fold(x, 0.0, |top, x| larger(top, x.abs()), larger)
}

/// `e^x` for `x` up to 80, with a relative error under 3e-7.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: f32) -> f32 {
    // x = n·ln 2 + r, with ln 2 in two parts so that r is exact.
    let shifted = simd.fma(x, std::f32::consts::LOG2_E, ROUNDER);
    let n = shifted - ROUNDER;
    let r = simd.fma(n, 2.121_944_4e-4, simd.fma(n, -0.693_359_4, x));
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = simd.fma(series, r, coefficient);
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    // A mask, since a branch here keeps short loops from vectorizing.
    f32::from_bits((series * power).to_bits() & u32::from(x < EXP_FLOOR).wrapping_sub(1))
}

#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: f32) -> f32 {
    x / (1.0 + exp(simd, -larger(-80.0, x)))
}

/// Replaces each value by `exp((value - top) * factor)`, and returns their sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, x: &mut [f32], top: f32, factor: f32) -> f32 {
    for x in x.iter_mut() {
        *x = exp(simd, (*x - top) * factor);
    }
    sum(x)
}

#[inline(always)]
pub fn rms_norm(x: &mut [f32], weight: &[f32], eps: f32) {
    let factor = (sum_of_squares(x) / x.len() as f32 + eps).sqrt().recip();
    for (x, weight) in x.iter_mut().zip(weight) {
        *x = *x * factor * weight;
    }
}

/// Turns pairs of a head's dimensions, each by one (sine, cosine).
#[inline(always)]
pub fn rotate(head: &mut [f32], angles: impl ExactSizeIterator<Item = (f32, f32)>) {
    let (low, high) = head.split_at_mut(angles.len());
    for ((low, high), (sin, cos)) in low.iter_mut().zip(high).zip(angles) {
        (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
    }
}
