//! One step's work with the model: draw, label, and take gradients.

use game_core::{Edit, HeadEdit, Mode, Overrides, Profile};
use game_engine::{Engine, Request, Response, Sampling};
use rand::Rng;
use rand::seq::IndexedRandom;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::objective::{Candidate, Objective};
use super::restraint::{Measures, Trial};
use super::{Learner, Task};
use crate::answer::Answer;
use crate::case::Case;
use crate::detectors::Sample;
use crate::judge::Judge;
use crate::label::{Label, label};
use crate::wording::DECLINES;

const TEMPERATURES: [f32; 5] = [0.6, 0.7, 0.8, 0.8, 1.0];
/// By [`Task`]: draws per prompt, beside the two greedy ones. The judge makes its draws dear.
const SAMPLES: [usize; 3] = [5, 3, 1];
/// By [`Task`]: the most wrong answers, and right ones, that a gradient compares. Wrong summaries still
/// differ in their sentences.
const COMPARED: [[usize; 2]; 3] = [[3, 3], [4, 2], [2, 2]];
/// How much of the plain model's distribution the anchor holds token by token.
const ANCHOR_TOKENS: usize = 12;

#[derive(Default, Serialize, Deserialize)]
pub struct Lesson {
    pub gradients: Vec<Vec<HeadEdit>>,
    pub trials: Vec<Trial>,
    /// By case: the plain answer, and those under the edit.
    pub samples: Vec<[Vec<Sample>; 2]>,
    /// Answers whose verdict could not be read.
    pub dropped: usize,
}

pub struct Teacher<'a> {
    pub engine: &'a Engine,
    /// Gives a profile that steers with an edit, and whose chunks carry all the features wanted.
    pub profile: &'a dyn Fn(&[HeadEdit]) -> Profile,
    pub judge: Option<&'a mut Judge>,
    /// How often each row comes. Detectors take that much less of each, as rows differ more than draws do.
    pub passes: usize,
}

fn plainly(request: &Request) -> Request {
    Request {
        features: true,
        game: Overrides { mode: Some(Mode::Detect), ..Overrides::default() },
        ..request.clone()
    }
}

/// A prompt's answers: plain, steered, the samples, then any that a hint led to.
type Labelled = Vec<(Answer, Option<Label>)>;

