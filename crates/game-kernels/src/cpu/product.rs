//! Threaded matrix products, with bias, SwiGLU and the residual sum fused in.

use std::hint::black_box;
use std::ops::Range;

use rayon::prelude::*;

use super::dot::{Prefetch, Step, TILE, dot, with_rows};
use super::math::{self, each};
use super::matrix::{Format, Matrix, Panels, UNIT};
use super::memory::{Rows, Shared, grown};
use super::simd::{Isa, Kernel, LANES, Simd};

/// Weights that stay in the second-level cache while every row passes over them.
const GROUP_BYTES: usize = 128 << 10;
/// Enough that a thread which is slow or descheduled holds up little.
const TASKS_PER_THREAD: usize = 4;

/// Buffers for a product's encoded input.
#[derive(Default)]
pub struct Products {
    encoded: Vec<u32>,
    scales: Vec<f32>,
}

struct Encode<'a, W: Format>(&'a [f32], &'a mut [W::Input]);

impl<W: Format> Kernel for Encode<'_, W> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> f32 {
        W::encode(self.0, self.1)
    }
}

impl Products {
    /// Writes `matrix` applied to each row of `x` to `out`, or adds it there. `gates` takes a
    /// gated layer's sums from before the SwiGLU, in the order of its panels.
    pub fn multiply(
        &mut self,
        isa: Isa,
        x: &Rows,
        matrix: &Matrix,
        out: &mut [f32],
        add: bool,
        gates: Option<&mut Rows>,
    ) {
        assert_eq!((x.width, x.len * matrix.outputs), (matrix.inputs, out.len()));
        let gates = gates.map(|gates| Shared::new(gates.reshape(x.len, matrix.affine.len() * LANES)));
        let output = Output { matrix, out: Shared::new(out), add, gates };
        match &matrix.panels {
            Panels::Floats(panels) => self.multiply_as(isa, x, panels, &output),
            Panels::Words(panels) => self.multiply_as(isa, x, panels, &output),
            Panels::Bytes(panels) => self.multiply_as(isa, x, panels, &output),
        }
    }

    fn multiply_as<W: Format>(&mut self, isa: Isa, x: &Rows, panels: &[W], output: &Output) {
        let steps = x.width.div_ceil(W::VALUES);
        let scales = grown(&mut self.scales, x.len);
        let encoded = grown(&mut self.encoded, x.len * steps * size_of::<W::Input>() / size_of::<u32>());
        let encoded: &mut [W::Input] = bytemuck::cast_slice_mut(encoded);
        let rows = x.values().par_chunks(x.width).zip(encoded.par_chunks_mut(steps)).zip(&mut *scales);
        rows.with_min_len(super::ROWS_PER_TASK)
            .for_each(|((row, out), scale)| *scale = isa.run(Encode::<W>(row, out)));

        let units = output.matrix.affine.len() / 2;
        let tasks = units.min(rayon::current_num_threads() * TASKS_PER_THREAD);
        (0..tasks).into_par_iter().with_max_len(1).for_each(|i| {
            isa.run(Task {
                encoded,
                scales,
                steps,
                panels,
                units: i * units / tasks..(i + 1) * units / tasks,
                output,
            });
        });
    }
}

struct Output<'a> {
    matrix: &'a Matrix,
    out: Shared<'a, f32>,
    add: bool,
    gates: Option<Shared<'a, f32>>,
}

impl Output<'_> {
    /// Turns one row's sums for one unit into outputs.
    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, row: usize, scale: f32, unit: usize, mut sums: [[f32; LANES]; 2]) {
        for (sums, affine) in sums.iter_mut().zip(&self.matrix.affine[2 * unit..][..2]) {
            for (i, sum) in sums.iter_mut().enumerate() {
                *sum = simd.fma(*sum, scale * affine.scale[i], affine.bias[i]);
            }
        }
        if self.matrix.gated {
            if let Some(gates) = &self.gates {
                // SAFETY: tasks have distinct units.
                unsafe { gates.part(row * self.matrix.affine.len() * LANES + unit * UNIT, UNIT) }
                    .copy_from_slice(sums.as_flattened());
            }
            let [mut gate, up] = sums;
            for i in 0..LANES {
                gate[i] = math::silu(simd, gate[i]) * up[i];
            }
            self.store(row, unit * LANES, gate);
        } else {
            self.store::<UNIT>(row, unit * UNIT, bytemuck::cast(sums));
        }
    }

    #[inline(always)]
    fn store<const N: usize>(&self, row: usize, column: usize, values: [f32; N]) {
        let outputs = self.matrix.outputs;
        // SAFETY: tasks have distinct units, and so distinct columns.
        let out = unsafe { self.out.part(row * outputs + column, N.min(outputs - column)) };
        match <&mut [f32; N]>::try_from(&mut *out) {
            Ok(out) if self.add => *out = each(|i| out[i] + values[i]),
            Ok(out) => *out = values,
            Err(_) => {
                out.iter_mut().zip(values).for_each(|(out, x)| *out = if self.add { *out + x } else { x })
            }
        }
    }
}

