//! What calibration rests on: detectors on every feature, given responses, and gradients.

use game_core::{Detector, Edit, Features, HeadEdit, ResponseDetector, sigmoid};

use super::*;

/// Its detectors read every feature, and it has the same one for responses.
fn with_all_features(engine: &Engine) -> Engine {
    let (rng, mut profile) = (&mut ChaCha8Rng::seed_from_u64(3), engine.profile().unwrap().clone());
    let mut detector = |answer| {
        let weights =
            (0..engine.identity().feature_len(Features::Hidden)).map(|_| rng.random_range(-0.2..0.2));
        Detector { weights: weights.collect(), intercept: 0.0, answer }
    };
    let answer = Box::new(detector(None));
    profile.detector = detector(Some(answer));
    let detector = profile.detector.clone();
    profile.response_detector =
        Some(ResponseDetector { detector, flag_below: 0.5, coverage: None, neighbours: None });
    engine.with_profile(profile).unwrap()
}

#[test]
fn features_and_answer_scores_do_not_depend_on_the_load() {
    let alone =
        with_all_features(&start("qwen3", |options| (options.draft, options.max_running) = (false, 1)));
    let busy = with_all_features(&start("qwen3", |options| options.threads = 2));
    let requests: Vec<_> = random_requests(20, 60)
        .into_iter()
        .map(|request| Request { features: true, logprobs: None, ..request })
        .collect();
    let generations: Vec<_> = requests.iter().map(|request| busy.submit(request.clone()).unwrap()).collect();
    let (detector, mut scored) = (&alone.profile().unwrap().detector, 0);
    for (request, generation) in requests.iter().zip(generations) {
        let answers = collect(generation).0;
        assert_eq!(answers, collect(alone.submit(request.clone()).unwrap()).0, "{request:?}");
        for answer in answers.iter().filter(|answer| answer.chunks().next().is_some()) {
            let mut logit = 0.0;
            for (delta, chunk) in answer.deltas.iter().zip(answer.chunks()) {
                let features = chunk.features.as_ref().unwrap();
                assert_eq!(chunk.score, sigmoid(detector.logit(features)));
                // The mean log-probability, which a re-read must have too.
                assert!(features[32] < 0.0 && delta.tokens.iter().all(|token| token.logprob.is_none()));
                logit += detector.answer.as_ref().unwrap().logit(features) * delta.tokens.len() as f32;
            }
            let score = answer.deltas.last().unwrap().finish.unwrap().score.unwrap();
            assert!((score - sigmoid(logit / answer.ids().len() as f32)).abs() < 1e-5);
            scored += 1;
        }
    }
    assert!(scored > 40);
}

#[test]
fn reading_a_response_gives_what_writing_it_gave_in_one_step() {
    for family in ["llama3", "mistral", "phi3-long"] {
        let mut request = Request { features: true, ..plain((20..45).collect(), 70, Mode::Detect) };
        request.sampling = Sampling { temperature: 1.0, seed: Some(1), ..Sampling::default() };
        let written = ask(&with_all_features(&start(family, |_| {})), &request);
        let reader = with_all_features(&start(family, |_| {}));
        let response = Some(Response::Tokens(written.ids()));
        assert_eq!(ask(&reader, &Request { response, max_tokens: None, ..request }), written, "{family}");
        // LongRoPE starts again where it changes its factors.
        assert_eq!(when_idle(&reader).steps, 1 + u64::from(family == "phi3-long"), "{family}");
    }
}

#[test]
fn a_responses_chunks_are_scored_beside_their_neighbours_and_an_answers_are_not() {
    let alone = with_all_features(&start("llama3", |_| {}));
    let mut profile = alone.profile().unwrap().clone();
    // The next chunk's score, whatever its own.
    let next = Detector { weights: vec![0.0, 0.0, 1.0, 0.0], intercept: 0.0, answer: None };
    profile.response_detector.as_mut().unwrap().neighbours = Some(next);
    let beside = alone.with_profile(profile).unwrap();
    let request = plain((20..45).collect(), 30, Mode::Detect);
    assert_eq!(ask(&beside, &request), ask(&alone, &request));

    let request = Request { response: Some(Response::Tokens((50..90).collect())), ..request };
    let [own, moved] = [alone, beside].map(|engine| ask(&engine, &request));
    assert_eq!(moved.ids(), own.ids());
    let own: Vec<_> = own.chunks().map(|chunk| chunk.score).collect();
    assert!(own.len() == 5 && (own[0] - own[1]).abs() > 1e-3, "{own:?}");
    for (chunk, expected) in moved.chunks().zip([own[1], own[2], own[3], own[4], own[4]]) {
        assert!((chunk.score - expected).abs() < 1e-5 && chunk.flagged == (expected < 0.5));
    }
}

#[test]
fn a_gradient_reads_as_steering_writes_and_points_uphill() {
    let mut request = plain((20..60).collect(), 20, Mode::Steer);
    (request.game.prior, request.game.max_attempts) = (Some(Prior::Learned), Some(1));
    let [warm, cold] = [(); 2].map(|()| start("qwen2", |_| {}));
    let answer = ask(&warm, &request);
    let edit: Edit = warm.profile().unwrap().learned_edit.as_ref().unwrap().concat().into();
    let read = |engine: &Engine, edit: Edit| {
        let (seen_tx, seen_rx) = std::sync::mpsc::channel();
        let pulls =
            answer.ids().into_iter().map(|token| Pull { token, weight: 1.0, ..Pull::default() }).collect();
        let gradient = engine.gradient(&request, &[Response::Tokens(answer.ids())], edit, move |seen| {
            seen_tx.send(seen.concat()).unwrap();
            pulls
        });
        (gradient.unwrap(), seen_rx.recv().unwrap())
    };
    let (gradient, logprobs) = read(&warm, edit.clone());
    assert!(
        answer
            .tokens()
            .iter()
            .map(|token| token.logprob.as_ref().unwrap().chosen)
            .eq(logprobs.iter().copied())
    );
    assert_eq!(read(&cold, edit.clone()), (gradient.clone(), logprobs.clone()));

    let stepped = edit.iter().zip(gradient).map(|(&(mut head), slope)| {
        head += HeadEdit::from(<[f32; 4]>::from(slope).map(|x| 1e-3 * x));
        head
    });
    assert!(read(&warm, stepped.collect()).1.iter().sum::<f32>() > logprobs.iter().sum::<f32>());
    assert_eq!(when_idle(&warm).blocks_in_use, 0);
}
