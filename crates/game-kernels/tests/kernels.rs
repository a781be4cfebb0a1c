//! The tuned kernels against the plain ones, on seeded random shapes, under every instruction set at hand.

use game_kernels::trial::{self, Host, Layer, Steps, error, random, random_geometry};
use game_kernels::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const PRODUCT_TOLERANCES: [(Precision, f32); 3] =
    [(Precision::F32, 2e-5), (Precision::Bf16, 2e-3), (Precision::Int8, 5e-2)];

fn plain() -> Plain {
    Plain::new(random_geometry(0))
}

fn cpu(isa: Isa, precision: Precision) -> Cpu {
    Cpu::new(isa, precision, random_geometry(0), 1).unwrap()
}

fn apply(layer: &Layer, mut ops: impl Host, x: &[f32]) -> Vec<f32> {
    layer.apply(&mut ops, &[x]).unwrap()
}

#[test]
fn products_match_and_do_not_depend_on_the_batch() {
    for seed in 0..40 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let (rows, outputs, gated) =
            (rng.random_range(1..30), rng.random_range(8..400), rng.random_bool(0.4));
        let (inputs, bias) = (rng.random_range(1..1200), rng.random());
        let layer = Layer::random(rng, inputs, outputs, bias, gated);
        let x = random(rng, rows * inputs, 2.0);
        let expected = apply(&layer, plain(), &x);
        for isa in Isa::available() {
            for (precision, tolerance) in PRODUCT_TOLERANCES {
                let actual = apply(&layer, cpu(isa, precision), &x);
                assert!(
                    error(&actual, &expected) < tolerance,
                    "seed {seed}, {isa}, {precision}: {}",
                    error(&actual, &expected)
                );
                let alone = apply(&layer, cpu(isa, precision), &x[(rows - 1) * inputs..]);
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
        let expected = apply(&layer, plain(), &layer.weights);
        for isa in Isa::available() {
            for (precision, _) in PRODUCT_TOLERANCES {
                for (actual, expected) in
                    apply(&layer, cpu(isa, precision), &layer.weights).iter().zip(&expected)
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
            let out = apply(&layer, cpu(Isa::best(), precision), &x);
            assert!(out[0].is_nan() && (out[1] - 40.0).abs() < 1.0, "{precision}, {at}: {out:?}");
        }
    }
}

#[test]
fn embeddings_and_norms_match() {
    let expected = trial::embeddings(&mut plain(), 2, 77).unwrap();
    for (precision, tolerance) in PRODUCT_TOLERANCES {
        let actual = trial::embeddings(&mut cpu(Isa::best(), precision), 2, 77).unwrap();
        assert!(error(&actual, &expected) < tolerance / 2.0, "{precision}");
    }
}

#[test]
fn attention_matches_with_its_edits_and_statistics() {
    for seed in 0..30 {
        let (geometry, steps) = (random_geometry(seed), Steps { seed, prompt: 40, mixed: 4, decodes: 1 });
        let expected = steps.run(&mut Plain::new(geometry.clone()), &geometry).unwrap();
        for isa in Isa::available() {
            for (precision, tolerance) in [(Precision::F32, 1e-5), (Precision::Bf16, 5e-3)] {
                let mut ops = Cpu::new(isa, precision, geometry.clone(), steps.blocks()).unwrap();
                let actual = steps.run(&mut ops, &geometry).unwrap();
                let errors = [0, 1].map(|part| error(&actual[part], &expected[part]));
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
        let mut ops = cpu(Isa::best(), Precision::F32);
        let rows = ops.rows(&logits, logits.len()).unwrap();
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
    let mut ops = cpu(Isa::best(), Precision::F32);
    let rows = ops.rows(&logits, 4).unwrap();
    let picked = ops.pick(&rows, &[&pick]).unwrap().remove(0);
    let Logprobs { chosen, top } = picked.logprobs.unwrap();
    assert_eq!((picked.token, top.iter().map(|entry| entry.0).collect()), (Some(1), vec![1, 2, 0]));
    assert!(error(&[chosen, top[2].1], &[0.4, 0.1].map(f32::ln)) < 1e-6);
}
