//! The inner loop of every product: a few rows, against panels of sixteen columns.
//!
//! Each output is summed in the same order whatever rows and panels share its tile, so a row's
//! result never depends on its batch.

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::math::each;
use super::simd::{LANES, Simd};

/// Rows per tile. Six rows of sixteen sums fill AVX2's registers.
pub const TILE: usize = 6;

/// Calls `$body` with the constant `$R` equal to `$rows`, which is at most [`TILE`].
macro_rules! with_rows {
    ($rows:expr, $R:ident => $body:expr) => {
        $crate::cpu::dot::with_rows!($rows, $R => $body; 1 2 3 4 5 6)
    };
    ($rows:expr, $R:ident => $body:expr; $($n:literal)*) => {
        match $rows {
            $($n => {
                const $R: usize = $n;
                $body
            })*
            _ => unreachable!("a tile has 1 to TILE rows"),
        }
    };
}
pub(super) use with_rows;

/// A run of a panel: its sixteen columns' weights for one [`Step::Input`].
pub trait Step: Pod + Send + Sync {
    /// One or more neighbouring values of a row.
    type Input: Pod + Send + Sync;
    type Sum<S: Simd>: Copy;
    /// How often [`Step::accumulate`] prefetches for each panel.
    const PREFETCHES: usize = 1;

    fn zero<S: Simd>(simd: S) -> Self::Sum<S>;
    fn accumulate<S: Simd, const R: usize, const P: usize>(
        simd: S,
        sums: &mut [[Self::Sum<S>; P]; R],
        x: [&Self::Input; R],
        w: [&Self; P],
        ahead: &mut Prefetch,
    );
    fn floats<S: Simd>(simd: S, sum: Self::Sum<S>) -> [f32; LANES];
}

/// A type that the KV cache, or an f32 matrix, holds.
pub trait Float: Pod + Send + Sync {
    /// The nearest values that the type has.
    fn store(x: &[f32; LANES]) -> [Self; LANES];
    fn load<S: Simd>(simd: S, x: &[Self; LANES]) -> S::F32;
}

impl Float for f32 {
    #[inline(always)]
    fn store(x: &[f32; LANES]) -> [Self; LANES] {
        *x
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, x: &[Self; LANES]) -> S::F32 {
        simd.load(x)
    }
}

impl Float for f16 {
    #[inline(always)]
    fn store(x: &[f32; LANES]) -> [Self; LANES] {
        let mut out = [f16::ZERO; LANES];
        out.convert_from_f32_slice(&x.map(|x| x.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const())));
        out
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, x: &[Self; LANES]) -> S::F32 {
        simd.load_f16(x)
    }
}

impl<T: Float> Step for [T; LANES] {
    type Input = f32;
    type Sum<S: Simd> = S::F32;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> S::F32 {
        simd.load(&[0.0; LANES])
    }

    #[inline(always)]
    fn accumulate<S: Simd, const R: usize, const P: usize>(
        simd: S,
        sums: &mut [[S::F32; P]; R],
        x: [&f32; R],
        w: [&Self; P],
        ahead: &mut Prefetch,
    ) {
        for p in 0..P {
            let w = T::load(simd, w[p]);
            ahead.next(simd);
            for r in 0..R {
                sums[r][p] = simd.mul_add(sums[r][p], *x[r], w);
            }
        }
    }

    #[inline(always)]
    fn floats<S: Simd>(simd: S, sum: S::F32) -> [f32; LANES] {
        simd.floats(sum)
    }
}

/// Memory to fetch while a product runs, a line for each call of [`Prefetch::next`].
pub struct Prefetch {
    address: *const u8,
    stride: usize,
    /// From one half to the other. Two streams get a fifth more bandwidth than one.
    apart: isize,
}

impl Prefetch {
    /// `bytes` from `start` on, spread evenly over this many calls.
    #[inline(always)]
    pub fn new<T>(start: *const T, bytes: usize, calls: usize) -> Self {
        Self { address: start.cast(), stride: bytes.div_ceil(2 * calls), apart: bytes as isize / 2 }
    }

    #[inline(always)]
    pub fn next<S: Simd>(&mut self, simd: S) {
        simd.prefetch(self.address);
        self.address = self.address.wrapping_add(self.stride).wrapping_offset(self.apart);
        self.apart = -self.apart;
    }
}

/// Adds `rows · panels` to `sums`. All of those have one length.
#[inline(always)]
pub fn dot<S: Simd, W: Step, const R: usize, const P: usize>(
    simd: S,
    sums: &mut [[W::Sum<S>; P]; R],
    rows: [&[W::Input]; R],
    panels: [&[W]; P],
    ahead: &mut Prefetch,
) {
    let steps = panels[0].len();
    assert!(panels.iter().all(|panel| panel.len() == steps) && rows.iter().all(|row| row.len() == steps));
    for step in 0..steps {
        // SAFETY: the assertion above.
        let (x, w) =
            unsafe { (each(|r| rows[r].get_unchecked(step)), each(|p| panels[p].get_unchecked(step))) };
        W::accumulate(simd, sums, x, w, ahead);
    }
}
