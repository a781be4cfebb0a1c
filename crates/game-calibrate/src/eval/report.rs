//! An evaluation's figures, as a table and as JSON.

use std::fmt::{self, Display};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Context;
use game_core::{DataFile, Settings};
use serde::Serialize;

use super::{Evaluation, Outcome, Run, plot};
use crate::statistics::{auroc, calibration_error, mean, paired};

const PROMPT_LENGTHS: [usize; 6] = [0, 256, 512, 1024, 2048, usize::MAX];
const ANSWER_LENGTHS: [usize; 6] = [0, 16, 32, 64, 128, usize::MAX];

#[derive(Serialize)]
pub struct Report {
    model: String,
    weights: String,
    judge: Option<String>,
    max_tokens: usize,
    temperature: f32,
    batch: usize,
    sweep: Option<String>,
    sets: Vec<Set>,
}

#[derive(Serialize)]
pub struct Set {
    pub file: DataFile,
    /// Mode `off` first.
    pub runs: Vec<Figures>,
}

/// Shares are from 0 to 1.
#[derive(Serialize)]
pub struct Figures {
    pub name: String,
    settings: Settings,
    #[serde(skip)]
    pub point: Option<(String, f64)>,
    #[serde(flatten)]
    pub accuracy: Accuracy,
    tokens: Option<f32>,
    length_ratio: Option<f32>,
    discarded_tokens: Option<f32>,
    invents: Option<f32>,
    declines: Option<f32>,
    copy_rate: Option<f32>,
    /// ROUGE-1, ROUGE-2 and ROUGE-L.
    pub rouge: [Option<f32>; 3],
    chunk_auroc: Option<f32>,
    answer_auroc: Option<f32>,
    calibration_error: Option<f32>,
    perplexity: Option<f32>,
    seconds_per_sample: Option<f32>,
    by_prompt_tokens: Vec<Band>,
    /// By the length of mode `off`'s answer, so that every run has the same rows in a band.
    by_answer_tokens: Vec<Band>,
    answers: Vec<Answered>,
}

#[derive(Serialize)]
pub struct Accuracy {
    rows: usize,
    /// Those with no judge, or no readable verdict.
    unlabelled: usize,
    pub right: Option<f32>,
    /// Over mode `off`, paired, and the half-width of its 95% interval.
    gain: Option<f32>,
    pub interval: Option<f32>,
}

#[derive(Serialize)]
struct Band {
    from: usize,
    #[serde(flatten)]
    accuracy: Accuracy,
}

#[derive(Serialize)]
struct Answered {
    text: String,
    right: Option<bool>,
    score: Option<f32>,
}

impl Accuracy {
    fn new<'a>(pairs: impl Iterator<Item = (&'a Outcome, &'a Outcome)>) -> Self {
        let pairs: Vec<_> = pairs.map(|(ours, plain)| (ours.right, plain.right)).collect();
        let (gain, error) = paired(pairs.iter().copied()).unzip();
        Self {
            rows: pairs.len(),
            unlabelled: pairs.iter().filter(|pair| pair.0.is_none()).count(),
            right: mean(pairs.iter().filter_map(|pair| pair.0.map(f32::from))),
            gain,
            interval: error.map(|error| 1.96 * error),
        }
    }
}

impl Figures {
    fn new(run: &Run, settings: Settings, ours: &[Outcome], plain: &[Outcome]) -> Self {
        let over =
            |outcomes: &[Outcome], of: &dyn Fn(&Outcome) -> Option<f32>| mean(outcomes.iter().filter_map(of));
        let tokens = |outcomes| over(outcomes, &|outcome| Some(outcome.tokens as f32));
        let bands = |edges: [usize; 6], of: fn(&Outcome) -> usize| {
            let band = |range: Range<usize>| Band {
                from: range.start,
                accuracy: Accuracy::new(
                    ours.iter().zip(plain).filter(|(_, plain)| range.contains(&of(plain))),
                ),
            };
            edges
                .windows(2)
                .map(|edges| band(edges[0]..edges[1]))
                .filter(|band| band.accuracy.rows > 0)
                .collect()
        };
        let answers: Vec<_> = ours.iter().filter_map(|outcome| outcome.score.zip(outcome.right)).collect();
        let chunks: Vec<_> = ours.iter().flat_map(|outcome| &outcome.chunks).copied().collect();
        Self {
            name: run.name.clone(),
            settings,
            point: run.point.clone(),
            accuracy: Accuracy::new(ours.iter().zip(plain)),
            tokens: tokens(ours),
            length_ratio: tokens(ours).zip(tokens(plain)).map(|(ours, plain)| ours / plain),
            discarded_tokens: over(ours, &|outcome| Some(outcome.discarded_tokens as f32)),
            invents: over(ours, &|outcome| Some(outcome.invents.into())),
            declines: over(ours, &|outcome| Some(outcome.declines.into())),
            copy_rate: over(ours, &|outcome| outcome.copied),
            rouge: [0, 1, 2].map(|kind| over(ours, &|outcome| Some(outcome.rouge?[kind]))),
            chunk_auroc: auroc(&chunks),
            answer_auroc: auroc(&answers),
            calibration_error: calibration_error(&answers),
            perplexity: over(ours, &|outcome| outcome.logprob)
                .zip(tokens(ours))
                .map(|(total, tokens)| (-total / tokens).exp()),
            seconds_per_sample: over(ours, &|outcome| Some(outcome.seconds)),
            by_prompt_tokens: bands(PROMPT_LENGTHS, |outcome| outcome.prompt_tokens),
            by_answer_tokens: bands(ANSWER_LENGTHS, |outcome| outcome.tokens),
            answers: ours
                .iter()
                .map(|outcome| Answered {
                    text: outcome.text.clone(),
                    right: outcome.right,
                    score: outcome.score,
                })
                .collect(),
        }
    }

