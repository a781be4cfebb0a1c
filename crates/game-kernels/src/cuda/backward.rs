//! The backward pass. Forward operations copy what it needs onto a tape, and these pop it.

use bytemuck::{Pod, Zeroable};
use game_core::HeadEdit;

use super::Cuda;
use super::kernel::{Arg, Kernel, Launch, args};
use super::matrix::{Format, Matrix, Vector};
use super::memory::Buffer;
use super::pick::Entry;
use super::queue::bucket;
use super::rows::{Kind, Rows};
use crate::{Backward, Batch, Geometry, Pull, Result};

/// Its buffers outlive a pass, since the driver takes longer to make one than a kernel does to fill it.
#[derive(Default)]
pub struct Tape {
    pub recording: bool,
    /// Each with the rows and the width of what it holds, in words.
    entries: Vec<(Buffer, [usize; 2])>,
    len: usize,
}

impl Tape {
    fn pop(&mut self) -> (u64, [usize; 2]) {
        self.len = self.len.checked_sub(1).expect("the forward pass was recorded");
        let (buffer, shape) = &self.entries[self.len];
        (buffer.address(), *shape)
    }

    /// The address of rows that must have this shape.
    fn pop_shaped(&mut self, shape: [usize; 2]) -> u64 {
        let (address, found) = self.pop();
        assert_eq!(found, shape);
        address
    }
}

/// A [`Pull`], as in `cuda/backward.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    token: i32,
    /// Where its tokens and their probabilities are in the pool.
    anchor: i32,
    anchor_len: i32,
    weight: f32,
    anchor_weight: f32,
}

impl Cuda {
    /// While recording, copies `len` rows of `width` words.
    pub(super) fn save(&mut self, from: u64, [len, width]: [usize; 2]) -> Result<()> {
        if !self.tape.recording {
            return Ok(());
        }
        if self.tape.len == self.tape.entries.len() {
            self.tape.entries.push((Buffer::zeroed(&self.gpu.stream, 0)?, [0; 2]));
        }
        let (buffer, shape) = &mut self.tape.entries[self.tape.len];
        let out = self.queue.fit(buffer, bucket(len) * width * size_of::<f32>())?;
        (*shape, self.tape.len) = ([len, width], self.tape.len + 1);
        self.gather(Kernel::SelectRows, from, [len, width], (0..len as u32).collect(), out);
        Ok(())
    }
}

impl Backward<Cuda> for Cuda {
    fn record(&mut self, on: bool) {
        (self.tape.recording, self.tape.len) = (on, 0);
    }

    fn zeros(&mut self, rows: usize, width: usize, out: &mut Rows) -> Result<()> {
        self.arena.write(&mut self.queue, out, Kind::Wide, [rows, width])?;
        self.queue.run()?;
        self.arena.buffer(out).clear()
    }

    fn pick_backward(&mut self, pulls: &[Pull], out: &mut Rows) -> Result<()> {
        let (logits, [rows, vocab]) = self.tape.pop();
        assert_eq!(rows, pulls.len());
        let mut record = |Pull { token, weight, anchor, anchor_weight }: &Pull| {
            let entries: Vec<_> =
                anchor.iter().map(|&(token, p)| Entry::new(token, vocab, p.exp())).collect();
            Record {
                token: Entry::index(*token, vocab),
                anchor: self.queue.pool(&entries),
                anchor_len: entries.len() as i32,
                weight: *weight,
                anchor_weight: *anchor_weight,
            }
        };
        let records = pulls.iter().map(&mut record).collect();
        let table = self.queue.table(records, 1, Record::zeroed());
        let out = self.arena.write(&mut self.queue, out, Kind::Wide, [rows, vocab])?;
        self.queue.push(Launch::rows(
            Kernel::PickBackward,
            rows,
            vocab,
            args![logits, vocab, table, Arg::Pool(0), out],
        ));
        Ok(())
    }

