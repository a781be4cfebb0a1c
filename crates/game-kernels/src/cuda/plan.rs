//! Divides one layer's attention into tiles: long plain runs for the prefill kernel, and splits for the rest.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::kernel::NONE;
use crate::{BLOCK_SIZE, Batch, Geometry};

/// Query heads in a tile of the split kernel, and in one of the prefill kernel.
const SPLIT_MEMBERS: usize = 16;
pub const PREFILL_MEMBERS: usize = 64;
/// The most rows that share their splits. A longer run with no edit or statistics is a prefill.
const SHORT_RUN: usize = 16;
/// The merge gives each split a lane.
const MAX_SPLITS: usize = 32;
/// In blocks. A shorter split would cost more to merge than it saves.
const MIN_SPAN: usize = 2;
/// Tasks for each warp, where there is that much work, so that warps finish at about the same time.
const WAVES: usize = 4;

/// As in `cuda/tile.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Query {
    row: i32,
    position: i32,
    /// The first key that it sees.
    first_key: i32,
    context_len: i32,
    table: i32,
    edit: i32,
    stats: i32,
    /// Where its splits' results start, or `NONE` if it is not to be merged.
    first_partial: i32,
    /// How many of its splits, the first ones, are of the context.
    context_splits: i32,
    splits: i32,
}

impl Query {
    pub fn padding() -> Self {
        Self { first_partial: NONE, ..Self::zeroed() }
    }
}

/// Some query heads of one sequence against some of its keys. It is run once for each KV head.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tile {
    first_member: i32,
    members: i32,
    first_key: i32,
    end_key: i32,
    table: i32,
    split: i32,
}

/// Where a row's data is: its block table and edit in the pool, and its place among the rows with statistics.
#[derive(Clone, Copy)]
pub struct RowData {
    pub table: i32,
    pub edit: i32,
    pub stats: i32,
}

pub struct Plan {
    pub queries: Vec<Query>,
    pub prefill: Vec<Tile>,
    pub splits: Vec<Tile>,
    /// The sum of all queries' splits.
    pub partials: usize,
    group: usize,
}

fn blocks(keys: &Range<usize>) -> Range<usize> {
    if keys.is_empty() { 0..0 } else { keys.start / BLOCK_SIZE..keys.end.div_ceil(BLOCK_SIZE) }
}

impl Plan {
    /// `warps` is how many the split kernel is launched with.
    pub fn new(
        geometry: &Geometry,
        layer: usize,
        batch: &Batch,
        data: &[RowData],
        rows: &[usize],
        warps: usize,
    ) -> Self {
        let query = |&row: &usize| {
            let ((segment, position), RowData { table, edit, stats }) = (batch.place(row), data[row]);
            Query {
                row: row as i32,
                position: position as i32,
                first_key: geometry.first_visible(layer, position) as i32,
                context_len: segment.context_len as i32,
                table,
                edit,
                stats,
                ..Query::padding()
            }
        };
        let mut plan = Self {
            queries: rows.iter().map(query).collect(),
            prefill: Vec::new(),
            splits: Vec::new(),
            partials: 0,
            group: geometry.heads / geometry.kv_heads,
        };

        let is_plain = |row: usize| data[row].edit == NONE && data[row].stats == NONE;
        let (mut short_runs, mut start) = (Vec::new(), 0);
        for run in rows.chunk_by(|&a, &b| data[a].table == data[b].table && is_plain(a) == is_plain(b)) {
            let end = start + run.len();
            if is_plain(run[0]) && run.len() > SHORT_RUN {
                plan.add_prefill(start..end);
            } else {
                short_runs.extend((start..end).step_by(SHORT_RUN).map(|at| at..end.min(at + SHORT_RUN)));
            }
            start = end;
        }

        let work = |run: &Range<usize>| {
            blocks(&plan.keys(run)).len() * (run.len() * plan.group).div_ceil(SPLIT_MEMBERS)
        };
        let span = (short_runs.iter().map(work).sum::<usize>() * geometry.kv_heads).div_ceil(WAVES * warps);
        short_runs.into_iter().for_each(|run| plan.add_splits(run, span.max(MIN_SPAN)));
        // Longest first, so that the last to start are short.
        for tiles in [&mut plan.prefill, &mut plan.splits] {
            tiles.sort_by_key(|tile| tile.first_key - tile.end_key);
        }
        plan
    }

    /// A query that sees only the sink has no split, and is still merged.
    pub fn merges(&self) -> bool {
        self.queries.iter().any(|query| query.first_partial != NONE)
    }

    /// The keys that any of these queries, of one sequence, sees.
    fn keys(&self, run: &Range<usize>) -> Range<usize> {
        self.queries[run.start].first_key as usize..self.queries[run.end - 1].position as usize + 1
    }

    fn members(&self, run: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let end = run.end * self.group;
        (run.start * self.group..end).step_by(size).map(move |first| first..end.min(first + size))
    }

    fn tile(&self, members: &Range<usize>, keys: &Range<usize>, split: usize) -> Tile {
        Tile {
            first_member: members.start as i32,
            members: members.len() as i32,
            first_key: keys.start as i32,
            end_key: keys.end as i32,
            table: self.queries[members.start / self.group].table,
            split: split as i32,
        }
    }

    fn add_prefill(&mut self, run: Range<usize>) {
        for members in self.members(&run, PREFILL_MEMBERS) {
            let keys = self.keys(&(members.start / self.group..members.end.div_ceil(self.group)));
            self.prefill.push(self.tile(&members, &keys, 0));
        }
    }

    /// `span` is the most blocks in a split, unless that would make too many.
    fn add_splits(&mut self, run: Range<usize>, span: usize) {
        let (keys, context_len) = (self.keys(&run), self.queries[run.start].context_len as usize);
        // The sink is in neither part: the merge takes it.
        let parts = [keys.start.max(1)..keys.end.min(context_len), keys.start.max(context_len)..keys.end];
        // Each part may round up by one split, and they may share a block.
        let span = span.max((blocks(&keys).len() + 1).div_ceil(MAX_SPLITS - 1));
        let [context, generated] = parts.map(|part| {
            let all = blocks(&part);
            let count = all.len().div_ceil(span);
            let edge =
                |i: usize| ((all.start + all.len() * i / count) * BLOCK_SIZE).max(part.start).min(part.end);
            (0..count).map(|i| edge(i)..edge(i + 1)).collect::<Vec<_>>()
        });
        let splits = context.len() + generated.len();
        assert!(splits <= MAX_SPLITS);

        for members in self.members(&run, SPLIT_MEMBERS) {
            for (split, keys) in context.iter().chain(&generated).enumerate() {
                self.splits.push(self.tile(&members, keys, split));
            }
        }
        for query in &mut self.queries[run] {
            query.first_partial = self.partials as i32;
            (query.context_splits, query.splits) = (context.len() as i32, splits as i32);
            self.partials += splits;
        }
    }
}
