//! One choice in progress: which rows it needs next, and what their results mean.

use std::ops::Range;
use std::sync::Arc;

use game_core::{Edit, Guard, HeadStats, Next, OnFlag, Verdict};
use game_kernels::{Batch, Choice, Logprobs, Pick, Picked, Row, Segment};

use crate::blocks::{Blocks, Table};
use crate::draft::{self, Guess};
use crate::job::Job;
use crate::text::{Detokenizer, Encoded, Stops};
use crate::{Chunk, Delta, Echo, Error, Event, Finish, FinishReason, Stats, Token, Try};

/// One go at a chunk.
#[derive(Clone, Default)]
struct Attempt {
    tokens: Vec<Token>,
    text: String,
    detokenizer: Detokenizer,
    finish: Option<FinishReason>,
    edit: Option<Edit>,
}

impl Attempt {
    fn ids(&self) -> impl Iterator<Item = u32> {
        self.tokens.iter().map(|token| token.id)
    }
}

/// What the scheduler and a sequence both change.
pub struct Shared {
    pub blocks: Blocks,
    pub stats: Stats,
}

pub struct Sequence {
    pub job: Arc<Job>,
    prompt: Arc<Encoded>,
    choice: usize,
    max_tokens: usize,
    /// The prompt, the accepted output, then the pass in progress. Empty until first admitted.
    tokens: Vec<u32>,
    /// How many of `tokens` are settled. The last of them runs again in every pass.
    accepted: usize,
    /// How many of `tokens` have their row in `table`.
    cached: usize,
    table: Table,
    /// The rows that kept chunks wrote under an edit, for restoring them after preemption.
    edits: Vec<(Range<usize>, Edit)>,
    short_rope_len: Option<usize>,
    long_rope: bool,

    guard: Option<Guard>,
    /// The text's state at the chunk's start.
    detokenizer: Detokenizer,
    current: Attempt,
    tries: Vec<Attempt>,
    /// The rows of the best of `tries`.
    best_table: Table,

    /// For an echo that is yet to be sent, the prompt's log-probabilities so far.
    echo: Option<Vec<Logprobs>>,
    chunks: usize,
    chunks_rolled_back: usize,
    cached_tokens: Option<usize>,
    discarded_tokens: usize,
    finished: bool,
}

impl Sequence {
    pub fn new(
        job: Arc<Job>,
        prompt: Arc<Encoded>,
        choice: usize,
        max_tokens: usize,
        short_rope_len: Option<usize>,
    ) -> Self {
        let vocabulary = job.frontend.vocabulary();
        let starts_text = vocabulary.strips_first_space
            && prompt.tokens.iter().all(|&token| vocabulary.output(token, true).is_empty());
        let detokenizer =
            Detokenizer::new(starts_text, prompt.echo.as_ref().map_or(0, |(text, _)| text.chars().count()));
        let mut sequence = Self {
            choice,
            max_tokens,
            tokens: Vec::new(),
            accepted: prompt.tokens.len(),
            cached: 0,
            table: Table::default(),
            edits: Vec::new(),
            short_rope_len,
            long_rope: false,
            guard: job.new_guard(),
            detokenizer,
            current: Attempt::default(),
            tries: Vec::new(),
            best_table: Table::default(),
            echo: prompt.echo.as_ref().map(|_| Vec::new()),
            chunks: 0,
            chunks_rolled_back: 0,
            cached_tokens: None,
            discarded_tokens: 0,
            finished: false,
            job,
            prompt,
        };
        sequence.long_rope = sequence.needs_long_rope();
        sequence
    }

    pub fn is_done(&self) -> bool {
        self.finished || self.job.event_tx.is_closed()
    }

    /// The positions that must run before another token can be chosen.
    pub fn pending(&self) -> Range<usize> {
        self.cached..self.tokens.len()
    }

    pub fn is_prefilling(&self) -> bool {
        self.cached + 1 < self.accepted
    }

    /// Whether the row at `position` needs logits.
    pub fn picks_at(&self, position: usize) -> bool {
        if position + 1 < self.accepted {
            self.is_scoring_prompt()
        } else {
            self.max_tokens > 0 && !self.is_rereading()
        }
    }

    /// The tokens whose rows, once run, are the same for every request: settled, and before any edit.
    pub fn shareable(&self) -> &[u32] {
        &self.tokens[..self.edits.first().map_or(self.accepted - 1, |(rows, _)| rows.start)]
    }

