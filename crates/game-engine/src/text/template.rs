//! Chat templates, rendered as transformers renders them.

use std::io;

use game_model::{ModelFiles, read_text};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{AutoEscape, Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::Message;

const NAME: &str = "chat template";

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// A model's template: its own file, or else the key in `tokenizer_config.json`.
    pub fn source(files: &ModelFiles) -> game_model::Result<Option<String>> {
        if let Some(path) = files.find("chat_template.jinja")? {
            return Ok(Some(read_text(&path)?));
        }
        let config: Value = files.json("tokenizer_config.json")?.unwrap_or_default();
        let template = match &config["chat_template"] {
            Value::Array(named) => {
                named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
            }
            single => Some(single),
        };
        Ok(template.and_then(Value::as_str).map(str::to_owned))
    }

    pub fn new(
        source: &str,
        special_tokens: Map<String, Value>,
        clock: fn() -> jiff::ZonedDateTime,
    ) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(format, &clock()).map_err(invalid)
        });
        // `generation` blocks mark assistant text for training, and render as their contents.
        let generation =
            regex::Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})").expect("the pattern is valid");
        // Jinja reads any line ending as a newline.
        environment.add_template_owned(
            NAME,
            generation.replace_all(&source.replace("\r\n", "\n"), "${1}${2}with${3}").into_owned(),
        )?;
        Ok(Self { environment, special_tokens })
    }

    pub fn render(&self, messages: &[Message], kwargs: &Map<String, Value>) -> Result<String, Error> {
        let mut context = self.special_tokens.clone();
        context.extend(
            [("enable_thinking", json!(false)), ("tools", Value::Null), ("documents", Value::Null)]
                .map(|(key, value)| (key.to_owned(), value)),
        );
        context.extend(kwargs.clone());
        context.insert("messages".into(), json!(messages));
        context.insert("add_generation_prompt".into(), json!(true));
        self.environment.get_template(NAME)?.render(Serde(&context))
    }
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `json.dumps`. Jinja's own filter escapes HTML, which transformers does not.
fn tojson(value: minijinja::Value, kwargs: Kwargs) -> Result<String, Error> {
    let mut json = serde_json::to_value(&value).map_err(invalid)?;
    if kwargs.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let ascii = kwargs.get::<Option<bool>>("ensure_ascii")? == Some(true);
    let mut out = Vec::new();
    match kwargs.get::<Option<usize>>("indent")?.map(|width| vec![b' '; width]) {
        Some(indent) => json.serialize(&mut serde_json::Serializer::with_formatter(
            &mut out,
            serde_json::ser::PrettyFormatter::with_indent(&indent),
        )),
        None => json.serialize(&mut serde_json::Serializer::with_formatter(&mut out, Spaced)),
    }
    .map_err(invalid)?;
    kwargs.assert_all_used()?;
    let text = String::from_utf8(out).map_err(invalid)?;
    let escape =
        |unit: u16| if unit < 0x80 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    Ok(if ascii { text.encode_utf16().map(escape).collect() } else { text })
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl serde_json::ser::Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, messages: &[Message]) -> Result<String, Error> {
        let clock = || "2026-03-05T12:00[UTC]".parse().unwrap();
        ChatTemplate::new(source, Map::new(), clock)?.render(messages, &Map::new())
    }

    #[test]
    fn templates_render_as_in_transformers() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/templates.json");
        for case in serde_json::from_str::<Vec<Value>>(&read_text(path.as_ref()).unwrap()).unwrap() {
            let messages: Vec<Message> = serde_json::from_value(case["messages"].clone()).unwrap();
            assert_eq!(
                render(case["template"].as_str().unwrap(), &messages).unwrap(),
                case["text"],
                "{}",
                case["name"]
            );
        }
    }

    #[test]
    fn a_template_can_read_the_date() {
        assert_eq!(render("{{ strftime_now('%d %b %Y, %B %-d') }}", &[]).unwrap(), "05 Mar 2026, March 5");
    }
}
