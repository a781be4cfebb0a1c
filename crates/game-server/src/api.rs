//! The API without its transport, which `game generate` uses too.

use std::sync::Arc;
use std::time::SystemTime;

use axum::http::StatusCode;
use game_engine::{Engine, Mode, Profile};
use serde_json::Value;
use tokio::sync::watch;

use crate::request::{Parsed, parse};
use crate::wire::{self, Usage};
use crate::{ApiError, Endpoint, Reply};

/// Tokens that a stream may get ahead of its client, beyond what the socket holds.
const MAX_UNREAD: usize = 4096;

#[derive(Clone)]
pub struct Api {
    engine: Engine,
    model_name: Arc<str>,
    started: u64,
    closed_tx: watch::Sender<bool>,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Api {
    pub fn new(engine: Engine, model_name: &str) -> Self {
        Self { engine, model_name: model_name.into(), started: now(), closed_tx: watch::Sender::new(false) }
    }

    /// Checks, tokenizes and queues a request, so that whatever is wrong with it is known before any reply starts.
    pub fn submit(&self, endpoint: Endpoint, body: &Value) -> Result<Reply, ApiError> {
        self.submit_for(0, endpoint, body)
    }

    pub(crate) fn submit_for(
        &self,
        tenant: u32,
        endpoint: Endpoint,
        body: &Value,
    ) -> Result<Reply, ApiError> {
        let Parsed { mut request, model, stream } = parse(endpoint, body)?;
        (request.tenant, request.max_unread) = (tenant, stream.and(Some(MAX_UNREAD)));
        model.map_or(Ok(()), |model| self.check_model(&model))?;
        let (n, logprobs) = (request.n, request.logprobs.is_some());
        let generation = self.engine.submit(request)?;
        let prefix = match endpoint {
            Endpoint::Chat => "chatcmpl",
            Endpoint::Completions => "cmpl",
            Endpoint::Score => "score",
        };
        let usage = Usage {
            prompt_tokens: generation.prompt_tokens,
            total_tokens: generation.prompt_tokens,
            ..Usage::default()
        };
        let id = format!("{prefix}-{:032x}", rand::random::<u128>());
        Ok(Reply {
            api: self.clone(),
            generation,
            endpoint,
            stream,
            id,
            created: now(),
            n,
            logprobs,
            usage,
            meter: None,
        })
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.engine
    }

    pub(crate) fn model_name(&self) -> &str {
        &self.model_name
    }

    pub(crate) fn check_model(&self, name: &str) -> Result<(), ApiError> {
        if name == self.model_name() {
            return Ok(());
        }
        let message = format!("the model {name:?} is not served here; {:?} is", self.model_name);
        Err(ApiError::new(StatusCode::NOT_FOUND, message).with_param("model").with_code("model_not_found"))
    }

    pub(crate) fn model_card(&self) -> wire::Model {
        let profile = |profile: &Profile| wire::Profile {
            modes: [Mode::Detect, Mode::Edit, Mode::Steer, Mode::Resample]
                .map(|mode| (mode.to_string(), profile.defaults_in(mode).to_json()))
                .into(),
            sources: !profile.source_heads.is_empty(),
            score: profile.response_detector.is_some(),
        };
        wire::Model {
            id: self.model_name().to_owned(),
            object: "model",
            created: self.started,
            owned_by: "game",
            max_model_len: self.engine.max_model_len(),
            game: self.engine.defaults().to_json(),
            game_profile: self.engine.profile().map(profile),
        }
    }

    /// Ends every unfinished reply with an error.
    pub(crate) fn close(&self) {
        self.closed_tx.send_replace(true);
    }

    pub(crate) async fn closed(&self) {
        let _ = self.closed_tx.subscribe().wait_for(|&closed| closed).await;
    }
}
