//! The KV cache on the card, and the launches that write it and attend over it.

use std::collections::HashMap;
use std::sync::Arc;

use game_core::{HeadEdit, HeadStats};

use super::Gpu;
use super::kernel::{Arg, Kernel, Launch, NONE, WARP, args};
use super::matrix::{Format, Vector};
use super::memory::{Buffer, Output};
use super::plan::{PREFILL_MEMBERS, Plan, Query, RowData};
use super::probe::Probes;
use super::queue::{MAX_GRAPH_ROWS, Queue, bucket};
use crate::{BLOCK_SIZE, Batch, Error, Geometry, Result};

/// The head sizes that kernels are built for. A smaller head is padded with zeros.
const PADDED_DIMS: [usize; 3] = [64, 96, 128];
/// As many warps of the split kernel as an A100's multiprocessor has shared memory for, at the largest head size.
const WARPS_PER_MULTIPROCESSOR: usize = 8;
/// Keeps `exp(sharpen)` finite and above 0. Beyond this, it would change nothing.
const MAX_SHARPEN: f32 = 40.0;
const STATS_WORDS: usize = 4;

pub fn padded_dim(geometry: &Geometry) -> Result<usize> {
    let head_dim = geometry.head_dim;
    PADDED_DIMS.into_iter().find(|&dim| dim >= head_dim && head_dim.is_multiple_of(2)).ok_or_else(|| {
        Error::Cuda(format!(
            "the CUDA back end takes even head sizes up to 128, and this model's is {head_dim}"
        ))
    })
}

/// The size of one layer's share of a block.
pub fn layer_block_bytes(geometry: &Geometry) -> Result<usize> {
    Ok(geometry.kv_heads * 2 * BLOCK_SIZE * padded_dim(geometry)? * Format::BYTES)
}

/// A plan that has been added to the step's data. Layers with one window and one list of queries share it.
struct Staged {
    window: Option<usize>,
    rows: Vec<usize>,
    queries: Arg,
    /// The prefill tiles and their count.
    prefill: (Arg, usize),
    /// Where the split tiles are, if any query is to be merged.
    splits: Option<Arg>,
    partials: usize,
}

pub struct Attention {
    geometry: Geometry,
    padded_dim: usize,
    blocks: usize,
    warps: usize,
    cache: Buffer,
    /// One layer's queries, rotated and padded.
    queries: Buffer,
    partials: Buffer,
    stats: Output,
    fetched: Vec<HeadStats>,
    pub probes: Probes,
    /// Each row's place in the cache, and its sines and cosines.
    slots: Arg,
    angles: Arg,
    data: Vec<RowData>,
    /// The rows with statistics.
    pub scored: Vec<usize>,
    plans: Vec<Staged>,
}

impl Attention {
    /// Has room for steps of `rows`, and grows for larger ones.
    pub fn new(gpu: &Gpu, geometry: &Geometry, blocks: usize, rows: usize) -> Result<Self> {
        let padded_dim = padded_dim(geometry)?;
        if i32::try_from(blocks * BLOCK_SIZE).is_err() {
            return Err(Error::Cuda("the KV cache cannot have over 2^31 tokens".into()));
        }
        let buffer = |bytes| Buffer::zeroed(&gpu.stream, bytes);
        Ok(Self {
            geometry: geometry.clone(),
            padded_dim,
            blocks,
            warps: gpu.multiprocessors * WARPS_PER_MULTIPROCESSOR,
            cache: buffer(geometry.layers() * blocks * layer_block_bytes(geometry)?)?,
            queries: buffer(rows * geometry.heads * padded_dim * Format::BYTES)?,
            partials: buffer(rows * geometry.heads * Self::partial_bytes(padded_dim))?,
            stats: Output::new(
                &gpu.stream,
                rows.min(MAX_GRAPH_ROWS) * geometry.layers() * geometry.heads * STATS_WORDS,
            )?,
            fetched: Vec::new(),
            probes: Probes::new(gpu)?,
            slots: Arg::Word(0),
            angles: Arg::Word(0),
            data: Vec::new(),
            scored: Vec::new(),
            plans: Vec::new(),
        })
    }

    /// The size of a `Partial` in `cuda/decode.cuh`.
    fn partial_bytes(padded_dim: usize) -> usize {
        (padded_dim + 4) * size_of::<f32>()
    }

    fn stats_per_row(&self) -> usize {
        self.geometry.layers() * self.geometry.heads
    }

