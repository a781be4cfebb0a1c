//! 8-bit weights and inputs, with a scale for every group of 32 values.
//!
//! AVX2 multiplies bytes in pairs and gives 16-bit sums. Widening each at once would halve its
//! rate, so groups are scaled to norms at which, by Cauchy–Schwarz, a whole half-group's sum fits.

use std::hint::black_box;

use bytemuck::{Pod, Zeroable};
use half::f16;
use wide::{f32x8, i32x8};

use super::dot::{Prefetch, Step};
use super::math::{self, each, larger};
use super::matrix::Format;
use super::simd::{LANES, Pair, Quad, Simd};

const QUADS: usize = 8;
const GROUP: usize = 4 * QUADS;

/// Norms of a half-group. Rounding adds at most 2 to each, and 202 × 162 is under 2¹⁵.
const WEIGHT_NORM: f32 = 200.0;
const INPUT_NORM: f32 = 160.0;
const BYTE: f32 = 127.0;
/// The instructions take one side unsigned, so weights are stored plus this.
const OFFSET: i32 = 128;

/// A group as four runs. Quad `i` takes item `i` of each, so the first two runs are one half-group.
type Runs = [f32x8; 4];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Bytes {
    /// Relative to the column's scale.
    scales: [f16; LANES],
    quads: [[i32; LANES]; QUADS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Group {
    quads: [Quad; QUADS],
    scale: f32,
    /// What cancels the weights' offset: in all, and for each half, wrapped.
    start: i32,
    half_starts: Pair,
}

impl Step for Bytes {
    type Input = Group;
    type Sum<S: Simd> = S::F32;
    const PREFETCHES: usize = QUADS + 1;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> S::F32 {
        simd.load(&[0.0; LANES])
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const P: usize>(
        simd: S,
        sums: &mut [[S::F32; P]; R],
        x: [&Group; R],
        w: [&Self; P],
        ahead: &mut Prefetch,
    ) {
        let mut quads = [[simd.quad_start(0, [0; 2]); P]; R];
        for r in 0..R {
            quads[r] = [simd.quad_start(x[r].start, x[r].half_starts); P];
        }
        // Unrolled by hand, since the compiler finds the body too long.
        macro_rules! add {
            ($($quad:literal)*) => {$(
                for p in 0..P {
                    let w = simd.load_ints(&w[p].quads[$quad]);
                    ahead.next(simd);
                    for r in 0..R {
                        quads[r][p] = simd.mul_add_quad(quads[r][p], x[r].quads[$quad], w);
                    }
                }
            )*};
        }
        add!(0 1 2 3 4 5 6 7);
        // With sixteen registers, the float sums do better in memory than shuffled in and out of it.
        let sums = if !S::WIDE && R > 2 { black_box(sums) } else { sums };
        for p in 0..P {
            let scales = simd.load_f16(&w[p].scales);
            ahead.next(simd);
            for r in 0..R {
                sums[r][p] = simd.add_quads(sums[r][p], quads[r][p], x[r].scale, scales);
            }
        }
    }

    #[inline(always)]
    fn floats<S: Simd>(simd: S, sum: S::F32) -> [f32; LANES] {
        simd.floats(sum)
    }
}

#[inline(always)]
fn runs(values: &[f32]) -> Runs {
    bytemuck::cast(
        <[f32; GROUP]>::try_from(values).unwrap_or_else(|_| each(|i| values.get(i).copied().unwrap_or(0.0))),
    )
}

/// The largest of some values that are not negative, and so order as their bits do.
#[inline(always)]
fn largest(x: f32x8) -> f32 {
    bytemuck::cast(bytemuck::cast::<_, i32x8>(x).reduce_max())
}

/// The larger half-group's norm.
#[inline(always)]
fn half_norm([a, b, c, d]: Runs) -> f32 {
    larger((a * a + b * b).reduce_add(), (c * c + d * d).reduce_add()).sqrt()
}

#[inline(always)]
fn quantize([a, b, c, d]: Runs, scale: f32) -> [i32x8; 4] {
    let factor = f32x8::splat(scale.recip());
    [
        (a * factor).fast_round_int(),
        (b * factor).fast_round_int(),
        (c * factor).fast_round_int(),
        (d * factor).fast_round_int(),
    ]
}

#[inline(always)]
fn interleave([a, b, c, d]: [i32x8; 4]) -> [i32; QUADS] {
    let byte = i32x8::splat(255);
    ((a & byte) | (b & byte) << 8_i32 | (c & byte) << 16_i32 | d << 24_i32).to_array()
}

impl Format for Bytes {
    const VALUES: usize = GROUP;

    #[inline(always)]
    fn encode(row: &[f32], out: &mut [Group]) -> f32 {
        // Scales first: one loop would be a chain too long for groups to overlap in the processor.
        for (values, out) in row.chunks(GROUP).zip(&mut *out) {
            let runs @ [a, b, c, d] = runs(values);
            // A pair's two products saturate unless its sizes, once rounded, add to at most 128.
            let largest_pair = largest((a.abs() + b.abs()).fast_max(c.abs() + d.abs()));
            out.scale =
                larger(half_norm(runs) * INPUT_NORM.recip(), larger(math::TINY, largest_pair * BYTE.recip()));
        }
        for (values, out) in row.chunks(GROUP).zip(out) {
            let ints @ [a, b, c, d] = quantize(runs(values), out.scale);
            let halves =
                [(a + b).reduce_add().wrapping_mul(-OFFSET), (c + d).reduce_add().wrapping_mul(-OFFSET)];
            out.quads = bytemuck::cast(interleave(ints));
            out.start = halves[0].wrapping_add(halves[1]);
            out.half_starts = [halves[0] as i16, halves[1] as i16];
        }
        // Passes on a NaN, which the integers have lost.
        if math::sum(row).is_finite() { 1.0 } else { f32::NAN }
    }

    #[inline(always)]
    fn pack(weights: &[f32], lane: usize, panel: &mut [Self], _: &mut [Group]) -> f32 {
        let column_scale = larger(math::TINY, math::max_abs(weights) / BYTE);
        for (values, step) in weights.chunks(GROUP).zip(&mut *panel) {
            let runs @ [a, b, c, d] = runs(values);
            let largest = largest(a.abs().fast_max(b.abs()).fast_max(c.abs().fast_max(d.abs())));
            let scale = larger(half_norm(runs) * WEIGHT_NORM.recip(), largest * BYTE.recip());
            // Rounded up, to a normal number.
            step.scales[lane] = f16::from_f32(larger(1e-4, scale * (1.001 / column_scale)));
        }
        for (values, step) in weights.chunks(GROUP).zip(panel) {
            let quads = interleave(quantize(runs(values), column_scale * step.scales[lane].to_f32()));
            for (lanes, quad) in step.quads.iter_mut().zip(quads) {
                lanes[lane] = quad ^ i32::from_ne_bytes([OFFSET as u8; 4]);
            }
        }
        column_scale
    }

    fn unpack(&self, lane: usize, index: usize) -> f32 {
        let byte = self.quads[index % QUADS][lane].to_ne_bytes()[index / QUADS];
        (i32::from(byte) - OFFSET) as f32 * self.scales[lane].to_f32()
    }
}
