//! The one kind of step: a packed batch of rows from several sequences.

use std::ops::Range;
use std::sync::Arc;

use game_core::Edit;

use crate::Pick;

/// Tokens per block of the paged KV cache.
pub const BLOCK_SIZE: usize = 16;

pub type BlockId = u32;

/// One token to run, and what is wanted of it.
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub token: u32,
    pub edit: Option<Edit>,
    /// Whether to report each head's statistics.
    pub stats: bool,
    /// How to choose the next token. Rows with none get no logits.
    pub pick: Option<Pick>,
}

/// Asks how much attention some heads pay to each span of the context.
#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    /// Layer-major indices, ascending.
    pub heads: Vec<usize>,
    /// Where spans meet, ascending from 1 to the context's length: they cover all of it but the sink.
    pub edges: Vec<usize>,
}

impl Probe {
    pub fn spans(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.edges.windows(2).map(|pair| pair[0]..pair[1])
    }
}

/// Where one sequence's rows go. Rows at `start` and after are overwritten, so a rollback is just a smaller `start`.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    /// Position of the first row.
    pub start: usize,
    /// How many of the sequence's first tokens are context, the sink included.
    pub context_len: usize,
    /// Whether the sequence's cache uses LongRoPE's long factors.
    pub long_rope: bool,
    /// The block table, which must cover every row.
    pub blocks: Vec<BlockId>,
    /// It applies to the rows with statistics.
    pub probe: Option<Arc<Probe>>,
}

#[derive(Debug, Default)]
pub struct Batch {
    /// Blocks to copy, as (from, to), in order and before any row runs.
    pub copies: Vec<(BlockId, BlockId)>,
    rows: Vec<Row>,
    /// Each row's segment and position.
    places: Vec<(usize, usize)>,
    segments: Vec<(Segment, Range<usize>)>,
    /// Where each row's masses end.
    mass_ends: Vec<usize>,
}

impl Batch {
    /// Adds one sequence's rows, and returns their indices.
    pub fn push(&mut self, segment: Segment, rows: impl IntoIterator<Item = Row>) -> Range<usize> {
        let first = self.rows.len();
        self.rows.extend(rows);
        let range = first..self.rows.len();
        assert!(
            segment.start + range.len() <= segment.blocks.len() * BLOCK_SIZE,
            "the block table is too short"
        );
        self.places.extend((0..range.len()).map(|i| (self.segments.len(), segment.start + i)));
        let masses = segment.probe.as_ref().map_or(0, |probe| probe.heads.len() * probe.spans().len());
        for row in &self.rows[range.clone()] {
            self.mass_ends.push(self.masses_len() + if row.stats { masses } else { 0 });
        }
        self.segments.push((segment, range.clone()));
        range
    }

    pub fn clear(&mut self) {
        self.copies.clear();
        self.rows.clear();
        self.places.clear();
        self.segments.clear();
        self.mass_ends.clear();
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// Each segment with the indices of its rows.
    pub fn segments(&self) -> &[(Segment, Range<usize>)] {
        &self.segments
    }

    /// A row's part of [`Ops::masses`](crate::Ops::masses): for each probed head, one for each span.
    pub fn masses(&self, row: usize) -> Range<usize> {
        row.checked_sub(1).map_or(0, |before| self.mass_ends[before])..self.mass_ends[row]
    }

    pub fn masses_len(&self) -> usize {
        self.mass_ends.last().copied().unwrap_or(0)
    }

    /// If this layer-major `head` of a row is probed, the probe, and where its masses go.
    #[inline]
    pub(crate) fn probe(&self, row: usize, head: usize) -> Option<(&Probe, Range<usize>)> {
        let probe = self.place(row).0.probe.as_deref().filter(|_| self.rows[row].stats)?;
        let start = self.masses(row).start + probe.heads.binary_search(&head).ok()? * probe.spans().len();
        Some((probe, start..start + probe.spans().len()))
    }

    /// A row's segment and its position in the sequence.
    pub fn place(&self, row: usize) -> (&Segment, usize) {
        let (segment, position) = self.places[row];
        (&self.segments[segment].0, position)
    }
}
