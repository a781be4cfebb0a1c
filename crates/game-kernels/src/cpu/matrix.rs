//! Weights, packed once for [`dot`](super::dot::dot).
//!
//! Outside f32, a product is exact integer arithmetic on 16-bit values. Each row of weights and of
//! inputs is scaled to a fixed Euclidean norm, so by Cauchy–Schwarz no sum can leave 32 bits. That
//! runs at twice the rate of f32, and rounds less than bf16 does.

use rayon::prelude::*;

use super::dot::{Bytes, Fixed, Int, Step, Words};
use super::math;
use super::memory::{Pages, grown};
use super::simd::{Isa, Kernel, LANES, Pair, Simd};
use crate::{Precision, Result, Weights};

/// Two norms of 46,340 multiply to just under 2³¹. The margin covers rounding, which adds at most
/// 2.3% for bytes, and three times the root of a row's length over 32.
const NORM: f32 = 44_800.0;
/// Leaves room for a byte's scale to be rounded up.
const LARGEST: f32 = 32_000.0;

/// Panels come in twos: neighbouring columns, or a gate's with its up projection's.
pub const UNIT: usize = 2 * LANES;

pub enum Panels {
    Floats(Pages<[f32; LANES]>),
    Words(Pages<Int<Words>>),
    Bytes(Pages<Int<Bytes>>),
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
}

/// A row of `inputs` values as pairs, padded to whole runs of [`Bytes`].
pub fn pairs(inputs: usize) -> usize {
    inputs.div_ceil(2).next_multiple_of(Bytes::PAIRS)
}

/// Writes `row` as 16-bit integers, padded with zeros, and returns the value of one unit.
#[inline(always)]
pub fn quantize(row: &[f32], out: &mut [Pair]) -> f32 {
    // The floor keeps the reciprocal finite. A NaN stays one, and reaches the outputs.
    let unit = math::larger(
        math::sum_of_squares(row).sqrt() / NORM,
        math::larger(1e-18, math::max_abs(row) / LARGEST),
    );
    let factor = unit.recip();
    let (values, padding) = out.as_flattened_mut().split_at_mut(row.len());
    for (value, x) in values.iter_mut().zip(row) {
        *value = math::round(x * factor);
    }
    padding.fill(0);
    unit
}

/// A layout of panels.
trait Pack: Step + Send {
    fn steps(inputs: usize) -> usize;
    /// Writes `row` as column `lane` of `panel`, and returns its scale.
    fn pack(row: &[f32], lane: usize, panel: &mut [Self], scratch: &mut [Pair]) -> f32;
}

impl Pack for [f32; LANES] {
    fn steps(inputs: usize) -> usize {
        inputs
    }

    #[inline(always)]
    fn pack(row: &[f32], lane: usize, panel: &mut [Self], _: &mut [Pair]) -> f32 {
        for (step, &x) in panel.iter_mut().zip(row) {
            step[lane] = x;
        }
        1.0
    }
}

impl Pack for Int<Words> {
    fn steps(inputs: usize) -> usize {
        pairs(inputs)
    }

    #[inline(always)]
    fn pack(row: &[f32], lane: usize, panel: &mut [Self], scratch: &mut [Pair]) -> f32 {
        let unit = quantize(row, scratch);
        for (Int(step), &pair) in panel.iter_mut().zip(scratch.iter()) {
            step.0[lane] = pair;
        }
        unit
    }
}

impl Pack for Int<Bytes> {
    fn steps(inputs: usize) -> usize {
        pairs(inputs) / Bytes::PAIRS
    }

    #[inline(always)]
    fn pack(row: &[f32], lane: usize, panel: &mut [Self], scratch: &mut [Pair]) -> f32 {
        let unit = quantize(row, scratch);
        let (groups, _) = scratch.as_flattened().as_chunks::<{ 2 * Bytes::PAIRS }>();
        for (Int(step), group) in panel.iter_mut().zip(groups) {
            let scale = group.iter().fold(1, |top, x| top.max(x.unsigned_abs())).div_ceil(127);
            let factor = f32::from(scale).recip();
            let mut bytes = [[0; 2]; Bytes::PAIRS];
            for (byte, &x) in bytes.as_flattened_mut().iter_mut().zip(group) {
                *byte = math::round(f32::from(x) * factor) as i8;
            }
            step.scales[lane] = scale;
            for (values, pair) in step.values.iter_mut().zip(bytes) {
                values[lane] = pair;
            }
        }
        unit
    }
}

struct PackPanel<'a, W> {
    rows: &'a [f32],
    inputs: usize,
    panel: &'a mut [W],
    scales: &'a mut [f32; LANES],
    scratch: &'a mut [Pair],
}

impl<W: Pack> Kernel for PackPanel<'_, W> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for (lane, row) in self.rows.chunks(self.inputs).enumerate() {
            self.scales[lane] = W::pack(row, lane % LANES, self.panel, self.scratch);
        }
    }
}

fn pack<W: Pack>(isa: Isa, weights: &Weights, outputs: usize, affine: &mut [Affine]) -> Result<Pages<W>> {
    let inputs = weights.columns;
    let mut pages = Pages::new(affine.len() * W::steps(inputs))?;
    let panels = pages.par_chunks_mut(W::steps(inputs)).zip(affine).enumerate();
    let buffers = || (Vec::new(), vec![[0; 2]; pairs(inputs)]);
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
        Ok(Self { panels, affine, inputs: weights.columns, outputs, gated: weights.gated })
    }

    /// Unpacks one row, so that tied embeddings need no second copy.
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.outputs, "token {row} is outside the vocabulary");
        let (panel, lane) = (row / LANES, row % LANES);
        let scale = self.affine[panel].scale[lane];
        let first_pair = panel * pairs(self.inputs);
        for (i, out) in out.iter_mut().enumerate() {
            let pair = first_pair + i / 2;
            *out = scale
                * match &self.panels {
                    Panels::Floats(steps) => steps[panel * self.inputs + i][lane],
                    Panels::Words(steps) => f32::from(steps[pair].0.0[lane][i % 2]),
                    Panels::Bytes(steps) => {
                        let Int(step) = &steps[pair / Bytes::PAIRS];
                        f32::from(step.values[pair % Bytes::PAIRS][lane][i % 2])
                            * f32::from(step.scales[lane])
                    }
                };
        }
    }
}
