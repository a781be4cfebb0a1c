//! The rows that calibration and evaluation take.

use std::ops::Range;
use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use game_core::DataFile;
use game_engine::{Message, Prompt};
use serde::Deserialize;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use crate::{jsonl, overlap};

const KEYS: [&str; 8] =
    ["context", "question", "answers", "reference", "prompt", "messages", "response", "spans"];

#[derive(Deserialize)]
struct Fields {
    context: Option<String>,
    question: Option<String>,
    answers: Option<Vec<String>>,
    reference: Option<String>,
    prompt: Option<String>,
    messages: Option<Vec<Message>>,
    response: Option<String>,
    spans: Option<Vec<Span>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected [start, end], or an object with start and end")]
enum Span {
    Pair(usize, usize),
    Object { start: usize, end: usize },
}

#[derive(Clone, Debug)]
pub struct Row {
    /// The file and line, for errors.
    pub place: String,
    /// What an answer must be true to.
    pub document: String,
    pub question: Option<String>,
    /// Any one of them makes an answer right.
    pub answers: Vec<String>,
    pub reference: Option<String>,
    /// The user's own, to be used as it is.
    pub prompt: Option<Prompt>,
    pub written: Option<Written>,
}

/// A response from elsewhere.
#[derive(Clone, Debug)]
pub struct Written {
    pub text: String,
    /// Its hallucinated code points. With `None`, the judge finds them.
    pub spans: Option<Vec<Range<usize>>>,
}

impl Row {
    fn parse(place: &str, fields: Map<String, Value>) -> anyhow::Result<Self> {
        ensure!(
            !fields.contains_key("answer") || fields.contains_key("answers"),
            "answer is not read; give answers, a list of strings"
        );
        let Fields { context, question, answers, reference, prompt, messages, response, spans } =
            serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| anyhow!("{error}"))?;
        for (name, text) in
            [("context", &context), ("question", &question), ("prompt", &prompt), ("response", &response)]
        {
            ensure!(text.as_ref().is_none_or(|text| !text.trim().is_empty()), "{name} is empty");
        }
        // So that a document is split, and judged, alike from any system.
        let context = context.map(|text| text.replace("\r\n", "\n"));
        let (document, prompt) = match (prompt, messages) {
            (Some(_), Some(_)) => bail!("a row may have prompt or messages, but not both"),
            (Some(text), None) => (context.unwrap_or_else(|| text.clone()), Some(Prompt::Text(text))),
            (None, Some(messages)) => {
                ensure!(!messages.is_empty(), "messages is empty");
                // An earlier answer could hold an invention, which must not vouch for a new one.
                let given = messages.iter().filter(|message| message.role != "assistant");
                let given: Vec<_> = given.map(|message| message.content.as_str()).collect();
                (context.unwrap_or_else(|| given.join("\n\n")), Some(Prompt::chat(messages)))
            }
            (None, None) => {
                (context.ok_or_else(|| anyhow!("a row needs context, prompt or messages"))?, None)
            }
        };
        if let Some(answers) = &answers {
            ensure!(question.is_some() || prompt.is_some(), "answers needs a question");
            ensure!(
                answers.iter().any(|answer| !overlap::normalize(answer).is_empty()),
                "answers must hold a word or a number; leave it out to have the judge decide"
            );
        }

        let len = response.as_ref().map_or(0, |text| text.chars().count());
        let range = |(index, span)| {
            let (Span::Pair(start, end) | Span::Object { start, end }) = span;
            ensure!(
                start < end && end <= len,
                "spans[{index}] is {start} to {end}, and response has {len} code points"
            );
            Ok(start..end)
        };
        ensure!(spans.is_none() || response.is_some(), "spans needs a response");
        let spans = spans.map(|spans| spans.into_iter().enumerate().map(range).collect()).transpose()?;
        let written = response.map(|text| Written { text, spans });
        Ok(Self {
            place: place.to_owned(),
            document,
            question,
            answers: answers.unwrap_or_default(),
            reference,
            prompt,
            written,
        })
    }
}

/// Checks every row of a file, and hands each to `take`. The hash is of the rows, however they were saved.
pub fn read(path: &Path, mut take: impl FnMut(Row)) -> anyhow::Result<DataFile> {
    let (mut hash, mut rows) = (Sha256::new(), 0);
    jsonl::read(path, &KEYS, |place, mut fields| {
        fields.sort_keys();
        hash.update(serde_json::to_string(&fields)? + "\n");
        take(Row::parse(place, fields)?);
        rows += 1;
        Ok(())
    })?;
    let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Ok(DataFile { name, sha256: hex(&hash.finalize()), rows })
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
