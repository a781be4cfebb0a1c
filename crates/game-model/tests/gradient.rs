//! The backward pass against finite differences of the forward one, on every family.

use game_core::HeadEdit;
use game_kernels::*;
use game_model::{Checkpoint, Config, Decoder, Model, ModelFiles};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const MODELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/models");
const FAMILIES: [&str; 7] = ["llama2", "llama3", "llama-biases", "mistral", "phi3", "qwen2", "qwen3"];
const PROMPT: usize = 37;
const BLOCKS: usize = 9;

struct Case {
    config: Config,
    checkpoint: Checkpoint,
    prompt: Vec<Row>,
    /// Two responses. Together they have more rows than logits are computed for at once.
    responses: [Vec<(u32, Pull)>; 2],
    edit: Vec<[f32; 4]>,
}

impl Case {
    fn new(model: &str) -> Self {
        let (files, rng) = (ModelFiles::open(model, None).unwrap(), &mut SmallRng::seed_from_u64(1));
        let config = Config::load(&files).unwrap();
        let mut pull = |_| {
            let anchor = vec![(3, 0.3_f32.ln()), (rng.random_range(4..90), 0.2_f32.ln())];
            let pull = Pull {
                token: rng.random_range(0..90),
                weight: rng.random_range(-1.0..1.0),
                anchor,
                anchor_weight: 0.7,
            };
            (rng.random_range(0..90), pull)
        };
        Self {
            responses: [30, 21].map(|len| (0..len).map(&mut pull).collect()),
            prompt: (0..PROMPT).map(|_| Row { token: rng.random_range(0..90), ..Row::default() }).collect(),
            edit: (0..config.geometry.layers() * config.geometry.heads)
                .map(|_| [(); 4].map(|()| rng.random_range(-0.7..0.7)))
                .collect(),
            checkpoint: Checkpoint::open(&files).unwrap(),
            config,
        }
    }

    fn segment(start: usize, blocks: Vec<BlockId>) -> Segment {
        Segment { start, context_len: PROMPT - 3, blocks, ..Segment::default() }
    }

    fn cpu(&self, isa: Isa, precision: Precision) -> impl Model {
        self.model(Cpu::new(isa, precision, self.config.geometry.clone(), BLOCKS).unwrap())
    }

    fn model(&self, ops: impl Ops) -> impl Model {
        let (mut model, mut batch) =
            (Decoder::load(ops, &self.config, &self.checkpoint).unwrap(), Batch::default());
        batch.push(Self::segment(0, vec![0, 1, 2]), self.prompt.clone());
        model.step(&batch).unwrap();
        model
    }

    fn batch(&self, edit: &[[f32; 4]]) -> Batch {
        let (mut batch, edit) =
            (Batch::default(), Some(edit.iter().map(|&head| HeadEdit::from(head)).collect()));
        for (response, own) in self.responses.iter().zip([3, 6]) {
            let pick = Some(Pick { target: Target::Given(0), logprobs: Some(self.config.vocab_size) });
            let row = |&(token, _): &(u32, Pull)| Row {
                token,
                edit: edit.clone(),
                stats: false,
                pick: pick.clone(),
            };
            batch.copies.push((2, own));
            batch.push(Self::segment(PROMPT, vec![0, 1, own, own + 1, own + 2]), response.iter().map(row));
        }
        batch
    }

    fn pulls(&self) -> Vec<Pull> {
        self.responses.iter().flatten().map(|(_, pull)| pull.clone()).collect()
    }

    fn gradient(&self, model: &mut impl Model) -> Vec<f32> {
        let gradient = model.gradient(&self.batch(&self.edit), Box::new(|_| self.pulls()));
        gradient.unwrap().unwrap().into_iter().flat_map(<[f32; 4]>::from).collect()
    }

    /// As [`Pull`] defines it, less a constant.
    fn objective(&self, model: &mut impl Model, edit: &[[f32; 4]]) -> f64 {
        let term = |(picked, pull): (Option<Picked>, Pull)| {
            let all = picked.unwrap().logprobs.unwrap().top;
            let logprob = |token: u32| f64::from(all.iter().find(|entry| entry.0 == token).unwrap().1);
            let listed: f64 = pull.anchor.iter().map(|&(token, p)| f64::from(p.exp()) * logprob(token)).sum();
            let rest = 1.0 - pull.anchor.iter().map(|&(token, _)| logprob(token).exp()).sum::<f64>();
            f64::from(pull.weight) * logprob(pull.token)
                + f64::from(pull.anchor_weight) * (listed + 0.5 * rest.ln())
        };
        model.step(&self.batch(edit)).unwrap().into_iter().zip(self.pulls()).map(term).sum()
    }
}

