//! Seeded work for any back end, so that its results can be compared with [`Plain`]'s. The tests use it,
//! and so does the CUDA back end's start-up check.

use candle_core::{Device, Tensor};
use game_core::HeadStats;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{
    BLOCK_SIZE, Batch, BlockId, Cpu, Draw, Geometry, Ops, Pick, Plain, Probe, Result, Rope, Row, Segment,
    Target, Weights,
};

/// Moves data in and out of a back end.
pub trait Host: Ops {
    fn rows(&mut self, values: &[f32], width: usize) -> Result<Self::Rows>;

    /// Rows that a product can take.
    fn inputs(&mut self, values: &[f32], width: usize) -> Result<Self::Rows> {
        self.rows(values, width)
    }

    fn values(&mut self, rows: &Self::Rows) -> Result<Vec<f32>>;
}

impl Host for Cpu {
    fn rows(&mut self, values: &[f32], width: usize) -> Result<Self::Rows> {
        let mut rows = Self::Rows::default();
        rows.reshape(values.len() / width, width).copy_from_slice(values);
        Ok(rows)
    }

    fn values(&mut self, rows: &Self::Rows) -> Result<Vec<f32>> {
        Ok(rows.values().to_vec())
    }
}

impl Host for Plain {
    fn rows(&mut self, values: &[f32], width: usize) -> Result<Self::Rows> {
        Ok(Some(Tensor::from_slice(values, (values.len() / width, width), &Device::Cpu)?))
    }

    fn values(&mut self, rows: &Self::Rows) -> Result<Vec<f32>> {
        Ok(rows.as_ref().expect("the rows were written").flatten_all()?.to_vec1()?)
    }
}

pub fn random(rng: &mut impl Rng, len: usize, bound: f32) -> Vec<f32> {
    (0..len).map(|_| rng.random_range(-bound..bound)).collect()
}

/// Two layers, the second with a window.
pub fn geometry(rng: &mut impl Rng, head_dim: usize, kv_heads: usize, group: usize) -> Geometry {
    let rotated = if rng.random_bool(0.3) { head_dim.div_ceil(4) } else { head_dim / 2 };
    let rope = Rope {
        frequencies: random(rng, rotated, 1.0),
        long_frequencies: Some(random(rng, rotated, 1.0)),
        scale: 1.1,
    };
    let windows = vec![None, Some(rng.random_range(1..50))];
    Geometry { heads: kv_heads * group, kv_heads, head_dim, windows, rope, norm_eps: 1e-5 }
}

pub fn random_geometry(seed: u64) -> Geometry {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let (kv_heads, group) = (rng.random_range(1..4), rng.random_range(1..8));
    geometry(rng, [8, 16, 24, 64, 80, 96, 128][seed as usize % 7], kv_heads, group)
}

/// The largest difference, relative to the largest expected value. It is infinite if a value is not finite.
pub fn error(actual: &[f32], expected: &[f32]) -> f32 {
    if actual.len() != expected.len() || !actual.iter().chain(expected).all(|x| x.is_finite()) {
        return f32::INFINITY;
    }
    let largest = |values: &mut dyn Iterator<Item = f32>| values.fold(1e-20, |top: f32, x| top.max(x.abs()));
    largest(&mut actual.iter().zip(expected).map(|(a, b)| a - b)) / largest(&mut expected.iter().copied())
}

#[derive(Clone)]
pub struct Layer {
    pub weights: Vec<f32>,
    pub inputs: usize,
    pub bias: Option<Vec<f32>>,
    pub gated: bool,
}

impl Layer {
    pub fn random(rng: &mut impl Rng, inputs: usize, outputs: usize, bias: bool, gated: bool) -> Self {
        let stacked = if gated { 2 * outputs } else { outputs };
        let bias = bias.then(|| random(rng, stacked, 1.0));
        Self { weights: random(rng, stacked * inputs, 0.2), inputs, bias, gated }
    }

    fn load<O: Ops>(&self, ops: &O) -> Result<O::Matrix> {
        let read = |first: usize, out: &mut [f32]| {
            out.copy_from_slice(&self.weights[first * self.inputs..][..out.len()]);
            Ok(())
        };
        let (rows, columns) = (self.weights.len() / self.inputs, self.inputs);
        ops.matrix(&Weights { rows, columns, bias: self.bias.clone(), gated: self.gated, read: &read })
    }

