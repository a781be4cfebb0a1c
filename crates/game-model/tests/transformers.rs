//! The decoder against transformers' outputs, which `scripts/make_fixtures.py` wrote.

use std::collections::HashMap;

use candle_core::{Device, Tensor};
use game_kernels::{BLOCK_SIZE, Batch, Cpu, Isa, Ops, Pick, Plain, Precision, Row, Segment, Target};
use game_model::{Checkpoint, Config, Decoder, Model, ModelFiles};

/// From the crate's folder, where tests run, so that a prebuilt test works in any checkout.
const FIXTURES: &str = "../../tests/fixtures";
const FAMILIES: [&str; 8] =
    ["llama2", "llama3", "llama-biases", "mistral", "phi3", "phi3-long", "qwen2", "qwen3"];

struct Case {
    config: Config,
    checkpoint: Checkpoint,
    expected: HashMap<String, Tensor>,
}

/// For each query after the context.
#[derive(Default, PartialEq)]
struct Outputs {
    logprobs: Vec<Vec<f32>>,
    lookback: Vec<Vec<f32>>,
}

impl Case {
    fn new(model: &str, expected: &str) -> Self {
        let files = ModelFiles::open(model, None).unwrap();
        let expected = candle_core::safetensors::load(expected, &Device::Cpu).unwrap();
        Self {
            config: Config::load(&files).unwrap(),
            checkpoint: Checkpoint::open(&files).unwrap(),
            expected,
        }
    }

    fn all() -> impl Iterator<Item = (String, Self)> {
        FAMILIES.into_iter().flat_map(|family| {
            let folder = format!("{FIXTURES}/models/{family}");
            ["short", "long"].map(|case| {
                (
                    format!("{family}, {case}"),
                    Self::new(&folder, &format!("{folder}/expected-{case}.safetensors")),
                )
            })
        })
    }

    fn cpu(&self, isa: Isa, precision: Precision) -> Cpu {
        Cpu::new(isa, precision, self.config.geometry.clone(), 32).unwrap()
    }

    /// Feeds the tokens `piece` at a time.
    fn run(&self, ops: impl Ops, piece: usize) -> Outputs {
        let mut model = Decoder::load(ops, &self.config, &self.checkpoint).unwrap();
        let tokens = self.expected["tokens"].to_vec1::<i64>().unwrap();
        let context_len = tokens.len() - self.expected["logits"].dims()[0];
        let long_rope = self.config.short_rope_len.is_some_and(|limit| tokens.len() > limit);
        let blocks: Vec<_> = (0..tokens.len().div_ceil(BLOCK_SIZE) as u32).rev().collect();
        let mut outputs = Outputs::default();
        for (start, tokens) in (0..).step_by(piece).zip(tokens.chunks(piece)) {
            let rows = tokens.iter().zip(start..).map(|(&token, position)| {
                let pick = (position >= context_len)
                    .then_some(Pick { target: Target::Given(0), logprobs: Some(self.config.vocab_size) });
                Row { token: token as u32, edit: None, stats: pick.is_some(), pick }
            });
            let mut batch = Batch::default();
            batch.push(Segment { start, context_len, long_rope, blocks: blocks.clone(), probe: None }, rows);
            for (row, picked) in model.step(&batch).unwrap().into_iter().enumerate() {
                let Some(mut all) = picked.map(|picked| picked.logprobs.unwrap().top) else { continue };
                all.sort_by_key(|&(token, _)| token);
                outputs.logprobs.push(all.into_iter().map(|(_, logprob)| logprob).collect());
                outputs.lookback.push(model.stats(row).iter().map(|head| head.lookback).collect());
            }
        }
        outputs
    }

    /// The largest errors in a logit and in a lookback ratio. The decoder reports log-probabilities,
    /// which are the logits less one constant a row, so each row is compared about its mean.
    fn errors(&self, outputs: Outputs) -> [f32; 2] {
        let [mut logprobs, lookback] =
            [outputs.logprobs, outputs.lookback].map(|rows| Tensor::new(rows, &Device::Cpu).unwrap());
        if let Some(ids) = self.expected.get("ids") {
            logprobs = logprobs.index_select(ids, 1).unwrap();
        }
        let shifts = (logprobs - &self.expected["logits"]).unwrap();
        let differences =
            [shifts.broadcast_sub(&shifts.mean_keepdim(1).unwrap()), lookback - &self.expected["lookback"]];
        differences.map(|difference| {
            let values = difference.unwrap().abs().unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
            values.into_iter().max_by(f32::total_cmp).unwrap()
        })
    }