/// All rows against some units' columns.
struct Task<'a, W: Step> {
    encoded: &'a [W::Input],
    /// One per row.
    scales: &'a [f32],
    /// The length of a row, and of a panel.
    steps: usize,
    panels: &'a [W],
    units: Range<usize>,
    output: &'a Output<'a>,
}

type Sums = [[[f32; LANES]; 2]; TILE];

impl<W: Format> Kernel for Task<'_, W> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let (rows, unit_len) = (self.scales.len(), 2 * self.steps);
        let tiles = rows.div_ceil(TILE);
        // Few rows wait on memory, and nothing fetches a task's first group, so theirs is small.
        let group_units = if tiles <= 2 { 1 } else { (GROUP_BYTES / (unit_len * size_of::<W>())).max(1) };
        let groups = self.panels[self.units.start * unit_len..self.units.end * unit_len]
            .chunks(group_units * unit_len);
        let mut sums = Sums::default();
        for (first_unit, group) in self.units.clone().step_by(group_units).zip(groups) {
            // The next group is fetched evenly over all passes, so that memory and arithmetic overlap.
            // One row reads its two panels side by side, which the processor does better unaided.
            let bytes = if rows == 1 { 0 } else { size_of_val(group) };
            let mut ahead =
                Prefetch::new(group.as_ptr_range().end, bytes, tiles * group.len() * W::PREFETCHES);
            for tile in 0..tiles {
                // Even tiles, since one of a row or two wastes most of the registers.
                let (first, end) = (tile * rows / tiles, (tile + 1) * rows / tiles);
                for (unit, panels) in (first_unit..).zip(group.chunks(unit_len)) {
                    with_rows!(end - first, R => self.multiply::<S, R>(simd, first, panels, &mut ahead, &mut sums));
                    for (row, sums) in (first..end).zip(&sums) {
                        self.output.write(simd, row, self.scales[row], unit, *sums);
                    }
                }
            }
        }
    }
}

impl<W: Format> Task<'_, W> {
    /// `R` rows, from `first` on, against one unit.
    #[inline(always)]
    fn multiply<S: Simd, const R: usize>(
        &self,
        simd: S,
        first: usize,
        unit: &[W],
        ahead: &mut Prefetch,
        out: &mut Sums,
    ) {
        if R == 1 || (S::WIDE && R > 2) {
            return self.multiply_panels::<S, R, 2>(simd, first, unit, 0, ahead, out);
        }
        for panel in 0..2 {
            self.multiply_panels::<S, R, 1>(simd, first, unit, panel, ahead, out);
        }
    }

    /// The same for `P` of its panels, from `panel` on.
    #[inline(always)]
    fn multiply_panels<S: Simd, const R: usize, const P: usize>(
        &self,
        simd: S,
        first: usize,
        unit: &[W],
        panel: usize,
        ahead: &mut Prefetch,
        out: &mut Sums,
    ) {
        for start in (0..self.steps).step_by(W::RUN) {
            let len = W::RUN.min(self.steps - start);
            // Opaque, or the compiler derives each row's address from the last inside the inner loop.
            let rows = black_box(each(|r| &self.encoded[(first + r) * self.steps + start..][..len]));
            let mut sums = [[W::zero(simd); P]; R];
            dot(simd, &mut sums, rows, each(|p| &unit[(panel + p) * self.steps + start..][..len]), ahead);
            for r in 0..R {
                for p in 0..P {
                    let (total, run) = (&mut out[r][panel + p], W::floats(simd, sums[r][p]));
                    *total = if start == 0 { run } else { each(|i| total[i] + run[i]) };
                }
            }
        }
    }
}
