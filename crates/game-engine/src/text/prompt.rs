//! Turns a prompt into tokens, and finds where its context ends and its cue begins.

use std::ops::Range;

use game_model::ModelFiles;
use serde_json::{Map, Value};

use super::chat::{Chat, unused_mark};
use super::output::{Detokenizer, Stops};
use super::sentences::{self, Passage, Tokenized};
use super::template::ChatTemplate;
use super::tokenizer::{Spanned, Tokenizer};
use super::vocabulary::Vocabulary;
use crate::request::check_tokens;
use crate::{Error, Message, Prompt, Request, Response, Span};

pub struct Encoded {
    pub tokens: Vec<u32>,
    /// The tokens before the cue. The last token is always cue.
    pub context_len: usize,
    /// For `echo`: the prompt's text, and each token's offset in code points.
    pub echo: Option<(String, Vec<usize>)>,
    /// For `sources`: the candidates, each with its tokens.
    pub sentences: Vec<(Span, Range<usize>)>,
}

/// A response, which decides every token.
pub struct Forced {
    pub tokens: Vec<u32>,
    /// Each token's part of a response that came as text. Decoding could add a space, or normalize it.
    pub pieces: Option<Vec<String>>,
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
        if let Ok(Chat { text, cue_start, .. }) = frontend.chat(&[Message::new("user", "x")], &Map::new())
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
        let (param, cue) = (prompt.param(), request.cue.as_deref());
        let tokenize = |text: &str, mark, add_special_tokens| {
            self.tokenize(param, text, mark, request.add_special_tokens.unwrap_or(add_special_tokens), limit)
        };
        let (chat, decoded);
        let (text, tokens, context_len, chat) = match prompt {
            Prompt::Text(text) => {
                let context = match cue {
                    Some(cue) => text.strip_suffix(cue).ok_or_else(not_a_suffix)?,
                    None => text.strip_suffix(&self.template_cue.0).unwrap_or(text),
                };
                let tokens = tokenize(text, None, true)?;
                let context_len = context_len(&tokens, context.len());
                (text, tokens, context_len, None)
            }
            Prompt::Tokens(ids) => {
                check_length(param, limit, Some(ids.len()).filter(|&len| len > 2 * limit))?;
                check_tokens(param, ids, self.vocabulary().len())?;
                let tokens;
                (decoded, tokens) = self.decode(ids);
                (&decoded, tokens, self.context_of_tokens(ids, cue)?, None)
            }
            Prompt::Chat { .. } if cue.is_some() => {
                return Err(Error::invalid(
                    "game.cue",
                    "is for completions; in chat, the template sets the cue",
                ));
            }
            Prompt::Chat { messages, template_kwargs } => {
                // Rendering takes time for each message, and each takes a token.
                check_length(param, limit, Some(messages.len()).filter(|&len| len > limit))?;
                chat = self.chat(messages, template_kwargs)?;
                let tokens = tokenize(&chat.text, Some(chat.mark), false)?;
                let context_len = context_len(&tokens, chat.cue_start);
                (&chat.text, tokens, context_len, Some(&chat))
            }
        };
        if tokens.is_empty() {
            return Err(Error::invalid(param, "has no tokens, and this model adds none to start from"));
        }
        check_tokens(param, tokens.iter().map(|(id, _)| id), self.vocabulary().len())?;

