//! What a step's results mean: tokens, the guard's decisions, and events for the client.

use game_core::{Next, OnFlag, Plan, Reading, Verdict, neighbourhoods, sigmoid};
use game_kernels::{Picked, Row};

use super::Sequence;
use crate::blocks::Blocks;
use crate::pass::Pass;
use crate::{Chunk, Delta, Echo, Error, Event, Finish, FinishReason, Token, Try};

/// What the model made of one row.
pub struct Outcome<'a> {
    pub row: &'a Row,
    pub picked: Option<Picked>,
    pub reading: Reading,
    pub masses: &'a [f32],
}

impl Sequence {
    /// Takes the results of pass `index`'s rows, up to the first that no longer applies, and returns
    /// how many it took. Early passes must come before the active one, which may end the chunk.
    pub fn advance<'a>(
        &mut self,
        index: usize,
        results: impl Iterator<Item = Outcome<'a>>,
        blocks: &mut Blocks,
    ) -> usize {
        let (was_prefilling, mut taken) = (self.is_prefilling(), 0);
        for Outcome { row, picked, reading, masses } in results {
            let pass = &mut self.passes[index];
            if self.finished || row.token != pass.tokens[pass.cached] {
                break;
            }
            pass.cached += 1;
            taken += 1;
            match picked {
                Some(Picked { token: None, .. }) => {
                    self.fail(Error::Failed("the model's logits are not finite".into()))
                }
                picked if pass.cached < self.accepted => {
                    let logprobs = picked.and_then(|picked| picked.logprobs);
                    self.echo.iter_mut().zip(logprobs).for_each(|(scored, logprobs)| scored.push(logprobs));
                }
                picked => {
                    if !self.take(index, picked, reading, masses, blocks) {
                        break;
                    }
                }
            }
        }
        if was_prefilling {
            self.publish(blocks);
        }
        taken
    }

    /// Takes a row that predicts output, and says whether the rows after it still apply.
    fn take(
        &mut self,
        index: usize,
        picked: Option<Picked>,
        mut reading: Reading,
        masses: &[f32],
        blocks: &mut Blocks,
    ) -> bool {
        self.send_echo();
        if self.choice.max_tokens == 0 {
            self.deliver(Pass::default(), None, Some(FinishReason::Length));
            return false;
        }
        let pass = &mut self.passes[index];
        if let Some(Picked { token: Some(token), logprobs }) = picked {
            reading.logprob = logprobs.as_ref().map_or(0.0, |logprobs| logprobs.chosen);
            if pass.reread_end.is_none() {
                pass.push(&self.choice, token, logprobs);
                pass.add_masses(masses);
            }
        }
        if self.guard.is_none() {
            return self.accept(0, None, blocks);
        }
        pass.unobserved.push_back((pass.tokens[pass.cached], reading));
        if index > self.active {
            return pass.room(&self.choice) > 0;
        }

        // The guard's next pass may have run early, in part or whole.
        while let Some(guard) = &mut self.guard
            && let pass = &mut self.passes[self.active]
            && let Some((token, reading)) = pass.unobserved.pop_front()
        {
            match guard.observe(token, reading, pass.finish.is_some() && pass.unobserved.is_empty()) {
                Next::Continue => {}
                Next::Retry(plan) => self.begin_pass(Some(plan), blocks),
                Next::Reread => self.begin_pass(None, blocks),
                Next::Accept(verdict) => {
                    let at_first_try = self.active == 0;
                    return self.keep(verdict, blocks) && at_first_try;
                }
            }
        }
        self.active == index
    }

    /// Moves on to a retry under `plan`, or with none to a re-read.
    fn begin_pass(&mut self, plan: Option<Plan>, blocks: &mut Blocks) {
        self.active += 1;
        let best = self.leader().plan.attempt;
        for loser in self.passes[..self.active].iter_mut().filter(|pass| pass.plan.attempt != best) {
            blocks.truncate(&mut loser.table, 0);
        }
        let Pass { table, cached, .. } = &mut self.passes[best];
        blocks.truncate(table, *cached);
        if plan.is_some() && self.passes.get(self.active).map(|early| &early.plan) == plan.as_ref() {
            return;
        }
        self.drop_passes(self.active, blocks);
        let reread = plan.is_none().then(|| self.passes[best].tokens.clone());
        self.add_pass(plan.unwrap_or_default(), blocks);
        if let Some(tokens) = reread {
            let pass = &mut self.passes[self.active];
            (pass.reread_end, pass.tokens) = (Some(tokens.len() - 1), tokens);
        }
    }

    /// Settles the chunk on the guard's verdict, and says whether the sequence goes on from its rows.
    fn keep(&mut self, verdict: Verdict, blocks: &mut Blocks) -> bool {
        let Verdict { score, flagged, raw_scores, kept, answer_logit, features } = verdict;
        let attempts = &self.passes[..raw_scores.len()];
        let tries = attempts.iter().zip(raw_scores).map(|(pass, raw_score)| Try {
            text: pass.text.clone(),
            raw_score,
            kept: pass.plan.attempt == kept,
        });
        let job = &self.choice.job;
        let chunk = Chunk {
            index: self.chunks,
            score,
            flagged,
            attempts: attempts.len(),
            tries: job.request.trace.then(|| tries.collect()),
            features: job.request.features.then_some(features),
            sources: self
                .choice
                .sources
                .as_ref()
                .map(|sources| sources.rank(&attempts[kept].masses, job.request.features)),
        };
        self.chunks += 1;
        self.chunks_retried += usize::from(attempts.len() > 1);

        let withheld =
            flagged && job.guard.as_ref().is_some_and(|(_, settings)| settings.on_flag == OnFlag::Stop);
        let discarded = attempts.iter().filter(|pass| withheld || pass.plan.attempt != kept);
        self.discarded_tokens += discarded.map(|pass| pass.output.len()).sum::<usize>();
        if withheld {
            // The guard has forgotten which attempt led, and `evict` looks for the settled rows in the first.
            self.passes.swap(0, kept);
            self.deliver(Pass::default(), None, Some(FinishReason::ContentFilter));
            return false;
        }
        let tokens = attempts[kept].output.len() as f32;
        self.answer_logits = self.answer_logits.zip(answer_logit).map(|(sum, logit)| sum + logit * tokens);
        self.accept(kept, Some(chunk), blocks)
    }

    fn accept(&mut self, index: usize, chunk: Option<Chunk>, blocks: &mut Blocks) -> bool {
        let mut kept = self.passes.swap_remove(index);
        self.drop_passes(0, blocks);
        self.edits.extend(kept.plan.edit.take().map(|edit| (self.accepted - 1..kept.cached, edit)));
        (self.accepted, self.suspect) = (kept.tokens.len(), false);
        self.detokenizer = std::mem::take(&mut kept.detokenizer);
        let (tokens, table) = (std::mem::take(&mut kept.tokens), std::mem::take(&mut kept.table));
        self.begin_chunk(Pass { tokens, table, cached: kept.cached, ..Pass::default() });
        let finish = kept.finish;
        self.deliver(kept, chunk, finish);

        // As in transformers, outgrowing LongRoPE's short factors recomputes the whole cache.
        if !self.finished && self.needs_long_rope() != self.long_rope {
            self.evict(blocks);
            self.long_rope = true;
            return false;
        }
        !self.finished
    }

    fn send_echo(&mut self) {
        let (Some(scored), Some((text, offsets))) = (self.echo.take(), &self.choice.prompt.echo) else {
            return;
        };
        let mut logprobs = [None].into_iter().chain(scored.into_iter().map(Some));
        let tokens = self.choice.prompt.tokens.iter().zip(offsets).map(|(&id, &offset)| Token {
            id,
            offset,
            logprob: logprobs.next().flatten(),
        });
        self.choice.job.send(Ok(Event::Echo(Echo {
            choice: self.choice.index,
            text: text.clone(),
            tokens: tokens.collect(),
        })));
    }

    fn deliver(&mut self, pass: Pass, chunk: Option<Chunk>, reason: Option<FinishReason>) {
        let tokens = self.accepted - self.choice.prompt.tokens.len();
        let logits = self.answer_logits.filter(|_| self.guard.is_some() && tokens > 0);
        let finish = reason.map(|reason| Finish {
            reason,
            cached_tokens: self.cached_tokens.unwrap_or(0),
            discarded_tokens: self.discarded_tokens,
            score: logits.map(|sum| sigmoid(sum / tokens as f32)),
        });
        self.finished = finish.is_some();
        let job = &self.choice.job;
        self.held.push(Delta {
            choice: self.choice.index,
            text: pass.text,
            tokens: pass.output,
            chunk,
            finish,
        });
        if let (Some(detector), Some((_, settings))) = (&job.neighbours, &job.guard) {
            if !self.finished {
                return;
            }
            let mut chunks: Vec<_> = self.held.iter_mut().flat_map(|delta| &mut delta.chunk).collect();
            let found = neighbourhoods(chunks.iter().map(|chunk| chunk.score));
            for (chunk, neighbourhood) in chunks.iter_mut().zip(found) {
                chunk.score = sigmoid(detector.logit(&neighbourhood));
                chunk.flagged = chunk.score < settings.flag_below;
            }
        }
        self.held.drain(..).for_each(|delta| job.send(Ok(Event::Delta(delta))));
    }
}
