//! The prefix cache's index: which block holds the rows of which tokens, after which prefix.

use std::collections::{BTreeMap, HashMap};

use game_kernels::{BLOCK_SIZE, BlockId};

/// Names a whole prefix. Numbers are never reused, so the blocks after a forgotten one cannot be reached.
type Node = u64;

/// A block's tokens, after the prefix that ends in its parent. Keys sort so that the one which
/// shares most with some tokens is a neighbour of theirs.
type Key = (Node, Vec<u32>);

pub struct PrefixIndex {
    entries: BTreeMap<Key, (BlockId, Node)>,
    keys: HashMap<BlockId, Key>,
    next_node: Node,
}

pub fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Sequences share rows only if this is equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Root {
    /// A hit shows in usage and in timing, and would tell one tenant what another has sent.
    pub tenant: u32,
    /// Rows under LongRoPE's two sets of factors differ.
    pub long_rope: bool,
}

impl Root {
    const LAST: Self = Self { tenant: u32::MAX, long_rope: true };

    fn node(self) -> Node {
        2 * Node::from(self.tenant) + Node::from(self.long_rope)
    }
}

impl PrefixIndex {
    pub fn new() -> Self {
        Self { entries: BTreeMap::new(), keys: HashMap::new(), next_node: Root::LAST.node() + 1 }
    }

    /// How many of a block's first rows are indexed, and so must not be overwritten.
    pub fn rows(&self, block: BlockId) -> usize {
        self.keys.get(&block).map_or(0, |(_, tokens)| tokens.len())
    }

    /// The blocks that hold the longest known start of `tokens`, and its length.
    pub fn find(&self, tokens: &[u32], root: Root) -> (Vec<BlockId>, usize) {
        let (mut blocks, mut len, mut parent) = (Vec::new(), 0, root.node());
        for tokens in tokens.chunks(BLOCK_SIZE) {
            let key = (parent, tokens.to_vec());
            let neighbours =
                self.entries.range(..&key).next_back().into_iter().chain(self.entries.range(&key..).next());
            let siblings = neighbours.filter(|((node, _), _)| *node == parent);
            let Some((shared @ 1.., &(block, node))) =
                siblings.map(|((_, held), entry)| (common_len(held, tokens), entry)).max()
            else {
                break;
            };
            blocks.push(block);
            len += shared;
            if shared < BLOCK_SIZE {
                break;
            }
            parent = node;
        }
        (blocks, len)
    }

    /// Records that `blocks` hold the rows of `tokens`.
    pub fn insert(&mut self, tokens: &[u32], root: Root, blocks: &[BlockId]) {
        let mut parent = root.node();
        for (tokens, &block) in tokens.chunks(BLOCK_SIZE).zip(blocks) {
            let key = (parent, tokens.to_vec());
            if let Some(&(_, node)) = self.entries.get(&key) {
                parent = node;
            } else if tokens.len() >= self.rows(block) {
                self.remove(block);
                parent = self.next_node;
                self.next_node += 1;
                self.entries.insert(key.clone(), (block, parent));
                self.keys.insert(block, key);
            }
        }
    }

    pub fn remove(&mut self, block: BlockId) {
        if let Some(key) = self.keys.remove(&block) {
            self.entries.remove(&key);
        }
    }
}
