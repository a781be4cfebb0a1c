//! The CUDA back end. An operation only records its launches. They run when a result is due, which for
//! most steps is once, as one graph.

mod attention;
mod backward;
mod check;
mod encoder;
mod gpu;
mod kernel;
mod matrix;
mod memory;
mod pick;
mod plan;
mod probe;
mod queue;
mod rows;

use std::sync::Arc;

use game_core::HeadStats;

use self::attention::Attention;
use self::backward::Tape;
pub use self::encoder::CudaEncoder;
pub use self::gpu::Gpu;
use self::kernel::{Kernel, Kernels, Launch, args};
use self::matrix::{Format, Matrix, Vector};
use self::memory::{Buffer, Output};
use self::pick::{Entry, Record};
pub use self::queue::GraphCounts;
use self::queue::Queue;
use self::rows::{Arena, Kind, Rows};
use crate::{Backward, Batch, Error, Geometry, Ops, Pick, Picked, Precision, Result, Weights};

/// The steps that buffers are made for at the start. They grow for a larger one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workspace {
    pub rows: usize,
    /// The most inputs or outputs of a layer's products, with a gate and its up projection counted as one.
    pub width: usize,
}

impl Workspace {
    fn buffer_bytes(self) -> usize {
        self.rows * self.width * size_of::<f32>()
    }

    /// About how much memory it takes: the decoder's buffers, a scratch buffer, and attention's.
    pub fn bytes(self) -> usize {
        (rows::SLOTS + 2) * self.buffer_bytes()
    }
}

pub struct Cuda {
    queue: Queue,
    gpu: Arc<Gpu>,
    format: Format,
    geometry: Geometry,
    attention: Attention,
    arena: Arena,
    /// A gated product before its SwiGLU, the sampler's lists, or what a gradient needs for a moment.
    scratch: Buffer,
    tape: Tape,
    /// Picks, or each row's gradient of the edit.
    picked: Output,
    hidden: Output,
    hidden_width: usize,
}

impl Cuda {
    /// The whole cache of `blocks` is taken at once.
    pub fn new(
        gpu: &Arc<Gpu>,
        precision: Precision,
        geometry: Geometry,
        blocks: usize,
        workspace: Workspace,
    ) -> Result<Self> {
        let format = Format::of(precision)?;
        Ok(Self {
            queue: Queue::new(Kernels::new(gpu, format, attention::padded_dim(&geometry)?)?)?,
            gpu: gpu.clone(),
            format,
            attention: Attention::new(gpu, &geometry, blocks, workspace.rows)?,
            geometry,
            arena: Arena::new(gpu, workspace.buffer_bytes())?,
            scratch: Buffer::zeroed(&gpu.stream, workspace.buffer_bytes())?,
            tape: Tape::default(),
            picked: Output::new(&gpu.stream, 1 << 12)?,
            hidden: Output::new(&gpu.stream, workspace.rows.min(queue::MAX_GRAPH_ROWS) * workspace.width)?,
            hidden_width: 0,
        })
    }

    /// The size of one block of the KV cache, or why there are no kernels for this precision and shape.
    pub fn block_bytes(precision: Precision, geometry: &Geometry) -> Result<usize> {
        Format::of(precision)?;
        Ok(geometry.layers() * attention::layer_block_bytes(geometry)?)
    }

    pub fn graph_counts(&self) -> GraphCounts {
        self.queue.counts
    }

    /// Runs what has been recorded, and waits for its results.
    fn finish(&mut self) -> Result<()> {
        self.queue.run()?;
        self.attention.fetch_stats()?;
        self.hidden.fetch()?;
        self.picked.fetch()?;
        Ok(self.gpu.stream.synchronize()?)
    }

    fn is_last(&self, layer: usize) -> bool {
        layer + 1 == self.geometry.layers()
    }

    /// `out` has room for `x`'s padded rows, in f32.
    fn product(&mut self, x: &Rows, matrix: &Matrix, out: u64, add: bool) {
        let from = self.arena.read(x, Kind::Narrow, matrix.columns);
        matrix.launches(from, x.padded(), out, add).for_each(|launch| self.queue.push(launch));
    }