#[test]
fn gradients_match_finite_differences() {
    // Small, because `sharpen` has a kink wherever the top key changes.
    const STEP: f32 = 0.001;
    for family in FAMILIES {
        let case = Case::new(&format!("{MODELS}/{family}"));
        let mut model = case.cpu(Isa::best(), Precision::F32);
        let slope = |index: usize| {
            let [above, below] = [STEP, -STEP].map(|step| {
                let mut edit = case.edit.clone();
                edit[index / 4][index % 4] += step;
                case.objective(&mut model, &edit)
            });
            (above - below) as f32 / (2.0 * STEP)
        };
        let expected: Vec<_> = (0..4 * case.edit.len()).map(slope).collect();
        let largest = expected.iter().fold(0.0_f32, |largest, x| largest.max(x.abs()));
        for isa in Isa::available() {
            let found = case.gradient(&mut case.cpu(isa, Precision::F32));
            let close = found
                .iter()
                .zip(&expected)
                .all(|(found, expected)| (found - expected).abs() < 0.003 * largest);
            assert!(close, "{family}, {isa}: {found:?} for {expected:?}");
        }
    }
}

/// Real weights have outliers, and errors build up over thirty layers.
#[test]
fn a_real_models_gradient_keeps_its_direction_in_fewer_bits() {
    let mut case = Case::new("HuggingFaceTB/SmolLM2-135M-Instruct");
    let text = candle_core::safetensors::load(
        format!("{MODELS}/../smollm2-135m.safetensors"),
        &candle_core::Device::Cpu,
    );
    let tokens: Vec<_> =
        text.unwrap()["tokens"].to_vec1::<i64>().unwrap().into_iter().map(|token| token as u32).collect();
    case.prompt.iter_mut().zip(&tokens).for_each(|(row, &token)| row.token = token);
    let response = tokens[PROMPT..]
        .windows(2)
        .map(|pair| (pair[0], Pull { token: pair[1], weight: 1.0, ..Pull::default() }));
    case.responses = [response.clone().take(8).collect(), response.take(30).collect()];
    case.edit.iter_mut().flatten().for_each(|column| *column /= 3.0);

    let [exact, others @ ..] = [Precision::F32, Precision::Bf16, Precision::Int8]
        .map(|precision| case.gradient(&mut case.cpu(Isa::best(), precision)));
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let cosines =
        others.map(|other| dot(&exact, &other) / (dot(&exact, &exact) * dot(&other, &other)).sqrt());
    println!("{cosines:?}");
    assert!(cosines[0] > 0.99 && cosines[1] > 0.98, "{cosines:?}");
}

/// It runs on whichever driver is loaded: a card's, or the emulator's.
#[cfg(feature = "cuda")]
mod cuda {
    use super::*;

    #[test]
    fn gradients_match_the_cpus() {
        let gpu = Gpu::open().unwrap();
        for (precision, usual) in [(Precision::F16, 0.01), (Precision::Bf16, 0.05)] {
            let mut errors = FAMILIES.map(|family| {
                let case = Case::new(&format!("{MODELS}/{family}"));
                let ops =
                    Cuda::new(&gpu, precision, case.config.geometry.clone(), BLOCKS, Workspace::default());
                let model = &mut case.model(ops.unwrap());
                let found = case.gradient(model);
                // The tape's buffers are used again.
                assert!(family != "qwen3" || case.gradient(model) == found);
                trial::error(&found, &case.gradient(&mut case.cpu(Isa::best(), Precision::F32)))
            });
            println!("{precision}: {errors:?}");
            // Where rounding changes a head's top key, the gradient through `sharpen` jumps.
            errors.sort_by(f32::total_cmp);
            assert!(errors[4] < usual && errors[6] < 0.15, "{precision}: {errors:?}");
        }
    }
}
