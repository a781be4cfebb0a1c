//! Continuous batching. A step is three calls: plan, run, advance.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Mutex, mpsc};
use std::time::Instant;

use game_core::Reading;
use game_kernels::{BLOCK_SIZE, Batch};
use game_model::Model;

use crate::Error;
use crate::blocks::Blocks;
use crate::job::Work;
use crate::pace::Pace;
use crate::prefix::common_len;
use crate::sequence::{Extra, Sequence};

/// A speculative row must raise a step's rate by this factor, or it only makes the step longer.
const MIN_GAIN: f32 = 1.003;
/// Beside a prefill no row is free, but steps are long, so one this likely keeps a stream moving.
const LIKELY: f32 = 0.55;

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
    /// Rows that ran for nothing: wrong guesses, and what followed them.
    pub wasted_rows: u64,
}

/// What one running sequence gets in the next step.
#[derive(Default)]
struct Share {
    /// How many of its pending rows.
    rows: usize,
    /// Speculative rows, by pass.
    extras: BTreeMap<usize, Vec<u32>>,
}

/// Where one pass's rows are in the batch.
struct Scheduled {
    sequence: usize,
    pass: usize,
    rows: Range<usize>,
}

pub struct Scheduler {
    model: Box<dyn Model>,
    blocks: Blocks,
    stats: Stats,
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
        Self {
            model,
            blocks,
            stats: Stats::default(),
            pace,
            max_running,
            draft,
            waiting: VecDeque::new(),
            running: Vec::new(),
            batch: Batch::default(),
        }
    }

    /// Runs until every sender is gone and no work is left.
    pub fn run(mut self, work_rx: mpsc::Receiver<Work>, stats: &Mutex<Stats>) {
        loop {
            work_rx.try_iter().for_each(|work| self.receive(work));
            self.retire();
            let (running, waiting) = (self.running.len(), self.waiting.len());
            *stats.lock().expect("no holder panics") =
                Stats { running, waiting, blocks_in_use: self.blocks.in_use(), ..self.stats };
            if running + waiting > 0 {
                self.step();
                continue;
            }
            assert_eq!(self.blocks.in_use(), 0, "blocks have leaked");
            let Ok(work) = work_rx.recv() else { return };
            self.receive(work);
        }
    }

    fn receive(&mut self, work: Work) {
        match work {
            Work::Choices(choices) => self.waiting.extend(choices.into_iter().map(Sequence::new)),
            Work::Gradient(gradient) => gradient.run(&mut *self.model, &mut self.blocks),
        }
    }

    /// Drops the sequences that have finished, or whose client has gone.
    fn retire(&mut self) {
        self.waiting.retain(|sequence| !sequence.is_done());
        for mut sequence in self.running.extract_if(.., |sequence| sequence.is_done()) {
            sequence.evict(&mut self.blocks);
        }
    }

    fn step(&mut self) {
        let shares = self.plan();
        let scheduled = self.fill_batch(shares);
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
        self.stats.steps += 1;
        self.stats.rows += rows.len() as u64;

        let mut picked = match result {
            Ok(picked) => picked,
            Err(error) => {
                return scheduled
                    .iter()
                    .for_each(|part| self.running[part.sequence].fail(Error::Failed(error.to_string())));
            }
        };
        // Backwards, so that each sequence's early passes come before its active one.
        for Scheduled { sequence, pass, rows: range } in scheduled.into_iter().rev() {
            let reading = |row: usize| {
                let (heads, hidden) = (self.model.stats(row).into(), self.model.hidden(row).into());
                Reading { heads, hidden, logprob: 0.0 }
            };
            let results = range.clone().map(|row| {
                (
                    &rows[row],
                    picked[row].take(),
                    if rows[row].stats { reading(row) } else { Reading::default() },
                )
            });
            let taken = self.running[sequence].advance(pass, results, &mut self.blocks);
            self.stats.wasted_rows += (range.len() - taken) as u64;
        }
    }

    /// Decoding comes first, then speculation, then prefill in order of arrival.
    fn plan(&mut self) -> Vec<Share> {
        let mut shares = Vec::new();
        let mut work = 0.0;
        for sequence in &self.running {
            let pending = if sequence.is_prefilling() { 0..0 } else { sequence.pending() };
            shares.push(Share { rows: pending.len(), extras: BTreeMap::new() });
            work +=
                pending.map(|position| self.pace.work(position, sequence.picks_at(position))).sum::<f32>();
        }
        let may_admit = !self.waiting.is_empty() && self.running.len() < self.max_running;
        let prefill = (may_admit || self.running.iter().any(Sequence::is_prefilling))
            && !self.running.iter().any(Sequence::is_overdue);
        if self.draft {
            work = self.speculate(&mut shares, work, prefill);
        }

        let limit = if prefill { work + self.pace.prefill_budget(work) } else { work };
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
        shares
    }

    /// Starts the next waiting sequence, if there is a slot and its tokens fit.
    fn admit(&mut self) -> bool {
        if self.running.len() >= self.max_running {
            return false;
        }
        let Some(mut next) = self.waiting.pop_front() else { return false };
        let blocks = &mut self.blocks;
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

    /// Adds the likeliest extra rows for as long as they raise the step's useful work per second or,
    /// beside a `prefill`, are [`LIKELY`]. Returns the step's work.
    fn speculate(&self, shares: &mut [Share], mut work: f32, prefill: bool) -> f32 {
        let mut extras = Vec::new();
        for (index, sequence) in self.running.iter().enumerate() {
            let cost = self.pace.work(sequence.pending().end, true);
            extras.extend(sequence.extras().into_iter().map(|extra| (index, cost, extra)));
        }
        // Stable, so that each pass's rows stay in order.
        extras.sort_by(|a, b| b.2.chance.total_cmp(&a.2.chance));
        let mut useful = work;
        for (index, cost, Extra { pass, token, chance }) in extras {
            let gain = (useful + chance * cost) / useful * self.pace.time(work) / self.pace.time(work + cost);
            let pays = if prefill { chance >= LIKELY } else { gain >= MIN_GAIN };
            if !pays {
                break;
            }
            (useful, work) = (useful + chance * cost, work + cost);
            shares[index].extras.entry(pass).or_default().push(token);
        }
        work
    }

    /// Reserves blocks and adds rows. Where room runs out, speculation goes first, then the youngest sequences.
    fn fill_batch(&mut self, shares: Vec<Share>) -> Vec<Scheduled> {
        self.batch.clear();
        let mut scheduled = Vec::new();
        for (index, Share { rows: count, mut extras }) in
            shares.into_iter().enumerate().filter(|(_, share)| share.rows > 0)
        {
            while let Some(sequence) = self.running.get_mut(index) {
                let active = sequence.active();
                let mut schedule = |pass, count, extra: &[u32]| {
                    let rows = sequence.schedule(pass, count, extra, &mut self.blocks, &mut self.batch)?;
                    Some(Scheduled { sequence: index, pass, rows })
                };
                let speculated = !extras.is_empty();
                if let Some(part) = schedule(active, count, &extras.remove(&active).unwrap_or_default()) {
                    scheduled.push(part);
                    scheduled.extend(extras.into_iter().map_while(|(pass, extra)| schedule(pass, 0, &extra)));
                    break;
                }
                extras.clear();
                if !sequence.drop_early_passes(&mut self.blocks) && !speculated {
                    self.preempt();
                }
            }
        }
        scheduled
    }

    fn preempt(&mut self) {
        let mut youngest = self.running.pop().expect("a sequence is being scheduled");
        assert!(!self.running.is_empty(), "a sequence was accepted that does not fit in the KV cache alone");
        youngest.evict(&mut self.blocks);
        self.waiting.push_front(youngest);
        self.stats.preemptions += 1;
    }
}
