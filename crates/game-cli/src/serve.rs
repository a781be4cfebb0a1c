use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use clap::builder::BoolishValueParser;
use game_engine::{Engine, Options, read_text};
use game_server::{Api, Config, Keys, Origin};

use crate::args::{EngineArgs, one_of};
use crate::log::LogFormat;

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on
    #[arg(long, env = "GAME_HOST", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, env = "GAME_PORT", default_value_t = 8000)]
    port: u16,
    /// The model's name in the API [default: --model]
    #[arg(long, env = "GAME_SERVED_MODEL_NAME")]
    served_model_name: Option<String>,
    /// Require this key, as a bearer token, on /v1. Repeat the flag for several
    #[arg(long, env = "GAME_API_KEY", hide_env_values = true)]
    api_key: Vec<String>,
    /// A file of more keys, one a line
    #[arg(long, env = "GAME_API_KEY_FILE", value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Allow listening beyond loopback with no key
    #[arg(long, env = "GAME_NO_AUTH", value_parser = BoolishValueParser::new())]
    no_auth: bool,
    /// Let web pages from these origins, separated by commas, call the API
    #[arg(long, env = "GAME_ALLOW_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<Origin>,
    /// Requests accepted beyond --max-running; further ones get a 429
    #[arg(long, env = "GAME_MAX_QUEUE", default_value_t = Options::default().max_queue)]
    max_queue: usize,
    /// The most that a request's choices × max_tokens × attempts may be
    #[arg(long, env = "GAME_MAX_WORK", default_value_t = 1 << 21)]
    max_work: usize,
    /// Connections that may stay open between requests
    #[arg(long, env = "GAME_MAX_CONNECTIONS", default_value_t = 4096)]
    max_connections: usize,
    /// How long a client may take to send a request, or go without reading its reply
    #[arg(long, env = "GAME_IDLE_SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    idle_seconds: u32,
    /// How long to go on taking requests after SIGTERM, with /health failing, so that balancers notice first
    #[arg(long, env = "GAME_UNREADY_SECONDS", default_value_t = 0)]
    unready_seconds: u32,
    /// How long running requests may go on after that. A second signal cuts both short
    #[arg(long, env = "GAME_DRAIN_SECONDS", default_value_t = 25)]
    drain_seconds: u32,
    /// How log lines are written
    #[arg(long, env = "GAME_LOG_FORMAT", value_parser = one_of::<LogFormat>(), ignore_case = true, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,
    #[command(flatten)]
    engine: EngineArgs,
}

impl Args {
    /// No error quotes a key.
    fn keys(&self) -> anyhow::Result<Keys> {
        let mut keys = Keys::default();
        self.api_key
            .iter()
            .try_for_each(|key| keys.add(key))
            .map_err(|problem| anyhow!("--api-key: {problem}"))?;
        if let Some(path) = &self.api_key_file {
            let text = read_text(path)?;
            let is_key = |line: &str| !line.trim().is_empty() && !line.trim().starts_with('#');
            ensure!(text.lines().any(is_key), "{} holds no key", path.display());
            for (line, number) in text.lines().zip(1..).filter(|(line, _)| is_key(line)) {
                keys.add(line).map_err(|problem| anyhow!("{}, line {number}: {problem}", path.display()))?;
            }
        }
        Ok(keys)
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let keys = args.keys()?;
    // Bound first, so that a port in use is reported before a long load.
    let listener = TcpListener::bind((args.host.as_str(), args.port))
        .with_context(|| format!("cannot listen on {}:{}", args.host, args.port))?;
    let address = listener.local_addr()?;
    ensure!(
        address.ip().is_loopback() || !keys.is_empty() || args.no_auth,
        "other machines can reach {address}; set --api-key, or pass --no-auth to serve anyone"
    );
    listener.set_nonblocking(true)?;
    // The usual soft limit of 1,024 files is less than the queue alone.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let name = args.served_model_name.unwrap_or_else(|| args.engine.model.model.clone());
    let options = Options { max_work: args.max_work, ..args.engine.options(args.max_queue) };
    let api = Api::new(Engine::start(options)?, &name);

    let [idle, unready, drain] = [args.idle_seconds, args.unready_seconds, args.drain_seconds]
        .map(|seconds| Duration::from_secs(seconds.into()));
    let config = Config {
        keys,
        allow_origins: args.allow_origin,
        max_connections: args.max_connections,
        idle,
        unready,
    };
    crate::block_on(async {
        let stop = signal()?;
        let deadline = async {
            tracing::info!("stopping; running requests have {} s", (unready + drain).as_secs());
            if let Ok(again) = signal() {
                let _ = tokio::time::timeout(unready + drain, again).await;
            }
        };
        tracing::info!("listening on http://{address}");
        Ok(game_server::serve(api, config, listener.try_into()?, stop, deadline).await?)
    })
}

/// Waits for Ctrl-C or SIGTERM.
fn signal() -> std::io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    Ok(async move {
        tokio::select! {
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
    })
}