    fn linear_backward(&mut self, gradient: &Rows, matrix: &Matrix, out: &mut Rows) -> Result<()> {
        let (rows, inputs, outputs) = (gradient.len, matrix.rows, matrix.columns);
        let x = self.queue.fit(&mut self.scratch, rows * inputs * Format::BYTES)?;
        let out = self.arena.write(&mut self.queue, out, Kind::Wide, [rows, outputs])?;
        let width = if matrix.gated { inputs / 2 } else { inputs };
        let from = self.arena.read(gradient, Kind::Wide, width);
        self.queue.push(if matrix.gated {
            let gates = self.tape.pop_shaped([rows, inputs]);
            Launch::elements(Kernel::SwigluBackward, rows, width, args![gates, from, width, x])
        } else {
            Launch::elements(Kernel::Narrow, rows, width, args![from, width, x])
        });
        let weights = matrix.weights.address();
        self.queue.push(Launch::Product {
            x,
            weights,
            out,
            rows,
            inputs,
            outputs,
            transpose: false,
            add: false,
        });
        Ok(())
    }

    fn rms_norm_backward(
        &mut self,
        gradient: &Rows,
        weight: &Vector,
        first: usize,
        residual: &mut Rows,
    ) -> Result<()> {
        let (rows, width) = (gradient.len, weight.len);
        assert!(first + rows <= residual.len);
        let (x, from) = (self.tape.pop_shaped([rows, width]), self.arena.read(gradient, Kind::Wide, width));
        let out = self.arena.read(residual, Kind::Wide, width) + (first * width * size_of::<f32>()) as u64;
        let args = args![x, from, &weight.values, width, self.geometry.norm_eps, out];
        self.queue.push(Launch::rows(Kernel::RmsNormBackward, rows, width, args));
        Ok(())
    }

    fn attend_backward(
        &mut self,
        layer: usize,
        batch: &Batch,
        gradient: &Rows,
        out: &mut Rows,
        edit: &mut [HeadEdit],
    ) -> Result<()> {
        let (Geometry { heads, kv_heads, head_dim, .. }, rows) = (self.geometry.clone(), batch.rows().len());
        assert_eq!(gradient.len, rows);
        let positions = (0..rows).map(|row| batch.place(row).1);
        let stride = positions.map(|at| at + 1 - self.geometry.first_visible(layer, at)).max().unwrap_or(0);
        let map = self.queue.fit(&mut self.scratch, rows * heads * stride * size_of::<[f32; 2]>())?;
        let (layer_words, layers) = (rows * heads * 4, self.geometry.layers());
        let columns = self.queue.fit_output(&mut self.picked, layers * layer_words)?
            + (layer * layer_words * size_of::<f32>()) as u64;
        let out =
            self.arena.write(&mut self.queue, out, Kind::Wide, [rows, (heads + 2 * kv_heads) * head_dim])?;

        let queries = self.tape.pop_shaped(self.attention.queries().1);
        let mut args = self.attention.recorded(layer, queries);
        args.extend(args![self.arena.read(gradient, Kind::Wide, heads * head_dim), out, map, stride]);
        args.extend(args![super::attention::padded_dim(&self.geometry)?]);
        let with_columns = [args.clone(), args![columns]].concat();
        self.queue.push(Launch::dimensions(Kernel::QueryBackward, rows, heads, with_columns));
        self.queue.push(Launch::dimensions(Kernel::KeyBackward, rows, kv_heads, args));

        // The card is waited for only once.
        if layer == 0 {
            self.picked.owed = layers * layer_words;
            self.finish()?;
            let columns: &[[f32; 4]] = bytemuck::cast_slice(&self.picked.host()[..layers * layer_words]);
            for (member, &columns) in columns.iter().enumerate() {
                edit[member / (rows * heads) * heads + member % heads] += columns.into();
            }
        }
        Ok(())
    }

    fn store_backward(&mut self, qk_norm: Option<&[Vector; 2]>, gradient: &mut Rows) -> Result<()> {
        let Geometry { heads, kv_heads, head_dim, .. } = self.geometry;
        let width = (heads + 2 * kv_heads) * head_dim;
        let qkv = qk_norm.map_or(0, |_| self.tape.pop_shaped([gradient.len, width]));
        let mut args = self.attention.rotation(qkv, qk_norm);
        args.extend(args![self.arena.read(gradient, Kind::Wide, width)]);
        self.queue.push(Launch::dimensions(Kernel::StoreBackward, gradient.len, heads + kv_heads, args));
        Ok(())
    }
}