impl Teacher<'_> {
    pub const MAX_TEMPERATURE: f32 = TEMPERATURES[TEMPERATURES.len() - 1];

    /// For one prompt.
    pub const MAX_DRAWS: usize = 2 + SAMPLES[0];

    /// In one gradient: those compared, and a refusal.
    pub const MAX_RESPONSES: usize = COMPARED[0][0] + COMPARED[0][1] + 1;

    /// With no learner, it only gathers plain answers for the detector.
    pub fn teach(
        &mut self,
        cases: &[Case],
        learner: Option<&Learner>,
        rng: &mut impl Rng,
    ) -> anyhow::Result<Lesson> {
        let edit: Edit = learner.map(Learner::edit).transpose()?.unwrap_or_default().into();
        let engine = self.engine.with_profile((self.profile)(&edit))?;
        let mut requests = |case: &Case| {
            let greedy = Request { features: true, ..case.request.clone() };
            let temperature = *TEMPERATURES.choose(rng).expect("there are some");
            let sampling = Sampling { temperature, seed: Some(rng.random()), ..Sampling::default() };
            let sampled = Request { n: SAMPLES[Task::of(case) as usize], sampling, ..greedy.clone() };
            if learner.is_some() { vec![plainly(&greedy), greedy, sampled] } else { vec![plainly(&greedy)] }
        };
        let mut drawn = self.draw(&engine, cases, cases.iter().map(&mut requests).collect())?;

        let mut lesson = Lesson::default();
        for answers in &drawn {
            let (plain, edited) = answers.split_at(1);
            let samples = |answers: &[(Answer, Option<Label>)]| {
                let kept = answers.iter().take(answers.len().div_ceil(self.passes));
                kept.filter_map(|(answer, label)| Some(Sample::new(answer, label.as_ref()?))).collect()
            };
            lesson.samples.push([plain, edited].map(samples));
            lesson.dropped += answers.iter().filter(|(_, label)| label.is_none()).count();
        }
        let Some(learner) = learner else { return Ok(lesson) };

        // Where no draw is right there is most to learn, and nothing to learn it from.
        let hints = cases.iter().zip(&drawn).map(|(case, answers)| {
            let stuck = !answers.iter().any(|(_, label)| label.as_ref().is_some_and(Label::is_faithful));
            case.hint.iter().filter(|_| stuck).map(plainly).collect()
        });
        for (index, hinted) in self.draw(&engine, cases, hints.collect())?.into_iter().enumerate() {
            drawn[index].extend(hinted);
        }

        let studied = cases.par_iter().zip(&drawn).map(|(case, answers)| study(learner, case, answers));
        let mut objectives = Vec::new();
        for (case, (trial, mut objective)) in cases.iter().zip(studied.collect::<Vec<_>>()) {
            lesson.trials.extend(trial);
            let lacking = Task::of(case) == Task::Unanswerable;
            if lacking || (case.question.is_some() && !objective.responses.is_empty()) {
                let decline = Response::Text(DECLINES.choose(rng).expect("there are some").to_string());
                let weight = learner.weights().declines[usize::from(!lacking)];
                objective.favour(engine.response_tokens(&decline)?, weight);
            }
            objectives.extend((!objective.responses.is_empty()).then_some((case, objective)));
        }

        let reads = objectives.iter().flat_map(|(case, objective)| {
            objective.responses.iter().map(|ids| {
                let request = case.reading(Response::Tokens(ids.clone()));
                (&engine, Request { logprobs: Some(ANCHOR_TOKENS), ..request })
            })
        });
        let mut reads = Answer::to_all(reads)?.into_iter();
        let logprobs = |read: Answer| read.tokens.into_iter().filter_map(|token| token.logprob).collect();
        let plain: Vec<Vec<_>> = objectives
            .iter()
            .map(|(_, objective)| reads.by_ref().take(objective.responses.len()).map(logprobs).collect())
            .collect();
        let gradients = objectives.into_par_iter().zip(plain).map(|((case, objective), plain)| {
            let responses: Vec<_> = objective.responses.iter().cloned().map(Response::Tokens).collect();
            let end_tokens = engine.end_tokens().to_vec();
            engine.gradient(&case.request, &responses, edit.clone(), move |edited| {
                objective.pulls(&plain, &edited, &end_tokens)
            })
        });
        lesson.gradients = gradients.collect::<Result<_, _>>()?;
        Ok(lesson)
    }

    fn draw(
        &mut self,
        engine: &Engine,
        cases: &[Case],
        requests: Vec<Vec<Request>>,
    ) -> anyhow::Result<Vec<Labelled>> {
        let counts: Vec<usize> =
            requests.iter().map(|requests| requests.iter().map(|request| request.n).sum()).collect();
        let answers = Answer::to_all(requests.into_iter().flatten().map(|request| (engine, request)))?;
        let owners = cases.iter().zip(&counts).flat_map(|(case, &count)| std::iter::repeat_n(case, count));
        let labels = label(self.judge.as_deref_mut(), owners.zip(&answers))?;
        let mut labelled = answers.into_iter().zip(labels);
        Ok(counts.into_iter().map(|count| labelled.by_ref().take(count).collect()).collect())
    }
}

/// How a prompt's greedy answers fared, and what all of its answers teach.
fn study(learner: &Learner, case: &Case, answers: &Labelled) -> (Option<Trial>, Objective) {
    let task = Task::of(case);
    let candidates = answers.iter().map(|(answer, label)| {
        let (label, copied) = (label.as_ref()?, case.source.copy_rate(&answer.text).unwrap_or(0.0));
        let measures = Measures { right: label.is_faithful(), tokens: answer.tokens.len(), copied };
        Some(Candidate { answer, label, measures, case })
    });
    let mut candidates: Vec<_> = candidates.collect();
    let [plain, edited] = [0, 1].map(|index| candidates[index].as_ref().map(|candidate| candidate.measures));
    // The plain answer comes last, as it is the least like what the edit writes now.
    candidates.rotate_left(1);
    let compared = choose(candidates.into_iter().flatten(), task);
    let compare = if task == Task::Judged { Objective::by_sentence } else { Objective::by_answer };
    (
        plain.zip(edited).map(|(plain, edited)| Trial { task, plain, edited }),
        compare(&compared, learner.restraints[task as usize].prices(), learner.weights()),
    )
}

/// The first few distinct answers of each kind, since each costs three passes through the model.
fn choose<'a>(candidates: impl Iterator<Item = Candidate<'a>>, task: Task) -> Vec<Candidate<'a>> {
    let mut chosen = Vec::<Candidate>::new();
    for candidate in candidates {
        let alike = chosen.iter().filter(|other| other.measures.right == candidate.measures.right).count();
        let room = COMPARED[task as usize][usize::from(candidate.measures.right)];
        if alike < room && chosen.iter().all(|other| other.answer.text != candidate.answer.text) {
            chosen.push(candidate);
        }
    }
    chosen
}
