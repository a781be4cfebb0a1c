//! Paged attention with edits and statistics, for prefill and decode alike.
//!
//! A task holds the scores of at most [`TILE`] queries at once, so memory is linear in the context.

use std::cell::RefCell;
use std::ops::Range;

use game_core::HeadStats;
use rayon::prelude::*;

use super::cache::Cache;
use super::dot::{Float, Prefetch, Step, TILE, dot, with_rows};
use super::math::{self, each};
use super::memory::{Rows, Shared, grown};
use super::parts::Parts;
use super::simd::{Isa, Kernel, LANES, Simd};
use crate::{BLOCK_SIZE, Batch, BlockId, Geometry};

thread_local! {
    static SCORES: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// Query heads of one sequence that share a KV head.
#[derive(Clone)]
pub struct Tile {
    kv_head: usize,
    /// Each is `query * group + head within the group`, where `query` indexes the list of queries.
    members: Range<usize>,
}

/// One layer's attention.
pub struct Attention<'a, T> {
    pub geometry: &'a Geometry,
    pub cache: &'a Cache<T>,
    pub layer: usize,
    pub batch: &'a Batch,
    pub queries: &'a [usize],
    /// Its queries are already scaled.
    pub qkv: &'a Rows,
    pub out: Shared<'a, f32>,
    /// Indexed by row, layer and head.
    pub stats: Shared<'a, HeadStats>,
    pub masses: Shared<'a, f32>,
}

impl<T: Float> Attention<'_, T> {
    pub fn run(&self, isa: Isa, tiles: &mut Vec<Tile>) {
        let group = self.geometry.heads / self.geometry.kv_heads;
        tiles.clear();
        for (_, rows) in self.batch.segments() {
            let [first, end] =
                [rows.start, rows.end].map(|row| group * self.queries.partition_point(|&query| query < row));
            for kv_head in 0..self.geometry.kv_heads {
                tiles.extend(
                    (first..end)
                        .step_by(TILE)
                        .map(|start| Tile { kv_head, members: start..end.min(start + TILE) }),
                );
            }
        }
        tiles.par_iter().with_max_len(4).for_each(|tile| {
            SCORES.with_borrow_mut(|scores| isa.run(Task { attention: self, tile, scores }))
        });
    }
}

struct Task<'a, T> {
    attention: &'a Attention<'a, T>,
    tile: &'a Tile,
    scores: &'a mut Vec<f32>,
}

impl<T: Float> Kernel for Task<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { attention, tile, scores } = self;
        let &Attention { geometry, layer, batch, queries, .. } = attention;
        let &Geometry { heads, kv_heads, head_dim, .. } = geometry;
        let group = heads / kv_heads;
        let count = tile.members.len();
        // (index among the queries, query head). A short tile repeats its last member.
        let members: [_; TILE] = each(|r| {
            let member = tile.members.start + r.min(count - 1);
            (member / group, tile.kv_head * group + member % group)
        });
        let (segment, first_position) = batch.place(queries[members[0].0]);
        let (_, last_position) = batch.place(queries[members[TILE - 1].0]);
        let first_block = geometry.first_visible(layer, first_position) / BLOCK_SIZE;
        let keys = Keys {
            cache: attention.cache,
            layer,
            head: tile.kv_head,
            blocks: &segment.blocks[first_block..=last_position / BLOCK_SIZE],
        };
        let (first_key, width) = (first_block * BLOCK_SIZE, keys.blocks.len() * BLOCK_SIZE);

        let scores = grown(scores, count * width);
        let query_heads =
            members.map(|(query, head)| &attention.qkv.row(queries[query])[head * head_dim..][..head_dim]);
        with_rows!(count, R => keys.score::<S, R>(simd, each(|r| query_heads[r]), scores));

        let mut totals = [1.0; TILE];
        for ((scores, total), (query, head)) in scores.chunks_mut(width).zip(&mut totals).zip(members) {
            let row = queries[query];
            let visible = geometry.first_visible(layer, batch.place(row).1)..batch.place(row).1 + 1;
            scores[..visible.start - first_key].fill(0.0);
            scores[visible.end - first_key..].fill(0.0);
            let scores = &mut scores[visible.start - first_key..visible.end - first_key];
            let parts = Parts::new(&visible, segment.context_len);
            if let Some(edit) = &batch.rows()[row].edit {
                parts.edit(scores, &edit[layer * heads + head]);
            }
            // One sum over all keys, however they are parted, so that a cached prefix suits any cue.
            *total = math::exponentiate(simd, scores, math::max(scores), 1.0);
            if batch.rows()[row].stats {
                // SAFETY: each (row, head) is in one tile.
                let slot =
                    unsafe { attention.stats.part((row * geometry.layers() + layer) * heads + head, 1) };
                slot[0] = parts.stats(scores, *total);
            }
            if let Some((probe, place)) = batch.probe(row, layer * heads + head) {
                // SAFETY: the same.
                let masses = unsafe { attention.masses.part(place.start, place.len()) };
                for (mass, span) in masses.iter_mut().zip(probe.spans()) {
                    *mass = parts.sum(scores, span) / *total;
                }
            }
        }

        let mut dimension = 0;
        while dimension < head_dim {
            let mut sums = [[[0.0; LANES]; 2]; TILE];
            let panels = if S::WIDE && head_dim - dimension > LANES { 2 } else { 1 };
            with_rows!(count, R => if panels == 2 {
                keys.weigh::<S, R, 2>(simd, scores, dimension, &mut sums)
            } else {
                keys.weigh::<S, R, 1>(simd, scores, dimension, &mut sums)
            });
            let len = (panels * LANES).min(head_dim - dimension);
            for ((sums, total), (query, head)) in sums[..count].iter().zip(totals).zip(members) {
                // SAFETY: each (query, head) is in one tile.
                let out = unsafe { attention.out.part((query * heads + head) * head_dim + dimension, len) };
                let factor = total.recip();
                out.iter_mut().zip(sums.as_flattened()).for_each(|(out, sum)| *out = sum * factor);
            }
            dimension += len;
        }
    }
}

