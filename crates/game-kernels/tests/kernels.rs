//! The tuned kernels against the plain ones, on seeded random shapes, under every instruction set at hand.

use candle_core::{Device, Tensor};
use game_core::HeadStats;
use game_kernels::*;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Moves test data in and out of a back end.
trait Host: Ops {
    fn rows(values: &[f32], width: usize) -> Self::Rows;
    fn values(rows: &Self::Rows) -> Vec<f32>;
}

impl Host for Cpu {
    fn rows(values: &[f32], width: usize) -> Self::Rows {
        let mut rows = Self::Rows::default();
        rows.reshape(values.len() / width, width).copy_from_slice(values);
        rows
    }

    fn values(rows: &Self::Rows) -> Vec<f32> {
        rows.values().to_vec()
    }
}

impl Host for Plain {
    fn rows(values: &[f32], width: usize) -> Self::Rows {
        Some(Tensor::from_slice(values, (values.len() / width, width), &Device::Cpu).unwrap())
    }

    fn values(rows: &Self::Rows) -> Vec<f32> {
        rows.as_ref().unwrap().flatten_all().unwrap().to_vec1().unwrap()
    }
}

fn random(rng: &mut impl Rng, len: usize, bound: f32) -> Vec<f32> {
    (0..len).map(|_| rng.random_range(-bound..bound)).collect()
}

fn geometry(rng: &mut impl Rng) -> Geometry {
    let (kv_heads, head_dim) = (rng.random_range(1..4), [8, 16, 24, 64, 80, 96, 128][rng.random_range(0..7)]);
    let rotated = if rng.random_bool(0.3) { head_dim / 4 } else { head_dim / 2 };
    let rope = Rope {
        frequencies: random(rng, rotated, 1.0),
        long_frequencies: Some(random(rng, rotated, 1.0)),
        scale: 1.1,
    };
    let windows = vec![None, Some(rng.random_range(1..50))];
    Geometry { heads: kv_heads * rng.random_range(1..8), kv_heads, head_dim, windows, rope, norm_eps: 1e-5 }
}

/// The largest difference, relative to the largest expected value.
fn error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    assert!(actual.iter().chain(expected).all(|x| x.is_finite()));
    let largest = |values: &mut dyn Iterator<Item = f32>| values.fold(1e-20, |top: f32, x| top.max(x.abs()));
    largest(&mut actual.iter().zip(expected).map(|(a, b)| a - b)) / largest(&mut expected.iter().copied())
}

#[derive(Clone)]
struct Layer {
    weights: Vec<f32>,
    inputs: usize,
    bias: Option<Vec<f32>>,
    gated: bool,
}

impl Layer {
    fn load<H: Host>(&self, ops: &H) -> H::Matrix {
        let read = |first: usize, out: &mut [f32]| {
            out.copy_from_slice(&self.weights[first * self.inputs..][..out.len()]);
            Ok(())
        };
        let rows = self.weights.len() / self.inputs;
        ops.matrix(&Weights {
            rows,
            columns: self.inputs,
            bias: self.bias.clone(),
            gated: self.gated,
            read: &read,
        })
        .unwrap()
    }

    /// Twice the layer's output: once written, once added.
    fn apply<H: Host>(&self, mut ops: H, x: &[f32]) -> Vec<f32> {
        let (matrix, x, mut out) = (self.load(&ops), H::rows(x, self.inputs), H::Rows::default());
        ops.linear(&x, &matrix, &mut out).unwrap();
        ops.add_linear(&x, &matrix, &mut out).unwrap();
        H::values(&out)
    }
}

const PRODUCT_TOLERANCES: [(Precision, f32); 3] =
    [(Precision::F32, 2e-5), (Precision::Bf16, 2e-3), (Precision::Int8, 5e-2)];

fn any_geometry() -> Geometry {
    geometry(&mut ChaCha8Rng::seed_from_u64(0))
}

fn cpu(isa: Isa, precision: Precision) -> Cpu {
    Cpu::new(isa, precision, any_geometry(), 1).unwrap()
}

#[test]
fn products_match_and_do_not_depend_on_the_batch() {
    for seed in 0..40 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let (rows, outputs, gated) =
            (rng.random_range(1..30), rng.random_range(8..400), rng.random_bool(0.4));
        let (inputs, stacked) = (rng.random_range(1..1200), if gated { 2 * outputs } else { outputs });
        let bias = rng.random_bool(0.5).then(|| random(rng, stacked, 1.0));
        let layer = Layer { weights: random(rng, stacked * inputs, 0.2), inputs, bias, gated };
        let x = random(rng, rows * inputs, 2.0);
        let expected = layer.apply(Plain::new(any_geometry()), &x);
        for isa in Isa::available() {
            for (precision, tolerance) in PRODUCT_TOLERANCES {
                let actual = layer.apply(cpu(isa, precision), &x);
                assert!(
                    error(&actual, &expected) < tolerance,
                    "seed {seed}, {isa}, {precision}: {}",
                    error(&actual, &expected)
                );
                let alone = layer.apply(cpu(isa, precision), &x[(rows - 1) * inputs..]);
                assert_eq!(alone, actual[(rows - 1) * outputs..], "seed {seed}, {isa}, {precision}");
            }
        }
    }
}

