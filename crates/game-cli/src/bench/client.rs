//! Times one streamed request.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use eventsource_stream::Eventsource;
use futures_util::TryStreamExt;
use game_server::Endpoint;
use reqwest::{RequestBuilder, Response};
use serde_json::{Map, Value, json};

pub struct Client {
    http: reqwest::Client,
    base: String,
    api_key: Option<String>,
}

pub struct Timing {
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    /// Until the first text.
    pub first: Duration,
    /// The tokens that came with it: a chunk's, or else one.
    pub first_tokens: u64,
    pub total: Duration,
    /// The longest wait between two frames after the first.
    pub longest_gap: Duration,
}

impl Client {
    pub fn new(url: &str, api_key: Option<String>) -> Self {
        Self {
            http: reqwest::Client::new(),
            base: format!("{}/v1", url.trim_end_matches('/').trim_end_matches("/v1")),
            api_key,
        }
    }

    pub async fn first_model(&self) -> anyhow::Result<String> {
        let list: Value = self.send(self.http.get(format!("{}/models", self.base))).await?.json().await?;
        Ok(list["data"][0]["id"].as_str().context("the server lists no model; pass --model")?.to_owned())
    }

    pub async fn time(&self, endpoint: Endpoint, mut body: Map<String, Value>) -> anyhow::Result<Timing> {
        body.extend([
            ("stream".into(), json!(true)),
            ("stream_options".into(), json!({"include_usage": true})),
        ]);
        let path = if endpoint == Endpoint::Chat { "chat/completions" } else { "completions" };
        let started = Instant::now();
        // llama.cpp closes a connection after a stream without saying so, which fails the next request on it.
        let request =
            self.http.post(format!("{}/{path}", self.base)).header("connection", "close").json(&body);
        let mut events = self.send(request).await?.bytes_stream().eventsource();

        let (mut arrivals, mut first_tokens, mut usage, mut finished) =
            (Vec::new(), None, Value::Null, false);
        while let Some(event) = events.try_next().await?.filter(|event| event.data != "[DONE]") {
            let frame: Value = serde_json::from_str(&event.data).context("a frame is not JSON")?;
            ensure!(frame["error"].is_null(), "the stream failed: {}", frame["error"]);
            let choice = &frame["choices"][0];
            let ends = choice["finish_reason"].is_string();
            if ends
                || choice["text"]
                    .as_str()
                    .or(choice["delta"]["content"].as_str())
                    .is_some_and(|text| !text.is_empty())
            {
                arrivals.push(started.elapsed());
                first_tokens.get_or_insert(
                    frame["game"]["chunks"][0]["token_ids"].as_array().map_or(1, Vec::len) as u64,
                );
            }
            finished |= ends;
            if frame["usage"].is_object() {
                usage = frame["usage"].clone();
            }
        }
        ensure!(finished, "the stream ended with no finish_reason");
        let count = |name: &str| {
            usage[name].as_u64().context("the server reported no usage, so its tokens cannot be counted")
        };
        Ok(Timing {
            prompt_tokens: count("prompt_tokens")?,
            output_tokens: count("completion_tokens")?,
            first: arrivals[0],
            first_tokens: first_tokens.unwrap_or(1),
            total: arrivals[arrivals.len() - 1],
            longest_gap: arrivals.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or_default(),
        })
    }

    async fn send(&self, mut request: RequestBuilder) -> anyhow::Result<Response> {
        if let Some(key) = &self.api_key {
            request = request.bearer_auth(key);
        }
        let response = request.send().await?;
        let status = response.status();
        if !status.is_success() {
            bail!("the server answered {status}: {}", response.text().await.unwrap_or_default());
        }
        Ok(response)
    }
}
