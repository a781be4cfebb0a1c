//! Fits a profile to a model on the user's documents, and measures what a profile does.
//!
//! `docs/calibration.md` has the method.

mod answer;
mod calibrate;
mod case;
mod dataset;
mod detectors;
mod eval;
mod journal;
pub mod jsonl;
mod judge;
mod label;
mod learn;
mod overlap;
mod progress;
mod regression;
mod source_heads;
mod statistics;
mod wording;

use std::path::PathBuf;

pub use calibrate::{Calibration, calibrate};
pub use case::{DOCUMENT_LABEL, about_document};
pub use eval::{Evaluation, Report, Run, Sweep, evaluate};
pub use game_core::Features;
pub use judge::{DEFAULT_JUDGE, JudgeOptions};

/// In bytes: DeBERTa-v3-large's weights, and a batch's activations.
const JUDGE_GPU_MEMORY: u64 = 3 << 29;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Preset {
    /// The paper's prompts, length, settings and detector.
    Paper,
}

/// What calibration and evaluation share. `docs/cli.md` describes each under its flag.
#[derive(Clone, Debug)]
pub struct Setup {
    pub engine: game_engine::Options,
    pub data: Vec<PathBuf>,
    pub judge: JudgeOptions,
    pub preset: Option<Preset>,
    pub max_tokens: Option<usize>,
    /// Where finished steps are kept, so that a run can resume.
    pub work: PathBuf,
    pub keep_work: bool,
}

impl Setup {
    fn max_tokens(&self) -> usize {
        self.max_tokens.unwrap_or(if self.preset == Some(Preset::Paper) { 256 } else { 72 })
    }

    fn start(&self, change: impl FnOnce(&mut game_engine::Options)) -> anyhow::Result<game_engine::Engine> {
        let mut options = self.engine.clone();
        // Every prompt is used several times, and must still be cached for the last.
        options.prefix_cache_memory = options.kv_memory;
        options.max_queue = usize::MAX;
        if !self.judge.is_remote() {
            options.spare_gpu_memory = JUDGE_GPU_MEMORY;
        }
        change(&mut options);
        Ok(game_engine::Engine::start(options)?)
    }

    /// All that decides a step's result, apart from its rows.
    fn fingerprint(&self, engine: &game_engine::Engine) -> String {
        let (judge, model) = (&self.judge, &engine.identity().fingerprint);
        let settings = (self.engine.weights, &judge.name, &judge.model, self.preset, self.max_tokens());
        format!("{} {model:?} {settings:?}", env!("CARGO_PKG_VERSION"))
    }
}
