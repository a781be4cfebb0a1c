//! Turns a prompt into tokens, and finds where its context ends and its cue begins.

use std::collections::HashSet;

use game_model::ModelFiles;
use serde_json::{Map, Value};

use super::output::{Detokenizer, Stops};
use super::template::ChatTemplate;
use super::tokenizer::{Spanned, Tokenizer};
use super::vocabulary::Vocabulary;
use crate::request::check_tokens;
use crate::{Error, Message, Prompt, Request, Response};

pub struct Encoded {
    pub tokens: Vec<u32>,
    /// The tokens before the cue. The last token is always cue.
    pub context_len: usize,
    /// For `echo`: the prompt's text, and each token's offset in code points.
    pub echo: Option<(String, Vec<usize>)>,
}

pub struct Frontend {
    tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
    /// What the template puts after a user's message, as text and as tokens.
    template_cue: (String, Vec<u32>),
    pub eos_tokens: Vec<u32>,
}

impl Frontend {
    pub fn load(
        files: &ModelFiles,
        tokenizer: Tokenizer,
        template: Option<&str>,
    ) -> game_model::Result<Self> {
        let config = |name| files.json::<Map<String, Value>>(name).map(Option::unwrap_or_default);

        // A token is its text, or an object that holds it.
        let mut special_tokens = Map::new();
        for (key, value) in
            config("special_tokens_map.json")?.into_iter().chain(config("tokenizer_config.json")?)
        {
            if let Some(token) =
                value.as_str().or(value["content"].as_str()).filter(|_| key.ends_with("_token"))
            {
                special_tokens.insert(key, token.into());
            }
        }

        let mut eos_tokens =
            Vec::from_iter(special_tokens.get("eos_token").and_then(|token| tokenizer.id(token.as_str()?)));
        for name in ["config.json", "generation_config.json"] {
            let ids = config(name)?.remove("eos_token_id").unwrap_or_default();
            let ids = ids.as_array().map_or(std::slice::from_ref(&ids), Vec::as_slice);
            eos_tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        eos_tokens.retain(|&token| (token as usize) < tokenizer.vocabulary.len());

        let compile = |source| {
            ChatTemplate::new(source, special_tokens, jiff::ZonedDateTime::now).map_err(|error| {
                game_model::Error::Model {
                    model: files.name().into(),
                    problem: format!("its chat template does not compile: {error}"),
                }
            })
        };
        let template = template.map(compile).transpose()?;
        let mut frontend = Self { tokenizer, template, template_cue: Default::default(), eos_tokens };
        if let Ok((text, cue_start, _)) = frontend.render(&[Message::new("user", "x")], &Map::new())
            && let Ok(tokens) = frontend.tokenizer.encode(&text, None, false)
        {
            let cue = &tokens[context_len(&tokens, cue_start)..];
            frontend.template_cue = (text[cue_start..].to_owned(), cue.iter().map(|(id, _)| *id).collect());
        }
        Ok(frontend)
    }

    pub fn vocabulary(&self) -> &Vocabulary {
        &self.tokenizer.vocabulary
    }

    /// A prompt far over `limit` tokens is refused here. The exact check is the caller's.
    pub fn encode(&self, prompt: &Prompt, request: &Request, limit: usize) -> Result<Encoded, Error> {
        let param = prompt.param();
        let cue = request.cue.as_deref();
        let encode_text = |text: &str, cue_start: usize, mark: Option<char>, add_special_tokens: bool| {
            let tokens = self.tokenize(
                param,
                text,
                mark,
                request.add_special_tokens.unwrap_or(add_special_tokens),
                limit,
            )?;
            Ok::<_, Error>(Encoded {
                context_len: context_len(&tokens, cue_start),
                echo: request.echo.then(|| echo_text(text, mark, &tokens)),
                tokens: tokens.into_iter().map(|(id, _)| id).collect(),
            })
        };
        let encoded = match prompt {
            Prompt::Text(text) => {
                let context = match cue {
                    Some(cue) => text.strip_suffix(cue).ok_or_else(not_a_suffix)?,
                    None => text.strip_suffix(&self.template_cue.0).unwrap_or(text),
                };
                encode_text(text, context.len(), None, true)?
            }
            Prompt::Tokens(tokens) => self.adopt(tokens, cue, request.echo)?,
            Prompt::Chat { .. } if cue.is_some() => {
                return Err(Error::invalid(
                    "game.cue",
                    "is for completions; in chat, the template sets the cue",
                ));
            }
            Prompt::Chat { messages, template_kwargs } => {
                let (text, cue_start, mark) = self.render(messages, template_kwargs)?;
                encode_text(&text, cue_start, Some(mark), false)?
            }
        };
        if encoded.tokens.is_empty() {
            return Err(Error::invalid(param, "has no tokens, and this model adds none to start from"));
        }
        check_tokens(param, &encoded.tokens, self.vocabulary().len())?;
        Ok(encoded)
    }

    pub fn encode_response(&self, response: &Response, limit: usize) -> Result<Vec<u32>, Error> {
        let tokens = match response {
            Response::Tokens(tokens) => tokens.clone(),
            Response::Text(text) => {
                let mark = unused_mark("response", text)?;
                let spanned =
                    self.tokenize("response", &self.tokenizer.escape(text, mark), Some(mark), false, limit)?;
                spanned.into_iter().map(|(id, _)| id).collect()
            }
        };
        if tokens.is_empty() {
            return Err(Error::invalid("response", "must not be empty"));
        }
        check_tokens("response", &tokens, self.vocabulary().len())?;
        Ok(tokens)
    }

    fn tokenize(
        &self,
        param: &'static str,
        text: &str,
        mark: Option<char>,
        add_special_tokens: bool,
        limit: usize,
    ) -> Result<Spanned, Error> {
        if let Some(count) = self.tokenizer.far_over(text, limit) {
            let what = if param == "response" { param } else { "prompt" };
            return Err(Error::ContextLength {
                param,
                limit,
                problem: format!("the {what} has at least {count}"),
            });
        }
        let tokens = self.tokenizer.encode(text, mark, add_special_tokens);
        tokens.map_err(|error| Error::invalid(param, format!("cannot be tokenized: {error}")))
    }

    fn adopt(&self, tokens: &[u32], cue: Option<&str>, echo: bool) -> Result<Encoded, Error> {
        let vocabulary = self.vocabulary();
        check_tokens("prompt", tokens, vocabulary.len())?;
        let mut context = tokens;
        match cue {
            None => context = tokens.strip_suffix(self.template_cue.1.as_slice()).unwrap_or(tokens),
            Some(cue) => {
                let mut cue = cue.as_bytes();
                while !cue.is_empty() {
                    let (&last, rest) = context.split_last().ok_or_else(not_a_suffix)?;
                    let bytes = vocabulary.bytes(last);
                    cue = cue
                        .strip_suffix(bytes)
                        .or(bytes.ends_with(cue).then_some(&[]))
                        .ok_or_else(not_a_suffix)?;
                    context = rest;
                }
            }
        }
        let echo = echo.then(|| {
            let (mut text, mut offsets, mut decoder) =
                (String::new(), Vec::new(), Detokenizer::new(vocabulary.strips_first_space, 0));
            for (index, &token) in tokens.iter().enumerate() {
                offsets.push(decoder.offset());
                decoder.push(vocabulary.bytes(token), Stops::NONE, index + 1 == tokens.len(), &mut text);
            }
            (text, offsets)
        });
        Ok(Encoded {
            tokens: tokens.to_vec(),
            context_len: context.len().min(tokens.len().saturating_sub(1)),
            echo,
        })
    }

    /// The rendered chat, the byte at which its cue starts, and the mark that escapes its control tokens.
    fn render(
        &self,
        messages: &[Message],
        kwargs: &Map<String, Value>,
    ) -> Result<(String, usize, char), Error> {
        let refuse = |problem: String| Error::invalid("messages", problem);
        let template = self.template.as_ref().ok_or_else(|| {
            refuse("cannot be used: this model has no chat template, so send a prompt".into())
        })?;
        if messages.is_empty() {
            return Err(refuse("must not be empty".into()));
        }
        let mark = unused_mark("messages", &serde_json::json!([messages, kwargs]).to_string())?;
        let escape = |text: &str| self.tokenizer.escape(text, mark);
        let escaped = |message: &Message| Message {
            role: escape(&message.role),
            content: escape(&message.content),
            name: message.name.as_deref().map(escape),
        };
        let mut messages: Vec<_> = messages.iter().map(escaped).collect();
        let kwargs = escape_object(kwargs, &escape);
        let render = |messages: &[Message]| {
            template.render(messages, &kwargs).map_err(|error| {
                refuse(format!(
                    "were refused by the model's chat template: {}",
                    error.detail().unwrap_or(&error.to_string())
                ))
            })
        };
        let text = render(&messages)?;

        // Render again with each message's end labelled, to see what becomes of it.
        let label = format!("{mark}{mark}{mark}");
        for (index, message) in messages.iter_mut().enumerate() {
            message.content += &format!(".{label}{index}{label}");
        }
        let labelled = render(&messages)?;
        let kept: HashSet<usize> =
            labelled.split(&label).skip(1).step_by(2).filter_map(|index| index.parse().ok()).collect();
        if let Some(index) = (0..messages.len()).find(|index| !kept.contains(index)) {
            return Err(Error::invalid(
                format!("messages[{index}]"),
                format!(
                    "would be left out by the model's chat template, which has no place there for the role {:?}",
                    messages[index].role
                ),
            ));
        }
        let after = labelled.rsplit(&label).next().unwrap_or_default();
        let cue_len: usize = after
            .chars()
            .rev()
            .zip(text.chars().rev())
            .take_while(|(a, b)| a == b)
            .map(|(c, _)| c.len_utf8())
            .sum();
        let cue_start = text.len() - cue_len;
        Ok((text, cue_start, mark))
    }
}

/// A private-use character that `text` lacks, so that dropping it loses nothing.
fn unused_mark(param: &str, text: &str) -> Result<char, Error> {
    let used: HashSet<char> = text.chars().filter(|&c| c >= '\u{F0000}').collect();
    let unused = ('\u{F0000}'..=char::MAX).find(|c| !used.contains(c));
    unused.ok_or_else(|| Error::invalid(param, "must not use every private-use character"))
}

fn not_a_suffix() -> Error {
    Error::invalid("game.cue", "must be the end of the prompt")
}

/// A token that straddles the cue's start belongs to the cue.
fn context_len(tokens: &Spanned, cue_start: usize) -> usize {
    let first_of_cue = tokens.iter().position(|(_, span)| span.is_some_and(|(_, end)| end > cue_start));
    first_of_cue.unwrap_or(tokens.len().saturating_sub(1))
}

fn echo_text(text: &str, mark: Option<char>, tokens: &Spanned) -> (String, Vec<usize>) {
    let visible = || text.char_indices().filter(|&(_, c)| Some(c) != mark);
    let (mut starts, mut count) = (visible().map(|(start, _)| start).peekable(), 0);
    let offsets = tokens.iter().map(|(_, span)| {
        while starts.next_if(|&start| span.is_some_and(|(token_start, _)| start < token_start)).is_some() {
            count += 1;
        }
        count
    });
    (visible().map(|(_, c)| c).collect(), offsets.collect())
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
