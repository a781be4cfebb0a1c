//! Who holds which blocks of the KV cache. Blocks are shared by counting, and copied on write.

use std::collections::{BTreeMap, HashMap};

use game_kernels::{BLOCK_SIZE, BlockId};

use crate::prefix::{PrefixIndex, Root};

pub struct Blocks {
    capacity: usize,
    /// Holders of each block that has ever been used. Those past its end are not yet resident.
    holders: Vec<usize>,
    free: Vec<BlockId>,
    /// Blocks that only the prefix cache wants, oldest first.
    idle: BTreeMap<u64, BlockId>,
    idle_since: HashMap<BlockId, u64>,
    clock: u64,
    /// With this many idle blocks, one is reused sooner than more memory is made resident.
    max_idle: usize,
    index: PrefixIndex,
}

/// A sequence's blocks, in order. It must go back through [`Blocks::truncate`].
#[derive(Default)]
pub struct Table(Vec<BlockId>);

impl Table {
    pub fn blocks(&self) -> &[BlockId] {
        &self.0
    }
}

impl Blocks {
    pub fn new(capacity: usize, max_idle: usize) -> Self {
        Self {
            capacity,
            holders: Vec::new(),
            free: Vec::new(),
            idle: BTreeMap::new(),
            idle_since: HashMap::new(),
            clock: 0,
            max_idle,
            index: PrefixIndex::new(),
        }
    }

    /// Forgets every holder, and all that is cached. No table from before may be used again.
    pub fn reset(&mut self) {
        *self = Self::new(self.capacity, self.max_idle);
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn in_use(&self) -> usize {
        self.holders.len() - self.free.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.capacity - self.in_use()
    }

    /// Another table with the same first `rows`.
    pub fn fork(&mut self, table: &Table, rows: usize) -> Table {
        self.hold(table.0[..rows.div_ceil(BLOCK_SIZE)].to_vec())
    }

    /// A table with the longest cached start of `tokens`, and that start's length.
    pub fn find_prefix(&mut self, tokens: &[u32], root: Root) -> (Table, usize) {
        let (blocks, len) = self.index.find(tokens, root);
        (self.hold(blocks), len)
    }

    /// Offers the table's first rows, which are those of `tokens` and unedited, to later sequences.
    pub fn publish(&mut self, tokens: &[u32], root: Root, table: &Table) {
        self.index.insert(tokens, root, &table.0);
    }

    /// Keeps only the blocks that hold the first `rows`.
    pub fn truncate(&mut self, table: &mut Table, rows: usize) {
        let keep = rows.div_ceil(BLOCK_SIZE).min(table.0.len());
        // Last first, so that a cached prefix is evicted from its end.
        table.0.drain(keep..).rev().for_each(|block| self.release(block));
    }

    /// Makes `rows` writable, adding any copy that this needs to `copies`. If there is no room, it
    /// only drops the blocks past `rows.start`, and returns false.
    pub fn reserve(
        &mut self,
        table: &mut Table,
        rows: std::ops::Range<usize>,
        copies: &mut Vec<(BlockId, BlockId)>,
    ) -> bool {
        self.truncate(table, rows.start);
        let offset = rows.start % BLOCK_SIZE;
        let shared = table.0.last().copied().filter(|&last| {
            offset > 0 && (self.holders[last as usize] > 1 || self.index.rows(last) > offset)
        });
        let missing = rows.end.div_ceil(BLOCK_SIZE) - table.0.len();
        if missing + usize::from(shared.is_some()) > self.available() {
            return false;
        }
        if let Some(shared) = shared {
            let copy = self.allocate();
            copies.push((shared, copy));
            table.0.pop();
            table.0.push(copy);
            self.release(shared);
        }
        table.0.extend((0..missing).map(|_| self.allocate()));
        true
    }

    fn hold(&mut self, blocks: Vec<BlockId>) -> Table {
        for block in &blocks {
            self.holders[*block as usize] += 1;
            if let Some(since) = self.idle_since.remove(block) {
                self.idle.remove(&since);
            }
        }
        Table(blocks)
    }

    fn release(&mut self, block: BlockId) {
        self.holders[block as usize] -= 1;
        if self.holders[block as usize] > 0 {
            return;
        }
        if self.index.rows(block) == 0 {
            return self.free.push(block);
        }
        self.clock += 1;
        self.idle.insert(self.clock, block);
        self.idle_since.insert(block, self.clock);
    }

    fn allocate(&mut self) -> BlockId {
        let block = self.free.pop().unwrap_or_else(|| {
            if self.holders.len() < self.capacity && self.idle.len() <= self.max_idle {
                self.holders.push(0);
                return self.holders.len() as BlockId - 1;
            }
            let (_, block) = self.idle.pop_first().expect("the caller checked for room");
            self.idle_since.remove(&block);
            self.index.remove(block);
            block
        });
        self.holders[block as usize] = 1;
        block
    }
}
