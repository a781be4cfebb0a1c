//! Activations on the card.

use std::sync::Arc;

use super::Gpu;
use super::matrix::Format;
use super::memory::Buffer;
use super::queue::{Queue, bucket};
use crate::Result;

/// The decoder's three buffers.
pub const SLOTS: usize = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    /// f32: the residual stream, and what a product gives.
    #[default]
    Wide,
    /// The 16-bit format: what a product takes.
    Narrow,
}

/// Names a buffer for one step. Buffers are handed out afresh in each, so that addresses repeat from
/// step to step however the decoder swaps its rows.
#[derive(Default)]
pub struct Rows {
    step: u64,
    slot: usize,
    pub(super) len: usize,
    pub(super) width: usize,
    pub(super) kind: Kind,
}

impl Rows {
    /// The rows that kernels run on. Those past `len` hold anything, and affect no other.
    pub(super) fn padded(&self) -> usize {
        bucket(self.len)
    }
}

pub struct Arena {
    gpu: Arc<Gpu>,
    buffers: Vec<Buffer>,
    used: usize,
    step: u64,
}

impl Arena {
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let buffers = (0..SLOTS).map(|_| Buffer::zeroed(&gpu.stream, bytes)).collect::<Result<_>>()?;
        Ok(Self { gpu: gpu.clone(), buffers, used: 0, step: 1 })
    }

    pub fn begin(&mut self) {
        (self.used, self.step) = (0, self.step + 1);
    }

    pub fn buffer(&self, rows: &Rows) -> &Buffer {
        assert_eq!(rows.step, self.step, "rows last for one step");
        &self.buffers[rows.slot]
    }

    /// The address of rows that must be of this kind and width.
    pub fn read(&self, rows: &Rows, kind: Kind, width: usize) -> u64 {
        assert_eq!((rows.kind, rows.width), (kind, width));
        self.buffer(rows).address()
    }

    /// Gives `rows` a shape, and returns their address.
    pub fn write(
        &mut self,
        queue: &mut Queue,
        rows: &mut Rows,
        kind: Kind,
        [len, width]: [usize; 2],
    ) -> Result<u64> {
        let slot = if rows.step == self.step { rows.slot } else { self.used };
        if slot == self.buffers.len() {
            self.buffers.push(Buffer::zeroed(&self.gpu.stream, 0)?);
        }
        self.used = self.used.max(slot + 1);
        let size = if kind == Kind::Wide { size_of::<f32>() } else { Format::BYTES };
        let address = queue.fit(&mut self.buffers[slot], bucket(len) * width * size)?;
        *rows = Rows { step: self.step, slot, len, width, kind };
        Ok(address)
    }
}
