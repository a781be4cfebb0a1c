//! The one kind of step: a packed batch of rows from several sequences.

use std::ops::Range;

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
}

#[derive(Debug, Default)]
pub struct Batch {
    /// Blocks to copy, as (from, to), in order and before any row runs.
    pub copies: Vec<(BlockId, BlockId)>,
    rows: Vec<Row>,
    /// Each row's segment and position.
    places: Vec<(usize, usize)>,
    segments: Vec<(Segment, Range<usize>)>,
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
        self.segments.push((segment, range.clone()));
        range
    }

    pub fn clear(&mut self) {
        self.copies.clear();
        self.rows.clear();
        self.places.clear();
        self.segments.clear();
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// Each segment with the indices of its rows.
    pub fn segments(&self) -> &[(Segment, Range<usize>)] {
        &self.segments
    }

    /// A row's segment and its position in the sequence.
    pub fn place(&self, row: usize) -> (&Segment, usize) {
        let (segment, position) = self.places[row];
        (&self.segments[segment].0, position)
    }
}