    fn cells(&self, is_plain: bool) -> [(&'static str, Option<String>); 15] {
        let percent = |share: Option<f32>| share.map(|share| format!("{:.1}", 100.0 * share));
        let number = |value: Option<f32>, digits: usize| value.map(|value| format!("{value:.digits$}"));
        let Accuracy { right, gain, interval, unlabelled, .. } = self.accuracy;
        let gain = gain.zip(interval).filter(|_| !is_plain);
        [
            ("Run", Some(self.name.clone())),
            ("Right %", percent(right)),
            ("Gain", gain.map(|(gain, interval)| format!("{:+.1} ± {:.1}", 100.0 * gain, 100.0 * interval))),
            ("Unlabelled", (unlabelled > 0 && right.is_some()).then(|| unlabelled.to_string())),
            ("Tokens", number(self.tokens, 1)),
            ("Length", number(self.length_ratio, 2)),
            ("Invents %", percent(self.invents)),
            ("Declines %", percent(self.declines)),
            ("Copied %", percent(self.copy_rate)),
            (
                "ROUGE-1/2/L",
                self.rouge.map(percent).into_iter().collect::<Option<Vec<_>>>().map(|all| all.join("/")),
            ),
            ("Chunk AUROC", number(self.chunk_auroc, 3)),
            ("Answer AUROC", number(self.answer_auroc, 3)),
            ("Cal. error", number(self.calibration_error, 3)),
            ("Perplexity", number(self.perplexity, 2)),
            ("Seconds", number(self.seconds_per_sample, 2)),
        ]
    }
}

impl Set {
    pub fn new(file: DataFile, runs: &[Run], settings: &[Settings], outcomes: Vec<Vec<Outcome>>) -> Self {
        let figures = runs
            .iter()
            .zip(settings)
            .zip(&outcomes)
            .map(|((run, &settings), ours)| Figures::new(run, settings, ours, &outcomes[0]));
        Self { file, runs: figures.collect() }
    }
}

/// A Markdown table, without the columns that are empty.
impl Display for Set {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let rows: Vec<_> = self.runs.iter().enumerate().map(|(index, run)| run.cells(index == 0)).collect();
        let mut lines = vec![String::from("|"); rows.len() + 2];
        for column in (0..rows[0].len()).filter(|&column| rows.iter().any(|row| row[column].1.is_some())) {
            let values = rows.iter().map(|row| row[column].1.as_deref().unwrap_or_default());
            let cells: Vec<_> = [rows[0][column].0, "---"].into_iter().chain(values).collect();
            let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
            lines.iter_mut().zip(cells).for_each(|(line, cell)| *line += &format!(" {cell:<width$} |"));
        }
        writeln!(
            f,
            "{}, {} rows\n\n{}",
            self.file.name.escape_debug(),
            self.runs[0].accuracy.rows,
            lines.join("\n")
        )
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.sets.iter().map(Set::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl Report {
    pub(super) fn new(options: &Evaluation, model: String, judge: Option<String>, sets: Vec<Set>) -> Self {
        let Evaluation { setup, temperature, batch, sweep, .. } = options;
        let (weights, sweep) =
            (setup.engine.weights.to_string(), sweep.as_ref().map(|sweep| sweep.key.clone()));
        Self {
            model,
            weights,
            judge,
            max_tokens: setup.max_tokens(),
            temperature: *temperature,
            batch: *batch,
            sweep,
            sets,
        }
    }

    /// Writes the table, the JSON, and a plot for each set of a sweep. Returns their paths.
    pub fn write(&self, folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
        let mut files = vec![
            ("report.md".to_owned(), self.to_string()),
            ("report.json".to_owned(), serde_json::to_string_pretty(self)? + "\n"),
        ];
        for (key, (index, set)) in
            self.sweep.iter().flat_map(|key| self.sets.iter().enumerate().map(move |set| (key, set)))
        {
            files.extend(plot::sweep(set, key)?.map(|svg| (format!("{key}-{}.svg", index + 1), svg)));
        }
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let write = |(name, text): (String, String)| {
            let path = folder.join(name);
            game_engine::write_whole(&path, text.as_bytes())?;
            Ok(path)
        };
        files.into_iter().map(write).collect()
    }
}
