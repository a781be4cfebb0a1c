//! The gradient of edited attention. Weights are computed again, so the tape holds no attention map.

use std::ops::Range;

use game_core::HeadEdit;
use rayon::prelude::*;

use crate::cpu::cache::Cache;
use crate::cpu::dense::Dense;
use crate::cpu::dot::Float;
use crate::cpu::math;
use crate::cpu::memory::Rows;
use crate::cpu::parts::Parts;
use crate::cpu::simd::{Isa, Kernel, Simd};
use crate::{BLOCK_SIZE, Batch, Geometry, Segment};

pub struct Layer<'a, T> {
    pub isa: Isa,
    pub geometry: &'a Geometry,
    pub cache: &'a Cache<T>,
    pub layer: usize,
    pub batch: &'a Batch,
    /// Its queries are already scaled.
    pub qkv: &'a Rows,
    /// Of attention's output.
    pub gradient: &'a Rows,
}

/// For one segment and KV head. Vectors are `stride` apart.
struct Gradients {
    /// By row, then by head of the group.
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    stride: usize,
    edits: Vec<HeadEdit>,
}

impl<T: Float> Layer<'_, T> {
    pub fn run(&self, out: &mut Rows, edits: &mut [HeadEdit]) {
        let &Geometry { heads, kv_heads, head_dim, .. } = self.geometry;
        let (group, width) = (heads / kv_heads, self.qkv.width);
        let segments = self.batch.segments().iter();
        let tasks: Vec<_> =
            segments.flat_map(|segment| (0..kv_heads).map(move |head| (segment, head))).collect();
        let results: Vec<_> = tasks
            .par_iter()
            .with_max_len(1)
            .map(|&((segment, rows), head)| self.head(segment, rows, head))
            .collect();

        let out = out.reshape(self.qkv.len, width);
        for (((_, rows), head), result) in tasks.into_iter().zip(results) {
            let mut write = |row: usize, head: usize, vector: &[f32]| {
                out[(rows.start + row) * width + head * head_dim..][..head_dim]
                    .copy_from_slice(&vector[..head_dim]);
            };
            for (member, query) in result.queries.chunks(result.stride).enumerate() {
                write(member / group, head * group + member % group, query);
                edits[head * group + member % group] += result.edits[member];
            }
            for row in 0..rows.len() {
                write(row, heads + head, &result.keys[row * result.stride..]);
                write(row, heads + kv_heads + head, &result.values[row * result.stride..]);
            }
        }
    }

    fn head(&self, segment: &Segment, rows: &Range<usize>, kv_head: usize) -> Gradients {
        let &Self { isa, geometry, layer, .. } = self;
        let &Geometry { heads, kv_heads, head_dim, .. } = geometry;
        let group = heads / kv_heads;
        let first_block = geometry.first_visible(layer, segment.start) / BLOCK_SIZE;
        let (first_key, end) = (first_block * BLOCK_SIZE, segment.start + rows.len());
        let blocks = &segment.blocks[first_block..end.div_ceil(BLOCK_SIZE)];
        let (keys, values) = self.cache.read(isa, blocks, layer, kv_head);

        let members =
            || (0..rows.len() * group).map(|i| (rows.start + i / group, kv_head * group + i % group));
        let [queries, outputs] = [self.qkv, self.gradient].map(|of| {
            members().map(|(row, head)| &of.row(row)[head * head_dim..][..head_dim]).collect::<Vec<_>>()
        });
        let mut weights = Dense::dots(keys.chunks(head_dim), head_dim).multiply(isa, queries.iter().copied());
        let mut scores =
            Dense::dots(values.chunks(head_dim), head_dim).multiply(isa, outputs.iter().copied());

        let width = blocks.len() * BLOCK_SIZE;
        let pairs = weights.chunks_mut(width).zip(scores.chunks_mut(width));
        let edits = pairs.zip(members()).map(|((weights, scores), (row, head))| {
            let position = self.batch.place(row).1;
            let visible = geometry.first_visible(layer, position)..position + 1;
            let own = visible.start - first_key..visible.end - first_key;
            for values in [&mut *weights, &mut *scores] {
                values[..own.start].fill(0.0);
                values[own.end..].fill(0.0);
            }
            let edit = self.batch.rows()[row].edit.as_ref().map(|edit| edit[layer * heads + head]);
            isa.run(Query {
                parts: Parts::new(&visible, segment.context_len),
                edit: edit.unwrap_or_default(),
                scores: &mut weights[own.clone()],
                gradient: &mut scores[own],
            })
        });
        let edits = edits.collect();

        // Each of the segment's own keys sums over the queries that saw it.
        let per_key = |matrix: &[f32], vectors: &[&[f32]]| {
            let column = |key| matrix[key - first_key..].iter().step_by(width).copied().collect::<Vec<_>>();
            let columns: Vec<_> = (segment.start..end).map(column).collect();
            Dense::sums(vectors.iter().copied(), head_dim).multiply(isa, columns.iter().map(Vec::as_slice))
        };
        let keys = Dense::sums(keys.chunks(head_dim), head_dim);
        Gradients {
            queries: keys.multiply(isa, scores.chunks(width)),
            keys: per_key(&scores, &queries),
            values: per_key(&weights, &outputs),
            stride: keys.width,
            edits,
        }
    }
}

/// Turns raw scores into weights, and the weights' gradient into the raw scores'. Returns the edit's.
struct Query<'a> {
    parts: Parts,
    edit: HeadEdit,
    scores: &'a mut [f32],
    gradient: &'a mut [f32],
}

impl Kernel for Query<'_> {
    type Output = HeadEdit;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> HeadEdit {
        let Self { parts, edit, scores: weights, gradient } = self;
        let raw = weights.to_vec();
        parts.edit(weights, &edit);
        let share = math::exponentiate(simd, weights, math::max(weights), 1.0).recip();
        for (weight, gradient) in weights.iter_mut().zip(&mut *gradient) {
            *weight *= share;
            *gradient *= *weight;
        }
        let mean = math::sum(gradient);
        gradient.iter_mut().zip(weights).for_each(|(gradient, weight)| *gradient -= *weight * mean);
        parts.unedit(raw, &edit, gradient)
    }
}
