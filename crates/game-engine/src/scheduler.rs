//! Continuous batching. A step is three calls: plan, run, advance.

mod recover;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use game_core::Reading;
use game_kernels::{BLOCK_SIZE, Batch};
use game_model::Model;

use crate::blocks::Blocks;
use crate::job::Work;
use crate::pace::Pace;
use crate::prefix::common_len;
use crate::sequence::{Extra, Outcome, Sequence};
use crate::{Error, Stats};

/// A speculative row must raise a step's rate by this factor, or it only makes the step longer.
const MIN_GAIN: f32 = 1.003;
/// Beside a prefill no row is free, but steps are long, so one this likely keeps a stream moving.
const LIKELY: f32 = 0.55;
/// How often an idle engine looks at paused sequences.
const POLL: Duration = Duration::from_millis(10);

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
    /// How many of them, the last ones, are speculative.
    drafted: usize,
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
    /// Those whose readers are behind. They hold no blocks.
    paused: Vec<Sequence>,
    /// The running sequence that is being told its results.
    advancing: Option<usize>,
    batch: Batch,
}

impl Scheduler {
    pub fn new(model: Box<dyn Model>, blocks: Blocks, pace: Pace, max_running: usize, draft: bool) -> Self {
        Self {
            model,
            stats: Stats { blocks: blocks.capacity(), ..Stats::default() },
            blocks,
            pace,
            max_running,
            draft,
            waiting: VecDeque::new(),
            running: Vec::new(),
            paused: Vec::new(),
            advancing: None,
            batch: Batch::default(),
        }
    }

    /// Runs until every sender is gone and no work is left.
    pub fn run(mut self, work_rx: mpsc::Receiver<Work>, stats: &Mutex<Stats>) {
        loop {
            work_rx.try_iter().for_each(|work| self.receive(work));
            self.contain(Self::retire);
            let (running, waiting, paused) = (self.running.len(), self.waiting.len(), self.paused.len());
            *stats.lock().expect("no holder panics") =
                Stats { running, waiting, paused, blocks_in_use: self.blocks.in_use(), ..self.stats };
            if running + waiting > 0 {
                self.contain(Self::step);
                continue;
            }
            assert_eq!(self.blocks.in_use(), 0, "blocks have leaked");
            match work_rx.recv_timeout(if paused > 0 { POLL } else { Duration::MAX }) {
                Ok(work) => self.receive(work),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) if paused > 0 => std::thread::sleep(POLL),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn receive(&mut self, work: Work) {
        match work {
            Work::Choices(choices) => self.waiting.extend(choices.into_iter().map(Sequence::new)),
            Work::Gradient(gradient) => gradient.run(&mut *self.model, &mut self.blocks),
        }
    }

    /// Drops the sequences that have finished, or whose client has gone, and pauses or resumes those whose client is slow.
    fn retire(&mut self) {
        for mut sequence in
            self.running.extract_if(.., |sequence| sequence.is_done() || sequence.backlog() > 1.0)
        {
            sequence.evict(&mut self.blocks);
            self.paused.push(sequence);
        }
        self.paused.retain(|sequence| !sequence.is_done());
        self.waiting.extend(self.paused.extract_if(.., |sequence| sequence.backlog() < 0.5));
        self.waiting.retain(|sequence| !sequence.is_done());
        self.make_way_for_suspects();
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
        for Scheduled { sequence, pass, rows: range, drafted } in scheduled.into_iter().rev() {
            let reading = |row: usize| {
                let (heads, hidden) = (self.model.stats(row).into(), self.model.hidden(row).into());
                Reading { heads, hidden, logprob: 0.0 }
            };
            let results = range.clone().map(|row| Outcome {
                row: &rows[row],
                picked: picked[row].take(),
                reading: if rows[row].stats { reading(row) } else { Reading::default() },
                masses: &self.model.masses()[self.batch.masses(row)],
            });
            self.advancing = Some(sequence);
            let wasted = range.len() - self.running[sequence].advance(pass, results, &mut self.blocks);
            self.advancing = None;
            self.stats.wasted_rows += wasted as u64;
            self.stats.drafted_rows += drafted as u64;
            self.stats.accepted_rows += drafted.saturating_sub(wasted) as u64;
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
        self.paused.extend(std::iter::from_fn(|| self.waiting.pop_front_if(|next| next.backlog() > 1.0)));
        let alone = self.running.iter().chain(self.waiting.front()).any(|sequence| sequence.suspect);
        if self.running.len() >= if alone { 1 } else { self.max_running } {
            return false;
        }
        let Some(next) = self.waiting.pop_front() else { return false };
        // It counts as running from here on, so that a panic does not lose it.
        self.running.push_mut(next).admit(&mut self.blocks);
        let (next, others) = self.running.split_last().expect("one was just added");

        // One spare block each, so that a newcomer is not preempted at once.
        let owed = |sequence: &Sequence| {
            (sequence.pending().end.div_ceil(BLOCK_SIZE) + 1).saturating_sub(sequence.blocks_held())
        };
        let fits = self.running.iter().map(owed).sum::<usize>() <= self.blocks.available();
        // Rows that another sequence is about to compute are worth a step's wait.
        let overlaps = |other: &Sequence| {
            let shared = common_len(other.shareable(), next.shareable());
            let gain = shared.saturating_sub(next.pending().start);
            other.is_prefilling()
                && other.root() == next.root()
                && (gain >= BLOCK_SIZE || (gain > 0 && shared == next.shareable().len()))
        };
        let admitted = others.is_empty() || (fits && !others.iter().any(overlaps));
        if !admitted {
            self.requeue_youngest(0);
        }
        admitted
    }

    /// Takes the youngest running sequence's blocks, and puts it at this `place` in the queue.
    fn requeue_youngest(&mut self, place: usize) {
        self.running.last_mut().expect("one is running").evict(&mut self.blocks);
        self.waiting.insert(place, self.running.pop().expect("one is running"));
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
                    Some(Scheduled { sequence: index, pass, rows, drafted: extra.len() })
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
        assert!(self.running.len() > 1, "a sequence was accepted that does not fit in the KV cache alone");
        self.requeue_youngest(0);
        self.stats.preemptions += 1;
    }
}
