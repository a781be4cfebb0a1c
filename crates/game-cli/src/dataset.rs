//! JSON Lines input, plain or gzipped, as request bodies.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use game_server::Endpoint;
use serde_json::{Map, Value, json};

pub struct Row {
    /// The file and line, for errors.
    pub place: String,
    pub endpoint: Endpoint,
    pub body: Map<String, Value>,
}

/// Opens a file, or standard input for `-`, as text.
pub fn open(path: &Path) -> io::Result<impl BufRead> {
    let mut bytes: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
        bytes = Box::new(flate2::read::MultiGzDecoder::new(bytes));
    }
    Ok(BufReader::new(encoding_rs_io::DecodeReaderBytes::new(bytes)))
}

pub fn read(path: &Path) -> anyhow::Result<Vec<Row>> {
    let mut rows = Vec::new();
    for (index, line) in open(path).with_context(|| path.display().to_string())?.lines().enumerate() {
        let place = format!("{}, line {}", path.display(), index + 1);
        let line = line.with_context(|| place.clone())?;
        // Files that were joined with `cat` have a byte-order mark at each seam.
        let line = line.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() {
            let (endpoint, body) = request(line).with_context(|| place.clone())?;
            rows.push(Row { place, endpoint, body });
        }
    }
    ensure!(!rows.is_empty(), "{} has no rows", path.display());
    Ok(rows)
}

fn request(line: &str) -> anyhow::Result<(Endpoint, Map<String, Value>)> {
    let mut body: Map<String, Value> =
        serde_json::from_str(line).context("each line must be one JSON object")?;
    body.retain(|_, value| !value.is_null());
    // Unknown keys pass, so a `Question` would turn a question into a summary in silence.
    if let Some(key) = body.keys().find(|key| {
        ["context", "question", "prompt", "messages"]
            .iter()
            .any(|name| key != name && key.trim().eq_ignore_ascii_case(name))
    }) {
        bail!("the key {key:?} must be spelt {:?}", key.trim().to_lowercase());
    }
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

/// Asks a question about a document or, with none, for its summary.
pub fn about_document(document: &str, question: Option<&str>) -> anyhow::Result<String> {
    ensure!(!document.trim().is_empty(), "the document is empty");
    Ok(match question {
        Some(question) => format!(
            "Answer the question based on the information in the document.\n\nDocument: {document}\n\nQuestion: {question}"
        ),
        None => format!("Summarize the document in a few sentences.\n\nDocument: {document}"),
    })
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
