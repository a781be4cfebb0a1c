//! Seeded properties of the engine, on tiny random models. Results are compared bit for bit.

#[path = "properties/reading.rs"]
mod reading;

use std::time::Duration;

use bytesize::ByteSize;
use game_core::Lens;
use game_engine::*;
use game_model::{Config, ModelFiles, identify};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

const MODELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/models");

/// Starts a model with a random lens, whose scores fall on both sides of its threshold.
fn start(family: &str, change: impl FnOnce(&mut Options)) -> Engine {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let weights = vec![6.0, -5.0, 4.0, -6.0, 5.0, -4.0, 0.0005, 1.0];
    let mut head = || [0.0, 2.0, 2.0, 0.5].map(|bound| bound * rng.random_range(-1.0..1.0)).into();
    let edit = Some((0..2).map(|_| (0..4).map(|_| head()).collect()).collect());
    start_with(family, Lens { weights, intercept: -0.5, threshold: 0.5, edit }, change)
}

fn start_with(family: &str, lens: Lens, change: impl FnOnce(&mut Options)) -> Engine {
    let model = format!("{MODELS}/{family}");
    let config = Config::load(&ModelFiles::open(&model, None).unwrap()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile.json");
    let profile = lens.into_profile(identify(family, &config, None, None).unwrap(), String::new()).unwrap();
    profiles::write(&Profile { source_heads: vec![0, 3, 6], ..profile }, &path).unwrap();
    let mut options =
        Options { model, profile: Some(path), weights: Precision::F32, threads: 1, ..Options::default() };
    change(&mut options);
    Engine::start(options).unwrap()
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Answer {
    echo: Option<Echo>,
    deltas: Vec<Delta>,
}

impl Answer {
    fn tokens(&self) -> Vec<Token> {
        self.deltas.iter().flat_map(|delta| delta.tokens.clone()).collect()
    }

    fn ids(&self) -> Vec<u32> {
        self.tokens().iter().map(|token| token.id).collect()
    }

    fn text(&self) -> String {
        self.deltas.iter().map(|delta| delta.text.as_str()).collect()
    }

    fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.deltas.iter().filter_map(|delta| delta.chunk.as_ref())
    }
}

/// Each choice's answer, and the cached tokens of each, which are all that may depend on other requests.
fn collect(mut generation: Generation) -> (Vec<Answer>, Vec<usize>) {
    let (mut answers, mut cached) =
        (vec![Answer::default(); generation.choices], vec![0; generation.choices]);
    while let Some(event) = generation.blocking_next() {
        match event.unwrap() {
            Event::Echo(echo) => answers[echo.choice].echo = Some(echo.clone()),
            Event::Delta(mut delta) => {
                delta
                    .finish
                    .iter_mut()
                    .for_each(|finish| cached[delta.choice] = std::mem::take(&mut finish.cached_tokens));
                answers[delta.choice].deltas.push(delta);
            }
        }
    }
    (answers, cached)
}

fn ask(engine: &Engine, request: &Request) -> Answer {
    collect(engine.submit(request.clone()).unwrap()).0.remove(0)
}

fn when_idle(engine: &Engine) -> Stats {
    loop {
        std::thread::sleep(Duration::from_millis(5));
        assert!(engine.is_running());
        if let stats @ Stats { running: 0, waiting: 0, .. } = engine.stats() {
            return stats;
        }
    }
}

fn plain(prompt: Vec<u32>, max_tokens: usize, mode: Mode) -> Request {
    let game = Overrides { mode: Some(mode), ..Overrides::default() };
    Request {
        max_tokens: Some(max_tokens),
        ignore_eos: true,
        logprobs: Some(2),
        trace: true,
        game,
        ..Request::new(Prompt::Tokens(prompt))
    }
}

/// Prompts often share a start, and answers often repeat, so that the prefix cache and drafts get used.
fn random_request(rng: &mut impl Rng) -> Request {
    let shared = (0..rng.random_range(0..60)).map(|i| 10 + i * 7 % 23);
    let prompt = shared.chain((0..rng.random_range(1..30)).map(|_| rng.random_range(10..33))).collect();
    let mode = *[Mode::Off, Mode::Detect, Mode::Edit, Mode::Edit, Mode::Edit, Mode::Steer, Mode::Resample]
        .choose(rng)
        .unwrap();
    let mut request = plain(prompt, rng.random_range(0..50), mode);
    request.n = *[1, 1, 1, 3].choose(rng).unwrap();
    request.echo = rng.random_bool(0.2);
    request.ignore_eos = rng.random();
    request.stop =
        ["+,", "-.-", "\u{15}\u{16}"].choose_multiple(rng, 1).map(|stop| stop.to_string()).collect();
    request.sampling = Sampling {
        temperature: *[0.0, 0.0, 0.3, 1.0].choose(rng).unwrap(),
        top_p: *[1.0, 0.8].choose(rng).unwrap(),
        seed: Some(rng.random()),
        frequency_penalty: *[0.0, 0.1].choose(rng).unwrap(),
        repetition_penalty: *[1.0, 1.1].choose(rng).unwrap(),
        logit_bias: (10..rng.random_range(10..16)).map(|token| (token, 8.0)).collect(),
        ..Sampling::default()
    };
    request.game = Overrides {
        prior: [Prior::Decay, Prior::Uniform, Prior::Learned].choose(rng).copied(),
        eta: [0.0, 0.3, 1.0, 3.0].choose(rng).copied(),
        lambda: [0.5, 0.8, 1.0].choose(rng).copied(),
        chunk_size: [1, 3, 8, 8, 16].choose(rng).copied(),
        max_attempts: Some(rng.random_range(1..6)),
        flag_below: Some(0.2),
        on_flag: (mode != Mode::Off && rng.random_bool(0.2)).then_some(OnFlag::Stop),
        ..request.game
    };
    request
}

fn random_requests(seed: u64, count: usize) -> Vec<Request> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    (0..count).map(|_| random_request(rng)).collect()
}

