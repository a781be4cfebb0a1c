//! `game calibrate` and `game eval`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use game_calibrate::{
    Calibration, DEFAULT_JUDGE, Evaluation, Features, JudgeOptions, Preset, Run, Setup, Sweep,
};

use crate::args::{EngineArgs, one_of};

#[derive(clap::Args)]
struct SetupArgs {
    /// JSONL files, plain or gzipped
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    data: Vec<PathBuf>,
    /// The paper's prompts, 256 new tokens, its settings and its detector
    #[arg(long, value_parser = one_of::<Preset>(), ignore_case = true)]
    preset: Option<Preset>,
    /// The longest answer [default: 72, or the preset's]
    #[arg(long)]
    max_tokens: Option<usize>,
    /// Keep finished steps here, even after success [default: beside --out, until success]
    #[arg(long, value_name = "FOLDER")]
    work: Option<PathBuf>,
    /// An entailment model (a Hub id or a folder), or the URL of an OpenAI-compatible API
    #[arg(long, default_value = DEFAULT_JUDGE, help_heading = "Judge")]
    judge: String,
    /// The model to ask at that URL [default: the only one that it lists]
    #[arg(long, help_heading = "Judge")]
    judge_model: Option<String>,
    /// The key for that URL
    #[arg(long, env = "GAME_JUDGE_API_KEY", hide_env_values = true, help_heading = "Judge")]
    judge_api_key: Option<String>,
    /// Requests to that URL at once
    #[arg(long, default_value_t = 8, help_heading = "Judge")]
    judge_concurrency: usize,
    #[command(flatten)]
    engine: EngineArgs,
}

impl SetupArgs {
    fn setup(self, out: &Path) -> Setup {
        let judge = JudgeOptions {
            name: self.judge,
            model: self.judge_model,
            api_key: self.judge_api_key,
            concurrency: self.judge_concurrency,
        };
        Setup {
            engine: self.engine.options(0),
            data: self.data,
            judge,
            preset: self.preset,
            max_tokens: self.max_tokens,
            keep_work: self.work.is_some(),
            work: self.work.unwrap_or_else(|| out.with_added_extension("work")),
        }
    }
}

#[derive(clap::Args)]
pub struct CalibrateArgs {
    /// Where to write the profile
    #[arg(long, value_name = "PROFILE")]
    out: PathBuf,
    /// With more rows than this, a sample is used. It bounds time and memory
    #[arg(long, default_value_t = 2000)]
    max_rows: usize,
    /// How many times to learn from each row, in other words and with new draws [default: 1 on the CPU, 4 on a GPU]
    #[arg(long)]
    passes: Option<usize>,
    /// What detectors read; each set includes those before it [default: hidden, or the preset's]
    #[arg(long, value_parser = one_of::<Features>(), ignore_case = true)]
    features: Option<Features>,
    /// Decides the rows' order, their wording and the draws
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Go on learning from the edit in --profile, or in the built-in profile, in place of starting from none
    #[arg(long)]
    refine: bool,
    #[command(flatten)]
    setup: SetupArgs,
}

pub fn calibrate(
    CalibrateArgs { out, max_rows, passes, features, seed, refine, setup }: CalibrateArgs,
) -> anyhow::Result<()> {
    let options = Calibration { setup: setup.setup(&out), out, max_rows, passes, features, seed, refine };
    crate::profile::show(&game_calibrate::calibrate(&options)?)?;
    eprintln!("Wrote {}. Serve it with --profile.", options.out.display());
    Ok(())
}

#[derive(clap::Args)]
pub struct EvalArgs {
    /// Settings to compare with mode off, such as `steer` or `edit,prior=decay,eta=2`
    #[arg(long = "run", visible_alias = "runs", value_name = "SETTINGS", num_args = 1.., default_value = "default")]
    runs: Vec<Run>,
    /// Repeat each run at several values of a setting, such as `eta=0.5,1,2`, and plot them
    #[arg(long, value_name = "SETTING=VALUES")]
    sweep: Option<Sweep>,
    /// The folder for report.md, report.json and any plots
    #[arg(long, value_name = "FOLDER", default_value = "eval")]
    out: PathBuf,
    /// Use only each file's first rows
    #[arg(long)]
    limit: Option<usize>,
    /// Prompts that run together. With 1, seconds are one client's wait
    #[arg(long, default_value_t = 16)]
    batch: usize,
    /// For every run, mode off included; 0 is greedy
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// Replaces the instruction for rows that have a context
    #[arg(long)]
    instruction: Option<String>,
    /// Take the answer out of each question's context, so that only declining is right
    #[arg(long)]
    unanswerable: bool,
    /// Leave rows with no gold answers unlabelled
    #[arg(long)]
    no_judge: bool,
    /// Also measure the answers' perplexity under the plain model
    #[arg(long)]
    perplexity: bool,
    #[command(flatten)]
    setup: SetupArgs,
}

pub fn eval(args: EvalArgs) -> anyhow::Result<()> {
    let EvalArgs {
        runs,
        sweep,
        out,
        limit,
        batch,
        temperature,
        instruction,
        unanswerable,
        no_judge,
        perplexity,
        setup,
    } = args;
    // Now, so that a long run does not end with nowhere to write.
    std::fs::create_dir_all(&out).with_context(|| format!("cannot make {}", out.display()))?;
    let setup = setup.setup(&out.join("report"));
    let options = Evaluation {
        setup,
        runs,
        sweep,
        limit,
        batch,
        temperature,
        instruction,
        unanswerable,
        judged: !no_judge,
        perplexity,
    };
    let report = game_calibrate::evaluate(&options)?;
    let paths: Vec<_> = report.write(&out)?.iter().map(|path| path.display().to_string()).collect();
    write!(io::stdout(), "{report}")?;
    eprintln!("Wrote {}.", paths.join(", "));
    Ok(())
}
