//! Weights on the card, in a 16-bit format.

use half::{bf16, f16};
use rayon::prelude::*;

use super::Gpu;
use super::kernel::{Kernel, Launch, args};
use super::memory::Buffer;
use crate::{Error, Precision, Result, Weights};

/// Values that one thread reads at a time, and how many such pieces are uploaded together.
const PIECE: usize = 1 << 18;
const PIECES: usize = 64;

/// How weights, the KV cache and the inputs of products are held.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    Bf16,
    F16,
}

impl Format {
    pub const BYTES: usize = 2;

    pub fn of(precision: Precision) -> Result<Self> {
        match precision {
            Precision::Bf16 => Ok(Self::Bf16),
            Precision::F16 => Ok(Self::F16),
            _ => Err(Error::Cuda(format!(
                "the CUDA back end holds weights in bf16 or f16, not in {precision}"
            ))),
        }
    }

    pub fn encode(self, value: f32) -> u16 {
        match self {
            Self::Bf16 => bf16::from_f32(value).to_bits(),
            Self::F16 => f16::from_f32(value).to_bits(),
        }
    }

    pub fn decode(self, bits: u16) -> f32 {
        match self {
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
            Self::F16 => f16::from_bits(bits).to_f32(),
        }
    }
}

pub struct Vector {
    pub(super) values: Buffer,
    pub(super) len: usize,
}

pub struct Matrix {
    pub(super) weights: Buffer,
    pub(super) bias: Option<Buffer>,
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) gated: bool,
}

impl Matrix {
    pub(super) fn new(gpu: &Gpu, format: Format, source: &Weights) -> Result<Self> {
        let &Weights { rows, columns, ref bias, gated, read } = source;
        assert!(bias.as_ref().is_none_or(|bias| bias.len() == rows));
        let weights = Buffer::zeroed(&gpu.stream, rows * columns * Format::BYTES)?;
        let piece_rows = PIECE.div_ceil(columns);
        let mut staged = Vec::new();
        for first in (0..rows).step_by(piece_rows * PIECES) {
            staged.resize((rows - first).min(piece_rows * PIECES) * columns, 0);
            staged.par_chunks_mut(piece_rows * columns).enumerate().try_for_each(|(piece, out)| {
                let mut values = vec![0.0; out.len()];
                read(first + piece * piece_rows, &mut values)?;
                out.iter_mut().zip(values).for_each(|(out, value)| *out = format.encode(value));
                Ok::<_, Error>(())
            })?;
            weights.write(first * columns, &staged)?;
        }
        let bias = bias.as_ref().map(|bias| Buffer::from_slice(&gpu.stream, bias)).transpose()?;
        Ok(Self { weights, bias, rows, columns, gated })
    }

    /// Sets `out`, in f32, to the layer's output for `rows` of `x`, or adds that to it.
    pub(super) fn launches(&self, x: u64, rows: usize, out: u64, add: bool) -> impl Iterator<Item = Launch> {
        let (weights, inputs, outputs) = (self.weights.address(), self.columns, self.rows);
        let bias = |bias| Launch::elements(Kernel::AddBias, rows, outputs, args![bias, outputs, out]);
        let product = Launch::Product { x, weights, out, rows, inputs, outputs, transpose: true, add };
        std::iter::once(product).chain(self.bias.as_ref().map(bias))
    }
}
