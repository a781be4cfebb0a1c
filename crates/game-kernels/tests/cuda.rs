//! The CUDA kernels against the plain ones, on seeded random shapes. They run on whichever driver is
//! loaded: a card's, or the emulator's.

use std::sync::Arc;

use game_core::{Edit, HeadEdit};
use game_kernels::trial::{self, Host, Layer, Steps, error, random, random_geometry};
use game_kernels::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const PRECISIONS: [Precision; 2] = [Precision::Bf16, Precision::F16];

fn gpu() -> Arc<Gpu> {
    Gpu::open().expect("these tests need a GPU, or scripts/test-cuda's emulator")
}

/// Its buffers start empty, so that they have to grow.
fn cuda(gpu: &Arc<Gpu>, precision: Precision, geometry: &Geometry, blocks: usize) -> Cuda {
    Cuda::new(gpu, precision, geometry.clone(), blocks, Workspace::default()).unwrap()
}

fn assert_close(what: &str, precision: Precision, actual: &[f32], expected: &[f32]) {
    let error = error(actual, expected);
    println!("{what}, {precision}: {error:.1e}");
    assert!(error < Cuda::tolerance(precision), "{what}, {precision}: {error}");
}

fn compare_steps(gpu: &Arc<Gpu>, precision: Precision, geometry: &Geometry, steps: Steps) {
    let expected = steps.run(&mut Plain::new(geometry.clone()), geometry).unwrap();
    let actual = steps.run(&mut cuda(gpu, precision, geometry, steps.blocks()), geometry).unwrap();
    for (part, name) in ["outputs", "statistics"].into_iter().enumerate() {
        let what = format!("seed {}, head size {}, {name}", steps.seed, geometry.head_dim);
        assert_close(&what, precision, &actual[part], &expected[part]);
    }
}

#[test]
fn products_embeddings_and_norms_match() {
    let (gpu, geometry) = (gpu(), random_geometry(0));
    for seed in 0..16 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let precision = PRECISIONS[seed as usize % 2];
        let (cuda, plain) = (&mut cuda(&gpu, precision, &geometry, 1), &mut Plain::new(geometry.clone()));
        let (inputs, outputs, bias) = (rng.random_range(1..600), rng.random_range(1..400), rng.random());
        let layer = Layer::random(rng, inputs, outputs, bias, seed % 4 >= 2);
        let x = [1, 3, 4, 3, rng.random_range(5..40)].map(|rows| random(rng, rows * inputs, 2.0));
        let steps = x.each_ref().map(Vec::as_slice);
        let (actual, expected) = (layer.apply(cuda, &steps).unwrap(), layer.apply(plain, &steps).unwrap());
        assert_close(&format!("seed {seed}, products"), precision, &actual, &expected);

        let width = rng.random_range(1..6000);
        let actual = trial::embeddings(cuda, seed, width).unwrap();
        assert_close(
            &format!("seed {seed}, norms"),
            precision,
            &actual,
            &trial::embeddings(plain, seed, width).unwrap(),
        );
    }
}

#[test]
fn weights_that_are_uploaded_in_pieces_arrive_whole() {
    let (rng, geometry) = (&mut ChaCha8Rng::seed_from_u64(0), random_geometry(0));
    let (layer, x) = (Layer::random(rng, 1000, 17_500, false, false), random(rng, 1000, 2.0));
    let actual = layer.apply(&mut cuda(&gpu(), Precision::F16, &geometry, 1), &[&x]).unwrap();
    assert_close("product", Precision::F16, &actual, &layer.apply(&mut Plain::new(geometry), &[&x]).unwrap());
}

#[test]
fn attention_matches_with_its_edits_and_statistics() {
    let gpu = gpu();
    // Seven head sizes and two formats, so each pair comes twice.
    for seed in 0..28 {
        let steps = Steps { seed, prompt: 7 * seed as usize, mixed: 3, decodes: 2 };
        compare_steps(&gpu, PRECISIONS[seed as usize / 14], &random_geometry(seed), steps);
    }
}

#[test]
fn attention_matches_at_the_most_splits_and_the_widest_groups() {
    let (gpu, rng) = (gpu(), &mut ChaCha8Rng::seed_from_u64(0));
    for (seed, prompt, group) in [(0, 960, 1), (1, 1500, 1), (2, 40, 19), (3, 30, 71)] {
        let steps = Steps { seed, prompt, mixed: 1, decodes: 2 };
        compare_steps(&gpu, Precision::F16, &trial::geometry(rng, 64, 1, group), steps);
    }
}

/// One step of one sequence, whose rows all have `edit`. Gives the last row's output and statistics.
fn step<H: Host>(
    ops: &mut H,
    geometry: &Geometry,
    start: usize,
    qkv: &[f32],
    edit: Option<Edit>,
) -> Vec<f32> {
    let width = (geometry.heads + 2 * geometry.kv_heads) * geometry.head_dim;
    let (mut batch, rows) = (Batch::default(), qkv.len() / width);
    let segment = Segment { start, context_len: 70, blocks: (0..8).rev().collect(), ..Segment::default() };
    batch.push(segment, vec![Row { edit, stats: true, ..Row::default() }; rows]);
    ops.begin(&batch).unwrap();
    let mut out = H::Rows::default();
    for layer in 0..geometry.layers() {
        let mut qkv = ops.rows(qkv, width).unwrap();
        ops.store(layer, &batch, None, &mut qkv).unwrap();
        ops.attend(layer, &batch, &[rows - 1], &qkv, &mut out).unwrap();
    }
    let mut values = ops.values(&out).unwrap();
    values.extend(
        ops.stats(rows - 1).iter().flat_map(|head| [head.sink, head.context, head.peak, head.lookback]),
    );
    values
}

