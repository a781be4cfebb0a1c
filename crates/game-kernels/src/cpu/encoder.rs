//! The operations of a DeBERTa encoder, on the same products as the decoder's.

use std::ops::Range;

use rayon::prelude::*;

use super::dense::{Dense, Softmax};
use super::matrix::Matrix;
use super::memory::Rows;
use super::product::Products;
use super::simd::{Isa, Kernel, Simd};
use super::{for_each_row, math, select_rows};
use crate::{Disentangled, Encode, Precision, Result, Weights};

/// It runs on the rayon pool that it is called from.
pub struct Encoder {
    isa: Isa,
    precision: Precision,
    products: Products,
}

impl Encoder {
    pub fn new(isa: Isa, precision: Precision) -> Self {
        Self { isa, precision, products: Products::default() }
    }
}

impl Encode for Encoder {
    type Matrix = Matrix;
    type Rows = Rows;

    // With more, activations leave the cache.
    const BATCH_ROWS: usize = 600;

    fn matrix(&self, weights: &Weights) -> Result<Matrix> {
        Matrix::new(self.isa, self.precision, weights)
    }

    fn write(&mut self, values: &[f32], width: usize, out: &mut Rows) -> Result<()> {
        out.reshape(values.len() / width, width).copy_from_slice(values);
        Ok(())
    }

    fn read(&mut self, x: &Rows) -> Result<Vec<f32>> {
        Ok(x.values().to_vec())
    }

    fn select(&mut self, x: &Rows, rows: &[usize], out: &mut Rows) -> Result<()> {
        select_rows(x, rows, out);
        Ok(())
    }

    fn linear(&mut self, x: &Rows, matrix: &Matrix, out: &mut Rows) -> Result<()> {
        self.products.multiply(self.isa, x, matrix, out.reshape(x.len, matrix.outputs), false, None);
        Ok(())
    }

    fn add_linear(&mut self, x: &Rows, matrix: &Matrix, residual: &mut Rows) -> Result<()> {
        self.products.multiply(self.isa, x, matrix, residual.values_mut(), true, None);
        Ok(())
    }

    fn layer_norm(&mut self, x: &mut Rows, norm: &Rows, eps: f32) -> Result<()> {
        for_each_row(x, |_, x| {
            let mean = math::sum(x) / x.len() as f32;
            x.iter_mut().for_each(|x| *x -= mean);
            math::rms_norm(x, norm.row(0), eps);
            x.iter_mut().zip(norm.row(1)).for_each(|(x, bias)| *x += bias);
        });
        Ok(())
    }

    fn gelu(&mut self, x: &mut Rows) -> Result<()> {
        for_each_row(x, |_, x| self.isa.run(Gelu(x)));
        Ok(())
    }

    fn attend(&mut self, attention: &Disentangled<Rows>, out: &mut Rows) -> Result<()> {
        let &Disentangled { heads, qkv, sequences, queries, .. } = attention;
        let (width, head_dim) = (qkv.width / 3, qkv.width / 3 / heads);
        let tasks = (0..sequences.len() * heads).into_par_iter().with_max_len(1);
        let results: Vec<_> =
            tasks.map(|task| attention.head(self.isa, &sequences[task / heads], task % heads)).collect();
        let counts = || sequences.iter().map(|rows| rows.len().min(queries));
        let mut out = out.reshape(counts().sum(), width).chunks_mut(head_dim);
        for (count, results) in counts().zip(results.chunks(heads)) {
            let vectors =
                (0..count).flat_map(|row| results.iter().map(move |all| &all[row * all.len() / count..]));
            vectors.zip(&mut out).for_each(|(vector, out)| out.copy_from_slice(&vector[..head_dim]));
        }
        Ok(())
    }
}

impl Disentangled<'_, Rows> {
    /// One head's vectors in `rows` of `of`. `part` is 0 for queries, 1 for keys and 2 for values.
    fn vectors<'a>(
        &self,
        of: &'a Rows,
        rows: Range<usize>,
        part: usize,
        head: usize,
    ) -> impl ExactSizeIterator<Item = &'a [f32]> + use<'a> {
        let head_dim = of.width / 3 / self.heads;
        let start = (part * self.heads + head) * head_dim;
        rows.map(move |row| &of.row(row)[start..][..head_dim])
    }

    fn head(&self, isa: Isa, rows: &Range<usize>, head: usize) -> Vec<f32> {
        let (len, count, head_dim) =
            (rows.len(), rows.len().min(self.queries), self.qkv.width / 3 / self.heads);
        let buckets = &self.buckets[self.buckets.len() / 2 + 1 - len..][..len + count - 1];
        let used = buckets[0]..buckets[buckets.len() - 1] + 1;
        let queries = || self.vectors(self.qkv, rows.start..rows.start + count, 0, head);
        let keys = || self.vectors(self.qkv, rows.clone(), 1, head);
        let [position_queries, position_keys] =
            [0, 1].map(|part| Dense::dots(self.vectors(self.positions, used.clone(), part, head), head_dim));
        let (to_position, from_position) =
            (position_keys.multiply(isa, queries()), position_queries.multiply(isa, keys()));

        let content = Dense::dots(keys(), head_dim);
        let mut scores = content.multiply(isa, queries());
        let stride = position_keys.width;
        for (query, (scores, to_position)) in
            scores.chunks_mut(content.width).zip(to_position.chunks(stride)).enumerate()
        {
            let keys = buckets[query..query + len].iter().rev().zip(from_position.chunks(stride));
            for (score, (bucket, from_position)) in scores.iter_mut().zip(keys) {
                *score += to_position[bucket - used.start] + from_position[bucket - used.start];
            }
            // Three kinds of score are summed.
            isa.run(Softmax(&mut scores[..len], (3.0 * head_dim as f32).sqrt().recip()));
        }
        Dense::sums(self.vectors(self.qkv, rows.clone(), 2, head), head_dim)
            .multiply(isa, scores.chunks(content.width))
    }
}

struct Gelu<'a>(&'a mut [f32]);

impl Kernel for Gelu<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for x in self.0 {
            // erfc by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
            let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
            let t = 1.0 / (1.0 + 0.327_591_1 * z);
            let mut series = 0.0;
            for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
                series = (series + coefficient) * t;
            }
            *x = math::larger(0.0, *x) - 0.5 * x.abs() * series * math::exp(simd, -z * z);
        }
    }
}
