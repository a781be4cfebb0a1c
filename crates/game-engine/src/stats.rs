/// The engine's load now, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    /// Sequences that wait for their reader to catch up.
    pub paused: usize,
    /// Blocks of the KV cache, and those that sequences hold.
    pub blocks: usize,
    pub blocks_in_use: usize,
    pub steps: u64,
    /// Tokens run through the model, for any reason.
    pub rows: u64,
    pub preemptions: u64,
    /// Rows that ran for nothing: wrong guesses, and what followed them.
    pub wasted_rows: u64,
    /// Rows of drafts and of early attempts, and those of them that were right.
    pub drafted_rows: u64,
    pub accepted_rows: u64,
}
