use std::io::{self, IsTerminal, Write};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, bail};
use game_engine::{Engine, Mode, OnFlag, Prior};
use game_server::{Api, Endpoint};
use serde_json::{Map, Value, json};

use crate::args::{EngineArgs, one_of};
use crate::dataset::{self, Row};
use crate::terminal;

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
    /// Show the sentences that each chunk drew on [default: on a terminal, if the profile can]
    #[arg(long)]
    sources: bool,
    /// Any other request fields, such as '{"top_p": 0.9, "game": {"trace": true}}'
    #[arg(long, value_name = "JSON", value_parser = dataset::json_object, default_value = "{}", hide_default_value = true)]
    body: Map<String, Value>,
}

impl RequestArgs {
    fn fields(mut self) -> Map<String, Value> {
        let game = json!({
            "prior": self.prior, "eta": self.eta, "lambda": self.lambda, "epsilon": self.epsilon, "chunk_size": self.chunk_size,
            "max_attempts": self.max_attempts, "flag_below": self.flag_below, "on_flag": self.on_flag,
            "sources": self.sources.then_some(true),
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
    let single = args.input.is_none().then(|| Single::read(&args)).transpose()?;
    let rows = match &args.input {
        Some(path) => dataset::read(path)?,
        None => Vec::from_iter(single.as_ref().map(|single| single.row(args.raw))),
    };
    let mut defaults = args.request.fields();
    let as_json = args.json || args.input.is_some();
    if !as_json && defaults.get("n").is_some_and(|n| n != 1) {
        bail!("several choices need --json");
    }
    let name = args.engine.model.model.clone();
    let engine = Engine::start(args.engine.options(rows.len()))?;
    if let Some(game) = defaults["game"].as_object_mut() {
        let guarded = game.get("mode").map_or(engine.defaults().mode != Mode::Off, |mode| mode != "off");
        let has_heads = engine.profile().is_some_and(|profile| !profile.source_heads.is_empty());
        if game["sources"].is_null() && guarded && has_heads && !as_json && io::stdout().is_terminal() {
            game["sources"] = true.into();
        }
        if let Some(Range { start, end }) = single.as_ref().and_then(|single| single.document.clone())
            && game["sources"] == true
        {
            game.entry("documents").or_insert(json!([{"message": 0, "start": start, "end": end}]));
        }
    }
    let api = Api::new(engine, &name);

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
                terminal::show(reply, single.as_ref().map_or("", |single| &single.text)).await?;
            }
        }
        Ok(())
    })
}

/// The prompt, where there is one and not a batch.
struct Single {
    text: String,
    /// The code points of `--document` in it.
    document: Option<Range<usize>>,
}

impl Single {
    fn read(args: &Args) -> anyhow::Result<Self> {
        let read = |path: &std::path::Path| {
            game_calibrate::jsonl::open(path)
                .and_then(io::read_to_string)
                .with_context(|| path.display().to_string())
        };
        Ok(match (&args.document, &args.prompt) {
            (Some(path), question) => {
                let document = read(path)?.replace("\r\n", "\n");
                let (document, label) = (document.trim(), game_calibrate::DOCUMENT_LABEL);
                let text = game_calibrate::about_document(document, question.as_deref())?;
                let start = text.find(label).map(|at| text[..at + label.len()].chars().count());
                Self { document: start.map(|start| start..start + document.chars().count()), text }
            }
            (None, Some(prompt)) => Self { text: prompt.clone(), document: None },
            (None, None) if io::stdin().is_terminal() => bail!("give a prompt, --document or --input"),
            (None, None) => Self { text: read("-".as_ref())?, document: None },
        })
    }

    fn row(&self, raw: bool) -> Row {
        let (endpoint, body) = if raw {
            (Endpoint::Completions, Map::from_iter([("prompt".into(), self.text.clone().into())]))
        } else {
            (Endpoint::Chat, dataset::chat_body(&self.text))
        };
        Row { place: "the request".into(), endpoint, body }
    }
}
