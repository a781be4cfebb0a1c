//! The judge's encoder on the card. Each batch has a shape of its own, so launches go out at once, with no graph.

use std::sync::Arc;

use super::Gpu;
use super::kernel::{Kernel, Kernels, Launch, args};
use super::matrix::{Format, Matrix};
use super::memory::Buffer;
use crate::{Disentangled, Encode, Error, Result, Weights};

/// A verdict is a threshold, so it takes the format that rounds less. Normalized inputs cannot overflow it.
const FORMAT: Format = Format::F16;
/// As in `cuda/encoder.cuh`.
const MAX_HEAD_DIM: usize = 128;

#[derive(Default)]
pub struct Rows {
    buffer: Option<Buffer>,
    len: usize,
    width: usize,
}

impl Rows {
    fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("the rows were written")
    }

    /// Sets the shape, in words. What they held may be lost.
    fn reshape(&mut self, gpu: &Gpu, len: usize, width: usize) -> Result<&Buffer> {
        let bytes = len * width * size_of::<f32>();
        if self.buffer.as_ref().is_none_or(|buffer| buffer.bytes() < bytes) {
            self.buffer = Some(Buffer::zeroed(&gpu.stream, bytes + bytes / 2)?);
        }
        (self.len, self.width) = (len, width);
        Ok(self.buffer())
    }
}

pub struct CudaEncoder {
    kernels: Kernels,
    /// A product's inputs in [`FORMAT`], or a launch's indices.
    scratch: Rows,
}

impl CudaEncoder {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { kernels: Kernels::new(gpu, FORMAT, MAX_HEAD_DIM)?, scratch: Rows::default() })
    }

    fn launch(&self, launch: Launch) -> Result<()> {
        self.kernels.gpu.stream.context().bind_to_thread()?;
        // SAFETY: the context is current, callers check shapes and indices, and a buffer waits for the
        // stream before it is freed.
        unsafe { self.kernels.launch(&launch, [0; 2]) }
    }

    /// Returns their address.
    fn upload(&mut self, indices: impl Iterator<Item = usize>) -> Result<u64> {
        let indices: Vec<_> = indices.map(|index| index as u32).collect();
        let buffer = self.scratch.reshape(&self.kernels.gpu, 1, indices.len())?;
        buffer.write(0, &indices).map(|()| buffer.address())
    }

    fn product(&mut self, x: &Rows, matrix: &Matrix, out: &Rows, add: bool) -> Result<()> {
        assert!(!matrix.gated && (x.width, out.len, out.width) == (matrix.columns, x.len, matrix.rows));
        let narrow = self.scratch.reshape(&self.kernels.gpu, x.len, x.width.div_ceil(2))?.address();
        self.launch(Launch::elements(Kernel::Narrow, x.len, x.width, args![x.buffer(), x.width, narrow]))?;
        matrix.launches(narrow, x.len, out.buffer().address(), add).try_for_each(|launch| self.launch(launch))
    }
}

impl Encode for CudaEncoder {
    type Matrix = Matrix;
    type Rows = Rows;

    const BATCH_ROWS: usize = 8192;

    fn matrix(&self, weights: &Weights) -> Result<Matrix> {
        Matrix::new(&self.kernels.gpu, FORMAT, weights)
    }

    fn write(&mut self, values: &[f32], width: usize, out: &mut Rows) -> Result<()> {
        out.reshape(&self.kernels.gpu, values.len() / width, width)?.write(0, values)
    }

    fn read(&mut self, x: &Rows) -> Result<Vec<f32>> {
        let mut values = vec![0.0; x.len * x.width];
        x.buffer().read(&mut values).map(|()| values)
    }

    fn select(&mut self, x: &Rows, rows: &[usize], out: &mut Rows) -> Result<()> {
        assert!(rows.iter().all(|&row| row < x.len), "no such row");
        let indices = self.upload(rows.iter().copied())?;
        let args = args![x.buffer(), indices, x.width, out.reshape(&self.kernels.gpu, rows.len(), x.width)?];
        self.launch(Launch::elements(Kernel::SelectRows, rows.len(), x.width, args))
    }

    fn linear(&mut self, x: &Rows, matrix: &Matrix, out: &mut Rows) -> Result<()> {
        out.reshape(&self.kernels.gpu, x.len, matrix.rows)?;
        self.product(x, matrix, out, false)
    }

    fn add_linear(&mut self, x: &Rows, matrix: &Matrix, residual: &mut Rows) -> Result<()> {
        self.product(x, matrix, residual, true)
    }

    fn layer_norm(&mut self, x: &mut Rows, norm: &Rows, eps: f32) -> Result<()> {
        assert_eq!((norm.len, norm.width), (2, x.width));
        let args = args![norm.buffer(), x.width, eps, x.buffer()];
        self.launch(Launch::rows(Kernel::LayerNorm, x.len, x.width, args))
    }

    fn gelu(&mut self, x: &mut Rows) -> Result<()> {
        self.launch(Launch::elements(Kernel::Gelu, x.len, x.width, args![x.width, x.buffer()]))
    }

    fn attend(&mut self, attention: &Disentangled<Rows>, out: &mut Rows) -> Result<()> {
        let &Disentangled { heads, qkv, positions, buckets, sequences, queries } = attention;
        let (head_dim, middle) = (qkv.width / 3 / heads, buckets.len() / 2);
        if head_dim > MAX_HEAD_DIM {
            return Err(Error::Cuda(format!(
                "the CUDA back end takes head sizes up to {MAX_HEAD_DIM}, and the judge's is {head_dim}"
            )));
        }
        assert!(positions.width == qkv.width && buckets.iter().all(|&bucket| bucket < positions.len));
        assert!(sequences.iter().all(|rows| rows.end <= qkv.len && 2 * rows.len() <= buckets.len() + 1));
        let places: Vec<_> = sequences
            .iter()
            .flat_map(|rows| rows.clone().take(queries).map(|row| [row, rows.start, rows.end]))
            .collect();
        let indices = self.upload(buckets.iter().chain(places.as_flattened()).copied())?;
        let [distance_0, places_at] = [middle, buckets.len()].map(|at| indices + 4 * at as u64);
        let out = out.reshape(&self.kernels.gpu, places.len(), heads * head_dim)?;
        let args = args![qkv.buffer(), positions.buffer(), distance_0, places_at, heads, head_dim, out];
        self.launch(Launch::heads(Kernel::Disentangled, places.len(), heads, args))
    }
}
