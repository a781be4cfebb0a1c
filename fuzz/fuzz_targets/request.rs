//! Any body, on every endpoint, through a tiny model: it is refused, or it is answered to the end.

#![no_main]

use std::sync::LazyLock;

use game_engine::{Engine, Options};
use game_server::{Api, Endpoint, parse_json};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().unwrap());
static API: LazyLock<Api> = LazyLock::new(|| {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures");
    let (model, profile) = (format!("{fixtures}/models/llama2"), format!("{fixtures}/profile-format-3.json"));
    let limits = Options { threads: 1, max_model_len: Some(96), max_work: 200, ..Options::default() };
    Api::new(Engine::start(Options { model, profile: Some(profile.into()), ..limits }).unwrap(), "tiny")
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(body) = parse_json(bytes) else { return };
    for endpoint in [Endpoint::Completions, Endpoint::Chat, Endpoint::Score] {
        if let Ok(reply) = API.submit(endpoint, &body) {
            RUNTIME.block_on(reply.collect()).unwrap();
        }
    }
});
