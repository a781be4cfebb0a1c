//! Server-sent events, in the form that every client reads: `data:` lines and nothing else.

use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use crate::request::StreamUsage;
use crate::wire::{Choice, Content};
use crate::{ApiError, Endpoint, Reply};

enum State {
    Open { reply: Box<Reply>, started: bool },
    Failed(ApiError),
    Ended,
}

/// How long headers wait for the first frame. Go's proxies, Traefik among them, now and then cut a
/// reply whose headers come back before they have finished with the request's body.
const HOLD: Duration = Duration::from_millis(250);

pub async fn respond(reply: Reply) -> Response {
    let frames = stream::unfold(State::Open { reply: Box::new(reply), started: false }, |state| async {
        match state {
            State::Open { mut reply, started } => Some(match reply.next_part().await {
                Some(Ok(part)) => {
                    // Roles wait for the first text, or clients would time the first token at nearly zero.
                    let roles = if started { String::new() } else { role_frames(&reply) };
                    (
                        Ok(roles + &frame(&reply.body(vec![part]).to_json())),
                        State::Open { reply, started: true },
                    )
                }
                Some(Err(error)) => {
                    (Ok(frame(&serde_json::json!(error.body()).to_string())), State::Failed(error))
                }
                None => (Ok(usage_frame(&reply) + "data: [DONE]\n\n"), State::Ended),
            }),
            // Some clients take any clean end for success, so the body is cut once the error is on its way.
            State::Failed(error) => {
                tokio::time::sleep(Duration::from_millis(50)).await;
                Some((Err(error), State::Ended))
            }
            State::Ended => None,
        }
    });
    let mut frames = Box::pin(frames.peekable());
    let _ = tokio::time::timeout(HOLD, frames.as_mut().peek()).await;
    let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    // nginx buffers a response unless it is told not to.
    (headers, [("x-accel-buffering", "no")], Body::from_stream(frames)).into_response()
}

fn role_frames(reply: &Reply) -> String {
    let choices = if reply.endpoint == Endpoint::Chat { reply.generation.choices } else { 0 };
    let role_frame = |index| {
        let mut body = reply.body(Vec::new());
        let content = Content::Delta { role: Some("assistant"), content: String::new() };
        body.choices = Some(vec![Choice { index, content, logprobs: None, finish_reason: None }]);
        frame(&body.to_json())
    };
    (0..choices).map(role_frame).collect()
}

fn usage_frame(reply: &Reply) -> String {
    if reply.stream == Some(StreamUsage::Never) {
        return String::new();
    }
    let mut body = reply.body(Vec::new());
    body.usage = Some(Some(reply.usage));
    frame(&body.to_json())
}

/// Escapes what can only be inside a JSON string, yet ends a stream or a line for some clients.
fn frame(json: &str) -> String {
    let escapes =
        [("[DONE]", "\\u005bDONE]"), ("\u{85}", "\\u0085"), ("\u{2028}", "\\u2028"), ("\u{2029}", "\\u2029")];
    escapes.iter().fold(format!("data: {json}\n\n"), |frame, (text, escaped)| frame.replace(text, escaped))
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_cannot_end_a_stream_or_a_line() {
        let text = serde_json::json!({"text": "a [DONE] \\[DONE]\u{2028}\u{85}\n"});
        let frame = super::frame(&text.to_string());
        assert!(frame.is_ascii() && !frame.contains("[DONE]"));
        assert_eq!(serde_json::from_str::<serde_json::Value>(&frame["data: ".len()..]).unwrap(), text);
    }
}
