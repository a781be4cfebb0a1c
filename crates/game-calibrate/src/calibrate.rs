//! `game calibrate`, from rows to a written profile.

mod choose;
mod plan;
mod responses;
mod sources;
mod validate;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use game_core::{
    Coverage, DataFile, Detector, EditedDetector, Features, HeadEdit, Mode, ModelId, Prior, Profile,
    ResponseDetector, Settings,
};
use game_engine::{Device, Engine, profiles};
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use self::plan::{MAX_BATCH, Plan, is_held_out};
use crate::case::{Case, Cases, paper_instruction};
use crate::dataset::{self, Row};
use crate::detectors::{Ablation, Fitted, Samples};
use crate::journal::{Journal, digest};
use crate::judge::{Judge, Scope};
use crate::learn::{Learner, Teacher};
use crate::progress::Progress;
use crate::statistics::Reservoir;
use crate::{Preset, Setup};

/// Rows that are read together, where no step is taken.
const BATCH: usize = 10;
const MAX_PASSES: usize = 100;
/// One document in this many is kept for validation.
const VALIDATION: usize = 7;
const FEW_ROWS: usize = 1000;
/// A detector no better than this would mislead.
const MIN_AUROC: f32 = 0.6;

const STEER: Settings =
    Settings { mode: Mode::Steer, prior: Prior::Learned, max_attempts: 1, ..Settings::PAPER };

/// `docs/cli.md` describes each of these under its flag.
#[derive(Clone, Debug)]
pub struct Calibration {
    pub setup: Setup,
    pub out: PathBuf,
    pub max_rows: usize,
    pub passes: Option<usize>,
    pub features: Option<Features>,
    pub seed: u64,
    pub refine: bool,
}

/// What every stage works with.
struct Run<'a> {
    options: &'a Calibration,
    engine: &'a Engine,
    cases: Cases<'a>,
    model: ModelId,
    features: Features,
    plan: Plan,
    judge: Option<Judge>,
    journal: Journal,
    progress: Progress,
    results: BTreeMap<String, f64>,
    dropped: usize,
}

/// Training rows, and validation rows from other documents.
struct Parts([Vec<Row>; 2]);

impl Parts {
    fn split(rows: Vec<Row>, kind: &str) -> anyhow::Result<Self> {
        let mut documents: Vec<_> = rows.iter().map(|row| digest(&row.document)).collect();
        documents.sort_unstable();
        documents.dedup();
        ensure!(
            rows.is_empty() || documents.len() >= 2 * VALIDATION,
            "the rows {kind} have {} different documents, and at least {} are needed to fit on some and validate on others",
            documents.len(),
            2 * VALIDATION
        );
        let (training, validation) = rows
            .into_iter()
            .partition(|row| digest(&row.document) >= documents[documents.len() / VALIDATION]);
        Ok(Self([training, validation]))
    }

    fn len(&self) -> usize {
        self.0.iter().map(Vec::len).sum()
    }
}

/// A folder's own name, since its path is nobody else's business.
pub(crate) fn public_name(model: &str) -> String {
    let folder = Path::new(model).canonicalize().ok().filter(|path| path.is_dir());
    folder
        .and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()))
        .unwrap_or_else(|| model.to_owned())
}

