//! Threaded matrix products, with bias, SwiGLU and the residual sum fused in.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::dot::{Bytes, Fixed, Int, Prefetch, Step, TILE, Words, dot, with_rows};
use super::math;
use super::matrix::{Matrix, Panels, UNIT, pairs, quantize};
use super::memory::{Rows, Shared, grown};
use super::simd::{Isa, Kernel, LANES, Pair, Simd};

/// Weights that stay in the second-level cache while every row passes over them.
const GROUP_BYTES: usize = 128 << 10;
/// How far ahead a single pass over the weights fetches them.
const STREAM_AHEAD: usize = 2 << 10;
/// Past this many rows, expanding bytes once is cheaper than doing so for every tile.
const EXPAND_ROWS: usize = 2 * TILE;
/// Enough that a thread which is slow or descheduled holds up little.
const TASKS_PER_THREAD: usize = 4;

thread_local! {
    static EXPANDED: RefCell<Vec<Int<Words>>> = const { RefCell::new(Vec::new()) };
}

/// Buffers for a product's quantized input.
#[derive(Default)]
pub struct Products {
    pairs: Vec<Pair>,
    scales: Vec<f32>,
}

struct Quantize<'a>(&'a [f32], &'a mut [Pair]);

impl Kernel for Quantize<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> f32 {
        quantize(self.0, self.1)
    }
}

impl Products {
    /// Writes `matrix` applied to each row of `x` to `out`, or adds it there.
    pub fn multiply(&mut self, isa: Isa, x: &Rows, matrix: &Matrix, out: &mut [f32], add: bool) {
        assert_eq!((x.width, x.len * matrix.outputs), (matrix.inputs, out.len()));
        let scales = grown(&mut self.scales, x.len);
        let output = Output { matrix, out: Shared::new(out), add };
        if let Panels::Floats(panels) = &matrix.panels {
            scales.fill(1.0);
            let input = Input { values: x.values(), stride: x.width, scales };
            return in_parallel(matrix, |units| {
                isa.run(Task { input: &input, panels, units, output: &output })
            });
        }

        let stride = pairs(x.width);
        let values = grown(&mut self.pairs, x.len * stride);
        let rows = x.values().par_chunks(x.width).zip(values.par_chunks_mut(stride)).zip(&mut *scales);
        rows.with_min_len(super::ROWS_PER_TASK)
            .for_each(|((row, out), scale)| *scale = isa.run(Quantize(row, out)));
        let (input, output) = (&Input { values, stride, scales }, &output);
        in_parallel(matrix, |units| match &matrix.panels {
            Panels::Words(panels) => isa.run(Task { input, panels, units, output }),
            Panels::Bytes(panels) if x.len <= EXPAND_ROWS => isa.run(Task { input, panels, units, output }),
            Panels::Bytes(panels) => EXPANDED
                .with_borrow_mut(|buffer| isa.run(Expanding(Task { input, panels, units, output }, buffer))),
            Panels::Floats(_) => unreachable!("handled above"),
        });
    }
}

fn in_parallel(matrix: &Matrix, task: impl Fn(Range<usize>) + Sync) {
    let units = matrix.affine.len() / 2;
    let tasks = units.min(rayon::current_num_threads() * TASKS_PER_THREAD);
    (0..tasks).into_par_iter().with_max_len(1).for_each(|i| task(i * units / tasks..(i + 1) * units / tasks));
}

struct Input<'a, T> {
    values: &'a [T],
    stride: usize,
    /// One per row.
    scales: &'a [f32],
}

struct Output<'a> {
    matrix: &'a Matrix,
    out: Shared<'a, f32>,
    add: bool,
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
            let [mut gate, up] = sums;
            for (gate, up) in gate.iter_mut().zip(up) {
                *gate = math::silu(simd, *gate) * up;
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
            Ok(out) if self.add => *out = from_fn(|i| out[i] + values[i]),
            Ok(out) => *out = values,
            Err(_) => {
                out.iter_mut().zip(values).for_each(|(out, x)| *out = if self.add { *out + x } else { x })
            }
        }
    }
}

/// All rows against some units' columns.
struct Task<'a, W: Step> {
    input: &'a Input<'a, W::Input>,
    panels: &'a [W],
    units: Range<usize>,
    output: &'a Output<'a>,
}

