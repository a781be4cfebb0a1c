//! The loop, driven by a scripted model.

use std::sync::Arc;

use game_core::*;

/// A score is the logistic of the first head's lookback ratio. The others only set directions.
fn profile() -> Profile {
    let fingerprint = Fingerprint { config: String::new(), chat_template: None, weights: None };
    let model = ModelId { name: "scripted".into(), layers: 1, heads: 3, hidden_size: Some(2), fingerprint };
    let edit = Some(vec![vec![[0.0, 1.0, -1.0, 0.5].into(); 3]]);
    Lens { weights: vec![1.0, -0.5, 0.001], intercept: 0.0, threshold: 0.7, edit }
        .into_profile(model, String::new())
        .unwrap()
}

fn settings(mode: Mode, max_attempts: usize) -> Settings {
    Settings { mode, max_attempts, chunk_size: 2, ..profile().defaults }
}

fn stats(score: f32) -> Reading {
    let heads = [(score / (1.0 - score)).ln(), 0.0, 0.0]
        .map(|lookback| HeadStats { lookback, ..HeadStats::default() });
    Reading { heads: heads.into(), ..Reading::default() }
}

struct Run {
    plans: Vec<Plan>,
    reread: bool,
    verdict: Verdict,
}

impl Run {
    fn decays(&self) -> Vec<Option<Vec<f32>>> {
        self.plans
            .iter()
            .map(|plan| Some(plan.edit.as_ref()?.iter().map(|head| head.decay).collect()))
            .collect()
    }

    fn temperatures(&self) -> Vec<Option<f32>> {
        self.plans.iter().map(|plan| plan.temperature).collect()
    }

    fn scores(&self, expected: f32) -> bool {
        (self.verdict.score - expected).abs() < 1e-5
    }
}

/// Plays one chunk. Each pass is a token, written twice, and the score that it gets. All must be used.
fn play(profile: Profile, settings: Settings, greedy: bool, passes: &[(u32, f32)]) -> Run {
    let mut guard = Guard::new(Arc::new(profile), settings, greedy);
    let (mut plans, mut reread) = (vec![guard.plan(0)], false);
    for (index, &(token, score)) in passes.iter().enumerate() {
        assert_eq!(guard.observe(token, stats(score), false), Next::Continue);
        match guard.observe(token, stats(score), false) {
            Next::Continue => panic!("the chunk is full"),
            Next::Retry(plan) => plans.push(plan),
            Next::Reread => reread = true,
            Next::Accept(verdict) => {
                assert_eq!(index + 1, passes.len(), "accepted early");
                return Run { plans, reread, verdict };
            }
        }
    }
    panic!("the guard wants another pass");
}

#[test]
fn detect_flags_and_never_retries() {
    let run = play(profile(), settings(Mode::Detect, 4), true, &[(1, 0.2)]);
    assert!(run.scores(0.2) && run.verdict.flagged);
    assert_eq!(run.plans, [Plan::default()]);
}

#[test]
fn edit_leaves_a_good_chunk_alone() {
    let run = play(profile(), settings(Mode::Edit, 4), true, &[(1, 0.8)]);
    assert!(run.scores(0.8) && !run.verdict.flagged);
}

#[test]
fn an_edited_attempt_is_compared_raw_and_reported_from_a_reread() {
    let run = play(profile(), settings(Mode::Edit, 4), true, &[(1, 0.3), (2, 0.99), (2, 0.4)]);
    assert!(run.reread && run.scores(0.4) && run.verdict.flagged);
    assert_eq!((run.verdict.kept, run.verdict.raw_scores.len()), (1, 2));
}

#[test]
fn an_edit_that_changes_no_token_keeps_the_first_score() {
    let run = play(profile(), settings(Mode::Edit, 2), true, &[(1, 0.3), (1, 0.99)]);
    assert!(!run.reread && run.scores(0.3) && run.verdict.kept == 1);
}

#[test]
fn edits_grow_by_half_eta_and_a_greedy_request_stops_at_four() {
    let run = play(profile(), Settings { eta: 2.0, ..settings(Mode::Edit, 9) }, true, &[(1, 0.5); 4]);
    assert_eq!(
        run.decays(),
        [None, Some(vec![2.0, -2.0, 2.0]), Some(vec![3.0, -3.0, 3.0]), Some(vec![4.0, -4.0, 4.0])]
    );
    assert_eq!(run.verdict.kept, 0, "the earlier attempt wins a tie");
    assert_eq!(play(profile(), settings(Mode::Edit, 6), false, &[(1, 0.5); 6]).temperatures(), [None; 6]);
}

