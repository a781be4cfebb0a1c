//! JSON Lines input, as request bodies.

use std::path::Path;

use anyhow::{Context, bail};
use game_calibrate::{about_document, jsonl};
use game_server::Endpoint;
use serde_json::{Map, Value, json};

pub struct Row {
    /// The file and line, for errors.
    pub place: String,
    pub endpoint: Endpoint,
    pub body: Map<String, Value>,
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Row>> {
    let mut rows = Vec::new();
    jsonl::read(path, &["context", "question", "prompt", "messages"], |place, fields| {
        let (endpoint, body) = request(fields)?;
        rows.push(Row { place: place.to_owned(), endpoint, body });
        Ok(())
    })?;
    Ok(rows)
}

fn request(mut body: Map<String, Value>) -> anyhow::Result<(Endpoint, Map<String, Value>)> {
    if body.contains_key("messages") {
        return Ok((Endpoint::Chat, body));
    }
    if body.contains_key("prompt") {
        return Ok((Endpoint::Completions, body));
    }
    let mut text = |key: &str| match body.shift_remove(key) {
        Some(Value::String(text)) => Ok(Some(text)),
        Some(_) => bail!("{key} must be a string"),
        None => Ok(None),
    };
    let document = text("context")?.context("a row needs \"messages\", \"prompt\" or \"context\"")?;
    let content = about_document(&document, text("question")?.as_deref())?;
    body.extend(chat_body(&content));
    Ok((Endpoint::Chat, body))
}

pub fn chat_body(content: &str) -> Map<String, Value> {
    Map::from_iter([("messages".to_owned(), json!([{"role": "user", "content": content}]))])
}

/// Adds the fields that `body` lacks. Objects, such as `game`, are merged key by key.
pub fn fill_defaults(body: &mut Map<String, Value>, defaults: &Map<String, Value>) {
    for (key, default) in defaults {
        match (body.entry(key).or_insert(Value::Null), default) {
            (value @ Value::Null, _) => *value = default.clone(),
            (Value::Object(inner), Value::Object(default)) => fill_defaults(inner, default),
            _ => {}
        }
    }
}

/// Parses the value of `--body`.
pub fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}
