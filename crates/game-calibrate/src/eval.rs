//! `game eval`: several settings side by side on the same prompts.

mod plot;
mod report;
mod run;

use std::time::Instant;

use anyhow::{Context, ensure};
use game_core::{Mode, Overrides, Settings};
use game_engine::{Engine, Prompt, Request, Sampling};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

pub use self::report::Report;
use self::report::Set;
pub use self::run::{Run, Sweep};
use crate::answer::Answer;
use crate::case::{Case, Cases, Truth, paper_instruction, without_answer};
use crate::dataset::{self, Row};
use crate::journal::{Journal, digest};
use crate::judge::{Judge, Scope};
use crate::label::{Label, label};
use crate::progress::Progress;
use crate::statistics::Scored;
use crate::{Preset, Setup, overlap};

/// `docs/cli.md` describes each of these under its flag.
#[derive(Clone, Debug)]
pub struct Evaluation {
    pub setup: Setup,
    /// Each is compared with mode `off`.
    pub runs: Vec<Run>,
    pub sweep: Option<Sweep>,
    pub limit: Option<usize>,
    pub batch: usize,
    pub temperature: f32,
    pub instruction: Option<String>,
    pub unanswerable: bool,
    pub judged: bool,
    pub perplexity: bool,
}

/// One run's answer to one row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    text: String,
    right: Option<bool>,
    prompt_tokens: usize,
    tokens: usize,
    discarded_tokens: usize,
    invents: bool,
    declines: bool,
    copied: Option<f32>,
    rouge: Option<[f32; 3]>,
    score: Option<f32>,
    chunks: Vec<Scored>,
    /// The plain model's total for the answer's tokens.
    logprob: Option<f32>,
    seconds: f32,
}

pub fn evaluate(options: &Evaluation) -> anyhow::Result<Report> {
    let setup = &options.setup;
    ensure!(options.batch > 0 && options.limit != Some(0), "--batch and --limit must be at least 1");
    let mut files = Vec::new();
    for path in &setup.data {
        let mut rows = Vec::new();
        let file =
            dataset::read(path, |row| rows.extend((Some(rows.len()) != options.limit).then_some(row)))?;
        files.push((file, if options.unanswerable { unanswerable(&rows)? } else { rows }));
    }

    let runs = run::expand(&options.runs, options.sweep.as_ref())?;
    let mut engine = setup.start(|_| {})?;
    if let Some(profile) = engine.profile().filter(|_| setup.preset == Some(Preset::Paper)) {
        engine = engine.with_profile(profile.as_in_paper())?;
    }
    let engine = &engine;
    let defaults_in = |mode: Option<Mode>| mode.map_or(engine.defaults(), |mode| engine.defaults_in(mode));
    let settings = runs.iter().map(|run| run.settings(defaults_in)).collect::<anyhow::Result<Vec<_>>>()?;
    for (run, settings) in runs.iter().zip(&settings) {
        let request = Request {
            game: run::overrides(settings),
            max_tokens: Some(0),
            ..Request::new(Prompt::Tokens(vec![0]))
        };
        engine.submit(request).with_context(|| format!("in the run {}", run.name))?;
    }
    let maker = Cases::new(engine, setup.max_tokens());
    let make = |rows: &[Row], index: usize| options.case(&maker, rows, index);
    let mut needs_judge = false;
    for (_, rows) in &files {
        for index in 0..rows.len() {
            needs_judge |= make(rows, index)?.truth == Truth::Judged && options.judged;
        }
    }
    let mut judge = needs_judge.then(|| Judge::load(setup, engine, Scope::Thorough)).transpose()?;

    let Evaluation { temperature, instruction, unanswerable, judged, perplexity, .. } = options;
    let profile = engine.profile().map(|profile| digest(&profile.to_json()));
    let key = format!(
        "eval {} {profile:?} {settings:?} {:?}",
        setup.fingerprint(engine),
        (temperature, instruction, unanswerable, judged, perplexity)
    );
    let journal = Journal::open(&setup.work, &key)?;
    let mut progress = Progress::new(files.iter().map(|(_, rows)| rows.len()).sum());
    let mut sets = Vec::new();
    for (file, rows) in files {
        let mut outcomes = vec![Vec::new(); runs.len()];
        for start in (0..rows.len()).step_by(options.batch) {
            let range = start..rows.len().min(start + options.batch);
            let cases = range.clone().map(|index| make(&rows, index)).collect::<anyhow::Result<Vec<_>>>()?;
            let name = digest(&format!(
                "{} {range:?} {:?}",
                file.sha256,
                cases.iter().map(|case| &case.document).collect::<Vec<_>>()
            ));
            let found = journal
                .entry(&name, || options.batch(engine, judge.as_mut(), &settings, &cases, &rows[range]))?;
            outcomes.iter_mut().zip(found).for_each(|(outcomes, found)| outcomes.extend(found));
            progress.advance(cases.len(), &file.name);
        }
        sets.push(Set::new(file, &runs, &settings, outcomes));
    }
    let (model, judge) =
        (crate::calibrate::public_name(&setup.engine.model), judge.map(|judge| judge.name().to_owned()));
    let report = Report::new(options, model, judge, sets);
    if !setup.keep_work {
        journal.remove();
    }
    Ok(report)
}