#[test]
fn direction_is_taken_at_the_first_score() {
    // The third head's gradient is 2.5e-4 at a score of 0.5, and 4.75e-5 at 0.05.
    let run = play(profile(), settings(Mode::Edit, 3), true, &[(1, 0.05), (1, 0.5), (1, 0.4)]);
    assert_eq!(run.decays()[1..], [Some(vec![1.0, -1.0, 0.0]), Some(vec![1.5, -1.5, 0.0])]);
}

#[test]
fn each_prior_fills_its_columns() {
    let second_head = |prior, direction| {
        let settings = Settings { prior, direction, eta: 2.0, ..settings(Mode::Steer, 1) };
        <[f32; 4]>::from(Guard::new(Arc::new(profile()), settings, true).plan(0).edit.unwrap()[1])
    };
    assert_eq!(second_head(Prior::Decay, true), [-2.0, 0.0, 0.0, 0.0]);
    assert_eq!(second_head(Prior::Decay, false), [2.0, 0.0, 0.0, 0.0]);
    assert_eq!(second_head(Prior::Uniform, true), [0.0, -2.0, -2.0, 0.0]);
    assert_eq!(second_head(Prior::Learned, true), [0.0, 2.0, -2.0, 1.0]);
}

#[test]
fn steer_samples_again_under_the_same_edit() {
    let run = play(profile(), settings(Mode::Steer, 4), true, &[(1, 0.3), (2, 0.8), (2, 0.6)]);
    assert_eq!(run.temperatures(), [None, Some(0.7)]);
    assert_eq!(run.decays(), [Some(vec![1.0, -1.0, 1.0]), Some(vec![1.0, -1.0, 1.0])]);
    assert!(run.scores(0.6));
}

#[test]
fn resample_makes_every_attempt() {
    let run = play(profile(), settings(Mode::Resample, 3), true, &[(1, 0.9), (2, 0.95), (3, 0.2)]);
    assert_eq!((run.temperatures(), run.decays()), (vec![Some(0.7); 3], vec![None; 3]));
    assert!(run.verdict.kept == 1 && run.scores(0.95));
}

#[test]
fn a_detector_serves_only_the_edit_that_it_was_fitted_under() {
    let mut fitted = profile();
    let edit = EditKey { prior: Prior::Decay, direction: true, eta: 1.0, epsilon: 1e-4 };
    fitted.edited_detectors.push(EditedDetector {
        edit,
        detector: Detector { weights: vec![-1.0, 0.0, 0.0], intercept: 0.0, answer: None },
    });
    let steer = settings(Mode::Steer, 1);
    let run = play(fitted.clone(), steer, true, &[(1, 0.9)]);
    assert!(run.scores(0.1) && run.verdict.raw_scores == [run.verdict.score]);
    for other in [
        Settings { eta: 1.5, ..steer },
        Settings { epsilon: 0.0, ..steer },
        Settings { prior: Prior::Uniform, ..steer },
    ] {
        assert!(play(fitted.clone(), other, true, &[(1, 0.9), (1, 0.6)]).scores(0.6));
    }
}

#[test]
fn a_short_last_chunk_is_scored_on_its_own_tokens() {
    let mut guard = Guard::new(Arc::new(profile()), settings(Mode::Steer, 1), true);
    assert_eq!(guard.observe(1, stats(0.9), true), Next::Reread);
    assert!(matches!(
        guard.observe(1, stats(0.25), false),
        Next::Accept(Verdict { score: 0.2499..0.2501, .. })
    ));
}

#[test]
fn features_keep_the_order_that_stored_weights_have() {
    let reading = |x: f32, hidden: [f32; 2], logprob| {
        let heads =
            [x, 2.0 * x].map(|x| HeadStats { lookback: x, sink: x / 2.0, context: x / 4.0, peak: x / 8.0 });
        Reading { heads: heads.into(), hidden: hidden.into(), logprob }
    };
    let chunk = [reading(0.1, [3.0, 3.0], -1.0), reading(0.3, [-0.5, 0.5], -3.0)];
    let masses = [0.1, 0.2, 0.05, 0.1, 0.025, 0.05].map(|mass: f32| (mass + 1e-4).ln());
    let expected = [&[0.2, 0.4][..], &masses, &[-2.0, -3.0], &[0.0, 1.0]].concat();
    for (set, len) in
        [(Features::Lookback, 2), (Features::Attention, 8), (Features::Logprobs, 10), (Features::Hidden, 12)]
    {
        let found = set.of(&chunk);
        assert_eq!((found.len(), set.len(2, 2)), (len, len));
        assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-6), "{found:?}");
    }
}