/// The reference for a request: an engine to itself, one choice at a time, with no drafts.
fn undisturbed(family: &str, weights: Precision, request: &Request) -> Vec<Answer> {
    let engine =
        start(family, |options| (options.weights, options.draft, options.max_running) = (weights, false, 1));
    collect(engine.submit(request.clone()).unwrap()).0
}

#[test]
fn drafts_batches_caching_and_preemption_change_nothing() {
    let cases = [
        ("llama3", Precision::F32),
        ("mistral", Precision::F32),
        ("phi3-long", Precision::F32),
        ("qwen2", Precision::Bf16),
        ("qwen3", Precision::Int8),
    ];
    for (seed, (family, weights)) in (0..).zip(cases) {
        let mut requests = random_requests(seed, 80);
        requests
            .iter_mut()
            .step_by(2)
            .for_each(|request| request.sources = request.game.mode != Some(Mode::Off));
        let expected: Vec<_> = requests.iter().map(|request| undisturbed(family, weights, request)).collect();
        let kept_retries = expected
            .iter()
            .flatten()
            .flat_map(Answer::chunks)
            .filter(|chunk| !chunk.tries.as_ref().unwrap()[0].kept);
        assert!(kept_retries.count() > 20, "{family} hardly exercises the loop");
        let check = |index: usize, generation| {
            assert_eq!(collect(generation).0, expected[index], "{family}: {:?}", requests[index])
        };

        let one_by_one = start(family, |options| options.weights = weights);
        requests
            .iter()
            .enumerate()
            .for_each(|(index, request)| check(index, one_by_one.submit(request.clone()).unwrap()));
        assert!(when_idle(&one_by_one).wasted_rows > 0);

        for tight in [false, true] {
            let engine = start(family, |options| {
                options.weights = weights;
                options.threads = 2;
                if tight {
                    let geometry =
                        Config::load(&ModelFiles::open(&options.model, None).unwrap()).unwrap().geometry;
                    options.kv_memory =
                        ByteSize(13 * game_kernels::Cpu::block_bytes(weights, &geometry) as u64);
                }
            });
            let generations: Vec<_> =
                requests.iter().map(|request| engine.submit(request.clone()).unwrap()).collect();
            generations.into_iter().enumerate().for_each(|(index, generation)| check(index, generation));
            let stats = when_idle(&engine);
            assert_eq!((stats.preemptions > 0, stats.blocks_in_use), (tight, 0), "{family}: {stats:?}");
        }
    }
}

#[test]
fn detect_writes_what_off_writes() {
    let engine = start("llama3", |_| {});
    for mut request in random_requests(10, 100) {
        request.game.on_flag = None;
        let [off, detect] = [Mode::Off, Mode::Detect].map(|mode| {
            ask(&engine, &Request { game: Overrides { mode: Some(mode), ..request.game }, ..request.clone() })
        });
        assert_eq!((off.tokens(), off.text()), (detect.tokens(), detect.text()));
    }
}

#[test]
fn a_rejected_sample_leaves_no_trace() {
    let prompt: Vec<u32> = (20..45).collect();
    let mut request = plain(prompt.clone(), 40, Mode::Resample);
    request.game.max_attempts = Some(4);
    let answer = ask(&start("llama3", |_| {}), &request);
    assert_eq!(answer.deltas.last().unwrap().finish.unwrap().discarded_tokens, 120);
    for chunk in answer.chunks() {
        let tries = chunk.tries.as_ref().unwrap();
        assert!(tries.iter().any(|other| other.text != tries[0].text), "a retry redrew the same numbers");
    }

    let read = Request { echo: true, ..plain([prompt.clone(), answer.ids()].concat(), 0, Mode::Off) };
    let read = ask(&start("llama3", |_| {}), &read).echo.unwrap().tokens;
    assert!(
        read[prompt.len()..]
            .iter()
            .map(|token| &token.logprob)
            .eq(answer.tokens().iter().map(|token| &token.logprob))
    );
}

