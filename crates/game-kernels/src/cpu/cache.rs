//! The paged KV cache, laid out as panels for [`dot`](super::dot::dot).

use rayon::prelude::*;

use super::dot::Float;
use super::memory::{Pages, Rows, Shared};
use super::simd::{Isa, Kernel, LANES, Simd};
use crate::{BLOCK_SIZE, Batch, BlockId, Geometry, Result};

const _: () = assert!(BLOCK_SIZE == LANES, "a block's keys are one panel");

/// A block holds a tile for each layer and KV head. A tile is its keys, one step per dimension with
/// a lane per token, then its values: for every sixteen dimensions, one step per token.
#[derive(Clone, Copy)]
pub struct Layout {
    kv_heads: usize,
    head_dim: usize,
    tile_len: usize,
    block_len: usize,
}

impl Layout {
    pub fn new(geometry: &Geometry) -> Self {
        let Geometry { kv_heads, head_dim, .. } = *geometry;
        let tile_len = head_dim + head_dim.div_ceil(LANES) * BLOCK_SIZE;
        // An odd count, or one head's tiles would all compete for the same sets of the CPU's caches.
        let tiles = (geometry.layers() * kv_heads) | 1;
        Self { kv_heads, head_dim, tile_len, block_len: tiles * tile_len }
    }

    pub fn block_bytes<T>(&self) -> usize {
        self.block_len * size_of::<[T; LANES]>()
    }

    fn tile(&self, block: BlockId, layer: usize, head: usize) -> usize {
        block as usize * self.block_len + (layer * self.kv_heads + head) * self.tile_len
    }
}

pub struct Cache<T> {
    layout: Layout,
    steps: Pages<[T; LANES]>,
}

impl<T: Float> Cache<T> {
    pub fn new(geometry: &Geometry, blocks: usize) -> Result<Self> {
        let layout = Layout::new(geometry);
        Ok(Self { layout, steps: Pages::new(blocks * layout.block_len)? })
    }

    pub fn copy(&mut self, (from, to): (BlockId, BlockId)) {
        let len = self.layout.block_len;
        self.steps.copy_within(from as usize * len..(from as usize + 1) * len, to as usize * len);
    }

    /// One head's keys and values in one block.
    #[inline(always)]
    pub fn tile(&self, block: BlockId, layer: usize, head: usize) -> (&[[T; LANES]], &[[T; LANES]]) {
        self.steps[self.layout.tile(block, layer, head)..][..self.layout.tile_len]
            .split_at(self.layout.head_dim)
    }

    /// One head's keys and values in these blocks, a vector for each token.
    pub fn read(&self, isa: Isa, blocks: &[BlockId], layer: usize, head: usize) -> (Vec<f32>, Vec<f32>) {
        isa.run(Read { cache: self, blocks, layer, head })
    }

    /// Writes the keys and values that end each row of `qkv`.
    pub fn write(&mut self, layer: usize, batch: &Batch, qkv: &Rows) {
        let layout @ Layout { kv_heads, head_dim, .. } = self.layout;
        let steps = Shared::new(&mut self.steps);
        let heads_per_task = (super::ROWS_PER_TASK * kv_heads / qkv.len).max(1);
        (0..kv_heads).into_par_iter().with_min_len(heads_per_task).for_each(|head| {
            for row in 0..qkv.len {
                let (segment, position) = batch.place(row);
                let (keys, values) =
                    qkv.row(row)[qkv.width - 2 * kv_heads * head_dim..].split_at(kv_heads * head_dim);
                let start = layout.tile(segment.blocks[position / BLOCK_SIZE], layer, head);
                // SAFETY: each head has tiles of its own.
                let (key_steps, value_steps) =
                    unsafe { steps.part(start, layout.tile_len) }.split_at_mut(head_dim);
                let offset = position % BLOCK_SIZE;
                let own = head * head_dim..(head + 1) * head_dim;
                for (steps, keys) in key_steps.chunks_mut(LANES).zip(keys[own.clone()].chunks(LANES)) {
                    steps.iter_mut().zip(finite(keys)).for_each(|(step, key)| step[offset] = key);
                }
                for (panel, values) in value_steps.chunks_mut(BLOCK_SIZE).zip(values[own].chunks(LANES)) {
                    panel[offset] = finite(values);
                }
            }
        });
    }
}

struct Read<'a, T> {
    cache: &'a Cache<T>,
    blocks: &'a [BlockId],
    layer: usize,
    head: usize,
}

impl<T: Float> Kernel for Read<'_, T> {
    type Output = (Vec<f32>, Vec<f32>);

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Self::Output {
        let head_dim = self.cache.layout.head_dim;
        let mut keys = vec![0.0; self.blocks.len() * BLOCK_SIZE * head_dim];
        let mut values = Vec::with_capacity(keys.len() + LANES);
        for (&block, keys) in self.blocks.iter().zip(keys.chunks_mut(BLOCK_SIZE * head_dim)) {
            let (key_steps, value_steps) = self.cache.tile(block, self.layer, self.head);
            for (dimension, step) in key_steps.iter().enumerate() {
                for (token, key) in simd.floats(T::load(simd, step)).into_iter().enumerate() {
                    keys[token * head_dim + dimension] = key;
                }
            }
            for token in 0..BLOCK_SIZE {
                let end = values.len() + head_dim;
                for step in value_steps[token..].iter().step_by(BLOCK_SIZE) {
                    values.extend(simd.floats(T::load(simd, step)));
                }
                values.truncate(end);
            }
        }
        (keys, values)
    }
}

/// A cache with no NaN or infinity can mask a stale row, whoever wrote it, by giving it weight 0.
#[inline(always)]
fn finite<T: Float>(x: &[f32]) -> [T; LANES] {
    let mut lanes = [0.0; LANES];
    lanes.iter_mut().zip(x).for_each(|(lane, &x)| *lane = if x.is_finite() { x } else { 0.0 });
    T::store(&lanes)
}