/// Both back ends, after 80 rows of two heads.
fn started(rng: &mut impl Rng) -> (Cuda, Plain, Geometry) {
    let geometry = Geometry { windows: vec![None; 2], ..trial::geometry(rng, 64, 1, 2) };
    let (mut cuda, mut plain) = (cuda(&gpu(), Precision::F16, &geometry, 8), Plain::new(geometry.clone()));
    let qkv = random(rng, 80 * 256, 2.0);
    step(&mut cuda, &geometry, 0, &qkv, None);
    step(&mut plain, &geometry, 0, &qkv, None);
    (cuda, plain, geometry)
}

#[test]
fn one_graph_serves_any_edit_and_length() {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let (mut cuda, mut plain, geometry) = started(rng);
    let (before, extremes) = (cuda.graph_counts(), [-200.0, -30.0, 0.0, 30.0]);
    for start in 80..110 {
        let mut head = || HeadEdit::from([(); 4].map(|()| extremes[rng.random_range(0..4)]));
        let edit = (start % 3 > 0).then(|| (0..4).map(|_| head()).collect::<Edit>());
        let qkv = random(rng, 256, 2.0);
        let actual = step(&mut cuda, &geometry, start, &qkv, edit.clone());
        assert_close("a replay", Precision::F16, &actual, &step(&mut plain, &geometry, start, &qkv, edit));
    }
    assert_eq!(
        cuda.graph_counts(),
        GraphCounts { captures: before.captures + 1, replays: before.replays + 29 }
    );
}

#[test]
fn a_row_that_was_not_finite_leaves_no_trace_once_rolled_back() {
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    let (mut cuda, mut plain, geometry) = started(rng);
    let poison = [[f32::NAN; 256], [f32::INFINITY; 256], [f32::NAN; 256]].concat();
    assert!(step(&mut cuda, &geometry, 80, &poison, None)[0].is_nan());
    let qkv = random(rng, 256, 2.0);
    let actual = step(&mut cuda, &geometry, 80, &qkv, None);
    assert_close("a retry", Precision::F16, &actual, &step(&mut plain, &geometry, 80, &qkv, None));
}

#[test]
fn picks_match() {
    let (gpu, geometry) = (gpu(), random_geometry(0));
    for (seed, (rows, vocab)) in
        (0..).zip([(48, 3), (48, 64), (48, 265), (48, 700), (19, 4096), (7, 128_256)])
    {
        let actual = trial::picks(&mut cuda(&gpu, Precision::Bf16, &geometry, 1), seed, rows, vocab).unwrap();
        let expected = trial::picks(&mut Plain::new(geometry.clone()), seed, rows, vocab).unwrap();
        assert_eq!(actual.0, expected.0, "{vocab} tokens");
        assert!(error(&actual.1, &expected.1) < 1e-5, "{vocab} tokens");
    }
}

/// Every operation of the judge's encoder, on sequences of 1 to 40 tokens.
fn encoded<E: Encode>(ops: &mut E, seed: u64) -> Result<Vec<f32>> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let (heads, head_dim) = (rng.random_range(1..7), [8, 40, 64, 128][seed as usize % 4]);
    let (width, mut sequences) = (heads * head_dim, vec![0..40, 40..41]);
    sequences.push(41..rng.random_range(42..70));
    let mut matrix = |rows: usize| {
        let (values, bias) = (random(rng, rows * width, 2.0 / (width as f32).sqrt()), random(rng, rows, 1.0));
        let read = |first: usize, out: &mut [f32]| {
            out.copy_from_slice(&values[first * width..][..out.len()]);
            Ok(())
        };
        ops.matrix(&Weights { rows, columns: width, bias: Some(bias), gated: false, read: &read })
    };
    let (qkv, output) = (matrix(3 * width)?, matrix(width)?);
    let [hidden, positions, norm, a, b, firsts] = &mut <[E::Rows; 6]>::default();
    ops.write(&random(rng, sequences[2].end * width, 2.0), width, hidden)?;
    ops.write(&random(rng, 20 * 3 * width, 1.0), 3 * width, positions)?;
    ops.write(&random(rng, 2 * width, 1.5), width, norm)?;
    ops.layer_norm(hidden, norm, 1e-7)?;
    ops.linear(hidden, &qkv, a)?;
    ops.select(hidden, &[0, 40, 41], firsts)?;
    let (buckets, mut values) = (&Vec::from_iter((0..79).map(|distance| distance / 4)), Vec::new());
    for (queries, residual) in [(40, hidden), (1, firsts)] {
        ops.attend(&Disentangled { heads, qkv: a, positions, buckets, sequences: &sequences, queries }, b)?;
        ops.add_linear(b, &output, residual)?;
        ops.gelu(residual)?;
        values.extend(ops.read(residual)?);
    }
    Ok(values)
}

#[test]
fn the_judges_encoder_matches_the_cpus() {
    let (cuda, cpu) =
        (&mut CudaEncoder::new(&gpu()).unwrap(), &mut Encoder::new(Isa::best(), Precision::F32));
    for seed in 0..8 {
        let (actual, expected) = (encoded(cuda, seed).unwrap(), encoded(cpu, seed).unwrap());
        assert_close(&format!("seed {seed}, encoder"), Precision::F16, &actual, &expected);
    }
}

#[test]
fn the_start_up_check_passes_for_common_shapes() {
    let (gpu, rng) = (gpu(), &mut ChaCha8Rng::seed_from_u64(0));
    for (head_dim, group) in [(64, 1), (64, 3), (64, 7), (96, 1), (128, 1), (128, 4), (128, 16)] {
        for precision in PRECISIONS {
            Cuda::check(&gpu, precision, &trial::geometry(rng, head_dim, 1, group)).unwrap();
        }
    }
}