    /// Copies rows of `from`, which has `len` of them, to `out`, which has room for their bucket.
    fn gather(&mut self, kernel: Kernel, from: u64, [len, width]: [usize; 2], rows: Vec<u32>, out: u64) {
        assert!(rows.iter().all(|&row| (row as usize) < len), "no such row");
        let (padded, rows) = (queue::bucket(rows.len()), self.queue.table(rows, 1, 0));
        self.queue.push(Launch::elements(kernel, padded, width, args![from, rows, width, out]));
    }

    fn select_into(&mut self, x: &Rows, rows: &[usize], out: u64) {
        let (from, rows) = (self.arena.read(x, Kind::Wide, x.width), rows.iter().map(|&row| row as u32));
        self.gather(Kernel::SelectRows, from, [x.len, x.width], rows.collect(), out);
    }
}

impl Ops for Cuda {
    type Matrix = Matrix;
    type Vector = Vector;
    type Rows = Rows;

    // A row is one block of the pick kernel, so fewer would leave multiprocessors idle.
    const LOGIT_ROWS: usize = 128;

    fn matrix(&self, weights: &Weights) -> Result<Matrix> {
        Matrix::new(&self.gpu, self.format, weights)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Vector> {
        Ok(Vector { values: Buffer::from_slice(&self.gpu.stream, &values)?, len: values.len() })
    }

    fn begin(&mut self, batch: &Batch) -> Result<()> {
        // A fault on the card lasts until the process ends. The panic stops the engine, and so the server.
        if let Err(error) = self.gpu.stream.synchronize() {
            tracing::error!("{}", Error::from(error));
            panic!("the GPU has failed, and only a restart can help");
        }
        self.queue.begin(batch.rows().len());
        // A recorded step has too many lists of launches to be worth their graphs.
        self.queue.recurring &= !self.tape.recording;
        self.arena.begin();
        self.attention.begin(&mut self.queue, batch)
    }

    fn embed(&mut self, table: &Matrix, batch: &Batch, out: &mut Rows) -> Result<()> {
        let out = self.arena.write(&mut self.queue, out, Kind::Wide, [batch.rows().len(), table.columns])?;
        let tokens = batch.rows().iter().map(|row| row.token).collect();
        self.gather(Kernel::Embed, table.weights.address(), [table.rows, table.columns], tokens, out);
        Ok(())
    }

    fn rms_norm(&mut self, x: &Rows, weight: &Vector, out: &mut Rows) -> Result<()> {
        let out = self.arena.write(&mut self.queue, out, Kind::Narrow, [x.len, x.width])?;
        let from = self.arena.read(x, Kind::Wide, weight.len);
        self.save(from, [x.len, x.width])?;
        let args = args![from, &weight.values, x.width, self.geometry.norm_eps, out];
        self.queue.push(Launch::rows(Kernel::RmsNorm, x.padded(), x.width, args));
        Ok(())
    }

    fn linear(&mut self, x: &Rows, matrix: &Matrix, out: &mut Rows) -> Result<()> {
        if !matrix.gated {
            let out = self.arena.write(&mut self.queue, out, Kind::Wide, [x.len, matrix.rows])?;
            self.product(x, matrix, out, false);
            return Ok(());
        }
        let width = matrix.rows / 2;
        let both = self.queue.fit(&mut self.scratch, x.padded() * matrix.rows * size_of::<f32>())?;
        let out = self.arena.write(&mut self.queue, out, Kind::Narrow, [x.len, width])?;
        self.product(x, matrix, both, false);
        self.queue.push(Launch::elements(Kernel::Swiglu, x.padded(), width, args![both, width, out]));
        self.save(both, [x.len, matrix.rows])
    }

    fn add_linear(&mut self, x: &Rows, matrix: &Matrix, residual: &mut Rows) -> Result<()> {
        assert!(!matrix.gated && residual.len == x.len);
        self.product(x, matrix, self.arena.read(residual, Kind::Wide, matrix.rows), true);
        Ok(())
    }

    fn store(
        &mut self,
        layer: usize,
        batch: &Batch,
        qk_norm: Option<&[Vector; 2]>,
        qkv: &mut Rows,
    ) -> Result<()> {
        let Geometry { heads, kv_heads, head_dim, .. } = self.geometry;
        assert_eq!(qkv.len, batch.rows().len());
        let from = self.arena.read(qkv, Kind::Wide, (heads + 2 * kv_heads) * head_dim);
        if qk_norm.is_some() {
            self.save(from, [qkv.len, qkv.width])?;
        }
        self.attention.store(&mut self.queue, layer, qk_norm, from)?;
        let (queries, shape) = self.attention.queries();
        self.save(queries, shape)?;
        // A step with no output ends here.
        if self.is_last(layer) && batch.rows().iter().all(|row| !row.stats && row.pick.is_none()) {
            self.finish()?;
        }
        Ok(())
    }

    fn attend(
        &mut self,
        layer: usize,
        batch: &Batch,
        queries: &[usize],
        _: &Rows,
        out: &mut Rows,
    ) -> Result<()> {
        let width = self.geometry.heads * self.geometry.head_dim;
        let out = self.arena.write(&mut self.queue, out, Kind::Narrow, [queries.len(), width])?;
        self.attention.attend(&mut self.queue, layer, batch, queries, out)?;
        // With no pick to come, statistics are the step's last result.
        if self.is_last(layer) && batch.rows().iter().all(|row| row.pick.is_none()) {
            self.finish()?;
        }
        Ok(())
    }

    fn select(&mut self, x: &Rows, rows: &[usize], out: &mut Rows) -> Result<()> {
        let out = self.arena.write(&mut self.queue, out, Kind::Wide, [rows.len(), x.width])?;
        self.select_into(x, rows, out);
        Ok(())
    }

    fn pick(&mut self, logits: &Rows, picks: &[&Pick]) -> Result<Vec<Picked>> {
        assert_eq!(logits.len, picks.len());
        let (vocab, mut entries) = (logits.width, 0);
        let mut records = Vec::new();
        for pick in picks {
            let record = Record::new(&mut self.queue, pick, vocab, entries);
            entries += record.entries();
            records.push(record);
        }
        let (len, words) = (logits.padded() * vocab, entries * size_of::<Entry>() / size_of::<u32>());
        let candidates = self.queue.fit(&mut self.scratch, len * (size_of::<u64>() + size_of::<f32>()))?;
        let adjusted = candidates + (len * size_of::<u64>()) as u64;
        let out = self.queue.fit_output(&mut self.picked, words)?;
        let from = self.arena.read(logits, Kind::Wide, vocab);
        self.save(from, [logits.len, vocab])?;
        let table = self.queue.table(records.clone(), 1, Record::padding());
        let args = args![from, vocab, table, kernel::Arg::Pool(0), adjusted, candidates, out];
        self.queue.push(Launch::rows(Kernel::Pick, logits.padded(), vocab, args));
        self.picked.owed = words;
        self.finish()?;
        let entries = bytemuck::cast_slice(&self.picked.host()[..words]);
        Ok(records.iter().map(|record| record.picked(entries)).collect())
    }

    fn watch(&mut self, _: &Batch, x: &Rows) -> Result<()> {
        let rows = self.attention.scored.clone();
        if !rows.is_empty() {
            let out = self.queue.fit_output(&mut self.hidden, queue::bucket(rows.len()) * x.width)?;
            self.select_into(x, &rows, out);
            (self.hidden.owed, self.hidden_width) = (rows.len() * x.width, x.width);
        }
        Ok(())
    }

    fn stats(&self, row: usize) -> &[HeadStats] {
        self.attention.stats(row)
    }

    fn masses(&self) -> &[f32] {
        &self.attention.probes.masses
    }

    fn hidden(&self, row: usize) -> &[f32] {
        let start = self.attention.scored_index(row) * self.hidden_width;
        bytemuck::cast_slice(&self.hidden.host()[start..][..self.hidden_width])
    }

    fn backward(&mut self) -> Option<&mut dyn Backward<Self>> {
        Some(self)
    }
}
