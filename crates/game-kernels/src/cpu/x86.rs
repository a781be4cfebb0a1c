//! [`Simd`] for AVX2 and AVX-512.
//!
//! Each unsafe block here only calls intrinsics, and is sound because `self` exists: the `run_*`
//! functions alone make one, and they require the instructions.
#![expect(clippy::undocumented_unsafe_blocks, reason = "they share the argument above")]

use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::simd::{Kernel, LANES, Pair, Quad, Simd};

#[target_feature(enable = "avx2,fma,f16c")]
pub fn run_avx2<K: Kernel>(kernel: K) -> K::Output {
    kernel.run(Avx2(()))
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl")]
pub fn run_avx512<K: Kernel>(kernel: K) -> K::Output {
    kernel.run(Avx512::<false>(()))
}

#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512vl,avx512vnni")]
pub fn run_avx512_vnni<K: Kernel>(kernel: K) -> K::Output {
    kernel.run(Avx512::<true>(()))
}

/// Hides how a sum was made. The compiler would regroup an unrolled run of additions into a tree,
/// whose terms do not fit in the registers.
#[inline]
#[target_feature(enable = "avx2")]
fn settled(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

#[derive(Clone, Copy)]
struct Avx2(());

impl Simd for Avx2 {
    type F32 = [__m256; 2];
    type I32 = [__m256i; 2];
    const WIDE: bool = false;

    #[inline(always)]
    fn load(self, x: &[f32; LANES]) -> Self::F32 {
        cast(*x)
    }

    #[inline(always)]
    fn load_f16(self, x: &[f16; LANES]) -> Self::F32 {
        let [low, high] = cast(*x);
        unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
    }

    #[inline(always)]
    fn mul_add(self, sum: Self::F32, x: f32, w: Self::F32) -> Self::F32 {
        unsafe {
            let x = _mm256_set1_ps(x);
            [_mm256_fmadd_ps(x, w[0], sum[0]), _mm256_fmadd_ps(x, w[1], sum[1])]
        }
    }

    #[inline(always)]
    fn mul_add_pair(self, sum: Self::I32, x: Pair, w: Self::I32) -> Self::I32 {
        unsafe {
            let x = _mm256_set1_epi32(cast(x));
            [
                _mm256_add_epi32(sum[0], _mm256_madd_epi16(x, w[0])),
                _mm256_add_epi32(sum[1], _mm256_madd_epi16(x, w[1])),
            ]
        }
    }

    #[inline(always)]
    fn load_ints(self, x: &[i32; LANES]) -> Self::I32 {
        cast(*x)
    }

    #[inline(always)]
    fn quad_start(self, _: i32, halves: Pair) -> Self::I32 {
        unsafe { [_mm256_set1_epi32(cast(halves)); 2] }
    }

    #[inline(always)]
    fn mul_add_quad(self, sum: Self::I32, x: Quad, w: Self::I32) -> Self::I32 {
        unsafe {
            let x = _mm256_set1_epi32(cast(x));
            [
                settled(_mm256_add_epi16(sum[0], _mm256_maddubs_epi16(w[0], x))),
                settled(_mm256_add_epi16(sum[1], _mm256_maddubs_epi16(w[1], x))),
            ]
        }
    }

    #[inline(always)]
    fn add_quads(self, mut sum: Self::F32, quads: Self::I32, x: f32, w: Self::F32) -> Self::F32 {
        for half in 0..2 {
            unsafe {
                let whole = _mm256_cvtepi32_ps(_mm256_madd_epi16(quads[half], _mm256_set1_epi16(1)));
                sum[half] = _mm256_fmadd_ps(whole, _mm256_mul_ps(_mm256_set1_ps(x), w[half]), sum[half]);
            }
        }
        sum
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
    fn prefetch(self, address: *const u8) {
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

#[derive(Clone, Copy)]
struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type F32 = __m512;
    type I32 = __m512i;
    const WIDE: bool = true;

    #[inline(always)]
    fn load(self, x: &[f32; LANES]) -> Self::F32 {
        cast(*x)
    }

    #[inline(always)]
    fn load_f16(self, x: &[f16; LANES]) -> Self::F32 {
        unsafe { _mm512_cvtph_ps(cast(*x)) }
    }

    #[inline(always)]
    fn mul_add(self, sum: Self::F32, x: f32, w: Self::F32) -> Self::F32 {
        unsafe { _mm512_fmadd_ps(_mm512_set1_ps(x), w, sum) }
    }

    #[inline(always)]
    fn mul_add_pair(self, sum: Self::I32, x: Pair, w: Self::I32) -> Self::I32 {
        unsafe {
            let x = _mm512_set1_epi32(cast(x));
            if VNNI { _mm512_dpwssd_epi32(sum, x, w) } else { _mm512_add_epi32(sum, _mm512_madd_epi16(x, w)) }
        }
    }

    #[inline(always)]
    fn load_ints(self, x: &[i32; LANES]) -> Self::I32 {
        cast(*x)
    }

    #[inline(always)]
    fn quad_start(self, whole: i32, halves: Pair) -> Self::I32 {
        unsafe { _mm512_set1_epi32(if VNNI { whole } else { cast(halves) }) }
    }

    #[inline(always)]
    fn mul_add_quad(self, sum: Self::I32, x: Quad, w: Self::I32) -> Self::I32 {
        unsafe {
            let x = _mm512_set1_epi32(cast(x));
            if VNNI {
                _mm512_dpbusd_epi32(sum, w, x)
            } else {
                _mm512_add_epi16(sum, _mm512_maddubs_epi16(w, x))
            }
        }
    }

    #[inline(always)]
    fn add_quads(self, sum: Self::F32, quads: Self::I32, x: f32, w: Self::F32) -> Self::F32 {
        unsafe {
            let whole = if VNNI { quads } else { _mm512_madd_epi16(quads, _mm512_set1_epi16(1)) };
            _mm512_fmadd_ps(_mm512_cvtepi32_ps(whole), _mm512_mul_ps(_mm512_set1_ps(x), w), sum)
        }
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
    fn prefetch(self, address: *const u8) {
        Avx2(()).prefetch(address);
    }
}
