//! Continuous batching. A step is three calls: plan, run, advance.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Mutex, mpsc};
use std::time::Instant;

use game_kernels::{BLOCK_SIZE, Batch};
use game_model::Model;

use crate::Error;
use crate::blocks::Blocks;
use crate::pace::Pace;
use crate::prefix::common_len;
use crate::sequence::{Sequence, Shared};

/// The engine's load now, and its totals since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    /// Blocks of the KV cache that sequences hold.
    pub blocks_in_use: usize,
    pub steps: u64,
    /// Tokens run through the model, for any reason.
    pub rows: u64,
    pub preemptions: u64,
    pub draft_tokens: u64,
    pub draft_hits: u64,
}

/// What one running sequence gets in the next step.
#[derive(Default)]
struct Share {
    rows: usize,
    draft: Vec<u32>,
}

pub struct Scheduler {
    model: Box<dyn Model>,
    shared: Shared,
    pace: Pace,
    max_running: usize,
    draft: bool,
    waiting: VecDeque<Sequence>,
    /// Oldest first. Only a younger sequence is preempted for an older one, so the oldest always advances.
    running: Vec<Sequence>,
    batch: Batch,
}

impl Scheduler {
    pub fn new(model: Box<dyn Model>, blocks: Blocks, pace: Pace, max_running: usize, draft: bool) -> Self {
        let shared = Shared { blocks, stats: Stats::default() };
        Self {
            model,
            shared,
            pace,
            max_running,
            draft,
            waiting: VecDeque::new(),
            running: Vec::new(),
            batch: Batch::default(),
        }
    }

    /// Runs until every sender is gone and no work is left.
    pub fn run(mut self, sequence_rx: mpsc::Receiver<Vec<Sequence>>, stats: &Mutex<Stats>) {
        loop {
            self.waiting.extend(sequence_rx.try_iter().flatten());
            self.retire();
            let (running, waiting) = (self.running.len(), self.waiting.len());
            *stats.lock().expect("no holder panics") =
                Stats { running, waiting, blocks_in_use: self.shared.blocks.in_use(), ..self.shared.stats };
            if running + waiting > 0 {
                self.step();
                continue;
            }
            assert_eq!(self.shared.blocks.in_use(), 0, "blocks have leaked");
            let Ok(sequences) = sequence_rx.recv() else { return };
            self.waiting.extend(sequences);
        }
    }

    /// Drops the sequences that have finished, or whose client has gone.
    fn retire(&mut self) {
        self.waiting.retain(|sequence| !sequence.is_done());
        for mut sequence in self.running.extract_if(.., |sequence| sequence.is_done()) {
            sequence.evict(&mut self.shared.blocks);
        }
    }

    fn step(&mut self) {
        let shares = self.plan();
        let scheduled = self.fill_batch(&shares);
        let rows = self.batch.rows();
        if rows.is_empty() {
            return;
        }
        let started = Instant::now();
        let result = self.model.step(&self.batch);
        let work = rows
            .iter()
            .enumerate()
            .map(|(index, row)| self.pace.work(self.batch.place(index).1, row.pick.is_some()))
            .sum();
        self.pace.record(work, started.elapsed());
        tracing::trace!(rows = rows.len(), work, elapsed = ?started.elapsed(), "step");
        self.shared.stats.steps += 1;
        self.shared.stats.rows += rows.len() as u64;

        let mut picked = match result {
            Ok(picked) => picked,
            Err(error) => {
                return scheduled
                    .into_iter()
                    .for_each(|(index, _)| self.running[index].fail(Error::Failed(error.to_string())));
            }
        };
        for (index, range) in scheduled {
            let stats = |row: usize| if rows[row].stats { self.model.stats(row) } else { &[] };
            self.running[index]
                .advance(range.map(|row| (&rows[row], picked[row].take(), stats(row))), &mut self.shared);
        }
    }