    fn layer_cache(&self, layer: usize) -> u64 {
        assert!(layer < self.geometry.layers());
        self.cache.address() + (layer * self.cache.bytes() / self.geometry.layers()) as u64
    }

    /// Adds what all layers share to the step's data, and copies blocks.
    pub fn begin(&mut self, queue: &mut Queue, batch: &Batch) -> Result<()> {
        let copies: Vec<_> = batch.copies.iter().flat_map(|&(from, to)| [from, to]).collect();
        let tables = batch.segments().iter().flat_map(|(segment, _)| &segment.blocks);
        assert!(tables.chain(&copies).all(|&block| (block as usize) < self.blocks), "no such block");
        // Before anything that can run out of memory, since the prefix cache may keep a failed step's copies.
        if !copies.is_empty() {
            let len = layer_block_bytes(&self.geometry)? / 16;
            let list = Arg::Pool(queue.pool(&copies) as usize);
            queue.run_now(Launch::Kernel {
                kernel: Kernel::CopyBlocks,
                grid: [len.div_ceil(256), self.geometry.layers()],
                threads: 256,
                args: args![&self.cache, list, batch.copies.len(), self.blocks, len],
            })?;
        }

        self.plans.clear();
        self.data.clear();
        self.scored.clear();
        let (mut slots, mut angles, mut edits) = (Vec::new(), Vec::new(), HashMap::new());
        for (segment, rows) in batch.segments() {
            let table = queue.pool(&segment.blocks);
            for (row, position) in batch.rows()[rows.clone()].iter().zip(segment.start..) {
                let block = segment.blocks[position / BLOCK_SIZE] as usize;
                slots.push((block * BLOCK_SIZE + position % BLOCK_SIZE) as i32);
                angles.extend(self.geometry.rope.at(position, segment.long_rope).map(<[f32; 2]>::from));
                let edit = row.edit.as_ref().map_or(NONE, |edit| {
                    assert_eq!(edit.len(), self.stats_per_row());
                    *edits.entry(Arc::as_ptr(edit)).or_insert_with(|| queue.pool(&columns(edit)))
                });
                let stats = if row.stats { self.scored.len() as i32 } else { NONE };
                self.scored.extend(row.stats.then_some(self.data.len()));
                self.data.push(RowData { table, edit, stats });
            }
        }
        let rotated = self.geometry.rope.frequencies.len();
        assert!(angles.len() == slots.len() * rotated && 2 * rotated <= self.geometry.head_dim);
        self.slots = queue.table(slots, 1, NONE);
        self.angles = queue.table(angles, rotated, [0.0; 2]);

        let words = self.scored.len() * self.stats_per_row() * STATS_WORDS;
        queue.fit_output(&mut self.stats, words)?;
        self.probes.begin(queue, &self.geometry, batch, &self.data)
    }

    /// `qkv` is the address of the step's rows, in f32.
    pub fn store(
        &mut self,
        queue: &mut Queue,
        layer: usize,
        norms: Option<&[Vector; 2]>,
        qkv: u64,
    ) -> Result<()> {
        let (Geometry { heads, kv_heads, .. }, rows) = (&self.geometry, bucket(self.data.len()));
        let queries = queue.fit(&mut self.queries, rows * heads * self.padded_dim * Format::BYTES)?;
        let mut args = self.rotation(qkv, norms);
        args.extend(args![self.slots, self.padded_dim, queries, self.layer_cache(layer)]);
        queue.push(Launch::heads(Kernel::Store, rows, heads + 2 * kv_heads, args));
        Ok(())
    }

    /// The arguments that the store kernel and its inverse start with.
    pub fn rotation(&self, qkv: u64, norms: Option<&[Vector; 2]>) -> Vec<Arg> {
        let Geometry { heads, kv_heads, head_dim, norm_eps, .. } = self.geometry;
        assert!(norms.into_iter().flatten().all(|norm| norm.len == head_dim));
        let [query_norm, key_norm] = [0, 1].map(|i| norms.map_or(0, |norms| norms[i].values.address()));
        let rotated = self.geometry.rope.frequencies.len();
        args![qkv, self.angles, query_norm, key_norm, norm_eps, heads, kv_heads, head_dim, rotated]
    }

    /// Where the last [`Self::store`] left its queries, and their shape in words.
    pub fn queries(&self) -> (u64, [usize; 2]) {
        let width = self.geometry.heads * self.padded_dim * Format::BYTES / size_of::<f32>();
        (self.queries.address(), [self.data.len(), width])
    }

