//! Tries settings on documents that were not fitted on, and makes the best the default.

use anyhow::{Context, ensure};
use game_core::{Detector, EditKey, EditedDetector, Mode, Profile, Settings, logit, sigmoid};
use game_engine::Request;

use super::choose::{Outcome, choose, name};
use super::{MIN_AUROC, Run, STEER};
use crate::answer::Answer;
use crate::dataset::Row;
use crate::detectors::{Sample, recentre, scored};
use crate::label::label;
use crate::learn::Task;
use crate::statistics::{self, auroc, flagging};

/// Prompt tokens that take as long as one written token. A GPU reads more, so its prompts hide less.
const PREFILL_SPEED: f32 = 10.0;

/// Plain decoding, then the others, simplest first.
const CANDIDATES: [Settings; 7] = [
    Settings { mode: Mode::Detect, ..STEER },
    STEER,
    Settings { eta: 0.85, ..STEER },
    Settings { eta: 0.7, ..STEER },
    Settings { eta: 1.3, ..STEER },
    Settings { lambda: 0.4, max_attempts: 2, ..STEER },
    Settings { mode: Mode::Edit, lambda: 0.6, max_attempts: 2, ..STEER },
];

fn first_edit(settings: &Settings) -> Option<EditKey> {
    (settings.mode == Mode::Steer).then(|| settings.edit_key(settings.eta))
}

/// The detector that scores a first attempt under `settings`.
fn first_detector<'a>(profile: &'a mut Profile, settings: &Settings) -> &'a mut Detector {
    let edited = profile.edited_detectors.iter_mut().find(|edited| Some(edited.edit) == first_edit(settings));
    edited.map_or(&mut profile.detector, |edited| &mut edited.detector)
}

