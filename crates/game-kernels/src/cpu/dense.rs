//! Products on one thread, for when both sides are activations.

use super::dot::{Prefetch, Step, TILE, dot};
use super::math::{self, each};
use super::simd::{Isa, Kernel, LANES, Simd};

/// The right side of a product, as panels.
pub struct Dense {
    steps: Vec<[f32; LANES]>,
    depth: usize,
    /// The length of a result's rows. Those past the real columns hold zeros.
    pub width: usize,
}

impl Dense {
    fn zeros(depth: usize, columns: usize) -> Self {
        let panels = columns.div_ceil(LANES);
        Self { steps: vec![[0.0; LANES]; panels * depth], depth, width: panels * LANES }
    }

    /// A row times this is its dot product with each of `vectors`.
    pub fn dots<'a>(vectors: impl ExactSizeIterator<Item = &'a [f32]>, len: usize) -> Self {
        let mut dense = Self::zeros(len, vectors.len());
        for (column, vector) in vectors.enumerate() {
            let panel = &mut dense.steps[column / LANES * len..][..len];
            panel.iter_mut().zip(vector).for_each(|(step, &x)| step[column % LANES] = x);
        }
        dense
    }

    /// A row times this is the sum of `vectors`, weighted by it.
    pub fn sums<'a>(vectors: impl ExactSizeIterator<Item = &'a [f32]>, len: usize) -> Self {
        let mut dense = Self::zeros(vectors.len(), len);
        for (index, vector) in vectors.enumerate() {
            for (panel, part) in vector.chunks(LANES).enumerate() {
                dense.steps[panel * dense.depth + index][..part.len()].copy_from_slice(part);
            }
        }
        dense
    }

    /// Rows may be longer than the product needs.
    pub fn multiply<'a>(&self, isa: Isa, rows: impl Iterator<Item = &'a [f32]>) -> Vec<f32> {
        let rows: Vec<_> = rows.map(|row| &row[..self.depth]).collect();
        isa.run(Product { dense: self, rows: &rows })
    }
}

struct Product<'a> {
    dense: &'a Dense,
    rows: &'a [&'a [f32]],
}

impl Kernel for Product<'_> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Vec<f32> {
        let Self { dense, rows } = self;
        let panels = dense.width / LANES;
        let mut out = vec![[0.0; LANES]; rows.len() * panels];
        for (tile, out) in rows.chunks(TILE).zip(out.chunks_mut(TILE * panels)) {
            let tile: [_; TILE] = each(|r| tile[r.min(tile.len() - 1)]);
            for (index, panel) in dense.steps.chunks(dense.depth).enumerate() {
                let mut sums = [[<[f32; LANES]>::zero(simd); 1]; TILE];
                dot(simd, &mut sums, tile, [panel], &mut Prefetch::new(panel.as_ptr(), 0, 1));
                for (out, [sum]) in out.chunks_mut(panels).zip(sums) {
                    out[index] = simd.floats(sum);
                }
            }
        }
        out.into_flattened()
    }
}

/// Turns scores, times a factor, into probabilities.
pub struct Softmax<'a>(pub &'a mut [f32], pub f32);

impl Kernel for Softmax<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(scores, factor) = self;
        let share = math::exponentiate(simd, scores, math::max(scores), factor).recip();
        scores.iter_mut().for_each(|weight| *weight *= share);
    }
}
