//! API keys.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use subtle::{ConditionallySelectable, ConstantTimeEq};

use crate::ApiError;

/// The keys that a server accepts. With none, it accepts anyone.
#[derive(Clone, Default)]
pub struct Keys(Vec<[u8; 32]>);

/// Which key a request came with, counted from 1, or 0 on a server that has none.
#[derive(Clone, Copy)]
pub struct Tenant(pub u32);

impl Keys {
    /// Space around the key is ignored, as it is in a header.
    pub fn add(&mut self, key: &str) -> Result<(), &'static str> {
        let key = key.trim();
        if key.is_empty() || !key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Err("a key must be one line of printable ASCII, or no client could send it");
        }
        self.0.push(Sha256::digest(key).into());
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Compares hashes, and all of them, so that its time tells neither a key's length nor its place.
    fn tenant(&self, given: &[u8]) -> Option<Tenant> {
        let (given, mut found) = (Sha256::digest(given), 0);
        for (key, tenant) in self.0.iter().zip(1u32..) {
            found.conditional_assign(&tenant, key.ct_eq(&given[..]));
        }
        (found > 0 || self.is_empty()).then_some(Tenant(found))
    }
}

pub async fn check(
    State(keys): State<Arc<Keys>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let header =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let given =
        header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key.trim());
    let tenant = keys.tenant(given.as_bytes()).ok_or_else(|| {
        let message = "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"";
        ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key")
    })?;
    request.extensions_mut().insert(tenant);
    Ok(next.run(request).await)
}
