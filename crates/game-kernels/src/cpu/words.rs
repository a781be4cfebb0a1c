//! 16-bit weights, as fixed-point numbers.
//!
//! Each row of weights and of inputs is scaled to one Euclidean norm and rounded, so by
//! Cauchy–Schwarz no sum can leave 32 bits, and a product is exact integer arithmetic. That is
//! faster than f32 on every instruction set, and rounds less than bf16 arithmetic does.

use bytemuck::{Pod, Zeroable};

use super::dot::{Prefetch, Step};
use super::math::{self, each};
use super::matrix::Format;
use super::simd::{LANES, Pair, Simd};

/// Two norms of 46,340 multiply to just under 2³¹. Rounding adds at most half the root of a row's length.
const NORM: f32 = 44_000.0;
const LARGEST: f32 = 32_760.0;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Words([Pair; LANES]);

impl Step for Words {
    type Input = Pair;
    type Sum<S: Simd> = S::I32;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> S::I32 {
        simd.load_ints(&[0; LANES])
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const P: usize>(
        simd: S,
        sums: &mut [[S::I32; P]; R],
        x: [&Pair; R],
        w: [&Self; P],
        ahead: &mut Prefetch,
    ) {
        for p in 0..P {
            let w = simd.load_ints(&bytemuck::cast(*w[p]));
            ahead.next(simd);
            for r in 0..R {
                sums[r][p] = simd.mul_add_pair(sums[r][p], *x[r], w);
            }
        }
    }

    #[inline(always)]
    fn floats<S: Simd>(simd: S, sum: S::I32) -> [f32; LANES] {
        let ints = simd.ints(sum);
        each(|i| ints[i] as f32)
    }
}

impl Format for Words {
    const VALUES: usize = 2;

    #[inline(always)]
    fn encode(row: &[f32], out: &mut [Pair]) -> f32 {
        // A NaN stays one here, and so reaches the outputs.
        let scale = math::larger(
            math::sum_of_squares(row).sqrt() / NORM,
            math::larger(math::TINY, math::max_abs(row) / LARGEST),
        );
        let factor = scale.recip();
        let (values, padding) = out.as_flattened_mut().split_at_mut(row.len());
        for (value, x) in values.iter_mut().zip(row) {
            *value = math::round(x * factor) as i16;
        }
        padding.iter_mut().for_each(|value| *value = 0);
        scale
    }

    #[inline(always)]
    fn pack(weights: &[f32], lane: usize, panel: &mut [Self], scratch: &mut [Pair]) -> f32 {
        let scale = Self::encode(weights, scratch);
        panel.iter_mut().zip(scratch).for_each(|(step, pair)| step.0[lane] = *pair);
        scale
    }

    fn unpack(&self, lane: usize, index: usize) -> f32 {
        self.0[lane][index].into()
    }
}
