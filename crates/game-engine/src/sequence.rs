//! One choice in progress. This file says which rows it needs; `advance` takes their results.

mod advance;
mod speculate;

use std::ops::Range;

use game_core::{Edit, Guard, Plan};
use game_kernels::{Batch, Logprobs, Row, Segment};

pub use self::advance::Outcome;
pub use self::speculate::Extra;
use crate::blocks::{Blocks, Table};
use crate::choice::Choice;
use crate::pass::Pass;
use crate::prefix::Root;
use crate::text::Detokenizer;
use crate::{Delta, Error};

/// Enough for a retry of eight tokens, and its re-read.
const OVERDUE_STEPS: usize = 9;

pub struct Sequence {
    choice: Choice,
    guard: Option<Guard>,
    /// How many tokens are settled: the prompt, and kept chunks. The last of them runs again in every pass.
    accepted: usize,
    /// The text's state after them.
    detokenizer: Detokenizer,
    /// The rows that kept chunks wrote under an edit, for restoring them after preemption.
    edits: Vec<(Range<usize>, Edit)>,
    long_rope: bool,

    /// The chunk's passes, in the guard's order. The first also does any prefill.
    passes: Vec<Pass>,
    /// The pass that the guard is waiting for. Later ones run early, on spare capacity.
    active: usize,
    /// Steps spent on the chunk.
    steps: usize,

    /// For an echo that is yet to be sent, the prompt's log-probabilities so far.
    echo: Option<Vec<Logprobs>>,
    chunks: usize,
    chunks_retried: usize,
    cached_tokens: Option<usize>,
    discarded_tokens: usize,
    /// Over delivered chunks, the sum of their answer logits times their tokens. `None` once one has none.
    answer_logits: Option<f32>,
    /// A given response's chunks, which wait for their neighbours' scores.
    held: Vec<Delta>,
    finished: bool,
    /// It was running when a step panicked, and has not had a chunk accepted since.
    pub suspect: bool,
}

impl Sequence {
    pub fn new(choice: Choice) -> Self {
        let mut sequence = Self {
            guard: choice.job.new_guard(),
            accepted: choice.prompt.tokens.len(),
            detokenizer: choice.detokenizer(),
            edits: Vec::new(),
            long_rope: false,
            passes: vec![Pass::default()],
            active: 0,
            steps: 0,
            echo: choice.prompt.echo.as_ref().map(|_| Vec::new()),
            chunks: 0,
            chunks_retried: 0,
            cached_tokens: None,
            discarded_tokens: 0,
            answer_logits: Some(0.0),
            held: Vec::new(),
            finished: false,
            suspect: false,
            choice,
        };
        sequence.long_rope = sequence.needs_long_rope();
        sequence
    }

    pub fn is_done(&self) -> bool {
        self.finished || self.choice.job.event_tx.is_closed()
    }

    /// How far its request's reader is behind: over 1 is too far.
    pub fn backlog(&self) -> f32 {
        self.choice.job.backlog()
    }

    pub fn root(&self) -> Root {
        Root { tenant: self.choice.job.request.tenant, long_rope: self.long_rope }
    }

    pub fn active(&self) -> usize {
        self.active
    }

    /// The positions that must run before the sequence can go further.
    pub fn pending(&self) -> Range<usize> {
        let pending = self.passes[self.active].pending();
        if self.choice.job.forced.is_some() { pending.start..self.choice.max_len() - 1 } else { pending }
    }

    /// A given response is read as a prompt is: many rows at a time.
    pub fn is_prefilling(&self) -> bool {
        self.pending().start + 1 < self.accepted || self.choice.job.forced.is_some()
    }

    /// Whether retries have made the chunk late, so that prefill should wait for it, though not for long.
    pub fn is_overdue(&self) -> bool {
        self.steps.checked_sub(self.choice.job.chunk_size()).is_some_and(|late| late < OVERDUE_STEPS)
    }

    pub fn blocks_held(&self) -> usize {
        self.passes[self.active].table.blocks().len()
    }

    /// Whether the pending row at `position` needs logits.
    pub fn picks_at(&self, position: usize) -> bool {
        if position + 1 < self.accepted {
            return self.scored().is_some_and(|scored| position >= scored);
        }
        self.choice.max_tokens > 0 && (!self.is_rereading() || self.choice.job.logprobs.is_some())
    }

    fn is_rereading(&self) -> bool {
        self.passes[self.active].reread_end.is_some()
    }

    /// The tokens whose rows, once run, are the same for every request: settled, and before any edit.
    pub fn shareable(&self) -> &[u32] {
        &self.passes[0].tokens[..self.edits.first().map_or(self.accepted - 1, |(rows, _)| rows.start)]
    }

    /// Starts, or starts again, from what the prefix cache has.
    pub fn admit(&mut self, blocks: &mut Blocks) {
        // Not before now, so that a long queue does not hold a copy of a prompt for each choice.
        if self.passes[0].tokens.is_empty() {
            self.begin_chunk(Pass { tokens: self.choice.prompt.tokens.clone(), ..Pass::default() });
        }
        // A cached row has no logits, so a prompt's log-probabilities need their rows run.
        let usable = self.scored().map_or(self.shareable(), |scored| &self.shareable()[..scored]);
        let (table, cached) = blocks.find_prefix(usable, self.root());
        (self.passes[0].table, self.passes[0].cached) = (table, cached);
    }

    /// Gives up every block, and the chunk in progress.
    pub fn evict(&mut self, blocks: &mut Blocks) {
        self.publish(blocks);
        self.passes.iter_mut().for_each(|pass| blocks.truncate(&mut pass.table, 0));
        self.restart();
    }