/// Fits a profile, and writes it to `options.out`.
pub fn calibrate(options: &Calibration) -> anyhow::Result<Profile> {
    let Calibration { setup, out, .. } = options;
    let (rows, data) = read(options)?;
    let count = rows.len();
    let (mut written, mut own): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| row.written.is_some());
    let fits = options.refine || setup.engine.profile.is_none();
    if own.is_empty() && fits {
        own = written.iter().map(|row| Row { written: None, ..row.clone() }).collect();
    }
    // Responses to one document share their prompt, so together they read it once.
    written.sort_by_cached_key(|row| digest(&format!("{} {}", options.seed, row.document)));
    let (own, written) = (Parts::split(own, "to answer")?, Parts::split(written, "with a response")?);

    let paper = setup.preset == Some(Preset::Paper);
    let engine = &setup.start(|engine| {
        engine.mode = Some(Mode::Off);
        engine.max_running = engine.max_running.max(MAX_BATCH * Teacher::MAX_DRAWS);
        if fits && !paper {
            engine.gradient_rows = Teacher::MAX_RESPONSES * (setup.max_tokens() + 1);
        }
    })?;
    let base = engine.profile().filter(|_| options.refine || !fits);
    ensure!(
        !options.refine || base.is_some_and(|base| base.learned_edit.is_some()),
        "--refine needs a profile with a learned edit, and there is none for this model; leave it out to learn one"
    );
    let cases = Cases::new(engine, setup.max_tokens());
    let check = |row: &Row| {
        let instruction = paper.then(|| paper_instruction(row));
        responses::check(engine, &cases.fixed(row, instruction.as_deref())?, row)
    };
    let rows = own.0.par_iter().chain(&written.0).flatten();
    rows.map(check).find_first(Result::is_err).transpose()?;
    // The paper's prompts and greedy answers would only repeat.
    let plan = Plan::new(own.0[0].len(), if paper { Some(1) } else { options.passes }, engine.device());
    // A profile that has source heads keeps them, unless there are rows to answer.
    let has_heads = engine.profile().is_some_and(|base| !base.source_heads.is_empty());
    let probed = if own.len() > 0 || has_heads { &own.0[0] } else { &written.0[0] };
    let needs_judge = own.0.iter().flatten().any(|row| row.answers.is_empty() && fits)
        || written.0.iter().flatten().flat_map(|row| &row.written).any(|written| written.spans.is_none());
    let features = options.features.unwrap_or(if paper { Features::Lookback } else { Features::Hidden });
    let hashes: Vec<_> = data.iter().map(|file| &file.sha256).collect();
    let scope = if engine.device() == Device::Cuda { Scope::Strict } else { Scope::Quick };
    let key = format!(
        "calibrate {} {hashes:?} {features} {scope:?} {fits} {} {} {}{}",
        setup.fingerprint(engine),
        plan.passes,
        options.max_rows,
        options.seed,
        base.map(|base| digest(&base.to_json())).unwrap_or_default()
    );
    let mut run = Run {
        options,
        engine,
        cases,
        model: ModelId { name: public_name(&setup.engine.model), ..engine.identity().clone() },
        features,
        judge: needs_judge.then(|| Judge::load(setup, engine, scope)).transpose()?,
        journal: Journal::open(&setup.work, &key)?,
        progress: Progress::new(
            if fits { plan.passes * own.0[0].len() + own.0[1].len() } else { 0 }
                + written.len()
                + probed.len().min(sources::MAX_ROWS),
        ),
        plan,
        results: BTreeMap::new(),
        dropped: 0,
    };

    let mut profile = match base {
        Some(base) if !fits => Profile { format: Profile::FORMAT, model: run.model.clone(), ..base.clone() },
        _ => run.own_answers(&own, base)?,
    };
    if !probed.is_empty() {
        profile.source_heads = run.source_heads(&profile, probed)?;
    }
    if written.len() > 0 {
        profile.response_detector = Some(run.responses(&written)?);
    }
    if run.dropped > 0 {
        tracing::warn!(
            "{} of the judge's verdicts could not be read, and their answers were left out",
            run.dropped
        );
        run.record("verdicts dropped", run.dropped as f32);
    }
    let judge = run
        .judge
        .as_ref()
        .map(|judge| format!(". Answers with no gold label were model-labelled by {}", judge.name()));
    let preset = if paper { " --preset paper" } else { "" };
    let passes =
        if fits && run.plan.passes > 1 { format!(" --passes {}", run.plan.passes) } else { String::new() };
    let verb = base.map_or("Made", |_| if fits { "Refined" } else { "Extended" });
    let origin = format!(
        "{} {verb} by game calibrate{preset}{passes} from {count} rows in {} weights{}.",
        profile.origin,
        setup.engine.weights,
        judge.unwrap_or_default()
    );
    profile.origin = origin.trim_start().to_owned();
    profile.results.append(&mut run.results);
    profile.data.retain(|known| !data.contains(known));
    profile.data.extend(data);
    profile.check()?;
    profiles::write(&profile, out)?;
    if !setup.keep_work {
        run.journal.remove();
    }
    Ok(profile)
}