    /// The layer's output for each of `steps`, joined. With no gate it is doubled: once written, once added.
    pub fn apply<H: Host>(&self, ops: &mut H, steps: &[&[f32]]) -> Result<Vec<f32>> {
        let (matrix, mut values) = (self.load(ops)?, Vec::new());
        for x in steps {
            ops.begin(&batch([Row::default()]))?;
            let (x, mut out) = (ops.inputs(x, self.inputs)?, H::Rows::default());
            ops.linear(&x, &matrix, &mut out)?;
            if !self.gated {
                ops.add_linear(&x, &matrix, &mut out)?;
            }
            values.extend(ops.values(&out)?);
        }
        Ok(values)
    }
}

fn batch(rows: impl IntoIterator<Item = Row>) -> Batch {
    let mut batch = Batch::default();
    batch.push(Segment { blocks: vec![0], ..Segment::default() }, rows);
    batch
}

/// Embeds five tokens, and gives the norms of three, and then the two rows that were watched.
pub fn embeddings<H: Host>(ops: &mut H, seed: u64, width: usize) -> Result<Vec<f32>> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let table = Layer { weights: random(rng, 50 * width, 1.0), inputs: width, bias: None, gated: false };
    let (table, weight) = (table.load(ops)?, ops.vector(random(rng, width, 2.0))?);
    let batch =
        batch([49, 1, 0, 17, 8].map(|token| Row { token, stats: matches!(token, 1 | 17), ..Row::default() }));
    let [mut a, mut b]: [H::Rows; 2] = Default::default();
    ops.begin(&batch)?;
    ops.embed(&table, &batch, &mut a)?;
    ops.watch(&batch, &a)?;
    ops.select(&a, &[0, 2, 3], &mut b)?;
    ops.rms_norm(&b, &weight, &mut a)?;
    Ok([&ops.values(&a)?, ops.hidden(1), ops.hidden(3)].concat())
}

/// Several steps of three sequences, with scattered blocks, rollbacks, copies and edits.
#[derive(Clone, Copy)]
pub struct Steps {
    pub seed: u64,
    /// Rows that the last sequence starts with. They have no edit and no statistics, as in a prefill.
    pub prompt: usize,
    /// Steps with any number of rows, which come next.
    pub mixed: usize,
    /// Steps with one row of each sequence, which come last.
    pub decodes: usize,
}

impl Steps {
    const MAX_ROWS: usize = 24;

    fn table_len(&self) -> usize {
        (self.prompt + self.mixed * Self::MAX_ROWS + self.decodes).div_ceil(BLOCK_SIZE)
    }

    /// The size of the cache that they need.
    pub fn blocks(&self) -> usize {
        3 * (self.table_len() + self.mixed + self.decodes)
    }

    /// Attention's outputs, and its statistics with the masses that were probed.
    pub fn run<H: Host>(&self, ops: &mut H, geometry: &Geometry) -> Result<[Vec<f32>; 2]> {
        let rng = &mut ChaCha8Rng::seed_from_u64(self.seed);
        let width = (geometry.heads + 2 * geometry.kv_heads) * geometry.head_dim;
        let mut norm = || ops.vector(random(rng, geometry.head_dim, 2.0));
        let norms = Some([norm()?, norm()?]).filter(|_| self.seed.is_multiple_of(2));
        let mut free: Vec<_> = (0..self.blocks() as BlockId).collect();
        free.shuffle(rng);
        let context_len = rng.random_range(self.prompt / 2 + 2..self.prompt + 20);
        let mut segments = [0, 1, context_len].map(|context_len| Segment {
            start: 0,
            context_len,
            long_rope: rng.random(),
            blocks: free.split_off(free.len() - self.table_len()),
            probe: (context_len > 0).then(|| {
                let heads =
                    (0..geometry.layers() * geometry.heads).filter(|&head| head == 1 || rng.random_bool(0.2));
                let heads = heads.collect();
                // The first half is one span, so that some are longer than a warp.
                let is_edge = |&key: &usize| {
                    key == 1 || key == context_len || (key > context_len / 2 && rng.random_bool(0.2))
                };
                Probe { heads, edges: (1..=context_len).filter(is_edge).collect() }.into()
            }),
        });

        let (mut outputs, mut stats) = (Vec::new(), Vec::new());
        for step in 0..self.mixed + self.decodes {
            let (mut batch, mixed) = (Batch::default(), step < self.mixed);
            for (index, segment) in segments.iter_mut().enumerate() {
                segment.start -= rng.random_range(0..=segment.start.min(5));
                let copy = free.pop().expect("there is a block for each copy");
                batch.copies.push((std::mem::replace(&mut segment.blocks[0], copy), copy));
                let mut rows = vec![Row::default(); if (step, index) == (0, 2) { self.prompt } else { 0 }];
                let count =
                    if mixed && rng.random_bool(0.7) { rng.random_range(2..Self::MAX_ROWS) } else { 1 };
                let mut head = || [4.0, 2.0, 2.0, 1.0].map(|bound| rng.random_range(-bound..bound)).into();
                let edit = Some((0..geometry.layers() * geometry.heads).map(|_| head()).collect());
                let (edited, scored) = (rng.random_bool(0.7), !mixed || rng.random_bool(0.8));
                rows.extend(vec![
                    Row { edit: edit.filter(|_| edited), stats: scored, ..Row::default() };
                    count
                ]);
                segment.start += batch.push(segment.clone(), rows).len();
            }
            let rows = batch.rows().len();
            let queries: Vec<_> =
                (0..rows).filter(|&row| row == 0 || !mixed || rng.random_bool(0.8)).collect();
            ops.begin(&batch)?;
            for layer in 0..geometry.layers() {
                let (mut qkv, mut out) =
                    (ops.rows(&random(rng, rows * width, 2.0), width)?, H::Rows::default());
                ops.store(layer, &batch, norms.as_ref(), &mut qkv)?;
                ops.attend(layer, &batch, &queries, &qkv, &mut out)?;
                outputs.extend(ops.values(&out)?);
            }
            let heads =
                queries.iter().filter(|&&row| batch.rows()[row].stats).flat_map(|&row| ops.stats(row));
            stats
                .extend(heads.flat_map(|&HeadStats { sink, context, peak, lookback }| {
                    [sink, context, peak, lookback]
                }));
            stats.extend(queries.iter().flat_map(|&row| &ops.masses()[batch.masses(row)]));
        }
        Ok([outputs, stats])
    }
}

