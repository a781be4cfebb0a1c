//! Request ids. An error's message may quote the request, so only its status is logged.

use std::sync::Arc;

use axum::extract::{MatchedPath, Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use tracing::Instrument;

use crate::metrics::Metrics;

pub const REQUEST_ID: &str = "x-request-id";
const MAX_ID_BYTES: usize = 128;

pub async fn trace(State(metrics): State<Arc<Metrics>>, request: Request, next: Next) -> Response {
    // A proxy's id ties its log to this one.
    let is_plain = |id: &&str| {
        (1..=MAX_ID_BYTES).contains(&id.len())
            && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c))
    };
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).filter(is_plain);
    let id = given.map_or_else(|| format!("req-{:032x}", rand::random::<u128>()), str::to_owned);
    let matched = request.extensions().get::<MatchedPath>().cloned();
    let route = matched.as_ref().map_or("other", MatchedPath::as_str);
    // At this level, so that it labels a panic's line too, however quiet the log.
    let span = tracing::error_span!("request", request_id = %id, %route);

    let mut response = next.run(request).instrument(span.clone()).await;
    let status = response.status();
    metrics.count_response(route, status);
    if route.starts_with("/v1/") && !status.is_success() {
        tracing::info!(parent: &span, status = status.as_u16(), "refused");
    }
    response.headers_mut().insert(REQUEST_ID, HeaderValue::try_from(id).expect("an id is plain ASCII"));
    response
}