        let (mark, mut sentences) = (chat.map(|chat| chat.mark), Vec::new());
        if request.sources {
            let start = Some(text.len() - text.trim_start().len());
            let whole = || Ok(vec![Passage { message: None, text, start, trusted: true }]);
            let passages = chat.map_or_else(whole, Chat::passages)?;
            let tokenized = Tokenized { text, mark, tokens: &tokens[..context_len] };
            sentences = sentences::find(&self.tokenizer, tokenized, &passages, request.documents.as_deref())?;
        }
        Ok(Encoded {
            context_len,
            sentences,
            echo: request.echo.then(|| echo_text(text, mark, &tokens)),
            tokens: tokens.into_iter().map(|(id, _)| id).collect(),
        })
    }

    pub fn encode_response(&self, response: &Response, limit: usize) -> Result<Forced, Error> {
        let forced = match response {
            Response::Tokens(tokens) => Forced { tokens: tokens.clone(), pieces: None },
            Response::Text(text) => {
                let mark = unused_mark("response", text)?;
                let text = self.tokenizer.escape(text, mark);
                let tokens = self.tokenize("response", &text, Some(mark), false, limit)?;
                // Each piece runs on to the next token's start, so that nothing is lost between them.
                let (starts, mut done) =
                    (tokens.iter().skip(1).map(|(_, span)| span.map_or(0, |(start, _)| start)), 0);
                let pieces = starts.chain([text.len()]).map(|end| {
                    let end = text.floor_char_boundary(end).max(done);
                    text[std::mem::replace(&mut done, end)..end].replace(mark, "")
                });
                Forced { pieces: Some(pieces.collect()), tokens: tokens.iter().map(|(id, _)| *id).collect() }
            }
        };
        if forced.tokens.is_empty() {
            return Err(Error::invalid("response", "must not be empty"));
        }
        check_tokens("response", &forced.tokens, self.vocabulary().len())?;
        Ok(forced)
    }

    fn tokenize(
        &self,
        param: &'static str,
        text: &str,
        mark: Option<char>,
        add_special_tokens: bool,
        limit: usize,
    ) -> Result<Vec<Spanned>, Error> {
        check_length(param, limit, self.tokenizer.far_over(text, limit))?;
        let tokens = self.tokenizer.encode(text, mark, add_special_tokens);
        tokens.map_err(|error| Error::invalid(param, format!("cannot be tokenized: {error}")))
    }

    /// How many of `tokens` come before the cue.
    fn context_of_tokens(&self, tokens: &[u32], cue: Option<&str>) -> Result<usize, Error> {
        let vocabulary = self.vocabulary();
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
        Ok(context.len().min(tokens.len().saturating_sub(1)))
    }

    /// The tokens' text, and where each is in it.
    fn decode(&self, ids: &[u32]) -> (String, Vec<Spanned>) {
        let vocabulary = self.vocabulary();
        let (mut text, mut decoder) = (String::new(), Detokenizer::new(vocabulary.strips_first_space, 0));
        let spanned = |(index, &id): (usize, &u32)| {
            let start = text.len();
            decoder.push(vocabulary.bytes(id), Stops::NONE, index + 1 == ids.len(), &mut text);
            // The start of a character is in that character, though it adds no text.
            (id, Some((start, text.len().max(start + 1))))
        };
        let tokens = ids.iter().enumerate().map(spanned).collect();
        (text, tokens)
    }

    fn chat<'a>(&'a self, messages: &'a [Message], kwargs: &Map<String, Value>) -> Result<Chat<'a>, Error> {
        let template = self.template.as_ref().ok_or_else(|| {
            Error::invalid("messages", "cannot be used: this model has no chat template, so send a prompt")
        })?;
        Chat::render(template, &self.tokenizer, messages, kwargs)
    }
}

/// Fails if there is a count of tokens that is known to be `over` the limit.
fn check_length(param: &'static str, limit: usize, over: Option<usize>) -> Result<(), Error> {
    let what = if param == "response" { param } else { "prompt" };
    over.map_or(Ok(()), |count| {
        Err(Error::ContextLength { param, limit, problem: format!("the {what} has at least {count}") })
    })
}

fn not_a_suffix() -> Error {
    Error::invalid("game.cue", "must be the end of the prompt")
}

/// A token that straddles the cue's start belongs to the cue.
fn context_len(tokens: &[Spanned], cue_start: usize) -> usize {
    let first_of_cue = tokens.iter().position(|(_, span)| span.is_some_and(|(_, end)| end > cue_start));
    first_of_cue.unwrap_or(tokens.len().saturating_sub(1))
}

fn echo_text(text: &str, mark: Option<char>, tokens: &[Spanned]) -> (String, Vec<usize>) {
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