/// Checks every row, and keeps a shuffled sample.
fn read(
    Calibration { setup, out, max_rows, passes, seed, refine, .. }: &Calibration,
) -> anyhow::Result<(Vec<Row>, Vec<DataFile>)> {
    ensure!(*max_rows > 0 && setup.max_tokens() > 0, "--max-rows and --max-tokens must be at least 1");
    ensure!(
        passes.is_none_or(|passes| (1..=MAX_PASSES).contains(&passes)),
        "--passes must be from 1 to {MAX_PASSES}"
    );
    ensure!(
        !(*refine && setup.preset.is_some()),
        "--preset paper learns no edit, so it cannot go with --refine"
    );
    ensure!(!out.is_dir(), "--out must name a file, and {} is a folder", out.display());
    let folder = std::path::absolute(out)?.parent().map(Path::to_owned).unwrap_or_default();
    ensure!(folder.is_dir(), "--out is in {}, which does not exist", folder.display());
    let (mut sample, mut data) = (Reservoir::new(*max_rows), Vec::new());
    for path in &setup.data {
        ensure!(
            !out.exists() || out.canonicalize().ok() != path.canonicalize().ok(),
            "--out is a data file, which would be lost"
        );
        data.push(dataset::read(path, |row| sample.push(row))?);
    }
    if sample.items.len() < FEW_ROWS {
        tracing::warn!(
            "there are {} rows, and under {FEW_ROWS} the edit may gain little",
            sample.items.len()
        );
    }
    if sample.seen > *max_rows {
        tracing::info!("using a sample of {max_rows} of the {} rows; --max-rows changes that", sample.seen);
    }
    sample.items.shuffle(&mut ChaCha8Rng::seed_from_u64(*seed));
    Ok((sample.items, data))
}

/// Makes a least and a most prompt length cover these too.
fn widen([least, most]: &mut [usize; 2], cases: &[Case]) {
    for case in cases {
        (*least, *most) = (case.prompt_tokens.min(*least), case.prompt_tokens.max(*most));
    }
}