    /// Takes what the prefix cache has.
    pub fn admit(&mut self, blocks: &mut Blocks) {
        if self.tokens.is_empty() {
            self.tokens = self.prompt.tokens.clone();
        }
        // A cached row has no logits, so a prompt's log-probabilities need their rows run.
        let usable = self
            .echo
            .as_ref()
            .filter(|_| self.is_scoring_prompt())
            .map_or(self.shareable(), |scored| &self.tokens[..scored.len()]);
        (self.table, self.cached) = blocks.find_prefix(usable, self.long_rope);
        self.restart_chunk();
    }

    /// Gives up every block. The chunk in progress starts over at the next [`Self::admit`].
    pub fn evict(&mut self, blocks: &mut Blocks) {
        self.publish(blocks);
        blocks.truncate(&mut self.best_table, 0);
        blocks.truncate(&mut self.table, 0);
        self.cached = 0;
    }

    pub fn blocks_held(&self) -> usize {
        self.table.blocks().len()
    }

    pub fn fail(&mut self, error: Error) {
        self.job.send(Err(error));
        self.finished = true;
    }

    /// Tokens to check after the pending ones, each with the chance that it and all before it are used.
    pub fn guesses(&self) -> Vec<Guess> {
        if self.is_prefilling() || !self.picks_at(self.cached) {
            return Vec::new();
        }
        let written = self.current.tokens.len();
        let greedy = self.job.request.sampling.temperature == 0.0
            && self.guard.as_ref().and_then(Guard::retry_temperature).is_none();
        let mut guesses =
            match self.tries.iter().rfind(|earlier| earlier.ids().take(written).eq(self.current.ids())) {
                Some(earlier) => draft::from_attempt(earlier.ids().skip(written), greedy),
                None => draft::from_context(&self.tokens),
            };
        guesses.truncate(self.prompt.tokens.len() + self.max_tokens - self.tokens.len() - 1);
        // A first attempt may run on into the next chunk's. A retry's draws and edit are its own.
        if let Some(guard) = &self.guard {
            if guard.attempt() > 0 {
                guesses.truncate(guard.remaining() - 1);
            } else if let Some((_, chance)) = guesses.get_mut(guard.remaining() - 1) {
                *chance *= 1.0 - self.chunks_rolled_back as f32 / (self.chunks + 1) as f32;
            }
        }
        let mut all_right = 1.0;
        for (_, chance) in &mut guesses {
            all_right *= *chance;
            *chance = all_right;
        }
        guesses
    }

    /// Adds the first `count` pending rows to the batch, then `draft`. `None` if the cache has no room.
    pub fn schedule(
        &mut self,
        count: usize,
        draft: &[u32],
        blocks: &mut Blocks,
        batch: &mut Batch,
    ) -> Option<Range<usize>> {
        let positions = self.cached..self.cached + count + draft.len();
        if !blocks.reserve(&mut self.table, positions.clone(), &mut batch.copies) {
            return None;
        }
        self.cached_tokens.get_or_insert(self.cached);
        let known = self.tokens.len();
        self.tokens.extend(draft);
        let segment = Segment {
            start: self.cached,
            context_len: self.prompt.context_len,
            long_rope: self.long_rope,
            blocks: self.table.blocks().to_vec(),
        };
        let rows = batch.push(segment, positions.map(|position| self.row(position)));
        self.tokens.truncate(known);
        Some(rows)
    }

    fn row(&self, position: usize) -> Row {
        let token = self.tokens[position];
        if position + 1 < self.accepted {
            let edit = self
                .edits
                .get(self.edits.partition_point(|(rows, _)| rows.end <= position))
                .filter(|(rows, _)| rows.contains(&position));
            let unscored =
                self.is_scoring_prompt() && self.echo.as_ref().is_some_and(|scored| position >= scored.len());
            let pick = unscored.then(|| Pick {
                choice: Choice::Given(self.tokens[position + 1]),
                logprobs: self.job.request.logprobs,
            });
            return Row { token, edit: edit.map(|(_, edit)| edit.clone()), stats: false, pick };
        }
        let (guard, sample) = (self.guard.as_ref(), self.choice % self.job.request.n);
        let pick = self
            .picks_at(position)
            .then(|| self.job.pick(&self.tokens[..=position], self.prompt.tokens.len(), sample, guard));
        Row { token, edit: guard.and_then(Guard::edit).cloned(), stats: guard.is_some(), pick }
    }