    /// Decoding comes first, then prefill in order of arrival, then drafts if the step has room.
    fn plan(&mut self) -> Vec<Share> {
        let mut shares = Vec::new();
        let mut work = 0.0;
        for sequence in &self.running {
            let pending = if sequence.is_prefilling() { 0..0 } else { sequence.pending() };
            shares.push(Share { rows: pending.len(), draft: Vec::new() });
            work +=
                pending.map(|position| self.pace.work(position, sequence.picks_at(position))).sum::<f32>();
        }

        let limit = work + self.pace.prefill_budget(work);
        let mut index = 0;
        while work < limit && (index < self.running.len() || self.admit()) {
            shares.resize_with(self.running.len(), Share::default);
            let (sequence, share) = (&self.running[index], &mut shares[index]);
            for position in sequence.pending().skip(share.rows) {
                if work >= limit {
                    break;
                }
                work += self.pace.work(position, sequence.picks_at(position));
                share.rows += 1;
            }
            index += 1;
        }
        if self.draft {
            self.add_drafts(&mut shares, work);
        }
        shares
    }

    /// Starts the next waiting sequence, if there is a slot and its tokens fit.
    fn admit(&mut self) -> bool {
        if self.running.len() >= self.max_running {
            return false;
        }
        let Some(mut next) = self.waiting.pop_front() else { return false };
        let blocks = &mut self.shared.blocks;
        next.admit(blocks);

        // One spare block each, so that a newcomer is not preempted at once.
        let owed = |sequence: &Sequence| {
            (sequence.pending().end.div_ceil(BLOCK_SIZE) + 1).saturating_sub(sequence.blocks_held())
        };
        let fits = self.running.iter().chain([&next]).map(owed).sum::<usize>() <= blocks.available();
        // Rows that another sequence is about to compute are worth a step's wait.
        let overlaps = |other: &Sequence| {
            let shared = common_len(other.shareable(), next.shareable());
            let gain = shared.saturating_sub(next.pending().start);
            other.is_prefilling() && (gain >= BLOCK_SIZE || (gain > 0 && shared == next.shareable().len()))
        };
        if self.running.is_empty() || (fits && !self.running.iter().any(overlaps)) {
            self.running.push(next);
            return true;
        }
        next.evict(blocks);
        self.waiting.push_front(next);
        false
    }

    /// Adds the likeliest guesses for as long as they raise the step's expected tokens per second.
    /// In a step that is already compute-bound, none does.
    fn add_drafts(&self, shares: &mut [Share], mut work: f32) {
        let mut guesses = Vec::new();
        for (index, sequence) in self.running.iter().enumerate() {
            let cost = self.pace.work(sequence.pending().end, true);
            if shares[index].rows == sequence.pending().len() {
                guesses.extend(
                    sequence.guesses().into_iter().map(|(token, chance)| (chance, cost, index, token)),
                );
            }
        }
        guesses.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut useful = work;
        for (chance, cost, index, token) in guesses {
            if (useful + chance * cost) / self.pace.time(work + cost) <= useful / self.pace.time(work) {
                break;
            }
            (useful, work) = (useful + chance * cost, work + cost);
            shares[index].draft.push(token);
        }
    }

    /// Reserves blocks and adds rows, preempting the youngest sequences where room runs out.
    /// Returns each scheduled sequence's index and rows.
    fn fill_batch(&mut self, shares: &[Share]) -> Vec<(usize, Range<usize>)> {
        self.batch.clear();
        let mut scheduled = Vec::new();
        for (index, share) in shares.iter().enumerate().filter(|(_, share)| share.rows > 0) {
            let mut draft = share.draft.as_slice();
            while let Some(sequence) = self.running.get_mut(index) {
                if let Some(rows) =
                    sequence.schedule(share.rows, draft, &mut self.shared.blocks, &mut self.batch)
                {
                    self.shared.stats.draft_tokens += draft.len() as u64;
                    scheduled.push((index, rows));
                    break;
                }
                if draft.is_empty() {
                    self.preempt();
                }
                draft = &[];
            }
        }
        scheduled
    }

    fn preempt(&mut self) {
        let mut youngest = self.running.pop().expect("a sequence is being scheduled");
        assert!(!self.running.is_empty(), "a sequence was accepted that does not fit in the KV cache alone");
        youngest.evict(&mut self.shared.blocks);
        self.waiting.push_front(youngest);
        self.shared.stats.preemptions += 1;
    }
}
