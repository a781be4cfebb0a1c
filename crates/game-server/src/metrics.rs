//! Prometheus metrics. Those named `vllm:` mean what vLLM's do, since gateways and autoscalers read them.

mod meter;

use axum::http::StatusCode;
use game_engine::{BLOCK_SIZE, Stats};
use prometheus::core::Collector;
use prometheus::{Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, TextEncoder};

pub use self::meter::Meter;

/// Buckets are 1, 2.5 and 5 times these powers of ten.
const SECONDS: std::ops::Range<i32> = -3..3;
const TOKENS: std::ops::Range<i32> = 1..6;

type Read<T> = fn(&Stats) -> T;

pub struct Metrics {
    registry: Registry,
    /// These two are read from the engine at each scrape.
    gauges: Vec<(Gauge, Read<f64>)>,
    totals: Vec<(IntCounter, Read<u64>)>,
    responses: IntCounterVec,
    finished: IntCounterVec,
    prompt_tokens: IntCounter,
    generation_tokens: IntCounter,
    cache_queries: IntCounter,
    cache_hits: IntCounter,
    request_prompt_tokens: Histogram,
    request_generation_tokens: Histogram,
    first_token: Histogram,
    per_token: Histogram,
    latency: Histogram,
    scored: IntCounter,
    flagged: IntCounter,
    regenerated: IntCounter,
    discarded_tokens: IntCounter,
    scores: Histogram,
}

struct Builder<'a> {
    registry: Registry,
    model_name: &'a str,
}

impl Builder<'_> {
    fn add<M: Collector + Clone + 'static>(
        &self,
        name: &str,
        help: &str,
        make: impl FnOnce(Opts) -> prometheus::Result<M>,
    ) -> M {
        let metric = make(Opts::new(name, help).const_label("model_name", self.model_name))
            .expect("the name is valid");
        self.registry.register(Box::new(metric.clone())).expect("the name is new");
        metric
    }

    fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.add(name, help, IntCounter::with_opts)
    }

    fn histogram(&self, name: &str, help: &str, buckets: Vec<f64>) -> Histogram {
        self.add(name, help, |opts| Histogram::with_opts(HistogramOpts::from(opts).buckets(buckets)))
    }
}

fn decades(powers: std::ops::Range<i32>) -> Vec<f64> {
    // Parsed, since a product would label a bucket 0.025000000000000005.
    powers
        .flat_map(|power| {
            [1.0, 2.5, 5.0].map(|digits| format!("{digits}e{power}").parse().expect("a number"))
        })
        .collect()
}

impl Metrics {
    pub fn new(model_name: &str, stats: Stats) -> Self {
        let new = Builder { registry: Registry::new(), model_name };
        let gauge = |name, help, read: Read<f64>| (new.add(name, help, Gauge::with_opts), read);
        let total = |name, help, read: Read<u64>| (new.counter(name, help), read);
        let cache = |opts: Opts| {
            Gauge::with_opts(
                opts.const_label("block_size", BLOCK_SIZE.to_string())
                    .const_label("num_gpu_blocks", stats.blocks.to_string()),
            )
        };
        new.add("vllm:cache_config_info", "The KV cache's size, in its labels.", cache).set(1.0);
        Self {
            gauges: vec![
                gauge("vllm:num_requests_running", "Choices in the running batch.", |stats| {
                    stats.running as f64
                }),
                gauge("vllm:num_requests_waiting", "Choices that wait for a place in it.", |stats| {
                    stats.waiting as f64
                }),
                gauge(
                    "vllm:kv_cache_usage_perc",
                    "The share of the KV cache that requests hold, from 0 to 1.",
                    |stats| stats.blocks_in_use as f64 / stats.blocks as f64,
                ),
                gauge("game_requests_paused", "Choices that wait for their client to read.", |stats| {
                    stats.paused as f64
                }),
            ],
            totals: vec![
                total(
                    "vllm:num_preemptions_total",
                    "Times that a choice gave up its blocks for lack of room.",
                    |stats| stats.preemptions,
                ),
                total("game_draft_tokens_total", "Tokens run on a guess.", |stats| stats.drafted_rows),
                total("game_draft_accepted_tokens_total", "Those whose guess was right.", |stats| {
                    stats.accepted_rows
                }),
            ],
            responses: new.add("game_http_responses_total", "Responses that have started.", |opts| {
                IntCounterVec::new(opts, &["route", "status"])
            }),
            finished: new.add("vllm:request_success_total", "Choices that have ended.", |opts| {
                IntCounterVec::new(opts, &["finished_reason"])
            }),
            prompt_tokens: new.counter("vllm:prompt_tokens_total", "Tokens of prompts."),
            generation_tokens: new.counter("vllm:generation_tokens_total", "Tokens written and delivered."),
            cache_queries: new
                .counter("vllm:prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache."),
            cache_hits: new.counter("vllm:prefix_cache_hits_total", "Those that were found."),
            request_prompt_tokens: new.histogram(
                "vllm:request_prompt_tokens",
                "A request's prompt tokens.",
                decades(TOKENS),
            ),
            request_generation_tokens: new.histogram(
                "vllm:request_generation_tokens",
                "A choice's tokens.",
                decades(TOKENS),
            ),
            first_token: new.histogram(
                "vllm:time_to_first_token_seconds",
                "From a request's arrival to a choice's first text.",
                decades(SECONDS),
            ),
            per_token: new.histogram(
                "vllm:request_time_per_output_token_seconds",
                "A choice's mean time per token after its first text.",
                decades(SECONDS),
            ),
            latency: new.histogram(
                "vllm:e2e_request_latency_seconds",
                "From a request's arrival to a choice's end.",
                decades(SECONDS),
            ),
            scored: new.counter("game_chunks_scored_total", "Chunks written and scored."),
            flagged: new.counter("game_chunks_flagged_total", "Those that scored under flag_below."),
            regenerated: new
                .counter("game_chunks_regenerated_total", "Those that took more than one attempt."),
            discarded_tokens: new
                .counter("game_discarded_tokens_total", "Tokens of rejected attempts and withheld chunks."),
            scores: new.histogram(
                "game_chunk_score",
                "Delivered chunks' scores.",
                (1..=10).map(|tenths| f64::from(tenths) / 10.0).collect(),
            ),
            registry: new.registry,
        }
    }

    pub fn count_response(&self, route: &str, status: StatusCode) {
        self.responses.with_label_values(&[route, status.as_str()]).inc();
    }

    pub fn render(&self, stats: Stats) -> String {
        self.gauges.iter().for_each(|(gauge, read)| gauge.set(read(&stats)));
        self.totals
            .iter()
            .for_each(|(counter, read)| counter.inc_by(read(&stats).saturating_sub(counter.get())));
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("every metric has a name")
    }
}