    /// Takes the results of the rows that [`Self::schedule`] added, up to the first that no longer applies.
    pub fn advance<'a>(
        &mut self,
        results: impl Iterator<Item = (&'a Row, Option<Picked>, &'a [HeadStats])>,
        shared: &mut Shared,
    ) {
        let (was_prefilling, known) = (self.is_prefilling(), self.tokens.len());
        for (row, picked, stats) in results {
            if row.token != self.tokens[self.cached] {
                break;
            }
            shared.stats.draft_hits += u64::from(self.cached >= known);
            self.cached += 1;
            if picked.as_ref().is_some_and(|picked| picked.token.is_none()) {
                return self.fail(Error::Failed("the model's logits are not finite".into()));
            }
            if self.cached < self.accepted {
                self.echo
                    .iter_mut()
                    .zip(picked.and_then(|picked| picked.logprobs))
                    .for_each(|(scored, logprobs)| scored.push(logprobs));
            } else if !self.take(picked, stats, shared) {
                break;
            }
        }
        if was_prefilling {
            self.publish(&mut shared.blocks);
        }
    }

    /// Takes a row that predicts output, and says whether the rows after it still apply.
    fn take(&mut self, picked: Option<Picked>, stats: &[HeadStats], shared: &mut Shared) -> bool {
        self.send_echo();
        if self.max_tokens == 0 {
            self.finish_empty(FinishReason::Length);
            return false;
        }
        if let Some(Picked { token: Some(token), logprobs }) = picked {
            self.push(token, logprobs);
        }
        let Some(guard) = &mut self.guard else {
            let attempt = std::mem::take(&mut self.current);
            return self.accept(attempt, None, shared);
        };
        let was_rereading = guard.is_rereading();
        let next = guard.observe(stats, self.current.finish.is_some());
        if next == Next::Continue {
            return true;
        }

        let best = if let Next::Accept(verdict) = &next { verdict.kept } else { guard.best() };
        if !was_rereading {
            if best == self.tries.len() {
                shared.blocks.truncate(&mut self.best_table, 0);
                self.best_table = shared.blocks.fork(&self.table);
                shared.blocks.truncate(&mut self.best_table, self.cached);
            }
            self.tries.push(std::mem::take(&mut self.current));
        }
        let verdict = match next {
            Next::Accept(verdict) => Some(verdict),
            Next::Reread if self.tries[best].ids().eq(self.tries[0].ids()) => guard.reread_as_first(),
            _ => None,
        };
        let uninterrupted = self.tries.len() == 1 && !was_rereading;
        match verdict {
            Some(verdict) => self.keep(verdict, uninterrupted, shared) && uninterrupted,
            None => {
                self.roll_back(best);
                false
            }
        }
    }

    fn push(&mut self, token: u32, logprob: Option<Logprobs>) {
        let (request, attempt) = (&self.job.request, &mut self.current);
        self.tokens.push(token);
        attempt.tokens.push(Token { id: token, offset: attempt.detokenizer.offset(), logprob });

        let generated = self.tokens.len() - self.prompt.tokens.len();
        let is_stop = request.stop_token_ids.binary_search(&token).is_ok();
        let last = is_stop || generated == self.max_tokens;
        let include = request.include_stop_str_in_output;
        let bytes = if is_stop && !include {
            &[]
        } else {
            self.job.frontend.vocabulary().output(token, request.skip_special_tokens)
        };
        let stops = if generated > request.min_tokens {
            Stops { strings: &request.stop, include }
        } else {
            Stops::NONE
        };
        let stopped = attempt.detokenizer.push(bytes, stops, last, &mut attempt.text) || is_stop;
        attempt.finish =
            if stopped { Some(FinishReason::Stop) } else { last.then_some(FinishReason::Length) };
    }

    /// Returns to the chunk's start, for a retry or to re-read attempt `best`.
    fn roll_back(&mut self, best: usize) {
        self.begin_pass();
        self.cached = self.accepted - 1;
        if self.is_rereading() {
            self.tokens.extend(self.tries[best].ids());
            self.tokens.pop();
        }
    }

    /// Settles the chunk on the guard's verdict, and says whether the sequence goes on from its rows.
    fn keep(&mut self, verdict: Verdict, uninterrupted: bool, shared: &mut Shared) -> bool {
        let mut tries = std::mem::take(&mut self.tries);
        let trace = self.job.request.trace.then(|| {
            let tries = tries.iter().zip(&verdict.raw_scores).enumerate();
            tries
                .map(|(index, (attempt, &raw_score))| Try {
                    text: attempt.text.clone(),
                    raw_score,
                    kept: index == verdict.kept,
                })
                .collect()
        });
        let chunk = Chunk {
            index: self.chunks,
            score: verdict.score,
            flagged: verdict.flagged,
            attempts: tries.len(),
            tries: trace,
        };
        let kept = tries.swap_remove(verdict.kept);
        self.discarded_tokens += tries.iter().map(|attempt| attempt.tokens.len()).sum::<usize>();
        self.chunks += 1;
        self.chunks_rolled_back += usize::from(!uninterrupted);

        if chunk.flagged
            && self.job.guard.as_ref().is_some_and(|(_, settings)| settings.on_flag == OnFlag::Stop)
        {
            self.discarded_tokens += kept.tokens.len();
            self.finish_empty(FinishReason::ContentFilter);
            return false;
        }
        // With no rollback the table is already right, and may hold a draft's rows for the next chunk.
        if !uninterrupted {
            std::mem::swap(&mut self.table, &mut self.best_table);
        }
        shared.blocks.truncate(&mut self.best_table, 0);
        self.accept(kept, Some(chunk), shared)
    }

    fn accept(&mut self, attempt: Attempt, chunk: Option<Chunk>, shared: &mut Shared) -> bool {
        self.tokens.truncate(self.accepted);
        self.tokens.extend(attempt.ids());
        self.cached = self.tokens.len() - 1;
        self.edits.extend(attempt.edit.map(|edit| (self.accepted - 1..self.cached, edit)));
        self.accepted = self.tokens.len();
        self.detokenizer = attempt.detokenizer;
        self.begin_pass();
        self.deliver(attempt.text, attempt.tokens, chunk, attempt.finish);

        // As in transformers, outgrowing LongRoPE's short factors recomputes the whole cache.
        if !self.finished && self.needs_long_rope() != self.long_rope {
            self.evict(&mut shared.blocks);
            self.long_rope = true;
            return false;
        }
        !self.finished
    }

    fn restart_chunk(&mut self) {
        self.tries.clear();
        self.guard.iter_mut().for_each(Guard::restart);
        self.begin_pass();
    }

    fn begin_pass(&mut self) {
        self.tokens.truncate(self.accepted);
        let edit = self.guard.as_ref().and_then(Guard::edit).cloned();
        self.current = Attempt { detokenizer: self.detokenizer.clone(), edit, ..Attempt::default() };
    }

    fn publish(&self, blocks: &mut Blocks) {
        if self.cached > 0 {
            let shareable = self.shareable();
            blocks.publish(&shareable[..shareable.len().min(self.cached)], self.long_rope, &self.table);
        }
    }

    fn send_echo(&mut self) {
        let (Some(scored), Some((text, offsets))) = (self.echo.take(), &self.prompt.echo) else { return };
        let mut logprobs = [None].into_iter().chain(scored.into_iter().map(Some));
        let tokens = self.prompt.tokens.iter().zip(offsets).map(|(&id, &offset)| Token {
            id,
            offset,
            logprob: logprobs.next().flatten(),
        });
        self.job.send(Ok(Event::Echo(Echo {
            choice: self.choice,
            text: text.clone(),
            tokens: tokens.collect(),
        })));
    }

    fn finish_empty(&mut self, reason: FinishReason) {
        self.deliver(String::new(), Vec::new(), None, Some(reason));
    }

    fn deliver(
        &mut self,
        text: String,
        tokens: Vec<Token>,
        chunk: Option<Chunk>,
        reason: Option<FinishReason>,
    ) {
        let finish = reason.map(|reason| Finish {
            reason,
            cached_tokens: self.cached_tokens.unwrap_or(0),
            discarded_tokens: self.discarded_tokens,
        });
        self.finished = finish.is_some();
        self.job.send(Ok(Event::Delta(Delta { choice: self.choice, text, tokens, chunk, finish })));
    }

    fn is_rereading(&self) -> bool {
        self.guard.as_ref().is_some_and(Guard::is_rereading)
    }

    fn is_scoring_prompt(&self) -> bool {
        self.echo.is_some() && self.job.request.logprobs.is_some()
    }

    /// Whether the next chunk could have a row past the short factors' range.
    fn needs_long_rope(&self) -> bool {
        let rows = (self.accepted + self.job.chunk_size())
            .min(self.prompt.tokens.len() + self.max_tokens.max(1))
            - 1;
        self.short_rope_len.is_some_and(|limit| rows > limit)
    }
}