#[test]
fn a_rejected_plain_chunk_leaves_no_trace() {
    // This edit raises every ratio, and this lens rewards that, so each retry is kept.
    let lens = Lens { weights: vec![1.0; 8], intercept: -6.0, threshold: 1.0, edit: None };
    let [edited, steered] = [(Mode::Edit, 2), (Mode::Steer, 1)].map(|(mode, attempts)| {
        let mut request = plain((20..45).collect(), 40, mode);
        request.game = Overrides {
            prior: Some(Prior::Uniform),
            eta: Some(3.0),
            max_attempts: Some(attempts),
            ..request.game
        };
        ask(&start_with("llama3", lens.clone(), |_| {}), &request)
    });
    assert!(edited.chunks().all(|chunk| chunk.tries.as_ref().unwrap()[1].kept));
    assert_eq!(edited.tokens(), steered.tokens());
    assert!(edited.chunks().map(|chunk| chunk.score).eq(steered.chunks().map(|chunk| chunk.score)));
}

#[test]
fn a_one_token_prompt_has_no_context() {
    let engine = start("llama3", |_| {});
    let expected = ask(&engine, &plain(vec![40], 20, Mode::Off));
    for mode in [Mode::Detect, Mode::Edit, Mode::Steer] {
        let mut request = plain(vec![40], 20, mode);
        request.game.prior = Some(Prior::Learned);
        let answer = ask(&engine, &request);
        assert_eq!(answer.tokens(), expected.tokens());
        // Every ratio is 0, which leaves the intercept.
        assert!(answer.chunks().all(|chunk| (chunk.score - 1.0 / (1.0 + 0.5_f32.exp())).abs() < 1e-6));
    }
}

#[test]
fn only_unedited_rows_are_cached() {
    let cached_after = |mode| {
        let engine = start("llama3", |_| {});
        let prompt: Vec<u32> = (20..57).collect();
        let answer = ask(&engine, &plain(prompt.clone(), 20, mode));
        let next_turn = plain([prompt, answer.ids(), vec![9]].concat(), 5, Mode::Detect);
        let (answers, cached) = collect(engine.submit(next_turn.clone()).unwrap());
        assert_eq!(answers, undisturbed("llama3", Precision::F32, &next_turn));
        cached[0]
    };
    assert_eq!(cached_after(Mode::Detect), 37 + 19);
    assert_eq!(cached_after(Mode::Steer), 36);
}

#[test]
fn choices_share_one_prefill() {
    let engine = start("llama3", |options| options.draft = false);
    let (_, cached) =
        collect(engine.submit(Request { n: 5, ..plain((10..210).collect(), 1, Mode::Steer) }).unwrap());
    assert_eq!(cached, [0, 199, 199, 199, 199]);
}

#[test]
fn drafts_save_steps() {
    let [without, with] = [false, true].map(|draft| {
        let engine = start("chain", |options| options.draft = draft);
        let request = Request {
            prompts: vec![Prompt::Text("01234567890".into())],
            ..plain(Vec::new(), 200, Mode::Detect)
        };
        assert_eq!(ask(&engine, &request).text(), "1234567890".repeat(20));
        when_idle(&engine).steps
    });
    assert!(without == 200 && with < 100, "{without} steps without, {with} with");
}

#[test]
fn a_dropped_generation_frees_its_place_running_or_queued() {
    let engine = start("llama3", |options| (options.max_running, options.max_queue) = (1, 1));
    let endless = Request { n: 128, ..plain(vec![1, 2, 3], 1000, Mode::Edit) };
    let [mut running, queued] = [(); 2].map(|()| engine.submit(endless.clone()).unwrap());
    running.blocking_next().unwrap().unwrap();
    assert_eq!(engine.submit(endless.clone()).err(), Some(Error::Overloaded));
    drop((queued, running));
    // The step in flight, and at most one that had been counted too late.
    let steps = engine.stats().steps;
    let stats = when_idle(&engine);
    assert!(stats.steps <= steps + 2 && stats.blocks_in_use == 0, "{steps}, then {stats:?}");
    assert_eq!(ask(&engine, &plain(vec![1], 3, Mode::Off)).ids().len(), 3);
}

#[test]
fn prompts_and_greedy_text_match_transformers() {
    for family in ["llama2", "llama3", "llama-biases", "mistral", "phi3", "phi3-long", "qwen2", "qwen3"] {
        let expected: Value =
            serde_json::from_str(&read_text(format!("{MODELS}/{family}/expected.json").as_ref()).unwrap())
                .unwrap();
        let ids = |key: &str| serde_json::from_value::<Vec<u32>>(expected[key].clone()).unwrap();
        let engine = start(family, |_| {});
        assert_eq!(ask(&engine, &plain(ids("prompt"), 30, Mode::Off)).ids(), ids("greedy"), "{family}");

        let chat = Prompt::chat(serde_json::from_value(expected["messages"].clone()).unwrap());
        let echo =
            ask(&engine, &Request { echo: true, max_tokens: Some(0), ..Request::new(chat) }).echo.unwrap();
        assert!(echo.tokens.iter().map(|token| token.id).eq(ids("chat_tokens")), "{family}");
    }
}