/// One KV head's blocks of one sequence.
struct Keys<'a, T> {
    cache: &'a Cache<T>,
    layer: usize,
    head: usize,
    blocks: &'a [BlockId],
}

impl<T: Float> Keys<'_, T> {
    /// Past the end, this is the last block.
    #[inline(always)]
    fn tile(&self, index: usize) -> (&[[T; LANES]], &[[T; LANES]]) {
        self.cache.tile(self.blocks[index.min(self.blocks.len() - 1)], self.layer, self.head)
    }

    #[inline(always)]
    fn prefetch(steps: &[[T; LANES]]) -> Prefetch {
        Prefetch::new(steps.as_ptr(), size_of_val(steps), steps.len())
    }

    /// Fills one row of `scores` for each query.
    #[inline(always)]
    fn score<S: Simd, const R: usize>(&self, simd: S, queries: [&[f32]; R], scores: &mut [f32]) {
        if S::WIDE || R <= 2 {
            self.score_by::<S, R, 2>(simd, queries, scores)
        } else {
            self.score_by::<S, R, 1>(simd, queries, scores)
        }
    }

    /// The same, `P` blocks at a time.
    #[inline(always)]
    fn score_by<S: Simd, const R: usize, const P: usize>(
        &self,
        simd: S,
        queries: [&[f32]; R],
        scores: &mut [f32],
    ) {
        let (scores, _) = scores.as_chunks_mut::<BLOCK_SIZE>();
        let blocks = self.blocks.len();
        for first in (0..blocks).step_by(P) {
            let mut sums = [[<[T; LANES]>::zero(simd); P]; R];
            dot(
                simd,
                &mut sums,
                queries,
                each(
                    #[inline(always)]
                    |p| self.tile(first + p).0,
                ),
                &mut Self::prefetch(self.tile(first + 2).0),
            );
            for (r, sums) in sums.into_iter().enumerate() {
                for (p, sum) in sums.into_iter().enumerate() {
                    scores[r * blocks + (first + p).min(blocks - 1)] = simd.floats(sum);
                }
            }
        }
    }

    /// Sums `P` panels of the values, from `dimension` on, under each row of `weights`.
    #[inline(always)]
    fn weigh<S: Simd, const R: usize, const P: usize>(
        &self,
        simd: S,
        weights: &[f32],
        dimension: usize,
        out: &mut [[[f32; LANES]; 2]; TILE],
    ) {
        let (weights, _) = weights.as_chunks::<BLOCK_SIZE>();
        let blocks = self.blocks.len();
        let mut sums = [[<[T; LANES]>::zero(simd); P]; R];
        for block in 0..blocks {
            let values = &self.tile(block).1[dimension..];
            let rows = each(|r| &weights[r * blocks + block][..]);
            let panels = each(|p| &values[p * BLOCK_SIZE..][..BLOCK_SIZE]);
            dot(
                simd,
                &mut sums,
                rows,
                panels,
                &mut Self::prefetch(&self.tile(block + 4).1[dimension..][..P * BLOCK_SIZE]),
            );
        }
        for (out, sums) in out.iter_mut().zip(sums) {
            for (out, sum) in out.iter_mut().zip(sums) {
                *out = simd.floats(sum);
            }
        }
    }
}
