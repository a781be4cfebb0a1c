//! Load against any OpenAI-compatible server.

mod client;
mod report;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use game_server::Endpoint;
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use serde_json::{Map, Value, json};

use self::client::Client;
use self::report::Report;
use crate::dataset::{self, Row};

/// Each is one token, with its space, in the common vocabularies.
const WORDS: &str = "time year people way day man thing woman life child world school state family student group country problem hand part \
    place case week company system program question work number night point home water room mother area money story fact month lot right study \
    book eye job word business issue side kind head house service friend father power hour game line end member law car city name team idea";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true))]
pub struct Args {
    /// The server, with or without /v1
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: String,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// Sent as a bearer token
    #[arg(long)]
    api_key: Option<String>,
    /// JSONL files, as for `game generate --input`. Rows are taken from each in turn, and none twice
    #[arg(long, value_name = "FILE", num_args = 1.., group = "source")]
    input: Vec<PathBuf>,
    /// Instead, distinct random prompts of about this many tokens, each answered with exactly --max-tokens
    #[arg(long, group = "source")]
    prompt_tokens: Option<NonZeroUsize>,
    /// Requests to time
    #[arg(long, default_value = "32")]
    requests: NonZeroUsize,
    /// Rows to pass over first, so that a run meets none that the server has cached
    #[arg(long, default_value_t = 0)]
    skip: usize,
    /// Requests in flight at once
    #[arg(long, default_value = "1")]
    concurrency: NonZeroUsize,
    /// The longest answer
    #[arg(long, default_value_t = 72)]
    max_tokens: usize,
    /// Other request fields, such as '{"game": {"mode": "detect"}}'. The temperature is 0 unless set here
    #[arg(long, value_name = "JSON", value_parser = dataset::json_object, default_value = "{}", hide_default_value = true)]
    body: Map<String, Value>,
    /// Print JSON, not a table
    #[arg(long)]
    json: bool,
}

pub fn run(mut args: Args) -> anyhow::Result<()> {
    let rows = rows(&args)?;
    let report = crate::block_on(async {
        let client = Client::new(&args.url, args.api_key.take());
        let model = match args.model.take() {
            Some(model) => model,
            None => client.first_model().await?,
        };
        let mut defaults = std::mem::take(&mut args.body);
        let fields =
            [("model", json!(model)), ("max_tokens", json!(args.max_tokens)), ("temperature", json!(0))];
        dataset::fill_defaults(
            &mut defaults,
            &fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
        );
        let send = async |mut row: Row| {
            dataset::fill_defaults(&mut row.body, &defaults);
            client.time(row.endpoint, row.body).await.context(row.place)
        };

        // Untimed, so that neither side pays for touching its memory the first time.
        let mut body = dataset::chat_body("Say hello.");
        body.insert("max_tokens".into(), 4.into());
        if rows[0].endpoint == Endpoint::Completions {
            body.remove("messages");
            body.insert("prompt".into(), "Hello".into());
        }
        send(Row { place: "the warm-up request".into(), endpoint: rows[0].endpoint, body }).await?;

        let started = Instant::now();
        let timings: Vec<_> =
            stream::iter(rows).map(&send).buffer_unordered(args.concurrency.get()).try_collect().await?;
        Ok(Report::new(&timings, started.elapsed(), args.concurrency.get()))
    })?;
    let text = if args.json { serde_json::to_string(&report)? } else { report.to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn rows(args: &Args) -> anyhow::Result<Vec<Row>> {
    let wanted = args.skip..args.skip + args.requests.get();
    if let Some(tokens) = args.prompt_tokens {
        return Ok(wanted.map(|index| synthetic(index, tokens.get())).collect());
    }
    let mut rows = Vec::new();
    for path in &args.input {
        rows.extend(dataset::read(path)?.into_iter().enumerate());
    }
    ensure!(
        rows.len() >= wanted.end,
        "the input has {} rows, and --skip and --requests need {}",
        rows.len(),
        wanted.end
    );
    rows.sort_by_key(|(index, _)| *index);
    Ok(rows.drain(wanted).map(|(_, row)| row).collect())
}

fn synthetic(index: usize, tokens: usize) -> Row {
    let words: Vec<_> = WORDS.split_whitespace().collect();
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64((tokens as u64) << 32 | index as u64);
    let prompt = (0..tokens).filter_map(|_| words.choose(&mut rng).copied()).collect::<Vec<_>>().join(" ");
    let body = Map::from_iter([("prompt".into(), prompt.into()), ("ignore_eos".into(), true.into())]);
    Row { place: format!("random prompt {index}"), endpoint: Endpoint::Completions, body }
}
