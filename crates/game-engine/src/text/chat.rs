//! A rendered chat, and what became of its messages.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::sentences::Passage;
use super::template::ChatTemplate;
use super::tokenizer::Tokenizer;
use crate::{Error, Message};

pub struct Chat<'a> {
    template: &'a ChatTemplate,
    given: &'a [Message],
    /// These two have their control tokens escaped by `mark`.
    messages: Vec<Message>,
    kwargs: Map<String, Value>,
    pub mark: char,
    pub text: String,
    /// The byte at which the cue starts.
    pub cue_start: usize,
}

impl<'a> Chat<'a> {
    pub fn render(
        template: &'a ChatTemplate,
        tokenizer: &Tokenizer,
        given: &'a [Message],
        kwargs: &Map<String, Value>,
    ) -> Result<Self, Error> {
        if given.is_empty() {
            return Err(Error::invalid("messages", "must not be empty"));
        }
        let mark = unused_mark("messages", &serde_json::json!([given, kwargs]).to_string())?;
        let escape = |text: &str| tokenizer.escape(text, mark);
        let escaped = |message: &Message| Message {
            role: escape(&message.role),
            content: escape(&message.content),
            name: message.name.as_deref().map(escape),
        };
        let (messages, kwargs) = (given.iter().map(escaped).collect(), escape_object(kwargs, &escape));
        let mut chat = Self { template, given, messages, kwargs, mark, text: String::new(), cue_start: 0 };
        chat.text = chat.render_with(|content, _| content.to_owned())?;

        // Render again with each message's end labelled, to see what becomes of it.
        let labelled = chat.render_with(|content, label| format!("{content}.{label}"))?;
        let pieces: Vec<_> = chat.split(&labelled).collect();
        let kept: HashSet<_> = pieces.iter().filter_map(|(_, index)| *index).collect();
        if let Some(index) = (0..given.len()).find(|index| !kept.contains(index)) {
            return Err(Error::invalid(
                format!("messages[{index}]"),
                format!(
                    "would be left out by the model's chat template, which has no place there for the role {:?}",
                    given[index].role
                ),
            ));
        }
        let after = pieces.last().map_or("", |(piece, _)| piece);
        let shared = after.chars().rev().zip(chat.text.chars().rev()).take_while(|(a, b)| a == b);
        chat.cue_start = chat.text.len() - shared.map(|(c, _)| c.len_utf8()).sum::<usize>();
        Ok(chat)
    }

    /// Where each message's content is in the text. A search alone would find "user" in the template's own words.
    pub fn passages(&self) -> Result<Vec<Passage<'a>>, Error> {
        // The label goes inside the space around the content, which templates often trim.
        let labelled = self.render_with(|content, label| {
            let (space, rest) = content.split_at(content.len() - content.trim_start().len());
            if rest.is_empty() { content.to_owned() } else { format!("{space}{label}{rest}") }
        })?;
        let (mut starts, mut at) = (vec![None; self.given.len()], 0);
        for (piece, index) in self.split(&labelled) {
            at += piece.len();
            if let Some(start) = index.and_then(|index| starts.get_mut(index)) {
                start.get_or_insert(at);
            }
        }
        let passage = |(index, (given, start)): (usize, (&'a Message, Option<usize>))| {
            let content = self.messages[index].content.trim();
            // A template that rewrites one message, as by dropping its reasoning, may treat it otherwise once labelled.
            let start =
                start.filter(|&start| self.text.get(start..).is_some_and(|rest| rest.starts_with(content)));
            Passage {
                message: Some(index),
                text: &given.content,
                start: start.or_else(|| self.text.find(content)),
                trusted: given.role != "assistant",
            }
        };
        Ok(self.given.iter().zip(starts).enumerate().map(passage).collect())
    }

    fn fence(&self) -> String {
        self.mark.to_string().repeat(3)
    }

    /// Renders with each content changed by `change`, which is given a label that names its message.
    fn render_with(&self, change: impl Fn(&str, &str) -> String) -> Result<String, Error> {
        let fence = self.fence();
        let changed = |(index, message): (usize, &Message)| Message {
            role: message.role.clone(),
            content: change(&message.content, &format!("{fence}{index}{fence}")),
            name: message.name.clone(),
        };
        let messages: Vec<_> = self.messages.iter().enumerate().map(changed).collect();
        self.template.render(&messages, &self.kwargs).map_err(|error| {
            let detail = error.detail().map_or_else(|| error.to_string(), str::to_owned);
            Error::invalid("messages", format!("were refused by the model's chat template: {detail}"))
        })
    }

    /// The text between labels, each piece with the message that the label after it names.
    fn split<'t>(&self, labelled: &'t str) -> impl Iterator<Item = (&'t str, Option<usize>)> + use<'t> {
        let mut parts = labelled.split(&self.fence()).collect::<Vec<_>>().into_iter();
        std::iter::from_fn(move || Some((parts.next()?, parts.next().and_then(|index| index.parse().ok()))))
    }
}

/// A private-use character that `text` lacks, so that dropping it loses nothing.
pub fn unused_mark(param: &str, text: &str) -> Result<char, Error> {
    let used: HashSet<char> = text.chars().filter(|&c| c >= '\u{F0000}').collect();
    let unused = ('\u{F0000}'..=char::MAX).find(|c| !used.contains(c));
    unused.ok_or_else(|| Error::invalid(param, "must not use every private-use character"))
}

fn escape_object(object: &Map<String, Value>, escape: &impl Fn(&str) -> String) -> Map<String, Value> {
    object.iter().map(|(key, value)| (escape(key), escape_value(value, escape))).collect()
}

fn escape_value(value: &Value, escape: &impl Fn(&str) -> String) -> Value {
    match value {
        Value::String(text) => escape(text).into(),
        Value::Array(items) => items.iter().map(|item| escape_value(item, escape)).collect(),
        Value::Object(object) => escape_object(object, escape).into(),
        other => other.clone(),
    }
}