    fn check(&self, name: &str, outputs: Outputs, tolerances: [f32; 2]) {
        let errors = self.errors(outputs);
        println!("{name}: {errors:?}");
        assert!(errors[0] < tolerances[0] && errors[1] < tolerances[1], "{name}: {errors:?}");
    }
}

#[test]
fn every_family_matches_in_f32() {
    for (name, case) in Case::all() {
        case.check(
            &format!("{name}, plain"),
            case.run(Plain::new(case.config.geometry.clone()), 128),
            [1e-4; 2],
        );
        for isa in Isa::available() {
            case.check(&format!("{name}, {isa}"), case.run(case.cpu(isa, Precision::F32), 128), [1e-4; 2]);
        }
    }
}

#[test]
fn every_family_is_close_in_sixteen_bits() {
    for (name, case) in Case::all() {
        case.check(&name, case.run(case.cpu(Isa::best(), Precision::Bf16), 128), [2e-2, 5e-3]);
    }
}

#[test]
fn any_split_of_a_prompt_gives_the_same_bits() {
    for (name, case) in Case::all() {
        for precision in [Precision::F32, Precision::Bf16, Precision::Int8] {
            let [whole, pieces @ ..] =
                [300, 1, 7, 16].map(|piece| case.run(case.cpu(Isa::best(), precision), piece));
            assert!(pieces.iter().all(|outputs| *outputs == whole), "{name}, {precision}");
        }
    }
}

#[test]
fn smollm2_135m_matches() {
    let case =
        Case::new("HuggingFaceTB/SmolLM2-135M-Instruct", &format!("{FIXTURES}/smollm2-135m.safetensors"));
    for (precision, tolerances) in
        [(Precision::F32, [1e-4; 2]), (Precision::Bf16, [0.1, 0.01]), (Precision::Int8, [3.0, 0.3])]
    {
        case.check(&precision.to_string(), case.run(case.cpu(Isa::best(), precision), 32), tolerances);
    }
}

/// These run on whichever driver is loaded: a card's, or the emulator's.
#[cfg(feature = "cuda")]
mod cuda {
    use game_kernels::{Cuda, Gpu, Workspace};

    use super::*;

    #[test]
    fn every_family_is_close() {
        let gpu = Gpu::open().unwrap();
        for (name, case) in Case::all() {
            // Pieces of 7 make steps with no output, padded rows and replays. One of 300 makes several picks.
            // The bounds on logits are transformers' own largest errors on these models, in each format.
            for (precision, piece, tolerances) in
                [(Precision::F16, 7, [0.058, 0.01]), (Precision::Bf16, 300, [0.56, 0.08])]
            {
                let ops = Cuda::new(&gpu, precision, case.config.geometry.clone(), 32, Workspace::default());
                case.check(&format!("{name}, {precision}"), case.run(ops.unwrap(), piece), tolerances);
            }
        }
    }
}

/// The judge's own tests compare the CPU with transformers.
#[cfg(feature = "cuda")]
#[test]
fn the_judge_on_the_gpu_follows_the_cpu() {
    let files = ModelFiles::open("cross-encoder/nli-deberta-v3-base", None).unwrap();
    // Past 128 tokens, distances share their embeddings.
    let sequences = [140, 1, 23].map(|len| Vec::from_iter((0..len).map(|i| 1 + i * i * 7 % 9000)));
    let [gpu, cpu] = [None, Some(Isa::best())]
        .map(|cpu| game_model::load_classifier(&files, cpu).unwrap().classify(&sequences).unwrap().concat());
    assert!(gpu.len() == 9 && gpu.iter().zip(&cpu).all(|(a, b)| (a - b).abs() < 0.05), "{gpu:?}, {cpu:?}");
}