/// Picks of every kind. Gives the tokens, chosen and listed, and the log-probabilities. The second row has a NaN.
pub fn picks<H: Host>(
    ops: &mut H,
    seed: u64,
    rows: usize,
    vocab: usize,
) -> Result<(Vec<Option<u32>>, Vec<f32>)> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    // A few tokens lead, as in a model's logits, so that rounding seldom decides a draw. Many tie.
    let mut logits: Vec<_> =
        (0..rows * vocab).map(|_| (-16.0 * rng.random_range(1e-9..1f32).ln()).round() / 8.0 - 3.0).collect();
    logits[vocab + vocab / 2] = f32::NAN;
    let mut pick = |row: usize| {
        let token = rng.random_range(0..vocab as u32);
        // A number this near 1 draws the last token that a cut keeps.
        let (last, any) = (1.0 - 1e-6, rng.random());
        let kinds = [
            (0.0, 0, 1.0, any),
            (0.0, 1, 0.0, any),
            (0.0, 3, 1.0, last),
            (0.0, 0, 0.83, last),
            (0.05, 2 * vocab, 1.0, last),
            (0.0, vocab / 2, 0.97, any),
            (0.05, 0, 1.0, any),
        ];
        let (min_p, top_k, top_p, uniform) = kinds[row % kinds.len()];
        let temperature = if row.is_multiple_of(4) { 0.0 } else { rng.random_range(0.5..1.5) };
        let mut draw = Draw { temperature, min_p, top_k, top_p, uniform, ..Draw::default() };
        if rng.random_bool(0.5) {
            draw.repeated = (0..vocab as u32).step_by(3).collect();
            draw.repetition_penalty = rng.random_range(0.9..1.3);
            draw.bias = vec![(token, 6.0), (token, 5.0), ((token + 1) % vocab as u32, f32::NEG_INFINITY)];
        }
        let target = if row % 8 == 7 { Target::Given(token) } else { Target::Draw(draw) };
        Pick { target, logprobs: [None, Some(0), Some(5)][row % 3] }
    };
    let picks: Vec<_> = (0..rows).map(&mut pick).collect();
    let logits = ops.rows(&logits, vocab)?;
    let (mut tokens, mut values) = (Vec::new(), Vec::new());
    for picked in ops.pick(&logits, &picks.iter().collect::<Vec<_>>())? {
        tokens.push(picked.token);
        if let Some(logprobs) = picked.logprobs {
            tokens.extend(logprobs.top.iter().map(|entry| Some(entry.0)));
            values.extend(logprobs.top.iter().map(|entry| entry.1).chain([logprobs.chosen]));
        }
    }
    Ok((tokens, values))
}
