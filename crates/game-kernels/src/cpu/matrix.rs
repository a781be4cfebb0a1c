//! Weights, packed once for [`dot`](super::dot::dot).

use std::sync::OnceLock;

use rayon::prelude::*;

use super::bytes::Bytes;
use super::dot::Step;
use super::memory::{Pages, grown};
use super::simd::{Isa, Kernel, LANES, Simd};
use super::words::Words;
use crate::{Precision, Result, Weights};

/// Panels come in twos: neighbouring columns, or a gate's with its up projection's.
pub const UNIT: usize = 2 * LANES;

/// A way to hold a matrix, and the rows that it multiplies. A row has a scale, and a column too.
pub trait Format: Step {
    /// Values of a row in one [`Step::Input`].
    const VALUES: usize;
    /// Steps to sum at a time, before adding to the total.
    const RUN: usize = usize::MAX;

    /// Converts a row, padded with zeros, and returns its scale.
    fn encode(row: &[f32], out: &mut [Self::Input]) -> f32;
    /// Writes `weights` as column `lane` of `panel`, and returns its scale.
    fn pack(weights: &[f32], lane: usize, panel: &mut [Self], scratch: &mut [Self::Input]) -> f32;
    /// One weight of column `lane`, before its scale.
    fn unpack(&self, lane: usize, index: usize) -> f32;
}

impl Format for [f32; LANES] {
    const VALUES: usize = 1;
    /// One long sum of floats rounds about twice as much as a sum of short ones.
    const RUN: usize = 96;

    #[inline(always)]
    fn encode(row: &[f32], out: &mut [f32]) -> f32 {
        out.copy_from_slice(row);
        1.0
    }

    #[inline(always)]
    fn pack(weights: &[f32], lane: usize, panel: &mut [Self], _: &mut [f32]) -> f32 {
        panel.iter_mut().zip(weights).for_each(|(step, &weight)| step[lane] = weight);
        1.0
    }

    fn unpack(&self, lane: usize, _: usize) -> f32 {
        self[lane]
    }
}

pub enum Panels {
    Floats(Pages<[f32; LANES]>),
    Words(Pages<Words>),
    Bytes(Pages<Bytes>),
}

/// What turns a panel's sums into outputs.
#[derive(Clone, Copy, Default)]
pub struct Affine {
    pub scale: [f32; LANES],
    pub bias: [f32; LANES],
}

pub struct Matrix {
    pub(super) panels: Panels,
    /// One per panel.
    pub(super) affine: Vec<Affine>,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) gated: bool,
    transposed: OnceLock<Box<Matrix>>,
}

struct PackPanel<'a, W: Step> {
    rows: &'a [f32],
    inputs: usize,
    panel: &'a mut [W],
    scales: &'a mut [f32; LANES],
    scratch: &'a mut [W::Input],
}

impl<W: Format> Kernel for PackPanel<'_, W> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for (lane, row) in self.rows.chunks(self.inputs).enumerate() {
            self.scales[lane] = W::pack(row, lane % LANES, self.panel, self.scratch);
        }
    }
}

fn pack<W: Format>(isa: Isa, weights: &Weights, outputs: usize, affine: &mut [Affine]) -> Result<Pages<W>> {
    let (inputs, steps) = (weights.columns, weights.columns.div_ceil(W::VALUES));
    let mut pages = Pages::new(affine.len() * steps)?;
    let panels = pages.par_chunks_mut(steps).zip(affine).enumerate();
    let buffers = || (Vec::new(), vec![bytemuck::Zeroable::zeroed(); steps]);
    panels.with_min_len(8).try_for_each_init(
        buffers,
        |(rows, scratch), (index, (panel, affine))| -> Result<()> {
            let (offset, output) =
                if weights.gated { (index % 2 * outputs, index / 2 * LANES) } else { (0, index * LANES) };
            let (first, count) = (offset + output, outputs.saturating_sub(output).min(LANES));
            if count > 0 {
                let rows = grown(rows, count * inputs);
                (weights.read)(first, rows)?;
                isa.run(PackPanel { rows, inputs, panel, scales: &mut affine.scale, scratch });
                if let Some(bias) = &weights.bias {
                    affine.bias[..count].copy_from_slice(&bias[first..][..count]);
                }
            }
            Ok(())
        },
    )?;
    Ok(pages)
}

impl Matrix {
    pub(super) fn new(isa: Isa, precision: Precision, weights: &Weights) -> Result<Self> {
        let outputs = if weights.gated { weights.rows / 2 } else { weights.rows };
        let units = outputs.div_ceil(if weights.gated { LANES } else { UNIT });
        let mut affine = vec![Affine::default(); 2 * units];
        let panels = match precision {
            Precision::F32 => Panels::Floats(pack(isa, weights, outputs, &mut affine)?),
            Precision::Bf16 | Precision::F16 => Panels::Words(pack(isa, weights, outputs, &mut affine)?),
            Precision::Int8 => Panels::Bytes(pack(isa, weights, outputs, &mut affine)?),
        };
        Ok(Self {
            panels,
            affine,
            inputs: weights.columns,
            outputs,
            gated: weights.gated,
            transposed: OnceLock::new(),
        })
    }

    /// Unpacks one row, so that tied embeddings need no second copy.
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.outputs, "token {row} is outside the vocabulary");
        self.read(row, 0, out.iter_mut());
    }

    /// For the backward pass, and made on first use. A gated layer's outputs are in the order of its panels.
    pub(super) fn transposed(&self, isa: Isa) -> Result<&Self> {
        if let Some(transposed) = self.transposed.get() {
            return Ok(transposed);
        }
        let columns = if self.gated { self.affine.len() * LANES } else { self.outputs };
        let read = |first: usize, out: &mut [f32]| {
            (0..columns).for_each(|row| self.read(row, first, out[row..].iter_mut().step_by(columns)));
            Ok(())
        };
        // Sampling makes a gradient far noisier than eight bits do, and they halve this second copy.
        let precision =
            if matches!(self.panels, Panels::Floats(_)) { Precision::F32 } else { Precision::Int8 };
        let weights = Weights { rows: self.inputs, columns, bias: None, gated: false, read: &read };
        let transposed = Box::new(Self::new(isa, precision, &weights)?);
        Ok(self.transposed.get_or_init(|| transposed))
    }

    /// The weights of one column of the panels, from input `first` on.
    fn read<'a>(&self, row: usize, first: usize, out: impl Iterator<Item = &'a mut f32>) {
        match &self.panels {
            Panels::Floats(panels) => self.unpack(panels, row, first, out),
            Panels::Words(panels) => self.unpack(panels, row, first, out),
            Panels::Bytes(panels) => self.unpack(panels, row, first, out),
        }
    }

    fn unpack<'a, W: Format>(
        &self,
        panels: &[W],
        row: usize,
        first: usize,
        out: impl Iterator<Item = &'a mut f32>,
    ) {
        let panel = &panels[row / LANES * self.inputs.div_ceil(W::VALUES)..];
        let scale = self.affine[row / LANES].scale[row % LANES];
        for (i, out) in (first..).zip(out) {
            *out = scale * panel[i / W::VALUES].unpack(row % LANES, i % W::VALUES);
        }
    }
}
