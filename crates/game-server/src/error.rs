//! OpenAI's error shape, and the one match from kind to status.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use game_engine::Error;

use crate::wire::{self, Failure};

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    pub(crate) fn invalid(param: impl Into<String>, problem: impl Into<String>) -> Self {
        Error::invalid(param, problem).into()
    }

    /// For a panic, which has been logged.
    pub(crate) fn fault() -> Self {
        Error::fault().into()
    }

    pub(crate) fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(crate) fn with_param(self, param: impl Into<String>) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub(crate) fn body(&self) -> Failure<'_> {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        Failure {
            error: wire::Error {
                message: &self.message,
                r#type: kind,
                param: self.param.as_deref(),
                code: self.code,
            },
        }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let with_status = |status| Self::new(status, error.to_string());
        match &error {
            Error::Invalid { param, .. } => with_status(StatusCode::BAD_REQUEST).with_param(param),
            Error::ContextLength { param, .. } => {
                with_status(StatusCode::BAD_REQUEST).with_param(*param).with_code("context_length_exceeded")
            }
            Error::Overloaded => with_status(StatusCode::TOO_MANY_REQUESTS).with_code("queue_full"),
            Error::Stopped => with_status(StatusCode::SERVICE_UNAVAILABLE),
            Error::Failed(_) => with_status(StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let header = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from(1))),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        response.headers_mut().extend(header);
        response
    }
}