impl Run<'_> {
    pub(super) fn validate(&mut self, mut profile: Profile, rows: &[Row]) -> anyhow::Result<Profile> {
        // With the paper's preset there is no learned edit to name.
        let paper = [Settings { prior: Settings::PAPER.prior, ..CANDIDATES[0] }];
        let candidates = if self.is_paper() { &paper[..] } else { &CANDIDATES };
        // Each strength starts from the one fitted detector, and is then centred on its own answers.
        for settings in candidates.iter().filter(|settings| settings.eta != STEER.eta) {
            let detector = profile.edited_detectors[0].detector.clone();
            profile.edited_detectors.push(EditedDetector { edit: settings.edit_key(settings.eta), detector });
        }
        let outcomes = self.outcomes(&profile, candidates, rows)?;
        self.record("validation rows", rows.len() as f32);
        let chosen = choose(candidates, &outcomes, |name, value| self.record(&name, value));
        if chosen == 0 && !self.is_paper() {
            tracing::warn!(
                "no setting beat plain decoding on the validation rows, so the profile's mode is detect"
            );
        }

        let mut shifts = Vec::new();
        for (settings, outcomes) in
            candidates.iter().zip(&outcomes).filter(|(settings, _)| settings.max_attempts == 1)
        {
            let samples: Vec<_> = outcomes.iter().flat_map(|outcome| &outcome.sample).collect();
            let detector = first_detector(&mut profile, settings);
            shifts.push((
                first_edit(settings),
                if self.is_paper() { 0.0 } else { recentre(detector, &samples) },
            ));
            let answers = samples.iter().flat_map(|sample| &sample.answer);
            if let Some(auroc) =
                detector.answer.as_ref().and_then(|detector| auroc(&scored(detector, answers)))
            {
                self.record(&format!("{}: answer AUROC", name(settings)), auroc);
            }
        }
        // A candidate's settings and scores, as they are now that its detector has moved.
        let settle = |index: usize| {
            let settings = candidates[index];
            let shift = shifts
                .iter()
                .find(|(edit, _)| *edit == first_edit(&settings))
                .map_or(0.0, |(_, shift)| *shift);
            let moved = |score: f32| sigmoid(logit(score) + shift);
            let chunks = outcomes[index].iter().flat_map(|outcome| &outcome.chunks);
            let scores: Vec<_> = chunks.map(|&(score, faithful)| (moved(score), faithful)).collect();
            // One attempt is given as λ = 0, so that a request can ask for retries with λ alone.
            let lambda = if settings.max_attempts == 1 {
                0.0
            } else {
                (100.0 * moved(settings.lambda)).round() / 100.0
            };
            let flag_below = flagging(&scores).map_or(0.0, |flagging| flagging.below);
            (Settings { lambda, flag_below, max_attempts: 2, ..settings }, scores)
        };

        let (defaults, scores) = settle(chosen);
        self.check_detector("", &scores)?;
        if self.is_paper() {
            profile.defaults = Settings { flag_below: defaults.flag_below, ..Settings::PAPER };
            return Ok(profile);
        }
        profile.defaults = defaults;
        profile.edited_detectors.retain(|edited| [STEER.eta, defaults.eta].contains(&edited.edit.eta));
        for mode in [Mode::Detect, Mode::Steer, Mode::Edit, Mode::Resample]
            .into_iter()
            .filter(|&mode| mode != defaults.mode)
        {
            let first = candidates.iter().position(|settings| settings.mode == mode).unwrap_or(0);
            profile.other_modes.push(Settings { mode, ..settle(first).0 });
        }
        Ok(profile)
    }

    /// Fails if the chunks' scores are too poor to serve. Returns `flag_below`.
    pub(super) fn check_detector(
        &mut self,
        prefix: &str,
        chunks: &[statistics::Scored],
    ) -> anyhow::Result<f32> {
        let advice = "Give it more rows, rows on which the model is sometimes right and sometimes wrong, or a better judge";
        let (auroc, flagging) = auroc(chunks).zip(flagging(chunks)).with_context(|| {
            format!("the {} {prefix}validation chunks are all labelled alike, so the detector cannot be checked. {advice}", chunks.len())
        })?;
        ensure!(
            auroc > MIN_AUROC,
            "the {prefix}detector's AUROC is {auroc:.2} on {} validation chunks, where 0.5 is chance and over {MIN_AUROC} is needed, so no profile was written. {advice}",
            chunks.len()
        );
        for (name, value) in
            [("chunk AUROC", auroc), ("flag precision", flagging.precision), ("flag recall", flagging.recall)]
        {
            self.record(&format!("{prefix}{name}"), value);
        }
        Ok(flagging.below)
    }

    /// By candidate, then by row.
    fn outcomes(
        &mut self,
        profile: &Profile,
        candidates: &[Settings],
        rows: &[Row],
    ) -> anyhow::Result<Vec<Vec<Outcome>>> {
        let engines = candidates
            .iter()
            .map(|&defaults| self.engine.with_profile(Profile { defaults, ..profile.clone() }));
        let engines = engines.collect::<Result<Vec<_>, _>>()?;
        let mut outcomes: Vec<Vec<Outcome>> = candidates.iter().map(|_| Vec::new()).collect();
        for (step, batch) in rows.chunks(self.plan.batch).enumerate() {
            let name = format!("validation-{step}");
            let cases = self.cases(batch, rows, &mut self.rng(&name))?;
            let found: Vec<Outcome> = self.journal.entry(&name, || {
                let runs = || cases.iter().flat_map(|case| engines.iter().map(move |engine| (case, engine)));
                let answers = Answer::to_all(
                    runs().map(|(case, engine)| (engine, Request { features: true, ..case.request.clone() })),
                )?;
                let labels = label(self.judge.as_mut(), runs().map(|(case, _)| case).zip(&answers))?;
                let outcomes =
                    runs().zip(answers.iter().zip(labels)).map(|((case, engine), (answer, label))| Outcome {
                        task: Task::of(case),
                        right: label.as_ref().map(|label| label.is_faithful()),
                        sample: label
                            .as_ref()
                            .filter(|_| engine.defaults().max_attempts == 1)
                            .map(|label| Sample::new(answer, label)),
                        tokens: answer.tokens.len(),
                        copied: case.source.copy_rate(&answer.text),
                        time: case.prompt_tokens as f32 / PREFILL_SPEED
                            + (answer.tokens.len() + answer.discarded_tokens) as f32,
                        chunks: label.iter().flat_map(|label| label.chunks(answer)).collect(),
                    });
                Ok(outcomes.collect())
            })?;
            self.dropped += found.iter().filter(|outcome| outcome.right.is_none()).count();
            found
                .into_iter()
                .enumerate()
                .for_each(|(index, outcome)| outcomes[index % candidates.len()].push(outcome));
            self.progress.advance(batch.len(), "validating");
        }
        Ok(outcomes)
    }
}
