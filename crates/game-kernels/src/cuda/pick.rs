//! Picks as `cuda/pick.cuh` reads them, and its results.

use std::collections::BTreeMap;

use bytemuck::{Pod, Zeroable};

use super::kernel::NONE;
use super::queue::Queue;
use crate::{Logprobs, Pick, Picked, Target};

/// The kernel's sums of weights overflow beyond this.
const MAX_VOCAB: usize = 1 << 23;

/// Fields with no comment are those of [`Draw`](crate::Draw). A list is an offset in the pool, and a length.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Record {
    uniform: f64,
    /// Where its entries start, or `NONE` for padding.
    out: i32,
    /// The token, or `NONE` to draw one.
    given: i32,
    /// How many of the likeliest tokens to list, or `NONE` for no log-probabilities.
    logprobs: i32,
    repeated: i32,
    repeated_len: i32,
    /// Each token appears once.
    bias: i32,
    bias_len: i32,
    top_k: i32,
    repetition_penalty: f32,
    /// Infinite is greedy.
    inverse_temperature: f32,
    min_p: f32,
    top_p: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Entry {
    token: i32,
    value: f32,
}

impl Entry {
    pub fn index(token: u32, vocab: usize) -> i32 {
        assert!((token as usize) < vocab, "no such token");
        token as i32
    }

    pub fn new(token: u32, vocab: usize, value: f32) -> Self {
        Self { token: Self::index(token, vocab), value }
    }
}

impl Record {
    pub fn padding() -> Self {
        Self { out: NONE, given: NONE, logprobs: NONE, ..Self::zeroed() }
    }

    /// Adds the pick's lists to the pool.
    pub fn new(queue: &mut Queue, pick: &Pick, vocab: usize, out: usize) -> Self {
        assert!(vocab <= MAX_VOCAB);
        let checked = |token| Entry::index(token, vocab);
        let logprobs = pick.logprobs.map_or(NONE, |count| count.min(vocab) as i32);
        let record = Self { out: out as i32, logprobs, ..Self::padding() };
        let draw = match &pick.target {
            Target::Given(token) => return Self { given: checked(*token), ..record },
            Target::Draw(draw) => draw,
        };
        let repeated: Vec<_> = draw.repeated.iter().copied().map(checked).collect();
        let mut sums = BTreeMap::new();
        draw.bias.iter().for_each(|&(token, bias)| *sums.entry(checked(token)).or_default() += bias);
        let bias: Vec<_> = sums.into_iter().map(|(token, value)| Entry { token, value }).collect();
        Self {
            uniform: draw.uniform,
            repeated: queue.pool(&repeated),
            repeated_len: repeated.len() as i32,
            bias: queue.pool(&bias),
            bias_len: bias.len() as i32,
            top_k: draw.top_k.min(vocab) as i32,
            repetition_penalty: draw.repetition_penalty,
            inverse_temperature: draw.temperature.recip().abs(),
            min_p: draw.min_p,
            top_p: draw.top_p,
            ..record
        }
    }

    pub fn entries(&self) -> usize {
        1 + self.logprobs.max(0) as usize
    }

    /// `entries` are those of all rows.
    pub fn picked(&self, entries: &[Entry]) -> Picked {
        let (chosen, top) = (entries[self.out as usize], &entries[self.out as usize..][1..self.entries()]);
        let token = u32::try_from(chosen.token).ok();
        let logprobs = (token.is_some() && self.logprobs != NONE).then(|| Logprobs {
            chosen: chosen.value,
            top: top.iter().map(|entry| (entry.token as u32, entry.value)).collect(),
        });
        Picked { token, logprobs }
    }
}
