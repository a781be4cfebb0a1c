//! Reads a request's body, within limits on its size, its time, and the memory of all bodies together.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::ApiError;

const MAX_BODY_BYTES: usize = 16 << 20;
/// For bodies that are arriving or being tokenized.
const MAX_HELD_BYTES: usize = 16 * MAX_BODY_BYTES;
/// How long a refused body is read on. A client that is cut off while it writes may never see the refusal.
const LINGER: Duration = Duration::from_millis(400);

pub struct Uploads {
    room: Arc<Semaphore>,
    patience: Duration,
}

pub struct Upload {
    bytes: Vec<u8>,
    room: OwnedSemaphorePermit,
}

impl Upload {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Uploads {
    pub fn new(patience: Duration) -> Self {
        Self { room: Arc::new(Semaphore::new(MAX_HELD_BYTES)), patience }
    }

    pub async fn read(&self, body: Body) -> Result<Upload, ApiError> {
        let (promised, mut pieces) = (body.size_hint().lower(), body.into_data_stream());
        let late = |_| {
            ApiError::new(
                StatusCode::REQUEST_TIMEOUT,
                format!("the body did not arrive within {} s", self.patience.as_secs()),
            )
        };
        let upload = timeout(self.patience, self.gather(promised, &mut pieces)).await.map_err(late)?;
        if upload.is_err() {
            let _ = timeout(LINGER, async { while let Some(Ok(_)) = pieces.next().await {} }).await;
        }
        upload
    }

    async fn gather(&self, promised: u64, pieces: &mut BodyDataStream) -> Result<Upload, ApiError> {
        check_size(promised)?;
        let mut upload = Upload { bytes: Vec::new(), room: self.take(0)? };
        while let Some(piece) = pieces.next().await {
            let piece = piece.map_err(|error| {
                ApiError::new(StatusCode::BAD_REQUEST, format!("the body broke off: {error}"))
            })?;
            check_size((upload.bytes.len() + piece.len()) as u64)?;
            upload.room.merge(self.take(piece.len())?);
            upload.bytes.extend_from_slice(&piece);
        }
        Ok(upload)
    }

    fn take(&self, bytes: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        self.room
            .clone()
            .try_acquire_many_owned(bytes as u32)
            .map_err(|_| game_engine::Error::Overloaded.into())
    }
}

fn check_size(bytes: u64) -> Result<(), ApiError> {
    if bytes > MAX_BODY_BYTES as u64 {
        return Err(ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("a body may have at most {} MiB", MAX_BODY_BYTES >> 20),
        ));
    }
    Ok(())
}

/// A body is often a file that an editor saved, so a byte-order mark is honoured. serde_json limits nesting.
pub fn parse_json(body: &[u8]) -> Result<Value, ApiError> {
    let mut text = String::new();
    let json = encoding_rs_io::DecodeReaderBytes::new(body)
        .read_to_string(&mut text)
        .and_then(|_| Ok(serde_json::from_str(&text)?));
    json.map_err(|error| {
        ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not valid JSON: {error}"))
    })
}
