//! The tuned CPU back end. It runs on the rayon pool that it is called from.

macro_rules! with_cache {
    ($any:expr, $cache:ident => $body:expr) => {
        match $any {
            AnyCache::Half($cache) => $body,
            AnyCache::Full($cache) => $body,
        }
    };
}

mod attention;
mod backward;
mod bytes;
mod cache;
mod dense;
mod dot;
mod encoder;
mod math;
mod matrix;
mod memory;
mod parts;
mod portable;
mod product;
mod sample;
mod simd;
mod words;
#[cfg(target_arch = "x86_64")]
mod x86;

use game_core::HeadStats;
use half::f16;
use rayon::prelude::*;

use self::attention::{Attention, Tile};
use self::cache::{Cache, Layout};
pub use self::encoder::Encoder;
pub use self::matrix::Matrix;
pub use self::memory::Rows;
use self::memory::Shared;
use self::product::Products;
pub(crate) use self::sample::pick;
pub use self::simd::Isa;
use self::simd::{Kernel, Simd};
use crate::{Backward, Batch, Geometry, Ops, Pick, Picked, Precision, Result, Weights};

/// Element-wise work on fewer rows than this is not worth handing to another thread.
const ROWS_PER_TASK: usize = 8;

enum AnyCache {
    Half(Cache<f16>),
    Full(Cache<f32>),
}

pub struct Cpu {
    isa: Isa,
    precision: Precision,
    geometry: Geometry,
    cache: AnyCache,
    products: Products,
    /// Each row's sines, then its cosines.
    angles: Rows,
    tiles: Vec<Tile>,
    stats: Vec<HeadStats>,
    masses: Vec<f32>,
    hidden: Rows,
    /// What the backward pass needs, while it is being recorded.
    tape: Option<Vec<Rows>>,
}

impl Cpu {
    /// The cache's memory becomes resident only as its `blocks` are first written.
    pub fn new(isa: Isa, precision: Precision, geometry: Geometry, blocks: usize) -> Result<Self> {
        let cache = match precision {
            Precision::F32 => AnyCache::Full(Cache::new(&geometry, blocks)?),
            _ => AnyCache::Half(Cache::new(&geometry, blocks)?),
        };
        Ok(Self {
            isa,
            precision,
            geometry,
            cache,
            products: Products::default(),
            angles: Rows::default(),
            tiles: Vec::new(),
            stats: Vec::new(),
            masses: Vec::new(),
            hidden: Rows::default(),
            tape: None,
        })
    }

    /// The size of one block of the KV cache.
    pub fn block_bytes(precision: Precision, geometry: &Geometry) -> usize {
        match precision {
            Precision::F32 => Layout::new(geometry).block_bytes::<f32>(),
            _ => Layout::new(geometry).block_bytes::<f16>(),
        }
    }

    fn stats_per_row(&self) -> usize {
        self.geometry.layers() * self.geometry.heads
    }
}

fn select_rows(x: &Rows, rows: &[usize], out: &mut Rows) {
    out.reshape(rows.len(), x.width);
    for_each_row(out, |i, out| out.copy_from_slice(x.row(rows[i])));
}

fn for_each_row(rows: &mut Rows, task: impl Fn(usize, &mut [f32]) + Sync) {
    let width = rows.width;
    rows.values_mut()
        .par_chunks_mut(width)
        .enumerate()
        .with_min_len(ROWS_PER_TASK)
        .for_each(|(index, row)| task(index, row));
}