impl Run<'_> {
    fn is_paper(&self) -> bool {
        self.options.setup.preset == Some(Preset::Paper)
    }

    fn record(&mut self, name: &str, value: f32) {
        self.results.insert(name.to_owned(), (f64::from(value) * 1e4).round() / 1e4);
    }

    fn record_ablations(&mut self, name: &str, ablations: [Ablation; 2]) {
        for (unit, ablation) in ["chunk", "answer"].into_iter().zip(ablations) {
            for (features, auroc) in ablation {
                self.record(&format!("{name} {unit} AUROC, features up to {features}"), auroc);
            }
        }
    }

    /// Each step has random numbers of its own, so that a resumed run draws the same.
    fn rng(&self, step: &str) -> ChaCha8Rng {
        let key = digest(&format!("{} {step}", self.options.seed));
        ChaCha8Rng::seed_from_u64(u64::from_str_radix(&key[..16], 16).expect("a digest is hexadecimal"))
    }

    fn cases(&self, rows: &[Row], others: &[Row], rng: &mut ChaCha8Rng) -> anyhow::Result<Vec<Case>> {
        let (cases, paper) = (&self.cases, self.is_paper());
        let case = |(row, seed)| match paper {
            true => cases.fixed(row, Some(&paper_instruction(row))),
            false => cases.varied(row, others, &mut ChaCha8Rng::seed_from_u64(seed)),
        };
        let seeds: Vec<u64> = rows.iter().map(|_| rng.random()).collect();
        rows.par_iter().zip(seeds).map(case).collect()
    }

    /// Fits all that concerns the model's own answers. The edit starts from that of `base`, and the rest of it is kept.
    fn own_answers(
        &mut self,
        Parts([training, validation]): &Parts,
        base: Option<&Profile>,
    ) -> anyhow::Result<Profile> {
        let (Plan { passes, batch }, order) =
            (self.plan, self.plan.order(training.len(), &mut self.rng("order")));
        let start = base.and_then(|base| base.learned_edit.as_ref());
        let start =
            start.map_or_else(|| vec![HeadEdit::default(); self.model.all_heads()], |edit| edit.concat());
        let mut learner = (!self.is_paper())
            .then(|| Learner::new(&start, order.len().div_ceil(batch), batch))
            .transpose()?;
        let covered = base.and_then(|base| base.coverage.as_ref());
        let mut lengths = covered.map_or([usize::MAX, 0], |coverage| coverage.prompt_tokens);
        let (mut plain, mut edited) = (Samples::new(), Samples::new());
        let (model, features) = (self.model.clone(), self.features);
        let profile = |edit: &[HeadEdit]| blank(&model, features, edit);
        for (step, indices) in order.chunks(batch).enumerate() {
            let rows = &Vec::from_iter(indices.iter().map(|&index| training[index].clone()));
            let name = format!("lesson-{step}");
            let rng = &mut self.rng(&name);
            let cases = self.cases(rows, training, rng)?;
            widen(&mut lengths, &cases);
            let mut teacher =
                Teacher { engine: self.engine, profile: &profile, judge: self.judge.as_mut(), passes };
            let lesson = self.journal.entry(&name, || teacher.teach(&cases, learner.as_ref(), rng))?;
            learner.iter_mut().try_for_each(|learner| learner.step(&lesson))?;
            self.dropped += lesson.dropped;
            for (&index, [as_plain, as_edited]) in indices.iter().zip(lesson.samples) {
                let held_out = is_held_out(index, training.len());
                // What marks a wrong answer changes little with the edit, so more answers help more than closer ones.
                if learner.is_some() && !held_out {
                    as_plain.iter().for_each(|sample| edited.push(sample.clone(), false));
                }
                as_edited.into_iter().for_each(|sample| edited.push(sample, held_out));
                as_plain.into_iter().for_each(|sample| plain.push(sample, held_out));
            }
            self.progress
                .advance(rows.len(), &learner.as_ref().map_or("drawing answers".into(), Learner::status));
        }

        let dropped = format!("{} verdicts could not be read", self.dropped);
        let fit = |features| plain.fit("plain attention", &model, features);
        let Fitted { detector, ablations } =
            if self.dropped > 0 { fit(features).context(dropped)? } else { fit(features)? };
        let lookback = (features > Features::Lookback).then(|| fit(Features::Lookback)).transpose()?;
        self.record_ablations("plain", ablations);
        let mut profile = Profile {
            lookback_detector: lookback.map(|fitted| fitted.detector),
            ..Profile::new(model.clone(), detector)
        };
        if let Some(base) = base.cloned() {
            (profile.origin, profile.data, profile.results) = (base.origin, base.data, base.results);
            profile.results.retain(|name, _| name.starts_with("response "));
            profile.response_detector = base.response_detector;
        }
        let mut temperature = [0.0; 2];
        if let Some(learner) = learner {
            let Fitted { detector, ablations } = edited.fit("edited attention", &model, features)?;
            self.record_ablations("edited", ablations);
            steer(&mut profile, &learner.edit()?, detector);
            temperature[1] = Teacher::MAX_TEMPERATURE;
        }
        profile.coverage =
            Some(Coverage { prompt_tokens: lengths, temperature, chunk_size: [STEER.chunk_size; 2] });
        self.validate(profile, validation)
    }
}

/// Makes a profile steer with `edit`, under which `detector` scores.
fn steer(profile: &mut Profile, edit: &[HeadEdit], detector: Detector) {
    profile.learned_edit = Some(edit.chunks(profile.model.heads).map(Vec::from).collect());
    profile.edited_detectors = vec![EditedDetector { edit: STEER.edit_key(STEER.eta), detector }];
    profile.defaults = STEER;
}

/// A profile that scores nothing, but has the engine gather `features`. `edit` may be empty.
pub(crate) fn blank(model: &ModelId, features: Features, edit: &[HeadEdit]) -> Profile {
    let detector = Detector { weights: vec![0.0; model.feature_len(features)], intercept: 0.0, answer: None };
    let mut profile = Profile::new(model.clone(), detector.clone());
    profile.response_detector = Some(ResponseDetector {
        detector: detector.clone(),
        flag_below: 0.0,
        coverage: None,
        neighbours: None,
    });
    if !edit.is_empty() {
        steer(&mut profile, edit, detector);
    }
    profile
}
