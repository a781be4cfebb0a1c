//! The inner loop of every product: a few rows, against panels of sixteen columns.
//!
//! Each output is summed in the same order whatever rows and panels share its tile, so a row's
//! result never depends on its batch.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::simd::{LANES, Pair, Simd};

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

/// A run of a panel: its sixteen columns' weights for the next few inputs.
pub trait Step: Pod + Sync {
    type Input: Pod + Sync;
    type Lanes<S: Simd>: Copy;
    /// Inputs that it covers.
    const INPUTS: usize;

    fn zero<S: Simd>(simd: S) -> Self::Lanes<S>;
    /// The weights for one of its inputs.
    fn load<S: Simd>(&self, simd: S, input: usize) -> Self::Lanes<S>;
    fn mul_add<S: Simd>(simd: S, sum: Self::Lanes<S>, x: Self::Input, w: Self::Lanes<S>) -> Self::Lanes<S>;
    fn floats<S: Simd>(simd: S, sum: Self::Lanes<S>) -> [f32; LANES];
}

/// A type that the KV cache, or an f32 matrix, holds.
pub trait Float: Pod + Send + Sync {
    /// The nearest finite value. A cache that holds no NaN or infinity can mask a stale row by
    /// giving it weight 0.
    fn finite(x: f32) -> Self;
    fn load<S: Simd>(simd: S, x: &[Self; LANES]) -> S::F32;
}

impl Float for f32 {
    #[inline(always)]
    fn finite(x: f32) -> Self {
        if x.is_finite() { x } else { 0.0 }
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, x: &[Self; LANES]) -> S::F32 {
        simd.load(x)
    }
}

impl Float for f16 {
    #[inline(always)]
    fn finite(x: f32) -> Self {
        f16::from_f32(f32::finite(x).clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const()))
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, x: &[Self; LANES]) -> S::F32 {
        simd.load_f16(x)
    }
}

impl<T: Float> Step for [T; LANES] {
    type Input = f32;
    type Lanes<S: Simd> = S::F32;
    const INPUTS: usize = 1;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> S::F32 {
        simd.load(&[0.0; LANES])
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, _: usize) -> S::F32 {
        T::load(simd, self)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, sum: S::F32, x: f32, w: S::F32) -> S::F32 {
        simd.mul_add(sum, x, w)
    }

    #[inline(always)]
    fn floats<S: Simd>(simd: S, sum: S::F32) -> [f32; LANES] {
        simd.floats(sum)
    }
}

/// A run of weights that are, or expand to, 16-bit integers.
pub trait Fixed: Pod + Sync {
    const PAIRS: usize;
    fn pairs<S: Simd>(&self, simd: S, pair: usize) -> S::I32;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Words(pub [Pair; LANES]);

impl Fixed for Words {
    const PAIRS: usize = 1;

    #[inline(always)]
    fn pairs<S: Simd>(&self, simd: S, _: usize) -> S::I32 {
        simd.load_pairs(&self.0)
    }
}

/// Thirty-two weights of each column as bytes, with the integer that scales them back to 16 bits.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Bytes {
    pub scales: [u16; LANES],
    pub values: [[[i8; 2]; LANES]; 16],
}

impl Fixed for Bytes {
    const PAIRS: usize = 16;

    #[inline(always)]
    fn pairs<S: Simd>(&self, simd: S, pair: usize) -> S::I32 {
        simd.load_scaled(&self.values[pair], simd.load_twice(&self.scales))
    }
}

/// Marks a [`Fixed`] run as a [`Step`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Int<F>(pub F);

impl<F: Fixed> Step for Int<F> {
    type Input = Pair;
    type Lanes<S: Simd> = S::I32;
    const INPUTS: usize = F::PAIRS;

    #[inline(always)]
    fn zero<S: Simd>(simd: S) -> S::I32 {
        simd.load_pairs(&[[0; 2]; LANES])
    }

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, input: usize) -> S::I32 {
        self.0.pairs(simd, input)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(simd: S, sum: S::I32, x: Pair, w: S::I32) -> S::I32 {
        simd.mul_add_pair(sum, x, w)
    }

    #[inline(always)]
    fn floats<S: Simd>(simd: S, sum: S::I32) -> [f32; LANES] {
        simd.ints(sum).map(|x| x as f32)
    }
}

/// Memory to fetch while a product runs: one line for each input, `stride` bytes apart.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub address: *const u8,
    pub stride: usize,
}

/// Adds `rows · panels` to `sums`. The panels have one length, and the rows are no shorter.
#[inline(always)]
pub fn dot<S: Simd, W: Step, const R: usize, const P: usize>(
    simd: S,
    sums: &mut [[W::Lanes<S>; P]; R],
    rows: [&[W::Input]; R],
    panels: [&[W]; P],
    ahead: &mut Prefetch,
) {
    let steps = panels[0].len();
    assert!(panels.iter().all(|panel| panel.len() == steps));
    assert!(rows.iter().all(|row| row.len() >= steps * W::INPUTS));
    for step in 0..steps {
        for input in 0..W::INPUTS {
            let mut weights = [W::zero(simd); P];
            for p in 0..P {
                // SAFETY: the first assertion.
                weights[p] = unsafe { panels[p].get_unchecked(step) }.load(simd, input);
                simd.prefetch(ahead.address);
                ahead.address = ahead.address.wrapping_add(ahead.stride);
            }
            for r in 0..R {
                // SAFETY: the second assertion.
                let x = unsafe { *rows[r].get_unchecked(step * W::INPUTS + input) };
                for p in 0..P {
                    sums[r][p] = W::mul_add(simd, sums[r][p], x, weights[p]);
                }
            }
        }
    }
}
