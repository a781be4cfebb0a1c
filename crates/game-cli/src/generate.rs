use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, bail};
use console::Style;
use game_engine::{Chunk, Engine, Event, FinishReason, OnFlag, Prior};
use game_server::{Api, Endpoint, Reply};
use serde_json::{Map, Value, json};

use crate::args::{EngineArgs, one_of};
use crate::dataset::{self, Row};

#[derive(clap::Args)]
pub struct Args {
    /// The user's message or, with --document, a question about it [default: standard input]
    prompt: Option<String>,
    /// A text file to answer from. With no question, it is summarized
    #[arg(long, value_name = "FILE", conflicts_with = "raw")]
    document: Option<PathBuf>,
    /// Continue the prompt as it is, with no chat template
    #[arg(long)]
    raw: bool,
    /// A JSONL batch, plain or gzipped, or - for standard input. Prints one reply per line, in order
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "document", "raw"])]
    input: Option<PathBuf>,
    /// Print the reply as the HTTP API gives it
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

/// Each is the request field of the same name. A row's own value wins.
#[derive(clap::Args)]
#[command(next_help_heading = "Request")]
struct RequestArgs {
    /// The longest answer
    #[arg(long, default_value_t = 256)]
    max_tokens: usize,
    /// 0, the default, is greedy
    #[arg(long)]
    temperature: Option<f64>,
    /// Makes sampling repeatable
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<i64>,
    /// What fills the edit
    #[arg(long, value_parser = one_of::<Prior>(), ignore_case = true)]
    prior: Option<Prior>,
    /// The edit's strength
    #[arg(long)]
    eta: Option<f64>,
    /// Retry a chunk that scores under this
    #[arg(long)]
    lambda: Option<f64>,
    /// Leave alone the heads whose gradient is under this
    #[arg(long)]
    epsilon: Option<f64>,
    /// Tokens per scored chunk
    #[arg(long)]
    chunk_size: Option<usize>,
    /// Attempts per chunk, the first included
    #[arg(long)]
    max_attempts: Option<usize>,
    /// Flag a chunk that scores under this
    #[arg(long)]
    flag_below: Option<f64>,
    /// Whether a flagged chunk ends the answer
    #[arg(long, value_parser = one_of::<OnFlag>(), ignore_case = true)]
    on_flag: Option<OnFlag>,
    /// Any other request fields, such as '{"top_p": 0.9, "game": {"trace": true}}'
    #[arg(long, value_name = "JSON", value_parser = dataset::json_object, default_value = "{}", hide_default_value = true)]
    body: Map<String, Value>,
}

impl RequestArgs {
    fn fields(mut self) -> Map<String, Value> {
        let game = json!({
            "prior": self.prior, "eta": self.eta, "lambda": self.lambda, "epsilon": self.epsilon, "chunk_size": self.chunk_size,
            "max_attempts": self.max_attempts, "flag_below": self.flag_below, "on_flag": self.on_flag,
        });
        let flags = [
            ("max_tokens", json!(self.max_tokens)),
            ("temperature", json!(self.temperature)),
            ("seed", json!(self.seed)),
            ("game", game),
        ];
        dataset::fill_defaults(
            &mut self.body,
            &flags.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        );
        self.body
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let rows = match &args.input {
        Some(path) => dataset::read(path)?,
        None => vec![single_row(&args)?],
    };
    let defaults = args.request.fields();
    let as_json = args.json || args.input.is_some();
    if !as_json && defaults.get("n").is_some_and(|n| n != 1) {
        bail!("several choices need --json");
    }
    let name = args.engine.model.model.clone();
    let api = Api::new(Engine::start(args.engine.options(rows.len()))?, &name);

    // Every row is checked before any is printed, so a bad one leaves no partial output.
    let mut replies = Vec::new();
    for Row { place, endpoint, mut body } in rows {
        dataset::fill_defaults(&mut body, &defaults);
        replies.push((api.submit(endpoint, &body.into()).with_context(|| place.clone())?, place));
    }
    crate::block_on(async {
        for (reply, place) in replies {
            if as_json {
                writeln!(io::stdout(), "{}", reply.collect().await.context(place)?)?;
            } else {
                show(reply).await?;
            }
        }
        Ok(())
    })
}

fn single_row(args: &Args) -> anyhow::Result<Row> {
    let read = |path: &std::path::Path| {
        game_calibrate::jsonl::open(path)
            .and_then(io::read_to_string)
            .with_context(|| path.display().to_string())
    };
    let text = match (&args.document, &args.prompt) {
        (Some(path), question) => {
            game_calibrate::about_document(read(path)?.replace("\r\n", "\n").trim(), question.as_deref())?
        }
        (None, Some(prompt)) => prompt.clone(),
        (None, None) if io::stdin().is_terminal() => bail!("give a prompt, --document or --input"),
        (None, None) => read("-".as_ref())?,
    };
    let (endpoint, body) = if args.raw {
        (Endpoint::Completions, Map::from_iter([("prompt".into(), text.into())]))
    } else {
        (Endpoint::Chat, dataset::chat_body(&text))
    };
    Ok(Row { place: "the request".into(), endpoint, body })
}

/// Flagged text is underlined too, so that the cue does not rest on colour.
fn style(chunk: &Chunk) -> Style {
    match chunk {
        Chunk { flagged: true, .. } => Style::new().red().underlined(),
        Chunk { score: ..0.8, .. } => Style::new().yellow(),
        _ => Style::new().green(),
    }
}

/// Prints text as it is accepted, and then a summary to standard error.
async fn show(mut reply: Reply) -> anyhow::Result<()> {
    let mut out = io::stdout();
    let (mut chunks, mut finish) = (Vec::new(), None);
    while let Some(event) = reply.next_event().await.transpose()? {
        let (mut text, chunk) = match event {
            Event::Echo(echo) => (echo.text, None),
            Event::Delta(delta) => {
                finish = delta.finish;
                (delta.text, delta.chunk)
            }
        };
        // A document could make the model write escape sequences.
        if out.is_terminal() {
            text = text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{FFFD}");
        }
        write!(out, "{}", chunk.as_ref().map_or_else(Style::new, style).apply_to(text))?;
        out.flush()?;
        chunks.extend(chunk);
    }
    writeln!(out)?;

    if let Some(lowest) = chunks.iter().map(|chunk| chunk.score).reduce(f32::min) {
        let count = |test: fn(&Chunk) -> bool| chunks.iter().filter(|chunk| test(chunk)).count();
        eprintln!(
            "chunks: {}, retried: {}, flagged: {}, lowest score: {lowest:.2}{}",
            chunks.len(),
            count(|chunk| chunk.attempts > 1),
            count(|chunk| chunk.flagged),
            finish
                .and_then(|finish| finish.score)
                .map(|score| format!(", whole answer: {score:.2}"))
                .unwrap_or_default()
        );
    }
    reply.warnings(0).iter().for_each(|warning| eprintln!("Warning: {warning}."));
    match finish.map(|finish| finish.reason) {
        Some(FinishReason::Length) => eprintln!("The answer reached --max-tokens."),
        Some(FinishReason::ContentFilter) => eprintln!("The answer stopped before a flagged chunk."),
        _ => {}
    }
    Ok(())
}