impl<'a, W: Step> Task<'a, W> {
    /// The task's weights in groups, each with its first unit.
    #[inline(always)]
    fn groups(&self) -> impl Iterator<Item = (usize, &'a [W])> + use<'a, W> {
        let unit_len = 2 * self.input.stride / W::INPUTS;
        let units = (GROUP_BYTES / (self.input.stride * UNIT * size_of::<W::Input>())).max(1);
        let groups =
            self.panels[self.units.start * unit_len..self.units.end * unit_len].chunks(units * unit_len);
        self.units.clone().step_by(units).zip(groups)
    }
}

impl<W: Step> Kernel for Task<'_, W> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (unit, group) in self.groups() {
            let single_pass = self.input.scales.len() <= TILE;
            let distance = if single_pass { STREAM_AHEAD } else { size_of_val(group) };
            let next = group.as_ptr().cast::<u8>().wrapping_add(distance);
            multiply_group(simd, self.input, group, unit, self.output, (next, size_of_val(group)));
        }
    }
}

/// A task that first expands each group of bytes to words.
struct Expanding<'a>(Task<'a, Int<Bytes>>, &'a mut Vec<Int<Words>>);

impl Kernel for Expanding<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, buffer) = self;
        for (unit, group) in task.groups() {
            let words = grown(buffer, group.len() * Bytes::PAIRS);
            for (Int(bytes), words) in group.iter().zip(words.as_chunks_mut::<{ Bytes::PAIRS }>().0) {
                let bytes = *bytes;
                for (pair, word) in words.iter_mut().enumerate() {
                    *word = Int(Words(bytemuck::cast(simd.ints(bytes.pairs(simd, pair)))));
                }
            }
            multiply_group(
                simd,
                task.input,
                words,
                unit,
                task.output,
                (group.as_ptr_range().end.cast(), size_of_val(group)),
            );
        }
    }
}

/// Passes every tile of rows over `group`. The bytes of `next` are fetched evenly over all passes,
/// so that memory and arithmetic overlap.
#[inline(always)]
fn multiply_group<S: Simd, W: Step>(
    simd: S,
    input: &Input<W::Input>,
    group: &[W],
    first_unit: usize,
    output: &Output,
    next: (*const u8, usize),
) {
    let rows = input.scales.len();
    let tiles = rows.div_ceil(TILE);
    let mut ahead = Prefetch { address: next.0, stride: next.1.div_ceil(tiles * group.len() * W::INPUTS) };
    for tile in 0..tiles {
        // Even tiles, since one of a row or two wastes most of the registers.
        let (first, end) = (tile * rows / tiles, (tile + 1) * rows / tiles);
        for (i, unit) in group.chunks(2 * input.stride / W::INPUTS).enumerate() {
            let mut sums = [[[0.0; LANES]; 2]; TILE];
            with_rows!(end - first, R => multiply_tile::<S, W, R>(simd, input, first, unit, &mut ahead, &mut sums));
            for (row, sums) in (first..end).zip(sums) {
                output.write(simd, row, input.scales[row], first_unit + i, sums);
            }
        }
    }
}

#[inline(always)]
fn multiply_tile<S: Simd, W: Step, const R: usize>(
    simd: S,
    input: &Input<W::Input>,
    first: usize,
    unit: &[W],
    ahead: &mut Prefetch,
    out: &mut [[[f32; LANES]; 2]; TILE],
) {
    let rows: [_; R] = from_fn(|r| &input.values[(first + r) * input.stride..][..input.stride]);
    let panels: [_; 2] = unit.split_at(unit.len() / 2).into();
    if S::WIDE && R > 2 {
        let mut sums = [[W::zero(simd); 2]; R];
        dot(simd, &mut sums, rows, panels, ahead);
        for r in 0..R {
            out[r] = [W::floats(simd, sums[r][0]), W::floats(simd, sums[r][1])];
        }
    } else {
        for (p, panel) in panels.into_iter().enumerate() {
            let mut sums = [[W::zero(simd); 1]; R];
            dot(simd, &mut sums, rows, [panel], ahead);
            for r in 0..R {
                out[r][p] = W::floats(simd, sums[r][0]);
            }
        }
    }
}
