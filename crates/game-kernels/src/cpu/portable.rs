//! [`Simd`] for any processor, on the vectors that its target always has: NEON on Arm, SSE2 on x86.

use bytemuck::cast;
use half::f16;
use wide::{f32x4, i16x8, i32x4, u16x8};

use super::math::each;
use super::simd::{LANES, Pair, Quad, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

#[inline(always)]
fn dot(x: Pair, w: i16x8) -> i32x4 {
    w.dot(cast(i32x4::splat(cast(x))))
}

impl Simd for Portable {
    type F32 = [f32x4; 4];
    type I32 = [i32x4; 4];
    const WIDE: bool = false;

    #[inline(always)]
    fn load(self, x: &[f32; LANES]) -> Self::F32 {
        cast(*x)
    }

    /// For finite values. Their bits move into place, and a product mends the exponent's bias.
    #[inline(always)]
    fn load_f16(self, x: &[f16; LANES]) -> Self::F32 {
        let bits = |i: usize| ((i32::from(x[i].to_bits() as i16) << 13) as u32) & 0x8FFF_E000;
        cast::<[f32; LANES], _>(each(|i| f32::from_bits(bits(i)) * f32::from_bits((127 + 112) << 23)))
    }

    #[inline(always)]
    fn load_ints(self, x: &[i32; LANES]) -> Self::I32 {
        cast(*x)
    }

    #[inline(always)]
    fn mul_add(self, sum: Self::F32, x: f32, w: Self::F32) -> Self::F32 {
        each(|i| w[i].mul_add(f32x4::splat(x), sum[i]))
    }

    #[inline(always)]
    fn mul_add_pair(self, sum: Self::I32, x: Pair, w: Self::I32) -> Self::I32 {
        each(|i| sum[i] + dot(x, cast(w[i])))
    }

    #[inline(always)]
    fn quad_start(self, whole: i32, _: Pair) -> Self::I32 {
        [i32x4::splat(whole); 4]
    }

    #[inline(always)]
    fn mul_add_quad(self, sum: Self::I32, x: Quad, w: Self::I32) -> Self::I32 {
        let (even, odd) = ([x[0].into(), x[2].into()], [x[1].into(), x[3].into()]);
        let w: [u16x8; 4] = cast(w);
        each(|i| sum[i] + dot(even, cast(w[i] & u16x8::splat(255))) + dot(odd, cast(w[i] >> 8_u32)))
    }

    #[inline(always)]
    fn add_quads(self, sum: Self::F32, quads: Self::I32, x: f32, w: Self::F32) -> Self::F32 {
        each(|i| quads[i].round_float().mul_add(w[i] * x, sum[i]))
    }

    #[inline(always)]
    fn floats(self, x: Self::F32) -> [f32; LANES] {
        cast(x)
    }

    #[inline(always)]
    fn ints(self, x: Self::I32) -> [i32; LANES] {
        cast(x)
    }

    #[inline(always)]
    fn fma(self, a: f32, b: f32, c: f32) -> f32 {
        // Without the instruction, `mul_add` is a slow library call.
        if cfg!(target_arch = "aarch64") { a.mul_add(b, c) } else { a * b + c }
    }
}
