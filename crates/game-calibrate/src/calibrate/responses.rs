//! The detector for responses that were written elsewhere.

use anyhow::Context;
use game_core::{Coverage, NEIGHBOURHOOD, ResponseDetector, neighbourhoods};
use game_engine::{Engine, Request, Response};

use super::{BATCH, Parts, Run, STEER, blank, is_held_out};
use crate::answer::Answer;
use crate::case::Case;
use crate::dataset::{Row, Written};
use crate::detectors::{Fitted, Sample, Samples, scored};
use crate::judge::Claim;
use crate::label::Label;
use crate::regression::Regression;

/// Just enough to keep the weights finite where the chunks can be told apart without error.
const NEIGHBOUR_PENALTY: f64 = 1e-4;

fn reading(case: &Case, written: &Written) -> Request {
    Request { features: true, ..case.reading(Response::Text(written.text.clone())) }
}

/// Checks that the row's response, if it has one, fits after its prompt.
pub fn check(engine: &Engine, case: &Case, row: &Row) -> anyhow::Result<()> {
    row.written
        .iter()
        .try_for_each(|written| engine.prompt_tokens(&reading(case, written)).map(drop))
        .with_context(|| row.place.clone())
}

impl Run<'_> {
    pub(super) fn responses(
        &mut self,
        Parts([training, validation]): &Parts,
    ) -> anyhow::Result<ResponseDetector> {
        let (mut samples, mut lengths) = (Samples::new(), [usize::MAX, 0]);
        for (step, rows) in training.chunks(BATCH).enumerate() {
            for sample in self.read(&format!("responses-{step}"), rows, &mut lengths)? {
                samples.push(sample, is_held_out(step, training.len().div_ceil(BATCH)));
            }
        }
        let Fitted { detector, ablations } = samples.fit("responses", &self.model, self.features)?;
        self.record_ablations("response", ablations);
        // On the rows that it was fitted on, the detector is too sure of itself to need any neighbour.
        let mut examples = Vec::new();
        for (step, rows) in validation.chunks(BATCH).enumerate() {
            for sample in self.read(&format!("responses-validation-{step}"), rows, &mut lengths)? {
                let (scores, labels): (Vec<_>, Vec<_>) =
                    scored(&detector, &sample.chunks).into_iter().unzip();
                examples.extend(neighbourhoods(scores).into_iter().map(Vec::from).zip(labels));
                samples.push(sample, false);
            }
        }
        let (means, scales) = (&[0.0; NEIGHBOURHOOD], &[1.0; NEIGHBOURHOOD]);
        let neighbours =
            Regression { examples: &examples, means, scales, penalty: NEIGHBOUR_PENALTY }.fit()?;
        // No temperature applies to text that is already written.
        let coverage =
            Coverage { prompt_tokens: lengths, temperature: [0.0, 2.0], chunk_size: [STEER.chunk_size; 2] };
        let flag_below = self.check_detector("response ", &scored(&neighbours, &examples))?;
        Ok(ResponseDetector {
            // Spans are scarce, so once it has passed, it learns from the validation rows too.
            detector: samples.fit("all responses", &self.model, self.features)?.detector,
            flag_below,
            coverage: Some(coverage),
            neighbours: Some(neighbours),
        })
    }

    /// Widens `lengths` to cover the prompts.
    fn read(&mut self, name: &str, rows: &[Row], lengths: &mut [usize; 2]) -> anyhow::Result<Vec<Sample>> {
        let cases =
            rows.iter().map(|row| self.cases.for_response(row)).collect::<anyhow::Result<Vec<_>>>()?;
        super::widen(lengths, &cases);
        let engine = self.engine.with_profile(blank(&self.model, self.features, &[]))?;
        let samples: Vec<Sample> = self.journal.entry(name, || {
            let pairs = || cases.iter().zip(rows.iter().flat_map(|row| &row.written));
            let answers = Answer::to_all(pairs().map(|(case, written)| (&engine, reading(case, written))))?;
            let unlabelled = pairs().filter(|(_, written)| written.spans.is_none());
            let claims: Vec<_> =
                unlabelled.map(|(case, written)| Claim { case, text: &written.text, whole: true }).collect();
            let mut verdicts =
                self.judge.as_mut().map(|judge| judge.judge(&claims)).transpose()?.into_iter().flatten();
            let labels = pairs().map(|(_, written)| match written.spans.clone() {
                Some(spans) => Some(Label { spans, unread: None }),
                None => verdicts.next().flatten(),
            });
            Ok(answers
                .iter()
                .zip(labels)
                .filter_map(|(answer, label)| Some(Sample::new(answer, &label?)))
                .collect())
        })?;
        self.dropped += rows.len() - samples.len();
        self.progress.advance(rows.len(), "reading responses");
        Ok(samples)
    }
}