/// A row times itself makes the largest sums that its norm allows.
#[test]
fn integer_sums_never_overflow() {
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    for inputs in [2, 32, 960, 28_672] {
        let mut weights = Vec::new();
        for period in [1, 2, 3, 8, 16, 32, inputs] {
            for sign in [1.0, -1.0] {
                weights.extend((0..inputs).map(|i| if i % period == 0 { sign } else { 0.0 }));
                weights.extend(
                    (0..inputs)
                        .map(|i| if i % 32 < period { sign * rng.random_range(0.9..1.0) } else { 0.0 }),
                );
            }
        }
        weights.extend(vec![0.0; inputs]);
        let layer = Layer { weights, inputs, bias: None, gated: false };
        let expected = layer.apply(Plain::new(any_geometry()), &layer.weights);
        for isa in Isa::available() {
            for (precision, _) in PRODUCT_TOLERANCES {
                for (actual, expected) in
                    layer.apply(cpu(isa, precision), &layer.weights).iter().zip(&expected)
                {
                    assert!(
                        (actual - expected).abs() <= 0.03 * expected.abs(),
                        "{inputs}, {isa}, {precision}: {actual} for {expected}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_nan_reaches_its_own_row_and_no_other() {
    let layer = Layer { weights: vec![0.5; 40], inputs: 40, bias: None, gated: false };
    for (precision, _) in PRODUCT_TOLERANCES {
        for at in 0..40 {
            let mut x = vec![1.0; 80];
            x[at] = f32::NAN;
            let out = layer.apply(cpu(Isa::best(), precision), &x);
            assert!(out[0].is_nan() && (out[1] - 40.0).abs() < 1.0, "{precision}, {at}: {out:?}");
        }
    }
}

#[test]
fn embeddings_and_norms_match() {
    fn run<H: Host>(mut ops: H, table: &Layer, batch: &Batch, weight: &[f32]) -> Vec<f32> {
        let [mut a, mut b]: [H::Rows; 2] = Default::default();
        ops.embed(&table.load(&ops), batch, &mut a).unwrap();
        ops.rms_norm(&a, &ops.vector(weight.to_vec()).unwrap(), &mut b).unwrap();
        ops.select(&b, &[0, 2, 3], &mut a).unwrap();
        H::values(&a)
    }
    let rng = &mut ChaCha8Rng::seed_from_u64(2);
    let (table, weight) = (
        Layer { weights: random(rng, 50 * 77, 1.0), inputs: 77, bias: None, gated: false },
        random(rng, 77, 2.0),
    );
    let mut batch = Batch::default();
    batch.push(
        Segment { blocks: vec![0], ..Segment::default() },
        [49, 1, 0, 17].map(|token| Row { token, ..Row::default() }),
    );
    let expected = run(Plain::new(any_geometry()), &table, &batch, &weight);
    for (precision, tolerance) in PRODUCT_TOLERANCES {
        assert!(
            error(&run(cpu(Isa::best(), precision), &table, &batch, &weight), &expected) < tolerance / 2.0,
            "{precision}"
        );
    }
}

const BLOCKS: usize = 32;

/// Several steps of several sequences, with scattered blocks, rollbacks, copies and edits.
fn attention_steps<H: Host>(seed: u64, make: impl Fn(Geometry) -> H) -> (Vec<f32>, Vec<f32>) {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let geometry = geometry(rng);
    let (mut ops, heads) = (make(geometry.clone()), geometry.heads);
    let width = (heads + 2 * geometry.kv_heads) * geometry.head_dim;
    let norms = rng
        .random_bool(0.5)
        .then(|| [(); 2].map(|()| ops.vector(random(rng, geometry.head_dim, 2.0)).unwrap()));
    let mut free: Vec<_> = (0..BLOCKS as BlockId).collect();
    free.shuffle(rng);
    let mut segments = [0, 1, rng.random_range(2..60)].map(|context_len| Segment {
        start: 0,
        context_len,
        long_rope: rng.random(),
        blocks: free.split_off(free.len() - 6),
    });

    let (mut outputs, mut stats) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        let mut batch = Batch::default();
        for segment in &mut segments {
            segment.start -= rng.random_range(0..=segment.start.min(5));
            let copy = free.pop().unwrap();
            batch.copies.push((std::mem::replace(&mut segment.blocks[0], copy), copy));
            let edit = rng.random_bool(0.7).then(|| {
                (0..2 * heads)
                    .map(|_| [4.0, 2.0, 2.0, 1.0].map(|bound| rng.random_range(-bound..bound)).into())
                    .collect()
            });
            let count = if rng.random_bool(0.3) { 1 } else { rng.random_range(2..24) };
            segment.start +=
                batch.push(segment.clone(), vec![Row { edit, stats: true, ..Row::default() }; count]).len();
        }
        let rows = batch.rows().len();
        let queries: Vec<_> = (0..rows).filter(|&row| row == 0 || rng.random_bool(0.8)).collect();
        ops.begin(&batch).unwrap();
        for layer in 0..2 {
            let (mut qkv, mut out) = (H::rows(&random(rng, rows * width, 2.0), width), H::Rows::default());
            ops.store(layer, &batch, norms.as_ref(), &mut qkv).unwrap();
            ops.attend(layer, &batch, &queries, &qkv, &mut out).unwrap();
            outputs.extend(H::values(&out));
        }
        let heads = queries.iter().flat_map(|&row| ops.stats(row));
        stats.extend(
            heads.flat_map(|&HeadStats { sink, context, peak, lookback }| [sink, context, peak, lookback]),
        );
    }
    (outputs, stats)
}

#[test]
fn attention_matches_with_its_edits_and_statistics() {
    for seed in 0..30 {
        let expected = attention_steps(seed, Plain::new);
        for isa in Isa::available() {
            for (precision, tolerance) in [(Precision::F32, 1e-5), (Precision::Bf16, 5e-3)] {
                let actual =
                    attention_steps(seed, |geometry| Cpu::new(isa, precision, geometry, BLOCKS).unwrap());
                let errors = [error(&actual.0, &expected.0), error(&actual.1, &expected.1)];
                assert!(
                    errors.iter().all(|&error| error < tolerance),
                    "seed {seed}, {isa}, {precision}: {errors:?}"
                );
            }
        }
    }
}

/// The distribution that a draw stands for, by sorting everything.
fn distribution(logits: &[f32], draw: &Draw) -> Vec<f64> {
    let mut logits: Vec<f64> = logits.iter().map(|&logit| logit.into()).collect();
    for &token in &draw.repeated {
        logits[token as usize] *= f64::from(draw.repetition_penalty).powf(-logits[token as usize].signum());
    }
    draw.bias.iter().for_each(|&(token, bias)| logits[token as usize] += f64::from(bias));
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let weight = |token: usize| ((logits[token] - logits[order[0]]) / f64::from(draw.temperature)).exp();
    let kept = order.iter().copied().filter(|&token| weight(token) >= draw.min_p.into());
    let kept: Vec<_> = kept.take(if draw.top_k > 0 { draw.top_k } else { usize::MAX }).collect();
    let nucleus = f64::from(draw.top_p) * kept.iter().map(|&token| weight(token)).sum::<f64>();
    let (mut weights, mut mass) = (vec![0.0; logits.len()], 0.0);
    for token in kept {
        weights[token] = weight(token);
        mass += weight(token);
        if mass >= nucleus {
            break;
        }
    }
    weights.into_iter().map(|weight| weight / mass).collect()
}

#[test]
fn draws_follow_their_distribution() {
    const DRAWS: usize = 2000;
    for seed in 0..30 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let logits = random(rng, 700, 8.0);
        let draw = Draw {
            repeated: (0..300).collect(),
            repetition_penalty: rng.random_range(0.9..1.3),
            bias: vec![(5, 6.0), (5, 1.0), (6, f32::NEG_INFINITY)],
            temperature: rng.random_range(0.1..2.0),
            min_p: [0.0, 0.1][rng.random_range(0..2)],
            top_k: [0, 0, 1, 7, 5000][rng.random_range(0..5)],
            top_p: [1.0, 1.0, 0.0, 0.5, 0.95][rng.random_range(0..5)],
            uniform: 0.0,
        };
        // Evenly spaced numbers leave no sampling noise.
        let mut counts = vec![0.0; logits.len()];
        let (mut ops, rows) = (cpu(Isa::best(), Precision::F32), Cpu::rows(&logits, logits.len()));
        for i in 0..DRAWS {
            let pick = Pick {
                target: Target::Draw(Draw { uniform: (i as f64 + 0.5) / DRAWS as f64, ..draw.clone() }),
                logprobs: None,
            };
            counts[ops.pick(&rows, &[&pick]).unwrap()[0].token.unwrap() as usize] += 1.0;
        }
        for (count, share) in counts.into_iter().zip(distribution(&logits, &draw)) {
            assert!(
                (count - share * DRAWS as f64).abs() < 1.01 && (share > 0.0 || count == 0.0),
                "seed {seed}: {count} draws for {share}"
            );
        }
    }
}

#[test]
fn greedy_takes_the_lowest_id_of_a_tie_and_logprobs_ignore_the_bias() {
    let logits = [1.0, 4.0, 4.0, 1.0].map(f32::ln);
    let pick =
        Pick { target: Target::Draw(Draw { bias: vec![(0, 0.5)], ..Draw::default() }), logprobs: Some(3) };
    let picked = cpu(Isa::best(), Precision::F32).pick(&Cpu::rows(&logits, 4), &[&pick]).unwrap().remove(0);
    let Logprobs { chosen, top } = picked.logprobs.unwrap();
    assert_eq!((picked.token, top.iter().map(|entry| entry.0).collect()), (Some(1), vec![1, 2, 0]));
    assert!(error(&[chosen, top[2].1], &[0.4, 0.1].map(f32::ln)) < 1e-6);
}