impl Ops for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Rows = Rows;

    fn matrix(&self, weights: &Weights) -> Result<Matrix> {
        Matrix::new(self.isa, self.precision, weights)
    }

    fn vector(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn begin(&mut self, batch: &Batch) -> Result<()> {
        with_cache!(&mut self.cache, cache => batch.copies.iter().for_each(|&copy| cache.copy(copy)));
        let (rope, rows) = (&self.geometry.rope, batch.rows().len());
        let half = rope.frequencies.len();
        self.angles.reshape(rows, 2 * half);
        for_each_row(&mut self.angles, |row, out| {
            let (segment, position) = batch.place(row);
            for (i, angle) in rope.at(position, segment.long_rope).enumerate() {
                (out[i], out[half + i]) = angle;
            }
        });
        self.stats.resize(self.stats.len().max(rows * self.stats_per_row()), HeadStats::default());
        self.masses.resize(batch.masses_len(), 0.0);
        Ok(())
    }

    fn embed(&mut self, table: &Matrix, batch: &Batch, out: &mut Rows) -> Result<()> {
        out.reshape(batch.rows().len(), table.inputs);
        for_each_row(out, |row, out| table.read_row(batch.rows()[row].token as usize, out));
        Ok(())
    }

    fn rms_norm(&mut self, x: &Rows, weight: &Vec<f32>, out: &mut Rows) -> Result<()> {
        self.save(x);
        out.reshape(x.len, x.width);
        for_each_row(out, |row, out| {
            self.isa.run(Norm { x: x.row(row), weight, eps: self.geometry.norm_eps, out })
        });
        Ok(())
    }

    fn linear(&mut self, x: &Rows, matrix: &Matrix, out: &mut Rows) -> Result<()> {
        let gates = self.tape.as_mut().filter(|_| matrix.gated).map(|tape| tape.push_mut(Rows::default()));
        self.products.multiply(self.isa, x, matrix, out.reshape(x.len, matrix.outputs), false, gates);
        Ok(())
    }

    fn add_linear(&mut self, x: &Rows, matrix: &Matrix, residual: &mut Rows) -> Result<()> {
        self.products.multiply(self.isa, x, matrix, residual.values_mut(), true, None);
        Ok(())
    }

    fn store(
        &mut self,
        layer: usize,
        batch: &Batch,
        qk_norm: Option<&[Vec<f32>; 2]>,
        qkv: &mut Rows,
    ) -> Result<()> {
        if qk_norm.is_some() {
            self.save(qkv);
        }
        for_each_row(qkv, |row, qkv| {
            self.isa.run(Rotate { geometry: &self.geometry, angles: self.angles.row(row), qk_norm, qkv })
        });
        with_cache!(&mut self.cache, cache => cache.write(layer, batch, qkv));
        Ok(())
    }

    fn attend(
        &mut self,
        layer: usize,
        batch: &Batch,
        queries: &[usize],
        qkv: &Rows,
        out: &mut Rows,
    ) -> Result<()> {
        // Threads write to the places that these name, so they must be distinct.
        assert!(queries.is_sorted_by(|a, b| a < b));
        self.save(qkv);
        let geometry = &self.geometry;
        let out = Shared::new(out.reshape(queries.len(), geometry.heads * geometry.head_dim));
        let (stats, masses) = (Shared::new(&mut self.stats), Shared::new(&mut self.masses));
        with_cache!(&self.cache, cache => Attention { geometry, cache, layer, batch, queries, qkv, out, stats, masses }.run(self.isa, &mut self.tiles));
        Ok(())
    }

    fn watch(&mut self, batch: &Batch, x: &Rows) -> Result<()> {
        let kept = self.hidden.reshape(x.len, x.width).chunks_mut(x.width).enumerate();
        kept.filter(|(row, _)| batch.rows()[*row].stats)
            .for_each(|(row, out)| out.copy_from_slice(x.row(row)));
        Ok(())
    }

    fn select(&mut self, x: &Rows, rows: &[usize], out: &mut Rows) -> Result<()> {
        select_rows(x, rows, out);
        Ok(())
    }

    fn pick(&mut self, logits: &Rows, picks: &[&Pick]) -> Result<Vec<Picked>> {
        self.save(logits);
        Ok(picks.par_iter().enumerate().map(|(row, how)| pick(self.isa, logits.row(row), how)).collect())
    }

    fn stats(&self, row: usize) -> &[HeadStats] {
        &self.stats[row * self.stats_per_row()..][..self.stats_per_row()]
    }

    fn masses(&self) -> &[f32] {
        &self.masses
    }

    fn hidden(&self, row: usize) -> &[f32] {
        self.hidden.row(row)
    }

    fn backward(&mut self) -> Option<&mut dyn Backward<Self>> {
        Some(self)
    }
}

struct Norm<'a> {
    x: &'a [f32],
    weight: &'a [f32],
    eps: f32,
    out: &'a mut [f32],
}

impl Kernel for Norm<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        self.out.copy_from_slice(self.x);
        math::rms_norm(self.out, self.weight, self.eps);
    }
}

/// Normalizes and rotates one row's queries and keys, and scales its queries.
struct Rotate<'a> {
    geometry: &'a Geometry,
    angles: &'a [f32],
    qk_norm: Option<&'a [Vec<f32>; 2]>,
    qkv: &'a mut [f32],
}

impl Kernel for Rotate<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Geometry { heads, kv_heads, head_dim, norm_eps, .. } = *self.geometry;
        let (sines, cosines) = self.angles.split_at(self.angles.len() / 2);
        for (index, head) in self.qkv.chunks_mut(head_dim).take(heads + kv_heads).enumerate() {
            if let Some(weights) = self.qk_norm {
                math::rms_norm(head, &weights[usize::from(index >= heads)], norm_eps);
            }
            math::rotate(head, sines.iter().copied().zip(cosines.iter().copied()));
        }
        let scale = (head_dim as f32).sqrt().recip();
        self.qkv[..heads * head_dim].iter_mut().for_each(|x| *x *= scale);
    }
}