    /// The arguments that every attention kernel starts with.
    fn shared(&self, layer: usize, records: Arg, queries: u64, out: u64) -> Vec<Arg> {
        let Geometry { heads, kv_heads, head_dim, .. } = self.geometry;
        args![records, Arg::Pool(0), queries, self.layer_cache(layer), layer, heads, kv_heads, head_dim, out]
    }

    /// The same, for a layer of this step in which every row has attended, with a copy of its queries.
    pub fn recorded(&self, layer: usize, queries: u64) -> Vec<Arg> {
        let whole = |plan: &&Staged| {
            plan.window == self.geometry.windows[layer] && plan.rows.len() == self.data.len()
        };
        self.shared(layer, self.plans.iter().find(whole).expect("every row has attended").queries, queries, 0)
    }

    /// Attends with the queries of the last [`Self::store`]. `out` has room for the bucket of `rows`.
    pub fn attend(
        &mut self,
        queue: &mut Queue,
        layer: usize,
        batch: &Batch,
        rows: &[usize],
        out: u64,
    ) -> Result<()> {
        let Geometry { heads, kv_heads, .. } = self.geometry;
        let window = self.geometry.windows[layer];
        let known = self.plans.iter().position(|plan| plan.window == window && plan.rows == rows);
        let index = known.unwrap_or_else(|| self.stage(queue, layer, batch, rows));
        let Staged { queries, prefill: (tiles, count), splits, partials, .. } = self.plans[index];
        let partials =
            queue.fit(&mut self.partials, partials * heads * Self::partial_bytes(self.padded_dim))?;

        let shared = self.shared(layer, queries, self.queries.address(), out);
        let with = |more: Vec<Arg>| [&shared[..], &more].concat();
        if count > 0 {
            queue.recurring = false;
            let (grid, threads) = ([count * kv_heads, 1], PREFILL_MEMBERS / 16 * WARP);
            queue.push(Launch::Kernel { kernel: Kernel::Prefill, grid, threads, args: with(args![tiles]) });
        }
        if let Some(list) = splits {
            let args = with(args![list, partials]);
            queue.push(Launch::Kernel { kernel: Kernel::Split, grid: [self.warps, 1], threads: WARP, args });
            let args = with(args![partials, self.geometry.layers(), &self.stats.device]);
            queue.push(Launch::heads(Kernel::Merge, bucket(rows.len()), heads, args));
            self.stats.owed = self.scored.len() * self.stats_per_row() * STATS_WORDS;
            self.probes.launch(queue, layer, &shared);
        }
        Ok(())
    }

    fn stage(&mut self, queue: &mut Queue, layer: usize, batch: &Batch, rows: &[usize]) -> usize {
        assert!(rows.is_sorted_by(|a, b| a < b));
        let plan = Plan::new(&self.geometry, layer, batch, &self.data, rows, self.warps);
        let list = vec![[queue.pool(&plan.splits), plan.splits.len() as i32]];
        self.plans.push(Staged {
            window: self.geometry.windows[layer],
            rows: rows.to_vec(),
            prefill: (Arg::Pool(queue.pool(&plan.prefill) as usize), plan.prefill.len()),
            splits: plan.merges().then(|| queue.table(list, 1, [0; 2])),
            partials: plan.partials,
            queries: queue.table(plan.queries, 1, Query::padding()),
        });
        self.plans.len() - 1
    }

    /// A row's place among those with statistics.
    pub fn scored_index(&self, row: usize) -> usize {
        self.scored.binary_search(&row).expect("the row asked for statistics")
    }

    pub fn fetch_stats(&mut self) -> Result<()> {
        let words = self.stats.owed;
        if words > 0 {
            self.stats.fetch()?;
            let heads: &[[f32; STATS_WORDS]] = bytemuck::cast_slice(&self.stats.host()[..words]);
            self.fetched.clear();
            self.fetched.extend(heads.iter().map(|&[sink, context, peak, lookback]| HeadStats {
                sink,
                context,
                peak,
                lookback,
            }));
            self.probes.fetch(&self.fetched)?;
        }
        Ok(())
    }

    pub fn stats(&self, row: usize) -> &[HeadStats] {
        &self.fetched[self.scored_index(row) * self.stats_per_row()..][..self.stats_per_row()]
    }
}

/// An edit as `cuda/decode.cuh` reads it.
fn columns(edit: &[HeadEdit]) -> Vec<[f32; 4]> {
    let factor = |head: &HeadEdit| head.sharpen.clamp(-MAX_SHARPEN, MAX_SHARPEN).exp();
    edit.iter().map(|head| [head.decay, head.flat, head.sink, factor(head)]).collect()
}