    /// Goes back to the start of the chunk, with no rows. Its tables are dropped as they are.
    pub fn restart(&mut self) {
        let tokens = std::mem::take(&mut self.passes[0].tokens);
        self.guard.iter_mut().for_each(Guard::restart);
        self.begin_chunk(Pass { tokens, ..Pass::default() });
    }

    pub fn fail(&mut self, error: Error) {
        self.choice.job.send(Err(error));
        self.finished = true;
    }

    /// Adds rows of pass `index` to the batch: `count` pending ones, then `extra`. An early pass has
    /// none pending, and begins here. `None` if the cache has no room.
    pub fn schedule(
        &mut self,
        index: usize,
        count: usize,
        extra: &[u32],
        blocks: &mut Blocks,
        batch: &mut Batch,
    ) -> Option<Range<usize>> {
        while let Some(guard) = self.guard.as_ref().filter(|_| self.passes.len() <= index) {
            self.add_pass(guard.plan(self.passes.len()), blocks);
        }
        let pass = &mut self.passes[index];
        let positions = pass.cached..pass.cached + count + extra.len();
        if !blocks.reserve(&mut pass.table, positions.clone(), &mut batch.copies) {
            return None;
        }
        self.steps += usize::from(count > 0 && positions.end >= self.accepted);
        self.cached_tokens.get_or_insert(pass.cached);
        let segment = Segment {
            start: pass.cached,
            context_len: self.choice.prompt.context_len,
            long_rope: self.long_rope,
            blocks: pass.table.blocks().to_vec(),
            probe: self.choice.sources.as_ref().map(|sources| sources.probe.clone()),
        };
        let known = pass.tokens.len();
        pass.tokens.extend(&extra[usize::from(count == 0)..]);
        if let Some(forced) = &self.choice.job.forced {
            let unread = &forced.tokens[known - self.choice.prompt.tokens.len()..];
            pass.tokens.extend(&unread[..positions.end.saturating_sub(known)]);
        }
        let rows = batch.push(segment, positions.map(|position| self.row(&self.passes[index], position)));
        self.passes[index].tokens.truncate(known);
        Some(rows)
    }

    /// Frees the blocks of passes that began early, and says whether there were any.
    pub fn drop_early_passes(&mut self, blocks: &mut Blocks) -> bool {
        let any = self.passes.len() > self.active + 1;
        self.drop_passes(self.active + 1, blocks);
        any
    }

    fn row(&self, pass: &Pass, position: usize) -> Row {
        let token = pass.tokens[position];
        if position + 1 >= self.accepted {
            let pick = self.picks_at(position).then(|| match pass.reread_end {
                Some(_) => self.choice.given(pass.tokens[position + 1]),
                None => self.choice.pick(&pass.tokens[..=position], &pass.plan),
            });
            return Row { token, edit: pass.plan.edit.clone(), stats: self.guard.is_some(), pick };
        }
        let later = &self.edits[self.edits.partition_point(|(rows, _)| rows.end <= position)..];
        let edit = later.first().filter(|(rows, _)| rows.contains(&position)).map(|(_, edit)| edit.clone());
        let given = || self.choice.given(pass.tokens[position + 1]);
        Row { token, edit, stats: false, pick: self.picks_at(position).then(given) }
    }

    /// Makes `from`'s settled tokens and rows the start of a chunk's first attempt.
    fn begin_chunk(&mut self, from: Pass) {
        let Pass { mut tokens, cached, table, .. } = from;
        tokens.truncate(self.accepted);
        let plan = self.guard.as_ref().map(|guard| guard.plan(0)).unwrap_or_default();
        self.passes = vec![self.new_pass(plan, tokens, cached, table)];
        (self.active, self.steps) = (0, 0);
    }

    /// A pass at the chunk's start, with no output yet.
    fn new_pass(&self, plan: Plan, tokens: Vec<u32>, cached: usize, table: Table) -> Pass {
        Pass { plan, tokens, cached, table, detokenizer: self.detokenizer.clone(), ..Pass::default() }
    }

    /// The pass that is sure to hold the settled rows. Attempts that have lost give theirs up.
    fn leader(&self) -> &Pass {
        &self.passes[self.guard.as_ref().map_or(0, Guard::best)]
    }

    /// Adds a pass at the chunk's start. That is the whole of a rollback.
    fn add_pass(&mut self, plan: Plan, blocks: &mut Blocks) {
        let (leader, cached) = (self.leader(), self.accepted - 1);
        let (tokens, table) = (leader.tokens[..self.accepted].to_vec(), blocks.fork(&leader.table, cached));
        self.passes.push(self.new_pass(plan, tokens, cached, table));
    }

    fn drop_passes(&mut self, from: usize, blocks: &mut Blocks) {
        self.passes.drain(from..).for_each(|mut pass| blocks.truncate(&mut pass.table, 0));
    }

    fn publish(&self, blocks: &mut Blocks) {
        let (shareable, leader) = (self.shareable(), self.leader());
        blocks.publish(&shareable[..shareable.len().min(leader.cached)], self.root(), &leader.table);
    }

    /// If the prompt's log-probabilities are still owed, how many are known.
    fn scored(&self) -> Option<usize> {
        self.choice.job.request.logprobs.and(self.echo.as_ref()).map(Vec::len)
    }

    /// Whether the next chunk could have a row past the range of LongRoPE's short factors.
    fn needs_long_rope(&self) -> bool {
        let rows = (self.accepted + self.choice.job.chunk_size()).min(self.choice.max_len()) - 1;
        self.choice.job.short_rope_len.is_some_and(|limit| rows.max(self.accepted) > limit)
    }
}