/// The rows with their answers taken out. One whose answer is in every passage at hand is left out.
fn unanswerable(rows: &[Row]) -> anyhow::Result<Vec<Row>> {
    let mut kept = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        ensure!(
            row.question.is_some() && row.prompt.is_none(),
            "{}: --unanswerable needs a context and a question",
            row.place
        );
        match without_answer(row, rows, &mut ChaCha8Rng::seed_from_u64(index as u64)) {
            Some(document) => kept.push(Row { document, ..row.clone() }),
            None => tracing::warn!("{}: no passage lacks the answer, so the row is left out", row.place),
        }
    }
    ensure!(!kept.is_empty(), "--unanswerable found no passage without the answer");
    Ok(kept)
}

impl Evaluation {
    fn case(&self, maker: &Cases, rows: &[Row], index: usize) -> anyhow::Result<Case> {
        let row = &rows[index];
        let paper = (self.setup.preset == Some(Preset::Paper)).then(|| paper_instruction(row));
        let mut case = maker.fixed(row, self.instruction.as_deref().or(paper.as_deref()))?;
        case.request.sampling = Sampling {
            temperature: self.temperature,
            seed: (self.temperature > 0.0).then_some(index as i64),
            ..Sampling::default()
        };
        if self.unanswerable {
            case.truth = Truth::Absent;
        }
        Ok(case)
    }

    /// By run, then by row.
    fn batch(
        &self,
        engine: &Engine,
        judge: Option<&mut Judge>,
        runs: &[Settings],
        cases: &[Case],
        rows: &[Row],
    ) -> anyhow::Result<Vec<Vec<Outcome>>> {
        let timed = |change: &dyn Fn(&mut Request)| {
            let started = Instant::now();
            let answers = Answer::to_all(cases.iter().map(|case| {
                let mut request = case.request.clone();
                change(&mut request);
                (engine, request)
            }))?;
            anyhow::Ok((answers, started.elapsed().as_secs_f32() / cases.len() as f32))
        };
        // The prompts are read once, and that time is charged to every run.
        let off = Overrides { mode: Some(Mode::Off), ..Overrides::default() };
        let (_, prefill) =
            timed(&|request| (request.max_tokens, request.min_tokens, request.game) = (Some(0), 0, off))?;
        let drawn = runs.iter().map(|settings| timed(&|request| request.game = run::overrides(settings)));
        let drawn = drawn.collect::<anyhow::Result<Vec<_>>>()?;

        let by_row = cases
            .iter()
            .enumerate()
            .flat_map(|(row, case)| drawn.iter().map(move |(answers, _)| (case, &answers[row])));
        let labels = label(judge, by_row)?;
        let mut outcomes = Vec::new();
        for (run, (answers, seconds)) in drawn.iter().enumerate() {
            let logprobs = self.perplexity.then(|| plain_logprobs(engine, cases, answers)).transpose()?;
            let outcome = |(row, (case, answer)): (usize, (&Case, &Answer))| {
                let (label, text) = (labels[row * runs.len() + run].as_ref(), &answer.text);
                Outcome {
                    text: text.clone(),
                    right: label.map(Label::is_faithful),
                    prompt_tokens: case.prompt_tokens,
                    tokens: answer.tokens.len(),
                    discarded_tokens: answer.discarded_tokens,
                    invents: case.source.first_invention(text).is_some(),
                    declines: overlap::declines(text),
                    copied: case.source.copy_rate(text),
                    rouge: rows[row].reference.as_ref().map(|reference| overlap::rouge(text, reference)),
                    score: answer.score,
                    chunks: label.iter().flat_map(|label| label.chunks(answer)).collect(),
                    logprob: logprobs.as_ref().map(|logprobs| logprobs[row]),
                    seconds: prefill + seconds,
                }
            };
            outcomes.push(cases.iter().zip(answers).enumerate().map(outcome).collect());
        }
        Ok(outcomes)
    }
}

/// Each answer's log-probability under the model with no edit.
fn plain_logprobs(engine: &Engine, cases: &[Case], answers: &[Answer]) -> anyhow::Result<Vec<f32>> {
    let reader = engine.with_profile(crate::calibrate::blank(
        engine.identity(),
        game_core::Features::Lookback,
        &[],
    ))?;
    let written = || cases.iter().zip(answers).filter(|(_, answer)| !answer.tokens.is_empty());
    let reads = written().map(|(case, answer)| {
        let request = case.reading(game_engine::Response::Tokens(answer.ids()));
        (&reader, Request { logprobs: Some(0), ..request })
    });
    let total = |read: Answer| {
        read.tokens.iter().flat_map(|token| &token.logprob).map(|logprobs| logprobs.chosen).sum()
    };
    let mut totals = Answer::to_all(reads)?.into_iter().map(total);
    Ok(answers
        .iter()
        .map(|answer| if answer.tokens.is_empty() { 0.0 } else { totals.next().unwrap_or(0.0) })
        .collect())
}
