//! Routes, the API key, and shutting down.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, PathRejection};
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use crate::{Api, ApiError, Endpoint, stream};

const MAX_BODY_BYTES: usize = 16 << 20;
/// Time for the last errors to reach their clients.
const FLUSH: Duration = Duration::from_millis(500);

/// Serves until `stop` returns, then lets running requests finish until `deadline` does. Those that
/// are left get an error. It fails if the engine dies.
pub async fn serve(
    api: Api,
    api_key: Option<String>,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
    deadline: impl Future<Output = ()>,
) -> io::Result<()> {
    let (stop_tx, stop_rx) = tokio::sync::oneshot::channel::<()>();
    // Frames are small, and each should leave at once.
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    let server = axum::serve(listener, router(api.clone(), api_key))
        .with_graceful_shutdown(async { stop_rx.await.unwrap_or_default() });
    let shut_down = async {
        tokio::select! {
            () = stop => {}
            () = api.engine().stopped() => {}
        }
        drop(stop_tx);
        tokio::select! {
            () = deadline => {}
            () = api.engine().stopped() => {}
        }
        api.close();
        tokio::time::sleep(FLUSH).await;
    };
    tokio::select! {
        result = server => result?,
        () = shut_down => {}
    }
    if api.engine().is_running() { Ok(()) } else { Err(io::Error::other("the engine has stopped")) }
}

fn router(api: Api, api_key: Option<String>) -> Router {
    let mut v1 = Router::new()
        .route("/v1/completions", post(|api, body| generate(Endpoint::Completions, api, body)))
        .route("/v1/chat/completions", post(|api, body| generate(Endpoint::Chat, api, body)))
        .route("/v1/models", get(models))
        // A Hub id holds a slash.
        .route("/v1/models/{*id}", get(model));
    if let Some(key) = api_key {
        v1 = v1.route_layer(middleware::from_fn_with_state(Arc::from(key), check_key));
    }
    v1.route("/health", get(health))
        .fallback(|| async {
            ApiError::new(StatusCode::NOT_FOUND, "there is no such route; the API is under /v1")
        })
        .method_not_allowed_fallback(|| async {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method")
        })
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(api)
}

async fn check_key(State(key): State<Arc<str>>, request: Request, next: Next) -> Result<Response, ApiError> {
    let given =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    if given.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer") && given.as_bytes().ct_eq(key.as_bytes()).into()
    }) {
        return Ok(next.run(request).await);
    }
    let message = "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"";
    Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
}

async fn generate(
    endpoint: Endpoint,
    State(api): State<Api>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Response, ApiError> {
    let body = body.map_err(|rejection| {
        ApiError::new(
            rejection.status(),
            format!("{rejection} (a body may have {} MiB)", MAX_BODY_BYTES >> 20),
        )
    })?;
    let reply = tokio::task::spawn_blocking(move || api.submit(endpoint, &parse_json(&body)?));
    let reply = reply.await.map_err(|_| {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the request could not be prepared")
    })??;
    if reply.stream.is_some() {
        return Ok(stream::respond(reply));
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], reply.collect().await?).into_response())
}

/// A body is often a file that an editor saved, so a byte-order mark is honoured.
fn parse_json(body: &[u8]) -> Result<Value, ApiError> {
    let mut text = String::new();
    let json = encoding_rs_io::DecodeReaderBytes::new(body)
        .read_to_string(&mut text)
        .and_then(|_| Ok(serde_json::from_str(&text)?));
    json.map_err(|error| {
        ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not valid JSON: {error}"))
    })
}

async fn models(State(api): State<Api>) -> Json<Value> {
    Json(json!({"object": "list", "data": [api.model_card()]}))
}

async fn model(
    State(api): State<Api>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::new(rejection.status(), rejection.to_string()))?;
    api.check_model(&id)?;
    Ok(Json(api.model_card()))
}

async fn health(State(api): State<Api>) -> Result<Json<Value>, ApiError> {
    if api.engine().is_running() {
        Ok(Json(json!({"status": "ok"})))
    } else {
        Err(game_engine::Error::Stopped.into())
    }
}
