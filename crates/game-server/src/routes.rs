//! Routes, and the layers around them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{HeaderName, Method, StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::auth::{self, Tenant};
use crate::metrics::{Meter, Metrics};
use crate::upload::{Uploads, parse_json};
use crate::{Api, ApiError, Config, Endpoint, Origin, openapi, stream, trace, web, wire};

type App = State<Arc<Shared>>;

struct Shared {
    api: Api,
    metrics: Arc<Metrics>,
    uploads: Uploads,
    stopping: Arc<AtomicBool>,
}

pub fn router(api: Api, config: &Config, stopping: Arc<AtomicBool>) -> Router {
    let metrics = Arc::new(Metrics::new(api.model_name(), api.engine().stats()));
    let at = |endpoint| post(move |app, tenant, body| generate(endpoint, app, tenant, body));
    let mut router = Router::new()
        .route("/v1/completions", at(Endpoint::Completions))
        .route("/v1/chat/completions", at(Endpoint::Chat))
        .route("/v1/score", at(Endpoint::Score))
        .route("/v1/models", get(models))
        // A Hub id holds a slash.
        .route("/v1/models/{*id}", get(model))
        // The routes after this are open.
        .route_layer(from_fn_with_state(Arc::new(config.keys.clone()), auth::check))
        .route("/health", get(health))
        .route("/metrics", get(scrape))
        .route("/openapi.json", get(|| async { Json(&*openapi::DOCUMENT) }))
        .merge(web::router())
        .fallback(|| async {
            ApiError::new(StatusCode::NOT_FOUND, "there is no such route; the API is under /v1")
        })
        .method_not_allowed_fallback(|| async {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method")
        })
        .layer(CatchPanicLayer::custom(|_| ApiError::fault().into_response()))
        .layer(from_fn_with_state(metrics.clone(), trace::trace));
    if !config.allow_origins.is_empty() {
        router = router.layer(cors(&config.allow_origins));
    }
    router.with_state(Arc::new(Shared { api, metrics, uploads: Uploads::new(config.idle), stopping }))
}

fn cors(origins: &[Origin]) -> CorsLayer {
    let origins = || origins.iter().map(|origin| origin.0.clone());
    CorsLayer::new()
        .allow_origin(if origins().any(|origin| origin == "*") {
            AllowOrigin::any()
        } else {
            AllowOrigin::list(origins())
        })
        .allow_methods([Method::GET, Method::POST])
        // OpenAI's SDK sends a dozen of its own.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers([header::RETRY_AFTER, HeaderName::from_static(trace::REQUEST_ID)])
}

async fn generate(
    endpoint: Endpoint,
    State(app): App,
    Extension(Tenant(tenant)): Extension<Tenant>,
    body: Body,
) -> Result<Response, ApiError> {
    let arrived = Instant::now();
    let (upload, api, span) = (app.uploads.read(body).await?, app.api.clone(), tracing::Span::current());
    // Parsing and tokenizing take time. The upload keeps its room until they are done.
    let submit = move || span.in_scope(|| api.submit_for(tenant, endpoint, &parse_json(upload.bytes())?));
    let mut reply = tokio::task::spawn_blocking(submit).await.map_err(|_| ApiError::fault())??;
    reply.meter = Some(Meter::new(app.metrics.clone(), &reply, tenant, arrived));
    if reply.stream.is_some() {
        return Ok(stream::respond(reply).await);
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], reply.collect().await?).into_response())
}

async fn models(State(app): App) -> Json<wire::Models> {
    Json(wire::Models { object: "list", data: vec![app.api.model_card()] })
}

async fn model(
    State(app): App,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<wire::Model>, ApiError> {
    let Path(id) = id.map_err(|rejection| ApiError::new(rejection.status(), rejection.to_string()))?;
    app.api.check_model(&id)?;
    Ok(Json(app.api.model_card()))
}

async fn health(State(app): App) -> Result<Json<wire::Health>, ApiError> {
    if !app.api.engine().is_running() {
        return Err(game_engine::Error::Stopped.into());
    }
    if app.stopping.load(Ordering::Relaxed) {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"));
    }
    Ok(Json(wire::Health { status: "ok" }))
}

async fn scrape(State(app): App) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], app.metrics.render(app.api.engine().stats()))
}
